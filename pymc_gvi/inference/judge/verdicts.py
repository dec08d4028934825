"""Decide whether a fit can be trusted, and if not, say what to try."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pymc.logprob.transforms import IntervalTransform
from pytensor.graph import ancestors
from scipy import stats

from pymc_gvi.compat import default_transform
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.draw import check, importance
from pymc_gvi.inference.draw.accuracy import MAX_ERROR
from pymc_gvi.inference.draw.chains import obstacle
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.judge import by_chains
from pymc_gvi.inference.judge.far_rows import far_rows
from pymc_gvi.inference.judge.sureness import too_sure
from pymc_gvi.inference.locate.rivals import other_modes, rivals
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inference.refine import train
from pymc_gvi.inference.runtime import finish
from pymc_gvi.inference.shifts import next_shift
from pymc_gvi.losses.log import LogLoss
from pymc_gvi.verdict import Finding, Verdict

#: A fit that another solver ran is near enough if its gradient puts it within this many sds.
NEAR = 0.5
#: A scale has collapsed if its log fell by the first number against the log-loss fit and the fit
#: is in trouble, or by the second and the rows that count are fitted exactly.
DEEP_FALL, FALL = 7, 2
#: The error allowed in the log of a density's integral.
MAX_MASS_ERROR = 0.02
#: The share of q's draws that may lie outside the support.
MAX_SPILL = 0.002


def judge(fit: Fit, rng: np.random.Generator) -> Fit:
    return fit.but(point=fit.params, verdict=_verdict(fit, rng))


def judge_unfinished(fit: Fit, rng: np.random.Generator, reason: Finding) -> Fit:
    """Judge a fit that the default solver did not finish, if its gradient shows it to be near."""
    if not next_shift(fit, fit.noise(rng, 256)).max(initial=0) < NEAR:
        return fit.but(verdict=Verdict((reason,)))
    return finish(by_chains.check(judge(fit.but(is_optimal=True, error=np.zeros(0)), rng), rng))


def _verdict(fit: Fit, rng: np.random.Generator) -> Verdict:
    problem, found = fit.problem, importance.compare(fit, rng)
    thetas, finite = found.thetas, np.isfinite(found.log_ratios)
    faults = list(_robustness(fit, thetas))
    if _is_a_point(fit, thetas):
        # The remaining checks measure in sds, and there are none left.
        runaway = Finding(
            "collapse",
            f"The automatic weight of {quoted(fit.target.automatic)} grew without bound, since the "
            "fit passes through tied values, and left q no spread.",
            "Give the loss a number as its weight, or model the ties.",
            fit.target.automatic[0],
        )
        return Verdict((runaway, *faults))
    faults += [
        *rivals(fit, thetas),
        *other_modes(fit),
        *too_sure(fit),
        *far_rows(fit, thetas),
        *_conflicts(fit, thetas),
        *train.cautions(problem, thetas),
    ]
    for block, caution in fit.objective.cautions(fit.params):
        message = f"{block.divergence!r} on {quoted(block.names)} {caution}"
        faults.append(Finding("bounded_divergence", message, variable=block.names[0]))
    spills = () if finite.all() else tuple(_support(fit, thetas, finite))
    reason = obstacle(fit) or "importance sampling could not tell, and no chains were run"
    has_failed = any(x.scope == "fit" and x.kind != "lack_of_fit" for x in faults)
    is_broken = has_failed and not fit.is_optimal
    checked = check.method(fit, "importance sampling") if found.is_right else f"none: {reason}"
    faults += [] if found.is_right else [*_solver(fit), *spills]
    return Verdict(tuple(faults), found.pareto_k, checked, found.is_near, found.is_right, is_broken)


def _solver(fit: Fit) -> Iterator[Finding]:
    name = fit.graph.layout.name_at(int(fit.error.argmax())) if fit.error.size else ""
    worst = f" {name!r} is furthest off." if name else ""
    if not fit.is_optimal:
        yield Finding(
            "not_converged",
            f"The fit did not converge.{worst} The posterior may be improper, or the loss may have "
            "jumps.",
            "Try tighter priors, a start= nearer to the data, gradient='score' for a loss with "
            "jumps, or pm.sample.",
            name,
        )
    elif fit.error.max(initial=0) > MAX_ERROR:
        is_conditional = fit.problem.family.name == "conditional"
        remedy = "non-centred group effects" if is_conditional else "family='conditional'"
        yield Finding(
            "not_converged",
            f"The fit still changes by {fit.error.max():.1f} sd with the random draws.{worst} "
            "The posterior is far from the family's shape.",
            f"Try tighter priors, {remedy}, or pm.sample.",
            name,
            fit.error.max(),
        )


def _robustness(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    target, layout = fit.target, fit.graph.layout
    centre = target.complete(thetas.mean(axis=0)[None])
    shares = target.on_samples({}).ignored(centre[:, : layout.size])
    ignored = {name: x[0] for name, x in shares.items()}
    is_troubled = fit.unsettled or not fit.is_optimal or max(ignored.values(), default=0) > 0.5
    is_troubled = is_troubled or (bool(ignored) and fit.problem.is_saturated)
    if fit.log_loss_fit is not None and not fit.request.is_bayes:
        for name in sorted(fit.problem.structure.scales):
            rise = np.min((centre[0, : layout.size] - fit.log_loss_fit.mean)[layout[name].columns])
            if (is_troubled and rise < -DEEP_FALL) or (rise < -FALL and _fits_exactly(fit, centre)):
                yield Finding(
                    "collapse",
                    f"The scale {name!r} collapsed towards zero, around rows that the model fits "
                    "exactly, such as tied values.",
                    "Give it a prior that vanishes at zero (InverseGamma), use a beta nearer to 1, "
                    "or model the ties.",
                    name,
                )
    for name, share in ignored.items():
        if share > 0.5:
            parts = "rows" if name in fit.graph.scorable else "groups"
            yield Finding(
                "minority",
                f"Most {parts} of {name!r} ({share:.0%}) were down-weighted, so the fit describes "
                "a minority.",
                "Check the likelihood against the data, or use a milder loss.",
                name,
                share,
            )
    for name, observation in fit.graph.observations.items():
        scored = target.data[name]
        if observation.has_imputed_limits and scored.loss != LogLoss():
            yield Finding(
                "assumed_censoring",
                f"{name!r} has no time of censoring for the rows that were not censored. Those "
                "were estimated, on the assumption that censoring is independent of the outcome.",
                variable=name,
            )
        for latent in _bounded_twins(fit.graph, name) if scored.loss != LogLoss() else ():
            yield Finding(
                "latent_censoring",
                f"{latent!r} looks like the censored rows of {name!r}, written as bounded latent "
                "values. The loss takes the rows that it sees for a whole sample, which biases "
                "the fit.",
                "Put all the rows in one pm.Censored, which the loss scores rightly.",
                name,
            )
        if caution := scored.loss.caution(scored.rows.total * scored.rows.scale):
            yield Finding("few_rows", f"In {name!r}, {caution}", variable=name)
    if fit.unsettled:
        yield Finding(
            "unsettled_weight",
            f"The automatic weight of {quoted(fit.unsettled)} did not settle.",
            "Use a milder loss or tighter priors, or give the loss a number as its weight.",
            fit.unsettled[0],
        )
    for name in (x for x in fit.graph.observations if "log_integral" in target.data[x].term.names):
        term, rows = target.data[name].term, target.data[name].rows.index
        error = np.abs(term.pointwise(["log_integral"], centre, 1.0, rows)).max()
        if not error < MAX_MASS_ERROR:
            yield Finding(
                "wrong_integral",
                f"The integral of the density of {name!r} is inaccurate at the fit: it should "
                "be 1, so the loss is wrong.",
                "Add a rule with gvi.losses.register_power_integral.",
                name,
                error,
            )


def _conflicts(fit: Fit, thetas: np.ndarray) -> Iterator[Finding]:
    """Find the weights that took a prior's pull for noise in the data, and so gave way to it."""
    target = fit.target
    names = [x for x in target.automatic if not target.losses[x].trusts_likelihood]
    if fit.log_loss_fit is None or not names:
        return
    mean = thetas.mean(axis=0)
    means, steps = target.complete(np.stack([mean, fit.log_loss_fit.mean])), thetas[:32] - mean
    # A weight that has given way hides the gap, so it is also found where the log loss ends up.
    at_plain, _ = target.reweighted(fit.log_loss_fit.mean + np.vstack([steps, -steps]))
    for name in names:
        totals, _ = replace(target.data[name].on_sample(None), weight=1.0).total(means, False)
        weight = max(target.weights[name], at_plain.weights[name]) / target.temperature
        # Under its own loss, a fit trails another by about half a nat a parameter at most.
        trails = weight * (totals[0] - totals[1]) > 3 + fit.problem.family.size
        # With every row on one side of a kink, the curvature and the weight are only rounding.
        has_vanished = 0 < target.weights[name] * np.abs(totals).max() < 1e-6
        if trails or has_vanished:
            yield Finding(
                "prior_conflict",
                f"The prior conflicts with {name!r}, and the automatic weight gave way to it, so "
                "the fit is far from the data.",
                "Widen the prior, or give the loss a number as its weight.",
                name,
            )


