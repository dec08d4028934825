"""Give the rows that were not censored a limit of their own, where the data record none.

A robust loss integrates over all that a row could have been, which depends on when it would have
been censored. If censoring is independent of the outcome, a draw of that time serves as well.
"""

import numpy as np
from scipy import stats


def lacks_limits(data: np.ndarray, upper: np.ndarray) -> bool:
    """Say whether upper bounds were made from the outcomes, with a stand-in for the events."""
    is_event = upper > data
    if is_event.all() or not is_event.any():
        return False
    bounds = upper[is_event]
    is_padded = np.isfinite(bounds).all() and np.ptp(bounds - data[is_event]) < 1e-9 * np.ptp(data)
    return bool(bounds.min() > data.max() or (is_padded and np.ptp(bounds) > 0))


def imputed_limits(
    data: np.ndarray, upper: np.ndarray, rows: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Give each event a quantile of the censoring times beyond its own.

    Their distribution is Kaplan and Meier's estimate from ``rows``, with the roles reversed.
    """
    is_event, limits = (upper > data) & (counts > 0), upper.astype(float)
    seen = data[rows][is_event[rows]], data[rows][~is_event[rows]]
    survival = stats.ecdf(stats.CensoredData(seen[1], right=seen[0])).sf
    times, shares = data[is_event], counts[is_event] / counts[is_event].sum()
    # The golden ratio spreads the quantiles evenly among events at like times.
    order, levels = np.argsort(stats.rankdata(times, "ordinal") * 0.618034 % 1), 0 * shares
    levels[order] = shares[order].cumsum() - shares[order] / 2
    places = np.searchsorted(-survival.probabilities, -levels * survival.evaluate(times), "right")
    limits[is_event] = np.r_[survival.quantiles, np.inf][places]
    return limits
