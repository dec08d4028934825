"""A loss on groups: 24 sites of 8 rows, two of them 12 group sds away, in both forms of a model.

The gap is the largest one in the population's means and scales, in sds of the log-loss fit without
those two sites. The width is that of the same variables' intervals on clean data, over the log
loss's. It uses the models of the tests, so it needs a clone.

    python examples/benchmarks/odd_groups.py
"""

import logging
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

import pymc_gvi as gvi

SETS = 5
sites = runpy.run_path(str(Path(__file__).parents[2] / "tests/losses/test_groups.py"))


def fit(kind, is_centred, data, is_robust):
    model, loss = sites["build"](kind, is_centred, *data), {"effect": gvi.BetaLoss()}
    idata = gvi.sample(model=model, loss=loss if is_robust else {}, **sites["QUIET"])
    return *sites["moments"](idata), gvi.observation_weights(idata).get("effect")


def measure(kind, seed):
    data, clean = (sites["make_sites"](kind, shift, seed) for shift in (12, 0))
    mean, sd, _ = fit(kind, True, [x[~np.isin(data[0], sites["ODD"])] for x in data], False)
    centred, other = (fit(kind, form, data, True) for form in (True, False))
    return {
        "gap": max(np.abs((x[0] - mean) / sd).max() for x in (centred, other)),
        "between forms": np.abs((centred[0] - other[0]) / sd).max(),
        "odd weight": max(x[2].to_numpy()[sites["ODD"]].max() for x in (centred, other)),
        "width": (fit(kind, True, clean, True)[1] / fit(kind, True, clean, False)[1]).max(),
    }


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for kind in ("normal", "binomial", "slopes"):
        table = pd.DataFrame(measure(kind, seed) for seed in range(SETS))
        print(kind, table.round(3).to_string(), sep="\n", flush=True)
