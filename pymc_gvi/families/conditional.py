"""A family for hierarchies, in which the spread of group effects follows the group scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families.base import (
    LOG_2PI,
    Context,
    Family,
    Form,
    Params,
    Symbols,
    log_diagonal,
    raw_triangle,
    solve_lower,
    step_triangle,
    triangle,
)
from pymc_gvi.graph.coupling import find_blocks
from pymc_gvi.graph.layout import Layout
from pymc_gvi.solvers.gaussian import Gaussian, Pattern

#: The most coordinates that are not local.
MAX_GLOBAL = 1000
#: The most coordinates that the others' spread depends on, unless a divergence needs more.
MAX_DRIVERS = 40
#: Local locations are quadratic in this many global coordinates, at most. With more local ones
#: than the second number, the global ones are pinned down, and a line is enough.
MAX_CURVED, MAX_CURVED_LOCALS = 8, 600
#: The mean of sqrt(1 + e^2) for a standard Normal e.
MEAN_HYPOT = 1.3545


@dataclass(frozen=True)
class Conditional(Family):
    r"""Local variables whose location and spread depend on the global ones.

    With :math:`h` the standardised scales and hyperparameters, which may be skewed, every other
    coordinate is

    .. math:: z = c + A h + u\,(e^{Bh} - 1 - Bh) + e^{Bh}\,(L\varepsilon + Q),

    which spans the centred and non-centred forms of a hierarchy. :math:`L` correlates the effects
    of one group with each other and with the global variables, so cost grows linearly with the
    number of groups. With few groups, :math:`Q` is quadratic in the global variables.

    Parameters
    ----------
    local
        The names of the local variables. By default, the group effects that the graph shows.
    """

    local: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.local is not None:
            names = (self.local,) if isinstance(self.local, str) else tuple(self.local)
            object.__setattr__(self, "local", names)

    def bind(self, context: Context) -> Form:
        layout, structure = context.layout, context.structure
        names = [slot.name for slot in layout.continuous]
        local = self.local_names(context)
        if unknown := [name for name in local if name not in names]:
            raise GVIError(
                f"Conditional(local=...) names {quoted(unknown)}, but the continuous free "
                f"variables are {quoted(names)}."
            )
        if clash := [name for name in context.gaussian if name in local]:
            raise GVIError(
                f"Under the conditional family, the local variables {quoted(clash)} can only have "
                "KL(). Take them out of the divergence, or use family='fullrank'."
            )
        shared = [name for name in names if name not in local]
        if (count := len(layout.indices(shared))) > MAX_GLOBAL:
            raise GVIError(
                f"The conditional family holds at most {MAX_GLOBAL} global parameters, and this "
                f"model has {count}. Name more in Conditional(local=...), or use family='lowrank'."
            )
        parents = {parent for name in local for parent in structure.effects.get(name, ())}
        # Scales come first, so that each one's own marginal can be skewed.
        ranked = sorted(shared, key=lambda x: (x not in structure.scales, x not in parents))
        drivers: list[str] = []
        for name in ranked:
            has_room = len(layout.indices([*drivers, name])) <= MAX_DRIVERS
            if name in context.gaussian or (has_room and name in parents | structure.scales):
                drivers.append(name)
        dense, blocks = find_blocks(layout, local, context.gradient, context.theta)
        core = layout.indices([*drivers, *(x for x in shared if x not in drivers), *dense])
        pattern, leading = Pattern.of(core, blocks), len(layout.indices(drivers))
        skewed, firsts = int(not context.gaussian), np.array([layout[x].start for x in local], int)
        curved = min(len(core), MAX_CURVED) * (pattern.blocks.size <= MAX_CURVED_LOCALS)
        return ConditionalForm(
            layout.size, pattern.core, pattern.blocks, leading, skewed, curved, firsts
        )

    def local_names(self, context: Context) -> list[str]:
        if self.local is not None:
            return list(self.local)
        # A single number with a hyperprior is a hyperparameter itself.
        return [name for name in context.structure.effects if context.layout[name].size > 1]


@dataclass(frozen=True, eq=False)
class ConditionalForm(Form):
    """Parameters are in the order of the noise, whose first ``drivers`` entries make h."""

    size: int
    core: np.ndarray
    blocks: np.ndarray
    drivers: int
    #: 0 keeps the drivers Gaussian.
    skewed: int
    #: The number of leading coordinates that Q is quadratic in.
    curved: int
    #: The first coordinate of each local variable.
    local: np.ndarray

    name = "conditional"

    @cached_property
    def noise(self) -> Pattern:
        return Pattern(self.core, self.blocks)

    @property
    def pilot(self) -> Pattern:
        return self.noise

    def options(self, layout: Layout) -> Family:
        return Conditional(sorted({layout.name_at(i) for i in self.local}))

    def from_gaussian(self, q: Gaussian) -> Params:
        rest = len(self.noise.order) - self.drivers
        return {
            "mean": self.noise.pad(q.mean),
            "core": log_diagonal(q.core),
            "border": q.border,
            "blocks": log_diagonal(q.blocks),
            "tilt": np.zeros((rest, self.drivers)),
            "kink": np.zeros((rest, self.drivers)),
            "bend": np.zeros(rest),
            "skew": np.zeros(self.drivers),
            "flare": np.zeros((self.drivers, self.drivers)),
            "curve": np.zeros((self.blocks.size, self.curved * (self.curved + 1) // 2)),
        }

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        g, r = self.drivers, len(self.core)
        columns, blocks = self._factors(params)
        h = self._warp(params, noise[:, :g])
        leaves = self._in_blocks(lambda x: blocks @ x, noise[:, r:]) + self._curve(params, noise)
        spread = pt.dot(noise[:, g:r], columns[g:, g:].T) + _pad_left(leaves, r - g)
        location, tilt = self._given(params, h)
        return (location + _pad_left(pt.exp(tilt) * spread, g))[:, self.noise.places]

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        g, r, real = self.drivers, len(self.core), self.noise.order >= 0
        columns, blocks = self._factors(params)
        x = thetas[:, self.noise.order]
        h = solve_lower(columns[:g, :g], (x - params["mean"])[:, :g].T).T
        location, tilt = self._given(params, h)
        spread = (x - location)[:, g:] * pt.exp(-tilt) * real[g:]
        core = solve_lower(columns[g:r, g:], spread[:, : r - g].T).T
        leaves = spread[:, r - g :] - pt.dot(core, columns[r:, g:].T)
        core = pt.concatenate([self._unwarp(params, h), core], axis=1)
        leaves = self._in_blocks(lambda x: solve_lower(blocks, x), leaves - self._curve(params, core))
        noise = pt.concatenate([core, leaves], axis=1)
        return -(real * (noise**2 + LOG_2PI)).sum(axis=1) / 2 - self._log_volume(params, noise)

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        return self._log_volume(params, noise).mean() + self.size * (1 + LOG_2PI) / 2

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        g, r, (count, k) = self.drivers, len(self.core), self.blocks.shape
        columns, blocks = self._factors(params)
        tilt, bend, to_core = params["tilt"], params["bend"], step_triangle(step["core"], r)

        # When h moves, restate the other variables so that their law given the drivers is kept.
        shift = pt.dot(tilt, step["mean"][:g])
        growth = pt.exp(shift)
        mean = params["mean"] + pt.concatenate([np.zeros(g), bend * (growth - 1 - shift)])
        lower = [columns[g:, :g] + (bend * (growth - 1))[:, None] * tilt]
        lower += [columns[g:, g:] * growth[:, None]]
        mean += pt.dot(columns[:, :g], step["mean"][:g])
        columns = pt.concatenate([columns[:g], pt.concatenate(lower, axis=1)])
        blocks *= growth[r - g :].reshape((count, k, 1))

        own = pt.exp(self._log_diagonal(params)[g:])
        in_blocks = pt.concatenate([np.zeros(r - g), (blocks**2).sum(axis=-1).ravel()])
        whole = pt.sqrt((columns[g:, g:] ** 2).sum(axis=1) + in_blocks)
        mean += pt.dot(columns[:, g:], step["mean"][g:r])

        def through_blocks(x: Variable) -> Variable:
            width = x.type.shape[1]
            return (blocks @ x.reshape((count, k, width))).reshape((count * k, width))

        return {
            "mean": mean + pt.concatenate([np.zeros(r), through_blocks(step["mean"][r:, None])[:, 0]]),
            "core": raw_triangle(pt.dot(columns[:r], to_core), r),
            "border": pt.dot(columns[r:], to_core) + through_blocks(step["border"]),
            "blocks": raw_triangle(blocks @ step_triangle(step["blocks"], k), k),
            "tilt": pt.dot(tilt, to_core[:g, :g])
            + step["tilt"] * (own / whole / np.sqrt(2))[:, None],
            "kink": params["kink"] + step["kink"] * (1.7 * own / whole)[:, None],
            "bend": bend * growth + step["bend"] * own / ((tilt**2).sum(axis=1) + 0.05),
            "skew": params["skew"] + step["skew"],
            "flare": params["flare"] + step["flare"] / np.sqrt(2),
            "curve": params["curve"] * growth[r - g :, None] + through_blocks(step["curve"]),
        }

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        places = self.noise.places[index]
        rows = triangle(params["core"], len(self.core))[places]
        return params["mean"][places], pt.dot(rows, rows.T)

    def moments(self, params: Symbols) -> tuple[Variable, Variable, Variable]:
        noise = self.noise.noise(np.random.default_rng(0), max(1024, self.noise.min_draws))
        draws = self.draw(params, pt.constant(noise))
        centred = draws - draws.mean(axis=0)
        return draws.mean(axis=0), draws.std(axis=0), pt.dot(centred.T, centred) / len(noise)

    def _factors(self, params: Symbols) -> tuple[Variable, Variable]:
        """Return L's columns for the core, and its blocks."""
        columns = pt.concatenate([triangle(params["core"], len(self.core)), params["border"]])
        return columns, triangle(params["blocks"], self.blocks.shape[1])

    def _given(self, params: Symbols, h: Variable) -> tuple[Variable, Variable]:
        """Return every coordinate's location given h, and the log of the others' spread."""
        tilt = pt.dot(h, params["tilt"].T)
        linear = params["mean"] + pt.dot(h, self._factors(params)[0][:, : self.drivers].T)
        location = linear + _pad_left(params["bend"] * (pt.expm1(tilt) - tilt), self.drivers)
        return location, tilt + pt.dot(_kinked(h), params["kink"].T)

    def _skew(self, params: Symbols) -> Variable:
        return params["skew"] * self.skewed

    def _flare(self, params: Symbols, noise: Variable) -> Variable:
        """Return the log of each driver's spread, which follows the noise of the earlier ones."""
        earlier = np.tri(self.drivers, k=-1) * self.skewed
        # Bounded, or a scale that is the exponential of a driver would have no mean.
        return pt.dot(3 * pt.tanh(noise / 3), (params["flare"] * earlier).T)

    def _warp(self, params: Symbols, noise: Variable) -> Variable:
        """Make h: the sinh-arcsinh skew of Jones and Pewsey (2009), recentred and flared."""
        skew = self._skew(params)
        skewed = pt.sinh(pt.arcsinh(noise) + skew) - MEAN_HYPOT * pt.sinh(skew)
        return skewed * pt.exp(self._flare(params, noise))

    def _unwarp(self, params: Symbols, h: Variable) -> Variable:
        skew, noise = self._skew(params), h
        # Each pass makes one more driver exact.
        for _ in range(self.drivers * self.skewed):
            skewed = h * pt.exp(-self._flare(params, noise))
            noise = pt.sinh(pt.arcsinh(skewed + MEAN_HYPOT * pt.sinh(skew)) - skew)
        return noise

    def _curve(self, params: Symbols, noise: Variable) -> Variable:
        """Return Q, from the orthonormal quadratics of the leading noise."""
        i, j = np.tril_indices(self.curved)
        quadratics = (noise[:, i] * noise[:, j] - (i == j)) / np.sqrt(1.0 + (i == j))
        return pt.dot(quadratics, params["curve"].T)

    def _log_diagonal(self, params: Symbols) -> Variable:
        r, k = len(self.core), self.blocks.shape[1]
        leaves = (params["blocks"] * np.eye(k)).sum(axis=-1).ravel()
        return pt.concatenate([(params["core"] * np.eye(r)).sum(axis=-1), leaves])

    def _log_volume(self, params: Symbols, noise: Variable) -> Variable:
        """Return the log Jacobian of :meth:`draw` at each row of noise."""
        real, skew, e = self.noise.order >= 0, self._skew(params), noise[:, : self.drivers]
        stretch = pt.log(pt.cosh(skew) + pt.sinh(skew) * e / pt.sqrt(1 + e**2))
        tilts, kinks = (pt.dot(1.0 * real[self.drivers :], params[x]) for x in ("tilt", "kink"))
        h = self._warp(params, e)
        varying = (stretch + self._flare(params, e) + h * tilts + _kinked(h) * kinks).sum(axis=1)
        return (self._log_diagonal(params) * real).sum() + varying

    def _in_blocks(self, function: Callable[[Variable], Variable], x: Variable) -> Variable:
        if not self.blocks.size:
            return x
        draws = x.shape[0]
        result = function(x.T.reshape((*self.blocks.shape, draws)))
        return result.reshape((self.blocks.size, draws)).T


def _kinked(h: Variable) -> Variable:
    """Lets a log spread change slope, as it does where the data take over from the prior."""
    return pt.sqrt(1 + h**2) - MEAN_HYPOT


def _pad_left(x: Variable, width: int) -> Variable:
    return pt.concatenate([pt.zeros((x.shape[0], width)), x], axis=1)
