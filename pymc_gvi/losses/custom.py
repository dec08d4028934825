"""A loss that the user writes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Apply, Op, Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import parameters
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.base import Loss, Weight
from pymc_gvi.numerics.execute.rewrites import split_checks


@dataclass(frozen=True)
class CustomLoss(Loss):
    """Any function ``function(value, parameters, logp)`` that gives one loss per row.

    Parameters
    ----------
    function
        Gets the observed values, a tuple of the likelihood's parameters, and the log density of
        each row. The parameters are those of the PyTensor Op: ``(mu, sigma)`` for a Normal, and
        ``(alpha, scale)`` for a Gamma.
    weight
        Multiplies the loss.
    numpy
        Call the function with NumPy arrays, one draw at a time, instead of PyTensor variables.
        It then has no gradient, and is fitted with the score gradient.

    Examples
    --------
    >>> CustomLoss(lambda y, parameters, logp: abs(y - parameters[0]))  # doctest: +SKIP
    """

    function: Callable[..., Any]
    weight: Weight = "auto"
    _: KW_ONLY
    numpy: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise GVIError(
                f"CustomLoss needs a function(value, parameters, logp), got {self.function!r}."
            )
        super().__post_init__()

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"CustomLoss({name}, weight={self.weight!r})"

    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        value, arguments = observation.value, parameters(observation.rv)
        (logp,), conditions = split_checks([observation.logp])
        if self.numpy:
            loss = _NumPyLoss(self.function)(logp, value, *arguments)
        else:
            try:
                loss = pt.as_tensor(self.function(value, arguments, logp))
            except (TypeError, ValueError, NotImplementedError) as error:
                raise GVIError(
                    f"The CustomLoss of {observation.name!r} failed on PyTensor variables "
                    f"({error}). If it is written in NumPy, pass numpy=True. It is called as "
                    "function(value, parameters, logp)."
                ) from error
        (losses,), (logps,) = observation.evaluate([loss, logp])
        if losses.shape != logps.shape:
            raise GVIError(
                f"The CustomLoss of {observation.name!r} has shape {losses.shape}, but the rows "
                f"have shape {logps.shape}. Return one loss per row, and do not sum them."
            )
        return {"loss": check_parameters(loss, *conditions) if conditions else loss}


class _NumPyLoss(Op):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def make_node(self, logp: Variable, *inputs: Variable) -> Apply:
        return Apply(self, [logp, *inputs], [pt.tensor(dtype="float64", shape=logp.type.shape)])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        logp, value, *arguments = inputs
        outputs[0][0] = np.asarray(self.function(value, tuple(arguments), logp), dtype=float)
