"""A Weibull fit to survival data that record no censoring time for those who had the event.

A wrong time is 7 to 30 times too long or too short, as when it was entered in another unit.

    python examples/benchmarks/survival.py
"""

import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gvi as gvi

SETS, PATIENTS, TRUTH = 200, 300, {"shape": 2.0, "scale": 3.0}


#: The power to which a wrong time's factor is raised.
ERRORS = {"none": 0, "too long": 1, "too short": -1}


def measure(error, loss, seed):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    life = TRUTH["scale"] * rng.weibull(TRUTH["shape"], PATIENTS)
    limit = rng.uniform(0.5, 8, PATIENTS)
    factors = np.where(rng.random(PATIENTS) < 0.05, rng.uniform(7, 30, PATIENTS), 1)
    time = np.minimum(life, limit) * factors ** ERRORS[error]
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
    print(f"The truth is {TRUTH}.")
    with ProcessPoolExecutor() as pool:
        cases = product(ERRORS, (gvi.LogLoss(), gvi.BetaLoss()))
        for error, loss in [*cases, ("too short", gvi.BetaLoss(1.5))]:
            table = pd.DataFrame(pool.map(partial(measure, error, loss), range(SETS)))
            print(f"{error}, {loss}: {table.mean().round(3).to_dict()}", flush=True)
