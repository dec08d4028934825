"""A Normal likelihood under BetaLoss beside a Student t likelihood, on a slope of 2 and 100 rows.

python examples/benchmarks/student_t.py
"""

import logging
import warnings

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gvi as gvi

SETS, ROWS = 60, 100
KINDS = ("clean", "heavy tails", "10% far outliers", "25% on one side")


def simulate(kind, rng):
    x, noise = rng.normal(size=ROWS), rng.normal(size=ROWS)
    if kind == "heavy tails":
        noise = rng.standard_t(2, ROWS)
    if kind == "10% far outliers":
        noise[:10] += 30 * rng.choice([-1, 1], 10)
    if kind == "25% on one side":
        noise[np.argsort(x)[-50::2]] += 10
    return x, 1 + 2 * x + noise


def measure(kind, method, seed):
    (x, y), (new_x, new_y) = (simulate(kind, np.random.default_rng([seed, i])) for i in (0, 1))
    with pm.Model():
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", x)
        sigma, options = pm.HalfNormal("sigma", 5), {"random_seed": seed, "progressbar": False}
        if method == "Student t":
            pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=sigma, observed=y)
        else:
            pm.Normal("y", mean, sigma, observed=y)
            options["loss"] = gvi.BetaLoss(method)
        idata = gvi.sample(**options)
        predicted = gvi.predict(idata, data={"x": new_x}, random_seed=seed).predictions["y"]
    draws, ends = idata.posterior["b"].to_numpy(), np.quantile(predicted, [0.005, 0.995], (0, 1))
    low, high = np.quantile(draws, [0.05, 0.95])
    return {
        "error": (draws.mean() - 2) ** 2,
        "covers": low < 2 < high,
        "new rows outside 99%": np.mean((new_y < ends[0]) | (new_y > ends[1])),
    }


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    table = pd.DataFrame(
        {"data": kind, "method": str(method)} | measure(kind, method, seed)
        for kind in KINDS
        for method in (1.25, 1.5, "Student t")
        for seed in range(SETS)
    )
    means = table.groupby(["data", "method"], sort=False).mean()
    print(means.assign(error=np.sqrt(means.error)).round(3).to_string())
