"""Time and accuracy, from a built model to 4000 draws, with compilation included.

Every run is a fresh process. Each method runs twice: with empty compiler caches, and then with
what that run left in them. Laplace, Pathfinder and DADVI need pymc-extras, which may need an
older PyMC, so they run under --extras-python.

    python examples/benchmarks/speed.py [--suite FILE] [--extras-python PYTHON] [--figure PNG]
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

EXTRAS = ("Laplace", "Pathfinder", "DADVI")
METHODS = ("GVI", "nutpie", "ADVI", *EXTRAS)
#: A fit counts only if no mean is further off, in sds, and no log sd.
ACCURACY_LIMIT = 0.2


def sampler(method):
    """Import a method, and return a function from a model to ArviZ data."""
    import pymc as pm

    quiet = {"progressbar": False, "random_seed": 0}
    if method == "GVI":
        import pymc_gvi

        return lambda model: pymc_gvi.sample(model=model, **quiet)
    if method == "nutpie":
        import nutpie

        options = {"draws": 1000, "chains": 4, "seed": 0, "progress_bar": False}
        return lambda model: nutpie.sample(nutpie.compile_pymc_model(model), **options)
    if method == "ADVI":
        return lambda model: pm.fit(model=model, **quiet).sample(4000)
    from pymc_extras import inference

    return {
        "Laplace": lambda model: inference.fit_laplace(model=model, draws=4000, **quiet),
        "Pathfinder": lambda model: inference.fit_pathfinder(model=model, num_draws=4000, **quiet),
        "DADVI": lambda model: inference.fit_dadvi(model=model, n_draws=4000, **quiet),
    }[method]


def run_here(suite, name, method, output):
    sample, model = sampler(method), runpy.run_path(suite)["build"](name)
    with model:
        started = time.perf_counter()
        posterior = sample(model).posterior
        seconds = time.perf_counter() - started
    draws = {
        x: posterior[x].transpose("chain", "draw", ...).to_numpy() for x in posterior.data_vars
    }
    np.savez(output, _seconds=seconds, **draws)


def run_fresh(python, arguments, cache, timeout):
    """Run this file in a new process. Return the seconds and the draws, or None if it failed."""
    output = Path(cache, "draws.npz")
    output.unlink(missing_ok=True)
    caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
    command = [python, __file__, "--child", *map(str, arguments), str(output)]
    try:
        done = subprocess.run(
            command, env=os.environ | caches, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        print(f"{arguments[1:]} ran past {timeout} s", file=sys.stderr)
        return None
    if done.returncode:
        print(f"{arguments[1:]} failed: {done.stderr.decode()[-300:]}", file=sys.stderr)
        return None
    arrays = dict(np.load(output))
    seconds = float(arrays.pop("_seconds"))
    return seconds, xr.Dataset(
        {
            name: (["chain", "draw", *(f"{name}_{i}" for i in range(x.ndim - 2))], x)
            for name, x in arrays.items()
        }
    )


def measure(options):
    suite = runpy.run_path(options.suite)
    for name in options.models or suite["NAMES"]:
        is_full = options.all_methods_on is None or name in options.all_methods_on
        for method in METHODS if is_full else METHODS[:2]:
            python = options.extras_python if method in EXTRAS else sys.executable
            with tempfile.TemporaryDirectory() as cache:
                arguments = options.suite, name, method
                cold = run_fresh(python, arguments, cache, options.timeout)
                warm = cold and run_fresh(python, arguments, cache, options.timeout)
            row = {"model": name, "method": method}
            if warm:
                row |= {"cold": cold[0], "warm": warm[0]} | suite["score"](name, warm[1])
            print(row, file=sys.stderr, flush=True)
            yield row


def plot(table, path):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    for (method, rows), marker in zip(table.groupby("method", sort=False), "osD^vP", strict=False):
        axis.scatter(rows.warm, rows.error.clip(upper=100), label=method, marker=marker, alpha=0.8)
    axis.axhline(ACCURACY_LIMIT, color="grey", linestyle="--", label="accuracy limit")
    axis.set(xscale="log", yscale="log", title="One point for each model and method")
    axis.set(xlabel="seconds to 4000 draws, warm cache", ylabel="worst error in a mean or an sd")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


def report(table):
    print(table.round(2).to_string(index=False))
    ours = table[table.method == "GVI"].set_index("model")
    for method, rows in table.set_index("model").groupby("method", sort=False):
        ratios = rows[["cold", "warm"]] / ours[["cold", "warm"]]
        print(
            f"{method}: accurate on {(rows.error <= ACCURACY_LIMIT).sum()} of {len(rows)}; "
            f"time over GVI's: median {ratios.cold.median():.1f} cold and "
            f"{ratios.warm.median():.1f} warm, least {ratios.warm.min():.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--suite", default=str(Path(__file__).with_name("suite.py")))
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--all-methods-on", nargs="*", help="elsewhere, only GVI and nutpie")
    parser.add_argument("--extras-python", default=sys.executable)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--figure", default="speed.png")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_here(*options.child)
    else:
        table = pd.DataFrame(measure(options))
        table["error"] = table[["mean_error", "sd_error"]].max(axis=1)
        report(table)
        plot(table, options.figure)
