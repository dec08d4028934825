"""Read any kind of model."""

from collections.abc import Sequence
from typing import Any

from pymc_gvi.api.bambi_codes import as_given, far_rows_of, without_codes
from pymc_gvi.api.bambi_models import is_bambi, pymc_model
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.partitioned import Partitioned, head_model
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.request import Request, parts_of
from pymc_gvi.inference.runtime import fit_settings, preparing


def read_model(
    model: Any, request: Request, skips_codes: bool | None = None, order: Sequence[str] = ()
) -> tuple[ModelGraph, Partitioned | None]:
    """Return the graph of the model, which for a partitioned one holds only its first rows.

    A Bambi model ``skips_codes`` if a saved fit says so, or else if its loss bounds leverage.
    """
    if isinstance(model, Partitioned):
        if request.sample_weight is not None:
            raise GVIError("A Partitioned model takes no sample_weight. Fit the rows in memory.")
        return ModelGraph(head_model(model), request.start), model
    if is_bambi(model):
        is_robust = any(x.is_tailored for x in parts_of(request.loss))
        skips_codes = is_robust if skips_codes is None else skips_codes
        model = without_codes(model) if skips_codes else as_given(model)
    weights = request.sample_weight, request.has_survey_weights
    graph = ModelGraph(pymc_model(model), request.start, *weights, order)
    if is_bambi(model):
        graph.bambi, graph.far = model, far_rows_of(model, graph)
    return graph, None


@preparing()
@fit_settings()
def problem_of(model: Any, request: Request) -> Problem:
    graph, partitions = read_model(model, request)
    return Problem.of(graph, request, partitions)


def changed(problem: Problem, request: Request) -> Problem:
    """Return a problem under another loss or divergence."""
    # A Bambi model may have been built again without its codes, which the log loss has to see.
    is_rebuilt = as_given(bambi := problem.graph.bambi) is not bambi
    return problem_of(bambi, request) if is_rebuilt else problem.changed(request)
