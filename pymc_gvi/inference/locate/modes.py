"""Look for other modes, from dozens of starts in one batch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pymc_gvi.families.sparse_density import Member
from pymc_gvi.graph.labels import on_own_scale
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.fitter import Fitter, Optimum
from pymc_gvi.inference.locate.gaussian_fitter import DEAR_STEP
from pymc_gvi.inference.locate.outliers.explanations import APART
from pymc_gvi.inference.locate.outliers.wording import largest_gap
from pymc_gvi.inference.locate.sparse_fitter import fitter_for
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.runtime import finish
from pymc_gvi.numerics.solvers.batch import minimise_each
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.verdict import Finding

#: The most starts that are tried unasked, the steps from each, and the most that are then fitted.
MOST_STARTS, STEPS, MOST_FITTED = 48, 40, 8
#: The search ends once this many of those have led to nothing new.
MOST_IN_VAIN = 2
#: A mode whose Gaussian trails by this many nats is taken to hold under 1% of the mass.
GAP = 7.0


@dataclass(frozen=True)
class Modes:
    """The modes that hold mass. The best comes first.

    Attributes
    ----------
    has_copies
        Whether the posterior repeats a mode with its labels switched.
    has_moved
        Whether the first descent ended far lower than these.
    left
        Where it did, if that is a mode too, with the nats by which it trails.
    """

    modes: list[Optimum]
    has_copies: bool = False
    has_moved: bool = False
    left: tuple[Gaussian, float] | None = None

    def notes(self, graph: ModelGraph, final: Gaussian) -> Iterator[Finding]:
        if self.has_copies:
            yield Finding(
                "label_switching",
                "The posterior is the same with some labels switched, and the draws keep to one "
                "order.",
            )
        if self.left:
            name, _, change = largest_gap(graph, self.left[0], final.mean)
            yield Finding(
                "higher_mode",
                f"The fit left the mode nearest its start for one that is {self.left[1]:.3g} nats "
                f"higher, which moves {name!r} {change}. A log density that clips its argument "
                "can have such a mode by accident.",
                "To stay at the first mode, pass starts=1, and start= to choose it.",
                name,
                self.left[1],
            )


def find_modes(
    fitter: Fitter, main: Optimum, wanted: int | None, rng: np.random.Generator
) -> Modes:
    problem, target, found, has_copies = fitter.problem, main.target, [main], False
    affordable = int(min(MOST_STARTS, 5 * DEAR_STEP // (STEPS * target.cost + 1)))
    count = wanted - 1 if wanted else affordable
    if wanted == 1 or not main.q.mean.size or main.value == np.inf:
        return Modes(found)

    def add(start: Gaussian) -> None:
        optimum = finish(fitter.anchored(target, start, [x for x in found if x.settled]))
        mean = problem.graph.wrapped(optimum.q.mean, main.q.mean)
        if optimum.settled and not any(optimum is x for x in found):
            found.append(replace(optimum, q=optimum.q.at(mean)))

    if problem.doubts:
        # The data may have a mode of their own, far outside a doubted prior.
        wide = {n: pt.switch(pt.isinf(y), x, y / 100) for n, (x, y) in problem.doubts.items()}
        vague = problem.prior(instead=wide)
        add(finish(fitter.settle(replace(target, prior=vague), main.q)).q)
    ends, known_before = _ends(problem, found, count, rng), len(found)
    for tried in range(MOST_FITTED):
        for known in found if len(ends) else ():
            is_copy = _are_copies(problem, known.q, ends)
            ends, has_copies = ends[~is_copy], has_copies or any(is_copy)
        if not len(ends) or tried - (len(found) - known_before) >= MOST_IN_VAIN:
            break
        add(fitter.moved(main.q, ends[0]))
        ends = ends[_are_apart(target, ends[0], ends)]
    # Newton's method may be slow where L-BFGS is not, so an unsettled start stays in the race.
    sound = [x for x in found if x.settled or not x.target.automatic] or [main]
    if len(sound) == 1 and sound[0] is main:
        return Modes(sound, bool(has_copies))
    common = sound[0].target
    values, modes = np.array([fitter.value(common, x.q) for x in sound]), list[Optimum]()
    for i in np.argsort(values, kind="stable")[: np.sum(~(values > values.min() + GAP))]:
        mean = sound[i].q.mean[None]
        # Along a curved valley, a Gaussian may come to rest in several places.
        is_far = all(_distance(problem, x.q, sound[i].q) > APART for x in modes)
        if is_far and all(_are_apart(common, x.q.mean, mean)[0] for x in modes):
            is_new = not any(_are_copies(problem, x.q, mean)[0] for x in modes)
            modes, has_copies = modes + [sound[i]] * is_new, has_copies or not is_new
    gap = float(values[0] - values.min())
    has_moved = all(_distance(problem, x.q, main.q) > APART for x in modes)
    is_left = has_moved and sound[0] is main and main.settled and gap > GAP
    is_left = is_left and _has_ridge(_lines(common, main.q.mean, modes[0].q.mean[None]))[0]
    return Modes(modes, bool(has_copies), has_moved, (main.q, gap) if is_left else None)


def restarted(fit: Fit, theta: np.ndarray, rng: np.random.Generator) -> Fit | None:
    """Return the fit at the mode that a chain has found, unless that may go through outliers."""
    problem = fit.problem
    if problem.without_gradient or any(x.redescends for x in fit.target.losses.values()):
        return None
    start = Gaussian.independent(problem.family.pilot, theta, fit.sample(64, rng).std(axis=0) / 10)
    found = finish(fitter_for(problem, rng).anchored(fit.target, start))
    return fit.but(point=found.q, target=found.target).with_modes(()).judged(is_near=False)


def _ends(
    problem: Problem, known: list[Optimum], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Take starts downhill, and return those that end low enough to matter, the lowest first."""
    main, layout, structure = known[0], problem.graph.layout, problem.structure
    q = main.q
    if not count:
        return np.zeros((0, layout.size))
    # The joint density is highest in a funnel's neck, so such scales stay where they are. A
    # series can follow its rows, which gives the scale of the noise a neck too.
    held = structure.scales if isinstance(q, Member) else structure.centred_scales
    is_free = ~layout.marks(held)

    def precondition(slopes: np.ndarray, _: np.ndarray) -> np.ndarray:
        return q.times_covariance(slopes * is_free) * is_free

    starts = np.vstack([q.mean, *_starts(problem, known, rng, count)])[: count + 1]
    starts = np.where(is_free & _shared(problem), starts, q.mean)
    ends = minimise_each(lambda _: main.target.energy, starts, precondition, STEPS)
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
    """Mark the coordinates other than group effects, of which a doubted variable is none."""
    return ~problem.graph.layout.marks(set(problem.structure.effects) - set(problem.doubts))


