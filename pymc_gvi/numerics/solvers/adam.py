"""Adam on noisy gradients, with iterate averaging and a step size that sets itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

Params = dict[str, np.ndarray]

#: An epoch that loses this many times the schedule's gain has diverged, and is taken back.
SETBACK = 1000


@dataclass(frozen=True)
class Schedule:
    """The step size halves after each epoch that gains less than ``gain``.

    The solver stops once it is under ``final_rate``, and the last halving has gained nothing.
    If ``accelerates``, it triples after an epoch in which a coordinate kept going one way.
    """

    rate: float
    final_rate: float
    epoch: int
    gain: float
    accelerates: bool = False


def adam(
    estimate: Callable[[Params], tuple[float, np.ndarray]],
    move: Callable[[Params, np.ndarray], Params],
    measure: Callable[[Params], float],
    params: Params,
    schedule: Schedule,
) -> Iterator[tuple[Params, float, bool]]:
    """Yield each epoch's average parameters, their value, and whether the solver has converged.

    ``estimate`` gives a noisy value and gradient. ``measure`` gives the value on fixed noise, and
    is called afresh on both sides of a comparison, so the objective may change between epochs.
    """
    rate, previous, safe = schedule.rate, params, params
    first = second = np.zeros(())
    count = idle = 0
    while True:
        total = {name: np.zeros_like(x) for name, x in params.items()}
        travel, failures = np.zeros(()), 0
        for _ in range(schedule.epoch):
            value, gradient = estimate(params)
            if np.isfinite(value + gradient.sum()):
                count += 1
                first = 0.9 * first + 0.1 * gradient
                second = 0.99 * second + 0.01 * gradient**2
                correction = np.sqrt(1 - 0.99**count) / (1 - 0.9**count)
                step = -rate * correction * first / (np.sqrt(second) + 1e-8)
                safe, params, travel = params, move(params, step), travel + step
            else:
                params, first, failures = safe, 0 * first, failures + 1
            for name, x in safe.items():
                total[name] += x
        average = {name: x / schedule.epoch for name, x in total.items()}
        value, before = measure(average), measure(previous)
        if value > before + SETBACK * schedule.gain:
            params = safe = previous
            rate, first, second, count = rate / 2, np.zeros(()), np.zeros(()), 0
            yield previous, before, False
            continue
        has_gained = value < before - schedule.gain
        is_travelling = np.abs(travel).max(initial=0) > 0.7 * rate * schedule.epoch
        if schedule.accelerates and has_gained and is_travelling:
            rate *= 3
        elif not has_gained:
            rate /= 2
        idle = 0 if has_gained else idle + 1
        is_over = rate < schedule.final_rate and idle > 1
        yield average, value, bool(is_over and np.isfinite(value) and failures < schedule.epoch / 2)
        if is_over:
            return
        if schedule.accelerates:
            # Forget the steep gradients of the way here, which would stall the steps.
            first, second, count = np.zeros(()), np.zeros(()), 0
        previous = average
