"""Decide whether a fit can be trusted, and if not, say what to try."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.compat import smooth_weights
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.fitting.fit import Fit, Verdict
from pymc_gvi.fitting.shifts import next_shift
from pymc_gvi.fitting.stages import anneal, train
from pymc_gvi.objective.data import LOW_WEIGHT, LocalData
from pymc_gvi.objective.problem import Problem

#: Above this Pareto k, importance sampling from q cannot be relied on (Vehtari et al., 2024).
MAX_PARETO_K = 0.7
#: The error through the fixed draws, in sds, that earns a warning.
MAX_ERROR = 0.2
#: Elements computed to estimate the Pareto k.
BUDGET = 2e7
RUNAWAY = (
    "The automatic weight of {} grew without bound, since the fit passes through tied values, and "
    "left q no spread. Give the loss a number as its weight, or model the ties."
)


def importance_ratios(
    fit: Fit, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws from q, and the log of the Gibbs posterior over q at each, up to a constant."""
    thetas = fit.sample(count, rng)
    energies, _ = fit.target.energy(thetas, gradient=False)
    return thetas, -energies - fit.problem.q.logq(fit.params, thetas)


def judge(fit: Fit, rng: np.random.Generator) -> Fit:
    return fit.but(point=fit.params, verdict=_verdict(fit, rng))


def judge_unfinished(fit: Fit, rng: np.random.Generator, reason: str) -> Fit:
    """Judge a fit that the default solver did not finish, if its gradient shows it to be near."""
    pattern = fit.problem.family.noise
    if not next_shift(fit, pattern.noise(rng, max(pattern.min_draws, 256))).max(initial=0) < 0.5:
        return fit.but(verdict=Verdict((reason,)))
    return judge(fit.but(is_optimal=True, error=np.zeros(0)), rng)


def _verdict(fit: Fit, rng: np.random.Generator) -> Verdict:
    problem = fit.problem
    count = int(np.clip(BUDGET / (fit.target.cost + 10 * problem.family.size), 128, 4000))
    thetas, log_ratios = importance_ratios(fit, count, rng)
    finite = np.isfinite(log_ratios)
    warnings = list(_robustness(fit, thetas))
    if _is_a_point(fit, thetas):
        # The remaining checks measure in sds, and there are none left.
        return Verdict((RUNAWAY.format(quoted(fit.target.automatic)), *warnings))
    warnings += [*_solver(fit), *_conflicts(fit, thetas)]
    warnings += [*train.cautions(problem, thetas), *anneal.cautions(problem, thetas)]
    if not finite.all():
        warnings += _support(fit, thetas, finite)
    noise = np.zeros((1, len(problem.family.noise.order)))
    for block, caution in fit.objective.cautions(fit.params, noise):
        warnings.append(f"{block.divergence!r} on {quoted(block.names)} {caution}")

    if problem.blocks or finite.sum() <= 100:
        return Verdict(tuple(warnings))
    # If q is exact, the ratios are constant but for rounding, and have no tail at all.
    if log_ratios[finite].std() <= 1e-3:
        return Verdict(tuple(warnings), 0.0)
    log_weights, pareto_k = smooth_weights(log_ratios[finite])
    if warnings:
        return Verdict(tuple(warnings), float(pareto_k))
    gap = -float(log_weights.mean() + np.log(len(log_weights)))
    poor = [_poor_fit(problem, float(pareto_k))] if _is_poor(problem, float(pareto_k), gap) else []
    return Verdict(tuple(poor), float(pareto_k), gap)


