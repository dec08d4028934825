"""How probable the rows that a fit leaves out are, if they have a distribution of their own.

With this, fits that leave out different rows can be compared on all the data. A tight cluster is
cheap to leave out, and a slice of the model's own tail is not.
"""

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from pymc_gvi.fitting.outliers.rows import Part, Rows

#: The most probability that a stray count, or a value on the edge of the support, is given. With
#: more, a fit could leave out every success of a Bernoulli and explain the rest perfectly.
MOST_MASS = 0.2
#: Strays are taken to be spread over at least this many sds of the rows that count.
LEAST_SPREAD = 0.2
#: The prior probability of a number of strays, or of runs of them, falls with this power of it.
RARITY = 3


def log_probabilities(rows: Rows, points: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return, for each fit, that of which rows it leaves out and of their values."""
    totals, full = np.zeros(len(points)), rows.target.complete(points)
    for part, kept in rows.split(masks):
        left_out = (~kept).sum(axis=1)
        totals += _log_prior(part, kept)
        if not left_out.any():
            continue
        places, log_slopes = _as_residuals(part, full) if part.width == 1 else _whitened(part, kept)
        for i in np.flatnonzero(left_out):
            is_inside = ~kept[i] & np.isfinite(log_slopes[i])
            logps = _log_densities(places[i, is_inside], left_out[i]) + log_slopes[i, is_inside]
            totals[i] += (logps.clip(max=np.log(MOST_MASS)) if part.is_count else logps).sum()
            totals[i] += (left_out[i] - is_inside.sum()) * np.log(MOST_MASS)
    return totals


def _log_prior(part: Part, kept: np.ndarray) -> np.ndarray:
    """Strays are either scattered over the rows, or come in runs of rows with like predictors."""

    def any_set(marks: np.ndarray, per_event: int) -> np.ndarray:
        # Few events are likelier than many, and every set of one size is as likely as any other.
        count, size = marks.sum(axis=1), marks.shape[1]
        sets = -np.log1p(size) - special.betaln(count + 1, size - count + 1)
        return -RARITY * np.log1p(np.ceil(count / per_event)) - sets

    scattered = any_set(~kept, 1)
    if len(part.tour) < 2:
        return scattered
    ends = np.diff(kept[:, part.tour], prepend=True)
    return np.logaddexp(scattered, any_set(ends, 2) * kept.shape[1] / len(part.tour)) - np.log(2)


def _as_residuals(part: Part, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's signed distance, and the log of its slope in the row's value."""
    distances, slopes = part.distances(thetas), part.slopes(thetas)
    with np.errstate(all="ignore"):
        return np.copysign(distances, slopes)[..., None], np.log(np.abs(slopes) / distances)


def _whitened(part: Part, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors in the units of those that are kept, and the log of that map's volume."""
    values = part.term.data[part.rows].reshape(kept.shape[1], -1).astype(float)
    sds = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
    values = (values - values.mean(axis=0)) / sds
    # Shares and the counts of a multinomial have a fixed sum, and so one dimension less.
    basis, sizes, _ = np.linalg.svd(values, full_matrices=False)
    is_used = sizes > 1e-8 * sizes[0]
    values, places, log_slopes = (basis * sizes)[:, is_used], [], []
    for mask in kept:
        gaps = values - values[mask].mean(axis=0)
        variances, axes = np.linalg.eigh(gaps[mask].T @ gaps[mask] / mask.sum())
        scales = np.sqrt(variances.clip(1e-16))
        places.append(gaps @ axes / scales)
        log_slopes.append(np.full(len(mask), -np.log(scales).sum() - np.log(sds[is_used]).sum()))
    return np.array(places), np.array(log_slopes)


def _log_densities(places: np.ndarray, count: int) -> np.ndarray:
    """Estimate each place's density from its nearest others (Kozachenko and Leonenko, 1987)."""
    k, width = max(2, int(np.sqrt(len(places)))), places.shape[1]
    places = places.clip(-1e100, 1e100)
    # Two more points at the centre give even a single stray a density, with heavy tails.
    tree = KDTree(np.vstack([places, np.zeros((2, width))]))
    radii = tree.query(places, [k + 1], p=np.inf)[0][:, 0]
    with np.errstate(divide="ignore"):
        logps = special.digamma(k) - special.digamma(count + 2) - width * np.log(2 * radii)
    return logps.clip(max=-width * np.log(LEAST_SPREAD))
