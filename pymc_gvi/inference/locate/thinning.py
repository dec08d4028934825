"""Fit large data on a sample of the rows, with a few passes over them all to correct its slope."""

from dataclasses import replace
from functools import partial

import numpy as np

from pymc_gvi.inference.locate.fitter import Descent, Fitter, Optimum
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Target

#: The slope is corrected at most this often, until the fit moves by less than this many sds.
MAX_PASSES, AT_REST = 6, 0.2
#: The sample serves if its curvature is off by less than this share in the worst direction. An sd
#: is then off by half of that at most.
MAX_CURVATURE_ERROR = 0.1
#: The steps of the power iteration that finds that direction.
PROBES = 4


def on_all_rows(fitter: Fitter, found: Optimum, rng: np.random.Generator) -> Descent:
    """Carry an optimum that was found on a sample over to all the rows."""
    if not found.target.is_sampled:
        return found
    whole, q = replace(found.target.on_samples({}), fences=()), found.q
    target = whole.thinned(fitter.problem.stand_in_size, rng)
    if target.is_sampled and not whole.is_anchored and not whole.states.size:
        for _ in range(MAX_PASSES):
            before = q
            tilted = target.each(partial(Scored.tilted_at, theta=q.mean))
            optimum = yield from fitter.settle(tilted, q)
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
    targets: list[Target] = [optimum.target, optimum.target.on_samples({})]
    step = rng.standard_normal((1, len(q.pattern.order)))
    for _ in range(PROBES):
        theta = centre + q.scale(step / np.linalg.norm(step))
        thin, full = (x.energy(theta, "only")[1] for x in targets)
        step = q.pull(full - thin)
        size = float(np.linalg.norm(step))
        if not 0 < size < MAX_CURVATURE_ERROR:
            break
    return size
