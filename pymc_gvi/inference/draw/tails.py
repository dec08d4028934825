"""Bend a coordinate so that its tails are nearer to a Normal's.

The log of a scale that may be zero has an exponential tail on one side, and a wall on the other.
A bend is a line plus the log of each Normal tail, which would make an exponential tail exactly
Normal. Its height and those three sizes are stacked on the first axis.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import optimize, special, stats

#: The Normal scores at which the quantiles of the draws are matched.
SCORES = np.linspace(-2.5, 2.5, 21)


def no_bend(shape: tuple[int, ...]) -> np.ndarray:
    return np.multiply.outer([0.0, 1, 0, 0], np.ones(shape))


def bent(x: Variable, bend: Variable) -> tuple[Variable, Variable]:
    """Take Normal coordinates to the model's, and also return the log of the stretch."""
    values, slopes = _parts(x, pt, pt.erfc)
    theta, slope = (sum(bend[i] * y for i, y in enumerate(each)) for each in (values, slopes))
    return theta, pt.log(slope).sum()


def unbent(thetas: np.ndarray, bend: np.ndarray) -> np.ndarray:
    """Invert :func:`bent` by Newton's method."""
    x = np.clip((thetas - bend[0]) / bend[1], -8, 8)
    for _ in range(60):
        values, slopes = ((y * bend[:, None]).sum(axis=0) for y in _at(x))
        x = x - (step := (values - thetas) / slopes)
        if not (np.abs(step) > 1e-10).any():
            break
    return x


def fitted_bend(draws: np.ndarray) -> np.ndarray:
    """Match the quantiles, each as closely as it is known. The draws are on the first axis."""
    levels, (values, slopes) = special.ndtr(SCORES), _at(SCORES)
    precisions = stats.norm.pdf(SCORES) / np.sqrt(levels * (1 - levels))
    bends = []
    for found in np.quantile(draws.reshape(len(draws), -1), levels, axis=0).T:
        # Tied quantiles, from a chain that did not move, must not make the map flat.
        stretch = np.gradient(found, SCORES) + 1e-3 * np.ptp(found) + 1e-12
        least = np.array([found[0] - 10 * np.ptp(found), stretch.min() / 4, 0, 0])
        for _ in range(3):
            weights = precisions / stretch
            rest = (found - least @ values) * weights
            bend = least + optimize.nnls((values * weights).T, rest)[0]
            stretch = bend @ slopes
        bends.append(bend)
    return np.transpose(bends).reshape(4, *draws.shape[1:])


def _at(x: np.ndarray) -> list[np.ndarray]:
    found = _parts(x, np, special.erfc)
    return [np.array(np.broadcast_arrays(*each)) for each in found]


def _parts(x: Any, xp: Any, erfc: Callable) -> tuple[list, list]:
    """Return the four functions that a bend adds up, and their slopes, in NumPy or PyTensor."""
    values, slopes = [1.0, x], [0.0, 1.0]
    for side in (-1, 1):
        # Where the tail would underflow, its log goes on as a parabola.
        beyond = side * x - (near := xp.minimum(side * x, 10.0))
        tail = erfc(near / np.sqrt(2)) / 2
        hazard = xp.exp(-(near**2) / 2) / (np.sqrt(2 * np.pi) * tail)
        values.append(side * ((hazard + beyond / 2) * beyond - xp.log(tail)))
        slopes.append(hazard + beyond)
    return values, slopes
