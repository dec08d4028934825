"""A Weibull fit to survival data that record no censoring time for those who had the event.

A wrong time is ten to a hundred times too short, as when it was entered in another unit.

    python examples/benchmarks/survival.py
"""

import logging
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gvi as gvi

SETS, PATIENTS, TRUTH = 200, 300, {"shape": 2.0, "scale": 3.0}


def measure(wrong, loss, seed):
    rng = np.random.default_rng(seed)
    life = TRUTH["scale"] * rng.weibull(TRUTH["shape"], PATIENTS)
    limit = rng.uniform(0.5, 8, PATIENTS)
    is_wrong = rng.random(PATIENTS) < wrong
    time = np.minimum(life, limit) / np.where(is_wrong, rng.uniform(10, 100, PATIENTS), 1)
    with pm.Model():
        base = pm.Weibull.dist(pm.LogNormal("shape"), pm.LogNormal("scale", 1, 2))
        pm.Censored("time", base, None, np.where(life < limit, np.inf, time), observed=time)
        draws = gvi.sample(250, loss=loss, random_seed=seed, progressbar=False).posterior
    found = {"warned": not draws.attrs["converged"]}
    for name, value in TRUTH.items():
        low, high = np.quantile(draws[name], [0.05, 0.95])
        found |= {name: float(draws[name].mean()), f"{name} covered": low < value < high}
    return found


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    print(f"The truth is {TRUTH}.")
    for wrong, loss in product((0, 0.05), (gvi.LogLoss(), gvi.BetaLoss(), gvi.BetaLoss(1.5))):
        table = pd.DataFrame([measure(wrong, loss, seed) for seed in range(SETS)])
        print(f"{wrong:.0%} wrong, {loss}: {table.mean().round(3).to_dict()}", flush=True)
