"""The report's pictures, as HTML images that hold their own data."""

from base64 import b64encode
from html import escape
from io import BytesIO
from typing import Any

import pandas as pd

from pymc_gvi.axes import by_variable, draw_forest, label_dates, plain
from pymc_gvi.errors import import_extra
from pymc_gvi.inference.objective.scored import LOW_WEIGHT

#: The most variables in the forest plot, and the most entries of one that are labelled and drawn.
MOST_PANELS, MOST_LABELS, MOST_ENTRIES = 10, 12, 500


def forest(estimates: pd.DataFrame, undiscounted: pd.DataFrame) -> str:
    """A long variable is sorted, and names only some entries."""
    labels: list[str] = []
    variables = list(by_variable(estimates.index).values())[:MOST_PANELS]
    for own in variables:
        order = estimates.loc[own, "mean"].sort_values().index
        labels += list(order[:: len(own) // MOST_ENTRIES + 1]) if len(own) > MOST_LABELS else own
    fits = {"this fit": estimates} | ({"with every row": undiscounted} if len(undiscounted) else {})
    bands = {key: x.reindex(labels).iloc[:, [2, 0, 3]] for key, x in fits.items()}
    figure = _figure(sum(0.5 + 0.17 * min(len(x), MOST_LABELS) for x in variables) + 0.4)
    top = draw_forest(bands, figure.subplots(), MOST_LABELS)[0]
    if len(undiscounted):
        figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return _image(figure, "The mean and an interval of each estimate")


def data(name: str, rows: pd.DataFrame) -> str:
    figure, is_low = _figure(2.8), rows["weight"] < LOW_WEIGHT
    ax = figure.subplots()
    if "low" in rows:
        ax.fill_between(
            rows.index, rows["low"], rows["high"], color="0.85", label="90% of new rows"
        )
    ax.plot(rows["observed"][~is_low], ".", ms=4, label="counted")
    ax.plot(rows["observed"][is_low], "x", color="C3", label="discounted")
    ax.set(xlabel=plain(rows.index.name), ylabel=plain(name))
    if isinstance(rows.index, pd.DatetimeIndex):
        label_dates(ax)
    figure.legend(loc="outside upper center", ncols=3)
    return _image(figure, f"The data of {name}, with the discounted rows marked")


def ranks(name: str, rows: pd.DataFrame) -> str:
    figure, counted = _figure(2.0), rows["rank"][rows["weight"] >= LOW_WEIGHT]
    ax = figure.subplots()
    ax.hist(100 * counted, 10, range=(0, 100), rwidth=0.92)
    ax.axhline(len(counted) / 10, color="0.2", linestyle="--")
    ax.set(xlabel=plain(f"percentile of {name} among the fit's predictions"), ylabel="rows")
    return _image(figure, f"Where the rows of {name} fall among their predictions")


def _figure(height: float) -> Any:
    return import_extra("matplotlib.figure", "plots").Figure((7.5, height), layout="constrained")


def _image(figure: Any, description: str) -> str:
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := BytesIO(), format="png", dpi=120)
    source = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
