"""How far each top-level prior and the data disagree, and how much each of them matters."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from scipy import stats

from pymc_gvi.bambi_models import in_pymc_terms
from pymc_gvi.compat import ArviZData
from pymc_gvi.execute.rewrites import split_checks
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.graph.model import MAY_BE_FLAT
from pymc_gvi.graph.prior import Prior, prior_term
from pymc_gvi.objective.labels import entry_labels, labelled, on_own_scale
from pymc_gvi.objective.runtime import fit_settings
from pymc_gvi.storage.restoring import restore_fit
from pymc_gvi.workflow.draws import own_thetas

#: A prior and the data conflict if they lie this many sds of their difference apart.
CONFLICT = 2.5
#: The data say nothing of a parameter if they hold less than this share of its precision,
#: times the root of the number of coordinates, with which the noise in that share grows.
NO_SAY = 1e-3
#: The most entries of a variable that are listed.
MAX_ENTRIES = 200
#: The elements that are computed for the sensitivities, which on large data limits the draws.
BUDGET = 1e10
#: The draws from each prior, and the smallest tail that they measure.
DRAWS, RARE = 4000, 2e-3
COLUMNS = ["prior", "data", "posterior", "conflict", "prior_sensitivity", "loss_sensitivity"]


def prior_conflict(idata: ArviZData, model: pm.Model | None = None) -> pd.DataFrame:
    """Measure how far each top-level prior and the data disagree, and how much each matters.

    Parameters
    ----------
    idata
        What :func:`sample` returned.
    model
        The model that was fitted. By default, the model in context.

    Returns
    -------
    DataFrame
        A row for each entry of each top-level variable of up to 200 entries.

        ``prior``, ``data``, ``posterior``
            The prior's median, where the data alone put the entry under the fitted loss, and the
            posterior's centre.
        ``conflict``
            How surprising the data are under the prior, in sds of a Normal. Beyond 2.5 either way,
            they conflict. It is missing for a flat prior, and where the data say nothing.
        ``prior_sensitivity``, ``loss_sensitivity``
            How far the posterior moves, in sds, if the top-level priors or the fitted loss count
            twice. It is a first-order figure, which holds under KL only.
    """
    idata, model = in_pymc_terms(idata, model)
    fit = restore_fit(idata, model)
    return conflict_table(fit, own_thetas(fit, idata))


@fit_settings()
def conflict_table(fit: Fit, thetas: np.ndarray) -> pd.DataFrame:
    graph, target, size = fit.graph, fit.target, fit.graph.layout.size
    top_level = [x for x in graph.layout.continuous if x.name not in fit.problem.structure.effects]
    slots = [slot for slot in top_level if 0 < slot.size <= MAX_ENTRIES]
    if not slots or fit.problem.structure.is_network:
        return pd.DataFrame(columns=COLUMNS, dtype=float)
    names, draws = [slot.name for slot in slots], thetas[:, :size]
    columns, centre = graph.layout.indices(names), draws.mean(axis=0)
    sd, entries = draws[:, columns].std(axis=0), np.arange(len(columns))
    standard = (draws - centre)[:, columns] / sd

    # Move each entry by one sd, and the others along with it. Then take its own prior away.
    directions = standard.T @ (draws - centre) / len(draws)
    # The chance correlations in those directions add as much curvature as do those in these.
    chance = standard.T * np.resize([1, -1], len(draws)) @ (draws - centre) / len(draws)
    chance[entries, columns] = 0
    by_chance = target.energy(centre + np.vstack([chance, -chance, 0 * centre]), False)[0]
    prior = prior_term(graph, [slot.name for slot in top_level], "numpy")
    # An entry's own prior is its variable's joint one, if that ties the entries together.
    is_own = columns[:, None] == np.arange(size)
    for slot in (x for x in slots if not Prior(graph, [x.name]).factorises):
        is_own[np.isin(columns, np.r_[slot.columns]), slot.columns] = True
    rises = []
    for side in (1, -1):
        alone = centre + side * directions * is_own
        total = target.energy(np.vstack([centre, centre + side * directions]), False)[0]
        own = prior.total(graph.with_start_state(np.vstack([centre, alone])), gradient=False)[0]
        rises.append((total - own)[1:] - (total - own)[0])
    share = sum(rises) - sum(np.split(by_chance[:-1] - by_chance[-1], 2))
    slope = (rises[0] - rises[1]) / 2
    # A straight move leaves the funnel of a group scale. But over the posterior, the slopes of
    # prior and data cancel, and their curvatures add up to 1.
    pulls = prior.total(thetas)[1][:, columns] * sd
    is_scale = np.isin(columns, graph.layout.indices(fit.problem.structure.group_scales))
    slope = np.where(is_scale, -pulls.mean(axis=0), slope)
    share = np.where(is_scale, 1 - (pulls * standard).mean(axis=0), share)
    share[is_scale & bool(fit.problem.blocks)] = np.nan
    share = np.where(share > NO_SAY * np.sqrt(size), share, np.nan)
    data = centre[columns] - sd * slope / share

    median, conflicts = _against_prior(
        np.hstack([_prior_draws(fit, x) for x in names]), data, sd / share**0.5
    )
    places = np.tile(centre, (3, 1))
    places[:2, columns] = median, data
    table = _labelled(fit, names, places)
    table["conflict"] = conflicts
    some = slice(None, None, max(int(len(thetas) * target.cost // BUDGET), 1))
    energies = {
        "prior_sensitivity": prior.total(thetas[some], gradient=False)[0],
        "loss_sensitivity": target.scored_losses(thetas[some]),
    }
    powers = np.stack([standard[some], standard[some] ** 2 / 2])
    for name, energy in energies.items():
        slopes = (energy - energy.mean()) @ powers / len(energy)
        table[name] = np.nan if fit.problem.blocks else np.log(2) * np.hypot(*slopes)
    return table


def _against_prior(draws: np.ndarray, data: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the prior's medians, and the Normal scores of the data's estimates under it."""
    low, median, high = np.quantile(draws, stats.norm.cdf([-1, 0, 1]), axis=0)
    below = stats.norm.cdf(data, draws, sd).mean(axis=0)
    scores = stats.norm.ppf(below.clip(RARE, 1 - RARE))
    # Further out the draws are too few, and each side of the prior is taken for a Normal's.
    beyond = np.abs(data - median) / np.hypot(np.where(data > median, high, low) - median, sd)
    is_beyond = np.minimum(below, 1 - below) < RARE
    return median, np.where(is_beyond, np.sign(scores) * np.maximum(beyond, abs(scores)), scores)


