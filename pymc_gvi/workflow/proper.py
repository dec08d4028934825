"""A score of held-out rows that allows for outliers, and that no fit can win by being too sure.

It is the log score of a real density: the fit's own, mixed with a share that is even over the range
of the data. Dropping the worst rows instead would reward intervals that are too narrow.
"""

import numpy as np

#: The shares that are tried, as parts of the largest one.
SHARES = np.r_[0, np.geomspace(1e-4, 1, 60)]


#: Positive data that span more than this factor may have outliers that are too small, too.
WIDE_SPAN = 1000


def even_log_density(data: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Return each entry's log density, if it were even over the range of those that count.

    Over a wide span, half of that density is even on the log scale.
    """
    entries = np.reshape(data, (is_counted.size, -1)).astype(float)
    values = entries[is_counted.ravel()]
    is_whole, low, high = (values % 1 == 0).all(), values.min(), values.max()
    widths = np.ptp(values, axis=0) + is_whole
    even = np.full(len(entries), -np.log(widths[widths > 0]).sum())
    if len(widths) == 1 and not is_whole and 0 < WIDE_SPAN * low < high:
        of_logs = -np.log(entries[:, 0].clip(low) * np.log(high / low))
        even = np.logaddexp(even, of_logs) - np.log(2)
    return even.reshape(is_counted.shape)


def proper_scores(
    held_out: np.ndarray, even: np.ndarray, counts: np.ndarray, most: float
) -> np.ndarray:
    """Return each row's score, under the share of outliers up to ``most`` that scores best."""
    with np.errstate(divide="ignore"):
        options = (np.logaddexp(np.log1p(-x) + held_out, np.log(x) + even) for x in most * SHARES)
        return max(options, key=counts.dot)