def _solver(fit: Fit) -> Iterator[str]:
    layout = fit.graph.layout
    worst = (
        f" {layout.name_at(int(fit.error.argmax()))!r} is furthest off." if fit.error.size else ""
    )
    if not fit.is_optimal:
        yield (
            f"The fit did not converge.{worst} The posterior may be improper, or the loss may have "
            "jumps. Try tighter priors, a start= nearer to the data, gradient='score' for a loss "
            "with jumps, or pm.sample."
        )
    elif fit.error.max(initial=0) > MAX_ERROR:
        is_conditional = fit.problem.family.name == "conditional"
        remedy = "non-centred group effects" if is_conditional else "family='conditional'"
        yield (
            f"The fit still changes by {fit.error.max():.1f} sd with the random draws.{worst} "
            f"The posterior is far from the family's shape. Try tighter priors, {remedy}, "
            "or pm.sample."
        )
    if fit.rival:
        chosen, rival = fit.rival
        column = int(np.argmax(np.abs(chosen.mean - rival.mean) / np.maximum(chosen.sd, rival.sd)))
        yield (
            f"There is a rival optimum, nearly as good as this one: {layout.name_at(column)!r} "
            f"is {rival.mean[column]:.3g} there and {chosen.mean[column]:.3g} here "
            "(unconstrained). q covers one mode only. Rule one out with a prior or an ordered "
            "transform, choose one with start= and starts=1, or use pm.sample_smc."
        )


def _robustness(fit: Fit, thetas: np.ndarray) -> Iterator[str]:
    target, layout = fit.target, fit.graph.layout
    centre = target.complete(thetas.mean(axis=0)[None])
    ignored = target.data.ignored(centre[0], {})
    is_troubled = fit.unsettled or not fit.is_optimal or max(ignored.values(), default=0) > 0.5
    if fit.log_loss_fit is not None:
        for name in sorted(fit.problem.structure.scales):
            rise = np.min((centre[0, : layout.size] - fit.log_loss_fit.mean)[layout[name].columns])
            if (is_troubled and rise < -7) or (rise < -2 and _fits_exactly(fit, centre)):
                yield (
                    f"The scale {name!r} collapsed towards zero, around rows that the model fits "
                    "exactly, such as tied values. Give it a prior that vanishes at zero "
                    "(InverseGamma), use a beta nearer to 1, or model the ties."
                )
    for name, share in ignored.items():
        if share > 0.5:
            yield (
                f"Most rows of {name!r} ({share:.0%}) were down-weighted, so the fit describes a "
                "minority. Check the likelihood against the data, or use a milder loss."
            )
    for name, observation in fit.graph.observations.items():
        if caution := target.data.losses[name].caution(target.data.rows[name]):
            yield f"In {name!r}, {caution}"
        is_one_row = observation.logp.ndim == 0 and observation.data.size > 1
        if is_one_row and target.data.losses[name].redescends:
            yield (
                f"All of {name!r} is one joint row, so the loss cannot discount a single outlier. "
                "Write the likelihood row by row, with a latent GP or as a regression on lags."
            )
    if fit.unsettled:
        yield (
            f"The automatic weight of {quoted(fit.unsettled)} did not settle. Use a milder loss "
            "or tighter priors, or give the loss a number as its weight."
        )
    for name, error in target.data.mass_errors(centre[0]).items():
        if not error < 0.02:
            yield (
                f"The integral of the density of {name!r} is inaccurate at the fit: it should "
                "be 1, so the loss is wrong. Add a rule with gvi.losses.register_power_integral."
            )


