"""The rows or groups that a robust loss may discount, side by side on one axis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import stats
from scipy.cluster import hierarchy
from scipy.cluster.vq import vq

from pymc_gvi.graph.distributions import MIXTURES, atoms, is_discrete
from pymc_gvi.graph.term import Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.losses import LogLoss, Loss
from pymc_gvi.losses.integrals import on_atoms
from pymc_gvi.losses.power import BetaLoss
from pymc_gvi.numerics.solvers.newton import Energy

#: A row counts if it lies within this distance, which for a Normal is in sds.
NEAR = 2.8
#: The least share of the rows that an explanation keeps: half, less the tails of that half.
MAJORITY = 0.45
#: The power at which a row's typical density is read off the loss's integral.
MILD_POWER = 1.25
#: The most rows that are sorted by their predictors, which takes the square of their number.
MOST_TOURED = 600


@dataclass(frozen=True, eq=False)
class Part:
    """Some rows of one observed variable, or the groups of one effect.

    Attributes
    ----------
    robust, plain
        The data under the user's loss, and under the log loss.
    is_in_order
        Whether neighbouring rows are neighbours in time or space.
    """

    robust: Scored
    plain: Scored
    rows: np.ndarray
    is_in_order: bool = False

    @property
    def name(self) -> str:
        return self.robust.name

    @property
    def term(self) -> Term:
        return self.plain.term

    @property
    def loss(self) -> Loss:
        return self.robust.loss

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.term.shape[1:]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def width(self) -> int:
        """The numbers in one observation, which are several under a multivariate likelihood."""
        return self.term.data.size // int(np.prod(self.term.shape))

    @property
    def is_count(self) -> bool:
        return is_discrete(self.robust.observation.rv)

    @cached_property
    def units(self) -> np.ndarray:
        """The step that each value was rounded to, or 0. Logs of rounded values have many steps."""
        units, observation = np.zeros(self.size), self.robust.observation
        if self.is_count or self.width > 1:
            return units + self.is_count
        is_free = np.ones(len(units), bool)
        if atoms(observation.rv):
            is_free = ~observation.evaluate([on_atoms(observation)])[0][0][self.rows].ravel()
        data = self.term.data[self.rows].ravel()[is_free]
        values, places, counts = np.unique(data, return_inverse=True, return_counts=True)
        if np.sum(counts > 1) > 1 and counts[counts > 1].sum() > len(data) / 2:
            # The steps beyond both ends go on as they began. A gap beside a far value is no step.
            gaps = np.exp(np.pad(np.log(np.diff(values)), 1, "reflect", reflect_type="odd"))
            gaps = gaps.clip(max=3 * np.median(np.minimum(gaps[1:], gaps[:-1])[places]))
            units[is_free] = (gaps[1:] + gaps[:-1])[places] / 2
        return units

    @property
    def ceilings(self) -> np.ndarray:
        """The log density at which each rounded value has a probability of 1."""
        with np.errstate(divide="ignore"):
            return -np.log(self.units)

    @property
    def has_one_peak(self) -> bool:
        """Whether a distance and a side tell where a value lies, as under a mixture they do not."""
        rv = self.robust.observation.rv
        return not isinstance(rv.owner.op, MIXTURES) or bool(atoms(rv))

    @cached_property
    def predictors(self) -> np.ndarray:
        if len(self.shape) > 1:
            return np.zeros((0, 0))
        table = np.column_stack([self.term.predictors(self.rows), *[self.rows] * self.is_in_order])
        return stats.zscore(table) if table.size else table

    @cached_property
    def tours(self) -> np.ndarray:
        """Orders of some or all of the rows, which keep those with like predictors together.

        The first is by all the predictors at once, and the others are by one each.
        """
        if not self.predictors.size:
            return np.zeros((0, 0), dtype=int)
        chosen = np.random.default_rng(0).permutation(len(self.rows))[:MOST_TOURED]
        table = self.predictors[chosen]
        by_all = [hierarchy.leaves_list(hierarchy.ward(table))] if table.shape[1] > 1 else []
        return chosen[np.vstack([*by_all, table.T.argsort(kind="stable")])]

    @property
    def places(self) -> np.ndarray:
        """Where each entry lies on the first tour, from 0 to 1, or in the data if there is none."""
        if not self.tours.size:
            return np.linspace(0, 1, self.size, endpoint=False)
        tour = self.tours[0]
        nearest = vq(self.predictors, self.predictors[tour], check_finite=False)[0]
        nearest[tour] = np.arange(len(tour))
        return nearest / len(tour)

    @cached_property
    def _powered(self) -> Term:
        """A term with the density's integral. A user's own loss borrows that of the beta loss."""
        has_integral = "log_density" in self.robust.term.names
        return (self.robust if has_integral else self.plain.under(BetaLoss(MILD_POWER))).term

    def counting(self, masks: np.ndarray) -> Scored:
        """Return the log loss of the rows in a mask, as if there were no others."""
        if masks.shape == self.shape:
            rows, counts = self.rows[masks > 0], masks[masks > 0]
        else:
            rows, counts = self.rows, masks.reshape(-1, *self.shape)
        return self.plain.on_sample(RowWeights(self.term.rows, rows, counts.astype(float)))

    def logps(self, thetas: np.ndarray) -> np.ndarray:
        return self.term.pointwise(["logp"], thetas, 1.0, self.rows)[0].reshape(len(thetas), -1)

    def heights(self, thetas: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Return the log densities on the scale on which the loss scores the rows."""
        (found,) = self._powered.pointwise(["log_density"], thetas, MILD_POWER, self.rows, values)
        return np.where(np.isnan(found), -np.inf, found).reshape(len(thetas), -1)

    def slopes(self, thetas: np.ndarray) -> np.ndarray:
        """Return how fast each log likelihood falls as its value rises: infinitely at an edge."""
        values = np.tile(self.term.data[self.rows], (len(thetas), *[1] * self.term.data.ndim))
        gaps = np.diff(np.unique(values[0]))
        step = 1 if self.is_count else 1e-3 * np.median(gaps if gaps.size else 1.0)
        with np.errstate(invalid="ignore"):
            below, above = (self.heights(thetas, values + x) for x in (-step, step))
            return (below - above) / step / 2

    def distances(self, thetas: np.ndarray) -> np.ndarray:
        """Return how far out each row lies. For a Normal, it is about the residual in sds."""
        power = min(self.loss.power, MILD_POWER) if self.loss.power > 1 else MILD_POWER
        names = "log_density", "log_integral"
        logp, log_integral = self._powered.pointwise(names, thetas, power, self.rows)
        excess = (log_integral / (power - 1) - logp) / np.sqrt(self.width)
        if (is_first := self.robust.observation.is_first) is not None:
            excess[:, np.broadcast_to(is_first, self.term.shape)[self.rows]] = 0
        squares = np.nan_to_num(2 * excess + 1, posinf=1e200).clip(0, 1e200)
        return np.sqrt(squares).reshape(len(thetas), -1)


