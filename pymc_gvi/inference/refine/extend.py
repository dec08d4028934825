"""Go on in another family, if the one that was chosen automatically falls short."""

from collections.abc import Callable

import numpy as np

from pymc_gvi.errors import log
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: The most parameters for which the second fit is cheap enough.
MAX_SIZE = 150


def extend(fit: Fit, rng: np.random.Generator, solve: Callable[..., Steps]) -> Steps:
    """``solve`` runs the stages that fit and judge a family."""
    if fit.problem.family.name != "fullrank" or fit.verdict.is_right or fit.verdict.warnings:
        return fit
    problem = fit.problem.in_family("conditional")
    start = Gaussian.of(problem.family.pilot, *fit.problem.q.moments(fit.params))
    wider = yield from solve(fit.but(problem=problem, point=start), rng)
    if fit.verdict.converged and not wider.verdict.converged:
        return fit
    log.info("A Gaussian fell short, so the fit went on in the conditional family.")
    return wider


def retreat(fit: Fit, rng: np.random.Generator, solve: Callable[..., Steps]) -> Steps:
    """Begin again in another family if the sparse one failed. ``solve`` runs a whole plan."""
    if fit.is_optimal:
        return fit
    problem = fit.problem.without_series()
    log.info(f"The sparse family failed, so the fit began again in the {problem.family.name} one.")
    return (yield from solve(Fit.first(problem).but(history=fit.history), rng))
