"""Losses of the distance from a row to the likelihood's location."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import stats

from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.distributions import kind, location_and_scale
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.base import Loss, Weight


def _residual_and_scale(loss: Loss, observation: Observation) -> tuple[Variable, Variable]:
    parameters = location_and_scale(observation.rv)
    if parameters is None:
        raise GVIError(
            f"{type(loss).__name__} needs a likelihood with a location and a scale, such as the "
            f"Normal, but {observation.name!r} is a {kind(observation.rv)}. Give it BetaLoss, or "
            "write the loss as a CustomLoss."
        )
    return observation.value - parameters[0], parameters[1]


@dataclass(frozen=True)
class QuantileLoss(Loss):
    r"""The pinball loss, which makes the likelihood's location a quantile of the response.

    .. math:: \ell(y) = (y - \mu)\,(\tau - 1[y < \mu])

    The likelihood's scale plays no part, so a free scale keeps its prior.

    Parameters
    ----------
    quantile
        :math:`\tau`, between 0 and 1.
    weight
        Multiplies the loss.
    """

    quantile: float = 0.5
    weight: Weight = "auto"

    def __post_init__(self) -> None:
        check_number("quantile", self.quantile, below=1)
        super().__post_init__()

    def caution(self, rows: float) -> str | None:
        beyond = rows * min(self.quantile, 1 - self.quantile)
        if self.weight != "auto" or beyond > 2.5:
            return None
        return (
            f"about {beyond:.1f} of {rows:.0f} rows lie beyond the {self.quantile:g} quantile, too "
            "few to set the spread of the fit. Use more rows, a less extreme quantile, or a "
            "likelihood that models the tail."
        )

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        residual, _ = _residual_and_scale(self, observation)
        return {"loss": (self.quantile - 0.5) * residual + 0.5 * pt.abs(residual)}


@dataclass(frozen=True)
class HuberLoss(Loss):
    r"""Huber's loss, with the scale estimated alongside as in his "proposal 2".

    .. math:: \ell(y) = \sigma\,\rho_\delta\!\left(\frac{y-\mu}{\sigma}\right) + a\,\sigma

    :math:`\rho_\delta` is quadratic within :math:`\delta` and linear beyond, and :math:`a` makes
    :math:`\sigma` the standard deviation of Normal data.

    Parameters
    ----------
    delta
        Where the loss turns linear, in units of the likelihood's scale.
    weight
        Multiplies the loss.
    """

    delta: float = 1.345
    weight: Weight = "auto"

    def __post_init__(self) -> None:
        check_number("delta", self.delta)
        super().__post_init__()

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        residual, scale = _residual_and_scale(self, observation)
        distance, delta = pt.abs(residual / scale), np.float64(self.delta)
        clipped = pt.minimum(distance, delta)
        mean_square = stats.chi2.cdf(delta**2, 3) + delta**2 * stats.chi2.sf(delta**2, 1)
        return {
            "loss": scale * (clipped * (distance - clipped / 2) + mean_square / 2),
            "weight": delta / pt.maximum(distance, delta),
        }
