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


def measure(error, loss, is_logged, seed):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    life = TRUTH["scale"] * rng.weibull(TRUTH["shape"], PATIENTS)
    limit = rng.uniform(0.5, 8, PATIENTS)
    factors = np.where(rng.random(PATIENTS) < 0.05, rng.uniform(7, 30, PATIENTS), 1)
    time = np.minimum(life, limit) * factors ** ERRORS[error]
    with pm.Model():
        shape, scale = pm.LogNormal("shape"), pm.LogNormal("scale", 1, 2)
        upper = np.where(life < limit, np.inf, time)
        if is_logged:  # Minus the log of a Weibull is a Gumbel.
            base = pm.Gumbel.dist(-pm.math.log(scale), 1 / shape)
            pm.Censored("time", base, -np.log(upper), None, observed=-np.log(time))
        else:
            pm.Censored("time", pm.Weibull.dist(shape, scale), None, upper, observed=time)
        draws = gvi.sample(250, loss=loss, random_seed=seed, progressbar=False).posterior
    found = {"warned": not draws.attrs["converged"]}
    for name, value in TRUTH.items():
        low, high = np.quantile(draws[name], [0.05, 0.95])
        found |= {name: float(draws[name].mean()), f"{name} covered": low < value < high}
    return found


if __name__ == "__main__":
    print(f"The truth is {TRUTH}.")
    with ProcessPoolExecutor() as pool:
        cases = product(ERRORS, (gvi.LogLoss(), gvi.BetaLoss()), [False])
        for case in [*cases, *product(["too short"], [gvi.BetaLoss(1.5)], [False, True])]:
            table = pd.DataFrame(pool.map(partial(measure, *case), range(SETS)))
            print(*case, table.mean().round(3).to_dict(), flush=True)
