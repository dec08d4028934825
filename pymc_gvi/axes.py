"""What the plots share: axes, labels and intervals."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gvi.errors import check_number, import_extra
from pymc_gvi.times import plain_dates

if TYPE_CHECKING:
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"


#: The greatest height of a figure, in inches.
MAX_HEIGHT = 30.0


def axes_or_new(ax: "Axes | None", height: float = 4.0) -> Axes:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def plain(label: object) -> str:
    """Keep Matplotlib from reading a name as mathematics, or hiding it from the legend."""
    text = f"{label:g}" if isinstance(label, float) else plain_dates(str(label))
    text = text.replace("$", r"\$")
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


def panels(ax: "Axes | None", heights: Sequence[float]) -> list[Axes]:
    """Share the place of ``ax`` among axes of these heights, in inches. It becomes the top one."""
    ax = axes_or_new(ax, min(sum(heights) + 0.4 * len(heights) + 0.6, MAX_HEIGHT))
    if len(heights) == 1 or (place := ax.get_subplotspec()) is None:
        return [ax] * len(heights)
    grid = place.subgridspec(len(heights), 1, height_ratios=heights)
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[i]) for i in range(1, len(heights)))]


def variable_of(label: str) -> str:
    """Return the name in the label of an entry, such as ``a`` in ``a[north]``."""
    return label.partition("[")[0]


def by_variable(labels: Iterable[str]) -> dict[str, list[str]]:
    """Gather the labels of entries, such as ``a[north]``, under the names of their variables."""
    found: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        found.setdefault(variable_of(label), []).append(label)
    return found


def draw_forest(
    bands: Mapping[Any, pd.DataFrame], ax: "Axes | None", most_labels: int
) -> list[Axes]:
    """Give each variable an axis. A fit's table has the lower ends, centres and upper ends."""
    variables = by_variable(label for table in bands.values() for label in table.index)
    step = 0.12 + 0.06 * len(bands)
    axes = panels(ax, [0.1 + step * min(len(x), most_labels) for x in variables.values()])
    offsets = 0.7 * ((np.arange(len(bands)) + 0.5) / len(bands) - 0.5)
    for own, labels in zip(axes, variables.values(), strict=True):
        every = -(-len(labels) // most_labels)
        for i, (key, table) in enumerate(bands.items()):
            low, centre, high = table.reindex(labels).to_numpy().T
            heights = offsets[i] + np.arange(len(labels))
            own.plot(centre, heights, "o", color=f"C{i}", ms=4 / every**0.5, label=plain(key))
            own.hlines(heights, low, high, color=f"C{i}", linewidth=1.5 / every**0.5)
        own.set_yticks(range(0, len(labels), every), [plain(x[:40]) for x in labels[::every]])
        own.set_ylim(len(labels) - 0.5, -0.5)
    return axes
