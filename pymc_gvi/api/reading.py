"""Read any kind of model as a graph."""

from collections.abc import Mapping
from typing import Any

from pymc_gvi.api.bambi_models import is_bambi, pymc_model
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.partitioned import Partitioned, head_model


def read_model(
    model: Any,
    start: Mapping[str, Any] | None = None,
    sample_weight: Any = None,
    is_survey: bool = False,
) -> tuple[ModelGraph, Partitioned | None]:
    """Return the graph of the model, which for a partitioned one holds only its first rows."""
    if not isinstance(model, Partitioned):
        graph = ModelGraph(pymc_model(model), start, sample_weight, is_survey)
        graph.bambi = model if is_bambi(model) else None
        return graph, None
    if sample_weight is not None:
        raise GVIError("A Partitioned model takes no sample_weight. Fit the rows in memory.")
    return ModelGraph(head_model(model), start), model
