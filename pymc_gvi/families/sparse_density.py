"""The draws and the density of the sparse family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from pymc_gvi.families.base import LOG_2PI, BoundFamily, Params, Symbols, solve_lower, triangle
from pymc_gvi.graph.banded import Banded
from pymc_gvi.solvers.gaussian import Gaussian, Pattern


def differences(before: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return the matrix that takes running sums back to the model's own steps."""
    size, matrix = len(weights), sparse.diags_array(1 / weights)
    for level in before:
        rows = np.flatnonzero(level >= 0)
        previous = sparse.coo_array((np.ones(len(rows)), (rows, level[rows])), (size, size))
        matrix = matrix @ (sparse.eye_array(size) - previous)
    return sparse.csr_array(matrix)


@dataclass(frozen=True, eq=False)
class BoundSparse(BoundFamily):
    """Gaussian hyperparameters, then the other global coordinates, then the sites given both.

    The sites' precision is ``L (I + W W') L'``, with L banded and W for soft constraints on sums.
    Means, spreads and the sites' dependence on the global coordinates are interpolated between
    three values of each hyperparameter.

    Attributes
    ----------
    is_scale
        For each hyperparameter, whether it is the log or logit of a bounded variable.
    sites, kinds, pairs
        As in :class:`~pymc_gvi.graph.sparsity.HessianProbe`.
    before, weights
        The running sums that stand in for steps, as :func:`differences` takes them.
    """

    size: int
    hyper: np.ndarray
    is_scale: np.ndarray
    dense: np.ndarray
    sites: np.ndarray
    kinds: np.ndarray
    pairs: np.ndarray
    before: np.ndarray
    weights: np.ndarray

    name = "sparse"
    is_rough = True
    moments = BoundFamily.sampled_moments

    @cached_property
    def noise(self) -> Pattern:
        return Pattern(np.r_[self.hyper, self.dense], self.sites[:, None])

    @property
    def pilot(self) -> Pattern:
        return Pattern.diagonal(self.size)

    @property
    def cost(self) -> int:
        return len(self.sites) * (20 + self._band_shape[0] // 3)

    @cached_property
    def to_steps(self) -> sparse.csr_array:
        return differences(self.before, self.weights)

    def from_gaussian(self, q: Gaussian) -> Params:
        """Keep the means and rough spreads. The correlations are found by fitting."""
        g, r, n, sd = len(self.hyper), len(self.dense), len(self.sites), q.sd
        band = np.zeros(self._band_shape)
        band[0] = 1 / sd[self.sites]
        sums = spsolve_triangular(self.to_steps, q.mean)
        return {
            "mean": sums[self.noise.order],
            "hyper": np.diag(np.log(sd[self.hyper])),
            "dense": np.diag(np.log(sd[self.dense])),
            "band": band,
            "directions": np.zeros((n, self.kinds.max() + 1)),
            "log_stretches": np.zeros(self.kinds.max() + 1),
            "mean_curves": np.zeros((r + n, 2 * g)),
            "spread_curves": np.zeros((r + n, 2 * g)),
            "border": np.zeros((n, (1 + g) * r)),
        }

    def features(self, gaps: Any, math: Any = pt) -> tuple[Any, Any]:
        """Return what the means and the log spreads are linear in, given the hyperparameters' gaps.

        As a scale goes to zero, means level off and log spreads fall along a line.
        """
        bounded = self.is_scale * 2 * math.tanh(gaps / 2) + (1 - self.is_scale) * gaps
        means = math.concatenate([bounded, bounded**2], axis=1)
        return means, math.concatenate([gaps, math.sqrt(1 + gaps**2) - 1], axis=1)

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        g, r = len(self.hyper), len(self.dense)
        gaps = pt.dot(noise[:, :g], triangle(params["hyper"], g).T)
        means, log_spreads = self._given(params, gaps)
        scaled = noise[:, g:] * pt.exp(log_spreads)
        dense = pt.dot(scaled[:, :r], triangle(params["dense"], r).T)
        sites = Banded(inverse=True, transposed=True)(
            params["band"], _stretch(params, scaled[:, r:], 1)
        )
        rest = means + pt.concatenate([dense, sites + self._border(params, gaps, dense)], axis=1)
        sums = (params["mean"] + pt.concatenate([gaps, rest], axis=1))[:, self.noise.places]
        for level in self.before[::-1]:
            if (level >= 0).any():
                sums -= sums[:, level.clip(0)] * (level >= 0)
        return sums / self.weights

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        g, r, steps = len(self.hyper), len(self.dense), self.to_steps.tocoo()
        band = np.zeros((np.max(steps.row - steps.col) + 1, self.size))
        band[steps.row - steps.col, steps.col] = steps.data
        sums = Banded(inverse=True, transposed=False)(pt.constant(band), thetas)
        x = sums[:, self.noise.order] - params["mean"]
        means, log_spreads = self._given(params, x[:, :g])
        dense, sites = (x[:, g:] - means)[:, :r], (x[:, g:] - means)[:, r:]
        sites -= self._border(params, x[:, :g], dense)
        sites = _stretch(params, Banded(inverse=False, transposed=True)(params["band"], sites), -1)
        scaled = pt.concatenate(
            [solve_lower(triangle(params["dense"], r), dense.T).T, sites], axis=1
        )
        hyper = solve_lower(triangle(params["hyper"], g), x[:, :g].T).T
        return self.own_logq(params, pt.concatenate([hyper, scaled * pt.exp(-log_spreads)], axis=1))

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        g = len(self.hyper)
        gaps = pt.dot(noise[:, :g], triangle(params["hyper"], g).T)
        log_volume = sum(
            (params[x] * np.eye(len(getattr(self, x)))).sum() for x in ("hyper", "dense")
        )
        log_volume += params["log_stretches"].sum() - pt.log(params["band"][0]).sum()
        log_volume += pt.dot(self.features(gaps)[1], params["spread_curves"].sum(axis=0))
        constant = np.log(self.weights).sum() - self.size * LOG_2PI / 2
        return constant - (noise**2).sum(axis=1) / 2 - log_volume

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        """Move the mean alone. The rest follows from the curvature, and not from steps."""
        g, r, shift = len(self.hyper), len(self.dense), step["mean"][None]
        gaps = pt.dot(shift[:, :g], triangle(params["hyper"], g).T)
        dense = pt.dot(shift[:, g : g + r], triangle(params["dense"], r).T)
        sites = Banded(inverse=True, transposed=True)(
            params["band"], _stretch(params, shift[:, g + r :], 1)
        )
        sites += pt.dot(dense, params["border"][:, :r].T)
        rest = pt.concatenate([dense, sites], axis=1) + pt.dot(gaps, params["mean_curves"][:, :g].T)
        return {**params, "mean": params["mean"] + pt.concatenate([gaps, rest], axis=1)[0]}

    @property
    def _band_shape(self) -> tuple[int, int]:
        return int(np.ptp(self.pairs, axis=0).max()) + 1, len(self.sites)

    def _given(self, params: Symbols, gaps: Variable) -> tuple[Variable, Variable]:
        means, spreads = self.features(gaps)
        return pt.dot(means, params["mean_curves"].T), pt.dot(spreads, params["spread_curves"].T)

    def _border(self, params: Symbols, gaps: Variable, dense: Variable) -> Variable:
        """Return the sites' shift with the other global coordinates."""
        bounded = self.features(gaps)[0]
        terms = [dense, *(dense * bounded[:, i, None] for i in range(len(self.hyper)))]
        return pt.dot(pt.concatenate(terms, axis=1), params["border"].T)


def _stretch(params: Symbols, rows: Variable, power: int) -> Variable:
    """Scale rows along the orthonormal directions of the soft constraints."""
    along = pt.dot(rows, params["directions"]) * pt.expm1(power * params["log_stretches"])
    return rows + pt.dot(along, params["directions"].T)
