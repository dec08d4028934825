"""What every loss provides."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar, Literal

from pytensor.graph import Variable

from pymc_gvi.errors import check_number
from pymc_gvi.graph.observation import Observation

Weight = float | Literal["auto"]


class Loss(ABC):
    """A loss for each row of an observed variable. Subclasses are frozen dataclasses.

    The objective holds ``weight`` times the sum of the losses. With ``weight="auto"`` it is set
    so that the posterior's spread matches the sampling spread of its centre.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    weight: Weight

    #: Whether the loss is bounded for an outlier, and so may have several minima.
    redescends: ClassVar[bool] = False
    #: Whether the automatic weight may average over data drawn from the fitted likelihood.
    trusts_likelihood: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, str) and self.weight == "auto"):
            check_number(f"The weight of {type(self).__name__}, unless 'auto',", self.weight)

    @property
    def power(self) -> float:
        """The one number that is an input of the graph, so that changing it rebuilds nothing."""
        return 1.0

    def shares_graph(self, other: "Loss") -> bool:
        """Say whether ``other`` differs only in its power and weight."""
        names = {field.name for field in fields(self)} - {"beta", "gamma", "weight"}
        return (
            type(other) is type(self)
            and (self.weight == "auto") == (other.weight == "auto")
            and all(getattr(self, name) == getattr(other, name) for name in names)
        )

    def caution(self, rows: int) -> str | None:
        """Say why a fit to this many rows should not be trusted, if that is so."""
        return None

    @abstractmethod
    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        """Return graphs with one entry per row.

        ``"loss"`` is the unweighted loss. ``"weight"``, if given, says how fully the row counts,
        from 0 to 1. ``"log_integral"``, if given, is checked to be 0 at a power of 1.
        """
