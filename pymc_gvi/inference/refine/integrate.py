"""Fit the sparse family: a Gaussian for the hyperparameters, with the rest integrated out."""

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate.sparse_fitter import fitter_for
from pymc_gvi.inference.runtime import relayed


def integrate(fit: Fit, rng: np.random.Generator) -> Steps:
    """The search has done this already, unless the fit is going on from where it was left."""
    descent = fitter_for(fit.problem, rng).anchored(fit.target, fit.gaussian())
    found = yield from relayed(descent, lambda _: None)
    unsettled = () if found.settled else fit.unsettled
    fit = fit.but(point=found.q, target=found.target)
    return fit.but(is_optimal=found.settled, unsettled=unsettled)
