"""Divergences built on the integral of ``q^alpha prior^(1 - alpha)``."""

from dataclasses import dataclass

import numpy as np

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.errors import GVIError, check_number


@dataclass(frozen=True)
class _Ordered(Divergence):
    alpha: float

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha)
        if self.alpha == 1:
            raise GVIError(f"{type(self).__name__} is KL in the limit alpha = 1. Use KL() for it.")

    def objection(self, factor: Factor) -> str | None:
        if self.alpha > 1 and factor.has_light_tails:
            return "falls off faster than any Gaussian, so with alpha above 1 it is infinite"
        return None

    def _log_overlap(self, q: Marginal, prior: BlockPrior) -> Dual:
        return prior.log_overlap(q, self.alpha, 1 - self.alpha)


@dataclass(frozen=True)
class Renyi(_Ordered):
    r"""Rényi's divergence, scaled as by Knoblauch, Jewson and Damoulas (2022).

    .. math:: \frac{1}{\alpha(\alpha-1)} \log \int q^\alpha \pi^{1-\alpha}

    Parameters
    ----------
    alpha
        Under 1, the posterior is wider than under KL, and a wrong prior pulls it less. Above 1 it
        is narrower, and the prior's tails must be no lighter than a Gaussian's.
    """

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        return self._log_overlap(q, prior) / (self.alpha * (self.alpha - 1))


@dataclass(frozen=True)
class AlphaDivergence(_Ordered):
    r"""Amari's alpha divergence, for blocks of at most 10 coordinates.

    .. math:: \frac{1}{\alpha(1-\alpha)} \left(1 - \int q^\alpha \pi^{1-\alpha}\right)

    Parameters
    ----------
    alpha
        Under 1 the divergence is bounded, so q shrinks to a point once it is far from the prior.
    """

    max_size = 10

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        return (self._log_overlap(q, prior).exp() - 1.0) / (self.alpha * (self.alpha - 1))

    def caution(self, q: Marginal, prior: BlockPrior) -> str | None:
        if self.alpha < 1 and self._log_overlap(q, prior).value < np.log(0.1):
            return (
                "is near its upper bound, where it no longer keeps the posterior from collapsing "
                f"to a point. Use Renyi({self.alpha}), which is unbounded."
            )
        return None
