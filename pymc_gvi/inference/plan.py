"""The steps that a call runs: locate, refine, draw and judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pymc_gvi.errors import log
from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.inference.draw import calibration, correction
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.judge import by_chains, likelihood, verdicts
from pymc_gvi.inference.locate import search
from pymc_gvi.inference.locate.fitter import FEW_STEPS, MAX_STEPS
from pymc_gvi.inference.refine import anneal, descend, integrate, polish, train, weigh
from pymc_gvi.inference.refine.regress import regress
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: The most parameters for which a second fit, in the conditional family, is cheap enough.
MAX_EXTENDED = 150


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


def make_plan(fit: Fit) -> Plan:
    problem, to_sample = fit.problem, fit.asking(correct="auto")
    reason = "the objective has a gradient"
    if fit.request.solver != "auto":
        reason = "it was asked for"
    elif problem.structure.is_network:
        reason = "the model has a learnt hidden layer"
    elif problem.is_stochastic:
        reason = "the score gradient is noisy"
    solver = "stochastic" if problem.is_stochastic else "deterministic"
    sampling = *before_draws(to_sample), *drawing(to_sample)
    return Plan(problem.family.name, problem.family_reason, solver, reason, fitting(fit), sampling)


def solving(fit: Fit) -> tuple[Stage, ...]:
    """Return the stages that find q, and judge it as far as that is cheap."""
    purpose = "Look for faults in q, and compare it with the posterior by importance sampling."
    if not _is_left_unrefined(fit):
        return *_locating(fit), _refining(fit), Stage("judge", purpose, verdicts.judge)

    def judge(fit: Fit, rng: np.random.Generator) -> Fit:
        return verdicts.judge(fit.but(is_optimal=True, is_sketch=True), rng)

    weighing = Stage("refine", "Settle the automatic weights at the fit.", weigh.weigh)
    return *_locating(fit), *[weighing] * fit.is_adaptive, Stage("judge", purpose, judge)


def before_pymc(fit: Fit) -> tuple[Stage, ...]:
    """Return what PyMC's optimisers cannot do: set automatic weights, or shape a sparse q."""
    is_needed = fit.is_adaptive or isinstance(fit.problem.family, BoundSparse)
    return solving(fit)[:-1] if is_needed else ()


def before_draws(fit: Fit) -> tuple[Stage, ...]:
    """If q's own draws will be handed out, chains have to measure its error first."""
    if correction.chains_follow(fit):
        return solving(fit)
    *stages, judge = solving(fit)
    purpose = " If that cannot tell, use chains. A Gaussian that was left to us may get a skew."
    return *stages, Stage("judge", judge.purpose + purpose, _judge_by_chains)


def fitting(fit: Fit) -> tuple[Stage, ...]:
    *stages, judge = before_draws(fit)
    purpose = f"{judge.purpose} {JUDGE_LIKELIHOOD.purpose}"
    return *stages, Stage("judge", purpose, partial(run_stages, (judge, JUDGE_LIKELIHOOD)))


def drawing(fit: Fit, is_judged: bool = True) -> tuple[Stage, ...]:
    purpose = "Take q's own draws."
    if fit.request.resample:
        purpose = "Resample q's draws by their importance."
    elif correction.chains_follow(fit):
        purpose = "Unless q is shown to be right, draw by chains, and give each mode its share."
    stages = [Stage("draw", purpose, correction.draw), *[JUDGE_LIKELIHOOD] * is_judged]
    if fit.request.may_calibrate and fit.target.automatic:
        purpose = "Widen the intervals that were found too narrow."
        stages.append(Stage("calibrate", purpose, calibration.widen))
    if fit.request.insists_on_calibrating:
        purpose = "Give the draws the sandwich spread."
        stages.append(Stage("calibrate", purpose, calibration.calibrate))
    return tuple(stages)


def run_stages(stages: Sequence[Stage], fit: Fit, rng: np.random.Generator) -> Steps:
    """Pass a fit through stages, and yield it after each of their steps."""
    for stage in stages:
        result = stage._run(fit, rng)
        fit = result if isinstance(result, Fit) else (yield from result)
    return fit


