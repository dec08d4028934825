"""Plots of fits and of the workflow's results. Each takes and returns Matplotlib axes."""

from pymc_gvi.plots.diagnostics import convergence, influence, observation_weights
from pymc_gvi.plots.estimates import forest, posterior, predictive
from pymc_gvi.plots.settings import sweep, tuning

__all__ = [
    "convergence",
    "forest",
    "influence",
    "observation_weights",
    "posterior",
    "predictive",
    "sweep",
    "tuning",
]
