"""What the plots share: axes, labels and intervals."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xarray as xr

from pymc_gvi.errors import check_number, import_extra
from pymc_gvi.times import plain_dates

if TYPE_CHECKING:
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"


def axes_or_new(ax: "Axes | None", height: float = 4.0) -> Axes:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def plain(label: object) -> str:
    """Keep Matplotlib from reading a name as mathematics, or hiding it from the legend."""
    text = (f"{label:g}" if isinstance(label, float) else plain_dates(str(label))).replace(
        "$", r"\$"
    )
    return f" {text}" if text.startswith("_") else text


def label_dates(ax: Axes) -> None:
    concise = import_extra("matplotlib.dates", "plots").ConciseDateFormatter
    ax.xaxis.set_major_formatter(concise(ax.xaxis.get_major_locator()))


def finish(ax: Axes, xlabel: object, ylabel: object, legend: object = None) -> Axes:
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    ax.legend(title=None if legend is None else plain(legend))
    return ax


def by_name(given: Any, default: str) -> Mapping[Any, Any]:
    """Let one fit or result stand for a dict of them. ArviZ data is itself a mapping."""
    is_one = isinstance(given, xr.Dataset | xr.DataTree) or hasattr(given, "groups")
    return given if isinstance(given, Mapping) and not is_one else {default: given}


def interval(draws: Any, prob: float) -> np.ndarray:
    """Return the lower end, the median and the upper end of a central interval."""
    check_number("prob", prob, below=1)
    return np.quantile(np.asarray(draws, float), [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)


def interval_title(prob: float) -> str:
    return f"median and {100 * prob:g}% interval"
