"""Independent Gaussians."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.families.base import LOG_2PI, BoundFamily, Context, Params, Symbols
from pymc_gvi.families.family import Family
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern


@dataclass(frozen=True)
class MeanField(Family):
    """An independent Gaussian for each unconstrained coordinate.

    It is the cheapest family, and too narrow wherever the posterior is correlated.
    """

    def bind(self, context: Context) -> BoundFamily:
        return BoundMeanField(context.layout.size)


def conditional_sd(q: Gaussian) -> np.ndarray:
    """Return the sd of each coordinate of a dense or diagonal Gaussian, given the others."""
    return np.linalg.norm(np.linalg.inv(q.core), axis=0) ** -1.0 if len(q.core) else q.sd


@dataclass(frozen=True)
class BoundMeanField(BoundFamily):
    size: int

    name = "meanfield"
    is_diagonal = True

    @property
    def noise(self) -> Pattern:
        return Pattern.diagonal(self.size)

    def from_gaussian(self, q: Gaussian) -> Params:
        return {"mean": q.mean, "log_sd": np.log(conditional_sd(q))}

    def draw(self, params: Symbols, noise: Variable) -> Variable:
        return params["mean"] + pt.exp(params["log_sd"]) * noise

    def logq(self, params: Symbols, thetas: Variable) -> Variable:
        return self.own_logq(params, self.noise_of(params, thetas))

    def noise_of(self, params: Symbols, thetas: Variable) -> Variable:
        return (thetas - params["mean"]) * pt.exp(-params["log_sd"])

    def own_logq(self, params: Symbols, noise: Variable) -> Variable:
        return (1 - noise**2).sum(axis=1) / 2 - self.entropy(params, noise)

    def entropy(self, params: Symbols, noise: Variable) -> Variable:
        return params["log_sd"].sum() + self.size * (1 + LOG_2PI) / 2

    def move(self, params: Symbols, step: Symbols) -> Symbols:
        return {
            "mean": params["mean"] + pt.exp(params["log_sd"]) * step["mean"],
            "log_sd": params["log_sd"] + step["log_sd"] / np.sqrt(2),
        }

    def marginal(self, params: Symbols, index: np.ndarray) -> tuple[Variable, Variable]:
        return params["mean"][index], pt.exp(2 * params["log_sd"][index])
