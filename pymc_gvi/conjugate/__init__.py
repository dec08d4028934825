"""Exact Bayesian linear regression, and three ways to set its hyperparameters.

Everything here takes X as the design matrix itself, and adds no intercept. To build one from raw
columns, see :mod:`pymc_gvi.features`.
"""

from pymc_gvi.conjugate.baseline import maximum_likelihood
from pymc_gvi.conjugate.empirical import empirical_bayes
from pymc_gvi.conjugate.full import full_bayes
from pymc_gvi.conjugate.linear import GaussianLinear, NormalInverseGamma
from pymc_gvi.conjugate.validation import cross_validate

__all__ = [
    "GaussianLinear",
    "NormalInverseGamma",
    "cross_validate",
    "empirical_bayes",
    "full_bayes",
    "maximum_likelihood",
]
