"""Measure q's error with short chains, and correct its draws with them if that is wanted."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import numpy as np

from pymc_gvi.fitting.fit import Fit, Steps
from pymc_gvi.fitting.gaussian_fitter import finish
from pymc_gvi.fitting.rivals import OF_THE_SEARCH, rivals
from pymc_gvi.fitting.stages.polish import polish
from pymc_gvi.sampling import importance
from pymc_gvi.sampling.accuracy import SMALL_ERROR, Error, errors_against
from pymc_gvi.sampling.chains import ShortChains, least_work
from pymc_gvi.verdict import Finding, Verdict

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
    """Draws from the chains, each chain after the last, with their statistics."""

    thetas: np.ndarray | None = None
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    attributes: dict[str, int | float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def verdict(self, fit: Fit) -> Verdict:
        """Return the verdict on these draws, or on q's own if there are none."""
        return fit.verdict.revised(
            self.findings, () if self.thetas is None else fit.verdict.about("q")
        )


def obstacle(fit: Fit, draws: int = FEWEST_CHECK_DRAWS, budget: float = CHECK_BUDGET) -> str | None:
    """Say why chains are not run on this fit unasked, if that is so."""
    if fit.problem.blocks:
        return "there is no posterior to compare with under this divergence"
    if fit.problem.structure.is_network:
        return "a network's weights have too many modes"
    if (fit.problem.partitions and not fit.target.stand_in) or least_work(fit, draws) > budget:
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
    faults = []
    if not importance.compare(twin, rng).is_right:
        short = ShortChains(twin, CHECK_DRAWS, 1, rng)
        _, errors = yield from _measure(twin, short, CHECK_DRAWS, CHECK_BUDGET, rng)
        if large := [x for x in errors if x.is_large]:
            faults = [_off(fit, large)]
    checked = f"{fit.verdict.checked}; the family was checked by its fit under KL"
    return fit.judged(checked=checked).finding(faults)


def correct(
    fit: Fit,
    draws: int,
    chains: int,
    insists: bool,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> tuple[Fit, Correction]:
    """Return ``chains`` times ``draws`` corrected draws, and the fit with q's measured error.

    Unless it ``insists``, a costly model is checked first, and is left alone if q proves right.
    """
    total = max(draws * chains, CORRECTION_DRAWS)
    short = ShortChains(fit, total, chains, rng)
    try:
        if (
            not insists
            and least_work(fit, CORRECTION_DRAWS) > CHEAP
            and not fit.problem.family.is_rough
        ):
            fit, errors = finish(_measure(fit, short, FEWEST_CHECK_DRAWS, CHECK_BUDGET, rng), tick)
            if not fit.verdict.about("q") and all(x.at_least < SMALL_ERROR / 2 for x in errors):
                return fit, Correction()
        fit, _ = finish(_measure(fit, short, total, CORRECTION_BUDGET, rng), tick)
        faults = [_unmixed(fit, short)] if short.error > LIMIT else []
    except KeyboardInterrupt:
        what = (
            "they may not have mixed" if short.has_draws else "these are q's own, unchecked draws"
        )
        message = f"The chains that correct the fit were interrupted, so {what}."
        faults = [Finding("not_mixed", message)]
        if not short.has_draws:
            return fit, Correction(findings=tuple(faults))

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
        end_to_end("draws"), {x: end_to_end(x) for x in STATS}, attributes, tuple(faults)
    )


def _measure(
    fit: Fit, short: ShortChains, draws: int, budget: float, rng: np.random.Generator
) -> Generator[None, None, tuple[Fit, list[Error]]]:
    """Run the chains, and replace what was guessed of q by its errors."""
    allowance = np.sqrt(CORRECTION_DRAWS / min(draws, CORRECTION_DRAWS))
    yield from short.run(draws, TOLERANCE * allowance, LIMIT * allowance, budget)
    batches = short.batches(-(-min(draws, CORRECTION_DRAWS) // short.count))
    errors = errors_against(fit.graph, fit.sample(min(2 * draws, CORRECTION_DRAWS), rng), batches)
    faults = [_off(fit, large)] if (large := [x for x in errors if x.is_large]) else []
    if not large and short.error > LIMIT * allowance:
        faults = [_unmixed(fit, short)]
    # Draws outside the support stay a fault, whatever q's moments.
    guessed = [x for x in fit.verdict.about("q") if x.kind != "outside_support"]
    fit = fit.judged(checked="chains").finding(faults, guessed)
    if fit.rival or fit.references:
        # The chains may go along a curved valley to what looked like a rival, or to the outliers.
        before = [x for x in fit.verdict.findings if x.kind in OF_THE_SEARCH]
        fit = fit.finding(rivals(fit, batches.reshape(-1, batches.shape[-1])), before)
    return fit, errors


def _off(fit: Fit, errors: list[Error]) -> Finding:
    """Word one error for each of up to three variables, a mean's or an sd's if there is one."""
    family = fit.problem.family.name
    worst: dict[str, str] = {}
    for error in sorted(errors, key=lambda error: error.kind not in ("mean", "sd")):
        worst.setdefault(error.name, str(error))
    sizes = "; ".join(list(worst.values())[:3])
    sizes += f"; and {len(worst) - 3} more variables are off" if len(worst) > 3 else ""
    remedies = ["divergence=KL()" if fit.problem.blocks else "sample(correct=True)"]
    if family not in ("conditional", "sparse"):
        is_curved = family == "fullrank" or fit.problem.structure.effects
        remedies.append(f"family={'conditional' if is_curved else 'fullrank'!r}")
    context = f" (Pareto k {fit.verdict.pareto_k:.2f})" if np.isfinite(fit.verdict.pareto_k) else ""
    if fit.problem.blocks:
        context = " under KL, and so it may under this divergence too"
    message = f"The {family} family fits this posterior poorly{context}: {sizes}."
    return Finding("poor_family", message, f"Try {' or '.join(remedies)}.", next(iter(worst)))


def _unmixed(fit: Fit, short: ShortChains) -> Finding:
    name = fit.graph.layout.name_at(short.slowest)
    return Finding(
        "not_mixed",
        f"The chains that check the fit did not mix: {name!r} is still uncertain by about "
        f"{2 * short.error:.1f} sd or more. The posterior may be improper or have several modes.",
        "Try tighter priors, the other parameterisation (centred or not), or a long run of "
        "pm.sample.",
        name,
        2 * short.error,
    )
