"""Turn draws into labelled ArviZ data."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.backends.arviz import find_constants

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.rewrites import substitute
from pymc_gvi.models.table import with_row_labels
from pymc_gvi.objective.data import LocalData
from pymc_gvi.objective.problem import Problem
from pymc_gvi.objective.target import Target

#: The most numbers that the returned draws may hold: 8 GB.
MAX_ELEMENTS = 1e9


def stored_names(
    graph: ModelGraph, var_names: Sequence[str] | None, draws: int, per_row: int = 0
) -> list[str]:
    """Return the free variables and the chosen Deterministics, or refuse if they are too large.

    ``per_row`` counts the other numbers that are stored for each draw.
    """
    model = graph.model
    free, derived = [rv.name for rv in model.free_RVs], [x.name for x in model.deterministics]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if unknown := [name for name in wanted if name not in free + derived]:
            raise GVIError(
                f"var_names has {quoted(unknown)}, but the free variables and Deterministics are "
                f"{quoted(free + derived)}."
            )
        derived = [name for name in derived if name in wanted]
    values = graph.observe(graph.express([model[name] for name in derived])) if derived else []
    sizes = {name: x.size for name, x in zip(derived, values, strict=True)}
    sizes |= {slot.name: slot.size for slot in graph.layout} | {"log_likelihood": per_row}
    if (total := draws * sum(sizes.values())) > MAX_ELEMENTS:
        raise GVIError(
            f"{draws} draws would take {8e-9 * total:.0f} GB, mostly for "
            f"{max(sizes, key=sizes.__getitem__)!r}; the limit is {8e-9 * MAX_ELEMENTS:.0f} GB. "
            "Ask for fewer draws, limit the Deterministics with var_names, or leave out "
            "log_likelihood."
        )
    return free + derived


def labelled(
    model: pm.Model, arrays: Mapping[str, np.ndarray], chains: int | None = None
) -> xr.Dataset:
    """Give arrays the model's dims and coords. With ``chains``, their first axis is the draws."""
    variables = {}
    coords: dict[str | None, np.ndarray] = {}
    for name, array in arrays.items():
        dims = []
        if chains:
            array = array.reshape(chains, len(array) // chains, *array.shape[1:])
            dims = ["chain", "draw"]
            coords |= {"chain": np.arange(chains), "draw": np.arange(array.shape[1])}
        named = model.named_vars_to_dims.get(name, ())
        for axis, length in enumerate(array.shape[len(dims) :]):
            dim = named[axis] if axis < len(named) else None
            labels = model.coords.get(dim)
            known = labels if labels is not None else coords.get(dim, range(length))
            if dim is None or len(known) != length:
                dim, labels = f"{name}_dim_{axis}", None
            coords[dim] = np.arange(length) if labels is None else _labels(labels)
            dims.append(dim)
        variables[name] = (dims, array)
    return xr.Dataset(variables, coords)


def entry_labels(variable: xr.DataArray) -> list[str]:
    """Label each entry of a variable as ArviZ does: ``a``, or ``a[north, slope]``."""
    axes = [map(str, variable[x].to_index()) for x in variable.dims if x not in ("chain", "draw")]
    name = str(variable.name)
    return [f"{name}[{', '.join(place)}]" for place in product(*axes)] if axes else [name]


def _labels(values: Sequence) -> np.ndarray:
    if all(isinstance(value, str | tuple) for value in values):
        return np.array([str(value) for value in values])
    return pd.Index(values).to_numpy()


def row_groups(problem: Problem, target: Target, thetas: np.ndarray) -> dict[str, xr.Dataset]:
    """Return the groups that hold the data, and how fully each row of it counted."""
    graph = problem.graph
    if not isinstance(target.data, LocalData):
        return {}
    observed = {name: np.atleast_1d(x.data) for name, x in graph.observations.items()}
    constants = {name: graph.data_of(graph.model[name]) for name in find_constants(graph.model)}
    groups = {
        "observed_data": labelled(graph.labels, observed),
        "constant_data": labelled(graph.labels, constants),
        "observation_weights": _weights(graph, target, thetas),
    }
    return {name: group.copy(deep=True) for name, group in groups.items() if group}


def _weights(graph: ModelGraph, target: Target, thetas: np.ndarray) -> xr.Dataset:
    count = int(np.clip(1e7 // (target.data.cost({}) + 1), 4, 1000))
    assert isinstance(target.data, LocalData)
    weights = target.data.row_weights(thetas[:: -(-len(thetas) // count)], {})
    arrays = {name: np.atleast_1d(weights[name].mean(axis=0)) for name in graph.observations}
    dataset = labelled(graph.labels, arrays)
    for name, array in arrays.items():
        if (labels := _observed_labels(graph, name)) is not None and labels.shape == array.shape:
            dataset = dataset.assign_coords({dataset[name].dims[0]: labels})
    for group in (x for x in target.groups if x.studies):
        assert group.studies
        found = group.studies.row_weights(thetas[:: -(-len(thetas) // count)], {})[group.name]
        for key, effect in zip(group.keys, group.groups.names, strict=True):
            dim, labels = _group_labels(graph, (key, effect), found.shape[1])
            dataset[key] = xr.DataArray(found.mean(axis=0), {dim: labels}, dim)
    return with_row_labels(dataset, graph.model)


def _group_labels(graph: ModelGraph, names: Sequence[str], count: int) -> tuple[str, np.ndarray]:
    """Return the dimension of the groups, from the first of these variables that names it."""
    model = graph.labels
    for dim in (x for name in names for x in model.named_vars_to_dims.get(name, ())):
        if len(model.coords.get(dim) or ()) == count:
            return dim, _labels(model.coords[dim])
    return f"{names[0]}_dim_0", np.arange(count)


def _observed_labels(graph: ModelGraph, name: str) -> np.ndarray | None:
    """Return the labels of the rows that are present, for a variable that has missing ones."""
    model, whole = graph.model, name.removesuffix("_observed")
    if whole == name or f"{whole}_unobserved" not in model.named_vars or model[whole].ndim != 1:
        return None
    present, missing = model[name], model[f"{whole}_unobserved"]
    marks = {x: pt.full(x.shape, int(x is present), dtype=x.dtype) for x in (present, missing)}
    (mask,) = graph.observe(graph.express(substitute([model[whole]], marks)))
    rows = labelled(graph.labels, {whole: mask})[whole]
    return rows[rows.dims[0]].to_numpy()[mask == 1]


def pointwise_groups(
    graph: ModelGraph, target: Target, thetas: np.ndarray, chains: int
) -> dict[str, xr.Dataset]:
    """Return each row's log likelihood, and its unweighted loss, at each full draw."""
    assert isinstance(target.data, LocalData)
    logps, losses = {}, {}
    for name in graph.observations:
        logps[name], losses[name] = (
            x if x.ndim > 1 else x[:, None]
            for x in target.data.terms[name].pointwise(
                ["logp", "loss"], thetas, target.powers[name]
            )
        )
    return {
        "log_likelihood": labelled(graph.labels, logps, chains),
        "loss": labelled(graph.labels, losses, chains),
    }
