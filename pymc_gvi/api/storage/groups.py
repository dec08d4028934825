"""Turn draws into labelled ArviZ data."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from pymc.backends.arviz import find_constants

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.labels import by_group, by_row, labelled
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target

#: The most numbers that the returned draws may hold: 8 GB.
MAX_ELEMENTS = 1e9


def stored_names(
    graph: ModelGraph, var_names: Sequence[str] | None, draws: int, per_row: int = 0
) -> list[str]:
    """Return the free variables and the chosen Deterministics, or refuse if they are too large.

    ``per_row`` counts the other numbers that are stored for each draw.
    """
    model = graph.model
    free, derived = [rv.name for rv in model.free_RVs], [x.name for x in model.deterministics]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if unknown := [name for name in wanted if name not in free + derived]:
            raise GVIError(
                f"var_names has {quoted(unknown)}, but the free variables and Deterministics are "
                f"{quoted(free + derived)}."
            )
        derived = [name for name in derived if name in wanted]
    else:
        derived = [name for name in derived if not hasattr(model[name].tag, "is_on_request")]
    values = graph.observe(graph.express([model[name] for name in derived])) if derived else []
    sizes = {name: x.size for name, x in zip(derived, values, strict=True)}
    sizes |= {slot.name: slot.size for slot in graph.layout} | {"log_likelihood": per_row}
    if (total := draws * sum(sizes.values())) > MAX_ELEMENTS:
        raise GVIError(
            f"{draws} draws would take {8e-9 * total:.0f} GB, mostly for "
            f"{max(sizes, key=sizes.__getitem__)!r}; the limit is {8e-9 * MAX_ELEMENTS:.0f} GB. "
            "Ask for fewer draws, limit the Deterministics with var_names, or leave out "
            "log_likelihood."
        )
    return free + derived


def row_groups(problem: Problem, target: Target, thetas: np.ndarray) -> dict[str, xr.Dataset]:
    """Return the groups that hold the data, and how fully each row of it counted."""
    graph = problem.graph
    if problem.partitions:
        return {}
    observed = {name: np.atleast_1d(x.data) for name, x in graph.observations.items()}
    constants = {name: graph.data_of(graph.model[name]) for name in find_constants(graph.model)}
    groups = {
        "observed_data": labelled(graph.labels, observed),
        "constant_data": labelled(graph.labels, constants),
        "observation_weights": _weights(graph, target, thetas),
    }
    return {name: group.copy(deep=True) for name, group in groups.items() if group}


def _weights(graph: ModelGraph, target: Target, thetas: np.ndarray) -> xr.Dataset:
    """A row that had a sample weight of 0 was not in the fit, and gets NaN."""
    count = int(np.clip(1e7 // target.on_samples({}).cost, 4, 1000))
    some = thetas[:: -(-len(thetas) // count)]
    found = {
        name: x.offered.filled(x.loss_weights(some, x.offered.index).mean(axis=0), np.nan)
        for name, x in target.data.items()
    }
    dataset = by_row(graph, {name: found[name] for name in graph.observations})
    for group in (x for x in target.groups if x.rest):
        for key, effect in zip(group.keys, group.groups.names, strict=True):
            dataset[key] = by_group(graph, (key, effect), found[group.name])
    return dataset


def pointwise_groups(
    graph: ModelGraph, target: Target, thetas: np.ndarray, chains: int
) -> dict[str, xr.Dataset]:
    """Return each row's log likelihood, and its unweighted loss, at each full draw."""
    logps, losses = {}, {}
    for name in graph.observations:
        logps[name], losses[name] = target.data[name].pointwise(["logp", "loss"], thetas)
    return {
        "log_likelihood": labelled(graph.labels, logps, chains),
        "loss": labelled(graph.labels, losses, chains),
    }
