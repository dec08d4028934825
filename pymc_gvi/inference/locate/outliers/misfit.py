"""Tell rows that are plainly errors from a pattern that the model lacks."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage, stats
from scipy.spatial import KDTree

from pymc_gvi.inference.locate.outliers.rows import NEAR, Part, Rows
from pymc_gvi.verdict import Finding

#: Up to this share of the rows may be ignored without a reason.
MOST_IGNORED = 0.1
#: A right likelihood leaves up to three rows, and one in a hundred, between the cut and this.
OWN_TAIL = 3.6
#: A row this far out, which for a Normal is in sds, is an error whatever the others show.
GROSS = 20.0
#: Strays trail off from the rest if their last tenth is this many times as far as their first.
DIFFUSE = 2.2
#: That first tenth then lies within this distance, or the second if the mild power ignores them.
TAIL, NEAR_TAIL = 6.0, 4.5
#: The share of the strays that has to lie on one side, or to have one value.
NEARLY_ALL = 0.85
#: The residuals of the rows that count follow the predictors if those of neighbours correlate by
#: this much, and by this many standard errors.
CORRELATION, STANDARD_ERRORS = 0.3, 3.5
#: A row is a lone error if it lies beyond ``TAIL``, and this many times as far out as the better
#: fitted of its neighbours. Those are so many, from a sample of this size.
LONE, NEIGHBOURS, MOST_SEARCHED = 3.0, 8, 2000


def lack_of_fit(rows: Rows, mean: np.ndarray, are_ignored: bool) -> Iterator[Finding]:
    """Yield a finding for each variable of which a fit leaves out many rows that may be right.

    It takes plainer evidence to raise the power against rows than to leave them ignored.
    """
    for part, residuals in () if rows.are_groups else rows.split(rows.residuals(mean)):
        distances = np.abs(residuals)
        is_stray = (distances > NEAR) & (distances < GROSS)
        # The likelihood's own tail reaches a little beyond the cut, and would bridge any gap.
        if np.sum(is_stray & (distances < OWN_TAIL)) <= 3 + len(distances) // 100:
            is_stray &= distances >= OWN_TAIL
        if (share := is_stray.mean()) <= MOST_IGNORED or part.width > 1:
            continue
        values = part.term.data[part.rows].ravel()[is_stray]
        if stats.mode(values).count > NEARLY_ALL * len(values):
            continue  # One value in nearly all of them is a code, however near it lies.
        if _follow_predictors(part, residuals):
            cause = "The residuals of the others follow the predictors, so these"
            remedy = "Add the term that the model lacks, such as a curve, an interaction or a group"
        elif _are_a_tail(residuals[is_stray], are_ignored):
            cause = "They trail off from the others with no gap, so they"
            remedy = "Use a likelihood with that skew or tail, or transform the response"
        else:
            continue
        yield Finding(
            "lack_of_fit",
            f"The model fits {share:.0%} of the rows of {part.name!r} much worse than the rest. "
            f"{cause} are not plainly errors, and the power of the loss was not raised to shut "
            "them out.",
            f"{remedy}. If you know them to be errors, leave them out or choose a higher power.",
            part.name,
            share,
        )


def are_lone_errors(part: Part, theta: np.ndarray) -> np.ndarray:
    """Mark the rows that a fit misses by far, though it meets the rows that are most like them.

    Those are the nearest in all the predictors at once, and the nearest in each.
    """
    distances = part.distances(theta[None])[0]
    is_far, table = distances > TAIL, part.predictors
    if not (is_far.any() and table.size and len(table) > NEIGHBOURS):
        return is_far
    shuffled, around = np.random.default_rng(0).permutation(len(table)), np.zeros(len(table))
    some = shuffled[:MOST_SEARCHED]
    nearest = some[KDTree(table[some]).query(table[is_far], NEIGHBOURS + 1)[1]]
    around[is_far] = np.quantile(distances[nearest], 0.25, axis=1)
    for order in shuffled[table[shuffled].T.argsort(kind="stable")]:
        beside = ndimage.percentile_filter(distances[order], 25, NEIGHBOURS + 1, mode="constant")
        around[order] = np.maximum(around[order], beside)
    return is_far & (distances > LONE * around)


def _are_a_tail(strays: np.ndarray, are_ignored: bool) -> bool:
    nearest, furthest = np.quantile(np.abs(strays), [0.1, 0.9])
    is_lopsided = max(np.mean(strays > 0), np.mean(strays < 0)) > NEARLY_ALL
    is_near = nearest < NEAR_TAIL and is_lopsided if are_ignored else nearest < TAIL
    return bool(is_near and furthest > DIFFUSE * nearest)


def _follow_predictors(part: Part, residuals: np.ndarray) -> bool:
    for tour in part.tours:
        kept = stats.rankdata(residuals[tour][np.abs(residuals[tour]) < NEAR])
        least = max(CORRELATION, STANDARD_ERRORS / np.sqrt(len(kept) + 1))
        if least < 1 and np.corrcoef(kept[1:], kept[:-1])[0, 1] > least:
            return True
    return False
