"""The energy: the prior's plus the weighted losses, as a function of the continuous variables."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, vectorize_graph
from scipy import special

from pymc_gvi.graph.term import Gradient, Term
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.group_loss import GroupLoss
from pymc_gvi.inference.objective.scored import LOW_WEIGHT, Scored, Totals
from pymc_gvi.inference.runtime import check_time
from pymc_gvi.losses.base import Loss
from pymc_gvi.losses.log import LogLoss
from pymc_gvi.numerics.execute.rewrites import substitute

#: Full draws, each with one state of the discrete variables, that are held at a time.
MAX_EXPANDED = 2**16
#: The sd that q keeps in a coordinate that is held.
HELD_SD = 0.1


class Addend(Protocol):
    """One part of the energy."""

    @property
    def calls(self) -> int:
        """The calls of NumPy that it takes, however few the draws."""

    def cost(self) -> int:
        """Return the number of elements computed for one draw."""

    def total(self, thetas: np.ndarray, gradient: Gradient = True) -> Totals:
        """Return its value at each full draw, and its gradient."""

    def graph(self, theta: Variable, state: Variable) -> Variable:
        """Return it, up to a constant, as a graph of one draw and one discrete state."""


@dataclass(frozen=True)
class Target:
    """Minus the log of the Gibbs posterior, with the discrete variables summed out.

    Attributes
    ----------
    data
        The loss of each observed variable, and of each effect's groups once that is anchored.
    states
        The joint states of the discrete variables, one to a row.
    temperature
        The weight of a KL on the whole prior. Dividing the losses by it gives the same optimum.
    fences
        Where there is no tether, they bar the way to optima that go through outliers.
    held
        Some coordinates and the values that they are held at, while the others find their place.
    """

    prior: Term
    data: Mapping[str, Scored]
    states: np.ndarray
    temperature: float = 1.0
    groups: tuple[GroupLoss, ...] = ()
    fences: tuple[Fence, ...] = ()
    held: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def addends(self) -> dict[str, Addend]:
        """All that is added to the prior's energy, by names that suit a model's Potentials."""
        scored = self.data.items()
        losses = {f"{n}_loss": replace(x, weight=x.weight / self.temperature) for n, x in scored}
        rests = {f"{x.name}_pooling": x.rest for x in self.groups if x.rest}
        return {**losses, **rests, **{f"fence_{i}": x for i, x in enumerate(self.fences)}}

    @property
    def cost(self) -> int:
        """The number of elements computed for one draw."""
        return sum(x.cost() for x in (self.prior, *self.addends.values())) * len(self.states)

    @property
    def calls(self) -> int:
        return sum(x.calls for x in (self.prior, *self.addends.values()))

    @property
    def losses(self) -> dict[str, Loss]:
        """The losses on rows and on groups."""
        return {x.name: x.loss for x in self._scored}

    @property
    def weights(self) -> dict[str, float]:
        return {x.name: x.weight for x in self._scored}

    @property
    def powers(self) -> dict[str, float]:
        powers = {name: x.power for name, x in self.losses.items()}
        return powers | {key: x.loss.power for x in self.groups for key in x.keys}

    @property
    def automatic(self) -> list[str]:
        return [name for name, loss in self.losses.items() if loss.weight == "auto"]

    @property
    def is_anchored(self) -> bool:
        """Whether some loss holds numbers from the fit, and has to be rebuilt when that moves."""
        return bool(self.groups) or any(x.observation.anchored for x in self.data.values())

    @property
    def is_sampled(self) -> bool:
        """Whether a sample of the rows is scored in place of them all."""
        return any(x.sample is not None for x in self.data.values())

    @property
    def has_plateau(self) -> bool:
        """Whether a draw can give up rows cheaply, as under a bounded loss with no tether."""
        return any(x.loss.redescends and not x.is_tethered for x in self.data.values())

    def each(self, change: Callable[[Scored], Scored]) -> "Target":
        return replace(self, data={name: change(x) for name, x in self.data.items()})

    def with_data(self, scored: Iterable[Scored]) -> "Target":
        return replace(self, data={**self.data, **{x.name: x for x in scored}})

    def on_samples(self, samples: Mapping[str, RowWeights]) -> "Target":
        """Score these rows, or all of a variable that is not listed."""
        return self.each(lambda x: x.on_sample(samples.get(x.name)))

    def thinned(self, size: int, rng: np.random.Generator) -> "Target":
        return self.each(lambda x: x.thinned(size, rng))

    def weighted(self, weights: Mapping[str, float]) -> "Target":
        def change(x: Any) -> Any:
            return replace(x, weight=weights[x.name]) if x.name in weights else x

        return replace(self.each(change), groups=tuple(map(change, self.groups)))

    def at_powers(self, powers: Mapping[str, float]) -> "Target":
        groups = (
            replace(x, loss=x.loss.at_power(powers[x.name])) if x.name in powers else x
            for x in self.groups
        )
        target = self.each(lambda x: x.at_power(powers[x.name]) if x.name in powers else x)
        return replace(target, groups=tuple(groups))

    def tethered(self, mean: np.ndarray) -> "Target":
        """Tie the weight of each row to the one that it has at this mean, unless it is tied."""
        theta, groups = self.complete(mean[None])[0], {x.name for x in self.groups}
        return self.each(
            lambda x: x if x.name in groups or x.is_tethered else x.tethered(True, theta)
        )

    def untethered(self) -> "Target":
        """Set the rows' weights free, for work that moves far from the fit."""
        return self.each(lambda x: x.tethered(False))

    @property
    def _scored(self) -> list[Scored | GroupLoss]:
        return [*self.data.values(), *self.groups]

    def ignored(self, thetas: np.ndarray) -> dict[str, np.ndarray]:
        """Return the share of the rows, or of the groups, that is down-weighted at each draw."""
        bounded = {name: x for name, x in self.data.items() if x.loss.redescends}
        full = self.complete(thetas) if bounded else thetas
        return {name: x.ignored(full) for name, x in bounded.items()}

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
        if any(x.is_remote for x in self.data.values()):
            return None
        state = pt.tensor(shape=self.states.shape[1:], dtype="float64")
        total = pt.add(*(x.graph(theta, state) for x in (self.prior, *self.addends.values())))
        if not self.states.size:
            return substitute([total], {state: pt.constant(np.zeros(0))})[0]
        return -pt.logsumexp(-vectorize_graph(total, {state: pt.constant(self.states)}))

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
        if not self.is_anchored:
            return self
        of_groups = {x.name for x in self.groups}
        rows = {name: x for name, x in self.data.items() if name not in of_groups}
        target = replace(self, data=rows, groups=(), fences=())
        anchor = target.complete(mean[None])[0]
        target = target.each(lambda x: x.anchored_at(anchor))
        steady = target.each(lambda x: _on_believed_rows(x, anchor)) if self.groups else target
        for group in self.groups:
            group, studies = group.anchored(lambda x, rest=steady: rest.energy(x)[1], mean, sd)
            steady = replace(steady.with_data([studies]), groups=(*steady.groups, group))
            target = target.with_data([studies])
        return replace(target, groups=steady.groups, fences=self.fences)

    def reweighted(self, draws: np.ndarray) -> tuple["Target", float]:
        """Set the automatic weights for the q that gave these antithetic draws.

        Also returns the furthest that one moved, as a log ratio.
        """
        if not (automatic := [x for x in self.data.values() if x.loss.weight == "auto"]):
            return self, 0.0
        mean, half = draws.mean(axis=0), draws[: len(draws) // 2]
        centre = self.complete(mean[None])[0]
        states = np.resize(self.states, (len(half), self.states.shape[1]))
        deviations = np.hstack([half, states]) - centre
        found, changes = zip(*(x.reweighted(centre, deviations) for x in automatic), strict=True)
        return self.with_data(found).weighted({x.name: x.weight for x in found}), max(changes)

    def adapted(self, draws: np.ndarray) -> tuple["Target", float]:
        """Bring the anchor up to date, and then do as :meth:`reweighted` does."""
        target = self
        if any(x.rest is None for x in self.groups):
            target, _ = self.reweighted(draws)  # a group's evidence depends on the rows' weight
        return target.anchored_at(draws.mean(axis=0), draws.std(axis=0)).reweighted(draws)

    def _joint(self, thetas: np.ndarray, gradient: Gradient) -> Totals:
        with np.errstate(invalid="ignore", over="ignore"):
            values, slopes = self.prior.total(thetas, gradient)
            for addend in self.addends.values():
                more_values, more_slopes = addend.total(thetas, gradient)
                values += more_values
                slopes += more_slopes
        return np.where(np.isfinite(values), values, np.inf), slopes

    def _batches(self, thetas: np.ndarray) -> list[np.ndarray]:
        return np.array_split(thetas, -(-len(thetas) * len(self.states) // MAX_EXPANDED))

    def _by_state(self, thetas: np.ndarray, gradient: Gradient) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.states)
        full = np.hstack([np.repeat(thetas, count, axis=0), np.tile(self.states, (len(thetas), 1))])
        values, slopes = self._joint(full, gradient)
        return values.reshape(-1, count), slopes.reshape(len(thetas), count, thetas.shape[1])


def _on_believed_rows(scored: Scored, theta: np.ndarray) -> Scored:
    """Put the log loss of the rows that count in the place of a bounded loss.

    Under an automatic weight the two are alike, but over a few rows the bounded one's curvature
    swings wildly.
    """
    if not scored.loss.is_tailored or scored.remote:
        return scored
    lowest = scored.loss_weights(theta[None]).reshape(scored.rows.size, -1).min(axis=1)
    return scored.under(LogLoss()).on_rows(scored.rows.times(lowest > LOW_WEIGHT))
