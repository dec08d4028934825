"""A Gaussian with any covariance."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.families.base import (
    LOG_2PI,
    BoundFamily,
    Context,
    Params,
    Symbols,
    log_diagonal,
    raw_triangle,
    solve_lower,
    step_triangle,
    triangle,
)
from pymc_gvi.families.family import Family
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern

MAX_SIZE = 2000


@dataclass(frozen=True)
class FullRank(Family):
    """A Gaussian with a full covariance, for at most 2000 unconstrained coordinates."""

    def bind(self, context: Context) -> BoundFamily:
        if context.layout.size > MAX_SIZE:
            raise GVIError(
                f"The full-rank family holds at most {MAX_SIZE} parameters, and this model has "
                f"{context.layout.size}. Use family='conditional' for a hierarchy, or 'lowrank'."
            )
        return BoundFullRank(context.layout.size)


@dataclass(frozen=True)
class BoundFullRank(BoundFamily):
    size: int

    name = "fullrank"

    @property
    def noise(self) -> Pattern:
        return Pattern.dense(self.size)

    @property
    def pilot(self) -> Pattern:
        return self.noise

    def from_gaussian(self, q: Gaussian) -> Params:
        return {"mean": q.mean, "cholesky": log_diagonal(q.core)}

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        return params["mean"] + pt.dot(noise, self._factor(params).T)

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        return self.own_logq(params, self.noise_of(params, thetas))

    def noise_of(self, params: Symbols, thetas: Variable) -> Variable:
        return solve_lower(self._factor(params), (thetas - params["mean"]).T).T

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        return (1 - noise**2).sum(axis=1) / 2 - self.entropy(params, noise)

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        return (params["cholesky"] * np.eye(self.size)).sum() + self.size * (1 + LOG_2PI) / 2

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        factor = self._factor(params)
        moved = pt.dot(factor, step_triangle(step["cholesky"], self.size))
        return {
            "mean": params["mean"] + pt.dot(factor, step["mean"]),
            "cholesky": raw_triangle(moved, self.size),
        }

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        rows = self._factor(params)[index]
        return params["mean"][index], pt.dot(rows, rows.T)

    def _factor(self, params: Symbols) -> Variable:
        return triangle(params["cholesky"], self.size)
