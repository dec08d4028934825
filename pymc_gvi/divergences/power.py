"""Divergences built on powers of each density, taken on the unconstrained scale."""

from dataclasses import dataclass

import numpy as np

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.errors import GVIError, check_number


def _check_power(name: str, power: float) -> None:
    check_number(name, power)
    if power == 1:
        raise GVIError(f"This divergence is KL in the limit {name} = 1. Use KL() for it.")


def _objection(power: float, factor: Factor) -> str | None:
    if power < 1 and factor.has_light_tails:
        return "falls off faster than any Gaussian, so with a power under 1 it is infinite"
    if power < 1 and factor.has_no_variance:
        return "has tails too heavy to integrate a power under 1"
    return None


def _log_integrals(q: Marginal, prior: BlockPrior, power: float) -> tuple[Dual, Dual, float]:
    """Return the log integrals of ``q^c``, ``q prior^(c - 1)`` and ``prior^c``."""
    own, mixed = prior.log_overlap(q, power, 0), prior.log_overlap(q, 1, power - 1)
    return own, mixed, prior.log_power(power)


@dataclass(frozen=True)
class BetaDivergence(Divergence):
    r"""The density-power divergence, for blocks of at most 10 coordinates.

    .. math:: \frac{\int q^\beta}{\beta(\beta-1)} + \frac{\int \pi^\beta}{\beta}
        - \frac{\int q\,\pi^{\beta-1}}{\beta-1}

    It depends on units, so each unconstrained coordinate is measured in units of its prior's scale.

    Parameters
    ----------
    beta
        Positive. It tends to KL at 1.
    """

    beta: float

    max_size = 10

    def __post_init__(self) -> None:
        _check_power("beta", self.beta)

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        beta = self.beta
        own, mixed, alone = _log_integrals(q, prior, beta)
        units = (beta - 1) * np.log(prior.scale).sum()
        varying = ((own + units).exp() / beta - (mixed + units).exp()) / (beta - 1)
        return varying + np.exp(alone + units) / beta

    def objection(self, factor: Factor) -> str | None:
        return _objection(self.beta, factor)


@dataclass(frozen=True)
class GammaDivergence(Divergence):
    r"""The gamma divergence, on the unconstrained scale. It does not depend on units.

    .. math:: \frac{1}{\gamma(\gamma-1)} \log
        \frac{\int q^\gamma \, \left(\int \pi^\gamma\right)^{\gamma-1}}
        {\left(\int q\,\pi^{\gamma-1}\right)^\gamma}

    Parameters
    ----------
    gamma
        Positive. It tends to KL at 1.
    """

    gamma: float

    def __post_init__(self) -> None:
        _check_power("gamma", self.gamma)

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        gamma = self.gamma
        own, mixed, alone = _log_integrals(q, prior, gamma)
        return (own - mixed * gamma + (gamma - 1) * alone) / (gamma * (gamma - 1))

    def objection(self, factor: Factor) -> str | None:
        return _objection(self.gamma, factor)