def _fits_exactly(fit: Fit, centre: np.ndarray) -> bool:
    """Say whether most rows that count have one density, as they do with no residuals."""
    for scored in fit.target.data.values():
        if "weight" in scored.term.names and scored.term.data.dtype.kind == "f":
            logp, weight = scored.pointwise(["logp", "weight"], centre, scored.rows.written_out())
            counted = logp[weight > LOW_WEIGHT]
            if counted.size >= 10 and stats.iqr(counted) < 0.03:
                return True
    return False


def _is_a_point(fit: Fit, thetas: np.ndarray) -> bool:
    """Say whether an automatic weight has grown until only rounding is left of a spread."""
    if fit.log_loss_fit is None or not fit.target.automatic:
        return False
    return bool((thetas.std(axis=0) < 1e-11 * fit.log_loss_fit.sd).any())


def _support(fit: Fit, thetas: np.ndarray, finite: np.ndarray) -> Iterator[Finding]:
    names = fit.problem.culprits(fit.target, fit.graph.with_start_state(thetas[~finite][:20]))
    if constraints := [name for name in names if fit.problem.labels.get(name) == "prior"]:
        raise GVIError(
            f"The Potential {quoted(constraints)} is a hard constraint that the posterior presses "
            "against, and q cannot stay inside it. Build it into the variable with a transform or "
            "pm.Truncated, or use pm.sample."
        )
    if (share := np.mean(~finite)) >= MAX_SPILL:
        yield Finding(
            "outside_support",
            f"The log density or loss of {quoted(names) or 'the model'} is not finite at "
            f"{share:.1%} of the draws: q spills over a bound, or the integral in a robust loss "
            "diverges.",
            "Give the variables a transform or priors that keep them in range, or use pm.sample.",
            names[0] if names else "",
            share,
        )


def _bounded_twins(graph: ModelGraph, name: str) -> Iterator[str]:
    """Name the free variables that share an observed one's distribution, but were given bounds."""
    model = graph.model
    if (observed := model.named_vars.get(name)) is None or observed.owner is None:
        return
    parents = set(model.free_RVs) & set(ancestors([observed]))
    for rv in model.free_RVs:
        is_twin = type(rv.owner.op) is type(observed.owner.op) and rv not in parents
        if is_twin and parents & set(ancestors([rv])):
            kinds = map(type, (model.rvs_to_transforms[rv], default_transform(rv.owner.op, rv)))
            if [issubclass(x, IntervalTransform) for x in kinds] == [True, False]:
                yield rv.name