def _starts(
    problem: Problem, known: list[Optimum], rng: np.random.Generator, count: int
) -> Iterator[np.ndarray]:
    """Yield the fit's mirror image, points across the prior, and points on the way to those."""
    main, q = known[0], known[0].q
    origin = problem.graph.origin
    yield 2 * origin - q.mean
    for other in (x.q for x in known[1:]):
        # Each doubted prior may be right or wrong by itself.
        swaps = np.eye(len(origin), dtype=bool)[main.distance(other) > APART]
        yield from (np.where(swaps, q.mean, other.mean), np.where(swaps, other.mean, q.mean))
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
    energies = _lines(target, theta, others)
    return _has_ridge(energies) | (energies[-1] < energies[0] - GAP)


def _lines(target: Target, theta: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the energies on the way from ``theta`` to each other point, as columns."""
    lines = np.linspace(np.broadcast_to(theta, others.shape), others, 13)
    return target.energy(lines.reshape(-1, len(theta)), gradient=False)[0].reshape(13, -1)


def _has_ridge(energies: np.ndarray) -> np.ndarray:
    sides = np.minimum.accumulate(energies), np.minimum.accumulate(energies[::-1])[::-1]
    return (energies > np.maximum(*sides) + 0.5).any(axis=0)


def _are_copies(problem: Problem, q: Gaussian, thetas: np.ndarray) -> np.ndarray:
    """Say whether each point holds the same values as a mode, only in other places."""
    points = np.vstack([q.mean + q.sd, q.mean, thetas])
    values = np.hstack(list(on_own_scale(problem.graph, points).values()))
    (wide, own), others = values[:2], values[2:]
    order = np.argsort(own)
    sd = np.abs(wide - own) + 1e-12
    is_moved = (np.abs(others - own) > APART * sd).any(axis=1)
    return is_moved & (np.abs(np.sort(others) - own[order]) <= sd[order]).all(axis=1)
