"""How often 90% intervals cover the truth under ``BetaLoss()``, with every other choice left alone.

python examples/benchmarks/defaults.py [--sets 200] [--cases NAME ...]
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


def unequal_noise(rng):
    """The noise grows with the predictor, and the model takes it to be constant."""
    x = rng.normal(size=300)
    y = 1 + 2 * x + (0.3 + np.abs(x)) * rng.normal(size=300)
    mean = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * x
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    return {"intercept": 1, "slope": 2}


def unequal_groups(rng):
    """Three groups whose noise differs a hundredfold, as the model says."""
    group, sds = np.arange(90) % 3, np.array([0.1, 1, 10])
    mean, noise = pm.Normal("mean", 0, 50, shape=3), pm.LogNormal("noise", 0, 3, shape=3)
    pm.Normal("y", mean[group], noise[group], observed=rng.normal(0, sds[group]))
    return {"mean": np.zeros(3)}


def overdispersed_counts(rng):
    """Negative binomial counts under a Poisson likelihood."""
    x = rng.normal(size=300)
    y = rng.poisson(np.exp(1.5 + 0.5 * x) * rng.gamma(2, 0.5, 300))
    rate = pm.math.exp(pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * x)
    pm.Poisson("y", rate, observed=y)
    return {"intercept": 1.5, "slope": 0.5}


def small_groups(rng):
    """Forty groups of three rows."""
    group, x = np.arange(120) // 3, rng.normal(size=120)
    y = 1 + 2 * x + rng.normal(size=40)[group] + rng.normal(size=120)
    effects = pm.HalfNormal("tau", 2) * pm.Normal("z", shape=40)
    mean = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * x + effects[group]
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return {"intercept": 1, "slope": 2, "tau": 1, "sigma": 1}


def short_times(rng):
    """Censored Weibull times, of which 5% are a thousand times too short."""
    times = 3 * rng.weibull(2, 200) / np.where(np.arange(200) < 10, 1000, 1)
    life = pm.Weibull.dist(pm.LogNormal("shape"), pm.LogNormal("scale", 1, 2))
    pm.Censored("y", life, None, 5, observed=times.clip(max=5))
    return {"shape": 2, "scale": 3}


def thin_levels(rng):
    """Thirty levels of one to three rows under a wide prior, each free to give up its rows."""
    level, truth = np.repeat(np.arange(31), [1, 2, 3] * 10 + [40]), rng.normal(0, 10, 31)
    y = truth[level] + rng.normal(size=100) + 15 * (np.arange(100) >= 96)
    pm.Normal(
        "y", pm.Normal("level", 0, 10, shape=31)[level], pm.HalfNormal("sigma", 2), observed=y
    )
    return {"level": truth, "sigma": 1}


def spiked_series(rng):
    """A local level of 80 steps with four spikes, whose stretches could each give up their rows."""
    truth = rng.normal(0, 0.5, 80).cumsum()
    y = truth + rng.normal(size=80) + 12 * (rng.permutation(80) < 4)
    level = pm.GaussianRandomWalk(
        "level", 0, pm.HalfNormal("step"), init_dist=pm.Normal.dist(0, 5), shape=80
    )
    pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)
    return {"level": truth, "step": 0.5, "sigma": 1}


CASES = [
    unequal_noise,
    unequal_groups,
    overdispersed_counts,
    small_groups,
    short_times,
    thin_levels,
    spiked_series,
]


def measure(build, seed):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    with pm.Model():
        truth = build(np.random.default_rng(seed))
        draws = gvi.sample(loss=gvi.BetaLoss(), random_seed=seed, progressbar=False).posterior
    found = {"warned": not draws.attrs["converged"], "widened": "calibrated" in draws.attrs}
    for name, value in truth.items():
        low, high = np.quantile(draws[name], [0.05, 0.95], axis=(0, 1))
        found[name] = np.mean((low < value) & (value < high))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cases", nargs="+", default=[x.__name__ for x in CASES])
    options = parser.parse_args()
    with ProcessPoolExecutor(options.workers) as pool:
        for case in (x for x in CASES if x.__name__ in options.cases):
            table = pd.DataFrame(pool.map(partial(measure, case), range(options.sets)))
            print(case.__name__, table.mean().round(3).to_dict(), flush=True)
