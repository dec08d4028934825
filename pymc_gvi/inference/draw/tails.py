"""Bend a coordinate so that its tails are nearer to a Normal's (after Yeo and Johnson, 2000).

The log of a scale that may be zero has an exponential tail on one side, and a wall on the other.
A bend is a centre, a unit and a power for each side, stacked on the first axis.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

POWERS = np.array([1.0, 0.5, 0.65, 0.8, 1.2, 1.45])


def no_bend(shape: tuple[int, ...]) -> np.ndarray:
    return np.multiply.outer([0.0, 1, 1, 1], np.ones(shape))


def bent(x: Variable, bend: Variable) -> tuple[Variable, Variable]:
    """Take Normal coordinates to the model's, and also return the log of the stretch."""
    sign = pt.switch(x > 0, 1.0, -1.0)
    power = pt.switch(x > 0, bend[3], bend[2])
    logs = pt.log1p(power * sign * x)
    stretch = (1 / power - 1) * logs + pt.log(bend[1])
    return bend[0] + bend[1] * sign * pt.expm1(logs / power), stretch.sum()


def unbent(theta: Variable, bend: Variable) -> Variable:
    z = (theta - bend[0]) / bend[1]
    power = pt.switch(z > 0, bend[3], bend[2])
    return pt.sign(z) * pt.expm1(power * pt.log1p(abs(z))) / power


def fitted_bend(draws: np.ndarray) -> np.ndarray:
    """Choose the powers by maximum likelihood. The draws are on the first axis."""
    centre, unit = np.median(draws, axis=0), draws.std(axis=0) + 1e-12
    z, powers = (draws - centre) / unit, POWERS.reshape(-1, *[1] * draws.ndim)
    logs = np.log1p(np.abs(z))
    x = np.sign(z) * np.expm1(powers * logs) / powers
    parts = np.array([x, x**2, (powers - 1) * logs])
    low, high = ((parts * side).mean(axis=2) for side in (z < 0, z > 0))
    mean, square, log_slope = low[:, :, None] + high[:, None]
    scores = log_slope - np.log(square - mean**2 + 1e-300) / 2
    best = scores.reshape(-1, *centre.shape).argmax(axis=0)
    lower, upper = POWERS[np.array(np.divmod(best, len(POWERS)))]
    # Early draws understate the exponential tail of a scale towards zero, in which chains stick.
    return np.stack([centre, unit, np.where(lower < 1, POWERS.min(), lower), upper])
