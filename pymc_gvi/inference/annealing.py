"""The last stage for a hierarchy of many groups: natural-gradient steps, each on fresh draws.

Fixed draws fail there. Every group fits the same few of them, so the groups' errors add up, and
pull on the global variables in proportion to the root of their number.
"""

from collections.abc import Generator, Iterator

import numpy as np

from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.shifts import largest_shifts, shifts
from pymc_gvi.inference.state import State

#: The local coordinates from which a fit takes these steps.
MANY_LOCALS = 250
#: The rate of one step, at most, and the rate that momentum may add up to along a slow valley.
STEP_RATE, MAX_RATE = 0.3, 3.0
#: The rate times the squared gradient, which is about four times the nats that its noise costs:
#: on the way, and at the end.
TRAVEL_JITTER, FINAL_JITTER = 1.0, 0.2
SLOW_EPOCHS, MAX_EPOCHS = 8, 40
#: A driver that moves this many sds in an epoch, and the same way as before, has not arrived.
DRIFT = 0.02
#: Centred effects lie in a funnel's neck if the log of their spread has an sd above this.
NECK = 0.25


def suits(problem: Problem) -> bool:
    return problem.form.local_size >= MANY_LOCALS


def anneal(problem: Problem, state: State, rng: np.random.Generator) -> Iterator[float]:
    """Step until the fit stops drifting, and then more gently if the noise of the steps matters."""
    form = problem.form
    probe = form.noise.noise(rng, max(form.noise.min_draws, 128))
    drivers, steps = form.driver_columns, _Steps(problem, state, rng)
    top_rate, is_final = STEP_RATE, False
    changes: list[np.ndarray] = []
    while len(changes) < MAX_EPOCHS and not state.is_done:
        before = state.params
        has_trend = yield from steps.epoch(top_rate, FINAL_JITTER if is_final else TRAVEL_JITTER)
        moved = shifts(problem, before, state.params, probe)
        changes.append(moved[:, drivers])
        is_same_way = changes[-1] * changes[-2:][0] > 0
        limit = np.where(is_same_way, DRIFT, 3 * DRIFT if is_final else np.inf)
        if has_trend or np.any(np.abs(changes[-1]) > limit):
            if not is_final and len(changes) > 1:
                top_rate = min(1.5 * top_rate, MAX_RATE)
        else:
            is_gentle = top_rate == STEP_RATE and top_rate * steps.square < FINAL_JITTER
            state.is_done = is_final or is_gentle
            top_rate, is_final = STEP_RATE, True
        # In a valley so slow that the fit took many epochs, the last one understates the way left.
        late = changes[max(len(changes) // 2, SLOW_EPOCHS) :]
        moved[:, drivers] = np.maximum(np.abs(changes[-1]), np.abs(sum(late)))
        state.error = largest_shifts(moved)


def cautions(problem: Problem, thetas: np.ndarray) -> Iterator[str]:
    """Warn of centred effects in a funnel's neck, where these steps stop 0.2 to 0.4 sd short."""
    if not suits(problem):
        return
    for slot in problem.graph.layout.continuous:
        if slot.size < MANY_LOCALS or not problem.structure.involves[slot.name]:
            continue
        draws = thetas[:, slot.columns].reshape(len(thetas), *slot.shape)
        spreads = (draws - draws.mean(axis=0)).std(axis=1 + int(np.argmax(slot.shape)))
        if np.log(spreads).std(axis=0).max() > NECK:
            yield (
                f"The many centred effects {slot.name!r} barely differ, so the fit of their scale "
                "is too high and too narrow. Write them non-centred, as mean + scale * z."
            )


class _Steps:
    def __init__(self, problem: Problem, state: State, rng: np.random.Generator) -> None:
        self._problem, self._state, self._rng = problem, state, rng
        self._objective = problem.objective(state.target)
        #: A running mean of the squared gradient, which near the optimum is all noise.
        self.square = 0.0

    def epoch(self, top_rate: float, jitter: float) -> Generator[float, None, bool]:
        """Take steps whose rates add up to 3 or more. Say if their mean gradient stands out."""
        state, velocity, total, count, elapsed = self._state, np.zeros(()), np.zeros(()), 0, 0.0
        for _ in range(100):
            value, gradient = self._objective.whitened(state.params, self._noise())
            if not np.isfinite(value + gradient.sum()):
                continue  # A draw lies outside the support. The verdict measures how many do.
            gradient = np.clip(gradient, -1, 1)
            self.square += (gradient @ gradient - self.square) * (0.3 if self.square else 1)
            rate = min(top_rate, jitter / (self.square + 1e-12))
            velocity = max(1 - STEP_RATE / rate, 0) * velocity + gradient
            state.params = self._problem.family.move(state.params, -min(rate, STEP_RATE) * velocity)
            total, count, elapsed = total + gradient, count + 1, elapsed + rate
            yield value
            if count >= max(10, 2 * rate / STEP_RATE) and elapsed > 2.99:
                break
        return bool(count == 0 or (total**2).sum() / count > max(2 * self.square, 0.03 * count))

    def _noise(self) -> np.ndarray:
        """Return antithetic draws. Matching their moments would bias every group the same way."""
        pattern = self._problem.form.noise
        half = self._rng.standard_normal((max(pattern.min_draws // 2, 16), len(pattern.order)))
        return np.vstack([half, -half])
