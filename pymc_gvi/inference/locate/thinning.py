"""Fit large data on a sample of the rows, with a few passes over them all to correct its slope."""

from dataclasses import replace

import numpy as np

from pymc_gvi.inference.locate.gaussian_fitter import GaussianFitter, NewtonSteps, Optimum
from pymc_gvi.inference.objective.data import Data, Subset
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import StandIn, Target

#: The rows that stand in for all: this many, or this many for each parameter.
STAND_IN_ROWS, ROWS_PER_PARAMETER = 20_000, 2000
#: The slope is corrected at most this often, until the fit moves by less than this many sds.
MAX_PASSES, AT_REST = 6, 0.2
#: The sample serves if its curvature is off by less than this share in the worst direction. An sd
#: is then off by half of that at most.
MAX_CURVATURE_ERROR = 0.1
#: The steps of the power iteration that finds that direction.
PROBES = 4


def stand_in_size(problem: Problem) -> int:
    return max(STAND_IN_ROWS, ROWS_PER_PARAMETER * problem.family.size)


def subsample(data: Data, size: int, rng: np.random.Generator) -> Subset:
    """Choose rows of the variables that have far more than ``size``."""
    return {
        name: np.sort(rng.choice(rows, size, replace=False))
        for name, rows in data.rows.items()
        if rows > 3 * size
    }


def on_all_rows(
    fitter: GaussianFitter, found: Optimum, problem: Problem, rng: np.random.Generator
) -> NewtonSteps:
    """Carry an optimum that was found on some of the rows over to all of ``problem``'s."""
    sample = found.target.data
    data = problem.data if problem.partitions else sample
    whole, q = replace(found.target, data=data, subset={}, fences=()), found.q
    subset = subsample(sample, stand_in_size(problem), rng)
    if (subset or sample is not data) and not data.anchored and not whole.states.size:
        target = replace(whole, stand_in=StandIn(sample, subset, {}))
        for _ in range(MAX_PASSES):
            before = q
            optimum = yield from fitter.settle(target.tilted_at(q.mean), q)
            target, q = optimum.target, optimum.q
            if not optimum.settled:
                q = found.q
                break
            if optimum.distance(before).max(initial=0) < AT_REST:
                if _curvature_error(optimum, before.mean, rng) < MAX_CURVATURE_ERROR:
                    return optimum
                break
    # A rare category or a few rows of high leverage can hold all that is known of a parameter.
    return (yield from fitter.anchored(whole, q))


def _curvature_error(optimum: Optimum, centre: np.ndarray, rng: np.random.Generator) -> float:
    """Return the largest gap between the sample's curvature and the data's, in q's units."""
    q, size = optimum.q, 0.0
    targets: list[Target] = [optimum.target, optimum.target.on_rows({})]
    step = rng.standard_normal((1, len(q.pattern.order)))
    for _ in range(PROBES):
        theta = centre + q.scale(step / np.linalg.norm(step))
        thin, full = (x.energy(theta, "only")[1] for x in targets)
        step = np.hstack([x.reshape(1, -1) for x in q.whiten(full - thin)])
        size = float(np.linalg.norm(step))
        if not 0 < size < MAX_CURVATURE_ERROR:
            break
    return size
