"""Minimise the objective by Adam, on fresh draws at every step."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from pymc_gvi.families.base import Params
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.numerics.solvers.adam import Schedule, adam

#: Steps are in standard errors, so one schedule serves any units.
SCHEDULE = Schedule(rate=0.2, final_rate=0.01, epoch=50, gain=0.05, accelerates=True)
MAX_EPOCHS = 400
#: The draws for each step, which the score gradient's control variate needs, and the fixed draws
#: that measure progress.
STEP_DRAWS, FIXED_DRAWS = 128, 256
#: The log ratio within which an automatic weight has settled, under noisy steps.
WEIGHT_TOLERANCE = 0.1

Estimate = Callable[[Fit, Params], tuple[float, np.ndarray]]


def descend(fit: Fit, rng: np.random.Generator) -> Steps:

    def estimate(fit: Fit, params: Params) -> tuple[float, np.ndarray]:
        return fit.objective.whitened(params, step_noise(fit, rng))

    return run_adam(fit, estimate, fit.problem.q.move, SCHEDULE, fit.noise(rng, FIXED_DRAWS))


def step_noise(fit: Fit, rng: np.random.Generator) -> np.ndarray:
    pattern = fit.problem.family.noise
    return pattern.noise(rng, max(2 * pattern.min_draws, STEP_DRAWS))


def run_adam(
    fit: Fit,
    estimate: Estimate,
    move: Callable[[Params, np.ndarray], Params],
    schedule: Schedule,
    fixed: np.ndarray,
) -> Steps:
    """Yield the fit after each epoch, and bring the automatic weights up to date in between."""
    fit, change = fit.reweighted(fixed)[0].but(is_located=True), 0.0
    # Both functions read the latest fit, for its weights.
    epochs = adam(
        lambda params: estimate(fit, params),
        move,
        lambda params: fit.objective.value(params, fixed),
        fit.params,
        schedule,
    )
    for params, value, is_done in islice(epochs, MAX_EPOCHS):
        fit = fit.but(point=params, is_optimal=is_done)
        if np.isfinite(value):
            yield (fit := fit.stepped(params, value))
        if not (is_done and change < WEIGHT_TOLERANCE):
            fit, change = fit.reweighted(fixed)
    return fit.but(unsettled=tuple(fit.target.automatic) if change > WEIGHT_TOLERANCE else ())
