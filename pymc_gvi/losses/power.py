"""Robust losses built on a power of the density."""

from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.base import Loss, Weight
from pymc_gvi.losses.integrals import density_and_integral


class _PowerLoss(Loss):
    redescends = True
    trusts_likelihood = True

    def _check_power(self, name: str, value: float | str) -> None:
        if isinstance(value, str):
            if value == "auto":
                return
            raise GVIError(f"{name} must be a number above 1, or 'auto', got {value!r}.")
        if isinstance(value, Real) and value <= 1:
            raise GVIError(
                f"{name} must exceed 1, got {value}. Basu's alpha is {name} - 1, so an alpha of "
                f"0.25 is {type(self).__name__}(1.25). For {name} = 1, use LogLoss()."
            )
        check_number(name, value, above=1)

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        logp, log_integral = density_and_integral(observation, power, self.weight == "auto")
        return {
            "loss": self._loss(logp, log_integral, power),
            # A row's gradient is the log loss's times p^(c-1), whose mean is the integral.
            "weight": pt.exp(pt.minimum((power - 1) * logp - log_integral, 0.0)),
            # Beside masses, the loss takes a density in units of its own.
            "log_density": logp,
            "log_integral": log_integral + pt.zeros_like(logp),
        }

    @staticmethod
    @abstractmethod
    def _loss(logp: Variable, log_integral: Variable, power: Variable) -> Variable: ...


@dataclass(frozen=True)
class BetaLoss(_PowerLoss):
    r"""The density-power loss of Basu et al. (1998), which discounts rows of low density.

    .. math:: \ell(y) = -\frac{p(y)^{\beta-1}}{\beta-1} + \frac{1}{\beta}\int p(z)^\beta\,dz

    Parameters
    ----------
    beta
        Above 1, where the loss tends to the log loss. 1.25 ignores gross outliers at little cost,
        and 1.5 ignores nearer ones. ``"auto"`` takes the lowest of 1.25, 1.5, 1.75, 2 and 2.5 at
        which no cluster of outliers draws the fit away, and the result records it.
    weight
        Multiplies the loss. A fixed number makes the fit depend on the units of the data.
    """

    beta: float | Literal["auto"] = 1.25
    weight: Weight = "auto"

    power_field = "beta"

    def __post_init__(self) -> None:
        self._check_power("beta", self.beta)
        super().__post_init__()

    @staticmethod
    def _loss(logp: Variable, log_integral: Variable, power: Variable) -> Variable:
        return pt.exp(log_integral) / power - pt.exp((power - 1) * logp - pt.log(power - 1))


@dataclass(frozen=True)
class GammaLoss(_PowerLoss):
    r"""The gamma loss, under which outliers do not inflate a scale as they do a little under beta.

    .. math:: \ell(y) = -\frac{\gamma}{\gamma-1}\,
        \frac{p(y)^{\gamma-1}}{\left(\int p(z)^\gamma\,dz\right)^{(\gamma-1)/\gamma}}

    Parameters
    ----------
    gamma
        Above 1, where the loss tends to the log loss, or ``"auto"`` as in :class:`BetaLoss`.
    weight
        Multiplies the loss. A fixed number makes the fit depend on the units of the data.
    """

    gamma: float | Literal["auto"] = 1.25
    weight: Weight = "auto"

    power_field = "gamma"

    def __post_init__(self) -> None:
        self._check_power("gamma", self.gamma)
        super().__post_init__()

    @staticmethod
    def _loss(logp: Variable, log_integral: Variable, power: Variable) -> Variable:
        return -pt.exp((power - 1) * (logp - log_integral / power) + pt.log(power / (power - 1)))
