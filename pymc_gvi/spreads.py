"""Find values that lie far beyond all the others in a column, as codes for missing ones do."""

import re
from typing import Any

import numpy as np

#: Codes lie this many times further from the median than any other value. The first holds for a
#: column of many distinct values, and the last for one of two, unless the code is rare.
LEAST_GAP, RARE_GAP, WIDE_GAP = 3.0, 7.5, 12.0

#: The most levels of a designed experiment, and the digits in which codes are written.
MOST_ARMS, CODE_DIGITS = 16, re.compile(r"9+[5-9]?|88+|77+")
#: The largest share of the rows that may have one code, and that may be far in other ways.
MOST_CODED, MOST_FAR = 1 / 3, 1 / 8
#: A column that spans more than this factor is skewed, and its ties are no sign of a code.
SKEWED = 1e4
#: Within this many sds on the log scale, a large value is a part of the skew.
LOG_SDS = 5.0
#: A vast value, or its log, lies this many times further from the median than most.
VAST, VAST_LOG = 15.0, 6.0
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
        marks[is_far, j] = ~_are_skew(column[is_far], column[typical][~is_far[typical]])
        marks[np.isin(column, _arms(column[typical], is_far[typical])), j] = False
    return marks


def _arms(column: np.ndarray, is_far: np.ndarray) -> list[float]:
    """Return the far values that are arms of a design, as common as its few other levels.

    A code can be as common by chance, but then it is written as one, or is vast.
    """
    levels, usual = np.unique(column[~is_far], return_counts=True)
    if len(levels) > MOST_ARMS or np.median(usual) < 2:
        return []
    values, counts = np.unique(column[is_far], return_counts=True)
    is_arm = np.abs(np.log2(counts / np.median(usual))) <= 1
    is_arm &= np.abs(values - levels[0]) < SKEWED * np.ptp(levels)
    return [x for x in values[is_arm] if not CODE_DIGITS.fullmatch(f"{abs(x):g}".replace(".", ""))]


def _are_skew(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Say which far values of a positive column are ordinary on the log scale, and are not tied."""
    if kept.min() < 0 or not kept.any():
        return np.zeros(len(values), bool)
    # One sd of a Normal lies between these quantiles, and the lower tail has no say in them.
    middle, upper = np.quantile(np.log(kept[kept > 0]), [0.5, 0.84])
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_near = np.log(values.clip(1e-300)) < middle + LOG_SDS * (upper - middle)
    return is_near & (values > kept.max()) & (counts[places] == 1)


def are_vast(table: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Mark the entries that lie far out, whether or not there is a gap before them.

    Positive numbers may do so as logs, if they are far too small.
    """

    def beyond(values: np.ndarray, factor: float) -> np.ndarray:
        distances = np.abs(values - np.median(values[typical], axis=0))
        usual = np.quantile(distances[typical], 1 - MOST_CODED, axis=0)
        return (distances > factor * usual) & (usual > 0)

    has_logs = table.dtype.kind == "f" and (table > 0).all()
    return beyond(table, VAST) | (has_logs and beyond(np.log(table), VAST_LOG))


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
