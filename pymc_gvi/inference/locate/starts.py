"""Where the first fit starts."""

import numpy as np

from pymc_gvi.graph.distributions import is_discrete
from pymc_gvi.graph.labels import on_own_scale
from pymc_gvi.inference.objective.problem import Problem

#: The sd of the noise that moves a start off a saddle.
JITTER = 0.1


def first_point(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Return the model's initial point, mended where a wide prior or a product spoils it."""
    graph, structure = problem.graph, problem.structure
    point = graph.origin.copy()
    # Behind a link, effects are of the order of 1 whatever their prior allows.
    rvs = [x.distribution for x in graph.observations.values()]
    is_linked = bool(rvs) and all(x is not None and is_discrete(x) for x in rvs)
    scales = structure.scales if structure.has_products else structure.group_scales * is_linked
    free = [slot for slot in graph.layout.continuous if slot.name not in graph.placed]
    # The data cannot tell a huge factor times a tiny one from two of ordinary size.
    offsets = -np.arange(0, 30, 0.5)[:, None]
    for slot in (x for x in free if x.name in scales):
        line = np.tile(point, (len(offsets), 1))
        line[:, slot.columns] = np.minimum(line[:, slot.columns], 10) + offsets
        sizes = on_own_scale(graph, line)[slot.name]
        if sizes.shape[1] == slot.size and (sizes[-1] <= 1).all():
            point[slot.columns] = line[np.argmax(sizes <= 1, axis=0), np.r_[slot.columns]]
    # Where both factors are zero, neither has a gradient.
    for slot in free if structure.has_products else ():
        if slot.size > 1 and slot.name not in structure.scales:
            point[slot.columns] += rng.normal(0, JITTER, slot.size)
    return point


def held_scales(problem: Problem) -> np.ndarray:
    """Return the coordinates of the scales that wait until their effects have spread out."""
    structure = problem.structure
    waiting = structure.scales if structure.has_products else structure.centred_scales
    return problem.graph.layout.indices(x for x in structure.group_scales if x in waiting)
