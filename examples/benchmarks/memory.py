"""Measure the memory that loo and report take beyond the draws, at 200,000 rows."""

import tracemalloc

import numpy as np
import pymc as pm

import pymc_gvi as gvi

if __name__ == "__main__":
    x, noise = np.random.default_rng(0).normal(size=(2, 200_000))
    with pm.Model():
        mean = pm.Deterministic("mean", pm.Normal("intercept") + pm.Normal("slope") * x)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=x + noise)
        idata = gvi.sample(250, loss=gvi.BetaLoss(), random_seed=0)
        print(f"The draws hold {idata.posterior['mean'].nbytes / 1e9:.2f} GB.")
        for call in (gvi.loo, gvi.report):
            tracemalloc.start()
            call(idata)
            print(f"{call.__name__} adds {tracemalloc.get_traced_memory()[1] / 1e9:.2f} GB.")
            tracemalloc.stop()
