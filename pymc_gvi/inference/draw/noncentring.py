"""Coordinates in which every effect has a unit spread, whatever its scale is.

Suppose that the data see an effect as ``c + s w``, and put that at ``estimate`` with precision
``h``. Given the other variables, w then has the sd ``(1 + h s^2) ** -0.5``, and is measured in that
unit from its mean. This is centred where the data pin an effect down, and non-centred in the neck.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable
from pytensor.link.c.type import Generic

from pymc_gvi.graph.layout import Layout, Slot
from pymc_gvi.graph.structure.effects import Effect
from pymc_gvi.inference.draw.fields import field_force, mapped_field
from pymc_gvi.inference.draw.tails import bent, fitted_bend, no_bend, unbent
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.numerics.execute.callback import Callback
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import substitute

#: The least spread, as a share of an effect's size, that double precision keeps apart from it.
RESOLUTION = 1e-14


class Noncentring:
    """The map from the chains' points to draws, and the potential of the points.

    Parameters
    ----------
    bounded
        The variables whose tails are bent.
    plain
        The variables that the estimates follow linearly, along with the earlier effects, as a
        group's follows the intercept. With None the estimates are fixed.
    """

    def __init__(
        self,
        target: Target,
        layout: Layout,
        effects: Sequence[Effect],
        bounded: Sequence[Slot] = (),
        plain: Sequence[Slot] | None = None,
        has_gradient: bool = True,
    ) -> None:
        self._target, self._layout, self._effects = target, layout, effects
        self._has_gradient, self._version = has_gradient, 0
        self._bounded, self._plain = bounded, plain
        #: For each effect: the data's precision, whether the noise sets that, their estimate, and
        #: its slopes in what it follows. Then each bend.
        self.evidence: list[np.ndarray] = []
        for i, x in enumerate(effects):
            followed = () if plain is None else [*plain, *(y.slot for y in effects[:i])]
            self.evidence.append(np.zeros((3 + sum(y.size for y in followed), *x.slot.shape)))
        self.evidence += [no_bend(x.shape) for x in self._bounded]
        self._symbols = [pt.tensor(shape=x.shape, dtype="float64") for x in self.evidence]
        self._point = pt.tensor(shape=(layout.size,), dtype="float64")

    def potential(self, points: np.ndarray) -> Sequence[np.ndarray]:
        if not self.evidence:
            return *self._target.energy(points, self._has_gradient), points
        return self._run(self._programs[0], points, self._target.energy)

    def values(self, points: np.ndarray) -> Sequence[np.ndarray]:
        energy = partial(self._target.energy, gradient=False)
        if not self.evidence:
            return energy(points)[0], points
        return self._run(self._programs[3], points, energy)

    def force(self, points: np.ndarray) -> np.ndarray:
        slopes = partial(self._target.energy, gradient="only")

        found = self._run(self._programs[1], points, slopes) if self.evidence else slopes(points)
        return found[-1]

    @cached_property
    def graph(self) -> Any:
        """The inputs and the output of the potential as one graph, or None if it cannot be one."""
        theta, log_volume = self._forward
        energy = self._target.graph(theta)
        return None if energy is None else ([self._point, *self._symbols], energy - log_volume)

    def draws(self, points: np.ndarray) -> np.ndarray:
        return self._run(self._programs[2], points, None)[0] if self.evidence else points

    def points(self, thetas: np.ndarray) -> np.ndarray:
        points = np.array(self._backward(thetas, *self.evidence)[0] if self._effects else thetas)
        for slot, bend in zip(self._bounded, self.evidence[len(self._effects) :], strict=True):
            points[:, slot.columns] = unbent(thetas[:, slot.columns], bend.reshape(4, -1))
        return points

    def guess(self, thetas: np.ndarray) -> None:
        """Credit the data with all the precision of these draws, so that no first nudge is wild."""
        parts = self._backward(thetas, *self.evidence)[1:] if self._effects else []
        for i, (c, s, w) in enumerate(zip(parts[::6], parts[1::6], parts[2::6], strict=True)):
            seen = c + s * w
            self.evidence[i][[0, 2]] = 1 / (seen.var(axis=0) + 1e-30), seen.mean(axis=0)

    def learn(self, thetas: np.ndarray, rng: np.random.Generator) -> None:
        """Measure the evidence at these draws, by how the gradient answers to random nudges."""
        for i, slot in enumerate(self._bounded, len(self._effects)):
            self.evidence[i] = fitted_bend(slot.read(thetas))
        # An effect is the data of those that it depends on, so the last comes first.
        for i, effect in reversed(list(enumerate(self._effects))):
            self._version += 1
            points, parts = self.points(thetas), self._backward(thetas, *self.evidence)[1:]
            c, s, w, sd, noise, followed = (x.reshape(len(x), -1) for x in parts[6 * i : 6 * i + 6])
            force = partial(self._nudged, effect.slot.columns, points)
            if effect.is_field:
                force = partial(field_force, self._target, self._layout, effect, thetas, w)
            # A coordinate's sd given the others is the inverse of its gradient's.
            steepness = np.fmax(np.nanmedian(abs(force(0 * w[:64])), axis=0), 1)
            nudges = rng.choice([-0.3, 0.3], w.shape) / steepness
            with np.errstate(all="ignore"):
                up, down = force(nudges), force(-nudges)
                excess = (up - down) / (2 * nudges) - sd**2
                # The other effects may matter more to this one's precision than the noise does.
                fits = [_slope(sd**2 * s**2 / x, excess) for x in (1, noise**2)]
                by_noise = int(fits[1][2].sum() < fits[0][2].sum())
                # Where the nudges to other entries drown it, the prior is the safer guide.
                base = np.maximum(fits[by_noise][0] - 2 * fits[by_noise][1], 0)
                weight = sd * s * base / noise ** (2 * by_noise)
                line = _line(followed, c + s * w + (sd * w - (up + down) / 2) / weight, weight)
            found = np.vstack([base, np.full_like(base, by_noise), line])
            self.evidence[i] = found.reshape(self.evidence[i].shape)
        self._version += 1

    def _nudged(self, columns: slice, points: np.ndarray, nudges: np.ndarray) -> np.ndarray:
        moved = points[: len(nudges)].copy()
        moved[:, columns] += nudges
        return self.force(moved)[:, columns]

    def _run(
        self, program: Program, points: np.ndarray, energy: Callable | None
    ) -> list[np.ndarray]:
        return program(points, energy, *self.evidence, same=self._version)

    @cached_property
    def _programs(self) -> list[Program]:
        (theta, log_volume), function = self._forward, Generic()()
        energy, slopes = Callback([log_volume, theta])(function, theta)
        gradient = pt.grad(-log_volume, self._point, known_grads={theta: slopes})
        inputs = [self._point, function, *self._symbols]
        value = energy - log_volume
        outputs = [value, gradient, theta], [gradient], [theta], [value, theta]
        return [Program(inputs, x, [self._point]) for x in outputs]

    @cached_property
    def _forward(self) -> tuple[Variable, Variable]:
        return self._mapped(back=False)[:2]

    @cached_property
    def _backward(self) -> Program:
        points, _, parts = self._mapped(back=True)
        return Program([self._point, *self._symbols], [points, *parts], [self._point])

    def _mapped(self, back: bool) -> tuple[Variable, Variable, list[Variable]]:
        """Return the draw or ``back`` the unbent point, the log volume, and what learning needs."""
        given, log_volume = self._layout.split(self._point), pt.constant(0.0)
        parts: list[Variable] = []
        results = dict(given)
        values = given if back else results
        bends = zip(self._bounded, self._symbols[len(self._effects) :], strict=True)
        for slot, bend in () if back else bends:
            results[slot.input], log_stretch = bent(given[slot.input], bend)
            log_volume += log_stretch
        followed = [values[x.input].ravel() for x in self._plain or ()]
        for effect, evidence in zip(self._effects, self._symbols, strict=False):
            x, waves, estimate = given[effect.slot.input], effect.waves, evidence[2]
            others = pt.concatenate(followed) if followed else pt.constant(np.zeros(0))
            if followed:
                slopes = evidence[3:].reshape((-1, effect.slot.size))
                estimate += (others @ slopes).reshape(effect.slot.shape)
            x = x @ waves.T if back and waves is not None else x
            x, log_stretch, found = _mapped_effect(effect, values, evidence, estimate, x, back)
            c, s, w, *rest = found
            results[effect.slot.input] = x if back or waves is None else x @ waves
            log_volume += log_stretch
            parts += [c + 0 * w, s + 0 * w, w, *rest, others]
            followed += [] if self._plain is None else [(c + s * w).ravel()]
        return self._layout.joined(results), log_volume, parts


def _mapped_effect(
    effect: Effect,
    values: dict[Variable, Variable],
    evidence: Variable,
    estimate: Variable,
    x: Variable,
    back: bool,
) -> tuple[Variable, Variable, list[Variable]]:
    """Map one effect, a term of each group at a time. Also return its c, s, w, sd and noise."""
    graphs = [effect.mean, effect.root, effect.offset, effect.factor, effect.noise]
    mean, root, offset, factor, noise = substitute(graphs, values)
    results, parts, log_stretch = [], [], pt.constant(0.0)  # type: ignore[var-annotated]
    precisions = evidence[0] * pt.switch(evidence[1].max() > 0, 1 / noise**2, 1.0)
    if effect.is_field:
        x, log_stretch, found = mapped_field(effect, values, precisions, estimate, x, back)
        return x, log_stretch, [*found, noise]
    for k in range(effect.terms):
        centre, scale, own, precision, place = mean, root, x, precisions, estimate
        if effect.terms > 1:
            centre = (mean * np.ones(effect.terms))[..., k]
            centre += sum(root[..., k, j] * part[2] for j, part in enumerate(parts))
            scale = root[..., k, k]
            own, precision, place = (pt.take(y, k, effect.axis) for y in (own, precision, place))
        c, s = offset + factor * centre, factor * scale
        pull = precision * s
        sd = 1 / pt.sqrt(1 + pull * s)
        shift = sd * pull * (place - c)
        if effect.unit is not None:
            centre, scale = 0, substitute([effect.unit[..., k]], values)[0]
        w = (own - centre) / scale if back else sd * (shift + own)
        results.append(w / sd - shift if back else centre + scale * w)
        parts.append([c, s, w, sd])
        log_stretch += pt.log(sd * scale).sum()
        # Effects that are rounded to their mean would seem to be at a far higher mode.
        is_rounded = (sd * scale < RESOLUTION * abs(results[-1])).any()
        log_stretch += disconnected_grad(pt.switch(is_rounded, -np.inf, 0.0))
    if effect.terms == 1:
        return results[0], log_stretch, [*parts[0], noise]
    like = pt.zeros_like(results[0])
    stacked = [pt.stack([y + like for y in each], effect.axis) for each in zip(*parts, strict=True)]
    return pt.stack(results, effect.axis), log_stretch, [*stacked, noise]


def _line(followed: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Regress each column of estimates on what it follows. Return the heights, then the slopes."""
    mean = _slope(weights, weights * estimates)[0]
    gaps = np.where(np.isfinite(estimates), estimates - mean, 0)
    centre, sd = followed.mean(axis=0), followed.std(axis=0) + 1e-300
    x = np.nan_to_num((followed - centre) / sd)
    # The ridge leaves alone what so few draws cannot show.
    ridge = (1e-6 + (len(sd) / len(x)) ** 2) * len(x) * np.eye(len(sd))
    slopes = np.linalg.solve(x.T @ x + ridge, x.T @ gaps) / sd[:, None]
    return np.vstack([_slope(weights, weights * (estimates - followed @ slopes))[0], slopes])


def _slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each column's least-squares slope through zero, its standard error, and its misfit."""
    x, y = (np.where(np.isfinite(x + y), z, 0) for z in (x, y))
    size = (x**2).sum(axis=0)
    slope = (x * y).sum(axis=0) / size
    squares = (y - slope * x) ** 2
    found = np.array([slope, np.sqrt((x**2 * squares).sum(axis=0)) / size, squares.sum(axis=0)])
    return np.where(np.isfinite(found).all(axis=0), found, 0)
