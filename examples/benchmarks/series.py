"""CPU time and peak memory of the sparse family on ever longer series and larger maps.

These are q's own fit, with no chains. Sizes rise, so the peak so far is that of the last fit.

    python examples/benchmarks/series.py walk 2000 20000
    python examples/benchmarks/series.py map 500 5000
"""

import argparse
import resource
import time

import numpy as np
import pymc as pm

from pymc_gvi.api.preparation import prepare
from pymc_gvi.inference.run import solved


def walk(size, rng):
    """A random walk seen through noise, with a step size of 0.1."""
    y = rng.normal(np.cumsum(rng.normal(0, 0.1, size)), 1)
    first, scale = pm.Normal.dist(0, 5), pm.HalfNormal("scale")
    level = pm.GaussianRandomWalk("level", sigma=scale, init_dist=first, shape=size)
    pm.Normal("y", level, pm.HalfNormal("noise", 2), observed=y)


def lattice(size, rng):
    """Counts on a square map, with an ICAR effect."""
    side = round(size**0.5)
    places, (east, north) = np.arange(side**2).reshape(side, side), np.indices((side, side))
    left = np.r_[places[:-1].ravel(), places[:, :-1].ravel()]
    right = np.r_[places[1:].ravel(), places[:, 1:].ravel()]
    y = rng.poisson(np.exp(2 + np.sin(east / 3) * np.cos(north / 4))).ravel()
    x = pm.Flat("x", shape=side**2)
    pm.Potential("map", -((x[left] - x[right]) ** 2).sum() / 2 - (x.mean() / 0.001) ** 2 / 2)
    pm.Poisson("y", pm.math.exp(pm.Normal("mu", 0, 5) + pm.HalfNormal("scale") * x), observed=y)


if __name__ == "__main__":
    kinds = {"walk": walk, "map": lattice}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("sizes", type=int, nargs="+")
    options = parser.parse_args()
    for size in sorted(options.sizes):
        with pm.Model() as model:
            kinds[options.kind](size, np.random.default_rng(0))
        started = time.process_time()
        fit = solved(prepare(model), 0)
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        scale = np.exp(
            fit.sample(200, np.random.default_rng(0))[:, fit.graph.layout["scale"].start]
        )
        print(
            f"{size}: {fit.problem.family.name}, {seconds:.1f} s, {peak:.2f} GB, "
            f"scale {scale.mean():.3f} +- {scale.std():.3f}, warnings {fit.verdict.warnings}"
        )
