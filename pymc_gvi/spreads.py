"""Centres and scales of predictors that a code for a missing value cannot spoil."""

import numpy as np

#: A value is a code if it lies this many times further from the median than the ordinary ones.
CODE_GAP = 30


def _without_codes(column: np.ndarray) -> np.ndarray:
    """Drop a few values that lie far beyond all the others, as a code for a missing one does."""
    distances = np.abs(column - np.median(column))
    ranked = np.sort(distances)[-max(len(column) // 10, 1) - 1 :]
    gaps = np.flatnonzero((ranked[1:] > CODE_GAP * ranked[:-1]) & (ranked[:-1] > 0))
    return column[distances <= ranked[gaps[0]]] if gaps.size and len(column) >= 10 else column


def centres_and_sds(table: np.ndarray) -> np.ndarray:
    """Return the mean and the sd of each column, in which codes for missing values have no say."""
    kept = map(_without_codes, table.T)
    # Rounding gives a constant column a tiny sd that is not zero.
    return np.array([(x.mean(), x.std() if np.ptp(x) else 0.0) for x in kept]).T
