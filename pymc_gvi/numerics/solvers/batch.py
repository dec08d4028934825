"""L-BFGS on many starts at once, each of which may have an energy of its own."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_gvi.numerics.solvers.newton import Energy

MEMORY = 6
#: A start is done once its next step promises less than this.
MIN_GAIN = 0.05


def minimise_each(
    energy_of: Callable[[np.ndarray], Energy],
    points: np.ndarray,
    precondition: Callable[[np.ndarray, np.ndarray], np.ndarray],
    steps: int,
) -> np.ndarray:
    """Take each row of ``points`` downhill, in at most ``steps`` calls of the energy.

    ``energy_of`` gives the energy of the starts at some places, since those that are done drop out.
    ``precondition`` multiplies their gradients by a guess of the inverse curvature. A start whose
    step fails stays where it is and tries a shorter one, while the others go on.
    """
    with np.errstate(all="ignore"):
        ends, places = points.copy(), np.arange(len(points))
        values, slopes = (energy := energy_of(places))(points)
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
        pairs: deque[tuple[np.ndarray, ...]] = deque(maxlen=MEMORY)
        sizes, lengths = np.ones((len(points), 1)), np.ones((len(points), 1))
        for _ in range(steps):
            direction = _direction(
                slopes, pairs, lambda x, sizes=sizes, places=places: sizes * precondition(x, places)
            )
            gains = -_dot(slopes, direction)[:, 0] / 2
            if pairs and not (gains > MIN_GAIN).any():
                break
            # A start that has just come down a wall promises little, and still has far to go.
            if pairs and (goes_on := gains > MIN_GAIN**3).mean() < 0.5:
                state: tuple[Any, ...] = places, points, values, slopes, sizes, lengths, direction
                places, points, values, slopes, sizes, lengths, direction = (
                    x[goes_on] for x in state
                )
                pairs = deque((tuple(x[goes_on] for x in pair) for pair in pairs), MEMORY)
                energy = energy_of(places)
            step = lengths * direction
            new_values, new_slopes = energy(points + step)
            slope, rise = _dot(slopes, step), (new_values - values)[:, None]
            change = new_slopes - slopes
            curvature = _dot(step, change)
            is_better = (rise < 1e-4 * slope) & np.isfinite(curvature)
            is_curved = is_better & (curvature > 0)
            if is_curved.any():
                parts = step, change, 1 / curvature
                pairs.append(tuple(np.where(is_curved, x, 0.0) for x in parts))
                guessed = _dot(change, precondition(change, places))
                sizes = np.where(is_curved, curvature / guessed, sizes)
            shorter = np.nan_to_num(-slope / (2 * (rise - slope))).clip(0.05, 0.5)
            lengths = np.where(is_curved, 1.0, lengths * np.where(is_better, 3, shorter))
            ends[places] = points = np.where(is_better, points + step, points)
            slopes = np.where(is_better, new_slopes, slopes)
            values = np.where(is_better[:, 0], new_values, values)
    return ends


def inverse_curvatures(
    energy: Energy, points: np.ndarray, columns: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the inverse of each point's Hessian in some columns, by differences over ``steps``."""
    curvatures = np.zeros((len(points), len(columns), len(columns)))
    if not columns.size:
        return curvatures
    with np.errstate(all="ignore"):
        slopes = energy(points)[1]
        for i, (column, step) in enumerate(zip(columns, steps, strict=True)):
            moved = points + step * (np.arange(points.shape[1]) == column)
            curvatures[:, i] = (energy(moved)[1] - slopes)[:, columns] * steps
    values, vectors = np.linalg.eigh(np.nan_to_num(curvatures, posinf=0, neginf=0))
    # A direction with no curvature at all is left to the caller's own guess.
    gains = np.divide(1, np.abs(values), np.zeros_like(values), where=np.abs(values) > 1e-15)
    return steps[:, None] * (vectors * gains[:, None] @ vectors.mT) * steps


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)[:, None]


def _direction(
    slopes: np.ndarray, pairs: deque[tuple[np.ndarray, ...]], precondition: Callable
) -> np.ndarray:
    direction, shares = -slopes, []
    for step, change, inverse in reversed(pairs):
        shares.append(inverse * _dot(step, direction))
        direction -= shares[-1] * change
    direction = precondition(direction)
    for (step, change, inverse), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - inverse * _dot(change, direction)) * step
    return direction
