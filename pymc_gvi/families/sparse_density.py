"""The draws and the density of the sparse family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import sparse
from scipy.sparse.linalg import spsolve

from pymc_gvi.families.base import LOG_2PI, BoundFamily, Params, Symbols, solve_lower, triangle
from pymc_gvi.numerics.execute.triangular import Triangle
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern

#: The degree of the polynomials by which the means follow each hyperparameter.
DEGREE = 4


def differences(before: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return the matrix that takes running sums back to the model's own steps."""
    size, matrix = len(weights), sparse.diags_array(1 / weights)
    for level in before:
        rows = np.flatnonzero(level >= 0)
        previous = sparse.coo_array((np.ones(len(rows)), (rows, level[rows])), (size, size))
        matrix = matrix @ (sparse.eye_array(size) - previous)
    return sparse.csr_array(matrix)


@dataclass(frozen=True, eq=False)
class Member(Gaussian):
    """The means and sds of a member of the sparse family, with its parameters."""

    params: Params


@dataclass(frozen=True, eq=False)
class BoundSparse(BoundFamily):
    """Gaussian hyperparameters, then the other global coordinates, then the sites given both.

    The sites' precision is ``L L' + W W'``, with L sparse and W for soft constraints on sums.
    Means, spreads and correlations are interpolated between six values of each hyperparameter.

    Attributes
    ----------
    is_scale
        For each hyperparameter, whether it is the log or logit of a bounded variable.
    sites, kinds, pairs
        As in :class:`~pymc_gvi.graph.structure.sparsity.HessianProbe`.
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
        if isinstance(q, Member):
            return q.params
        g, r, n, sd = len(self.hyper), len(self.dense), len(self.sites), q.sd
        border = np.zeros((r + n, (1 + 2 * g) * r))
        border[:r, :r] = np.diag(sd[self.dense])
        return {
            "mean": spsolve(self.to_steps, q.mean)[self.noise.order],
            "hyper": np.diag(np.log(sd[self.hyper])),
            "border": border,
            "factor": (self.fill[0] == self.fill[1]) / sd[self.sites][self.fill[0]],
            "factor_slopes": np.zeros((g, self.fill.shape[1])),
            "constraints": np.zeros((2, n, self.kinds.max() + 1)),
            "log_stretches": np.zeros(self.kinds.max() + 1),
            "mean_curves": np.zeros((r + n, DEGREE * g)),
            "spread_curves": np.zeros((r + n, 4 * g)),
        }

    def features(self, gaps: Any, math: Any = pt) -> tuple[Any, Any]:
        """Return what the means and the log spreads are linear in, given the hyperparameters' gaps.

        As a scale goes to zero, means level off and log spreads fall along a line.
        """
        powers = [self.is_scale * 2 * math.tanh(gaps / 2) + (1 - self.is_scale) * gaps]
        while len(powers) < DEGREE:
            powers.append(powers[-1] * powers[0])
        spreads = [gaps, math.sqrt(1 + gaps**2) - 1, *powers[:2]]
        return math.concatenate(powers, axis=1), math.concatenate(spreads, axis=1)

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        g, r = len(self.hyper), len(self.dense)
        gaps = pt.dot(noise[:, :g], triangle(params["hyper"], g).T)
        powers, spreads = self.features(gaps)
        scaled = noise[:, g:] * pt.exp(pt.dot(spreads, params["spread_curves"].T))
        sites = self._solve(params, scaled[:, r:])
        if g:
            # The correlations follow the hyperparameters to first order, which keeps the volume.
            slopes = params["factor_slopes"]
            changes = (
                self.factor(slopes[i], sites, transposed=True) * powers[:, i, None]
                for i in range(g)
            )
            sites -= self._solve(params, sum(changes))
        rest = pt.dot(powers, params["mean_curves"].T) + self._border(params, powers, scaled[:, :r])
        rest = pt.inc_subtensor(rest[:, r:], _constrained(params, sites, 1))
        sums = (params["mean"] + pt.concatenate([gaps, rest], axis=1))[:, self.noise.places]
        return self._steps(sums, inverse=False)

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        g, r = len(self.hyper), len(self.dense)
        x = self._steps(thetas, inverse=True)[:, self.noise.order] - params["mean"]
        powers, spreads = self.features(x[:, :g])
        rest = x[:, g:] - pt.dot(powers, params["mean_curves"].T)
        blocks = (params["border"][:r] * self._mask).reshape((r, 1 + 2 * g, r))
        roots = blocks[:, 0] + pt.tensordot(powers[:, : 2 * g], blocks[:, 1:], [[1], [1]])
        dense = pt.linalg.solve_triangular(roots, rest[:, :r], lower=True, b_ndim=1)
        sites = _constrained(params, (rest - self._border(params, powers, dense))[:, r:], -1)
        each = params["factor"] - pt.dot(powers[:, :g], params["factor_slopes"])
        for values, inverse in ((params["factor"], False), (each, True), (params["factor"], False)):
            sites = self.factor(values, sites, inverse, transposed=True)
        shrink = pt.exp(-pt.dot(spreads, params["spread_curves"].T))
        rest = pt.concatenate([dense, sites], axis=1) * shrink
        hyper = solve_lower(triangle(params["hyper"], g), x[:, :g].T).T
        return self.own_logq(params, pt.concatenate([hyper, rest], axis=1))

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        g, r, diagonal = len(self.hyper), np.arange(len(self.dense)), self.fill[0] == self.fill[1]
        gaps = pt.dot(noise[:, :g], triangle(params["hyper"], g).T)
        log_volume = (params["hyper"] * np.eye(g)).sum() + pt.log(params["border"][r, r]).sum()
        log_volume += params["log_stretches"].sum() - pt.log(params["factor"][diagonal]).sum()
        log_volume += pt.dot(self.features(gaps)[1], params["spread_curves"].sum(axis=0))
        constant = np.log(self.weights).sum() - self.size * LOG_2PI / 2
        return constant - (noise**2).sum(axis=1) / 2 - log_volume

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        """Move the mean alone. The rest follows from the curvature, and not from steps."""
        shift = step["mean"][None]
        moved = self.draw(params, shift) - self.draw(params, 0 * shift)
        sums = self._steps(moved, inverse=True)[0, self.noise.order]
        return {**params, "mean": params["mean"] + sums}

    def _steps(self, rows: Variable, inverse: bool) -> Variable:
        """Take running sums to the model's coordinates, or back."""
        if (self.before < 0).all():
            return rows
        matrix = self.to_steps.tocoo()
        return Triangle(np.array(matrix.coords))(pt.constant(matrix.data), rows, inverse)

    def _solve(self, params: Symbols, rows: Variable) -> Variable:
        return self.factor(params["factor"], rows, inverse=True, transposed=True)

    @property
    def _mask(self) -> np.ndarray:
        """Keeps the dense coordinates' root triangular, with a diagonal that does not vary."""
        r = len(self.dense)
        return np.hstack([np.tri(r), *[np.tri(r, k=-1)] * (2 * len(self.hyper))])

    def _border(self, params: Symbols, powers: Variable, dense: Variable) -> Variable:
        """Return how the noise of the dense coordinates moves them and the sites."""
        r, border = len(self.dense), params["border"]
        factors = pt.concatenate(
            [pt.ones((powers.shape[0], 1)), powers[:, : 2 * len(self.hyper)]], axis=1
        )
        terms = (factors[:, :, None] * dense[:, None, :]).reshape((-1, self._mask.shape[1]))
        return pt.dot(terms, pt.concatenate([border[:r] * self._mask, border[r:]]).T)


def _constrained(params: Symbols, rows: Variable, power: int) -> Variable:
    """Shrink the sums that soft constraints hold, in the directions that cost least."""
    along = pt.dot(rows, params["constraints"][0]) * pt.expm1(power * params["log_stretches"])
    return rows + pt.dot(along, params["constraints"][1].T)
