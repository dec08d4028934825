"""Hand a fit to a model builder of pymc-marketing or pymc-extras, as if its own ``fit`` had run."""

import warnings
from inspect import signature
from typing import Any
from unittest import mock

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError


def is_builder(model: Any) -> bool:
    return any(x.__name__ == "ModelBuilder" for x in type(model).__mro__)


def built_model(builder: Any) -> pm.Model:
    if not isinstance(model := getattr(builder, "model", None), pm.Model):
        raise GVIError(
            f"This {type(builder).__name__} has no model yet. Call its build_model with your data."
        )
    return model


def handed_over(builder: Any, idata: ArviZData) -> ArviZData:
    """Run the builder's own ``fit``, which stores what it needs, with these draws for NUTS's."""
    parameters = signature(builder.fit).parameters
    arguments = _data_of(builder) if "X" in parameters else []
    if any(x is None for x in arguments) or vars(builder).get("data", ...) is None:
        warnings.warn(
            f"This {type(builder).__name__} kept none of its data, so a file that it saves cannot "
            "be loaded. If you need one, call its own fit inside `with gvi.as_sampler():`.",
            stacklevel=4,
        )
        builder.idata, builder.is_fitted_ = builder.set_idata_attrs(idata), True
        return builder.idata
    if "method" in parameters:  # pymc-marketing
        with mock.patch.object(builder, "_fit_mcmc", return_value=idata):
            return builder.fit(*arguments, method="mcmc")
    with mock.patch.object(builder, "sample_model", return_value=builder.set_idata_attrs(idata)):
        return builder.fit(*arguments)


def _data_of(builder: Any) -> list[Any]:
    """Return X and y. A media mix keeps its target sorted, so that is matched by its labels."""
    X, held = getattr(builder, "X", None), getattr(builder, "xarray_dataset", {})
    if "_target" not in held:
        return [X, getattr(builder, "y", None)]
    target = held["_target"].rename(builder.output_var)
    if not isinstance(X, pd.DataFrame):
        return [X, target]
    labels = {"date": pd.to_datetime(X[builder.date_column])} | {x: X[x] for x in builder.dims}
    rows = target.sel({dim: xr.DataArray(x.to_numpy()) for dim, x in labels.items()})
    return [X, pd.Series(rows.to_numpy(), X.index, name=builder.output_var)]
