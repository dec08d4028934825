"""Robust losses built on a power of the density."""

from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.distributions import is_label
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
        is_automatic = self.weight == "auto"
        logp, log_integral = density_and_integral(observation, power, is_automatic)
        height, zeros = self._height(logp, log_integral, power), pt.zeros_like(logp)
        is_tailored = is_automatic and observation.is_tailored
        has_classes = is_tailored and is_label(observation.rv)
        density = logp - _log_rarity(observation) if has_classes else logp
        graphs = {
            # A row's gradient is the log loss's times p^(c-1), whose mean is the integral.
            "weight": pt.exp(pt.minimum((power - 1) * density - log_integral, 0.0)),
            # The loss may take the density on another scale than the likelihood does.
            "log_density": logp,
            "log_integral": log_integral + zeros,
        }
        if not is_tailored:
            gain = pt.exp((power - 1) * height - pt.log(power - 1))
            return graphs | {"loss": self._loss(gain, log_integral, power)}
        # Between the bounds this is the same gain. Beyond them it is a weighted log density.
        height = pt.maximum(height, np.float64(-1e300))
        bounds = (observation.row_input(*x) for x in (("lowest", -np.inf), ("highest", np.inf)))
        held = disconnected_grad(pt.minimum(pt.maximum(height, next(bounds)), next(bounds)))
        gain = pt.exp((power - 1) * held) * (height - held + 1 / (power - 1))
        loss = self._loss(gain, log_integral, power)
        if logp is not observation.logp or not all(log_integral.type.broadcastable):
            loss *= observation.row_input("row_scale", 1.0)
            graphs["log_pull"] = self._log_pull(log_integral, power) + zeros
        return graphs | {"loss": loss, "height": height}

    @staticmethod
    @abstractmethod
    def _height(logp: Variable, log_integral: Variable, power: Variable) -> Variable:
        """Return the log of what the loss raises to the power c - 1."""

    @staticmethod
    @abstractmethod
    def _loss(gain: Variable, log_integral: Variable, power: Variable) -> Variable:
        """``gain`` is that power, over c - 1."""

    @staticmethod
    @abstractmethod
    def _log_pull(log_integral: Variable, power: Variable) -> Variable:
        """Return the log of the mean factor on a row's gradient, under the likelihood."""


@dataclass(frozen=True)
class BetaLoss(_PowerLoss):
    r"""The density-power loss of Basu et al. (1998), which discounts rows of low density.

    .. math:: \ell(y) = -\frac{p(y)^{\beta-1}}{\beta-1} + \frac{1}{\beta}\int p(z)^\beta\,dz

    Parameters
    ----------
    beta
        Above 1, where the loss tends to the log loss. 1.25 ignores gross outliers at little cost,
        and 1.5 ignores nearer ones. ``"auto"`` takes the lowest of 1.25, 1.5, 1.75, 2 and 2.5 at
        which no cluster of outliers draws the fit away, and the result records it. Where no
        search for clusters is possible, as in a network, it is 1.25.
    weight
        Multiplies the loss. ``"auto"`` also suits the loss to the rows: it gives each row a scale,
        scores positive data by their logs, and leaves out rows that lie far out in a predictor. A
        number gives the formula as it stands, which depends on the units of the data.
    """

    beta: float | Literal["auto"] = "auto"
    weight: Weight = "auto"

    power_field = "beta"

    def __post_init__(self) -> None:
        self._check_power("beta", self.beta)
        super().__post_init__()

    @staticmethod
    def _height(logp: Variable, log_integral: Variable, power: Variable) -> Variable:
        return logp

    @staticmethod
    def _loss(gain: Variable, log_integral: Variable, power: Variable) -> Variable:
        return pt.exp(log_integral) / power - gain

    @staticmethod
    def _log_pull(log_integral: Variable, power: Variable) -> Variable:
        return log_integral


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
        As in :class:`BetaLoss`.
    """

    gamma: float | Literal["auto"] = "auto"
    weight: Weight = "auto"

    power_field = "gamma"

    def __post_init__(self) -> None:
        self._check_power("gamma", self.gamma)
        super().__post_init__()

    @staticmethod
    def _height(logp: Variable, log_integral: Variable, power: Variable) -> Variable:
        return logp - log_integral / power

    @staticmethod
    def _loss(gain: Variable, log_integral: Variable, power: Variable) -> Variable:
        return -power * gain

    @staticmethod
    def _log_pull(log_integral: Variable, power: Variable) -> Variable:
        return log_integral / power


def _log_rarity(observation: Observation) -> np.ndarray:
    """Return how much rarer each row's class is than an average one, which is no sign of error."""
    labels = observation.data.astype(int)
    counts = np.bincount(labels[observation.typical_rows].ravel(), minlength=labels.max() + 1)
    return np.log((counts.clip(1) / counts[counts > 0].mean()).clip(max=1))[labels]
