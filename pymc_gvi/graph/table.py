"""The data ``X`` that every factory's model holds, and what it remembers of its first rows."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph import Variable


def model_with_table(
    rows: np.ndarray, index: pd.Index | None, coords: dict[str, Any], *, learns: bool
) -> pm.Model:
    """Return a model that holds only the data ``X``.

    ``learns`` says whether the rest of the model will take centres or scales from these rows.
    """
    # model=None keeps the variables out of any model whose context is open.
    with pm.Model(coords=coords, model=None) as model:
        X = pm.Data("X", rows, dims=("row", "column"))
    if learns:
        X.tag.learnt_from = X.get_value(borrow=True)
    # As coords, the labels would stop pm.set_data from taking another number of rows.
    if index is not None:
        X.tag.labelled_rows = X.get_value(borrow=True), index
    return model


def mean_of_rows(mean: Variable) -> Variable:
    """Add the Deterministic ``mu``. Its draws are so many that GVI stores them on request."""
    mu = pm.Deterministic("mu", mean, dims="row")
    mu.tag.is_on_request = True
    return mu


def learnt_from(model: pm.Model) -> np.ndarray | None:
    """Return the rows that a factory took the model's centres and scales from, if it did."""
    return getattr(model["X"].tag, "learnt_from", None) if "X" in model.named_vars else None


def labelled_rows(model: pm.Model | None) -> pd.Index | None:
    """Return the index of the data frame that a factory was given, while its model holds that."""
    X = None if model is None else model.named_vars.get("X")
    if X is None or not hasattr(X.tag, "labelled_rows"):
        return None
    rows, index = X.tag.labelled_rows
    return index if np.array_equal(rows, X.get_value(borrow=True)) else None


def with_row_labels(dataset: xr.Dataset, model: pm.Model | None) -> xr.Dataset:
    if "row" not in dataset.dims or (index := labelled_rows(model)) is None:
        return dataset
    labels = np.asarray(index)
    # netCDF holds numbers, text and plain dates only.
    labels = np.array([str(x) for x in labels]) if labels.dtype == object else labels
    return dataset.assign_coords(row=labels)
