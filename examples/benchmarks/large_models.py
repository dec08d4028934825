"""Simulated large models, named like ``logistic-100000-50`` or ``groups-1000``."""

import numpy as np
import pymc as pm
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_hess

#: What speed.py runs of these.
NAMES = ("groups-10000",)


def build(name):
    kind, *sizes = name.split("-")
    return {"logistic": logistic, "groups": groups}[kind](*map(int, sizes))


def logistic_data(rows, columns):
    """Columns that are correlated at 0.5, with sds from 0.1 to 100."""
    rng, scales = np.random.default_rng(0), np.geomspace(0.1, 100, columns)
    X = rng.normal(size=(rows, columns))
    X += rng.normal(size=(rows, 1))
    X *= scales / np.sqrt(2)
    return X, rng.random(rows) < special.expit(X @ (rng.normal(0, 0.3, columns) / scales))


def logistic(rows, columns):
    return logistic_model(*logistic_data(rows, columns))


def logistic_model(X, y):
    with pm.Model() as model:
        b = pm.Normal("b", 0, 10, shape=X.shape[1])
        pm.Bernoulli("y", logit_p=pm.math.dot(X, b), observed=y)
    return model


def groups_data(count):
    """Varying intercepts, with twenty rows in each group."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(count), 20)
    x = rng.normal(size=len(group))
    return group, x, rng.normal(1, 0.7, count)[group] + 2 * x + rng.normal(size=len(group))


def groups(count):
    group, x, y = groups_data(count)
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=count)
        mean = level[group] + pm.Normal("slope", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def score(name, posterior):
    """Compare the global variables with maximum likelihood, which so many groups make exact."""
    _, x, y = (z.reshape(-1, 20) for z in groups_data(int(name.split("-")[1])))

    def loss(point):
        mu, slope, tau, sigma = point
        gaps, between = y - mu - slope * x, tau**2 + sigma**2 / 20
        within = gaps.var(axis=1) * 20 / sigma**2 + 19 * np.log(sigma**2)
        return np.sum(within + gaps.mean(axis=1) ** 2 / between + np.log(between)) / 2

    best = optimize.minimize(loss, [1, 2, 0.7, 1], method="Nelder-Mead", tol=1e-7).x
    sd = np.sqrt(np.diag(np.linalg.inv(approx_hess(best, loss))))
    draws = np.array([posterior[x].to_numpy().ravel() for x in ("mu", "slope", "tau", "sigma")])
    return {
        "mean_error": np.abs((draws.mean(axis=1) - best) / sd).max(),
        "sd_error": np.abs(np.log(draws.std(axis=1) / sd)).max(),
    }
