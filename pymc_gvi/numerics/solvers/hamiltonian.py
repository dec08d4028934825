"""Many Hamiltonian chains in step with each other, which share one step size and one metric.

Under the metric, the potential is nearly a standard Normal's, whose motion is a rotation. That is
followed exactly, and only the rest of the force is taken in kicks (Casas, Sanz-Serna and Shaw,
2022). So one step gives a new draw from a posterior that is nearly Gaussian, however large.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_gvi.numerics.solvers.metric import Metric

#: Maps points to the potential of each, its gradient, and the draws that the points stand for.
Potential = Callable[[np.ndarray], Sequence[np.ndarray]]
#: Maps points to the gradient alone.
Force = Callable[[np.ndarray], np.ndarray]
#: Takes all but the first two arguments of :func:`travel`. Gives the units, momenta and state.
Path = Callable[..., tuple[np.ndarray, np.ndarray, "State"]]

#: The share of proposals to accept. Each divergence counts as this many more rejections, since
#: it marks a region that the steps are too long to enter.
ACCEPTANCE, DIVERGENCE_PENALTY = 0.8, 3
#: A path whose energy rises by this much has diverged.
DIVERGENCE = 50.0
MAX_STEPS = 200


class State(NamedTuple):
    """Where the chains are, a row for each."""

    points: np.ndarray
    values: np.ndarray
    slopes: np.ndarray
    draws: np.ndarray

    def where(self, kept: np.ndarray, other: "State") -> "State":
        return State(*(np.where(kept, a.T, b.T).T for a, b in zip(self, other, strict=True)))

    def take(self, rows: np.ndarray) -> "State":
        return State(*(x[rows] for x in self))


def repeat(first: int, last: int, step: Callable, state: Any) -> Any:
    """Do what ``jax.lax.fori_loop`` does."""
    for i in range(first, last):
        state = step(i, state)
    return state


def travel(
    loop: Callable,
    force: Force,
    metric: Metric,
    units: Any,
    momenta: Any,
    sizes: Any,
    kicks: Any,
    steps: int,
) -> tuple[Any, Any, Any]:
    """Rotate and kick so many times, in NumPy or in JAX. Also return the last gradient."""
    xp = units.__array_namespace__()
    cos, sin = xp.cos(sizes), xp.sin(sizes)

    def step(_: int, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        units, momenta, _ = state
        units, momenta = units * cos + momenta * sin, momenta * cos - units * sin
        # A chain that has flown off waits at the centre, where nothing overflows, to be rejected.
        is_near = (units * units).sum(axis=1, keepdims=True) < 1e12
        units, momenta = xp.where(is_near, units, 0), xp.where(is_near, momenta, np.nan)
        slopes = force(metric.points(units))
        return units, momenta - kicks * (metric.pull(slopes) - units), slopes

    return loop(0, steps, step, (units, momenta, units))


class Chains:
    """Chains that start at ``points``.

    Parameters
    ----------
    force
        With None there is no gradient, and a path is one rotation.
    is_allowed
        Says which draws lie in the region that the chains have to stay in.
    """

    def __init__(
        self,
        potential: Potential,
        force: Force | None,
        points: np.ndarray,
        metric: Metric,
        rng: np.random.Generator,
        is_allowed: Callable[[np.ndarray], np.ndarray] = lambda x: np.ones(len(x), bool),
    ) -> None:
        self._potential, self._rng, self._is_allowed = potential, rng, is_allowed
        self._force, self._has_force, self.metric = force, force is not None, metric
        #: Its gradients decide only how often proposals are accepted, so they may be rough.
        self.path: Path = self._path
        self.step_size, self.transitions = 0.7, 0
        #: The gradients that each chain has taken, and the chains that others have stood in for.
        self.gradients, self.replaced = 1, 0
        self.place(points)
        self.replace(~np.isfinite(self.state.values) | ~is_allowed(self.state.draws))

    @property
    def is_exact(self) -> bool:
        """Whether a single step goes all the way to a new draw."""
        return self.step_size > 1.5

    def place(self, points: np.ndarray) -> None:
        self.state = State(points, *self._potential(points))

    def transition(self) -> dict[str, np.ndarray]:
        """Move every chain once. Return statistics, under the names that PyMC gives them."""
        start, rng, metric, count = self.state, self._rng, self.metric, len(self.state.points)
        # A quarter of the slowest period on average. The golden ratio spreads the lengths evenly.
        self.transitions += 1
        length = np.pi / 2 * metric.longest * (0.5 + self.transitions * 0.618034 % 1)
        most = MAX_STEPS if self._has_force and not self.is_exact else 1
        steps = int(np.clip(round(length / self.step_size), 1, most))
        sizes = self.step_size * rng.uniform(0.7, 1.3, (count, 1))
        # Now and then a chain takes far shorter steps, which get it through a tight spot.
        sizes *= np.where(rng.random((count, 1)) < 0.1, 0.25, 1)
        # Every fourth path goes as far in finer steps, and so enters and leaves tight regions.
        if self._has_force and self.transitions % 4 == 0:
            sizes, steps = sizes / 2, steps * 2
        half_kicks = np.tan(sizes / 2) * self._has_force

        with np.errstate(all="ignore"):
            first, momenta = metric.units(start.points), rng.standard_normal(start.points.shape)
            before = start.values + (momenta**2).sum(axis=1) / 2
            momenta -= half_kicks * (metric.pull(start.slopes) - first)
            units, momenta, end = self.path(metric, first, momenta, sizes, 2 * half_kicks, steps)
            momenta = momenta + half_kicks * (metric.pull(end.slopes) - units)
            error = end.values + (momenta**2).sum(axis=1) / 2 - before
            error = np.where(np.isfinite(error), error, np.inf)
            chance = np.exp(np.minimum(-error, 0))
        moves = (rng.random(count) < chance) & self._is_allowed(end.draws)
        self.state = end.where(moves, start)
        self.gradients += steps
        squares = np.where(moves, (units**2).sum(axis=1), (first**2).sum(axis=1))
        return {
            "acceptance_rate": chance,
            "accepted": moves,
            "diverging": (error > DIVERGENCE) & self._has_force,
            "energy": before + np.where(moves, error, 0),
            "n_steps": np.full(count, steps),
            "step_size": sizes[:, 0],
            "log_ratio": squares / 2 - self.state.values,
        }

    def fresh_log_ratios(self, count: int) -> np.ndarray:
        """Return the statistic ``log_ratio`` at draws from the Gaussian that the metric defines."""
        units = self._rng.standard_normal((count, len(self.metric.centre)))
        values, _, draws = self._potential(self.metric.points(units))
        return np.where(self._is_allowed(draws), (units**2).sum(axis=1) / 2 - values, -np.inf)

    def tune(self, transitions: int) -> Iterator[np.ndarray]:
        """Adapt the step size, and yield after each transition which chains have moved."""
        sizes = []
        for _ in range(transitions):
            stats = self.transition()
            score = np.mean(stats["acceptance_rate"] - DIVERGENCE_PENALTY * stats["diverging"])
            wanted = ACCEPTANCE if self._has_force else ACCEPTANCE / 2
            self.step_size *= np.exp(1.5 * np.clip(score - wanted, -0.5, 1))
            # Steps that are all accepted say nothing of how much longer they could be.
            self.step_size = min(self.step_size * (1 + 0.5 * (score > 0.98)), np.pi / 2)
            sizes.append(self.step_size)
            yield stats["accepted"]
        self.step_size = float(np.exp(np.log(sizes[transitions // 2 :]).mean()))

    def replace(self, is_bad: np.ndarray) -> None:
        """Put copies of the other chains in the place of some."""
        if is_bad.any() and not is_bad.all():
            others = self._rng.choice(np.flatnonzero(~is_bad), len(is_bad))
            self.state = self.state.take(np.where(is_bad, others, np.arange(len(is_bad))))
            self.replaced += int(is_bad.sum())

    def _path(self, metric: Metric, *arguments: Any) -> tuple[np.ndarray, np.ndarray, State]:
        """The last gradient comes with the value, in one call."""
        (units, momenta, sizes, kicks, steps), ends = arguments, []

        def last(points: np.ndarray) -> np.ndarray:
            ends.append(State(points, *self._potential(points)))
            return ends[0].slopes

        if self._force:
            start = metric, units, momenta, sizes, kicks
            units, momenta, _ = travel(repeat, self._force, *start, steps - 1)
        units, momenta, _ = travel(repeat, last, metric, units, momenta, sizes, kicks, 1)
        return units, momenta, ends[0]


def are_far_up(values: np.ndarray) -> np.ndarray:
    """Mark the potentials that lie far above those of the others."""
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    return values > middle + 4 * (high - low) + 5
