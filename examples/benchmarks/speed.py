"""Time, accuracy and peak memory, from a built model to 4000 draws, beside nutpie.

Each method makes a first call in a fresh process and then a second, with compilation included.
GVI's compiler cache is empty. nutpie's is warm, and it is given the better of its default and its
low-rank metric. It samples once, and that time counts in both calls. Laplace, Pathfinder and DADVI
need pymc-extras, which may need an older PyMC, so they run under --extras-python.

    python examples/benchmarks/speed.py [--suite FILE ...] [--large] [--also ADVI Laplace ...]
"""

import argparse
import os
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import million_rows
import numpy as np
import pandas as pd
import xarray as xr

EXTRAS = ("Laplace", "Pathfinder", "DADVI")
#: A fit counts only if its error is within its suite's ``LIMIT``, which is this by default.
LIMIT = 0.2


def sampler(method):
    """Import a method, and return a function from a model to ArviZ data."""
    import pymc as pm

    quiet = {"progressbar": False, "random_seed": 0}
    if method == "GVI without JAX":
        mock.patch("pymc_gvi.inference.draw.compiled.find_spec", return_value=None).start()
    if method.startswith("GVI"):
        import pymc_gvi

        return lambda model: pymc_gvi.sample(model=model, **quiet)
    if method.startswith("nutpie"):
        import nutpie

        if method == "nutpie compile":
            return lambda model: (nutpie.compile_pymc_model(model), sys.exit())
        options = {"draws": 1000, "chains": 4, "seed": 0, "progress_bar": False}
        options["adaptation"] = "low_rank" if method == "nutpie low-rank" else "diag"
        return lambda model: partial(nutpie.sample, nutpie.compile_pymc_model(model), **options)
    if method == "ADVI":
        return lambda model: pm.fit(model=model, **quiet).sample(4000)
    from pymc_extras import inference

    return {
        "Laplace": lambda model: inference.fit_laplace(model=model, draws=4000, **quiet),
        "Pathfinder": lambda model: inference.fit_pathfinder(model=model, num_draws=4000, **quiet),
        "DADVI": lambda model: inference.fit_dadvi(model=model, n_draws=4000, **quiet),
    }[method]


def timed(call, limit):
    signal.alarm(int(limit))
    started, result = time.perf_counter(), call()
    signal.alarm(0)
    return result, time.perf_counter() - started


def run_here(path, name, method, limit, output):
    sample, model = sampler(method), runpy.run_path(path)["build"](name)
    with model:
        (_, first), (result, seconds) = (timed(partial(sample, model), 600) for _ in range(2))
    if callable(result):  # nutpie has only compiled so far.
        result, sampling = timed(result, limit)
        first, seconds = first + sampling, seconds + sampling
    posterior = result.posterior
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    draws = {
        x: posterior[x].transpose("chain", "draw", ...).to_numpy() for x in posterior.data_vars
    }
    np.savez(output, _first=first, _seconds=seconds, _peak=peak, **draws)


def run_fresh(path, name, method, limit, cache=None, python=sys.executable):
    """Run this file in a new process. Return its time, memory and error, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        output, cache = Path(folder, "draws.npz"), cache or folder
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        command = [python, __file__, "--child", path, name, method, str(int(limit)), output]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True)
        if done.returncode > 0:
            print(f"{method} failed on {name}: {done.stderr.decode()[-300:]}", file=sys.stderr)
        if not output.exists():
            return {}
        arrays = dict(np.load(output))
    row = {name: float(arrays.pop(f"_{name}")) for name in ("first", "seconds", "peak")}
    posterior = xr.Dataset(
        {
            name: (["chain", "draw", *(f"{name}_{i}" for i in range(x.ndim - 2))], x)
            for name, x in arrays.items()
        }
    )
    suite = runpy.run_path(path)
    error = max(suite["score"](name, posterior).values())
    return row | {"error": error, "is_right": error <= suite.get("LIMIT", LIMIT)}


def measure(path, options, cache):
    suite, limit = runpy.run_path(path), options.timeout
    names = [x for x in suite["NAMES"] if not options.models or x in options.models]
    with ThreadPoolExecutor(2) as pool:
        lacking = [] if options.cache else names
        list(pool.map(lambda x: run_fresh(path, x, "nutpie compile", limit, cache), lacking))
    for name in names:
        runs = {x: run_fresh(path, name, x, limit) for x in ("GVI", "GVI without JAX")}
        runs["nutpie"] = first = run_fresh(path, name, "nutpie", limit, cache)
        # The other metric is stopped once it can no longer be the better one.
        rest = first["seconds"] + 1 if first.get("is_right") else limit
        runs["nutpie low-rank"] = run_fresh(path, name, "nutpie low-rank", rest, cache)
        for method in options.also:
            python = options.extras_python if method in EXTRAS else sys.executable
            for _ in ("to fill the cache", "to time it"):
                runs[method] = run_fresh(path, name, method, limit, cache, python)
        for method, run in runs.items():
            print(name, method, run, file=sys.stderr, flush=True)
            yield {"model": name, "method": method} | run


def plot(table, path):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    for (method, rows), marker in zip(
        table.groupby("method", sort=False), "osD^vP*X", strict=False
    ):
        axis.scatter(
            rows.seconds, rows.error.clip(upper=100), label=method, marker=marker, alpha=0.8
        )
    axis.set(xscale="log", yscale="log", title="One point for each model and method")
    axis.set(xlabel="seconds to 4000 draws, warm", ylabel="worst error, in sds")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


def report(table):
    """Print GVI beside nutpie's faster right run, or beside its faster run if neither is right."""
    ours = table[table.method == "GVI"].set_index("model")
    rivals = table[table.method.isin(["nutpie", "nutpie low-rank"])].dropna()
    best = rivals.sort_values(["is_right", "seconds"], ascending=[False, True])
    both = ours.join(best.groupby("model").first().add_suffix(" of nutpie"))
    both["ratio"] = (both["seconds of nutpie"] / both.seconds).where(both.is_right.eq(True), 0)
    plain = table[table.method == "GVI without JAX"].set_index("model")
    both["ratio without JAX"] = (both["seconds of nutpie"] / plain.seconds).where(
        plain.is_right.eq(True), 0
    )
    both["first ratio"] = (both["first of nutpie"] / both["first"]).where(both.ratio != 0, 0)
    print(both.drop(columns="method").round(2).to_string())
    print(
        both[["ratio", "ratio without JAX", "first ratio"]].agg(["median", "min"]).round(1),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--suite", nargs="+", default=[str(Path(__file__).with_name("suite.py"))])
    parser.add_argument("--large", action="store_true", help="add 10,000 groups and a million rows")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--also", nargs="+", default=[], choices=["ADVI", *EXTRAS])
    parser.add_argument("--extras-python", default=sys.executable)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--cache", help="a folder in which nutpie has compiled these models")
    parser.add_argument("--figure", default="speed.png")
    parser.add_argument("--child", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_here(*options.child)
        sys.exit()
    tables = []
    large = [str(Path(__file__).with_name("large_models.py"))] * options.large
    with tempfile.TemporaryDirectory() as cache:
        for path in options.suite + large:
            tables.append(pd.DataFrame(measure(path, options, options.cache or cache)))
            report(tables[-1])
    plot(pd.concat(tables).dropna(), options.figure)
    if options.large:
        million_rows.main()
