"""The report's pictures, as HTML images that hold their own data."""

from base64 import b64encode
from html import escape
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd

from pymc_gvi.axes import label_dates, plain
from pymc_gvi.errors import import_extra
from pymc_gvi.inference.objective.scored import LOW_WEIGHT

#: The most variables in the forest plot, and the most entries of one that are labelled.
MOST_PANELS, MOST_LABELS = 10, 12


def forest(estimates: pd.DataFrame, undiscounted: pd.DataFrame) -> str:
    """Give each variable an axis of its own. A long one is sorted, and names only some entries."""
    panels = list(estimates.groupby(lambda x: x.partition("[")[0], sort=False))[:MOST_PANELS]
    heights = [0.12 + 0.17 * min(len(rows), MOST_LABELS) for _, rows in panels]
    figure = _figure(sum(heights) + 0.36 * len(panels) + 0.4)
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (_, rows) in zip(axes, panels, strict=True):
        every = -(-len(rows) // MOST_LABELS)
        rows = rows.sort_values("mean") if every > 1 else rows
        fits = [(rows, "C0", "this fit")]
        fits += [(undiscounted.reindex(rows.index), "C1", "with every row")] * bool(
            len(undiscounted)
        )
        for i, (table, colour, label) in enumerate(fits):
            places = np.arange(len(rows)) + 0.3 * i
            ax.hlines(places, table["5%"], table["95%"], colour, linewidth=1.6 / every**0.5)
            ax.plot(table["mean"], places, "o", color=colour, ms=4 / every**0.5, label=label)
        ax.set_yticks(range(0, len(rows), every), [plain(x)[:40] for x in rows.index[::every]])
        ax.set_ylim(len(rows) - 0.2, -0.5)
    if len(undiscounted):
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return _image(figure, "The mean and a 90% interval of each estimate")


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
