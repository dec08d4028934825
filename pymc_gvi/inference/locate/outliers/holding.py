"""Take a robust loss to the optimum that is nearest to the best explanation of the data.

This is how MM-estimators work (Yohai, 1987). The loss cannot be the judge, since its lowest optimum
may go through a cluster of outliers.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_gvi.inference.locate.fitter import Fitter, Optimum
from pymc_gvi.inference.locate.outliers import wording
from pymc_gvi.inference.locate.outliers.explanations import PULLING, Explanation, explain
from pymc_gvi.inference.locate.outliers.misfit import lack_of_fit
from pymc_gvi.inference.locate.outliers.rows import NEAR, Part, Rows
from pymc_gvi.inference.locate.outliers.wording import Reference
from pymc_gvi.inference.runtime import finish
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: The powers that are tried, in turn, for a fit that does not hold.
POWERS = (1.25, 1.5, 1.75, 2.0, 2.5)
#: Another explanation or optimum is a rival if it is within this many nats: over 5% as probable.
RIVAL_GAP = 3.0
#: Outliers that keep this weight may move a fit, and by this many sds they must not.
LEAST_WEIGHT, MOST_SHIFT = 1e-5, 1.0

#: Finds the explanations that contest the one given, and the user's choice if there is one.
Contest = Callable[[Explanation], tuple[list[Explanation], Explanation | None]]


def hold(
    fitter: Fitter,
    rows: Rows,
    plain: Gaussian,
    usual: Optimum,
    contest: Contest,
    began: Gaussian | None = None,
) -> Generator[Any, None, tuple[Optimum, tuple[Reference, ...]]]:
    """``plain`` is the log-loss fit, and ``usual`` the optimum that the loss reaches from there.

    If it ``began`` elsewhere, that start is not tried again.
    """
    own = Explanation.of(rows, usual.q, fitter.draws(usual.q))
    others, chosen = contest(own)
    if others:
        others.append(explain(fitter, rows, plain if rows.are_groups else usual.q, usual.q.mean))
        others = sorted((x for x in others if x.evidence > -np.inf), key=lambda x: -x.evidence)
        others = [x for x in others if not any(map(x.is_outvoted_by, others))]
    best = chosen or (others.pop(0) if others else own)
    graph, found, elsewhere = fitter.problem.graph, usual, [usual.q, plain, *(x.q for x in others)]
    if best is not own and best.q is not began:
        found = yield from fitter.anchored(usual.target, best.q, [usual] * usual.settled)
        if _is_sound(usual) and not _is_sound(found) and _holds(usual, best):
            found = usual
    misfits = () if chosen or _holds(usual, best) else tuple(lack_of_fit(rows, best.q.mean, False))
    if misfits and _is_sound(usual):
        found, best = (found, best) if _holds(found, best) and _is_sound(found) else (usual, own)
        return _fenced(fitter, found, best, elsewhere), (Reference(best, None, misfits),)
    found, holds_at = _fenced(fitter, found, best, elsewhere), None
    odd = [part for part, x in rows.split(best.distances > NEAR) if x.any()]
    is_automatic = all(part.loss.chooses_power for part in odd)
    if odd and (not _holds(found, best) or (is_automatic and not _is_firm(found, best))):
        harsher = _harsher(fitter, found, best, odd, elsewhere, False)
        if not harsher and is_automatic and not (_holds(found, best) or rows.are_groups):
            harsher = _harsher(fitter, found, best, odd, elsewhere, True)
        if harsher and is_automatic:
            found = harsher
        elif not _holds(found, best):
            holds_at = harsher.target.powers[odd[0].name] if harsher else np.inf

    least = best.evidence + (-RIVAL_GAP if chosen is None else RIVAL_GAP)
    findings = [wording.rival(graph, best, x) for x in others if _is_rival(x, best, least)][:1]
    is_same_loss = found.target.powers == usual.target.powers
    if is_same_loss and _holds(found, best) and not _holds(usual, best):
        open_target = replace(found.target, fences=usual.target.fences)
        gap = fitter.value(open_target, found.q) - fitter.value(open_target, usual.q)
        findings += [wording.lower_optimum(graph, best, usual.q, gap)] if gap > 0 else []
    return found, (Reference(best, holds_at, tuple(findings)),)


def _harsher(
    fitter: Fitter,
    found: Optimum,
    best: Explanation,
    parts: list[Part],
    elsewhere: list[Gaussian],
    is_tethered: bool,
) -> Optimum | None:
    """Return the fit at the lowest higher power that holds firmly, or else at the firmest.

    A loss that ``is_tethered`` to the explanation cannot take its outliers back in.
    """
    holding = []
    for power in (x for x in POWERS if x > min(part.loss.power for part in parts)):
        raised = {part.name: max(part.loss.power, power) for part in parts}
        target = replace(found.target, fences=()).at_powers(raised)
        target = target.tethered(best.q.mean) if is_tethered else target
        trial = _fenced(fitter, finish(fitter.anchored(target, best.q)), best, elsewhere)
        if _holds(trial, best) and _is_sound(trial):
            holding.append(trial)
            if _is_firm(trial, best):
                break
    return max(holding, key=_barrier, default=None)


def _is_rival(other: Explanation, best: Explanation, least: float) -> bool:
    # In clean data too, some more rows can be left out with only a small loss of evidence.
    is_better = other.evidence > best.evidence and other.taken_in(best.q.mean).any()
    return other.evidence > least and bool(is_better or best.taken_in(other.q.mean).any())


def _fenced(
    fitter: Fitter, optimum: Optimum, explanation: Explanation, others: list[Gaussian]
) -> Optimum:
    """Bar the way from an optimum that holds to the outliers that other fits go through."""
    target, q = optimum.target, optimum.q
    # On more rows than these, the optimum moves and the ridge around it is far too high to cross.
    if target.is_sampled or not _holds(optimum, explanation):
        return optimum
    clusters = {x.tobytes(): x for other in others if (x := explanation.taken_in(other.mean)).any()}
    normals = (explanation.rows.approach(q.mean, x) for x in clusters.values())
    fences = [fitter.fence(target, q, x) for x in normals if 0 < x @ x < np.inf]
    return replace(optimum, target=replace(target, fences=(*target.fences, *filter(None, fences))))


def _holds(optimum: Optimum, explanation: Explanation) -> bool:
    return not explanation.taken_in(optimum.q.mean).any()


def _is_firm(optimum: Optimum, explanation: Explanation) -> bool:
    """Say whether a high ridge bars the way to the outliers, and they hardly pull on the fit."""
    rows, q = explanation.rows, optimum.q
    is_out = explanation.distances > PULLING
    if rows.are_groups:
        return True  # Groups are few, and a higher power would inflate their scale.
    if _barrier(optimum) < RIVAL_GAP or not is_out.any():
        return _barrier(optimum) >= RIVAL_GAP
    full = rows.target.complete(q.mean[None])
    data = optimum.target.data
    weights = np.hstack([data[x.name].loss_weights(full, x.rows).ravel() for x in rows.parts])
    if not (pulling := is_out * weights * (weights > LEAST_WEIGHT)).any():
        return True
    slopes = rows.loss(pulling[None])(q.mean[None])[1]
    return not (np.abs(q.times_covariance(slopes)) > MOST_SHIFT * q.sd).any()


def _barrier(optimum: Optimum) -> float:
    """Return the lowest ridge on the way to the outliers. If it is low, a fence cuts off mass."""
    return min((fence.height for fence in optimum.target.fences), default=np.inf)


def _is_sound(optimum: Optimum) -> bool:
    target = optimum.target
    shares = target.ignored(optimum.q.mean[None])
    return optimum.settled and all(share[0] <= 0.5 for share in shares.values())
