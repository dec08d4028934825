"""Logistic regression as a PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from pymc_gvi.errors import check_number
from pymc_gvi.models.supervised import Training
from pymc_gvi.spreads import centres_and_sds

__all__ = ["logistic_regression"]


def logistic_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    scale: float = 2.5,
    standardize_binary: bool = False,
    skip_codes: bool = True,
) -> pm.Model:
    """Build a logistic regression with an intercept, for two classes or more.

    Parameters
    ----------
    X : array_like or DataFrame
        The raw inputs, with shape (rows, columns). A 1-D input is one column.
    y : array_like
        One label per row, which may be text.
    scale : float
        The sd of the Normal priors, on the coefficients of standardised columns.
    standardize_binary : bool
        By default a column with two values is divided by their difference, which keeps a rare
        category from having a vast prior (Gelman et al., 2008). True divides it by its sd.
    skip_codes : bool, default True
        Give values that lie far beyond the rest of their column, such as 9999 for a missing one,
        no say in the scales and the default priors. False builds the model of version 0.3.

    Returns
    -------
    pymc.Model
        With the data ``X``, and the Deterministics ``theta`` and ``intercept`` in raw units. For
        more than two classes they have the dimension ``label``. The observed ``y`` holds each
        row's position in ``model.coords["label"]``, the sorted labels.
    """
    check_number("scale", scale)
    return logistic_model(X, y, scale, standardize_binary, slice(None), skip_codes)


def logistic_model(
    X: Any, y: Any, scale: float, standardize_binary: bool, typical: Any, skip_codes: bool = True
) -> pm.Model:
    """The centres and scales come from the ``typical`` rows."""
    data = Training.of(X, y, "classification", skip_codes)
    centres, sds = centres_and_sds(data.rows[typical], skip_codes)
    if not standardize_binary:
        rows = data.typical
        low, high = rows.min(axis=0), rows.max(axis=0)
        sds = np.where(((rows == low) | (rows == high)).all(axis=0), high - low, sds)
    sds = np.where(sds > 0, sds, np.inf)
    dims = ("column", *data.outputs)
    with data.new_model({}) as model:
        slopes = pm.Normal("standard_theta", 0.0, scale, dims=dims)
        level = pm.Normal("standard_intercept", 0.0, scale, dims=data.outputs or None)
        theta = pm.Deterministic("theta", (slopes.T / sds).T, dims=dims)
        pm.Deterministic("intercept", level - centres @ theta, dims=data.outputs or None)
        data.observe_labels((data.inputs() - centres) / sds @ slopes + level)
    return model
