"""Compare the variables and data of a fit by any method with those of a model."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.table import learnt_from
from pymc_gvi.workflow.draws import posterior_of


def spare_variables(idata: ArviZData, model: pm.Model) -> list[str]:
    """Return the variables of a posterior that the model knows nothing of."""
    # Transformed values say nothing more, and imputed ones are absent from a model of new rows.
    names = (str(x) for x in posterior_of(idata).data_vars if x not in model.named_vars)
    return [name for name in names if not name.endswith(("__", "_unobserved"))]


def changed_data(idata: ArviZData, model: pm.Model) -> list[str]:
    """Return the observed variables and containers for which the fit stored other values."""
    groups, graph = from_arviz(idata), ModelGraph(model)
    held = {"constant_data": {x.name: x for x in model.data_vars}}
    # Of a minibatch model, PyMC stores one batch.
    if "variational" in groups or not graph.batch_size:
        held["observed_data"] = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    return [
        name
        for group, variables in held.items()
        for name, x in variables.items()
        if name in groups.get(group, ()) and not _is_same(groups[group][name], graph.data_of(x))
    ]


def check_same_rows(idata: ArviZData, model: pm.Model) -> None:
    """Refuse rows in another order, which give the same posterior but other labels."""
    if changed := changed_data(idata, model):
        raise GVIError(
            f"The model's {quoted(changed)} is not what this fit saw, or is in another order. Pass "
            "the model that was fitted, with its data."
        )


def check_same_scaling(idata: ArviZData, model: pm.Model) -> None:
    """Refuse a factory's model that took its centres and scales from other rows than the fit."""
    if (rows := learnt_from(model)) is None:
        return
    changed = changed_data(idata, model)
    # pm.set_data replaces the rows, but not what was learnt from them.
    if "X" in changed and _is_same(from_arviz(idata)["constant_data"]["X"], rows):
        changed.remove("X")
    if changed:
        raise GVIError(
            f"This model was built on another {changed[0]!r} than the fit saw, so it may centre "
            "and scale differently. Pass the model that was fitted, and the new rows as data: "
            "gvi.predict(idata, model, {'X': new_rows})."
        )


def _is_same(stored: xr.DataArray, held: np.ndarray) -> bool:
    return np.array_equal(np.atleast_1d(stored), np.atleast_1d(held), equal_nan=True)
