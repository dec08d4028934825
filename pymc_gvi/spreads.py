"""Find values that lie far beyond all the others in a column, as codes for missing ones do."""

from typing import Any

import numpy as np
import pandas as pd

#: Codes lie this many times further from the median than any other value. The first holds for a
#: column of many distinct values, and the last for one of two, unless the code is rare.
LEAST_GAP, RARE_GAP, WIDE_GAP = 3.0, 7.5, 12.0
#: The largest share of the rows that may have one code, and that may be far in other ways.
MOST_CODED, MOST_FAR = 1 / 3, 1 / 8
#: A column that spans more than this factor is skewed, and its ties are no sign of a code.
SKEWED = 1e4
#: Within this many sds on the log scale, a large value is a part of the skew.
LOG_SDS = 5.0
#: A vast value lies this many times further from the median than most.
VAST = 15.0
#: Values that differ by less than this share are equal but for rounding.
ROUNDING = 1e-13
#: Columns with fewer rows are not judged.
FEWEST_ROWS = 8


def are_far(table: np.ndarray, typical: Any = slice(None)) -> np.ndarray:
    """Mark the entries of a matrix that are far out in their column, by its ``typical`` rows."""
    centres = np.median(some := table[typical], axis=0)
    distances = np.abs(some - centres)
    distances[distances < ROUNDING * np.abs(centres).clip(1)] = 0
    reaches = np.array([_reach(x) for x in np.sort(distances.T)])
    marks = (table > centres + reaches) | (table < centres - reaches)
    for j in np.flatnonzero(marks.any(axis=0)):
        column, is_far = table[:, j], marks[:, j].copy()
        marks[is_far, j] = ~_are_skew(column[is_far], column[typical], is_far[typical])
    return marks


def _are_skew(values: np.ndarray, column: np.ndarray, is_far: np.ndarray) -> np.ndarray:
    """Say which far values of a positive column are ordinary on the log scale.

    They must also be about as common as its other values: single, or a dose of a balanced design.
    """
    if (kept := column[~is_far]).min() < 0 or not kept.any():
        return np.zeros(len(values), bool)
    # One sd of a Normal lies between these quantiles, and the lower tail has no say in them.
    # Among a few levels they may be tied, and then those of the levels themselves serve.
    logs = np.log(kept[kept > 0])
    middle, upper = np.transpose([np.quantile(x, [0.5, 0.84]) for x in (logs, np.unique(logs))])
    counts = pd.Series(column[is_far]).value_counts().reindex(values, fill_value=1).to_numpy()
    usual = np.median(np.unique(kept, return_counts=True)[1])
    is_common = (counts == 1) | ((usual / 2 < counts) & (counts < 2 * usual))
    is_near = np.log(values.clip(1e-300)) < max(middle + LOG_SDS * (upper - middle))
    return is_near & (values > kept.max()) & is_common


def are_vast(table: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Mark the entries that lie far out, whether or not there is a gap before them."""
    distances = np.abs(table - np.median(table[typical], axis=0))
    usual = np.quantile(distances[typical], 1 - MOST_CODED, axis=0)
    return (distances > VAST * usual) & (usual > 0)


def without_codes(table: np.ndarray) -> np.ndarray:
    """Put its column's median in the place of each far entry, so that it has no say in a scale."""
    return np.where(are_far(table), np.median(table, axis=0), table)


def _reach(distances: np.ndarray) -> float:
    """Return the distance beyond which a value is far, given those of a column in order."""
    rows, kept = len(distances), distances[distances > 0]
    if rows < FEWEST_ROWS or len(kept) < 2:
        return np.inf
    most_coded, most_far = MOST_CODED * rows, MOST_FAR * len(kept)
    gaps, count, end = kept[1:] / kept[:-1], len(kept), len(kept)
    for start in np.flatnonzero(gaps > LEAST_GAP)[::-1] + 1:
        if count - start > most_coded:
            break
        levels, gap = np.unique(kept[:start]), gaps[start - 1]
        spread, last_step = levels[-1] / kept[start // 2], levels[-1] / levels[-2:][0]
        is_code = end - start > 1 and kept[end - 1] < 1.05 * kept[start] and spread < SKEWED
        is_apart = count - start <= most_far and gap > spread
        # Doses that rise tenfold at every step are tied and far apart too.
        least = np.clip(LEAST_GAP * last_step, WIDE_GAP / np.sqrt(len(levels)), WIDE_GAP)
        if is_code and len(levels) == 1 and count - start <= MOST_FAR * rows:
            least = RARE_GAP
        if gap > least and (is_code or is_apart):
            end = start
    if end < count:
        return float(np.sqrt(kept[end - 1] * kept[end]))
    # The rows that were looked at may be a sample, in which a rare code is missing.
    return float(kept[-1] * max(WIDE_GAP, kept[-1] / kept[count // 2]))


def centres_and_sds(table: np.ndarray, skip_codes: bool) -> np.ndarray:
    """Return the mean and the sd of each column, in which codes have no say.

    Unless it is to ``skip_codes``, only the most glaring are left out, as saved fits may need.
    """
    marks = are_far(table).T if skip_codes else map(_are_glaring, table.T)
    kept = (x[~is_far] for x, is_far in zip(table.T, marks, strict=True))
    # Rounding gives a constant column a tiny sd that is not zero.
    return np.array([(x.mean(), x.std() if np.ptp(x) else 0.0) for x in kept]).T


def _are_glaring(column: np.ndarray) -> np.ndarray:
    distances = np.abs(column - np.median(column))
    ranked = np.sort(distances)[-max(len(column) // 10, 1) - 1 :]
    gaps = np.flatnonzero((ranked[1:] > 30 * ranked[:-1]) & (ranked[:-1] > 0))
    return distances > (ranked[gaps[0]] if gaps.size and len(column) >= 10 else np.inf)


def ordinary_rows(X: np.ndarray, y: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Return the typical rows that have no code, unless that would leave under half of them."""
    kept = typical[~are_far(np.column_stack([X, y])[typical]).any(axis=1)]
    return kept if 2 * len(kept) > len(typical) else typical
