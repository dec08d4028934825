"""Predictions for new data, from a copy of the model's graph."""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.util import RandomState
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import Subtensor

from pymc_gvi import compat
from pymc_gvi.api.storage.groups import MAX_ELEMENTS
from pymc_gvi.compat import ArviZData, as_generator
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.distributions import CUSTOM
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.table import with_row_labels
from pymc_gvi.inputs import as_pandas
from pymc_gvi.numerics.execute.inspection import by_value, is_op
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import split_checks
from pymc_gvi.workflow.draws import Names, select, stacked
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.forward import Forward
from pymc_gvi.workflow.new_data import NewData
from pymc_gvi.workflow.odd_rows import with_outliers
from pymc_gvi.workflow.ties import check_ties


def predict(
    idata: ArviZData,
    model: pm.Model | None = None,
    data: Mapping[str, Any] | pd.DataFrame | None = None,
    *,
    coords: Mapping[str, Sequence] | None = None,
    var_names: Names = None,
    include_outliers: bool = False,
    random_seed: RandomState = None,
) -> ArviZData:
    """Draw from the posterior predictive at new data. The model and the fit are left unchanged.

    Parameters
    ----------
    idata
        A fit by any method.
    model
        The model that was fitted. By default, the model in context. As in
        ``pm.sample_posterior_predictive``, any model with the same free variables is run forward.
        A free variable that the fit lacks, such as a forecast's ``pm.AR``, is drawn given the rest.
    data
        New values by ``pm.Data`` name; containers that are left out keep theirs. The columns of a
        data frame are matched by name. No values are needed for the observed variables. Without
        ``data``, every fitted row is predicted, also after a minibatch fit.
    coords
        New labels by dimension. A group whose label was fitted keeps its posterior, and one with a
        new label is drawn from the population. All group indices refer to these labels, and a new
        one that is negative or too large is refused. A time series goes on from its fitted end
        through the new labels, and an observed one keeps its data at the fitted labels.
    var_names
        The variables and Deterministics to return, by default the observed variables.
    include_outliers
        A robust fit predicts the rows that it counted. If odd ones will come again, this moves as
        large a share of the draws as was discounted, and by as much.
    random_seed
        The same seed gives the same draws.

    Returns
    -------
    ArviZ data
        ``predictions`` has one draw for each posterior draw, and ``predictions_constant_data``
        has the new data.

    Warns
    -----
    UserWarning
        If the posterior has variables that the model lacks, or the model combines rows of data
        that were replaced.
    """
    if isinstance(model, Mapping | pd.DataFrame):
        raise GVIError("The model comes before the new data: gvi.predict(idata, model, data).")
    fitted = Fitted(idata, model)
    if fitted.bambi and (data is not None or coords):
        raise GVIError("Bambi makes the design for new rows. Call model.predict(idata, data=...).")
    forward = forward_to(fitted, data, coords, {})
    return predicted(fitted, forward, var_names, random_seed, include_outliers)


def forward_to(
    fitted: Fitted, data: Any, coords: Mapping[str, Sequence] | None, rows: Mapping[str, int]
) -> Forward:
    """Check the new data. ``rows`` has their number for the variables where no input sets it."""
    data = as_pandas(data)
    if not isinstance(data, Mapping | pd.DataFrame | None):
        raise GVIError(
            f"data must be a dict by pm.Data name, such as {{'X': new_rows}}, got "
            f"{type(data).__name__}."
        )
    fitted.check_scaling()
    new = NewData(fitted.graph.model, {} if data is None else dict(data.items()), coords or {})
    new.rows = rows
    return Forward(fitted, new)


