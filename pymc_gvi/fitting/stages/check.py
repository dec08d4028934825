"""Measure q's error with short chains, and correct its draws with them if that is wanted."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_gvi.fitting import importance
from pymc_gvi.fitting.accuracy import MAX_ERROR, SMALL_ERROR, Error, errors_against
from pymc_gvi.fitting.chains import ShortChains, least_work
from pymc_gvi.fitting.fit import Fit, Steps
from pymc_gvi.fitting.gaussian_fitter import finish
from pymc_gvi.fitting.rivals import RIVAL, rivals
from pymc_gvi.fitting.stages.polish import polish

#: The draws that measure q's error, and the fewer that a costly model makes do with.
CHECK_DRAWS, FEWEST_CHECK_DRAWS = 2000, 400
#: The draws that a correction's error is judged on, even if fewer are wanted.
CORRECTION_DRAWS = 4000
#: The standard error, in sds, at which the chains stop. A quantile is then within 0.2 sd.
TOLERANCE = 0.06
#: They have not mixed if it stays above this. Both grow as fewer draws are taken.
LIMIT = 0.1
#: Elements that may be computed to check q, and to correct it. Each 3e8 is about a second.
CHECK_BUDGET, CORRECTION_BUDGET = 1e10, 4e10
#: Work up to this much is done without first asking whether it is needed.
CHEAP = 2.5e9
STATS = ("acceptance_rate", "diverging", "n_steps", "step_size")


@dataclass(frozen=True, eq=False)
class Correction:
    """Draws from the chains, each chain after the last, with their statistics and warnings."""

    thetas: np.ndarray | None = None
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, int | float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def obstacle(fit: Fit, draws: int = FEWEST_CHECK_DRAWS, budget: float = CHECK_BUDGET) -> str | None:
    """Say why chains are not run on this fit unasked, if that is so."""
    if fit.problem.blocks:
        return "there is no posterior to compare with under this divergence"
    if fit.problem.structure.is_network:
        return "a network's weights have too many modes"
    if fit.problem.partitions or least_work(fit, draws) > budget:
        return "the model or its data are too large for chains"
    return None


def can_correct(fit: Fit) -> bool:
    return not obstacle(fit, CORRECTION_DRAWS, CORRECTION_BUDGET / 2)


def check(fit: Fit, rng: np.random.Generator) -> Steps:
    if fit.verdict.is_right or fit.verdict.is_broken:
        return fit
    if reason := obstacle(fit):
        return fit.judged(checked=f"none: {reason}")
    is_cheap = least_work(fit, CHECK_DRAWS) < CHEAP / 4
    draws = CHECK_DRAWS if is_cheap else FEWEST_CHECK_DRAWS
    return (yield from _measure(fit, ShortChains(fit, draws, 1, rng), draws, CHECK_BUDGET, rng))[0]


def check_family(fit: Fit, rng: np.random.Generator) -> Steps:
    """Fit the same family under KL, whose error shows whether the family suits the model."""
    if fit.verdict.warnings:
        return fit
    twin = fit.but(problem=fit.problem.with_kl_blocks())
    for step in polish(twin, rng):
        twin = step or twin
        yield None
    twin = twin.but(problem=twin.problem.without_blocks())
    if not importance.compare(twin, rng).is_right:
        twin = yield from check(twin, rng)
    prefix = "Under KL, this family would be off, so under this divergence it may be too."
    return fit.judged(
        checked=f"{fit.verdict.checked}; the family was checked by its fit under KL",
        q_faults=tuple(f"{prefix} {fault}" for fault in twin.verdict.q_faults),
    )


def correct(
    fit: Fit,
    draws: int,
    chains: int,
    insists: bool,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> tuple[Fit, Correction]:
    """Return the fit with q's measured error, and ``chains`` times ``draws`` corrected draws.

    Unless it ``insists``, a costly model is checked first, and is left alone if q proves right.
    """
    total = max(draws * chains, CORRECTION_DRAWS)
    short = ShortChains(fit, total, chains, rng)
    warnings: tuple[str, ...]
    try:
        if (
            not insists
            and least_work(fit, CORRECTION_DRAWS) > CHEAP
            and not fit.problem.family.is_rough
        ):
            fit, is_near = finish(_measure(fit, short, FEWEST_CHECK_DRAWS, CHECK_BUDGET, rng), tick)
            if is_near:
                return fit, Correction()
        fit, _ = finish(_measure(fit, short, total, CORRECTION_BUDGET, rng), tick)
        warnings = (_unmixed(fit, short),) if short.error > LIMIT else ()
    except KeyboardInterrupt:
        what = (
            "they may not have mixed" if short.has_draws else "these are q's own, unchecked draws"
        )
        warnings = (f"The chains that correct the fit were interrupted, so {what}.",)
        if not short.has_draws:
            return fit, Correction(warnings=warnings)

    each = short.count // chains

    def end_to_end(name: str) -> np.ndarray:
        x = short.kept(-(-draws // each), name)
        return x.reshape(chains, -1, *x.shape[2:])[:, :draws].reshape(-1, *x.shape[2:])

    attributes = {
        "short_chains": short.count,
        "transitions": short.transitions,
        "chain_error": short.error,
    }
    return fit, Correction(
        end_to_end("draws"), {x: end_to_end(x) for x in STATS}, attributes, warnings
    )


def _measure(
    fit: Fit, short: ShortChains, draws: int, budget: float, rng: np.random.Generator
) -> Generator[None, None, tuple[Fit, bool]]:
    """Run the chains, and replace what was guessed of q by its error. Also say if none shows."""
    allowance = np.sqrt(CORRECTION_DRAWS / min(draws, CORRECTION_DRAWS))
    yield from short.run(draws, TOLERANCE * allowance, LIMIT * allowance, budget)
    batches = short.batches(-(-min(draws, CORRECTION_DRAWS) // short.count))
    errors = errors_against(fit.graph, fit.sample(min(2 * draws, CORRECTION_DRAWS), rng), batches)
    large = [x for x in errors if abs(x.size) > MAX_ERROR and x.at_least > SMALL_ERROR]
    faults = [_off(fit, large)] if large else []
    if not large and short.error > LIMIT * allowance:
        faults = [_unmixed(fit, short)]
    faults += fit.verdict.spills
    # What looked like a rival may lie in the same curved valley, which the chains go along.
    others = [x for x in fit.verdict.faults if not x.startswith(RIVAL)]
    if fit.rival:
        others += rivals(fit, batches.reshape(-1, batches.shape[-1]))
    verdict = replace(fit.verdict, checked="chains", q_faults=tuple(faults))
    verdict = replace(verdict, faults=tuple(others)) if fit.rival else verdict
    is_near = not faults and all(x.at_least < SMALL_ERROR / 2 for x in errors)
    return fit.but(verdict=verdict), is_near


def _off(fit: Fit, errors: list[Error]) -> str:
    family = fit.problem.family.name
    worst = list({x.name: x for x in reversed(errors)}.values())
    worst = sorted(worst, key=lambda x: -x.at_least)
    more = f", and {len(worst) - 3} more variables are off" if worst[3:] else ""
    if family in ("conditional", "sparse"):
        richer = ""
    elif family == "fullrank" or fit.problem.structure.effects:
        richer = ", or try family='conditional'"
    else:
        richer = ", or try family='fullrank'"
    remedy = "Use sample(correct=True)" + richer
    return (
        f"The {family} family fits this posterior poorly: {'; '.join(map(str, worst[:3]))}{more}. "
        f"{remedy}."
    )


def _unmixed(fit: Fit, short: ShortChains) -> str:
    return (
        f"The chains that check the fit did not mix: {fit.graph.layout.name_at(short.slowest)!r} "
        f"is still uncertain by about {2 * short.error:.1f} sd or more. The posterior may be "
        "improper or have several modes. Try tighter priors, the other parameterisation (centred "
        "or not), or a long run of pm.sample."
    )
