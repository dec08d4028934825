"""The coordinates that the chains move in, and how those are learnt from their draws."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from scipy import special

from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.graph.structure.effects import Effect, find_effects
from pymc_gvi.inference.draw.noncentring import Noncentring
from pymc_gvi.inference.fit import Fit
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.hamiltonian import Force, Potential, State, are_far_up
from pymc_gvi.numerics.solvers.metric import MAX_DENSE, Metric
from pymc_gvi.numerics.solvers.newton import newton


class Frame:
    """The noise of q, which suits a family that follows the posterior's curves by itself.

    Its potential is ``energy(T z) + log q(T z) + |z|^2 / 2`` (Hoffman et al., 2019).
    """

    potential: Potential
    force: Force | None
    #: The map whose graph a compiler can take, if there is one.
    map: Noncentring | None = None

    def __init__(self, fit: Fit) -> None:
        self._size = size = len(fit.problem.family.noise.order)
        self.potential, self.force = fit.problem.q.potential(fit.params, fit.target.energy)
        #: The log of the volume of draws that a unit of points covers, beyond the potential's.
        self.log_volume = -size * np.log(2 * np.pi) / 2

    def start(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, Metric]:
        return rng.standard_normal((count, self._size)), Metric.identity(self._size)

    def learn(self, seen: State, now: State, rng: np.random.Generator) -> tuple[np.ndarray, Metric]:
        """Adapt to the states that were ``seen``. Return the present points, and a metric."""
        return now.points, Metric.fitted(seen.points, seen.slopes)


class ModelFrame(Frame):
    """The model's own coordinates, partly non-centred.

    Chains learn a small model's correlations as they go. A large one's are too many for that, so
    its points are the noise of a Gaussian whose correlations have the pattern of the model's.
    """

    map: Noncentring

    def __init__(self, fit: Fit, effects: list[Effect]) -> None:
        self._fit, self._size, self.log_volume = fit, fit.problem.family.size, 0.0
        is_smooth = not fit.problem.without_gradient
        layout, slots = fit.graph.layout, {x.slot for x in effects}
        others = [x for x in layout.continuous if x not in slots]
        plain = [x for x in others if x.name not in fit.problem.structure.scales]
        is_small = self._size <= MAX_DENSE
        bounded = [x for x in others if x.name != x.value_name and x.name not in fit.graph.angles]
        bounded *= is_small and is_smooth
        followed = plain if is_small else None
        self.map = Noncentring(fit.target, layout, effects, bounded, followed, is_smooth)
        self.potential, self.force = self.map.potential, self.map.force if is_smooth else None
        self._base: Gaussian | None = None

    def start(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, Metric]:
        is_large = self._size > MAX_DENSE and self.force
        thetas = self._fit.sample(32 if is_large else max(count, 128, 3 * self._size), rng)
        if (graph := self._fit.graph).angles:
            # A Gaussian on an angle that the data leave open grows to many turns.
            weights = special.softmax(-self._fit.target.energy(thetas, False)[0])
            peak = np.angle(weights @ np.exp(1j * thetas))
            thetas = graph.wrapped(thetas, graph.wrapped(peak, thetas.mean(axis=0)))
        self.map.guess(thetas)
        self.map.learn(thetas, rng)
        points, slopes = self._at(thetas)
        if not is_large:
            return np.resize(points, (count, self._size)), Metric.fitted(points, slopes)
        pattern, sd = self._fit.problem.family.pilot, np.sqrt(points.std(0) / slopes.std(0))
        guess = Gaussian.independent(pattern, points.mean(axis=0), sd)
        noise = pattern.noise(rng)
        *_, last = islice(newton(self._energy, guess, noise, 0.2), 10)
        self._base, self.log_volume = last.q, np.log(last.q.diagonal).sum()
        self.potential, self.force = self._potential, self.through(self.map.force)
        return super().start(count, rng)

    def learn(self, seen: State, now: State, rng: np.random.Generator) -> tuple[np.ndarray, Metric]:
        if self._base or (self.force and not self.map.evidence):
            return super().learn(seen, now, rng)
        thetas = seen.draws[:: len(seen.draws) // (600 + 4 * self._size) + 1]
        self.map.learn(thetas, rng)
        return self.map.points(now.draws), Metric.fitted(*self._at(thetas))

    def values(self, points: np.ndarray) -> Sequence[np.ndarray]:
        """Return the potential and the draws, with no gradient."""
        return self.map.values(self._mapped(points))

    def draws(self, points: np.ndarray) -> np.ndarray:
        return self.map.draws(self._mapped(points))

    def _mapped(self, points: Any) -> Any:
        base = self._base
        return base.mean + base.scale(base.pattern.pad(points)) if base else points

    def through(self, force: Force) -> Force:
        """Turn the force in the coordinates of :attr:`map` into that on the points."""
        if not self._base:
            return force
        return lambda points: self._on_base(points, lambda x: [force(x)], 0)[0]

    def _energy(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes, _ = self.map.potential(points)
        return values, slopes

    def _potential(self, points: np.ndarray) -> Sequence[np.ndarray]:
        return self._on_base(points, self.map.potential, 1)

    def _on_base(self, points: Any, function: Callable, place: int) -> list[Any]:
        """Call a function of the map's coordinates, whose result at ``place`` is a gradient."""
        assert self._base
        results = list(function(self._mapped(points)))
        results[place] = self._base.pull(results[place])[:, self._base.pattern.places]
        return results

    def _at(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and the gradients, at those draws that lie in the support."""
        points = self.map.points(thetas)
        values, slopes, _ = self.map.potential(points)
        if not self.force:
            # A Gaussian with the spread of these draws would have these gradients.
            slopes = np.linalg.pinv(points - points.mean(axis=0)).T * len(points)
        # One draw that lies up a wall would set the whole metric.
        is_inside = np.isfinite(values + slopes.sum(axis=1)) & ~are_far_up(values)
        return (points[is_inside], slopes[is_inside]) if is_inside.any() else (points, points)


def frame_for(fit: Fit) -> Frame:
    """Take q's own map for a series or a centred field, unless that is short and made of walks."""
    problem, family = fit.problem, fit.problem.family
    effects = [] if problem.without_gradient else list(find_effects(fit.graph, problem.structure))
    losses = {name: x for x in fit.target.groups if x.rest for name in x.groups.names}
    effects = [
        x.widened(losses[x.slot.name].slack_of(x.slot)) if x.slot.name in losses else x
        for x in effects
    ]
    if isinstance(family, BoundSparse):
        walks = [x.slot.name for x in effects if x.waves is not None]
        # Beside those, a series whose prior is fixed has no funnel to straighten.
        layout, involves = fit.graph.layout, problem.structure.involves
        fixed = [x.name for x in layout.continuous if walks and not involves[x.name]]
        known = layout.indices(walks + fixed)
        is_short = family.size <= MAX_DENSE and np.isin(family.sites, known).all()
        # A field's factor fills in, which makes its solves dearer than the steps that they save.
        is_field = family.fill.shape[1] > 0.75 * (len(family.sites) + family.pairs.shape[1])
        is_plain = not problem.structure.centred_scales and (family.before < 0).all()
        if not (is_short or (is_field and is_plain)):
            return Frame(fit)
    return ModelFrame(fit, effects)
