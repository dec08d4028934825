"""
The cost of an exact update
===========================

Times ``GaussianLinear.update``, input checks and solution included, against ``numpy.linalg.lstsq``.
The targets are at most twice the time of ``lstsq``, and at most eleven times the time for ten
times the rows. The default size needs about 1 GB of memory.
"""

import argparse
import timeit

import numpy as np

from pymc_gvi.conjugate import GaussianLinear

parser = argparse.ArgumentParser(description="Time an exact update against least squares.")
parser.add_argument("--rows", type=int, default=1_000_000)
parser.add_argument("--features", type=int, default=50)
parser.add_argument("--repeats", type=int, default=5)
args = parser.parse_args()

rng = np.random.default_rng(0)
X = rng.standard_normal((args.rows, args.features))
y = X @ rng.standard_normal(args.features) + rng.standard_normal(args.rows)
prior, tenth = GaussianLinear(mean=0, cov=1e12, sigma=1), args.rows // 10

# The posterior is solved when first read, so each update is timed up to its mean.
tasks = {
    "lstsq": lambda: np.linalg.lstsq(X, y)[0],
    "update": lambda: prior.update(X, y).mean,
    "update, a tenth of the rows": lambda: prior.update(X[:tenth], y[:tenth]).mean,
}
np.testing.assert_allclose(tasks["update"](), tasks["lstsq"](), atol=1e-9)

rounds = [[timeit.timeit(task, number=1) for task in tasks.values()] for _ in range(args.repeats)]
lstsq, update, small = seconds = np.median(rounds, axis=0)

print(f"{args.rows:,} rows by {args.features} features, median of {args.repeats}")
for name, value in zip(tasks, seconds, strict=True):
    print(f"{name:30}{value:8.3f} s")
print(f"{'update / lstsq':30}{update / lstsq:8.2f}   (target: 2 or less)")
print(f"{'ten times the rows':30}{update / small:8.2f}   (target: 11 or less)")
