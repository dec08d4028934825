"""How far apart two members of a family are, in standard deviations."""

import numpy as np

from pymc_gvi.inference.fit import Fit


def shifts(fit: Fit, other: Fit, noise: np.ndarray) -> np.ndarray:
    """Return the change in each coordinate's mean, and below it in its log sd."""
    a, b = fit.draw(noise), other.draw(noise)
    with np.errstate(all="ignore"):
        sd = a.std(axis=0)
        return np.array([(b - a).mean(axis=0) / sd, np.log(b.std(axis=0) / sd)])


def largest_shifts(changes: np.ndarray) -> np.ndarray:
    """Return the larger of each coordinate's two changes."""
    gap = np.nan_to_num(np.abs(changes).max(axis=0), nan=np.inf)
    # Among many coordinates, the worst few are expected to stray further.
    return gap / np.sqrt(max(np.log(max(len(gap), 1)) / 3, 1))


def next_shift(fit: Fit, noise: np.ndarray) -> np.ndarray:
    """Return how far a natural-gradient step on this noise would move each coordinate."""
    value, gradient = fit.objective.whitened(fit.params, noise)
    if not np.isfinite(value + gradient.sum()):
        return np.full(fit.problem.family.size, np.inf)
    moved = fit.problem.q.move(fit.params, -np.clip(gradient, -1, 1))
    return largest_shifts(shifts(fit, fit.but(point=moved), noise))
