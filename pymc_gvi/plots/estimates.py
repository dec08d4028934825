"""Posteriors and predictions."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from pymc_gvi.axes import (
    Axes,
    axes_or_new,
    by_name,
    draw_forest,
    finish,
    interval,
    interval_title,
    label_dates,
    plain,
)
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inputs import Columns, as_matrix, as_pandas, check_same_order, row_index
from pymc_gvi.times import as_dates
from pymc_gvi.workflow.draws import (
    Fits,
    Names,
    draw_tables,
    posterior_of,
    select_one,
    stacked,
    template,
)

#: The most entries of a variable that a forest plot labels.
MAX_LABELS = 50


def posterior(fits: Fits | ArviZData, var_name: str, *, ax: "Axes | None" = None) -> Axes:
    """Overlay the posterior densities of one quantity under several fits.

    Parameters
    ----------
    fits
        ArviZ data by name, or one fit.
    var_name
        A scalar variable, or an entry as :func:`~pymc_gvi.compare` labels it: ``"a[north]"``.
    ax
        The axes to draw on, by default new ones.
    """
    fits = by_name(fits, "posterior")
    known = [str(name) for idata in fits.values() for name in posterior_of(idata).data_vars]
    owners = [name for name in known if var_name == name or var_name.startswith(f"{name}[")]
    tables = draw_tables(fits, max(owners, key=len, default=var_name))
    for table in tables.values():
        if var_name not in table:
            raise GVIError(f"var_name must be one entry, such as {quoted(table.columns[:3])}.")
    ax = axes_or_new(ax)
    for key, table in tables.items():
        draws = table[var_name].to_numpy()
        if (draws == draws.round()).all() or np.ptp(draws) == 0:
            values, counts = np.unique(draws, return_counts=True)
            ax.plot(values, counts / len(draws), "o:", label=plain(key))
            continue
        low, _, high = interval(draws, 0.999)
        grid = np.linspace(low, high, 200)
        density = stats.gaussian_kde(draws)(grid)
        (line,) = ax.plot(grid, density, label=plain(key))
        ax.fill_between(grid, density, color=line.get_color(), alpha=0.15)
    ax.set_ylim(bottom=0)
    return finish(ax, var_name, "posterior density", getattr(fits, "parameter", None))


def forest(
    fits: Fits | ArviZData, var_names: Names = None, *, prob: float = 0.9, ax: "Axes | None" = None
) -> Axes:
    """Draw the median and a central interval of each entry, under several fits.

    Each variable gets axes of its own, within the place of ``ax``. The top ones are returned.

    Parameters
    ----------
    fits
        ArviZ data by name, with any numbers of chains and draws, or one fit.
    var_names
        The posterior variables to show, all by default.
    prob
        The probability in each interval.
    ax
        The axes to draw on, by default new ones.
    """
    tables = draw_tables(by_name(fits, "posterior"), var_names)
    bands = {key: pd.DataFrame(interval(x, prob).T, x.columns) for key, x in tables.items()}
    axes = draw_forest(bands, ax, MAX_LABELS)
    axes[-1].set_xlabel(interval_title(prob))
    title = getattr(fits, "parameter", None)
    axes[0].legend(title=title, loc="upper left", bbox_to_anchor=(1, 1))
    return axes[0]


def predictive(
    predictions: Fits | ArviZData,
    x: ArrayLike,
    var_name: str | None = None,
    *,
    prob: float = 0.9,
    ax: "Axes | None" = None,
) -> Axes:
    """Draw the predictive median and a band against one predictor.

    Parameters
    ----------
    predictions
        What :func:`~pymc_gvi.predict` or ``pm.sample_posterior_predictive`` returned, or a dict of
        those by name.
    x
        The predictor's value or the date at each predicted row. A column's name labels the axis.
    var_name
        The predicted variable, if there are several.
    prob
        The probability in the band.
    ax
        The axes to draw on, by default new ones.
    """
    column, bands = as_pandas(x), {}
    listed = column if isinstance(column, pd.Series | pd.Index) else np.ravel(column)
    if (dates := as_dates(listed)) is None:
        values, columns = as_matrix("x", x, Columns(1))
        places, title = values.ravel(), (columns.labels or ["x"])[0]
    else:
        places, title = dates.to_numpy(), getattr(column, "name", None) or "date"
    order = np.argsort(places)
    for key, idata in by_name(predictions, "prediction").items():
        groups = from_arviz(idata)
        group = groups.get("predictions", groups.get("posterior_predictive"))
        if group is None:
            raise GVIError(f"{key!r} holds no predictions. Pass what gvi.predict returned.")
        var_name = select_one(var_name, group.data_vars)
        if (shape := template(group[var_name]).shape) != places.shape:
            raise GVIError(
                f"x has {len(places)} values, but {var_name!r} has shape {shape}. Pass one value "
                "for each predicted row."
            )
        rows = group.get_index(template(group[var_name]).dims[0])
        if list(rows) != list(range(len(rows))):  # mere positions say nothing of the order
            check_same_order({"x": row_index(x), "the predictions": rows})
        bands[key] = interval(stacked(group[var_name]), prob)[:, order]
    ax = axes_or_new(ax)
    for key, (low, median, high) in bands.items():
        (line,) = ax.plot(places[order], median, label=plain(key))
        ax.fill_between(places[order], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if dates is not None:
        label_dates(ax)
    return finish(ax, title, var_name, interval_title(prob))
