"""A Gaussian with a few wide directions on top of a diagonal."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import check_count
from pymc_gvi.families.base import LOG_2PI, BoundFamily, Context, Params, Symbols, solve_lower
from pymc_gvi.families.family import Family
from pymc_gvi.families.meanfield import conditional_sd
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern


@dataclass(frozen=True)
class LowRank(Family):
    """A Gaussian whose covariance is a diagonal plus a matrix of low rank.

    Its cost grows linearly with the number of parameters.

    Parameters
    ----------
    rank
        The number of correlated directions.
    """

    rank: int = 10

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def bind(self, context: Context) -> BoundFamily:
        return BoundLowRank(context.layout.size, min(self.rank, context.layout.size))


@dataclass(frozen=True)
class BoundLowRank(BoundFamily):
    size: int
    rank: int

    name = "lowrank"

    @property
    def noise(self) -> Pattern:
        return Pattern(np.arange(self.rank), self.rank + np.arange(self.size)[:, None])

    def from_gaussian(self, q: Gaussian) -> Params:
        sd = conditional_sd(q)
        # A factor of zero is a saddle point, so every direction starts a little way out.
        if len(q.core):
            vectors, lengths, _ = np.linalg.svd(q.core / sd[:, None])
            # The diagonal takes the variance that the other directions have in common.
            floor = np.mean(lengths[min(self.rank, self.size - 1) :] ** -2.0) ** -0.5
            extra = np.maximum((lengths / floor) ** 2 - 1, 0.005)
            sd, directions = sd * floor, (vectors * np.sqrt(extra))[:, : self.rank]
        else:
            directions = np.random.default_rng(0).normal(0, self.size**-0.5, (self.size, self.rank))
        return {"mean": q.mean, "log_sd": np.log(sd), "factor": sd[:, None] * directions}

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        shared = pt.dot(noise[:, : self.rank], params["factor"].T)
        return params["mean"] + shared + pt.exp(params["log_sd"]) * noise[:, self.rank :]

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        x = (thetas - params["mean"]) * pt.exp(-params["log_sd"])
        explained = solve_lower(self._capacitance(params), pt.dot(x, self._directions(params)).T)
        distance = (x**2).sum(axis=1) - (explained**2).sum(axis=0)
        return (self.size - distance) / 2 - self.entropy(params, x)

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        gain = pt.log(pt.diagonal(self._capacitance(params))).sum()
        return params["log_sd"].sum() + gain + self.size * (1 + LOG_2PI) / 2

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        sd, directions = pt.exp(params["log_sd"])[:, None], self._directions(params)
        damping = 1 + pt.sqrt(1 + (directions**2).sum(axis=0))

        def spread(x: Variable) -> Variable:
            # The root of the covariance, if the directions are orthogonal.
            return sd * (x + pt.dot(directions / damping, pt.dot(directions.T, x)))

        return {
            "mean": params["mean"] + spread(step["mean"][:, None])[:, 0],
            "log_sd": params["log_sd"] + step["log_sd"] / np.sqrt(2),
            "factor": params["factor"] + spread(step["factor"]),
        }

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        rows, variances = params["factor"][index], pt.exp(2 * params["log_sd"][index])
        return params["mean"][index], pt.dot(rows, rows.T) + variances * pt.eye(len(index))

    def moments(self, params: Symbols) -> tuple[Variable, Variable, Variable]:
        variances = pt.exp(2 * params["log_sd"]) + (params["factor"] ** 2).sum(axis=1)
        return params["mean"], pt.sqrt(variances), self.marginal(params, np.arange(self.size))[1]

    def _directions(self, params: Symbols) -> Variable:
        return params["factor"] * pt.exp(-params["log_sd"])[:, None]

    def _capacitance(self, params: Symbols) -> Variable:
        directions = self._directions(params)
        return pt.linalg.cholesky(np.eye(self.rank) + pt.dot(directions.T, directions))
