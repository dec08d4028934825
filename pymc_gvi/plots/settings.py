"""How a fit depends on a setting."""

import numpy as np

from pymc_gvi.axes import (
    Axes,
    axes_or_new,
    by_variable,
    finish,
    interval,
    interval_title,
    panels,
    plain,
)
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.workflow import Sweep, Tuning
from pymc_gvi.workflow.draws import Names, draw_tables

#: The most entries that Matplotlib's colours tell apart.
MAX_ENTRIES = 10


def sweep(
    fits: Sweep, var_names: Names = None, *, prob: float = 0.9, ax: "Axes | None" = None
) -> Axes:
    """Draw posterior medians and central intervals against the setting that was swept.

    Each variable gets axes of its own, within the place of ``ax``. The top ones are returned.

    Parameters
    ----------
    fits
        What :func:`~pymc_gvi.sweep` returned.
    var_names
        The posterior variables to show, all by default.
    prob
        The probability in each interval.
    ax
        The axes to draw on, by default new ones.
    """
    if not isinstance(fits, Sweep):
        raise GVIError("fits must be what gvi.sweep returned. For other fits, use plots.forest.")
    tables = draw_tables(fits, var_names)
    variables = by_variable(next(iter(tables.values())).columns)
    if long := [name for name, labels in variables.items() if len(labels) > MAX_ENTRIES]:
        raise GVIError(
            f"{quoted(long)} has over {MAX_ENTRIES} entries, which is more than this plot holds. "
            "Choose other variables with var_names, or use plots.forest."
        )
    axes = panels(ax, [3 / len(variables) ** 0.5] * len(variables))
    for own, (name, labels) in zip(axes, variables.items(), strict=True):
        bands = np.array([interval(table[labels], prob) for table in tables.values()]).T
        for label, (low, median, high) in zip(labels, bands, strict=True):
            (line,) = own.plot(list(tables), median, "o-", markersize=4, label=plain(label))
            own.fill_between(list(tables), low, high, color=line.get_color(), alpha=0.2, lw=0)
        own.set(xscale="log" if fits.parameter.endswith("weight") else "linear", ylabel=plain(name))
        if labels[1:]:
            own.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes[0].set_title(interval_title(prob))
    axes[-1].set_xlabel(fits.parameter)
    return axes[0]


def tuning(result: Tuning, *, ax: "Axes | None" = None) -> Axes:
    """Draw the estimated error of each beta, and mark the choice.

    Parameters
    ----------
    result
        What :func:`~pymc_gvi.tune` returned.
    ax
        The axes to draw on, by default new ones.
    """
    if not isinstance(result, Tuning):
        raise GVIError("result must be what gvi.tune returned.")
    table, ax = result.table, axes_or_new(ax)
    ax.plot(table.index, table["error"], "o-", label="squared bias + variance")
    ax.plot(table.index, table["variance"], "--", label="variance")
    if len(failed := table[~table["converged"]]):
        ax.plot(failed.index, failed["error"], "x", color="C3", markersize=10, label="not trusted")
    ax.axvline(result.beta, color="grey", linestyle=":", label=f"chosen: {result.beta:g}")
    ax.set_yscale("log")
    return finish(ax, "beta", "error, in the pilot's posterior variances")
