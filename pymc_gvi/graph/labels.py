"""Give arrays the dims and coords of a model's variables, rows and groups."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gvi.compat import bambi_rows
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.table import with_row_labels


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


def on_own_scale(graph: ModelGraph, thetas: np.ndarray) -> dict[str, np.ndarray]:
    """Return each continuous variable at each draw, with its entries in a row."""
    names = [slot.name for slot in graph.layout.continuous if slot.size]
    draws = graph.draws(names, graph.with_start_state(thetas))
    return {name: x.reshape(len(x), -1) for name, x in draws.items()}


def entry_labels(variable: xr.DataArray) -> list[str]:
    """Label each entry of a variable as ArviZ does: ``a``, or ``a[north, slope]``."""
    axes = [map(str, variable[x].to_index()) for x in variable.dims if x not in ("chain", "draw")]
    name = str(variable.name)
    return [f"{name}[{', '.join(place)}]" for place in product(*axes)] if axes else [name]


def _labels(values: Sequence) -> np.ndarray:
    # As NumPy and so PyMC do, one piece of text makes all the labels text.
    if any(isinstance(value, str | tuple) for value in values):
        return np.array([str(value) for value in values])
    return pd.Index(values).to_numpy()


def by_row(graph: ModelGraph, arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Label arrays that have an entry for each row of an observed variable."""
    dataset = labelled(graph.labels, arrays)
    for name, array in arrays.items():
        is_present = graph.present_rows(name)
        if is_present is not None and array.shape == (is_present.sum(),):
            whole = name.removesuffix("_observed")
            (labels,) = labelled(graph.labels, {whole: is_present}).coords.values()
            dataset = dataset.assign_coords({dataset[name].dims[0]: labels.to_numpy()[is_present]})
    if graph.bambi and "__obs__" in dataset.dims:
        dataset = dataset.assign_coords(__obs__=_labels(bambi_rows(graph.bambi).index))
    return with_row_labels(dataset, graph.model)


def by_group(graph: ModelGraph, names: Sequence[str], array: np.ndarray) -> xr.DataArray:
    """Label an entry for each group, by the first of these variables that names the groups."""
    model = graph.labels
    dim, labels = f"{names[0]}_dim_0", np.arange(len(array))
    for named in (x for name in names for x in model.named_vars_to_dims.get(name, ())):
        if len(model.coords.get(named) or ()) == len(array):
            dim, labels = named, _labels(model.coords[named])
            break
    return xr.DataArray(array, {dim: labels}, dim, names[0])
