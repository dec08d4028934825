"""Turn a model and the arguments of ``GVI``, ``fit`` and ``sample`` into a fit that can begin."""

import warnings
from typing import Any

import pymc as pm
from pymc.variational.approximations import FullRank, MeanField
from pymc.variational.opvi import Approximation

from pymc_gvi.api.bambi_models import CENTRED, hides_centring
from pymc_gvi.api.opvi import FamilyApproximation, gaussian_of, read_fit
from pymc_gvi.api.reading import problem_of
from pymc_gvi.errors import GVIError
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.request import Request


def prepare(model: Any, **choices: Any) -> Fit:
    """Check the choices against the model. Any that are left out come from ``family``'s own fit."""
    previous, request = choices.get("family"), Request()
    if not isinstance(previous, Approximation):
        return Fit.first(_problem(model, request.but(**choices)))
    if choices.get("start") is not None:
        raise GVIError("An Approximation passed as family is the start. Omit start.")
    earlier = read_fit(previous) if isinstance(previous, FamilyApproximation) else None
    own_model = earlier and (earlier.problem.partitions or earlier.graph.bambi)
    model = model or pm.Model.get_context(error_if_none=False) or own_model or previous.model
    if earlier:
        request = earlier.request.without_draws()
        choices = {name: x for name, x in choices.items() if not _is_left_out(name, x)}
    family = {MeanField: "meanfield", FullRank: "fullrank"}.get(type(previous), request.family)
    problem = _problem(model, request.but(**choices | {"family": family}))
    if earlier and earlier.graph.layout.shapes == problem.graph.layout.shapes:
        return earlier.leading_to(problem)
    return Fit(problem, gaussian_of(previous, problem), problem.target, is_warm=True)


def _is_left_out(name: str, value: Any) -> bool:
    default = getattr(Request, name, ...)
    return value is default or (isinstance(value, str) and value == default)


def _problem(model: Any, request: Request) -> Problem:
    problem = problem_of(model, request)
    if not problem.graph.bambi and hides_centring(problem.graph.model):
        warnings.warn(CENTRED, stacklevel=5)
    return problem
