"""Factories for plain PyMC models, which NUTS, ADVI and GVI can all fit."""

from pymc_gvi.models.gaussian_process import sparse_gp
from pymc_gvi.models.linear import hierarchical_regression, linear_regression, nig_regression
from pymc_gvi.models.logistic import logistic_regression
from pymc_gvi.models.network import neural_network

__all__ = [
    "hierarchical_regression",
    "linear_regression",
    "logistic_regression",
    "neural_network",
    "nig_regression",
    "sparse_gp",
]
