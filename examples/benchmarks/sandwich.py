"""How often 90% intervals cover under a wrong likelihood, with and without ``calibrate``.

The target is the loss's own answer on 200,000 rows, whose gap to the truth is the bias.

    python examples/benchmarks/sandwich.py [--sets 200]
"""

import argparse
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gvi as gvi

ROWS, CLUSTER, TRUTH = 300, 6, np.array([1.5, 0.5, -0.3])
CASES = [(x, y) for x in ("heteroscedastic", "overdispersed", "clustered") for y in (False, True)]
CASES += [("Normal", False), ("Poisson", False)]


def simulate(kind, has_outliers, rows, seed):
    """Return the model, and what to pass as ``calibrate``."""
    rng, cluster = np.random.default_rng(seed), np.arange(rows) // CLUSTER
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 2))])
    noise, outliers = rng.normal(size=rows), has_outliers * (rng.random(rows) < 0.05)
    if kind == "heteroscedastic":
        noise *= 0.3 + np.abs(X[:, 1])
    if kind == "clustered":
        X[:, 2] = rng.normal(size=rows)[cluster]
        noise += rng.normal(size=rows)[cluster]
    with pm.Model() as model:
        mean = X @ pm.Normal("b", 0, 10, shape=3)
        if kind in ("overdispersed", "Poisson"):
            rate = np.exp(X @ TRUTH) * (rng.gamma(2, 0.5, rows) if kind == "overdispersed" else 1)
            pm.Poisson("y", pm.math.exp(mean), observed=rng.poisson(rate) + 50 * outliers)
        else:
            y = X @ TRUTH + noise + 20 * outliers
            pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=y)
    return model, cluster if kind == "clustered" else True


def intervals(case, rows, seed):
    """Return the 90% intervals without and with calibrate, and whether the fit was warned of."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    model, calibrate = simulate(*case, rows, seed)
    approx = gvi.fit(
        model=model, loss=gvi.BetaLoss(), starts=1, random_seed=seed, progressbar=False
    )
    options = (False, rows == ROWS and calibrate)
    draws = (approx.sample(4000, calibrate=x).posterior["b"][0] for x in options)
    ends = [np.quantile(x, [0.05, 0.95], axis=0) for x in draws]
    return ends, any("too narrow" in x for x in approx.warnings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    options, table = parser.parse_args(), {}
    with ProcessPoolExecutor(options.workers) as pool:
        for case in CASES:
            target = pool.submit(intervals, case, 200_000, options.sets).result()[0][0].mean(axis=0)
            ends, warned = zip(
                *pool.map(partial(intervals, case, ROWS), range(options.sets)), strict=True
            )
            low, high = np.moveaxis(ends, 2, 0)
            plain, calibrated = ((low < target) & (target < high)).mean(axis=0)
            table[case] = {"plain": plain, "calibrated": calibrated, "warned": np.mean(warned)}
            table[case]["bias"] = (target - TRUTH).round(2)
            print(case, table[case], flush=True)
    print(pd.DataFrame(table).T.rename_axis(["data", "outliers"]).to_string())
