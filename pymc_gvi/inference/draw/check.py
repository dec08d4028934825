"""Put into words what short chains show of q, and of themselves."""

import numpy as np

from pymc_gvi.errors import quoted
from pymc_gvi.inference.draw.accuracy import Error, errors_against
from pymc_gvi.inference.draw.chains import DRAWS, LIMIT, ShortChains
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.rivals import OF_THE_SEARCH, collapses, rivals
from pymc_gvi.verdict import Finding

SKETCH = Finding(
    "poor_family",
    "This q is only the rough Gaussian that the fit's chains began at.",
    "Use sample(correct=True), or pass the fit as family= to gvi.fit, which completes it.",
)


def measured(fit: Fit, short: ShortChains, errors: list[Error] | None) -> Fit:
    """Replace what was guessed of q by its errors, if they were measured.

    It passes only if those are surely small.
    """
    if errors is None:
        faults = [SKETCH]
    elif large := [x for x in errors if x.is_large]:
        faults = [poor_family(fit, large)]
    elif short.error > LIMIT:
        faults = [unmixed(fit, short)]
    else:
        faults = [_undecided(x) for x in errors if not x.is_small][:1]
    # Draws outside the support stay a fault, whatever q's moments.
    guessed = [x for x in fit.verdict.about("q") if x.kind not in ("outside_support", "modes")]
    fit = fit.judged(checked=method(fit, "chains")).finding(faults, guessed)
    if fit.target.fences and short.has_draws:
        fit = fit.finding(collapses(fit, np.concatenate(short.kept())))
    if fit.references and short.has_draws:
        # The chains may go along a curved valley to the outliers.
        before = [x for x in fit.verdict.findings if x.kind in OF_THE_SEARCH]
        fit = fit.finding(rivals(fit, np.concatenate(short.kept())), before)
    return fit


def method(fit: Fit, name: str) -> str:
    """Name a check for the attribute ``checked``."""
    return name + ", on a subsample with the gradient of all the rows" * fit.target.is_sampled


def unmixed(fit: Fit, short: ShortChains) -> Finding:
    name = fit.graph.label_at(short.slowest)
    share = short.diverging if short.has_draws else 0.0
    diverged = f", and {share:.0%} of their transitions diverged" * (share > 0.01)
    remedy = "Try tighter priors, the other parameterisation (centred or not), or pm.sample."
    structure = fit.problem.structure
    if fit.references and (noises := sorted(structure.scales - set(structure.group_scales))):
        remedy += f" If the loss has drawn {quoted(noises)} to zero, use an InverseGamma prior."
    if fit.references and fit.problem.is_saturated and structure.pooled:
        effects = quoted(sorted(structure.pooled))
        remedy += f" If odd rows have effects of their own, name {effects} in loss."
    return Finding(
        "not_mixed",
        f"The chains that check the fit did not mix: {name!r} is still uncertain by about "
        f"{2 * short.error:.1f} sd or more{diverged}. The posterior may be improper or have "
        "several modes.",
        remedy,
        name,
        2 * short.error,
    )


def errors_of(fit: Fit, short: ShortChains, rng: np.random.Generator) -> list[Error]:
    if not short.has_draws:
        return []
    batches = short.kept(length=-(-DRAWS // short.count))
    return errors_against(fit.graph, fit.sample(DRAWS, rng), batches)


def _undecided(error: Error) -> Finding:
    return Finding(
        "poor_family",
        f"The chains could not show that q is right: the {error.kind} of {error.name!r} is off by "
        f"{abs(error.size):.2f} sd, give or take {error.noise:.2f}.",
        "Try sample(correct=True).",
        error.name,
    )


def poor_family(fit: Fit, errors: list[Error]) -> Finding:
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
