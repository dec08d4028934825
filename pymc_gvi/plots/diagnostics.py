"""What each row did, and how the solver fared."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr

from pymc_gvi import workflow
from pymc_gvi.api.storage import record
from pymc_gvi.axes import Axes, axes_or_new, by_name, finish, plain
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import entry_labels
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.workflow.draws import select_one

#: The most rows that are named on a plot.
MAX_NAMED = 12


def observation_weights(
    idata: ArviZData, var_name: str | None = None, *, ax: "Axes | None" = None
) -> Axes:
    """Draw how fully each row counted, and name the rows that counted least.

    Parameters
    ----------
    idata
        What :func:`~pymc_gvi.sample` or :func:`~pymc_gvi.observation_weights` returned.
    var_name
        The observed variable, if there are several.
    ax
        The axes to draw on, by default new ones.
    """
    dataset = idata if isinstance(idata, xr.Dataset) else workflow.observation_weights(idata)
    variable = dataset[select_one(var_name, dataset.data_vars)]
    weights = variable.to_numpy().ravel()
    rows, is_low = np.arange(weights.size), weights < LOW_WEIGHT
    ax = axes_or_new(ax)
    ax.plot(rows[~is_low], weights[~is_low], ".", label=f"counted ({(~is_low).sum()})")
    label = f"under {LOW_WEIGHT} ({is_low.sum()})"
    ax.plot(rows[is_low], weights[is_low], "x", color="C3", label=label)
    _name_rows(ax, variable, np.argsort(weights)[: min(is_low.sum(), MAX_NAMED)])
    ax.set_ylim(-0.05, 1.05)
    return finish(ax, _positions(variable), f"weight in the fit of {variable.name}")


def influence(
    results: Mapping[Any, xr.Dataset] | xr.Dataset,
    var_name: str | None = None,
    *,
    ax: "Axes | None" = None,
) -> Axes:
    """Draw the influence of each row and name the three largest, or draw influence curves.

    Parameters
    ----------
    results
        What :func:`~pymc_gvi.influence` returned, or a dict of those by name.
    var_name
        The observed variable, if there are several.
    ax
        The axes to draw on, by default new ones.
    """
    named = by_name(results, "influence")
    if not named or not all(isinstance(x, xr.Dataset) for x in named.values()):
        raise GVIError("results must be what gvi.influence returned, or a dict of those by name.")
    shifts = {key: x[select_one(var_name, x.data_vars)] for key, x in named.items()}
    ax = axes_or_new(ax)
    for (key, shift), marker in zip(shifts.items(), cycle(".x+1"), strict=False):
        if shift.dims == ("value",):
            ax.plot(np.sort(shift["value"]), shift.sortby("value"), label=plain(key))
            xlabel = f"{shift.name} of the added point"
        else:
            ax.plot(shift.to_numpy().ravel(), marker, label=plain(key))
            _name_rows(ax, shift, np.argsort(-shift.to_numpy().ravel())[:3])
            ax.margins(y=0.15)
            xlabel = _positions(shift)
    return finish(ax, xlabel, "shift of the posterior mean, in sds")


def convergence(fits: Any, *, ax: "Axes | None" = None) -> Axes:
    """Draw how far the objective was from its last value at each step.

    A robust fit passes through the log loss and milder powers first, so its objective jumps.

    Parameters
    ----------
    fits
        What :func:`~pymc_gvi.sample`, :func:`~pymc_gvi.fit` or ``pm.fit`` returned, or a dict of
        those by name.
    ax
        The axes to draw on, by default new ones.
    """
    histories = {}
    for key, fit in by_name(fits, "objective").items():
        if hasattr(fit, "hist"):
            histories[key] = np.asarray(fit.hist)
        elif "variational" in from_arviz(fit):
            histories[key] = record.read(fit).vectors["history"]
        if not len(histories.get(key, ())):
            raise GVIError(
                f"{key!r} has no history of an objective. Fit it first, or leave it out if its "
                "draws are not from gvi.sample."
            )
    ax = axes_or_new(ax)
    for key, history in histories.items():
        steps = np.arange(1, len(history) + 1)
        ax.plot(steps, np.abs(history - history[-1]), ".-", markersize=3, label=plain(key))
    ax.set_yscale("symlog", linthresh=1e-3)
    ax.set_ylim(bottom=0)
    return finish(ax, "step", "distance from the last objective", getattr(fits, "parameter", None))


def _name_rows(ax: Axes, variable: xr.DataArray, rows: np.ndarray) -> None:
    heights, labels = variable.to_numpy().ravel(), entry_labels(variable)
    style: dict[str, Any] = {"rotation": 90, "ha": "center", "fontsize": "x-small"}
    for row in rows:
        label = plain(labels[row][len(str(variable.name)) + 1 : -1])
        ax.annotate(label, (row, heights[row]), (0, 6), textcoords="offset points", **style)


def _positions(variable: xr.DataArray) -> str:
    return f"position along {' and '.join(map(str, variable.dims))}"
