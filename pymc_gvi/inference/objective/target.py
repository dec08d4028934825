"""The weighted loss plus the prior's energy, as a function of the continuous variables."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, vectorize_graph
from scipy import special

from pymc_gvi.graph.rows import ALL_ROWS
from pymc_gvi.graph.term import Gradient, Term
from pymc_gvi.inference.objective.data import LOW_WEIGHT, Data, LocalData, Numbers, Subset
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.group_loss import GroupLoss
from pymc_gvi.inference.runtime import check_time
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.execute.rewrites import substitute

#: Full draws, each with one state of the discrete variables, that are held at a time.
MAX_EXPANDED = 2**16
#: The sd that q keeps in a coordinate that is held.
HELD_SD = 0.1


@dataclass(frozen=True)
class StandIn:
    """A sample of the rows that is scored in place of them all.

    ``tilts`` holds, for each variable, the plane that the sample misses of its loss: a height at
    zero, and a gradient.
    """

    data: Data
    subset: Subset
    tilts: Mapping[str, tuple[float, np.ndarray]]


@dataclass(frozen=True)
class Target:
    """Minus the log of the Gibbs posterior, with the discrete variables summed out.

    Attributes
    ----------
    states
        The joint states of the discrete variables, one to a row.
    temperature
        The weight of a KL on the whole prior. Dividing the losses by it gives the same optimum.
    subset
        If a variable is listed, these rows stand for all of it.
    held
        Some coordinates and the values that they are held at, while the others find their place.
    fences
        They bar the way to optima that go through outliers.
    """

    prior: Term
    data: Data
    states: np.ndarray
    weights: Numbers
    powers: Numbers
    temperature: float = 1.0
    subset: Subset = field(default_factory=dict)
    held: tuple[np.ndarray, np.ndarray] | None = None
    stand_in: StandIn | None = None
    groups: tuple[GroupLoss, ...] = ()
    fences: tuple[Fence, ...] = ()

    @classmethod
    def of(cls, prior: Term, data: Data, states: np.ndarray, temperature: float = 1.0) -> "Target":
        """Take the weights and powers from the losses. Automatic weights start at 1."""
        losses = data.losses.items()
        weights = {name: 1.0 if x.weight == "auto" else float(x.weight) for name, x in losses}
        return cls(prior, data, states, weights, {n: x.power for n, x in losses}, temperature)

    @property
    def cost(self) -> int:
        """The number of elements computed for one draw."""
        groups = sum(
            x.studies.cost({}) + x.rest.cost() for x in self.groups if x.studies and x.rest
        )
        rows = self.scored.data.cost(self.scored.subset)
        return (self.prior.cost() + rows + groups) * len(self.states)

    @property
    def calls(self) -> int:
        """The calls of NumPy that the energy takes, however few the draws."""
        groups = sum(x.studies.calls + x.rest.calls for x in self.groups if x.studies and x.rest)
        return self.prior.calls + self.scored.data.calls + groups

    @property
    def is_anchored(self) -> bool:
        """Whether some loss holds numbers from the fit, and has to be rebuilt when that moves."""
        return self.data.anchored or bool(self.groups)

    @property
    def all_weights(self) -> dict[str, float]:
        """The weights of the losses on rows and on groups."""
        return {**self.weights, **{x.name: x.weight for x in self.groups}}

    @property
    def all_powers(self) -> dict[str, float]:
        return {**self.powers, **{key: x.loss.power for x in self.groups for key in x.keys}}

    def at_power(self, names: Collection[str], power: float) -> "Target":
        """Raise the named losses, on rows or on groups, to at least this power."""
        raised = {
            name: max(x, power) if name in names else x for name, x in self.all_powers.items()
        }
        losses = {
            name: x.at_power(raised[name]) if name in names else x
            for name, x in self.data.losses.items()
        }
        return replace(
            self,
            data=self.data.rebuilt(losses),
            powers={name: raised[name] for name in self.powers},
            groups=tuple(x.at_power(raised[x.name]) for x in self.groups),
        )

    def weighted(self, weights: Numbers) -> "Target":
        """Invert :attr:`all_weights`."""
        groups = tuple(replace(x, weight=weights[x.name]) for x in self.groups)
        return replace(self, weights={name: weights[name] for name in self.weights}, groups=groups)

    def ignored(self, thetas: np.ndarray) -> dict[str, np.ndarray]:
        """Return the share of the rows, or of the groups, that is down-weighted at full draws."""
        shares = self.scored.data.ignored(thetas, self.scored.subset)
        for group in self.groups:
            shares |= group.studies.ignored(thetas, {}) if group.studies else {}
        return shares

    @property
    def scored(self) -> StandIn:
        """The rows that the energy is computed from."""
        return self.stand_in or StandIn(self.data, self.subset, {})

    def on_rows(self, subset: Subset) -> "Target":
        """Score these rows, or all of a variable that is not listed, and no stand-in."""
        return replace(self, subset=subset, stand_in=None)

    def tilted_at(self, theta: np.ndarray) -> "Target":
        """Give the stand-in the value and gradient that all the rows have at this point."""
        scored, tilts = self.scored, {}
        for name in self.weights:
            full, thin = (
                data.total(theta[None], {name: 1.0}, self.powers, subset, True)
                for data, subset in ((self.data, {}), (scored.data, scored.subset))
            )
            height, slope = (a[0] - b[0] for a, b in zip(full, thin, strict=True))
            tilts[name] = height - slope @ theta, slope
        return replace(self, stand_in=replace(scored, tilts=tilts))

    @property
    def automatic(self) -> list[str]:
        losses = self.data.losses | {x.name: x.loss for x in self.groups}
        return [name for name, loss in losses.items() if loss.weight == "auto"]

    def energy(
        self, thetas: np.ndarray, gradient: Gradient = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the energy of each draw, and its gradient if asked."""
        check_time()
        if self.held:
            (columns, centre), free = self.held, thetas.copy()
            free[:, columns], gaps = centre, (thetas[:, columns] - centre) / HELD_SD
            energies, gradients = replace(self, held=None).energy(free, gradient)
            gradients[:, columns] = gaps / HELD_SD
            return energies + (gaps**2).sum(axis=1) / 2, gradients
        if not self.states.size:
            return self._joint(thetas, gradient)
        values, slopes = [], []
        for part in self._batches(thetas):
            energies, gradients = self._by_state(part, bool(gradient))
            with np.errstate(all="ignore"):
                values.append(-special.logsumexp(-energies, axis=1))
                shares = np.exp(values[-1][:, None] - energies)[..., None]
                slopes.append(np.where(shares > 0, shares * gradients, 0.0).sum(axis=1))
        return np.concatenate(values), np.concatenate(slopes)

    def graph(self, theta: Variable) -> Variable | None:
        """Return :meth:`energy`, up to a constant, as a graph of one draw, or None on Dask."""
        scored, state = self.scored, pt.tensor(shape=self.states.shape[1:], dtype="float64")
        if not isinstance(scored.data, LocalData):
            return None
        weights = {name: weight / self.temperature for name, weight in self.weights.items()}
        parts = [
            self.prior.graph(theta, state, 1.0, ALL_ROWS),
            scored.data.graph(theta, state, weights, self.powers, scored.subset),
            *(weights[name] * theta @ tilt for name, (_, tilt) in scored.tilts.items()),
            *(x.energy_graph(theta, state, self.temperature) for x in self.groups if x.studies),
            *(x.graph(theta) for x in self.fences),
        ]
        if not self.states.size:
            return substitute([pt.add(*parts)], {state: pt.constant(np.zeros(0))})[0]
        states = pt.constant(self.states.astype(float))
        return -pt.logsumexp(-vectorize_graph(pt.add(*parts), {state: states}))

    def scored_losses(self, thetas: np.ndarray) -> np.ndarray:
        """Return the weighted losses of the rows and of the groups, at each full draw."""
        total = self.data.total(thetas, self.weights, self.powers, {}, False)[0]
        for x in self.groups:
            if x.studies:
                total += x.studies.total(thetas, {x.name: x.weight}, x.powers, {}, False)[0]
        return total / self.temperature

    def complete(self, thetas: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Append a state drawn given each draw, or with no ``rng`` the most probable state."""
        if not self.states.size:
            return thetas
        chosen = []
        for part in self._batches(thetas):
            energies = self._by_state(part, gradient=False)[0]
            chosen.append(np.argmin(energies - (rng.gumbel(size=energies.shape) if rng else 0), 1))
        return np.hstack([thetas, self.states[np.concatenate(chosen)]])

    def anchored_at(self, mean: np.ndarray, sd: np.ndarray) -> "Target":
        """Rebuild the losses that hold fixed numbers from the fit, for a q with these moments."""
        target = replace(self, groups=(), fences=())
        if self.data.anchored:
            anchor = self.complete(mean[None])[0]
            target = replace(target, data=self.data.rebuilt(self.data.losses, anchor))
        steady = target._without_ignored_rows(mean) if self.groups else target
        for group in self.groups:
            anchored = group.anchored(lambda x, rest=steady: rest.energy(x)[1], mean, sd)
            steady = replace(steady, groups=(*steady.groups, anchored))
        return replace(target, groups=steady.groups, fences=self.fences)

    def _without_ignored_rows(self, theta: np.ndarray) -> "Target":
        """Put the log loss of the rows that count in the place of each bounded loss.

        Under an automatic weight the two are alike, but over a few rows the bounded one's
        curvature swings wildly.
        """
        data = self.data
        names = [name for name, x in data.losses.items() if x.redescends and x.weight == "auto"]
        if not names or not isinstance(data, LocalData):
            return self
        counts, kept = data.row_weights(self.complete(theta[None]), {}), dict(data.kept)
        for name in names:
            lowest = counts[name].reshape(data.rows[name], -1).min(axis=1)
            rows = np.flatnonzero(lowest > LOW_WEIGHT)
            kept[name] = np.intersect1d(rows, kept.get(name, rows))
        plain = data.rebuilt(data.losses | dict.fromkeys(names, LogLoss())).keeping(kept)
        return replace(
            self.on_rows({}), data=plain, weights={**self.weights, **dict.fromkeys(names, 1)}
        )

    def calibrated(self, draws: np.ndarray) -> tuple["Target", dict[str, float]]:
        """Set the automatic weights for the q that gave these antithetic draws.

        Also returns how far each weight moved, as a log ratio. It is infinite for a weight that
        could not be found, which is left as it was.
        """
        if not self.automatic:
            return self, {}
        mean, half = draws.mean(axis=0), draws[: len(draws) // 2]
        centre = self.complete(mean[None])[0]
        states = np.resize(self.states, (len(half), self.states.shape[1]))
        deviations = np.hstack([half, states]) - centre
        traces = self.scored.data.traces(centre, deviations, self.powers)
        for group in self.groups:
            traces |= (
                group.studies.traces(centre, deviations, group.powers) if group.studies else {}
            )
        before = self.all_weights
        weights, changes = dict(before), dict.fromkeys(traces, np.inf)
        for name, (numerator, denominator) in traces.items():
            if numerator > 0 and denominator > 0 and np.isfinite(numerator / denominator):
                weights[name] = float(numerator / denominator)
                changes[name] = abs(float(np.log(weights[name] / before[name])))
        return self.weighted(weights), changes

    def _joint(self, thetas: np.ndarray, gradient: Gradient) -> tuple[np.ndarray, np.ndarray]:
        weights = {name: weight / self.temperature for name, weight in self.weights.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            values, slopes = self.prior.total(thetas, gradient=gradient)
            scored = self.scored
            losses, loss_slopes = scored.data.total(
                thetas, weights, self.powers, scored.subset, gradient
            )
            for name, (height, tilt) in scored.tilts.items():
                values += weights[name] * (height + thetas @ tilt)
                slopes += weights[name] * tilt
            for group in (x for x in self.groups if x.studies):
                more_values, more_slopes = group.total(thetas, self.temperature, gradient)
                values, slopes = values + more_values, slopes + more_slopes
            for more_values, more_slopes in (x.energy(thetas) for x in self.fences):
                values, slopes = values + more_values, slopes + more_slopes
            values += losses
            slopes += loss_slopes
        return np.where(np.isfinite(values), values, np.inf), slopes

    def _batches(self, thetas: np.ndarray) -> list[np.ndarray]:
        return np.array_split(thetas, -(-len(thetas) * len(self.states) // MAX_EXPANDED))

    def _by_state(self, thetas: np.ndarray, gradient: Gradient) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.states)
        full = np.hstack([np.repeat(thetas, count, axis=0), np.tile(self.states, (len(thetas), 1))])
        values, slopes = self._joint(full, gradient)
        return values.reshape(-1, count), slopes.reshape(len(thetas), count, thetas.shape[1])
