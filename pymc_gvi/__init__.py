"""Generalized Variational Inference for PyMC."""

from pymc_gvi.errors import ConvergenceWarning, GVIError

__version__ = "0.1.0"

__all__ = ["ConvergenceWarning", "GVIError"]
