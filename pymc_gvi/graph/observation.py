"""An observed variable, as a loss sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pymc import SymbolicRandomVariable
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.layout import Layout
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import split_checks


@dataclass(eq=False)
class Observation:
    """An observed variable, or a Potential that counts as data.

    Attributes
    ----------
    value, data
        The symbolic observed value, and the numbers that fill it.
    logp
        The log density of each row.
    scale
        How many rows each one stands for, under ``total_size``.
    anchor
        A flat draw near the posterior, for losses that need fixed numbers from the model.
    is_first
        For a time series, which rows are its first steps, that have no past.
    counts
        How many times each row counts, if not once.
    has_imputed_limits
        Whether the rows that were not censored had to be given a time of censoring.
    anchored
        Whether a loss has used the anchor, and so has to be rebuilt when the fit moves.
    """

    name: str
    distribution: Variable | None
    value: Variable
    data: np.ndarray
    logp: Variable
    scale: float
    layout: Layout
    anchor: np.ndarray
    is_first: np.ndarray | None = None
    counts: np.ndarray | None = None
    has_imputed_limits: bool = False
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
        if not isinstance(self.distribution.owner.op, RandomVariable | SymbolicRandomVariable):
            raise GVIError(
                f"{self.name!r} is an expression of random variables, which this loss cannot "
                "integrate. Write it as a pm.CustomDist with dist=, or give it LogLoss()."
            )
        return self.distribution

    def times(self, rows: Any = slice(None)) -> Any:
        """Return how many times these rows count, shaped to multiply their losses."""
        counts = self.counts
        return 1.0 if counts is None else counts[rows].reshape(-1, *[1] * (self.logp.ndim - 1))

    def anchored_at(self, theta: np.ndarray) -> "Observation":
        return replace(self, anchor=theta)

    def evaluate(self, graphs: Sequence[Variable], draws: int = 1) -> list[np.ndarray]:
        """Evaluate graphs at the anchor. Those that are random are drawn ``draws`` times."""
        given = self.layout.read(np.tile(self.anchor, (draws, 1)))
        given[self.value] = np.broadcast_to(self.data, (draws, *self.data.shape))
        return simulate(split_checks(graphs)[0], given, np.random.default_rng(0))

    def replicated(self, thetas: np.ndarray) -> np.ndarray:
        """Draw a data set from the likelihood at each full draw, or NaN if it has no sampler."""
        try:
            given = self.layout.read(thetas)
            return simulate(split_checks([self.rv])[0], given, np.random.default_rng(0))[0]
        except NotImplementedError:  # the only way in which a CustomDist says so
            return np.full((1, *self.data.shape), np.nan)

    def freeze(self, graphs: Sequence[Variable], draws: int = 1) -> list[np.ndarray]:
        """Like :meth:`evaluate`, for numbers that become part of the loss."""
        self.anchored = True
        return self.evaluate(graphs, draws)
