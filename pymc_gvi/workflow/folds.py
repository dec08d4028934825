"""Split rows into folds: at random, by group, or forward in time."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_gvi.errors import GVIError, check_count
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inputs import as_pandas
from pymc_gvi.times import ambiguity, readings

DEFAULT_FOLDS = 10
#: The most groups that are left out one at a time, since each needs a fit.
MAX_FOLDS = 500
#: The most draws of a frequency table that are dealt into folds one by one.
MOST_DEALT = 10**7


class Pieces(NamedTuple):
    """The pieces of a variable's rows, each with its fold and its share of its row's weight.

    A row is one piece, unless it stands for several draws. Those of fold -1 are never held out.
    """

    rows: np.ndarray
    folds: np.ndarray
    shares: np.ndarray

    @classmethod
    def whole(cls, weights: RowWeights, folds: np.ndarray) -> "Pieces":
        return cls(weights.index, folds[weights.index], np.ones(len(weights)))

    def by_row(self, is_chosen: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(self.rows, self.shares * is_chosen, size)


@dataclass(frozen=True)
class Folds:
    """The pieces of each observed variable.

    Attributes
    ----------
    is_future
        Whether a fold is predicted from the earlier ones alone, and not from all the others.
    is_grouped
        Whether the rows of a fold belong together, so that they count as one for an error.
    """

    pieces: dict[str, Pieces]
    is_future: bool = False
    is_grouped: bool = False

    @property
    def count(self) -> int:
        return 1 + max(int(x.folds.max()) for x in self.pieces.values())

    @property
    def method(self) -> str:
        if self.is_future:
            return f"leave-future-out in {self.count} blocks"
        if self.is_grouped:
            return f"leave-one-group-out over {self.count} groups"
        return f"{self.count}-fold cross-validation"

    def kept(self, fold: int, name: str, weights: RowWeights) -> RowWeights:
        pieces, keeps = self.pieces[name], np.less if self.is_future else np.not_equal
        return weights.times(pieces.by_row(keeps(pieces.folds, fold), weights.size))


def is_structured(folds: Any, future: bool) -> bool:
    """Say whether whole groups or the future are left out, and not single rows."""
    return future or np.ndim(folds) > 0 or isinstance(folds, Mapping)


def split(
    graph: ModelGraph, names: list[str], folds: Any, future: bool, rng: np.random.Generator
) -> Folds:
    """Split these variables' rows as ``loo`` is asked to."""
    weights = {name: graph.observations[name].weights for name in names}
    if single := [name for name, x in weights.items() if x.size < 2]:
        raise GVIError(
            f"{single[0]!r} is one row, so no part can be held out. Leave it out of observed."
        )
    most = max(int(np.ceil(x.repeats).sum()) for x in weights.values())
    if is_structured(folds, False):
        codes = graph.codes("folds", _ordered(folds) if future else folds, names)
        if future:
            return _forward(weights, codes, DEFAULT_FOLDS)
        found = Folds({n: Pieces.whole(x, codes[n]) for n, x in weights.items()}, is_grouped=True)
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
        return Folds({name: _at_random(x, count, rng) for name, x in weights.items()})
    labels = {name: graph.row_labels(name) for name in names}
    options = {name: [] if isinstance(x, int) else readings(x) for name, x in labels.items()}
    if all(options.values()):
        dates = {name: _one_order(x, "The time coordinate") for name, x in options.items()}
        return _forward(weights, graph.codes("The time coordinate", dates, names), count)
    if len(set((sizes := {name: x.size for name, x in weights.items()}).values())) > 1:
        raise GVIError(
            f"The observed variables differ in their rows, {sizes}. Pass the time of each row, as "
            "folds={name: times}."
        )
    steps = np.max([x.filled(np.ceil(x.repeats)) for x in weights.values()], axis=0)
    return _forward(weights, dict.fromkeys(names, steps.cumsum().astype(int) - 1), count)


def _at_random(weights: RowWeights, count: int, rng: np.random.Generator) -> Pieces:
    """Deal the draws out evenly. Of a line that stands for very many, fewer serve as well."""
    draws = np.minimum(np.ceil(weights.repeats), MOST_DEALT // len(weights) + 1).astype(int)
    folds = rng.permutation(draws.sum()) % count
    rows = np.arange(len(draws)).repeat(draws)
    found, sizes = np.unique(rows * count + folds, return_counts=True)
    return Pieces(weights.index[found // count], found % count, sizes / draws[found // count])


def _ordered(times: Any) -> Any:
    """Read text as dates, since it has no other order in time."""
    if isinstance(times, Mapping):
        return {name: _ordered(x) for name, x in times.items()}
    column = pd.Series(as_pandas(times))
    is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
    if is_ordered or pd.api.types.infer_dtype(column.to_numpy()) != "string":
        return times
    if not (options := readings(column)):
        raise GVIError(
            "folds holds text, which has no order in time. Pass numbers, dates from "
            "pd.to_datetime, or an ordered categorical."
        )
    dates = _one_order(options, "folds")
    return dates.to_series(index=column.index) if isinstance(times, pd.Series) else dates


def _one_order(options: list[pd.DatetimeIndex], what: str) -> pd.DatetimeIndex:
    if (options[0].argsort() != options[-1].argsort()).any():
        raise ambiguity(what)
    return options[0]


def _forward(weights: Mapping[str, RowWeights], times: dict[str, np.ndarray], blocks: int) -> Folds:
    """Keep the first half of the times for fitting, and cut the rest into blocks."""
    count = 1 + max(int(x.max()) for x in times.values())
    if count < 2:
        raise GVIError("folds has one time only, so there is no future. Pass each row's time.")
    first, later = count // 2, count - count // 2
    blocks = min(blocks, later)
    folds = {name: np.maximum((x - first) * blocks // later, -1) for name, x in times.items()}
    return Folds({name: Pieces.whole(x, folds[name]) for name, x in weights.items()}, True)
