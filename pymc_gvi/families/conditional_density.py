"""The density of the conditional family, and its natural steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.families.base import (
    LOG_2PI,
    BoundFamily,
    Params,
    Symbols,
    log_diagonal,
    raw_triangle,
    solve_lower,
    step_triangle,
    triangle,
)
from pymc_gvi.numerics.solvers.centring import pinned_shares
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern

#: The means of sqrt(1 + e^2) and of sqrt(1 + arcsinh(e)^2), for a standard Normal e.
MEAN_HYPOT, MEAN_ANGLE_HYPOT = 1.3545, 1.25
#: How far the power of a driver's tails may lie from 1, and their slant from 0.
TAIL_RANGES = np.array([[0.45], [0.5]])
#: The largest block whose correlations may depend on the drivers.
MAX_VARYING_BLOCK = 5


@dataclass(frozen=True, eq=False)
class BoundConditional(BoundFamily):
    """``c + A h + exp(B h) (u + U h + Q + L T(h) exp(C(h)) noise)``, in the order of the noise.

    Attributes
    ----------
    drivers
        The number of leading coordinates: the scales and hyperparameters on which the location
        and spread of all others depend. They are ``c + A h`` alone, and so define h.
    skewed
        0 keeps the drivers Gaussian.
    curved
        The number of leading coordinates of the noise that Q is quadratic in. At 0, T is left out.
    local
        For each place after the drivers, whether it is local. If any is, only those have a B.
    scaled_by
        For each coordinate, the log scale that multiplies it if it is a non-centred effect, and
        otherwise -1.
    """

    size: int
    core: np.ndarray
    blocks: np.ndarray
    drivers: int
    skewed: int
    curved: int
    local: np.ndarray
    scaled_by: np.ndarray

    name = "conditional"
    overfits = True

    @cached_property
    def noise(self) -> Pattern:
        return Pattern(self.core, self.blocks)

    @property
    def pilot(self) -> Pattern:
        return self.noise

    @property
    def pilot_scales(self) -> np.ndarray:
        return self.scaled_by

    @property
    def local_size(self) -> int:
        return self.blocks.size

    @property
    def driver_columns(self) -> np.ndarray:
        return self.core[: self.drivers]

    def from_gaussian(self, q: Gaussian) -> Params:
        g, r, mean = self.drivers, len(self.core), self.noise.pad(q.mean)
        rest, columns = len(mean) - g, np.vstack([q.core, q.border])
        # Where the data pin down scale * z, z falls as 1 / scale. L-BFGS would be slow to find it.
        pinned = self.noise.pad(pinned_shares(q) * (self.scaled_by >= 0))[g:]
        scales = self.noise.places[self.scaled_by[self.noise.order[g:]]]
        growth_rate = -pinned[:, None] * columns[scales, :g]
        offset = mean[g:] * (pinned > 0)
        mean[g:] -= offset
        columns[g:, :g] -= offset[:, None] * growth_rate
        inner_slope = columns[g:, :g] * pinned[:, None]
        columns[g:, :g] -= inner_slope
        return {
            "mean": mean,  # c
            "core": log_diagonal(columns[:r]),  # these three hold A and L
            "border": columns[r:],
            "blocks": log_diagonal(q.blocks),
            "growth_rate": growth_rate,  # B
            "offset": offset,  # u
            "inner_slope": inner_slope,  # U
            "spread_slope": np.zeros((rest, 2 * g)),  # C
            "quadratic": np.zeros((self.blocks.size, self.curved * (self.curved + 1) // 2)),  # Q
            "correlation_slope": np.zeros((len(self.blocks) * self._pairs.shape[1], g)),  # T
            "skew": np.zeros(len(mean)),
            "tail": np.zeros((2, g)),
            "driver_spread": np.zeros((g, g)),
            "driver_shift": np.zeros((g, g)),
        }

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        g, r = self.drivers, len(self.core)
        columns, blocks = self._factors(params)
        h = self._drivers_from(params, noise[:, :g])
        outer, growth, inner, log_spread = self._given(params, h)
        e = _skew(noise[:, g:], params["skew"][g:]) * pt.exp(log_spread)
        leaves = e[:, r - g :] + self._correlation(params, h, e[:, r - g :])
        leaves = self._in_blocks(lambda x: blocks @ x, leaves) + self._quadratic(params, noise)
        inner += pt.dot(e[:, : r - g], columns[g:, g:].T) + _pad_left(leaves, r - g)
        return (outer + _pad_left(growth * inner, g))[:, self.noise.places]

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        return self.own_logq(params, self.noise_of(params, thetas))

    def noise_of(self, params: Symbols, thetas: Variable) -> Variable:
        g, r, real = self.drivers, len(self.core), self.noise.order >= 0
        columns, blocks = self._factors(params)
        x = thetas[:, self.noise.order]
        h = solve_lower(columns[:g, :g], (x - params["mean"])[:, :g].T).T
        outer, growth, inner, log_spread = self._given(params, h)
        x, shrink = ((x - outer)[:, g:] / growth - inner) * real[g:], pt.exp(-log_spread)
        core = solve_lower(columns[g:r, g:], x[:, : r - g].T).T
        leaves = x[:, r - g :] - pt.dot(core, columns[r:, g:].T)
        core = _unskew(core * shrink[:, : r - g], params["skew"][g:r])
        core = pt.concatenate([self._noise_of_drivers(params, h), core], axis=1)
        leaves -= self._quadratic(params, core)
        leaves = correlated = self._in_blocks(lambda x: solve_lower(blocks, x), leaves)
        # Each pass makes one more coordinate of every block exact.
        for _ in range(self._pairs.max(initial=0)):
            leaves = correlated - self._correlation(params, h, leaves)
        leaves = _unskew(leaves * shrink[:, r - g :], params["skew"][r:])
        return pt.concatenate([core, leaves], axis=1)

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        real = 1.0 * (self.noise.order >= 0)
        return -(pt.dot(noise**2, real) + self.size * LOG_2PI) / 2 - self._log_volume(params, noise)

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        return self._log_volume(params, noise).mean() + self.size * (1 + LOG_2PI) / 2

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        """Change the bracketed terms, then put ``shift + T noise`` in the place of the noise."""
        g, r, (count, k) = self.drivers, len(self.core), self.blocks.shape
        columns, blocks = self._factors(params)

        def through_blocks(x: Variable) -> Variable:
            width = x.type.shape[1]
            return (blocks @ x.reshape((count, k, width))).reshape((count * k, width))

        def times_factor(core: Variable, leaves: Variable) -> Variable:
            padding = np.zeros((r - g, leaves.type.shape[1]))
            return pt.dot(columns[g:, g:], core) + pt.concatenate([padding, through_blocks(leaves)])

        # Moving a term into the brackets changes little while B is small, so such steps are long.
        slope = (params["growth_rate"] ** 2).sum(axis=1, keepdims=True)
        own = self._given_the_others(columns, blocks)[:, None]
        own *= (self.local if self.local.any() else 1 + self.local)[:, None]
        more_offset = own * step["offset"][:, None] / (slope + 0.05)
        more_inner_slope = own * step["inner_slope"] / pt.sqrt(2 * slope + 0.05)
        # B multiplies all that is in the brackets, so its steps are short where that is large.
        size = pt.concatenate([np.zeros(r - g), (blocks**2).sum(axis=-1).ravel()])
        size += (columns[g:, g:] ** 2).sum(axis=1) + (params["inner_slope"] ** 2).sum(axis=1)
        size += params["offset"] ** 2 * slope[:, 0]
        more_growth_rate = own * step["growth_rate"] / pt.sqrt(2 * size)[:, None]
        offset = params["offset"][:, None] + more_offset
        inner_slope = params["inner_slope"] + more_inner_slope
        gained = more_offset * params["growth_rate"] + offset * more_growth_rate + more_inner_slope
        linear = pt.concatenate([columns[:g, :g], columns[g:, :g] - gained])
        mean = params["mean"] - pt.concatenate([np.zeros(g), more_offset[:, 0]])
        growth_rate = params["growth_rate"] + more_growth_rate

        to_core = step_triangle(step["core"], r)
        shift, turn, straight = step["mean"][:g], to_core[:g, :g], params["spread_slope"][:, :g]
        growth = pt.exp(pt.dot(growth_rate, shift))[:, None]
        spread = pt.exp(pt.dot(straight, shift))
        offset += pt.dot(inner_slope, shift)[:, None]
        offset += times_factor(step["mean"][g:r, None], step["mean"][r:, None])
        inner_slope = pt.dot(inner_slope, turn)
        inner_slope += times_factor(to_core[g:, :g], step["border"][:, :g])
        inner = growth * times_factor(to_core[g:, g:], step["border"][:, g:]) * spread[: r - g]
        inner = pt.concatenate([np.zeros((g, r - g)), inner])
        new_columns = pt.concatenate([pt.dot(linear, turn), inner], axis=1)
        stretch = growth[r - g :].reshape((count, k, 1)) * spread[r - g :].reshape((count, 1, k))
        spreads = pt.concatenate([pt.dot(straight, turn), params["spread_slope"][:, g:]], axis=1)
        return {
            "mean": mean + pt.dot(linear, shift),
            "core": raw_triangle(new_columns[:r], r),
            "border": new_columns[r:],
            "blocks": raw_triangle(stretch * (blocks @ step_triangle(step["blocks"], k)), k),
            "growth_rate": pt.dot(growth_rate, turn),
            "offset": (growth * offset)[:, 0],
            "inner_slope": growth * inner_slope,
            "spread_slope": spreads + step["spread_slope"] * np.repeat([0.7, 1.7], g),
            "quadratic": growth[r - g :]
            * (params["quadratic"] + through_blocks(step["quadratic"])),
            "correlation_slope": pt.dot(params["correlation_slope"], turn)
            + step["correlation_slope"],
            "skew": params["skew"] + step["skew"],
            "tail": params["tail"] + step["tail"] * np.array([[1], [3]]),
            "driver_spread": params["driver_spread"] + step["driver_spread"] / np.sqrt(2),
            "driver_shift": params["driver_shift"] + step["driver_shift"] * 2.4,
        }

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        places = self.noise.places[index]
        rows = triangle(params["core"], len(self.core))[places]
        return params["mean"][places], pt.dot(rows, rows.T)

    moments = BoundFamily.sampled_moments

    def _factors(self, params: Symbols) -> tuple[Variable, Variable]:
        """Return the columns of A and L for the core, and L's blocks."""
        columns = pt.concatenate([triangle(params["core"], len(self.core)), params["border"]])
        return columns, triangle(params["blocks"], self.blocks.shape[1])

    def _given_the_others(self, columns: Variable, blocks: Variable) -> Variable:
        """Return the sd of each coordinate in the brackets, with all the others held fixed."""
        g, r, k = self.drivers, len(self.core), self.blocks.shape[1]
        core = solve_lower(columns[g:r, g:], np.eye(r - g))
        if not self.blocks.size:
            return (core**2).sum(axis=0) ** -0.5
        inverse = solve_lower(blocks, np.eye(k))
        border = inverse @ pt.dot(columns[r:, g:], core).reshape((*self.blocks.shape, r - g))
        precision = (core**2).sum(axis=0) + (border**2).sum(axis=(0, 1))
        return pt.concatenate([precision, (inverse**2).sum(axis=1).ravel()]) ** -0.5

    def _given(self, params: Symbols, h: Variable) -> tuple[Variable, ...]:
        """Return c + A h, exp(B h), u + U h and C(h)."""
        outer = params["mean"] + pt.dot(h, self._factors(params)[0][:, : self.drivers].T)
        growth = pt.exp(pt.dot(h, params["growth_rate"].T))
        inner = params["offset"] + pt.dot(h, params["inner_slope"].T)
        return outer, growth, inner, pt.dot(_with_smooth_abs(h), params["spread_slope"].T)

    def _given_earlier(self, params: Symbols, noise: Variable) -> tuple[Variable, Variable]:
        """Return each driver's shift and log spread, which follow the noise of the earlier ones."""
        earlier = np.tri(self.drivers, k=-1) * self.skewed
        # Bounded, or a scale that is the exponential of a driver would have no mean.
        log_spread = pt.dot(3 * pt.tanh(noise / 3), (params["driver_spread"] * earlier).T)
        return pt.dot(_smooth_abs(noise), (params["driver_shift"] * earlier).T), log_spread

    def _shape(self, params: Symbols) -> tuple[Variable, Variable, Variable]:
        """Return each driver's skew, the power at which its tails grow, and their slant.

        The upper tail has the power plus the slant, which stays under 2 for the same reason.
        """
        tail = TAIL_RANGES * pt.tanh(2 * params["tail"]) * self.skewed
        return params["skew"][: self.drivers] * self.skewed, 1 + tail[0], tail[1]

    def _angle(self, params: Symbols, noise: Variable) -> tuple[Variable, Variable]:
        """Return the argument of the sinh in :meth:`_drivers_from`, and its slope in the noise."""
        (skew, power, slant), u = self._shape(params), pt.arcsinh(noise)
        angle = skew + power * u + slant * (pt.sqrt(1 + u**2) - MEAN_ANGLE_HYPOT)
        return angle, (power + slant * u / pt.sqrt(1 + u**2)) / pt.sqrt(1 + noise**2)

    def _drivers_from(self, params: Symbols, noise: Variable) -> Variable:
        """Make h: the sinh-arcsinh of Jones and Pewsey (2009), given the earlier drivers."""
        skew, power, _ = self._shape(params)
        shift, log_spread = self._given_earlier(params, noise)
        shaped = pt.sinh(self._angle(params, noise)[0]) - MEAN_HYPOT * pt.sinh(skew)
        return shift + shaped * pt.exp(log_spread) / power**1.5

    def _noise_of_drivers(self, params: Symbols, h: Variable) -> Variable:
        (skew, power, slant), noise = self._shape(params), h
        product = power**2 - slant**2
        # Each pass makes one more driver exact.
        for _ in range(self.drivers * self.skewed):
            shift, log_spread = self._given_earlier(params, noise)
            shaped = (h - shift) * pt.exp(-log_spread) * power**1.5 + MEAN_HYPOT * pt.sinh(skew)
            v = pt.arcsinh(shaped) - skew + MEAN_ANGLE_HYPOT * slant
            noise = pt.sinh((power * v - slant * pt.sqrt(v**2 + product)) / product)
        return noise

    def _quadratic(self, params: Symbols, noise: Variable) -> Variable:
        """Return Q, from the orthonormal quadratics of the leading noise."""
        i, j = np.tril_indices(self.curved)
        quadratics = (noise[:, i] * noise[:, j] - (i == j)) / np.sqrt(1.0 + (i == j))
        return pt.dot(quadratics, params["quadratic"].T)

    @cached_property
    def _pairs(self) -> np.ndarray:
        """The rows and columns of T's free entries in a block."""
        k = self.blocks.shape[1]
        varies = self.curved and self.blocks.size and k <= MAX_VARYING_BLOCK
        return np.array(np.tril_indices(k if varies else 0, -1))

    def _correlation(self, params: Symbols, h: Variable, e: Variable) -> Variable | float:
        """Return (T - I) e, which lets a group's correlations follow a Cholesky factor."""
        if not self._pairs.size:
            return 0.0
        to_row, from_column = np.eye(self.blocks.shape[1])[self._pairs]
        sources = pt.dot(e.reshape((-1, self.blocks.shape[1])), from_column.T)
        terms = pt.dot(h, params["correlation_slope"].T).reshape((-1, len(to_row))) * sources
        return pt.dot(terms, to_row).reshape((-1, self.blocks.size))

    def _log_diagonal(self, params: Symbols) -> Variable:
        r, k = len(self.core), self.blocks.shape[1]
        leaves = (params["blocks"] * np.eye(k)).sum(axis=-1).ravel()
        return pt.concatenate([(params["core"] * np.eye(r)).sum(axis=-1), leaves])

    def _log_volume(self, params: Symbols, noise: Variable) -> Variable:
        """Return the log Jacobian of :meth:`draw` at each row of noise."""
        g, real = self.drivers, 1.0 * (self.noise.order >= 0)
        e, rest, power = noise[:, :g], noise[:, g:], self._shape(params)[1]
        h, log_spread = self._drivers_from(params, e), self._given_earlier(params, e)[1]
        angle, rate = self._angle(params, e)
        stretch = pt.log(pt.cosh(angle) * rate / power**1.5)
        growth_rates = pt.dot(real[g:], params["growth_rate"])
        spreads = pt.dot(real[g:], params["spread_slope"])
        varying = (stretch + log_spread + h * growth_rates).sum(axis=1)
        skew = params["skew"][g:] * real[g:]
        varying += pt.log(pt.cosh(skew) + pt.sinh(skew) * rest / pt.sqrt(1 + rest**2)).sum(axis=1)
        varying += (_with_smooth_abs(h) * spreads).sum(axis=1)
        return (self._log_diagonal(params) * real).sum() + varying

    def _in_blocks(self, function: Callable[[Variable], Variable], x: Variable) -> Variable:
        if not self.blocks.size:
            return x
        draws = x.shape[0]
        result = function(x.T.reshape((*self.blocks.shape, draws)))
        return result.reshape((self.blocks.size, draws)).T


def _with_smooth_abs(h: Variable) -> Variable:
    """Let a log spread change its slope, as it does where the data take over from the prior."""
    return pt.concatenate([h, _smooth_abs(h)], axis=1)


def _smooth_abs(x: Variable) -> Variable:
    return pt.sqrt(1 + x**2) - MEAN_HYPOT


def _skew(noise: Variable, skew: Variable) -> Variable:
    return noise * pt.cosh(skew) + _smooth_abs(noise) * pt.sinh(skew)


def _unskew(x: Variable, skew: Variable) -> Variable:
    x += MEAN_HYPOT * pt.sinh(skew)
    return x * pt.cosh(skew) - pt.sqrt(1 + x**2) * pt.sinh(skew)


def _pad_left(x: Variable, width: int) -> Variable:
    # pt.zeros would run PyTensor's rewrites to find a static shape, which is slow.
    zeros = pt.arange(x.shape[0])[:, None] * np.zeros(width)
    return pt.concatenate([zeros, x], axis=1)
