"""The data's side of the objective: a loss on each observed variable."""

from collections.abc import Mapping
from copy import copy
from typing import Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.rows import ALL_ROWS, Rows
from pymc_gvi.graph.term import Gradient, Term
from pymc_gvi.losses import Loss
from pymc_gvi.losses.calibration import Calibration

Numbers = Mapping[str, float]
Subset = Mapping[str, np.ndarray]

#: A row is down-weighted if it counts for less than this.
LOW_WEIGHT = 0.3


class Data(Protocol):
    """All that fitting needs of the data, wherever it is held. Keys are observed variables."""

    losses: dict[str, Loss]
    #: The rows that a subset can be chosen from.
    rows: dict[str, int]
    #: Whether a loss holds numbers from the anchor, and has to be rebuilt when the fit moves.
    anchored: bool
    anchor: np.ndarray

    @property
    def without_gradient(self) -> list[str]:
        """The variables whose loss has no gradient."""

    @property
    def calls(self) -> int:
        """The calls of NumPy that the losses take, however few the draws."""

    def variables_in_steps(self, name: str) -> list[str]:
        """Return the free variables that a loss compares or rounds."""

    def cost(self, subset: Subset) -> int:
        """Return the number of elements computed for one draw."""

    def rebuilt(self, losses: Mapping[str, Loss], anchor: np.ndarray | None = None) -> "Data":
        """Return the same data under other losses, or at another anchor."""

    def total(
        self,
        thetas: np.ndarray,
        weights: Numbers,
        powers: Numbers,
        subset: Subset,
        gradient: Gradient,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's weighted loss over the variables in ``weights``, and its gradient."""

    def traces(
        self, centre: np.ndarray, deviations: np.ndarray, powers: Numbers
    ) -> dict[str, np.ndarray]:
        """Return the numerator and denominator of each automatic weight."""

    def ignored(self, thetas: np.ndarray, subset: Subset) -> dict[str, np.ndarray]:
        """Return the share of the rows that are down-weighted at each draw."""

    def mass_errors(self, theta: np.ndarray) -> dict[str, float]:
        """Return how far from 1 the integral rule puts the mass of a row's density, at worst."""


class LocalData:
    """The :class:`Data` of a model in memory, in which each row stands for ``scale`` rows."""

    def __init__(
        self,
        observations: Mapping[str, Observation],
        losses: Mapping[str, Loss],
        backend: str,
        scale: float | None = None,
    ) -> None:
        self.observations = dict(observations)
        self.anchor = next((x.anchor for x in observations.values()), np.zeros(0))
        self.backend, self._scale = backend, scale
        self.losses: dict[str, Loss] = {}
        self.terms: dict[str, Term] = {}
        self._calibrations: dict[str, Calibration] = {}
        #: If a variable is listed, only these rows of it count.
        self.kept: Subset = {}
        #: Or only these rows, each with a share: the same at all draws, or one for each.
        self.counted: Mapping[str, tuple[np.ndarray, np.ndarray]] = {}
        self._build(losses, None)
        self.rows = {name: term.rows for name, term in self.terms.items()}

    def rebuilt(self, losses: Mapping[str, Loss], anchor: np.ndarray | None = None) -> "LocalData":
        other = copy(self)
        other.observations, other.terms = dict(self.observations), dict(self.terms)
        other._calibrations = dict(self._calibrations)
        other._build(losses, anchor)
        return other

    def keeping(self, rows: Subset) -> "LocalData":
        """Return the data with only the given rows of the given variables."""
        other = copy(self)
        other.kept = rows
        return other

    def counting(self, counted: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> "LocalData":
        other = copy(self)
        other.counted = counted
        return other

    def _build(self, losses: Mapping[str, Loss], anchor: np.ndarray | None) -> None:
        for name, loss in losses.items():
            observation = self.observations[name]
            is_stale = anchor is not None and observation.anchored
            if name in self.terms and loss.shares_graph(self.losses[name]) and not is_stale:
                continue
            observation = observation.anchored_at(self.anchor if anchor is None else anchor)
            power = pt.dscalar("power")
            graphs = loss.graphs(observation, power) | {"logp": observation.logp}
            self.observations[name] = observation
            self.terms[name] = term = Term(
                graphs, observation.layout, observation.anchor, self.backend, observation, power
            )
            self._calibrations[name] = Calibration(loss, observation, term)
        self.losses, self.anchor = dict(losses), self.anchor if anchor is None else anchor
        self.anchored = any(self.observations[name].anchored for name in losses)

    @property
    def is_sample(self) -> bool:
        """Whether the rows were drawn from partitions, and so have lost their labels."""
        return self._scale is not None

    @property
    def without_gradient(self) -> list[str]:
        return [name for name, term in self.terms.items() if not term.differentiable]

    @property
    def calls(self) -> int:
        return sum(term.calls for term in self.terms.values())

    def variables_in_steps(self, name: str) -> list[str]:
        return self.terms[name].variables_in_steps

    def cost(self, subset: Subset) -> int:
        return sum(
            term.cost(len(subset[name]) if name in subset else None)
            for name, term in self.terms.items()
        )

    def total(
        self,
        thetas: np.ndarray,
        weights: Numbers,
        powers: Numbers,
        subset: Subset,
        gradient: Gradient,
    ) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = np.zeros(len(thetas)), np.zeros(())
        for name, weight in weights.items():
            (rows, times), shares = self._scored(name, subset), None
            if name in self.counted:
                (rows, shares), times = self.counted[name], 1.0
                shares = shares.repeat(len(thetas) // len(shares), axis=0)
            value, slope = self.terms[name].total(thetas, powers[name], rows, gradient, shares)
            values, slopes = values + weight * times * value, slopes + weight * times * slope
        return values, slopes

    def graph(
        self, theta: Variable, state: Variable, weights: Numbers, powers: Numbers, subset: Subset
    ) -> Variable:
        """Return :meth:`total` as a graph of one draw."""
        total = pt.constant(0.0)
        for name, weight in weights.items():
            rows, times = self._scored(name, subset)
            total += weight * times * self.terms[name].graph(theta, state, powers[name], rows)
        return total

    def _scored(self, name: str, subset: Subset) -> tuple[Rows, float]:
        """Return the rows to score, and what their total over all the rows is multiplied by."""
        rows, count = subset.get(name, ALL_ROWS), self.terms[name].rows
        if name not in self.kept:
            return rows, self._scale or 1
        kept = self.kept[name]
        return np.intersect1d(kept, np.arange(count)[rows]), (self._scale or 1) * len(kept) / count

    def traces(
        self, centre: np.ndarray, deviations: np.ndarray, powers: Numbers
    ) -> dict[str, np.ndarray]:
        return {
            name: self._calibrations[name](centre, deviations, powers[name])
            for name, loss in self.losses.items()
            if loss.weight == "auto"
        }

    def row_weights(self, thetas: np.ndarray, subset: Subset) -> dict[str, np.ndarray]:
        """Return how fully each row counts at each draw."""
        weights = {}
        for name, term in self.terms.items():
            if "weight" in term.names:
                rows, power = subset.get(name, ALL_ROWS), self.losses[name].power
                (weights[name],) = term.pointwise(["weight"], thetas, power, rows)
            else:
                weights[name] = np.ones((1, *term.shape))
        return weights

    def ignored(self, thetas: np.ndarray, subset: Subset) -> dict[str, np.ndarray]:
        shares = {}
        for name, x in self.row_weights(thetas, subset).items():
            times = (
                self.observations[name].times(subset.get(name, ALL_ROWS))
                if "weight" in self.terms[name].names
                else 1.0
            )
            is_low = (x < LOW_WEIGHT) * (times / np.mean(times))
            shares[name] = np.resize(is_low.reshape(len(x), -1).mean(axis=1), len(thetas))
        return shares

    def mass_errors(self, theta: np.ndarray) -> dict[str, float]:
        return {
            name: float(
                np.abs(term.pointwise(["log_integral"], theta[None], 1.0)[0]).max(initial=0)
            )
            for name, term in self.terms.items()
            if "log_integral" in term.names
        }
