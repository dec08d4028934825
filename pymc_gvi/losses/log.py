"""The loss of ordinary Bayesian inference."""

from dataclasses import dataclass

from pytensor.graph import Variable

from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.base import Loss, Weight


@dataclass(frozen=True)
class LogLoss(Loss):
    r"""Minus the log likelihood, :math:`\ell(y) = -\log p(y)`.

    Parameters
    ----------
    weight
        Multiplies the loss. A value under 1 tempers the likelihood, and ``"auto"`` sets it from
        the scatter of the rows' gradients, which allows for a misspecified likelihood.
    """

    weight: Weight = 1

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        return {"loss": -observation.logp}

    def graphs(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        return self.rows(observation, power)
