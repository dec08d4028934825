"""The time that ``update`` takes to add a week to a local level of 2000 days, beside a fresh fit.

python examples/benchmarks/updating.py
"""

import time

import numpy as np
import pymc as pm

import pymc_gvi as gvi


def build(y):
    with pm.Model(coords={"day": range(len(y))}) as model:
        step, first = pm.HalfNormal("step"), pm.Normal.dist(0, 10)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, dims="day")
        pm.Normal("y", level, pm.InverseGamma("noise", 5, 3), observed=y, dims="day")
    return model


if __name__ == "__main__":
    rng, quiet = np.random.default_rng(0), {"random_seed": 0, "progressbar": False}
    clean = rng.normal(0, 0.3, 2007).cumsum() + rng.normal(0, 0.5, 2007)
    for loss, y in (
        (gvi.LogLoss(), clean),
        (gvi.BetaLoss(), clean + 8 * (rng.random(2007) < 0.02)),
    ):
        before, model = gvi.sample(model=build(y[:2000]), loss=loss, **quiet), build(y)
        started = time.perf_counter()
        fresh = gvi.sample(model=model, loss=loss, **quiet)
        between = time.perf_counter()
        updated = gvi.update(before, model, **quiet)
        seconds = time.perf_counter() - between
        gaps = gvi.compare({"fresh": fresh, "updated": updated}).loc["distance", "updated"]
        print(f"{loss}: fresh {between - started:.1f} s, updated {seconds:.1f} s", gaps.to_dict())
