"""L-BFGS on a curved set of parameters, in coordinates that are whitened afresh at every step."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

Point = TypeVar("Point")

MEMORY = 30
#: The most that a step moves any whitened coordinate, until such steps have proved safe.
FIRST_RADIUS = 1.0
#: So little gained over so many steps leaves only directions that barely change the distribution.
MIN_GAIN, PATIENCE = 0.005, 10


def lbfgs(
    evaluate: Callable[[Point], tuple[float, np.ndarray]],
    move: Callable[[Point, np.ndarray], Point],
    point: Point,
    tolerance: float,
    is_exact: bool = True,
) -> Iterator[tuple[Point, float, float]]:
    """Yield each point, with its value and an estimate of its distance from the optimum.

    ``evaluate`` gives the gradient with respect to the step of ``move``, at a step of zero.
    Iteration ends once that distance is within ``tolerance``, or when no step helps.
    Unless the gradient ``is_exact`` for the values, it is trusted over them.
    """
    value, gradient = evaluate(point)
    if not np.isfinite(value):
        yield point, np.inf, np.inf
        return
    memory = int(np.clip(2e7 // max(gradient.size, 1), 5, MEMORY))
    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=memory)
    radius, gains = FIRST_RADIUS, deque([np.inf], maxlen=PATIENCE)
    lowest = value
    while True:
        lowest, direction = min(lowest, value), _direction(gradient, pairs)
        reach = float(np.abs(direction).max(initial=0))
        # A steep gradient with a short step is a stiff direction or a kink, not a long way to go.
        error = max(reach, float(np.abs(gradient).max(initial=0)) / 3)
        if sum(gains) < MIN_GAIN and error < 30 * tolerance:
            error = 0.0
        elif is_exact:
            # Many small entries can add up to one long, shallow direction.
            error = max(error, min(np.sqrt(abs(gradient @ direction)) / 3, 2 * tolerance))
        yield point, value, error
        if error < tolerance:
            return
        length = min(1.0, radius / reach)
        for attempt in range(12):
            step = length * direction
            trial = move(point, step)
            trial_value, trial_gradient = evaluate(trial)
            slope, new_slope, rise = gradient @ step, trial_gradient @ step, trial_value - value
            if not is_exact and trial_value < lowest + 0.5 + np.linalg.norm(step):
                rise = (slope + new_slope) / 2
            if _is_acceptable(rise, slope, new_slope, 1e-2 + 1e-12 * abs(value)):
                gains.append(abs(slope + new_slope) / 2)
                radius = max(radius, 3 * length * reach) if attempt == 0 else FIRST_RADIUS
                break
            excess = rise - slope
            length *= np.clip(-slope / (2 * excess), 0.05, 0.5) if 0 < excess < np.inf else 0.2
        else:
            if not pairs:
                return
            pairs.clear()
            continue
        change = trial_gradient - gradient
        if step @ change > 1e-10 * (change @ change):
            pairs.append((step, change))
        point, value, gradient = trial, trial_value, trial_gradient


def _is_acceptable(rise: float, slope: float, new_slope: float, slack: float) -> bool:
    # Quadrature leaves a little error in values, so near the optimum the slopes decide.
    is_level = rise < slack and abs(new_slope) < -0.8 * slope
    return bool(np.isfinite(rise + new_slope) and (rise < 1e-4 * slope or is_level))


def _direction(gradient: np.ndarray, pairs: deque[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    direction, shares = -gradient, []
    for step, change in reversed(pairs):
        shares.append(step @ direction / (step @ change))
        direction -= shares[-1] * change
    if pairs:
        step, change = pairs[-1]
        direction *= step @ change / (change @ change)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - change @ direction / (step @ change)) * step
    return direction