def predicted(
    fitted: Fitted,
    forward: Forward,
    var_names: Names,
    random_seed: RandomState,
    include_outliers: bool = False,
) -> ArviZData:
    """Do the work of :func:`predict`."""
    as_given, posterior = fitted.reported, fitted.posterior
    model, new = fitted.graph.model, forward.new
    if var_names is None and not model.observed_RVs:
        raise GVIError("The model has no observed variable to predict. Pass var_names.")
    default = forward.responses
    known = [x.name for x in (*model.basic_RVs, *model.deterministics)]
    names = select(default if var_names is None else var_names, known)

    try:
        graphs = forward.build([model[name] for name in names])
        _check_indices(graphs, forward)
        _check_parameters(names, graphs, forward)
        _check_size(names, graphs, forward)
        check_ties(fitted, new, names)
        rng = as_generator(random_seed)
        arrays = dict(zip(names, simulate(graphs, forward.given, rng), strict=True))
    except GVIError:
        raise
    except NotImplementedError as error:
        raise GVIError(
            f"One of {quoted(names)} cannot be drawn from ({error}). Give its CustomDist a random "
            "function, or leave it out of var_names."
        ) from error
    except (ValueError, IndexError, TypeError, AssertionError) as error:
        raise GVIError(
            f"{quoted(names)} cannot be computed from the new data ({str(error).splitlines()[0]}). "
            "Hold every input that has an entry per row in pm.Data, and pass new values for each. "
            "A mixture also needs the shape= of its mean."
        ) from error

    if as_given.attrs.get("modeling_interface") == "bambi":  # which has its own intercepts
        arrays |= {x: stacked(as_given[x]) for x in arrays if x in as_given and x not in default}
    arrays = with_outliers(arrays, fitted, forward, rng) if include_outliers else arrays
    if spare := fitted.spare_variables:
        warnings.warn(
            f"The fit has {quoted(spare)}, which the model lacks, so they have no part in these "
            "predictions. Pass the model that was fitted, unless they were added afterwards.",
            stacklevel=3,
        )
    labels = copy(fitted.graph.labels)
    labels.coords = {**model.coords, **new.coords}
    predictions = labelled(labels, arrays, posterior.sizes["chain"])
    if not new.coords:
        predictions = with_row_labels(predictions, model)
    groups = {"predictions": predictions.assign_coords(chain=posterior.chain, draw=posterior.draw)}
    if new.values:
        groups["predictions_constant_data"] = labelled(labels, new.values)
    return compat.to_arviz(groups)


def _check_size(names: list[str], graphs: list[Variable], forward: Forward) -> None:
    first = {variable: draws[:1] for variable, draws in forward.given.items()}
    size = sum(x.size for x in simulate(graphs, first))
    if size * (draws := len(next(iter(forward.given.values())))) > MAX_ELEMENTS:
        raise GVIError(
            f"{draws} draws of {quoted(names)} would take {8e-9 * size * draws:.0f} GB; the limit "
            f"is {8e-9 * MAX_ELEMENTS:.0f} GB. Predict the rows in parts, or pass fewer draws, as "
            "in idata.isel(draw=slice(100))."
        )


def _check_parameters(names: list[str], graphs: list[Variable], forward: Forward) -> None:
    """Some samplers give a number where there is no distribution, as for a negative rate."""
    for name, graph in zip(names, graphs, strict=True) if forward.new.values else ():
        draws = (x for x in ancestors([graph]) if is_op(x, RandomVariable) and x.index)
        rvs = [x for x in draws if not is_op(x, CUSTOM)]
        logps = [pm.logp(x, pt.ones_like(x), warn_rvs=False) for x in rvs]
        if not (conditions := split_checks(logps)[1]):
            continue
        checks = simulate([x.all() for x in conditions], forward.given)
        message = (
            f"At the new data, the parameters of {name!r} are out of range in "
            f"{(share := 1 - np.all(checks, axis=0).mean()):.1%} of the draws, as a negative rate "
            "is. Stay nearer to the fitted data, or use a link such as exp."
        )
        if share > 0.5:
            raise GVIError(message)
        if share:
            warnings.warn(message, stacklevel=4)


def _check_indices(graphs: list[Variable], forward: Forward) -> None:
    """Refuse a new index that is out of range, and an old one into groups that have moved."""
    for node in toposort(graphs):
        if not isinstance(node.op, (Subtensor, *compat.GATHER_OPS)):
            continue
        axis = 0
        for entry in compat.index_of(node.op, node.inputs[1:]):
            dtype = str(getattr(getattr(entry, "type", None), "dtype", ""))
            if "int" in dtype:
                _check_index(node.inputs[0], entry, axis, forward)
            is_new_axis = entry is None or entry is pt.NoneConst
            axis += entry.ndim if dtype == "bool" else not is_new_axis


def _check_index(source: Variable, index: Variable, axis: int, forward: Forward) -> None:
    used, sources = by_value([index]), by_value([source])
    names = [name for name, x in forward.constants.items() if x in used]
    moved = [dim for x, dim in forward.moved if x in sources and index.type.ndim]
    if not names and not moved:
        return
    first = {variable: draws[:1] for variable, draws in forward.given.items()}
    (array,), (places,) = simulate([source, pt.as_tensor(index)], first)
    if names:
        _check_range(names, np.asarray(places), array.shape[axis])
    elif stale := [dim for dim in moved if len(forward.new.coords[dim]) == array.shape[axis]]:
        raise GVIError(
            f"coords moves fitted labels of {stale[0]!r}, but the rows keep their old group index, "
            "which would point to other groups. Put new labels after the fitted ones, or pass "
            "a new index in data."
        )


def _check_range(names: list[str], index: np.ndarray, size: int) -> None:
    if unseen := np.unique(index[(index < 0) | (index >= size)]).tolist():
        raise GVIError(
            f"{quoted(names)} points to the unseen groups {unseen[:10]}, where the groups run from "
            f"0 to {size - 1}. To draw a new group from the population, add its label with "
            "coords={dimension: [*fitted_labels, new_label]}, and index it by its position."
        )
