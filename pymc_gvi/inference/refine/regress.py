"""Fit a Gaussian to a model with no gradient, by Newton's method on a fitted quadratic.

The slopes of the quadratic that fits the energy at q's draws stand in for the energy's own
(Salimans and Knowles, 2013). That takes far fewer calls of a simulator than noisy steps do.
"""

from functools import partial
from itertools import islice

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.refine.descend import WEIGHT_TOLERANCE
from pymc_gvi.numerics.solvers.newton import newton

#: The most parameters, and the draws for each coefficient of the quadratic.
MOST_PARAMETERS, DRAWS_PER_TERM = 20, 4
#: The natural gradient, in standard errors, at which it stops, and the most steps and weights.
TOLERANCE, MAX_STEPS, MAX_ROUNDS = 0.02, 60, 8
#: New draws may move the fit by this many sds.
MAX_MOVE = 0.2


def regress(fit: Fit, rng: np.random.Generator) -> Steps:
    """The fit is optimal afterwards only if a Gaussian under KL is what was asked for."""
    problem, size = fit.problem, fit.problem.family.size
    is_simple = size <= MOST_PARAMETERS and not problem.structure.effects
    if problem.has_gradient or fit.is_located or not is_simple:
        return fit
    pattern = problem.family.pilot
    noise = pattern.noise(rng, max(DRAWS_PER_TERM * size * (size + 3) // 4 * 2, 128))
    q, change, target = fit.gaussian(), np.inf, problem.plain
    for _ in range(MAX_ROUNDS):
        for last in islice(newton(partial(_energy, target), q, noise, TOLERANCE), MAX_STEPS):
            if np.isfinite(last.value):
                yield (fit := fit.stepped(q := last.q, last.value))
        if change < WEIGHT_TOLERANCE or not last.error < 1:
            break
        fit, change = fit.reweighted(noise) if problem.family.name == "fullrank" else (fit, 0.0)
        target = fit.target
    is_done = problem.family.name == "fullrank" and not problem.blocks and change < WEIGHT_TOLERANCE
    if not (is_done and last.error < 5 * TOLERANCE):
        return fit.but(is_optimal=False, unsettled=())
    # A step on new draws shows how much of the fit is owed to the old ones.
    fresh = pattern.noise(rng, len(noise))
    *_, again = islice(newton(partial(_energy, target), q, fresh, TOLERANCE), 2)
    error = np.maximum(abs(again.q.mean - q.mean) / q.sd, abs(np.log(again.q.sd / q.sd)))
    return fit.but(is_optimal=error.max() < MAX_MOVE, error=error, unsettled=())


def _energy(target: Target, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, gaps = target.energy(thetas, gradient=False)[0], thetas - thetas.mean(axis=0)
    if not np.isfinite(values + gaps.sum(axis=1)).all():
        return values, gaps
    axes = np.linalg.pinv(np.linalg.qr(gaps / np.sqrt(len(gaps)), mode="r"))
    units, (i, j) = gaps @ axes, np.triu_indices(len(axes))
    features = np.hstack([units, units[:, i] * units[:, j], np.ones((len(units), 1))])
    found, curvature = np.linalg.lstsq(features, values - values.mean())[0], np.zeros(axes.shape)
    curvature[i, j] = found[len(axes) : -1]
    return values, (found[: len(axes)] + units @ (curvature + curvature.T)) @ axes.T
