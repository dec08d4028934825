"""Alternate short runs of L-BFGS with new automatic weights, until both come to rest."""

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate.gaussian_fitter import WEIGHT_TOLERANCE
from pymc_gvi.inference.refine.polish import MIN_DRAWS, first_draws, minimise

#: The most changes of the weights, and the most steps after each.
MAX_ROUNDS, STEPS = 20, 25
#: Within this many standard errors of the optimum, the weights hardly depend on q.
NEAR = 0.3


def weigh(fit: Fit, rng: np.random.Generator) -> Steps:
    if not fit.unsettled:
        return fit
    noise = fit.noise(rng, first_draws(fit) if fit.problem.family.overfits else MIN_DRAWS)
    distance = np.inf
    for _ in range(MAX_ROUNDS):
        fit, change = fit.reweighted(noise)
        if change < WEIGHT_TOLERANCE and distance < NEAR:
            return fit.but(unsettled=())
        fit, distance, _ = yield from minimise(fit, noise, STEPS)
    return fit
