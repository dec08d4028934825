"""Simulated large models, named like ``logistic-100000-50`` or ``groups-1000``."""

import numpy as np
import pymc as pm
from scipy import special


def build(name):
    kind, *sizes = name.split("-")
    return {"logistic": logistic, "groups": groups}[kind](*map(int, sizes))


def logistic(rows, columns):
    """Columns that are correlated at 0.5, with sds from 0.1 to 100."""
    rng, scales = np.random.default_rng(0), np.geomspace(0.1, 100, columns)
    X = rng.normal(size=(rows, columns))
    X += rng.normal(size=(rows, 1))
    X *= scales / np.sqrt(2)
    y = rng.random(rows) < special.expit(X @ (rng.normal(0, 0.3, columns) / scales))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.math.dot(X, pm.Normal("b", 0, 10, shape=columns)), observed=y)
    return model


def groups(count):
    """Varying intercepts, with twenty rows in each group."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(count), 20)
    x = rng.normal(size=len(group))
    y = rng.normal(1, 0.7, count)[group] + 2 * x + rng.normal(size=len(group))
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=count)
        mean = level[group] + pm.Normal("slope", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model