def _prior_draws(fit: Fit, name: str) -> np.ndarray:
    """Return unconstrained draws from a prior, or NaN if it may be flat."""
    graph, slot = fit.graph, fit.graph.layout[name]
    rv, transform = graph.free[name], graph.model.rvs_to_transforms[graph.free[name]]
    if isinstance(rv.owner.op, MAY_BE_FLAT):
        return np.full((DRAWS, slot.size), np.nan)
    fresh = rv.owner.clone().outputs[rv.index]
    if any(isinstance(x, Ordered) for x in getattr(transform, "transform_list", [transform])):
        fresh = pt.sort(fresh)
    free = transform.forward(fresh, *rv.owner.inputs) if transform else fresh
    graphs = split_checks(graph.express([pt.as_tensor(getattr(free, "values", free))]))[0]
    (draws,) = graph.evaluate(
        graphs, np.broadcast_to(graph.start[: graph.layout.size], (DRAWS, graph.layout.size))
    )
    return draws.reshape(DRAWS, -1)


def _labelled(fit: Fit, names: list[str], places: np.ndarray) -> pd.DataFrame:
    """Put three unconstrained points on the variables' own scales, where those are one to one."""
    graph, parts = fit.graph, []
    own = on_own_scale(graph, np.where(np.isfinite(places), places, places[-1]))
    for slot in (graph.layout[name] for name in names):
        values, label = places[:, slot.columns], slot.value_name
        if own[slot.name].shape == values.shape:
            values, label = np.where(np.isfinite(values), own[slot.name], np.nan), slot.name
        index = entry_labels(labelled(graph.labels, {label: np.zeros(slot.shape)})[label])
        parts.append(pd.DataFrame(values.T, index, COLUMNS[:3]))
    return pd.concat(parts)
