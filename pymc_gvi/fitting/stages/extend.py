"""Go on in the conditional family, if a Gaussian that was chosen automatically falls short."""

from collections.abc import Callable

import numpy as np

from pymc_gvi.errors import log
from pymc_gvi.fitting.fit import Fit, Steps
from pymc_gvi.solvers.gaussian import Gaussian

#: The most parameters for which the second fit is cheap enough.
MAX_SIZE = 150


def extend(
    fit: Fit, rng: np.random.Generator, solve: Callable[..., Steps], is_corrected: bool
) -> Steps:
    """``solve`` runs the stages that fit and judge a family."""
    # Chains correct a Gaussian that is near in less time than a second family takes.
    suffices = fit.verdict.is_near if is_corrected else fit.verdict.is_right
    if fit.problem.family.name != "fullrank" or suffices or fit.verdict.warnings:
        return fit
    problem = fit.problem.in_family("conditional")
    start = Gaussian.of(problem.family.pilot, *fit.problem.q.moments(fit.params))
    wider = yield from solve(fit.but(problem=problem, point=start), rng)
    if fit.verdict.converged and not wider.verdict.converged:
        return fit
    log.info("A Gaussian fell short, so the fit went on in the conditional family.")
    return wider
