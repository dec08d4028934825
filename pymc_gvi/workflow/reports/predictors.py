"""The columns by which a reader knows a row: its predictors and its group."""

from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph import ancestors

from pymc_gvi.compat import GATHER_OPS, bambi_rows
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.numerics.execute.inspection import is_op


def predictors_of(graph: ModelGraph, name: str) -> pd.DataFrame:
    """Return those of Bambi's frame, or else a variable's groups and ``pm.Data``."""
    observation, model = graph.observations[name], graph.model
    if graph.bambi:
        return bambi_rows(graph.bambi).drop(columns=name, errors="ignore")
    used, size = list(ancestors([model[name]], model.free_RVs)), observation.weights.size
    columns: dict[Any, Any] = {}
    for node in (x.owner for x in used if is_op(x, GATHER_OPS)):
        source, index = node.inputs[:2]
        dim = next(iter(model.named_vars_to_dims.get(source.name, ())), None)
        if model.coords.get(dim) and getattr(index, "dtype", "").startswith("int"):
            places = graph.at_start(index)
            if places.shape == (size,):
                columns[dim] = np.array(model.coords[dim], object)[places]
                used = [x for x in used if x is not index]
    for container in (x for x in model.data_vars if x in used):
        values = labelled(graph.labels, {container.name: graph.data_of(container)})[container.name]
        if values.shape[:1] == (size,) and values.ndim < 3:
            labels = values[values.dims[1]].to_index() if values.ndim == 2 else [container.name]
            columns |= zip(labels, values.to_numpy().reshape(size, -1).T, strict=True)
    return pd.DataFrame(columns)
