"""Look for other modes, from dozens of starts in one batch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from pymc_gvi.graph.labels import on_own_scale
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.gaussian_fitter import DEAR_STEP, GaussianFitter, Optimum, finish
from pymc_gvi.inference.locate.outliers.explanations import APART
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.solvers.batch import minimise_each
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: The most starts that are tried unasked, the steps from each, and the most that are then fitted.
MOST_STARTS, STEPS, MOST_FITTED = 48, 40, 8
#: A mode whose Gaussian trails by this many nats is taken to hold under 1% of the mass.
GAP = 7.0


def find_modes(
    fitter: GaussianFitter, main: Optimum, wanted: int | None, rng: np.random.Generator
) -> tuple[list[Optimum], bool]:
    """Return the modes that hold mass, the best first, and whether one has relabelled copies."""
    problem, found, has_copies = fitter.problem, [main], False
    count = (
        wanted - 1
        if wanted
        else int(min(MOST_STARTS, 5 * DEAR_STEP // (STEPS * main.target.cost + 1)))
    )
    ends = _ends(problem, main, count, rng) if count and main.q.mean.size else np.zeros((0, 0))
    for _ in range(MOST_FITTED):
        for known in found if len(ends) else ():
            is_copy = _are_copies(problem, known.q, ends)
            ends, has_copies = ends[~is_copy], has_copies or any(is_copy)
        if not len(ends):
            break
        start, ends = main.q.at(ends[0]), ends[_are_apart(main.target, ends[0], ends)]
        optimum = finish(fitter.anchored(main.target, start, [x for x in found if x.settled]))
        mean = problem.graph.wrapped(optimum.q.mean, main.q.mean)
        if optimum.settled and not any(optimum is x for x in found):
            found.append(replace(optimum, q=optimum.q.at(mean)))
    # Newton's method may be slow where L-BFGS is not, so an unsettled start stays in the race.
    sound = [x for x in found if x.settled or not x.target.automatic] or [main]
    if not sound[1:]:
        return sound, bool(has_copies)
    common = replace(sound[0].target, data=main.target.data)
    values, modes = np.array([fitter.value(common, x.q) for x in sound]), []  # type: ignore[var-annotated]
    for i in np.argsort(values, kind="stable")[: np.sum(~(values > values.min() + GAP))]:
        mean = sound[i].q.mean[None]
        # Along a curved valley, a Gaussian may come to rest in several places.
        is_far = all(_distance(problem, x.q, sound[i].q) > APART for x in modes)
        if is_far and all(_are_apart(common, x.q.mean, mean)[0] for x in modes):
            is_new = not any(_are_copies(problem, x.q, mean)[0] for x in modes)
            modes, has_copies = modes + [sound[i]] * is_new, has_copies or not is_new
    return modes, bool(has_copies)


def restarted(fit: Fit, theta: np.ndarray, rng: np.random.Generator) -> Fit | None:
    """Return the fit at the mode that a chain has found, unless it is held where it is."""
    problem = fit.problem
    if problem.redescends or problem.family.is_rough or problem.without_gradient:
        return None
    start = Gaussian.independent(problem.family.pilot, theta, fit.sample(64, rng).std(axis=0) / 10)
    found = finish(GaussianFitter(problem, rng).anchored(fit.target, start))
    return fit.but(point=found.q, target=found.target).with_modes(()).judged(is_near=False)


def _ends(problem: Problem, main: Optimum, count: int, rng: np.random.Generator) -> np.ndarray:
    """Take starts downhill, and return those that end low enough to matter, the lowest first."""
    q, layout, structure = main.q, problem.graph.layout, problem.structure
    # The joint density is highest in a funnel's neck, so such scales stay where they are.
    is_free = np.isin(np.arange(layout.size), layout.indices(structure.centred_scales), invert=True)

    def precondition(slopes: np.ndarray) -> np.ndarray:
        return q.scale(q.pattern.join(*q.whiten(slopes * is_free))) * is_free

    starts = np.vstack([q.mean, *_starts(problem, main, rng, count)])[: count + 1]
    moves = is_free & _shared(problem)
    ends = minimise_each(main.target.energy, np.where(moves, starts, q.mean), precondition, STEPS)
    ends = problem.graph.wrapped(ends, q.mean)
    energies = main.target.energy(ends, gradient=False)[0]
    # A lower mode may be far wider.
    low = ends[np.argsort(energies)[: np.sum(energies < energies[0] + 3 * GAP)]]
    # The fit may lie on a saddle between modes, and then its own end is a start like any other.
    is_new = _are_apart(main.target, ends[0], low) if len(low) else np.zeros(0, bool)
    return np.vstack([low[is_new], ends[:1]]) if is_new.any() else low[:0]


def _distance(problem: Problem, one: Gaussian, other: Gaussian) -> float:
    gaps = np.abs(one.mean - other.mean) / np.sqrt(one.sd * other.sd)
    return gaps[_shared(problem)].max(initial=0)


def _shared(problem: Problem) -> np.ndarray:
    """Mark the coordinates other than group effects."""
    layout = problem.graph.layout
    return np.isin(np.arange(layout.size), layout.indices(problem.structure.effects), invert=True)


def _starts(
    problem: Problem, main: Optimum, rng: np.random.Generator, count: int
) -> Iterator[np.ndarray]:
    """Yield the fit's mirror image, points across the prior, and points on the way to those."""
    q, origin = main.q, problem.graph.start[: len(main.q.mean)]
    yield 2 * origin - q.mean
    probes = problem.graph.with_start_state(np.vstack([origin, origin + 0.01]))
    curvature = np.diff(main.target.prior.total(probes)[1], axis=0)[0] / 0.01
    spread = np.abs(q.mean - origin) + 10 * q.sd
    spread[curvature > 0] = curvature[curvature > 0] ** -0.5
    # Where a prior is doubted, the data may have a mode of their own far outside it.
    spread[problem.graph.layout.indices(problem.doubts)] *= 20
    levels = rng.permuted(np.tile(np.arange(count)[:, None], len(origin)), axis=0)
    noise = special.ndtri((levels + rng.uniform(0.2, 0.8, levels.shape)) / count)
    # Under a vague prior, most of it is of no interest.
    near = np.minimum((np.abs(q.mean - origin) + 3 * q.sd) / spread, 1)
    shrunk = near ** (rng.random((count, 1)) * (np.arange(count)[:, None] % 2))
    yield origin + spread * shrunk * noise


def _are_apart(target: Target, theta: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Say whether each point lies beyond a ridge, or far lower, and so not in the same valley."""
    lines = np.linspace(np.broadcast_to(theta, others.shape), others, 13)
    energies = target.energy(lines.reshape(-1, len(theta)), gradient=False)[0].reshape(13, -1)
    sides = np.minimum.accumulate(energies), np.minimum.accumulate(energies[::-1])[::-1]
    has_ridge = (energies > np.maximum(*sides) + 0.5).any(axis=0)
    return has_ridge | (energies[-1] < energies[0] - GAP)


def _are_copies(problem: Problem, q: Gaussian, thetas: np.ndarray) -> np.ndarray:
    """Say whether each point holds the same values as a mode, only in other places."""
    points = np.vstack([q.mean + q.sd, q.mean, thetas])
    values = np.hstack(list(on_own_scale(problem.graph, points).values()))
    (wide, own), others = values[:2], values[2:]
    order = np.argsort(own)
    sd = np.abs(wide - own) + 1e-12
    is_moved = (np.abs(others - own) > APART * sd).any(axis=1)
    return is_moved & (np.abs(np.sort(others) - own[order]) <= sd[order]).all(axis=1)
