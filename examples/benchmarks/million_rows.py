"""A robust logistic regression on a million rows: in memory, on Dask, and by statsmodels.

statsmodels gives the maximum-likelihood estimate alone. The Dask cluster has two worker processes
at Dask's defaults, which hold the data and have imported the libraries before the clock starts.

    python examples/benchmarks/million_rows.py
"""

import json
import resource
import subprocess
import sys
import time
from contextlib import ExitStack

import large_models
import numpy as np
import pandas as pd

ROWS, COLUMNS, PARTITIONS = 10**6, 20, 4
METHODS = ("statsmodels", "in memory", "on Dask")


def build(rows):
    return large_models.logistic_model(rows.drop(columns="y").to_numpy(), rows.y.to_numpy())


def import_libraries():
    import pymc_gvi  # noqa: F401


def on_dask(X, y, stack):
    import dask.dataframe as dd
    from distributed import Client, wait

    import pymc_gvi as gvi

    client = stack.enter_context(Client(n_workers=2, threads_per_worker=1, dashboard_address=None))
    frame = dd.from_pandas(pd.DataFrame(X).add_prefix("x").assign(y=y), PARTITIONS).persist()
    wait(frame)
    client.run(import_libraries)
    return gvi.Partitioned(build, frame, client)


def run_here(method):
    import statsmodels.api as sm

    import pymc_gvi as gvi

    X, y = large_models.logistic_data(ROWS, COLUMNS)
    with ExitStack() as stack:
        if method == "statsmodels":
            started = time.perf_counter()
            result = sm.Logit(y, X).fit(disp=False)
            mean, sd = result.params, result.bse
        else:
            model = (
                on_dask(X, y, stack) if method == "on Dask" else large_models.logistic_model(X, y)
            )
            started = time.perf_counter()
            idata = gvi.sample(
                model=model, loss=gvi.BetaLoss(1.25), random_seed=0, progressbar=False
            )
            draws = idata.posterior["b"].to_numpy().reshape(-1, COLUMNS)
            mean, sd = draws.mean(axis=0), draws.std(axis=0)
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"seconds": seconds, "peak": peak, "mean": [*mean], "sd": [*sd]}))


def main():
    before = None
    for method in METHODS:
        command = [sys.executable, __file__, method]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        result = json.loads(output.splitlines()[-1])
        line = f"{method}: {result['seconds']:.1f} s, peak {result['peak']:.2f} GB"
        if before:
            gap = np.abs(np.subtract(result["mean"], before["mean"]) / before["sd"]).max()
            spread = np.abs(np.log(np.divide(result["sd"], before["sd"]))).max()
            line += f"; against the line above, {result['seconds'] / before['seconds']:.1f} times"
            line += f" as long, means within {gap:.2f} sd and sds within {spread:.0%}"
        print(line, flush=True)
        before = result


if __name__ == "__main__":
    run_here(sys.argv[1]) if sys.argv[1:] else main()
