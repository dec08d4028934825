"""Places to start: the initial point, across the prior, or fits that outliers have not moved."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.fitting.gaussian_fitter import GaussianFitter, Optimum
from pymc_gvi.objective.labels import on_own_scale
from pymc_gvi.objective.problem import Problem
from pymc_gvi.solvers.gaussian import Gaussian

#: The sd of the noise that moves a start off a saddle.
JITTER = 0.1


def first_point(problem: Problem, rng: np.random.Generator) -> np.ndarray:
    """Return the model's initial point, mended where a wide prior or a product spoils it."""
    graph, structure = problem.graph, problem.structure
    point = graph.start[: graph.layout.size].copy()
    if not structure.has_products:
        return point
    free = [slot for slot in graph.layout.continuous if slot.name not in graph.placed]
    # The data cannot tell a huge factor times a tiny one from two of ordinary size.
    offsets = -np.arange(0, 30, 0.5)[:, None]
    for slot in (x for x in free if x.name in structure.scales):
        line = np.tile(point, (len(offsets), 1))
        line[:, slot.columns] = np.minimum(line[:, slot.columns], 10) + offsets
        sizes = on_own_scale(graph, line)[slot.name]
        if sizes.shape[1] == slot.size and (sizes[-1] <= 1).all():
            point[slot.columns] = line[np.argmax(sizes <= 1, axis=0), np.r_[slot.columns]]
    # Where both factors are zero, neither has a gradient.
    for slot in (x for x in free if x.size > 1 and x.name not in structure.scales):
        point[slot.columns] += rng.normal(0, JITTER, slot.size)
    return point


def held_scales(problem: Problem) -> np.ndarray:
    """Return the coordinates of the scales that wait until their effects have spread out."""
    structure = problem.structure
    names = [
        x for x in structure.group_scales if x in structure.centred_scales or structure.has_products
    ]
    return problem.graph.layout.indices(names)


def dispersed_starts(
    fitter: GaussianFitter, main: Optimum, wanted: int | None, rng: np.random.Generator
) -> Iterator[Gaussian]:
    """Yield starts across the prior, to find a second mode. Scales stay where they are."""
    problem, q = fitter.problem, main.q
    layout, origin = problem.graph.layout, problem.graph.start[: len(q.mean)]
    free = np.ones(len(origin), dtype=bool)
    free[layout.indices(problem.structure.scales - problem.graph.in_intervals)] = False
    points = [np.where(free, 2 * origin - q.mean, q.mean)]

    free[layout.indices(problem.structure.effects)] = False
    probes = problem.graph.with_start_state(np.vstack([origin, origin + 0.01 * free]))
    curvature = np.diff(main.target.prior.total(probes)[1], axis=0)[0] / 0.01
    spread = np.abs(q.mean - origin) + 10 * q.sd
    spread[curvature > 0] = curvature[curvature > 0] ** -0.5
    for _ in range(max(3, (wanted or 0) // 2)):
        offset = spread * rng.uniform(0.7, 1.5, len(origin))
        offset *= rng.choice([-1, 1], len(origin))
        points += [np.where(free, origin + side, q.mean) for side in (offset, -offset)]
    for point in points:
        if wanted or not _slopes_down(main, point):
            yield q.at(point)


def _slopes_down(optimum: Optimum, point: np.ndarray) -> bool:
    """Say whether the energy falls all along the line to the optimum, so no mode lies on it."""
    shares = np.concatenate([np.linspace(1, 0.2, 9), 0.2 * 0.6 ** np.arange(1, 8)])[:, None]
    line = optimum.q.mean + shares * (point - optimum.q.mean)
    energies = np.minimum(optimum.target.energy(line, gradient=False)[0], 1e300)
    return bool(np.all(energies <= np.minimum.accumulate(energies) + 0.5))
