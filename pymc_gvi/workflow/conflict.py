"""How far each top-level prior and the data disagree, and how much each of them matters."""

import json
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pytensor.graph import Variable
from scipy import stats

from pymc_gvi.axes import variable_of
from pymc_gvi.compat import ArviZData
from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.graph.distributions import is_a
from pymc_gvi.graph.labels import entry_labels, labelled
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import Prior
from pymc_gvi.graph.snapshot import MAY_BE_FLAT
from pymc_gvi.graph.structure.effects import prior_form
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.sparse_fitter import fitter_for
from pymc_gvi.inference.runtime import finish, fit_settings
from pymc_gvi.numerics.execute.rewrites import unchecked
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.newton import newton
from pymc_gvi.workflow.draws import varying_sd
from pymc_gvi.workflow.fitted import Fitted

#: A prior and the data conflict if they lie this many sds of their difference apart.
CONFLICT = 2.5
#: In place of its prior, a variable gets a Normal this many of its sds wide. The data say nothing
#: of it if they leave this share of that.
VAGUE, NO_SAY = 100.0, 0.3
#: The most entries of a variable that are listed.
MAX_ENTRIES = 200
#: The elements that are computed for the sensitivities, which on large data limits the draws.
BUDGET = 1e10
#: The draws from each prior, and the smallest tail that they measure.
DRAWS, RARE = 4000, 2e-3
#: This far on, a log or a logit has come to the end of its range.
EDGE = 15.0
COLUMNS = ["prior", "data", "posterior", "conflict", "prior_sensitivity", "loss_sensitivity"]


def prior_conflict(idata: ArviZData, model: pm.Model | None = None, **choices: Any) -> pd.DataFrame:
    """Measure how far each top-level prior and the data disagree, and how much each matters.

    Parameters
    ----------
    idata
        A fit by any method.
    model
        The model that was fitted. By default, the model in context.
    **choices
        As in :func:`restore`.

    Returns
    -------
    DataFrame
        A row for each entry of each variable that pools no groups, if it has up to 200.

        ``prior``, ``data``, ``posterior``
            The prior's median, the estimate under the fitted loss with no top-level priors, and
            the posterior's median.
        ``conflict``
            How surprising the data are under the prior, in sds of a Normal. Beyond 2.5 either way,
            they conflict. It is missing for a flat prior, and where the data say nothing.
        ``prior_sensitivity``, ``loss_sensitivity``
            How far the posterior moves, in sds, if the top-level priors or the fitted loss count
            twice. It is a first-order figure, which holds under KL only.
        ``chance_wrong``
            Only under :class:`Doubt`: the posterior probability that the prior is wrong.
    """
    if not (fitted := Fitted(idata, model, **choices)).saved:
        fitted.check_rows()
    return conflict_table(fitted, fitted.many_thetas())


