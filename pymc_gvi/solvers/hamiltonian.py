"""Many Hamiltonian chains in step with each other, which tune themselves from all their draws."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from pymc_gvi.solvers.metric import Metric

#: Maps points to the potential of each, its gradient, and the draws that the points stand for.
Potential = Callable[[np.ndarray], Sequence[np.ndarray]]
#: Maps points to the gradient alone.
Force = Callable[[np.ndarray], np.ndarray]

#: The share of proposals to accept. Each divergence counts as this many more rejections, since
#: it marks a region that the steps are too long to enter.
ACCEPTANCE, DIVERGENCE_PENALTY = 0.75, 2
#: A path whose energy rises by this much has diverged.
DIVERGENCE = 50.0
MAX_LEAPFROGS = 200
#: A fine transition takes this many times the steps.
FINENESS = 3


@dataclass(frozen=True, eq=False)
class State:
    """Where the chains are, a row for each."""

    points: np.ndarray
    values: np.ndarray
    slopes: np.ndarray
    draws: np.ndarray

    def where(self, kept: np.ndarray, other: "State") -> "State":
        pairs = ((getattr(self, x.name), getattr(other, x.name)) for x in fields(self))
        return State(*(np.where(kept, a.T, b.T).T for a, b in pairs))

    def take(self, rows: np.ndarray) -> "State":
        return State(*(getattr(self, x.name)[rows] for x in fields(self)))


class Chains:
    """Chains that start at ``points``, which should be roughly a standard Normal's draws.

    Parameters
    ----------
    force
        With None, the potential's gradient is only a guess, and each path takes one step.
    is_allowed
        Says which draws lie in the region that the chains have to stay in.
    """

    def __init__(
        self,
        potential: Potential,
        force: Force | None,
        points: np.ndarray,
        rng: np.random.Generator,
        is_allowed: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._potential, self._rng, self._is_allowed = potential, rng, is_allowed
        self._force, self._transitions = force, 0
        self.metric = Metric.identity(points.shape[1])
        self.step_size = min(0.7, points.shape[1] ** -0.25)
        #: The gradients that each chain has taken so far.
        self.gradients = 1
        #: The share of the paths that have diverged lately, while tuning.
        self.divergence_rate = 0.0
        self.state = State(points, *potential(points))
        self._replace(~np.isfinite(self.state.values) | ~self._allowed(self.state))

    def transition(self, is_fine: bool = False) -> dict[str, np.ndarray]:
        """Move every chain once. Return statistics, under the names that PyMC gives them.

        A fine transition goes as far in shorter steps, and so enters and leaves tight regions.
        """
        start, rng, count = self.state, self._rng, len(self.state.points)
        # A quarter of the slowest period on average. The golden ratio spreads the lengths evenly.
        self._transitions += 1
        length = np.pi / 2 * self.metric.longest * (0.5 + self._transitions * 0.618034 % 1)
        steps = int(np.clip(round(length / self.step_size), 1, MAX_LEAPFROGS if self._force else 1))
        sizes = self.step_size * rng.uniform(0.7, 1.3, (count, 1))
        # Now and then a chain takes far shorter steps, which get it through a tight spot.
        sizes *= np.where(rng.random((count, 1)) < 0.1, 0.25, 1)
        if is_fine:
            sizes, steps = sizes / FINENESS, steps * FINENESS if self._force else 1

        with np.errstate(all="ignore"):
            momenta = rng.standard_normal(start.points.shape)
            before = start.values + (momenta**2).sum(axis=1) / 2
            points, slopes = start.points, start.slopes
            for step in range(steps):
                momenta -= self.metric.pull(slopes) * (sizes if step else sizes / 2)
                points = points + self.metric.push(momenta) * sizes
                # A chain that has flown off waits at the origin, where nothing overflows.
                if (is_lost := ~(np.abs(points).max(axis=1) < 1e6)).any():
                    points[is_lost], momenta[is_lost], before[is_lost] = 0, 0, -np.inf
                if self._force and step < steps - 1:
                    slopes = self._force(points)
            end = State(points, *self._potential(points))
            momenta -= self.metric.pull(end.slopes) * (sizes / 2)
            error = end.values + (momenta**2).sum(axis=1) / 2 - before
            error = np.where(np.isfinite(error), error, np.inf)
            chance = np.exp(np.minimum(-error, 0))
        moves = (rng.random(count) < chance) & self._allowed(end)
        self.state = end.where(moves, start)
        self.gradients += steps
        return {
            "acceptance_rate": chance,
            "accepted": moves,
            "is_fine": np.full(count, is_fine),
            "diverging": error > DIVERGENCE,
            "n_steps": np.full(count, steps),
            "step_size": sizes[:, 0],
            "lp": -self.state.values,
        }

    def jump(self, points: np.ndarray, moves: np.ndarray) -> None:
        """Put some chains where a move of another kind has taken them."""
        points = np.where(
            (moves & np.isfinite(points).all(axis=1))[:, None], points, self.state.points
        )
        end = State(points, *self._potential(points))
        self.state = end.where(np.isfinite(end.values), self.state)

    def tune(self, transitions: int, learns_metric: bool = True) -> Iterator[None]:
        """Yield after each transition, adapt the step size as it goes, and then the metric."""
        states, moves, sizes = [], np.zeros(len(self.state.points)), []
        for _ in range(transitions):
            stats = self.transition()
            score = np.mean(stats["acceptance_rate"] - DIVERGENCE_PENALTY * stats["diverging"])
            self.step_size *= np.exp(np.clip(score - ACCEPTANCE, -0.7, 1) * 0.8)
            self.step_size = min(self.step_size, 1.2)
            sizes.append(self.step_size)
            states.append(self.state)
            self.divergence_rate += (stats["diverging"].mean() - self.divergence_rate) / 10
            moves += stats["accepted"]
            yield
        self.step_size = float(np.exp(np.log(sizes[transitions // 2 :]).mean()))
        # A chain that began on a wall, or far out, can neither mix nor show the spread.
        low, middle, high = np.quantile(self.state.values, [0.25, 0.5, 0.75])
        is_stuck = (moves < moves.mean() / 3) | (self.state.values > middle + 4 * (high - low) + 5)
        self._replace(is_stuck)
        if learns_metric and moves.any() and not is_stuck.all():
            late = [x.take(~is_stuck) for x in states[transitions // 3 :]]
            points = np.vstack([x.points for x in late])
            slopes = np.vstack([x.slopes for x in late])
            if self._force is None:
                slopes = np.linalg.pinv(points - points.mean(axis=0)).T * len(points)
            self.metric = Metric.fitted(points, slopes)

    def _allowed(self, state: State) -> np.ndarray:
        if self._is_allowed is None:
            return np.ones(len(state.draws), dtype=bool)
        return self._is_allowed(state.draws)

    def _replace(self, is_bad: np.ndarray) -> None:
        """Put copies of the other chains in the place of some."""
        if is_bad.any() and not is_bad.all():
            others = self._rng.choice(np.flatnonzero(~is_bad), len(is_bad))
            self.state = self.state.take(np.where(is_bad, others, np.arange(len(is_bad))))
