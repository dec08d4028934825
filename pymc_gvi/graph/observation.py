"""An observed variable, as a loss sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import is_distribution
from pymc_gvi.graph.layout import Layout
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import unchecked

ONE_ROW = RowWeights.even(1)


@dataclass(frozen=True, eq=False)
class FarRows:
    """The rows that lie far out in a predictor.

    ``coefficients`` has the flat coordinate that multiplies each such predictor, and ``names`` has
    words for that predictor.
    """

    index: np.ndarray
    coefficients: tuple[int, ...] = ()
    names: tuple[str, ...] = ()


@dataclass(eq=False)
class Observation:
    """An observed variable, or a Potential that counts as data.

    Attributes
    ----------
    value, data
        The symbolic observed value, and the numbers that fill it.
    logp
        The log density of each row.
    anchor
        A flat draw near the posterior, for losses that need fixed numbers from the model.
    is_first
        For a time series, which rows are its first steps, that have no past.
    weights
        The rows that count.
    has_imputed_limits
        Whether the rows that were not censored had to be given a time of censoring.
    is_tailored
        Whether an automatic weight suits the loss to the rows. In formats 1 and 2 it did not.
    far
        The rows that lie far out in a predictor, if that is known beforehand.
    locations
        The prior's location, for each latent vector whose entries differ in that.
    row_inputs
        The inputs that a loss has asked for, each with its default.
    anchored
        Whether a loss has used the anchor, and so has to be rebuilt when the fit moves.
    """

    name: str
    distribution: Variable | None
    value: Variable
    data: np.ndarray
    logp: Variable
    layout: Layout
    anchor: np.ndarray
    is_first: np.ndarray | None = None
    weights: RowWeights = ONE_ROW
    has_imputed_limits: bool = False
    is_tailored: bool = True
    far: FarRows | None = None
    locations: Mapping[Variable, Variable] = field(default_factory=dict)
    row_inputs: dict[Variable, float] = field(default_factory=dict, init=False)
    anchored: bool = field(default=False, init=False)

    @property
    def rv(self) -> Variable:
        """The likelihood, as a random variable whose parameters depend on the free variables."""
        if self.distribution is None:
            raise GVIError(
                f"The rows of {self.name!r} have no density of their own, since they are imputed "
                "jointly with missing entries, or share a discrete variable that was summed out. "
                "Give it LogLoss(), or drop the incomplete rows."
            )
        if not is_distribution(self.distribution):
            raise GVIError(
                f"{self.name!r} is an expression of random variables, which this loss cannot "
                "integrate. Write it as a pm.CustomDist with dist=, or give it LogLoss()."
            )
        return self.distribution

    @property
    def typical_rows(self) -> Any:
        """An index that lists each row as often as it counts, for statistics of the data."""
        return self.weights.written_out() if self.weights.size > 1 else ...

    def with_even_weights(self, scale: float = 1.0) -> "Observation":
        """Count each row once. The log density says how many there are."""
        size = (*self.logp.type.shape, 1)[0]
        size = self.evaluate([self.logp])[0].shape[1] if size is None else size
        return replace(self, weights=RowWeights.even(size, scale))

    def row_input(self, name: str, default: float) -> Variable:
        """Return a new input with a number for each row, which can be set without a new graph."""
        variable = pt.tensor(name, dtype="float64", shape=self.data.shape[: self.logp.ndim])
        self.row_inputs[variable] = default
        return variable

    def anchored_at(self, theta: np.ndarray) -> "Observation":
        return replace(self, anchor=theta)

    def evaluate(self, graphs: Sequence[Variable], draws: int = 1) -> list[np.ndarray]:
        """Evaluate graphs at the anchor. Those that are random are drawn ``draws`` times."""
        given = self.layout.read(np.tile(self.anchor, (draws, 1)))
        given[self.value] = np.broadcast_to(self.data, (draws, *self.data.shape))
        return simulate(unchecked(graphs), given)

    def replicated(self, thetas: np.ndarray) -> np.ndarray:
        """Draw a data set from the likelihood at each full draw, or NaN if it has no sampler."""
        try:
            given = self.layout.read(thetas)
            return simulate(unchecked([self.rv]), given)[0]
        except NotImplementedError:  # the only way in which a CustomDist says so
            return np.full((1, *self.data.shape), np.nan)

    def freeze(self, graphs: Sequence[Variable], draws: int = 1) -> list[np.ndarray]:
        """Like :meth:`evaluate`, for numbers that become part of the loss."""
        self.anchored = True
        return self.evaluate(graphs, draws)
