"""The last stage for a hierarchy of many groups: natural-gradient steps, each on fresh draws.

Fixed draws fail there. Every group fits the same few of them, so the groups' errors add up, and
pull on the global variables in proportion to the root of their number.
"""

from collections.abc import Generator

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.shifts import largest_shifts, shifts

#: The local coordinates from which a fit takes these steps.
MANY_LOCALS = 250
#: The rate of one step, at most, and the rate that momentum may add up to along a slow valley.
STEP_RATE, MAX_RATE = 0.3, 3.0
#: The rate times the squared gradient, which is about four times the nats that its noise costs:
#: on the way, and at the end.
TRAVEL_JITTER, FINAL_JITTER = 1.0, 0.2
#: The fixed draws on which the movement in an epoch is measured.
PROBE_DRAWS = 128
#: A fit that takes over this many epochs is in a slow valley, and none takes over the second.
SLOW_EPOCHS, MAX_EPOCHS = 8, 40
#: A driver that moves this many sds in an epoch, and the same way as before, has not arrived.
DRIFT = 0.02


def suits(problem: Problem) -> bool:
    return problem.family.local_size >= MANY_LOCALS


def anneal(fit: Fit, rng: np.random.Generator) -> Steps:
    """Step until the fit stops drifting, and then more gently if the noise of the steps matters."""
    family = fit.problem.family
    probe = fit.noise(rng, PROBE_DRAWS)
    drivers, steps = family.driver_columns, _Steps(rng)
    top_rate, is_final = STEP_RATE, False
    changes: list[np.ndarray] = []
    while len(changes) < MAX_EPOCHS and not fit.is_optimal:
        before, jitter = fit, FINAL_JITTER if is_final else TRAVEL_JITTER
        fit, has_trend = yield from steps.epoch(fit, top_rate, jitter)
        moved = shifts(before, fit, probe)
        changes.append(moved[:, drivers])
        is_same_way = changes[-1] * changes[-2:][0] > 0
        limit = np.where(is_same_way, DRIFT, 3 * DRIFT if is_final else np.inf)
        if has_trend or np.any(np.abs(changes[-1]) > limit):
            if not is_final and len(changes) > 1:
                top_rate = min(1.5 * top_rate, MAX_RATE)
        else:
            is_gentle = top_rate == STEP_RATE and top_rate * steps.square < FINAL_JITTER
            fit = fit.but(is_optimal=is_final or is_gentle)
            top_rate, is_final = STEP_RATE, True
        # In a valley so slow that the fit took many epochs, the last one understates the way left.
        late = changes[max(len(changes) // 2, SLOW_EPOCHS) :]
        moved[:, drivers] = np.maximum(np.abs(changes[-1]), np.abs(sum(late)))
        fit = fit.but(error=largest_shifts(moved))
    return fit


class _Steps:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        #: A running mean of the squared gradient, which near the optimum is all noise.
        self.square = 0.0

    def epoch(
        self, fit: Fit, top_rate: float, jitter: float
    ) -> Generator[Fit, None, tuple[Fit, bool]]:
        """Take steps whose rates add up to 3 or more. Say if their mean gradient stands out."""
        objective, pattern = fit.objective, fit.problem.family.noise
        velocity, total, count, elapsed = np.zeros(()), np.zeros(()), 0, 0.0
        for _ in range(100):
            # Matching the moments of the draws would bias every group the same way.
            half = self._rng.standard_normal((max(pattern.min_draws // 2, 16), len(pattern.order)))
            value, gradient = objective.whitened(fit.params, np.vstack([half, -half]))
            if not np.isfinite(value + gradient.sum()):
                continue  # A draw lies outside the support. The verdict measures how many do.
            gradient = np.clip(gradient, -1, 1)
            self.square += (gradient @ gradient - self.square) * (0.3 if self.square else 1)
            rate = min(top_rate, jitter / (self.square + 1e-12))
            velocity = max(1 - STEP_RATE / rate, 0) * velocity + gradient
            params = fit.problem.q.move(fit.params, -min(rate, STEP_RATE) * velocity)
            total, count, elapsed = total + gradient, count + 1, elapsed + rate
            yield (fit := fit.stepped(params, value))
            if count >= max(10, 2 * rate / STEP_RATE) and elapsed > 2.99:
                break
        has_trend = count == 0 or (total**2).sum() / count > max(2 * self.square, 0.03 * count)
        return fit, bool(has_trend)
