"""How often a 90% interval covers a trend whose errors are an AR(1) process.

python examples/benchmarks/autocorrelation.py
"""

import logging
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import signal

import pymc_gvi as gvi

SETS, DAYS = 200, pd.date_range("2024-01-01", periods=400)


def measure(correlation, seed):
    y = signal.lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(size=len(DAYS)))
    with pm.Model(coords={"day": DAYS}):
        mean = pm.Normal("level", 0, 10) + pm.Normal("trend", 0, 10) * np.linspace(-1, 1, len(y))
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y, dims="day")
        approx = gvi.fit(loss=gvi.BetaLoss(), random_seed=seed, progressbar=False)
    found = {"warned": not approx.converged}
    for name, calibrate in (("as fitted", False), ("calibrated", True)):
        draws = approx.sample(4000, calibrate=calibrate, random_seed=seed).posterior["trend"]
        found[name] = np.prod(np.quantile(draws, [0.05, 0.95])) < 0
    return found


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for correlation in (0.7, 0.0):
        table = pd.DataFrame(measure(correlation, seed) for seed in range(SETS))
        print(correlation, table.mean().to_dict(), flush=True)
