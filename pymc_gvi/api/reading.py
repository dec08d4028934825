"""Read any kind of model as a graph."""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from pymc_gvi.api.bambi_models import is_bambi, pymc_model
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.partitioned import Partitioned, head_model


def read_model(
    model: pm.Model | Partitioned | None, start: Mapping[str, Any] | None = None
) -> tuple[ModelGraph, Partitioned | None]:
    """Return the graph of the model, which for a partitioned one holds only its first rows."""
    if not isinstance(model, Partitioned):
        graph = ModelGraph(pymc_model(model), start)
        graph.bambi = model if is_bambi(model) else None
        return graph, None
    return ModelGraph(head_model(model), start), model
