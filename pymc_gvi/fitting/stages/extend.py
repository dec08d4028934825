"""Go on in the conditional family, if a Gaussian that was chosen automatically falls short."""

from collections.abc import Callable

import numpy as np

from pymc_gvi.fitting.fit import Fit, Steps
from pymc_gvi.objective.problem import log
from pymc_gvi.solvers.gaussian import Gaussian

#: The most parameters for which the second fit is cheap enough.
MAX_SIZE = 150


def extend(fit: Fit, rng: np.random.Generator, solve: Callable[..., Steps]) -> Steps:
    """``solve`` runs the stages that fit and judge a family."""
    # A gap of 0.1 nats in a few parameters can hide an sd that is a quarter too small.
    allowance = 0.05 + 0.005 * fit.problem.family.size + 0.1 * fit.problem.redescends
    if fit.problem.family.name != "fullrank" or not fit.verdict.gap > allowance:
        return fit
    problem = fit.problem.in_family("conditional")
    start = Gaussian.of(problem.family.pilot, *fit.problem.q.moments(fit.params))
    wider = yield from solve(fit.but(problem=problem, point=start), rng)
    if fit.verdict.converged and not wider.verdict.converged:
        return fit
    log.info("A Gaussian fell short, so the fit went on in the conditional family.")
    return wider
