"""Test RMSE and NLL of the network and the sparse GP on six UCI regression sets.

The folder holds ``NAME.csv.gz``, with a header and the target last, and ``NAME.splits.json.gz``,
a list of lists of test rows counted from 0. Each fit is appended to the results file as it ends.
Fits that are already there are skipped, and the tables cover the whole file.
"""

import argparse
import gzip
import json
import logging
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from scipy import special, stats

import pymc_gvi as gvi

SETS = ["concrete", "energy", "yacht", "wine-red", "power", "kin8nm"]
MODELS = {"network": "neural_network", "gp": "sparse_gp"}
METHODS = {
    "vi": {},
    "renyi-0.5": {"divergence": gvi.Renyi(0.5)},
    "renyi-2": {"divergence": gvi.Renyi(2.0)},
    "beta-1.25": {"loss": gvi.BetaLoss(1.25)},
    "gamma-1.25": {"loss": gvi.GammaLoss(1.25)},
}
TARGETS = ["clean", "corrupted"]
KEYS = ["model", "targets", "method", "data", "split"]
#: The share of the training targets that are corrupted, and by how many sds they are raised.
SHARE, SHIFT = 0.1, 6.0


def run(folder: Path, model: str, targets: str, method: str, data: str, split: int) -> dict:
    """Fit the training rows of one split, and score its test rows, which are never corrupted."""
    table = pd.read_csv(folder / f"{data}.csv.gz").to_numpy(float)
    rows = json.loads(gzip.decompress((folder / f"{data}.splits.json.gz").read_bytes()))[split]
    train, test = np.delete(table, rows, axis=0), table[rows]
    if targets == "corrupted":
        shuffled = np.random.default_rng(split).permutation(len(train))
        train[shuffled[: round(SHARE * len(train))], -1] += SHIFT * train[:, -1].std()

    start = time.process_time()
    with getattr(gvi.models, MODELS[model])(train[:, :-1], train[:, -1]) as fitted:
        idata = gvi.sample(500, chains=1, progressbar=False, random_seed=split, **METHODS[method])
    seconds = time.process_time() - start

    means, sds = likelihoods(fitted, idata, test[:, :-1])
    log_density = special.logsumexp(stats.norm.logpdf(test[:, -1], means, sds), 0, 1 / len(means))
    return {
        "rmse": np.sqrt(np.mean((means.mean(axis=0) - test[:, -1]) ** 2)),
        "nll": -log_density.mean(),
        "cpu_seconds": seconds,
        "converged": idata.posterior.attrs["converged"],
    }


def likelihoods(model: pm.Model, idata, rows: np.ndarray) -> np.ndarray:
    """Return the mean and the sd of the Normal likelihood, at each draw and new row."""
    model.set_data("X", rows)
    node = model["y"].owner
    parameters = pytensor.function(model.free_RVs, node.op.dist_params(node), mode="FAST_COMPILE")
    draws = zip(*(idata.posterior[rv.name].values[0] for rv in model.free_RVs), strict=True)
    return np.stack([np.broadcast_arrays(*parameters(*draw)) for draw in draws], axis=1)


def report(results: pd.DataFrame) -> None:
    """Print mean ± standard error (splits), by itself and against clean VI on the same splits."""
    baseline = results.query("targets == 'clean' and method == 'vi'")
    paired = results.merge(baseline, "left", ["model", "data", "split"], suffixes=("", "_vi"))
    paired = paired.set_index(KEYS)
    tables = {
        "RMSE": paired.rmse,
        "NLL": paired.nll,
        "RMSE over clean VI's": paired.rmse / paired.rmse_vi,
        "NLL less clean VI's": paired.nll - paired.nll_vi,
        "CPU seconds": paired.cpu_seconds,
        "Share without a warning": paired.converged,
    }
    for title, values in tables.items():
        groups = values.dropna().groupby(KEYS[:-1])
        cells = groups.agg(lambda x: f"{x.mean():.3f} ± {x.sem():.3f} ({len(x)})")
        print(f"\n{title}\n{cells.unstack('data', fill_value='').to_string()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, default=Path("uci.csv"))
    parser.add_argument("--splits", type=int, default=20, help="0 only prints the tables")
    choices = {"models": MODELS, "targets": TARGETS, "methods": METHODS, "sets": SETS}
    for name, options in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(options), default=list(options))
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)

    path = args.results
    done = set(pd.read_csv(path)[KEYS].itertuples(index=False)) if path.exists() else set()
    for split, *case in product(range(args.splits), *(getattr(args, name) for name in choices)):
        if (key := (*case, split)) not in done:
            row = dict(zip(KEYS, key, strict=True)) | run(args.folder, *key)
            pd.DataFrame([row]).to_csv(path, mode="a", header=not path.exists(), index=False)
    report(pd.read_csv(path))


if __name__ == "__main__":
    main()