@dataclass(frozen=True, eq=False)
class Rows:
    """All that may be discounted. A mask has one entry for each, and says which of them count.

    Attributes
    ----------
    target
        The posterior to which the parts are added, under the log loss, by :meth:`counting`.
    """

    target: Target
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, base: Target, robust: Target, is_series: bool = False) -> "Rows":
        """Take the bounded losses of ``robust``: those on groups, if ``base`` has any."""
        parts = []
        for scored in (robust.data[x] for x in [x.name for x in base.groups] or base.data):
            own = base.data[scored.name]
            rows = own.scored_rows.written_out()
            if scored.loss.redescends and len(rows) > 1:
                is_in_order = is_series or scored.observation.is_first is not None
                parts.append(Part(scored, own.under(LogLoss()), rows, is_in_order))
        return cls(base, tuple(parts))

    @property
    def are_groups(self) -> bool:
        return bool(self.target.groups)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum([part.size for part in self.parts])

    @property
    def size(self) -> int:
        return int(self._ends[-1])

    @property
    def ceilings(self) -> np.ndarray:
        """Above these, an exact fit to rounded values would seem to explain them without limit."""
        return np.concatenate([x.ceilings for x in self.parts])

    @property
    def variables(self) -> set[str]:
        """The free variables that the rows depend on."""
        return {name for part in self.parts for name in part.term.variables}

    @property
    def cost(self) -> int:
        """The number of elements that a crude fit computes for one point."""
        return sum(x.term.cost(len(x.rows)) for x in self.parts) * len(self.target.states)

    def thinned(self, size: int, rng: np.random.Generator) -> "Rows":
        """Keep a sample of each part that has far more rows than ``size``."""
        parts = list(self.parts)
        for i in (i for i, part in enumerate(parts) if len(part.rows) > 1.5 * size):
            parts[i] = replace(parts[i], rows=np.sort(rng.choice(parts[i].rows, size, False)))
        return replace(self, parts=tuple(parts))

    def split(self, x: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
        """Split the last axis by part."""
        return zip(self.parts, np.split(x, self._ends[:-1], axis=-1), strict=True)

    def logps(self, thetas: np.ndarray) -> np.ndarray:
        full = self.target.complete(thetas)
        logps = np.hstack([part.logps(full) for part in self.parts])
        return np.nan_to_num(logps, nan=-1e100).clip(-1e100)

    def heights(self, thetas: np.ndarray) -> np.ndarray:
        full = self.target.complete(thetas)
        return np.hstack([part.heights(full) for part in self.parts])

    def distances(self, thetas: np.ndarray) -> np.ndarray:
        full = self.target.complete(thetas)
        return np.hstack([part.distances(full) for part in self.parts])

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """Return the distances, with a minus sign for the single values that lie below the fit."""
        full = self.target.complete(theta[None])
        sides = [x.slopes(full) if x.width == 1 else np.ones((1, x.size)) for x in self.parts]
        return np.copysign(self.distances(theta[None]), np.hstack(sides))[0]

    @property
    def above_lowest(self) -> np.ndarray:
        """Mark all but the counts that are tied at the lowest value, as unreported zeros are."""
        masks = []
        for part in self.parts:
            values = part.term.data[part.rows].ravel()
            is_lowest = values == values.min()
            is_few = part.is_count and part.width == 1 and 1 < is_lowest.sum() < len(values) / 2
            masks.append(~is_lowest if is_few and np.ptp(values) > 1 else np.ones(part.size, bool))
        return np.concatenate(masks)

    def are_majorities(self, masks: np.ndarray) -> np.ndarray:
        """Say which masks keep enough of every part, and leave the model something to explain."""
        found = np.ones(len(masks), dtype=bool)
        for part, kept in self.split(masks):
            found &= kept.mean(axis=1) >= MAJORITY
            # A fit to the zeros alone is perfect, but says nothing.
            values = part.term.data[part.rows].reshape(kept.shape[1], -1)
            if atoms(part.robust.observation.rv) and not part.is_count:
                is_spread = (values != stats.mode(values).mode).any(axis=1)
                found &= kept[:, is_spread].sum(axis=1) >= MAJORITY * is_spread.sum()
            if part.is_count and np.ptp(values, axis=0).any():
                found &= [len(np.unique(values[mask], axis=0)) > 1 for mask in kept]
        return found

    def counting(self, masks: np.ndarray) -> Target:
        """Return the posterior of the rows that count: one mask for all draws, or one for each."""
        return self.target.with_data(part.counting(mask) for part, mask in self.split(masks))

    def loss(self, masks: np.ndarray) -> Energy:
        """Return the log loss of the rows that count, with nothing else of the model."""
        data = [part.counting(mask) for part, mask in self.split(masks)]

        def energy(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            full = self.target.complete(thetas)
            totals = [x.total(full) for x in data]
            values, slopes = (np.sum(x, axis=0) for x in zip(*totals, strict=True))
            return values, slopes

        return energy

    def approach(self, theta: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return minus the gradient of these rows' log distances, up to a factor."""
        return -self.loss(mask / (1 + self.distances(theta[None]) ** 2))(theta[None])[1][0]