def _conflicts(fit: Fit, thetas: np.ndarray) -> Iterator[str]:
    """Find the weights that took a prior's pull for noise in the data, and so gave way to it."""
    target = fit.target
    names = [name for name in target.automatic if not target.data.losses[name].trusts_likelihood]
    if fit.log_loss_fit is None or not names:
        return
    mean = thetas.mean(axis=0)
    means, steps = target.complete(np.stack([mean, fit.log_loss_fit.mean])), thetas[:32] - mean
    # A weight that has given way hides the gap, so it is also found where the log loss ends up.
    at_plain, _ = target.calibrated(fit.log_loss_fit.mean + np.vstack([steps, -steps]))
    for name in names:
        losses, _ = target.data.total(means, {name: 1.0}, target.powers, {}, False)
        weight = max(target.weights[name], at_plain.weights[name]) / target.temperature
        # Under its own loss, a fit trails another by about half a nat a parameter at most.
        trails = weight * (losses[0] - losses[1]) > 3 + fit.problem.family.size
        # With every row on one side of a kink, the curvature and the weight are only rounding.
        has_vanished = 0 < target.weights[name] * np.abs(losses).max() < 1e-6
        if trails or has_vanished:
            yield (
                f"The prior conflicts with {name!r}, and the automatic weight gave way to it, so "
                "the fit is far from the data. Widen the prior, or give the loss a number as its "
                "weight."
            )


def _fits_exactly(fit: Fit, centre: np.ndarray) -> bool:
    """Say whether the rows that count all have one density, as they do with no residuals."""
    data = fit.target.data
    for name, term in data.terms.items() if isinstance(data, LocalData) else ():
        if "weight" in term.names and term.data.dtype.kind == "f":
            logp, weight = term.pointwise(["logp", "weight"], centre, fit.target.powers[name])
            counted = logp[weight > LOW_WEIGHT]
            if counted.size >= 10 and counted.std() < 0.02:
                return True
    return False


def _is_a_point(fit: Fit, thetas: np.ndarray) -> bool:
    """Say whether an automatic weight has grown until only rounding is left of a spread."""
    if fit.log_loss_fit is None or not fit.target.automatic:
        return False
    return bool((thetas.std(axis=0) < 1e-11 * fit.log_loss_fit.sd).any())


def _support(fit: Fit, thetas: np.ndarray, finite: np.ndarray) -> list[str]:
    names = fit.problem.culprits(fit.target, fit.graph.with_start_state(thetas[~finite][:20]))
    if constraints := [name for name in names if fit.problem.labels.get(name) == "prior"]:
        raise GVIError(
            f"The Potential {quoted(constraints)} is a hard constraint that the posterior presses "
            "against, and q cannot stay inside it. Build it into the variable with a transform or "
            "pm.Truncated, or use pm.sample."
        )
    if np.mean(~finite) < 0.002:
        return []
    return [
        f"The log density or loss of {quoted(names) or 'the model'} is not finite at "
        f"{np.mean(~finite):.1%} of the draws: q spills over a bound, or the integral in a robust "
        "loss diverges. Give the variables a transform or priors that keep them in range, or use "
        "pm.sample."
    ]


def _is_poor(problem: Problem, pareto_k: float, gap: float) -> bool:
    """Weigh the Pareto k with the importance-sampling estimate of KL(q || posterior).

    A heavy tail on ratios that barely vary does no harm, and harmless errors add up with the
    number of parameters. But a Gaussian's error on a hierarchy gathers in the group scales. A
    network's weights are never near Gaussian, so only its predictions can be judged.
    """
    if problem.structure.is_network:
        return False
    allowance = 0.01 * problem.family.size
    if problem.family.name == "conditional":
        allowance += 0.35
    else:
        allowance = 0.2 if problem.structure.effects else allowance + 0.15
    allowance += 0.35 * problem.redescends
    return gap > allowance * (1 if pareto_k > MAX_PARETO_K else 2.5)


def _poor_fit(problem: Problem, pareto_k: float) -> str:
    name = problem.family.name
    if name == "conditional":
        advice = "Try the other parameterisation (centred or not), tighter priors on the scales"
    elif name == "fullrank" or problem.structure.effects:
        advice = "Try family='conditional'"
    else:
        advice = "Try family='fullrank', or a higher rank in gvi.families.LowRank"
    return (
        f"The {name} family fits this posterior poorly (Pareto k {pareto_k:.2f}), so its spread "
        f"is probably too narrow. {advice}, or pm.sample, with "
        "gvi.gibbs_model for a robust loss."
    )
