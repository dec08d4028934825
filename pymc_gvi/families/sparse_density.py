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
from pymc_gvi.graph.triangular import Triangle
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

    The sites' precision is ``L (I + W W') L'``, with L sparse and W for soft constraints on sums.
    Means, spreads and correlations are interpolated between three values of each hyperparameter.

    Attributes
    ----------
    is_scale
        For each hyperparameter, whether it is the log or logit of a bounded variable.
    sites, kinds, pairs
        As in :class:`~pymc_gvi.graph.sparsity.HessianProbe`.
    fill
        The rows and the columns of the entries of L.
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
    fill: np.ndarray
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
        return 12 * len(self.sites) + 2 * self.fill.shape[1]

    @cached_property
    def to_steps(self) -> sparse.csr_array:
        return differences(self.before, self.weights)

    @cached_property
    def factor(self) -> Triangle:
        return Triangle(self.fill)

    def from_gaussian(self, q: Gaussian) -> Params:
        """Keep the means and rough spreads. The correlations are found by fitting."""
        g, r, n, sd = len(self.hyper), len(self.dense), len(self.sites), q.sd
        sums = spsolve_triangular(self.to_steps, q.mean)
        return {
            "mean": sums[self.noise.order],
            "hyper": np.diag(np.log(sd[self.hyper])),
            "dense": np.diag(np.log(sd[self.dense])),
            "factor": (self.fill[0] == self.fill[1]) / sd[self.sites][self.fill[0]],
            "factor_slopes": np.zeros((g, self.fill.shape[1])),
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
        scaled, bounded = noise[:, g:] * pt.exp(log_spreads), self.features(gaps)[0]
        dense = pt.dot(scaled[:, :r], triangle(params["dense"], r).T)
        sites = self._solve(params, _stretch(params, scaled[:, r:], 1))
        if g:
            # The correlations follow the hyperparameters to first order, which keeps the volume.
            changes = [
                self.factor(params["factor_slopes"][i], sites, transposed=True) for i in range(g)
            ]
            sites -= self._solve(
                params, sum(x * bounded[:, i, None] for i, x in enumerate(changes))
            )
        rest = means + pt.concatenate([dense, sites + self._border(params, gaps, dense)], axis=1)
        sums = (params["mean"] + pt.concatenate([gaps, rest], axis=1))[:, self.noise.places]
        return self._steps(sums, inverse=False)

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        g, r = len(self.hyper), len(self.dense)
        x = self._steps(thetas, inverse=True)[:, self.noise.order] - params["mean"]
        means, log_spreads = self._given(params, x[:, :g])
        dense, sites = (x[:, g:] - means)[:, :r], (x[:, g:] - means)[:, r:]
        sites -= self._border(params, x[:, :g], dense)
        each = params["factor"] - pt.dot(self.features(x[:, :g])[0][:, :g], params["factor_slopes"])
        for values, inverse in ((params["factor"], False), (each, True), (params["factor"], False)):
            sites = self.factor(values, sites, inverse, transposed=True)
        dense = solve_lower(triangle(params["dense"], r), dense.T).T
        scaled = pt.concatenate([dense, _stretch(params, sites, -1)], axis=1)
        hyper = solve_lower(triangle(params["hyper"], g), x[:, :g].T).T
        return self.own_logq(params, pt.concatenate([hyper, scaled * pt.exp(-log_spreads)], axis=1))

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        g, diagonal = len(self.hyper), np.flatnonzero(self.fill[0] == self.fill[1])
        gaps = pt.dot(noise[:, :g], triangle(params["hyper"], g).T)
        log_volume = sum(
            (params[x] * np.eye(len(getattr(self, x)))).sum() for x in ("hyper", "dense")
        )
        log_volume += params["log_stretches"].sum() - pt.log(params["factor"][diagonal]).sum()
        log_volume += pt.dot(self.features(gaps)[1], params["spread_curves"].sum(axis=0))
        constant = np.log(self.weights).sum() - self.size * LOG_2PI / 2
        return constant - (noise**2).sum(axis=1) / 2 - log_volume

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        """Move the mean alone. The rest follows from the curvature, and not from steps."""
        g, r, shift = len(self.hyper), len(self.dense), step["mean"][None]
        gaps = pt.dot(shift[:, :g], triangle(params["hyper"], g).T)
        dense = pt.dot(shift[:, g : g + r], triangle(params["dense"], r).T)
        sites = self._solve(params, _stretch(params, shift[:, g + r :], 1))
        sites += pt.dot(dense, params["border"][:, :r].T)
        rest = pt.concatenate([dense, sites], axis=1) + pt.dot(gaps, params["mean_curves"][:, :g].T)
        return {**params, "mean": params["mean"] + pt.concatenate([gaps, rest], axis=1)[0]}

    def _steps(self, rows: Variable, inverse: bool) -> Variable:
        """Take running sums to the model's coordinates, or back."""
        if (self.before < 0).all():
            return rows
        matrix = self.to_steps.tocoo()
        return Triangle(np.array(matrix.coords))(pt.constant(matrix.data), rows, inverse)

    def _solve(self, params: Symbols, rows: Variable) -> Variable:
        return self.factor(params["factor"], rows, inverse=True, transposed=True)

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
