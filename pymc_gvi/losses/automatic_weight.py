"""The automatic weight: the one under which q's spread matches the sampling spread of its mean.

With g a row's gradient of the loss, H its Hessian and C the covariance of q, the weight is
``tr(C sum H) / tr(C sum g g')``. Differences along draws from q stand in for the derivatives,
so the rule also serves a loss that has none.
"""

from functools import cached_property

import numpy as np

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.rows import ALL_ROWS, RowIndex
from pymc_gvi.graph.term import Power, Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.losses.base import Loss
from pymc_gvi.losses.integrals import Replicates

#: The rows that the two traces are taken over, at most.
MAX_ROWS = 2000
#: A step, in standard deviations of q, that is short enough to give a derivative.
STEP = 0.01
#: Below this weight in the fit, a row has less and less say in the automatic weight.
IGNORED = 0.01


class WeightRule:
    """Computes one variable's automatic weight, from the rows that count."""

    def __init__(self, loss: Loss, observation: Observation, term: Term, rows: RowWeights) -> None:
        self._expected, self._observation, self._term = loss.trusts_likelihood, observation, term
        self._weights = rows

    @cached_property
    def sample(self) -> RowWeights:
        return self._weights.sample(MAX_ROWS, np.random.default_rng(0))

    @property
    def _rows(self) -> RowIndex:
        return ALL_ROWS if len(self.sample) == self._term.rows else self.sample.index

    def __call__(self, centre: np.ndarray, deviations: np.ndarray, power: Power) -> float:
        """Return the weight, or NaN if none can be found at this fit."""
        layout, involved = self._observation.layout, self._term.variables
        if not involved:
            return 1.0
        if any(not layout[name].discrete for name in involved):
            deviations = deviations * (np.arange(layout.width) < layout.size)
        elif not self._expected:
            raise GVIError(
                f"{self._observation.name!r} depends on discrete variables only, so this loss has "
                "no automatic weight. Give it a number as its weight."
            )
        traces = self._under_likelihood if self._expected else self._under_data
        with np.errstate(invalid="ignore", over="ignore"):
            parts = np.array(traces(centre, deviations, power))
            parts = np.where(np.isfinite(parts.sum(axis=0)), parts, 0.0)
        by_row = parts.reshape(*parts.shape[:2], len(self.sample), -1).sum(axis=(1, 3))
        numerator, denominator = by_row @ self.sample.counts
        return float(numerator / denominator) if min(numerator, denominator) > 0 else np.nan

    @cached_property
    def _replicates(self) -> Replicates:
        return Replicates(self._observation, self._rows)

    def _under_likelihood(
        self, centre: np.ndarray, deviations: np.ndarray, power: Power
    ) -> tuple[np.ndarray, np.ndarray]:
        """Average over data from the fitted likelihood, under which E[H] is E[g s']."""
        term = self._term
        # The weight's relative error is about 2 / sqrt(rows drawn).
        wanted = np.clip(1e7 * len(self._weights) / term.cost(), 4000, 20_000)
        size = self._observation.data.size * len(self._weights) / self._weights.size
        count = int(np.clip(wanted // max(size, 1), 1, 1024))
        values = self._replicates(centre, count)
        pairs = np.arange(max(count, len(deviations)))
        values, steps = values[pairs % count], STEP * deviations[pairs % len(deviations)]
        # A discrete variable has no short step, so it takes its whole one, on one side.
        is_short = np.arange(len(centre)) < self._observation.layout.size
        (loss_up, logp_up), (loss_down, logp_down) = (
            term.pointwise(["loss", "logp"], centre + side * steps, power, self._rows, values)
            for side in (np.where(is_short, 1, 1 / STEP), np.where(is_short, -1, 0))
        )
        slope, score = loss_up - loss_down, logp_down - logp_up
        say = 1.0
        if "weight" in term.names:
            # A row that is ignored may still expect a huge gradient, if its predictors are extreme.
            (weights,) = term.pointwise(["weight"], centre[None], power, self._rows)
            say = np.minimum(weights / IGNORED, 1) if weights.any() else 1.0
        return say * slope * score, say * slope**2

    def _under_data(
        self, centre: np.ndarray, deviations: np.ndarray, power: Power
    ) -> tuple[np.ndarray, np.ndarray]:
        """Use the observed rows, and average over q, which smooths over kinks in the loss.

        No step is wider than q. Beyond it, a hierarchy or a network curves far more steeply.
        """
        up, down, near_up, near_down = (
            self._term.pointwise(["loss"], centre + step * deviations, power, self._rows)[0]
            for step in (1, -1, 0.5**0.5, -(0.5**0.5))
        )
        odd, even = (up - down) / 2, (up + down) / 2
        is_finite = np.isfinite(even)
        spread = even - even.sum(axis=0, where=is_finite) / is_finite.sum(axis=0)
        # Under a Gaussian, a quadratic's mean squared gradient is twice its variance.
        return 2 * (up + down - near_up - near_down), odd**2 + 2 * spread**2
