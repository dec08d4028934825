"""Split rows into folds: at random, by group, or forward in time."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inputs import as_pandas
from pymc_gvi.times import as_dates

DEFAULT_FOLDS = 10
#: The most groups that are left out one at a time, since each needs a fit.
MAX_FOLDS = 500


@dataclass(frozen=True)
class Folds:
    """The fold of each row, by observed variable. Rows of fold -1 are never held out.

    Attributes
    ----------
    is_future
        Whether a fold is predicted from the earlier ones alone, and not from all the others.
    is_grouped
        Whether the rows of a fold belong together, so that they count as one for an error.
    """

    of_row: dict[str, np.ndarray]
    is_future: bool = False
    is_grouped: bool = False

    @property
    def count(self) -> int:
        return 1 + max(int(x.max()) for x in self.of_row.values())

    @property
    def method(self) -> str:
        if self.is_future:
            return f"leave-future-out in {self.count} blocks"
        if self.is_grouped:
            return f"leave-one-group-out over {self.count} groups"
        return f"{self.count}-fold cross-validation"

    def kept(self, fold: int) -> dict[str, np.ndarray]:
        keeps = np.less if self.is_future else np.not_equal
        return {name: np.flatnonzero(keeps(x, fold)) for name, x in self.of_row.items()}

    def held(self, fold: int) -> dict[str, np.ndarray]:
        return {name: np.flatnonzero(x == fold) for name, x in self.of_row.items() if fold in x}


def is_structured(folds: Any, future: bool) -> bool:
    """Say whether whole groups or the future are left out, and not single rows."""
    return future or np.ndim(folds) > 0 or isinstance(folds, Mapping)


def split(
    graph: ModelGraph,
    labels: Mapping[str, pd.Index | int],
    folds: Any,
    future: bool,
    rng: np.random.Generator,
) -> Folds:
    """Split each variable's rows, given by their labels or their number, as ``loo`` is asked to."""
    rows = {name: x if isinstance(x, int) else len(x) for name, x in labels.items()}
    if single := [name for name, count in rows.items() if count < 2]:
        raise GVIError(
            f"{single[0]!r} is one row, so no part can be held out. Leave it out of observed."
        )
    most = max(rows.values())
    if is_structured(folds, False):
        codes = graph.codes("folds", folds, list(labels))
        if future:
            _check_ordered(folds)
            return _forward(codes, DEFAULT_FOLDS)
        found = Folds(codes, is_grouped=True)
        if not 2 <= found.count <= MAX_FOLDS:
            raise GVIError(
                f"folds has {found.count} different labels, and each needs a fit without it. Pass "
                f"2 to {MAX_FOLDS}, for example by giving several groups one label."
            )
        return found
    if folds is not None:
        check_count("folds", folds)
        assert isinstance(folds, Integral)
        if not 2 <= int(folds) <= most:
            raise GVIError(
                f"folds is {folds}, but there are {most} rows. Pass at least 2 folds, and at most "
                "that many."
            )
    count = folds or min(DEFAULT_FOLDS, most)
    if not future:
        return Folds({name: rng.permutation(n) % count for name, n in rows.items()})
    dates = {name: as_dates(x) for name, x in labels.items() if not isinstance(x, int)}
    if all(dates.get(name) is not None for name in rows):
        return _forward(
            graph.codes(
                "The time coordinate", {n: np.asarray(x) for n, x in dates.items()}, list(rows)
            ),
            count,
        )
    if len(set(rows.values())) > 1:
        raise GVIError(
            f"The observed variables differ in their rows, {dict(rows)}. Pass the time of each "
            "row, as folds={name: times}."
        )
    return _forward({name: np.arange(n) for name, n in rows.items()}, count)


def _check_ordered(times: Any) -> None:
    for each in times.values() if isinstance(times, Mapping) else [times]:
        column = pd.Series(as_pandas(each))
        is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        if not is_ordered and pd.api.types.infer_dtype(column.to_numpy()) == "string":
            raise GVIError(
                "folds holds text, which has no order in time. Pass numbers, dates from "
                "pd.to_datetime, or an ordered categorical."
            )


def _forward(times: dict[str, np.ndarray], blocks: int) -> Folds:
    """Keep the first half of the times for fitting, and cut the rest into blocks."""
    count = 1 + max(int(x.max()) for x in times.values())
    if count < 2:
        raise GVIError("folds has one time only, so there is no future. Pass each row's time.")
    first, later = count // 2, count - count // 2
    blocks = min(blocks, later)
    return Folds({n: np.maximum((x - first) * blocks // later, -1) for n, x in times.items()}, True)
