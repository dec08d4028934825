"""Simulation-based calibration (Talts et al., 2018) on a small hierarchy and a local level.

Each data set is drawn from the prior. If the fits are right, the share of the draws that lie below
the true value is uniform over the data sets.

    python examples/benchmarks/calibration.py [--sets 100] [--models hierarchy level]
"""

import argparse
import logging
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_gvi as gvi


def hierarchy(rng):
    """Six groups of four rows, written centred."""
    truth = {"mu": rng.normal(0, 2), "tau": abs(rng.normal()), "sigma": rng.lognormal(0, 0.5)}
    truth["effect"] = rng.normal(truth["mu"], truth["tau"], 6)
    y = rng.normal(truth["effect"], truth["sigma"], (4, 6))
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 2), pm.HalfNormal("tau"), shape=6)
        pm.Normal("y", effect, pm.LogNormal("sigma", 0, 0.5), observed=y)
    return model, truth


def level(rng):
    """A random walk of 100 steps, seen through noise."""
    truth = {"step": abs(rng.normal(0, 0.5)), "sigma": rng.lognormal(0, 0.5)}
    truth["level"] = np.cumsum([rng.normal(0, 2), *rng.normal(0, truth["step"], 99)])
    y = rng.normal(truth["level"], truth["sigma"])
    with pm.Model() as model:
        step, first = pm.HalfNormal("step", 0.5), pm.Normal.dist(0, 2)
        walk = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, shape=100)
        pm.Normal("y", walk, pm.LogNormal("sigma", 0, 0.5), observed=y)
    return model, truth


def ranks(simulate, seed):
    """Return the rank of each true value, which for a vector is that of its last entry."""
    model, truth = simulate(np.random.default_rng(seed))
    posterior = gvi.sample(model=model, random_seed=seed, progressbar=False).posterior
    below = {name: (posterior[name].values < x).mean(axis=(0, 1)) for name, x in truth.items()}
    shares = {name: np.ravel(x)[-1] for name, x in below.items()}
    return shares | {"warned": 1 - posterior.attrs["converged"]}


if __name__ == "__main__":
    models = {"hierarchy": hierarchy, "level": level}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", gvi.ConvergenceWarning)
    for name in options.models:
        table = pd.DataFrame([ranks(models[name], seed) for seed in range(options.sets)])
        print(f"{name}: {table.pop('warned').sum()} of {options.sets} fits warned")
        for variable, shares in table.items():
            covered, p = shares.between(0.05, 0.95).mean(), stats.kstest(shares, "uniform").pvalue
            print(f"  {variable}: 90% intervals cover {covered:.0%}; uniform ranks, p = {p:.2f}")
