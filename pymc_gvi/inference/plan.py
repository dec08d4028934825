"""Decide once which stages a fit will run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pymc_gvi.inference.draw import calibration, check, correction
from pymc_gvi.inference.draw.chains import obstacle
from pymc_gvi.inference.draw.request import Checks, Request
from pymc_gvi.inference.fit import Draws, Fit, Steps
from pymc_gvi.inference.judge import likelihood as doubt
from pymc_gvi.inference.judge import verdicts as judge
from pymc_gvi.inference.locate import integrate, start
from pymc_gvi.inference.refine import anneal, descend, extend, polish, train, weigh
from pymc_gvi.inference.runtime import untimed
from pymc_gvi.numerics.solvers.gaussian import Gaussian


@dataclass(frozen=True)
class Stage:
    """One part of a plan: its name, and what it does and why."""

    name: str
    purpose: str
    _run: Callable[[Fit, np.random.Generator], Steps | Fit] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Plan:
    """What a fit will do. Print it to read it.

    Attributes
    ----------
    family, family_reason
        The family, by the name that ``family=`` takes, and why it was chosen.
    solver, solver_reason
        ``"deterministic"`` or ``"stochastic"``, and why.
    stages
        The stages of a fit in order, each with a ``name`` and a ``purpose``.
    sample_stages
        Those that :func:`~pymc_gvi.sample` runs at its defaults, with the same choices.
    """

    family: str
    family_reason: str
    solver: str
    solver_reason: str
    stages: tuple[Stage, ...]
    sample_stages: tuple[Stage, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"Family: {self.family}, because {self.family_reason}.",
            f"Solver: {self.solver}, because {self.solver_reason}.",
        ]
        for title, stages in (("fit", self.stages), ("sample", self.sample_stages)):
            lines += [f"{title} runs:"]
            lines += [f"{i}. {x.name}: {x.purpose}" for i, x in enumerate(stages, 1)]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Search:
    """How a fit looks for its optimum.

    Attributes
    ----------
    starts
        How many starts to try, or None for as many as the model's cost allows.
    guess
        The start, if it was given.
    again
        Search even if the fit is started, and keep its point only if that lies at the optimum.
    may_extend
        Whether the family may change, because it was left to us.
    checks
        When chains measure q's error: ``"always"``, or ``"never"``. With ``"auto"`` or
        ``"later"`` they may go on to correct its draws, as under ``correct="auto"`` or ``True``.
    """

    starts: int | None = None
    guess: Gaussian | None = None
    again: bool = False
    may_extend: bool = False
    checks: Checks = "always"


def make_plan(fit: Fit, search: Search) -> Plan:
    request, problem = Request(1, 1, correct="auto"), fit.problem
    whole = *_fitting(fit, replace(search, checks=request.checks)), *drawing(request)
    return Plan(
        problem.family.name, problem.family_reason, *_solver(fit), _fitting(fit, search), whole
    )


def drawing(request: Request) -> tuple[Stage, ...]:
    """Return the stages that take a fit to its draws."""
    stages = []
    if request.resample:
        run = partial(correction.resample, request=request)
        stages.append(Stage("resample", "Resample q's draws by their importance.", run))
    elif request.correct:
        purpose = "Unless q is shown to be right, draw by chains, and give each mode its share."
        stages.append(Stage("correct", purpose, partial(correction.correct, request=request)))
    stages.append(Stage("draw", "Otherwise take q's own draws.", partial(_draw, request=request)))
    stages.append(Stage("compare", "Make any comparison that has waited.", doubt.doubt_draws))
    if request.calibrate is not False:
        run = partial(calibration.calibrate, by=request.calibrate)
        stages.append(Stage("calibrate", "Give the draws the sandwich spread.", run))
    return tuple(stages)


def run_stages(stages: tuple[Stage, ...], fit: Fit, rng: np.random.Generator) -> Steps:
    """Pass a fit through stages, and yield it after each of their steps."""
    for stage in stages:
        result = stage._run(fit, rng)
        fit = result if isinstance(result, Fit) else (yield from result)
    return fit


def solve(stages: tuple[Stage, ...], fit: Fit, rng: np.random.Generator) -> Steps:
    """Run stages that fit q, with nothing taken as settled."""
    unsettled = tuple(fit.weights) if fit.is_adaptive else ()
    return run_stages(
        stages, fit.but(is_optimal=False, error=np.zeros(0), unsettled=unsettled), rng
    )


def _draw(fit: Fit, rng: np.random.Generator, request: Request) -> Fit:
    with untimed():
        return fit if fit.draws else fit.but(draws=Draws(correction.own_draws(fit, rng, request)))


def _fitting(fit: Fit, search: Search) -> tuple[Stage, ...]:
    problem, solver = fit.problem, _solver(fit)[0]
    is_corrected = search.checks == "later" or (
        search.checks == "auto" and correction.corrects_unasked(fit)
    )
    stages = [*_starting(fit, search, is_corrected), *_solving(fit, search, is_corrected)]
    is_small_gaussian = problem.family.name == "fullrank" and problem.family.size <= extend.MAX_SIZE
    may_extend = search.may_extend and solver == "deterministic" and not problem.blocks
    if may_extend and is_small_gaussian and not is_corrected:
        purpose = "If a Gaussian falls short, fit again in a family that can bend and be skewed."
        again = partial(solve, _solving(fit, search, False))
        stages.append(Stage("extend", purpose, partial(extend.extend, solve=again)))
    if search.checks != "never" and not is_corrected:
        stages += _checking(fit, solver)
    is_robust = problem.redescends or fit.target.automatic
    if search.checks != "never" and (is_robust or doubt.is_in_time(fit)) and not problem.partitions:
        purpose = "Compare the spread with the sandwich, and see whether discounted rows cluster."
        purpose += " That waits for the draws." * is_corrected
        stages.append(Stage("doubt", purpose, doubt.postpone if is_corrected else doubt.doubt))
    return tuple(stages)


def until_weighed(plan: Plan) -> Plan:
    """Return the part of a plan that settles the automatic weights."""
    kept = ("start", "weigh", "train", "descend", "integrate")
    return replace(plan, stages=tuple(stage for stage in plan.stages if stage.name in kept))


def _solver(fit: Fit) -> tuple[str, str]:
    problem = fit.problem
    if problem.solver != "auto":
        return problem.solver, "it was asked for"
    if problem.structure.is_network:
        return "stochastic", "the model has a learnt hidden layer"
    if problem.by_score:
        return "stochastic", "the score gradient is noisy"
    return "deterministic", "the objective has a gradient"


def _starting(fit: Fit, search: Search, is_corrected: bool) -> list[Stage]:
    problem = fit.problem
    if problem.family.is_rough:
        return []
    can_search = problem.has_gradient and not problem.structure.is_network
    if fit.is_started:
        if not (search.again and can_search):
            return []
        purpose = "Look for the optimum again, and keep the earlier fit if it lies there."
        return [
            Stage(
                "start",
                purpose,
                partial(start.search_again, starts=search.starts, guess=search.guess),
            )
        ]
    if problem.structure.is_network and search.guess is None:
        purpose = "Begin with narrow, random weights, so that the hidden units differ."
        return [Stage("start", purpose, train.cold_start)]
    if not can_search or (problem.by_score and search.guess is not None):
        return []
    origin = "the given approximation" if search.guess else "one or more starts"
    purpose = f"Fit a Gaussian by Newton's method from {origin}, to find the best optimum."
    if problem.redescends:
        purpose = "Find the rows that the model explains best, and the loss's optimum nearest them."
    is_brief = is_corrected and problem.family.overfits
    run = partial(start.search, starts=search.starts, guess=search.guess, is_brief=is_brief)
    return [Stage("start", purpose, run)]


def _checking(fit: Fit, solver: str) -> list[Stage]:
    if not obstacle(fit):
        purpose = "Unless importance sampling has shown q to be right, measure its error by chains."
        return [Stage("check", purpose, check.check)]
    is_cheap = fit.cost < 30_000 and not anneal.suits(fit.problem)
    if fit.problem.blocks and solver == "deterministic" and is_cheap and not fit.problem.partitions:
        purpose = "Fit the same family under KL, and measure the error of that."
        return [Stage("check", purpose, check.check_family)]
    return []


def _solving(fit: Fit, search: Search, is_corrected: bool) -> tuple[Stage, ...]:
    problem, stages = fit.problem, []
    if problem.structure.is_network:
        stages.append(Stage("train", "Run Adam on minibatches of the rows.", train.train))
    elif problem.family.is_rough:
        purpose = "Fit the hyperparameters, with the rest integrated out by Laplace's method."
        run = partial(integrate.integrate, again=search.again, starts=search.starts)
        stages.append(Stage("integrate", purpose, run))
        if problem.is_automatic:

            def afresh(fit: Fit, rng: np.random.Generator) -> Steps:
                return solve(
                    (
                        *_starting(fit, search, is_corrected),
                        *_solving(fit, search, is_corrected)[:-1],
                    ),
                    fit,
                    rng,
                )

            purpose = "If that failed, begin again in another family."
            stages.append(Stage("retreat", purpose, partial(extend.retreat, solve=afresh)))
    elif _solver(fit)[0] == "stochastic":
        stages.append(Stage("descend", "Run Adam on fresh draws at every step.", descend.descend))
    else:
        if fit.is_adaptive:
            purpose = "Settle the automatic weights, which depend on the fit."
            stages.append(Stage("weigh", purpose, weigh.weigh))
        # On few draws for each parameter, L-BFGS would only fit those.
        if is_corrected and (problem.family.overfits or polish.is_starved(fit)):
            purpose = "Leave the family at that Gaussian, since chains will follow."
            stages.append(
                Stage("keep", purpose, lambda fit, _: fit.but(is_optimal=True, is_sketch=True))
            )
        elif anneal.suits(problem):
            purpose = "Take natural steps on fresh draws, since many groups overfit fixed ones."
            stages.append(Stage("anneal", purpose, anneal.anneal))
        else:
            purpose = "Run L-BFGS on fixed draws, and add draws until fresh ones agree."
            stages.append(Stage("polish", purpose, partial(polish.polish, is_brief=is_corrected)))
    return (*stages, Stage("judge", "Look for reasons not to trust the fit.", judge.judge))