@fit_settings()
def conflict_table(fitted: Fitted, thetas: np.ndarray) -> pd.DataFrame:
    fit, attributes = fitted.fit, fitted.posterior.attrs
    graph, target = fit.graph, fit.target
    top_level = [x for x in graph.layout.continuous if x.name not in fit.problem.structure.pooled]
    slots = [slot for slot in top_level if 0 < slot.size <= MAX_ENTRIES]
    if not slots or fit.problem.structure.is_network:
        return pd.DataFrame(columns=COLUMNS, dtype=float)
    draws = thetas[:, : graph.layout.size]
    alone, has_say = _data_alone(fit, slots, draws)
    some = slice(None, None, max(int(len(thetas) * target.cost // BUDGET), 1))
    # A prior that counts twice is the square of its density on the variable's own scale.
    rvs = [graph.free[slot.name] for slot in top_level]
    logps = graph.express(graph.model.logp(rvs, jacobian=False, sum=False))
    doubts = [pt.softplus(wide - right) for right, wide in fit.problem.doubts.values()]
    (prior,) = graph.evaluate([pt.add(*(x.sum() for x in (*logps, *doubts)))], draws[some])
    losses = sum(x.total(thetas[some], False)[0] for x in target.data.values()) / target.temperature
    energies = np.stack([-prior, losses])
    energies -= energies.mean(axis=1, keepdims=True)
    energies *= 1 if fitted.is_kl else np.nan
    densities = dict(zip((x.name for x in top_level), logps, strict=True))
    found = draws[some], alone, has_say, energies
    table = pd.concat(_rows(fit, x, densities[x.name], *found) for x in slots)
    if "chance_wrong" in attributes:
        chances = json.loads(attributes["chance_wrong"])
        own = (chances.get(x, chances.get(variable_of(x))) for x in table.index)
        table["chance_wrong"] = list(own)
    return table.astype(float)


def _data_alone(fit: Fit, slots: list[Slot], draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit again with no priors on these variables. Return the estimate, and draws about it.

    Also say which coordinates the data have a say in.
    """
    problem, mean, rng = fit.problem, draws.mean(axis=0), np.random.default_rng(0)
    if not problem.has_gradient:
        return np.stack([mean, mean]), np.zeros(len(mean), bool)
    is_bounded = fit.graph.layout.marks(problem.structure.scales)
    wide = np.where(is_bounded, 10, VAGUE * (draws.std(axis=0) + np.abs(mean)))
    vague = {
        x.name: -(((x.input - x.read(mean[None])[0]) / x.read(wide[None])[0]) ** 2) / 2
        for x in slots
    }
    target = problem.plain if problem.without_gradient else fit.target.untethered()
    target = replace(target, prior=problem.prior(instead=vague), temperature=1.0)
    pattern, sharpness = problem.family.pilot, 1.0
    q = Gaussian.independent(pattern, mean, draws.std(axis=0) / 3)
    if problem.structure.pooled or isinstance(problem.family, BoundSparse):
        q = finish(fitter_for(problem, rng).settle(target, q)).q
    else:
        # The peak of a likelihood, unlike its mean, is the same on any scale.
        sharpness, noise = 10.0, pattern.noise(rng)

        def energy(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, slopes = target.energy(thetas)
            return sharpness**2 * values, sharpness**2 * slopes

        q = list(islice(newton(energy, q, noise, 0.05), 100))[-1].q
    steps = sharpness * q.scale(q.pattern.noise(rng, 256))
    return q.mean + np.vstack([0 * mean, steps]), sharpness * q.sd < NO_SAY * wide


def _rows(
    fit: Fit,
    slot: Slot,
    density: Variable,
    draws: np.ndarray,
    alone: np.ndarray,
    has_say: np.ndarray,
    energies: np.ndarray,
) -> pd.DataFrame:
    """Compare on the unconstrained scale, or on the variable's own if that mixes up the entries."""
    graph, name = fit.graph, slot.name
    (one,) = graph.observe([graph.constrained[name]])
    prior, is_learnt = Prior(graph, [name]), bool(fit.problem.structure.involves[name])
    is_plain = one.shape == slot.shape
    is_plain = is_plain and (density.ndim == one.ndim if is_learnt else prior.factorises)
    # A wrong prior inflates the noise that it is scaled by, and would hide behind that.
    parents = np.where(has_say, alone[0], draws.mean(axis=0))

    def own(values: np.ndarray, of: Variable = graph.constrained[name]) -> np.ndarray:
        thetas = np.tile(parents, (len(values), 1))
        thetas[:, slot.columns] = values
        return graph.evaluate([of], thetas)[0].reshape(len(values), -1)

    # Short steps carry the data's sd to that scale, where whole ones could overflow.
    near = alone[0] + (alone - alone[0]) / 100
    before, data, after = (
        x if is_plain else own(x)
        for x in (_prior_draws(fit, name, parents), near[:, slot.columns], draws[:, slot.columns])
    )
    says = has_say[slot.columns] if is_plain else has_say[slot.columns].all()
    estimate, centre = np.where(says, data[0], np.nan), np.median(after, axis=0)
    with np.errstate(all="ignore"):
        median, conflict = _against_prior(before, estimate, 100 * data.std(axis=0))
        # Data that only bound a variable may still have dragged it far from its prior.
        dragged = _against_prior(before, centre, after.std(axis=0))[1]
        conflict = np.where(says, conflict, np.where(abs(dragged) > CONFLICT, dragged, np.nan))
        if is_plain and (mu := _normal_centre(graph, slot)) is not None:
            median = np.broadcast_to(graph.observe([mu], parents)[0], slot.shape).ravel()
        places = np.stack([median, np.where(says, estimate, centre), centre])
        if is_plain:
            # A value is no surprise where the prior is as dense as at its median, out to its end.
            points = np.nan_to_num([*places[:2], places[1] + EDGE * np.sign(conflict)])
            heights = own(points, density)
            fall = heights[0] - np.fmin(*heights[1:])
            conflict = np.sign(conflict) * np.fmin(abs(conflict), np.sqrt(2 * fall.clip(0)))
            places = np.where(np.isnan(places), np.nan, own(np.nan_to_num(places)))
        standard = (after - after.mean(axis=0)) / varying_sd(after)
    slopes = energies @ np.stack([standard, standard**2 / 2]) / len(standard)
    places[1] = np.where(says, places[1], np.nan)
    columns = np.vstack([places, conflict, np.log(2) * np.hypot(*slopes)])
    index = entry_labels(labelled(graph.labels, {name: one})[name])
    return pd.DataFrame(columns.T, index, COLUMNS)


def _normal_centre(graph: ModelGraph, slot: Slot) -> Variable | None:
    """Return the exact median of a prior that is Normal on the unconstrained scale."""
    rv, form = graph.free[slot.name], prior_form(graph, slot)
    is_normal = is_a(rv, pm.Normal) or is_a(rv, pm.LogNormal)
    return graph.express([form[0]])[0] if form and is_normal else None


def _against_prior(draws: np.ndarray, data: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the prior's medians, and the Normal scores of the data's estimates under it."""
    low, median, high = np.quantile(draws, stats.norm.cdf([-1, 0, 1]), axis=0)
    below = stats.norm.cdf(data, draws, sd).mean(axis=0)
    scores = stats.norm.ppf(below.clip(RARE, 1 - RARE))
    # Further out the draws are too few, and each side of the prior is taken for a Normal's.
    beyond = np.abs(data - median) / np.hypot(np.where(data > median, high, low) - median, sd)
    is_beyond = np.minimum(below, 1 - below) < RARE
    return median, np.where(is_beyond, np.sign(scores) * np.maximum(beyond, abs(scores)), scores)


def _prior_draws(fit: Fit, name: str, parents: np.ndarray) -> np.ndarray:
    """Return unconstrained draws from a prior, or NaN if it may be flat."""
    graph, slot = fit.graph, fit.graph.layout[name]
    rv, transform = graph.free[name], graph.model.rvs_to_transforms[graph.free[name]]
    if isinstance(rv.owner.op, MAY_BE_FLAT):
        return np.full((DRAWS, slot.size), np.nan)
    fresh = rv.owner.clone().outputs[rv.index]
    if any(isinstance(x, Ordered) for x in getattr(transform, "transform_list", [transform])):
        fresh = pt.sort(fresh)
    free = transform.forward(fresh, *rv.owner.inputs) if transform else fresh
    graphs = unchecked(graph.express([pt.as_tensor(getattr(free, "values", free))]))
    (draws,) = graph.evaluate(graphs, np.broadcast_to(parents, (DRAWS, graph.layout.size)))
    return draws.reshape(DRAWS, -1)
