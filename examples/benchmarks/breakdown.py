"""The share of bad rows that each beta withstands, and its efficiency, beside two peers.

python examples/benchmarks/breakdown.py

R's robustbase provides lmrob, so Rscript has to be on the path.
"""

import logging
import subprocess
import warnings

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gvi as gvi

ROWS, SETS, CLEAN_SETS = 100, 10, 100
PERCENTS = (10, 20, 30, 40)
METHODS = (1.25, 1.5, 2.0, "auto", "Student t", "lmrob")
#: The cluster's first predictor, where 0 leaves the predictors alone, and its responses' shift.
CLUSTERS = {"10 sds too high": (0, 10), "far out in a predictor too": (10, 30)}
TRUTH = np.array([1, 0.5, 0.5])
LMROB = "set.seed(0); cat(coef(robustbase::lmrob(V4 ~ . - 1, read.table('stdin'))))"


def simulate(seed, percent=0, far=0, shift=0):
    rng, is_bad = np.random.default_rng([seed, percent]), np.arange(ROWS) < ROWS * percent / 100
    X, noise = rng.normal(size=(ROWS, 3)), rng.normal(size=ROWS)
    if far:
        X[is_bad], noise[is_bad] = X[is_bad] / 10 + [0, far, 0], noise[is_bad] / 10
    X[:, 0] = 1
    return X, X @ TRUTH + noise + shift * is_bad


def estimate(method, X, y):
    if method == "lmrob":
        table = pd.DataFrame(np.c_[X, y]).to_csv(sep=" ", header=False, index=False)
        said = subprocess.run(["Rscript", "-e", LMROB], input=table, text=True, capture_output=True)
        said.check_returncode()
        return np.array(said.stdout.split(), float)
    with pm.Model():
        mean, sigma = X @ pm.Normal("b", 0, 10, shape=3), pm.HalfNormal("sigma", 5)
        if method == "Student t":
            pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=sigma, observed=y)
        else:
            pm.Normal("y", mean, sigma, observed=y)
        loss = gvi.LogLoss() if method == "Student t" else gvi.BetaLoss(method)
        idata = gvi.sample(loss=loss, correct=False, random_seed=0, progressbar=False)
    return idata.posterior["b"].mean(("chain", "draw")).to_numpy()


def withstood(method, cluster):
    """Return the largest percentage up to which nine fits in ten are within one sd of the noise."""
    for percent in PERCENTS:
        fits = [estimate(method, *simulate(seed, percent, *cluster)) for seed in range(SETS)]
        if np.mean(np.linalg.norm(fits - TRUTH, axis=1) < 1) < 0.9:
            return percent - 10
    return PERCENTS[-1]


def efficiency(method):
    """Return the squared error of least squares over the method's, on clean data."""
    sets = [simulate(seed) for seed in range(CLEAN_SETS)]
    best, own = [np.linalg.lstsq(*x)[0] for x in sets], [estimate(method, *x) for x in sets]
    return np.sum((best - TRUTH) ** 2) / np.sum((own - TRUTH) ** 2)


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for method in METHODS:
        shares = {name: withstood(method, cluster) for name, cluster in CLUSTERS.items()}
        print(method, shares, f"efficiency {efficiency(method):.2f}", flush=True)