def solve(stages: Sequence[Stage], fit: Fit, rng: np.random.Generator) -> Steps:
    """Run stages that fit q, with nothing taken as settled."""
    unsettled = tuple(fit.weights) if fit.is_adaptive else ()
    fit = fit.but(is_optimal=False, error=np.zeros(0), unsettled=unsettled)
    return run_stages(stages, fit, rng)


JUDGE_LIKELIHOOD = Stage(
    "judge",
    "See whether the rows scatter more than the likelihood allows, or discounted ones cluster.",
    likelihood.check_likelihood,
)


def _locating(fit: Fit) -> list[Stage]:
    problem = fit.problem
    if problem.structure.is_network:
        purpose = "Begin with narrow, random weights, so that the hidden units differ."
        return [Stage("locate", purpose, train.cold_start)]
    purpose = "Find the rows that the model explains, and a Gaussian at each mode that holds mass."
    # A Gaussian creeps along a funnel, and chains need no more than a rough one.
    is_a_start = correction.chains_follow(fit) and problem.family.overfits and not fit.is_adaptive
    run = partial(search.locate, steps=FEW_STEPS if is_a_start else MAX_STEPS)
    return [Stage("locate", purpose, run)] * problem.has_gradient


def _is_left_unrefined(fit: Fit) -> bool:
    """Say whether chains will follow, and L-BFGS would only fit its own few draws."""
    problem = fit.problem
    if problem.is_stochastic or isinstance(problem.family, BoundSparse):
        return False
    return correction.chains_follow(fit) and (problem.family.overfits or polish.is_starved(fit))


def _refining(fit: Fit) -> Stage:
    problem = fit.problem
    if problem.structure.is_network:
        return Stage("refine", "Run Adam on minibatches of the rows.", train.train)
    if isinstance(problem.family, BoundSparse):
        purpose = "Fit the series by Laplace's method, or else in another family."
        return Stage("refine", purpose, _integrate)
    if problem.is_stochastic:
        unless = "" if problem.has_gradient else ", unless Newton's method on a quadratic serves"
        return Stage("refine", f"Run Adam on fresh draws at every step{unless}.", _descend)
    budget = polish.FIRST_BUDGET if correction.chains_follow(fit) else polish.LAST_BUDGET
    purpose = "Run L-BFGS on fixed draws, and add draws until fresh ones agree."
    run: Callable[..., Steps] = partial(polish.polish, budget=budget)
    if anneal.suits(problem):
        purpose = "Take natural steps on fresh draws, since many groups overfit fixed ones."
        run = anneal.anneal

    def refine(fit: Fit, rng: np.random.Generator) -> Steps:
        return (yield from run((yield from weigh.weigh(fit, rng)), rng))

    return Stage("refine", purpose, refine)


def _descend(fit: Fit, rng: np.random.Generator) -> Steps:
    fit = yield from regress(fit, rng)
    return fit if fit.is_optimal else (yield from descend.descend(fit, rng))


def _integrate(fit: Fit, rng: np.random.Generator) -> Steps:
    if not isinstance(fit.point, Gaussian):  # The search was not run, since the fit is going on.
        fit = yield from integrate.integrate(fit, rng)
    if fit.is_optimal or not fit.request.is_automatic:
        return fit
    problem = fit.problem.in_family("auto", may_be_sparse=False)
    log.info(f"The sparse family failed, so the fit began again in the {problem.family.name} one.")
    fit = Fit.first(problem).but(history=fit.history)
    return (yield from solve(solving(fit), fit, rng))


def _judge_by_chains(fit: Fit, rng: np.random.Generator) -> Steps:
    fit, problem = verdicts.judge(fit, rng), fit.problem
    is_small_gaussian = problem.family.name == "fullrank" and problem.family.size <= MAX_EXTENDED
    may_change = fit.request.is_automatic and not (problem.is_stochastic or problem.why_unchecked)
    if is_small_gaussian and may_change and not (fit.verdict.is_right or fit.verdict.warnings):
        problem = problem.in_family("conditional")
        wider = fit.but(problem=problem, point=fit.gaussian(problem.family))
        wider = yield from solve(solving(wider), wider, rng)
        if wider.verdict.converged:
            log.info("A Gaussian fell short, so the fit went on in the conditional family.")
            fit = wider
    return (yield from by_chains.check(fit, rng))
