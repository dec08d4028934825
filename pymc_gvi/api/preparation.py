"""Turn the arguments of ``GVI``, ``fit`` and ``sample`` into a plan that is ready to run."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import pymc as pm
from pymc.util import RandomState
from pymc.variational.approximations import FullRank, MeanField
from pymc.variational.opvi import Approximation

from pymc_gvi.api.bambi_models import CENTRED, hides_centring
from pymc_gvi.api.opvi import FamilyApproximation, gaussian_of, read_fit
from pymc_gvi.api.reading import read_model
from pymc_gvi.compat import as_generator
from pymc_gvi.divergences import KL
from pymc_gvi.errors import GVIError, check_count, quoted
from pymc_gvi.families import Family
from pymc_gvi.inference.draw.request import Checks
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.start import continuing
from pymc_gvi.inference.objective.choices import DivergenceChoice, Labels, LossChoice, check_kinds
from pymc_gvi.inference.objective.family_choice import options_of
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.plan import Search
from pymc_gvi.inference.run import Run
from pymc_gvi.inference.runtime import fit_settings, untimed
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.solvers.gaussian import Gaussian

# Compared by identity, to tell a choice that was left out from one that was made.
DEFAULT_LOSS, DEFAULT_DIVERGENCE = LogLoss(), KL()


@dataclass(frozen=True)
class Choices:
    """The arguments of :class:`~pymc_gvi.GVI`, which documents them."""

    loss: LossChoice = DEFAULT_LOSS
    divergence: DivergenceChoice = DEFAULT_DIVERGENCE
    family: str | Family | Approximation = "auto"
    gradient: str = "auto"
    potentials: Labels | None = None
    starts: int | str = "auto"
    start: Mapping[str, Any] | None = None
    backend: str = "auto"
    solver: str = "auto"
    model: pm.Model | Partitioned | None = None
    random_seed: RandomState = None
    sample_weight: Any = None
    is_survey: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Choices":
        known = [x.name for x in fields(cls)]
        if unknown := [name for name in keywords if name not in known]:
            raise GVIError(
                f"GVI has no argument {quoted(unknown)}. Its arguments are {quoted(known)}, where "
                "start holds initial values. It needs no tuning and no step count, though "
                "GVI(...).fit(n) caps the steps."
            )
        return cls(**keywords)


@untimed()
@fit_settings()
def prepare(choices: Choices, checks: Checks = "always") -> Run:
    """Check the choices against the model, and make the plan."""
    if choices.starts != "auto":
        check_count("starts, unless 'auto',", choices.starts)
    previous = choices.family if isinstance(choices.family, Approximation) else None
    if previous is not None and (choices.start is not None or choices.starts not in ("auto", 1)):
        raise GVIError("An Approximation passed as family is the one start. Omit start and starts.")
    earlier = read_fit(previous) if isinstance(previous, FamilyApproximation) else None
    problem = _problem(choices, previous, earlier)
    has_one_start = problem.without_gradient or problem.structure.is_network
    if choices.starts not in ("auto", 1) and has_one_start:
        raise GVIError(
            "A network, or a loss with no gradient, is fitted from one start. Omit starts, "
            "and compare fits from several seeds or values of start."
        )

    if problem.chooses_power and (has_one_start or not problem.has_gradient):
        raise GVIError(
            "A power of 'auto' is chosen by a search for clusters of outliers, which a network or "
            "a model with no gradient does not get. Give the loss a number, such as 1.25."
        )

    guess = None
    if earlier is not None and earlier.graph.layout.shapes == problem.graph.layout.shapes:
        fit, guess = continuing(earlier, problem)
    elif previous is not None:
        guess = gaussian_of(previous, problem)
        fit = Fit(problem, guess, problem.target)
    else:
        fit = Fit.first(problem)
    starts = None if choices.starts == "auto" else int(choices.starts)
    again = previous is not None and problem.redescends and (starts != 1 or problem.chooses_power)
    if again:
        # Outliers may have moved a fit under another loss. One under this is the user's choice.
        is_chosen = (
            earlier is not None and earlier.is_started and earlier.problem.loss == problem.loss
        )
        guess = (
            Gaussian.of(problem.family.pilot, *problem.q.moments(fit.params)) if is_chosen else None
        )
    is_ours = isinstance(choices.family, str) and choices.family == "auto"
    rng = as_generator(choices.random_seed).spawn(1)[0]
    return Run(fit, Search(starts, guess, again, may_extend=is_ours, checks=checks), rng)


def _problem(choices: Choices, previous: Approximation | None, earlier: Fit | None) -> Problem:
    """Fill in what was left out from the approximation that is gone on from, if there is one."""
    loss, divergence, family = choices.loss, choices.divergence, choices.family
    model, potentials, solver = choices.model, choices.potentials, choices.solver
    if previous is not None:
        own_model = (
            earlier and (earlier.problem.partitions or earlier.graph.bambi)
        ) or previous.model
        model = model or pm.Model.get_context(error_if_none=False) or own_model
        family = {MeanField: "meanfield", FullRank: "fullrank"}.get(type(previous), "auto")
    if earlier is not None:
        before = earlier.problem
        family = options_of(before.family, before.graph.layout, before.is_automatic)
        loss = before.loss if loss is DEFAULT_LOSS else loss
        divergence = before.divergence if divergence is DEFAULT_DIVERGENCE else divergence
        potentials = before.potentials if potentials is None else potentials
        solver = before.solver if solver == "auto" else solver
    weights = choices.sample_weight
    if weights is None and earlier is not None:
        weights = earlier.graph.sample_weight or None
    graph, partitions = read_model(model, choices.start, weights, choices.is_survey)
    if not graph.bambi and hides_centring(graph.model):
        warnings.warn(CENTRED, stacklevel=6)
    check_kinds(loss, divergence)
    return Problem(
        graph,
        loss,
        divergence,
        family,
        gradient=choices.gradient,
        potentials=potentials,
        backend=choices.backend,
        solver=solver,
        partitions=partitions,
        is_automatic=earlier is not None and earlier.problem.is_automatic,
    )
