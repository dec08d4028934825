"""A score of held-out rows that allows for outliers, and that no fit can win by being too sure.

It is the log score of a real density: the fit's own, mixed with a share that is even over the range
of the data. Dropping the worst rows instead would reward intervals that are too narrow.
"""

import numpy as np

#: The shares that are tried, as parts of the largest one.
SHARES = np.r_[0, np.geomspace(1e-4, 1, 60)]


def even_log_density(data: np.ndarray, is_counted: np.ndarray) -> float:
    """Return the log density of an entry that is even over the range of those that count."""
    values = np.reshape(data, (is_counted.size, -1))[is_counted.ravel()].astype(float)
    widths = np.ptp(values, axis=0) + (values % 1 == 0).all()
    return float(-np.log(widths[widths > 0]).sum())


def proper_scores(
    held_out: np.ndarray, even: np.ndarray, counts: np.ndarray, most: float
) -> np.ndarray:
    """Return each row's score, under the share of outliers up to ``most`` that scores best."""
    with np.errstate(divide="ignore"):
        options = (np.logaddexp(np.log1p(-x) + held_out, np.log(x) + even) for x in most * SHARES)
        return max(options, key=counts.dot)
