"""Find codes for missing values in predictors, which would spoil their centres and scales."""

import warnings
from collections.abc import Sequence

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


def warn_of_codes(table: np.ndarray, names: Sequence[str]) -> None:
    """Warn of codes, for the factories that take their scales from all the rows."""
    for name, column in zip(names, table.T, strict=True):
        if len(kept := _without_codes(column)) < len(column):
            warnings.warn(
                f"Column {name!r} of X has values such as {np.setdiff1d(column, kept)[0]:g}, far "
                "beyond all the others. They set its scale, so the fit may miss its effect. If "
                "they are codes for missing values, drop or fill those rows. If they are real, "
                "transform the column, for example with a logarithm.",
                stacklevel=3,
            )
