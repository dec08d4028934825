"""A fit on Parquet data larger than its workers' memory, beside the same fit in memory.

One worker is closed half way through a second fit.

    python examples/benchmarks/partitioned.py [--partitions 140]
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
from distributed import Client, LocalCluster

import pymc_gvi as gvi

ROWS, COLUMNS, WORKERS, MEGABYTES = 50_000, 40, 2, 1000


def build(rows):
    X = rows.drop(columns="y").to_numpy()
    with pm.Model() as model:
        mean = pm.math.dot(X, pm.Normal("b", 0, 5, shape=COLUMNS))
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=rows.y.to_numpy())
    return model


def write(folder, partitions):
    rng = np.random.default_rng(0)
    for i in range(partitions):
        X = rng.normal(size=(ROWS, COLUMNS))
        y = X.mean(axis=1) + rng.normal(size=ROWS)
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(Path(folder, f"{i:03}.parquet"))


def fit(model, callbacks=()):
    started = time.perf_counter()
    approx = gvi.GVI(model=model, starts=1, random_seed=0).fit(
        callbacks=callbacks, progressbar=False
    )
    draws = approx.sample(4000).posterior["b"].to_numpy()[0]
    return draws, len(approx.hist), time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=140)
    partitions = parser.parse_args().partitions
    options = {"threads_per_worker": 1, "memory_limit": f"{MEGABYTES}MB", "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=WORKERS, **options) as cluster,
        Client(cluster) as client,
    ):
        write(folder, partitions)
        size = partitions * ROWS * (COLUMNS + 1) * 8e-6
        print(f"{size:.0f} MB of data, {WORKERS} workers of {MEGABYTES} MB")
        exact, _, seconds = fit(build(pd.read_parquet(folder)))
        print(f"in memory: {seconds:.0f} s")

        def close_a_worker(approx, losses, step):
            if step == 3:
                cluster.scale(WORKERS - 1)

        model = gvi.Partitioned(build, dd.read_parquet(folder), client)
        for label, callbacks in (("on Dask", []), ("losing a worker", [close_a_worker])):
            draws, steps, seconds = fit(model, callbacks)
            gap = np.abs(draws.mean(axis=0) - exact.mean(axis=0)) / exact.std(axis=0)
            spread = np.abs(np.log(draws.std(axis=0) / exact.std(axis=0)))
            print(
                f"{label}: {seconds:.0f} s, {steps} steps, {len(client.nthreads())} workers left; "
                f"means off by {gap.max():.3f} sd, sds by {spread.max():.3f}"
            )
