"""The loss of one observed variable, as an addend of the energy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.rows import ALL_ROWS, RowIndex
from pymc_gvi.graph.term import Gradient, Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.losses import Loss
from pymc_gvi.losses.automatic_weight import WeightRule

#: A row is down-weighted if it counts for less than this.
LOW_WEIGHT = 0.3

Totals = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Scored:
    """``weight`` times the summed ``loss`` of some ``rows``.

    Attributes
    ----------
    sample
        The rows that are scored in place of all, if there are any.
    tilt
        The plane that the sample misses of the whole loss: a height at zero, and a gradient.
    remote
        For a partitioned model, it sums a loss over the workers. ``rows`` are then a sample.
    """

    observation: Observation
    loss: Loss
    term: Term
    rows: RowWeights
    rule: WeightRule
    backend: str
    weight: float
    sample: RowWeights | None = None
    tilt: tuple[float, np.ndarray] | None = None
    remote: Callable[[str, Loss, np.ndarray, Gradient], Totals] | None = None

    @classmethod
    def of(cls, observation: Observation, loss: Loss, backend: str = "numpy") -> "Scored":
        # The copy notes whether this loss uses its anchor.
        own, power = observation.anchored_at(observation.anchor), pt.dscalar("power")
        graphs = loss.graphs(own, power) | {"logp": own.logp}
        term = Term(graphs, own.layout, own.anchor, backend, own, power)
        rule = WeightRule(loss, own, term, own.weights)
        return cls(own, loss, term, own.weights, rule, backend, loss.first_weight)

    @property
    def name(self) -> str:
        return self.observation.name

    def under(self, loss: Loss) -> "Scored":
        """Return the same rows under another loss, with the same graph if that serves."""
        scored = self if loss.shares_graph(self.loss) else self._rebuilt(self.observation, loss)
        return replace(scored, loss=loss, weight=loss.first_weight)

    def anchored_at(self, theta: np.ndarray) -> "Scored":
        """Rebuild the loss, if it holds numbers from the fit."""
        is_stale = self.observation.anchored
        return self._rebuilt(self.observation.anchored_at(theta), self.loss) if is_stale else self

    def on_rows(self, rows: RowWeights) -> "Scored":
        rule = WeightRule(self.loss, self.observation, self.term, rows)
        return replace(self.on_sample(None), rows=rows, rule=rule)

    def on_sample(self, sample: RowWeights | None) -> "Scored":
        return replace(self, sample=sample, tilt=None)

    def thinned(self, size: int, rng: np.random.Generator) -> "Scored":
        """Score a sample of this size, if there are far more rows. None are left on workers."""
        if len(self.rows) > 3 * size:
            return self.on_sample(self.rows.sample(size, rng))
        return self.on_sample(self.rows if self.remote else None)

    def tilted_at(self, theta: np.ndarray) -> "Scored":
        """Give the sample the value and the gradient that all the rows have at this point."""
        if self.sample is None:
            return self
        whole, thin = (
            replace(self.on_sample(x), weight=1.0).total(theta[None]) for x in (None, self.sample)
        )
        height, slope = (a[0] - b[0] for a, b in zip(whole, thin, strict=True))
        return replace(self, tilt=(height - slope @ theta, slope))

    @property
    def scored_rows(self) -> RowWeights:
        return self.rows if self.sample is None else self.sample

    @property
    def is_remote(self) -> bool:
        return self.remote is not None and self.sample is None

    @property
    def calls(self) -> int:
        return self.term.calls

    def cost(self) -> int:
        if self.sample is not None and self.sample is not self.rows:
            return self.term.cost(len(self.sample))
        return int(self.term.cost() * (self.rows.scale if self.is_remote else 1))

    def total(self, thetas: np.ndarray, gradient: Gradient = True) -> Totals:
        if self.remote and self.is_remote:
            values, slopes = self.remote(self.name, self.loss, thetas, gradient)
        else:
            values, slopes = self.term.total(thetas, gradient, self.loss.power, self.scored_rows)
        if self.tilt:
            values, slopes = values + self.tilt[0] + thetas @ self.tilt[1], slopes + self.tilt[1]
        return self.weight * values, self.weight * slopes

    def graph(self, theta: Variable, state: Variable) -> Variable:
        total = self.term.graph(theta, state, self.loss.power, self.scored_rows)
        return self.weight * (total + theta @ self.tilt[1] if self.tilt else total)

    def pointwise(
        self, names: Sequence[str], thetas: np.ndarray, index: RowIndex = ALL_ROWS
    ) -> list[np.ndarray]:
        """Return the named graphs with the axes draw and row, and any others that a row has."""
        found = self.term.pointwise(names, thetas, self.loss.power, index)
        return [x if x.ndim > 1 else x[:, None] for x in found]

    def loss_weights(self, thetas: np.ndarray, index: RowIndex = ALL_ROWS) -> np.ndarray:
        """Return how fully the loss counts each row at each draw, from 0 to 1."""
        if "weight" in self.term.names:
            return self.pointwise(["weight"], thetas, index)[0]
        return np.ones((1, len(np.arange(self.rows.size)[index]), *self.term.shape[1:]))

    def ignored(self, thetas: np.ndarray) -> np.ndarray:
        """Return the share of the rows that are down-weighted at each draw."""
        if "weight" not in self.term.names:
            return np.zeros(len(thetas))
        rows = self.scored_rows
        is_low = self.loss_weights(thetas, rows.index) < LOW_WEIGHT
        return np.average(is_low.reshape(len(thetas), len(rows), -1).mean(axis=2), 1, rows.counts)

    def _rebuilt(self, observation: Observation, loss: Loss) -> "Scored":
        new = Scored.of(observation, loss, self.backend)
        if self.remote and new.observation.anchored:
            raise GVIError(
                "This loss takes its centre or its draws from the whole fit, which partitions "
                "cannot share. Use BetaLoss or GammaLoss on a likelihood of single numbers."
            )
        rule = WeightRule(loss, new.observation, new.term, self.rows)
        return replace(self, observation=new.observation, loss=loss, term=new.term, rule=rule)
