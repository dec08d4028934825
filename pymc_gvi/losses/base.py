"""What every loss provides."""

from abc import ABC, abstractmethod
from dataclasses import fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pymc_gvi.errors import GVIError, check_number, quoted
from pymc_gvi.graph.distributions import CUSTOM
from pymc_gvi.graph.observation import Observation
from pymc_gvi.numerics.execute.inspection import by_value, is_op

Weight = float | Literal["auto"]

#: Where a power of "auto" begins.
LOWEST_POWER = 1.25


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
    #: The field that :meth:`rows` reads from its ``power`` argument alone, so that a sweep over it
    #: builds one graph. A change to any other field builds a new one.
    power_field: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, str) and self.weight == "auto"):
            check_number(f"The weight of {type(self).__name__}, unless 'auto',", self.weight)

    @property
    def power(self) -> float:
        """The number that :meth:`rows` gets as a graph input."""
        if self.chooses_power:
            return LOWEST_POWER
        return getattr(self, self.power_field) if self.power_field else 1.0

    @property
    def first_weight(self) -> float:
        """The weight that a fit begins with."""
        return 1.0 if self.weight == "auto" else float(self.weight)

    @property
    def chooses_power(self) -> bool:
        """Whether the power is ``"auto"``, which the search for an optimum replaces."""
        return bool(self.power_field) and isinstance(getattr(self, self.power_field or ""), str)

    @property
    def is_tailored(self) -> bool:
        """Whether it is suited to the rows, beyond its formula."""
        return self.redescends and self.weight == "auto"

    def at_power(self, power: float) -> Self:
        return replace(self, **{self.power_field: power}) if self.power_field else self

    def shares_graph(self, other: "Loss") -> bool:
        """Say whether ``other`` differs only in what is an input of the graph."""
        names = {field.name for field in fields(self)} - {self.power_field, "weight"}
        return (
            type(other) is type(self)
            and (self.weight == "auto") == (other.weight == "auto")
            and all(np.array_equal(getattr(self, x), getattr(other, x)) for x in names)
        )

    def caution(self, rows: float) -> str | None:
        """Say why a fit to this many rows should not be trusted, if that is so."""
        return None

    def graphs(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        """Return the :meth:`rows`, in which the first steps of a time series are taken as given."""
        if not observation.data.size:
            raise GVIError(
                f"{observation.name!r} has no rows for {self!r} to score. Check its data."
            )
        if self.redescends:
            self._check_rows(observation)
        graphs = self.rows(observation, power)
        if observation.is_first is None:
            return graphs
        only_first = by_value([observation.logp]) - by_value([observation.rv])
        if names := [slot.name for slot in observation.layout if slot.input in only_first]:
            raise GVIError(
                f"{self!r} scores each step of {observation.name!r} given its past, so nothing is "
                f"learnt of {quoted(names)} from the init_dist. Use fixed numbers there."
            )
        return {
            name: pt.switch(observation.is_first, float(name == "weight"), graph)
            for name, graph in graphs.items()
        }

    def _check_rows(self, observation: Observation) -> None:
        """Refuse a likelihood that has no rows to tell apart."""
        name = observation.name
        if observation.distribution is None:
            return
        if observation.value not in by_value([observation.logp]):
            raise GVIError(
                f"The log density of {name!r} is computed beforehand, as a Kalman filter's is, so "
                f"{self!r} cannot ask it about other values. Give it LogLoss(), or write the "
                "states as a pm.GaussianRandomWalk or a pm.AR under a pm.Normal likelihood."
            )
        inner = getattr(op := observation.distribution.owner.op, "inner_outputs", ())
        looped = (y for x in ancestors(inner) if is_op(x, Scan) for y in x.owner.inputs)
        if isinstance(op, CUSTOM) and any(isinstance(x.type, RandomType) for x in looped):
            raise GVIError(
                f"The steps of {name!r} are drawn inside a scan, so {self!r} cannot ask about one "
                "step given its past. Write it as a pm.AR, or as a regression on its lags."
            )
        if observation.data.size > 1 and not observation.logp.ndim:
            raise GVIError(
                f"All of {name!r} is one joint row, so {self!r} cannot discount a point of it. "
                "Give each point its own likelihood. For a Gaussian process, write "
                f"f = pm.gp.Latent(cov_func=...).prior('f', X) and pm.Normal({name!r}, f, sigma, "
                "observed=...). For a series, use pm.AR or a regression on its lags."
            )

    @abstractmethod
    def rows(self, observation: Observation, power: Variable) -> dict[str, Variable]:
        """Return graphs with one entry per row.

        ``"loss"`` is the unweighted loss. ``"weight"``, if given, says how fully the row counts,
        from 0 to 1. ``"log_integral"``, if given, is checked to be 0 at a power of 1.
        """
