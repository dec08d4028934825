"""The loss of one observed variable, as an addend of the energy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.observation import FarRows, Observation
from pymc_gvi.graph.predictors import far_rows
from pymc_gvi.graph.rows import ALL_ROWS, RowIndex
from pymc_gvi.graph.term import Gradient, Power, Setting, Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective.anchor import WIDEST, Anchor
from pymc_gvi.inference.runtime import check_time
from pymc_gvi.losses import Loss
from pymc_gvi.losses.automatic_weight import WeightRule
from pymc_gvi.spreads import are_vast

#: The rows' scales are taken again once one of them has moved by this much, as a log.
STALE = 0.05
#: A row is down-weighted if it counts for less than this.
LOW_WEIGHT = 0.3

Totals = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Scored:
    """``weight`` times the summed ``loss`` of some ``rows``.

    Attributes
    ----------
    offered, rows
        The rows that the user counts, and those less the ones that are ``far`` out in a predictor.
    anchor, held
        The draw at which the rows' scales and tethers were taken, and their values.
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
    offered: RowWeights
    rows: RowWeights
    rule: WeightRule
    backend: str
    weight: float
    far: FarRows | None = None
    anchor: Anchor | None = None
    held: Setting | None = None
    sample: RowWeights | None = None
    tilt: tuple[float, np.ndarray] | None = None
    remote: Callable[[str, Loss, Anchor | None, np.ndarray, Gradient], Totals] | None = None

    @classmethod
    def of(cls, observation: Observation, loss: Loss, backend: str = "numpy") -> "Scored":
        check_time()
        # The copy notes whether this loss uses its anchor.
        own, power = observation.anchored_at(observation.anchor), pt.dscalar("power")
        graphs = loss.graphs(own, power) | {"logp": own.logp}
        term = Term(graphs, own.layout, own.anchor, backend, own, power)
        rule = WeightRule(loss, own, term, own.weights)
        return cls(own, loss, term, own.weights, own.weights, rule, backend, loss.first_weight)

    @property
    def name(self) -> str:
        return self.observation.name

    @property
    def takes_anchor(self) -> bool:
        return "height" in self.term.names

    @property
    def is_tethered(self) -> bool:
        return bool(self.anchor and self.anchor.is_tethered)

    @property
    def setting(self) -> Power:
        return self.held or self.loss.power

    def under(self, loss: Loss) -> "Scored":
        """Return the same rows under another loss, with the same graph if that serves."""
        scored = self if loss.shares_graph(self.loss) else self._rebuilt(self.observation, loss)
        return replace(scored, loss=loss, weight=loss.first_weight, anchor=None, held=None)

    def at_power(self, power: float) -> "Scored":
        loss = self.loss.at_power(power)
        return replace(self, loss=loss, held=self.held and replace(self.held, power=loss.power))

    def bounded(self) -> "Scored":
        """Leave out the rows that lie far out in a predictor, if the loss calls for that."""
        if not self.loss.is_tailored:
            return self.without(None)
        far = self.observation.far or self.far
        if far is None and self.observation.is_tailored:
            far = far_rows(self.observation)
        return self.without(far if far and far.index.size else None)

    def without(self, far: FarRows | None) -> "Scored":
        return self if far is self.far else replace(self, far=far).on_rows(self.offered)

    def without_vast(self) -> "Scored":
        """Leave out the responses that lie far from most others."""
        rows, data = self.scored_rows, self.term.data
        if data.shape[:1] != (rows.size,):
            return self
        is_vast = are_vast(data.reshape(rows.size, -1), rows.written_out()).any(axis=1)
        if not is_vast[rows.index].any():
            return self
        return (self.on_rows if self.sample is None else self.on_sample)(rows.times(~is_vast))

    def held_at(self, anchor: Anchor | None) -> "Scored":
        if anchor == self.anchor or not self.takes_anchor:
            return self
        held = anchor.setting(self.term, self.loss.power) if anchor else None
        return replace(self, anchor=anchor, held=held)

    def tethered(self, is_so: bool, theta: np.ndarray | None = None) -> "Scored":
        """Tie the rows' weights to those at a full draw or at the anchor, or set them free."""
        if theta is not None and self.takes_anchor:
            return self.held_at(Anchor(tuple(theta), self._log_pulls(theta)[1], is_so))
        return self.held_at(self.anchor and replace(self.anchor, is_tethered=is_so))

    def reweighted(self, centre: np.ndarray, deviations: np.ndarray) -> tuple["Scored", float]:
        """Bring the rows' scales and the automatic weight up to date, and say how far they moved.

        That is infinite if no weight could be found, and it was left as it was.
        """
        scored, change = self, 0.0
        if "log_pull" in self.term.names and not self.is_tethered:
            log_pulls, level = self._log_pulls(centre)
            before = self.held.arrays["row_scale"][self._typical] if self.held else 1.0
            moves = np.abs(np.nan_to_num(level - log_pulls).clip(-WIDEST, WIDEST) - np.log(before))
            if moves.max() > STALE:
                scored, change = self.tethered(False, centre), float(moves.max())
        # The rule draws other data, to which the tethers do not belong.
        arrays = scored.held.arrays if scored.held else {}
        scales = {name: x for name, x in arrays.items() if name == "row_scale"}
        weight = self.rule(centre, deviations, Setting(self.loss.power, scales))
        if not np.isfinite(weight):
            return scored, np.inf
        return replace(scored, weight=weight), max(change, float(abs(np.log(weight / self.weight))))

    def anchored_at(self, theta: np.ndarray) -> "Scored":
        """Rebuild the loss, if it holds numbers from the fit."""
        is_stale = self.observation.anchored
        return self._rebuilt(self.observation.anchored_at(theta), self.loss) if is_stale else self

    def on_rows(self, rows: RowWeights) -> "Scored":
        offered, rows = rows, rows.without(self.far.index) if self.far else rows
        rule = WeightRule(self.loss, self.observation, self.term, rows)
        return replace(self.on_sample(None), offered=offered, rows=rows, rule=rule)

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
            values, slopes = self.remote(self.name, self.loss, self.anchor, thetas, gradient)
        else:
            values, slopes = self.term.total(thetas, gradient, self.setting, self.scored_rows)
        if self.tilt:
            values, slopes = values + self.tilt[0] + thetas @ self.tilt[1], slopes + self.tilt[1]
        return self.weight * values, self.weight * slopes

    def graph(self, theta: Variable, state: Variable) -> Variable:
        total = self.term.graph(theta, state, self.setting, self.scored_rows)
        return self.weight * (total + theta @ self.tilt[1] if self.tilt else total)

    def pointwise(
        self, names: Sequence[str], thetas: np.ndarray, index: RowIndex = ALL_ROWS
    ) -> list[np.ndarray]:
        """Return the named graphs with the axes draw and row, and any others that a row has."""
        found = self.term.pointwise(names, thetas, self.setting, index)
        found = [x if x.ndim > 1 else x[:, None] for x in found]
        if self.far:
            is_far = np.isin(np.arange(self.rows.size)[index], self.far.index)
            for name in {"loss", "weight"}.intersection(names):
                found[names.index(name)][:, is_far] = 0
        return found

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

    @property
    def _typical(self) -> Any:
        return self.rule.sample.written_out() if self.term.rows > 1 else ...

    def _log_pulls(self, theta: np.ndarray) -> tuple[np.ndarray, float]:
        """Return those of some typical rows, and their median."""
        if "log_pull" not in self.term.names:
            return np.zeros(0), 0.0
        rows = self._typical if self.term.rows > 1 else ALL_ROWS
        found = self.term.pointwise(["log_pull"], theta[None], self.loss.power, rows)[0][0]
        return found, float(np.median(np.nan_to_num(found)))

    def _rebuilt(self, observation: Observation, loss: Loss) -> "Scored":
        new = Scored.of(observation, loss, self.backend)
        if self.remote and new.observation.anchored:
            raise GVIError(
                "This loss takes its centre or its draws from the whole fit, which partitions "
                "cannot share. Use BetaLoss or GammaLoss on a likelihood of single numbers."
            )
        rule = WeightRule(loss, new.observation, new.term, self.rows)
        return replace(self, observation=new.observation, loss=loss, term=new.term, rule=rule)
