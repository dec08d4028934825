"""How a fit depends on a setting."""

import numpy as np

from pymc_gvi.axes import Axes, axes_or_new, finish, interval, interval_title, plain
from pymc_gvi.errors import GVIError
from pymc_gvi.workflow import Sweep, Tuning
from pymc_gvi.workflow.draws import Names, draw_tables

#: The most entries that Matplotlib's colours tell apart.
MAX_ENTRIES = 10


def sweep(
    fits: Sweep, var_names: Names = None, *, prob: float = 0.9, ax: "Axes | None" = None
) -> Axes:
    """Draw posterior medians and central intervals against the setting that was swept.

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
    values, labels = list(tables), next(iter(tables.values())).columns
    if len(labels) > MAX_ENTRIES:
        raise GVIError(
            f"There are {len(labels)} entries, and this plot holds {MAX_ENTRIES}. Choose some with "
            "var_names, or use plots.forest."
        )
    bands = np.array([interval(table, prob) for table in tables.values()]).T
    ax = axes_or_new(ax)
    for label, (low, median, high) in zip(labels, bands, strict=True):
        (line,) = ax.plot(values, median, "o-", markersize=4, label=plain(label))
        ax.fill_between(values, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if fits.parameter.endswith("weight"):
        ax.set_xscale("log")
    return finish(ax, fits.parameter, interval_title(prob))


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
