"""Read any kind of model."""

from typing import Any

from pymc_gvi.api.bambi_models import is_bambi, pymc_model
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.partitioned import Partitioned, head_model
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.request import Request
from pymc_gvi.inference.runtime import fit_settings, untimed


def read_model(model: Any, request: Request) -> tuple[ModelGraph, Partitioned | None]:
    """Return the graph of the model, which for a partitioned one holds only its first rows."""
    if not isinstance(model, Partitioned):
        weights = request.sample_weight, request.has_survey_weights
        graph = ModelGraph(pymc_model(model), request.start, *weights)
        graph.bambi = model if is_bambi(model) else None
        return graph, None
    if request.sample_weight is not None:
        raise GVIError("A Partitioned model takes no sample_weight. Fit the rows in memory.")
    return ModelGraph(head_model(model), request.start), model


@untimed()
@fit_settings()
def problem_of(model: Any, request: Request) -> Problem:
    graph, partitions = read_model(model, request)
    return Problem.of(graph, request, partitions)
