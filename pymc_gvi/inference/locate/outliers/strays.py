"""How probable the rows that a fit leaves out are, if they have a distribution of their own.

With this, fits that leave out different rows can be compared on all the data. A tight cluster is
cheap to leave out, and a slice of the model's own tail is not.
"""

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from pymc_gvi.inference.locate.outliers.rows import Part, Rows

#: Strays are taken to be spread over at least this many sds of the rows that count.
LEAST_SPREAD = 0.2
#: The prior probability of a number of strays, or of runs of them, falls with this power of it.
RARITY = 3


def log_probabilities(rows: Rows, points: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return, for each fit, that of which rows it leaves out and of their values."""
    totals, full = np.zeros(len(points)), rows.target.complete(points)
    for part, kept in rows.split(masks):
        totals += _log_prior(part, kept)
        if kept.all():
            continue
        # Strays may have like values, or lie alike beside what the fit expects of each.
        views = [_whitened(part, kept)]
        edges = np.zeros(kept.shape)
        if part.width == 1:
            distances, slopes = part.distances(full), part.slopes(full)
            with np.errstate(all="ignore"):
                log_slopes = np.log(np.abs(slopes) / distances)
            views += [(np.copysign(distances, slopes)[..., None], log_slopes)] * part.has_one_peak
            edges = np.where(np.isfinite(slopes), 0, np.copysign(1, slopes))
        for i in np.flatnonzero(~kept.all(axis=1)):
            inside, count = ~kept[i] & (edges[i] == 0), int((~kept[i]).sum())
            totals[i] += max(
                _log_density(places[i, inside], log_slopes[i, inside], count, part.units[inside])
                for places, log_slopes in views
            )
            # A value on an edge of the support, such as a censored one, has a mass and no density.
            shares = np.bincount((edges[i, ~kept[i]] + 1).astype(int), minlength=3)
            totals[i] += special.xlogy(shares, shares / count)[::2].sum()
            totals[i] -= np.log1p(count) * shares[::2].any()
    return totals


def _log_prior(part: Part, kept: np.ndarray) -> np.ndarray:
    """Strays are either scattered over the rows, or come in runs of rows with like predictors."""

    def any_set(marks: np.ndarray, per_event: int) -> np.ndarray:
        # Few events are likelier than many, and every set of one size is as likely as any other.
        count, size = marks.sum(axis=-1), marks.shape[-1]
        sets = -np.log1p(size) - special.betaln(count + 1, size - count + 1)
        # Which low counts are left out says nearly as much as their values, and so costs more.
        return -RARITY * np.log1p(np.ceil(count / per_event)) - sets - count * part.is_count

    scattered = any_set(~kept, 1)
    if not part.tours.size:
        return scattered
    count, length = part.tours.shape
    in_runs = any_set(np.diff(kept[:, part.tours], prepend=True), 2) * kept.shape[1] / length
    # The tour by all the predictors has as much prior probability as the others together.
    shares = np.r_[1, np.full(count - 1, 1 / max(count - 1, 1))] / min(count, 2)
    return np.logaddexp(scattered, special.logsumexp(in_runs, axis=1, b=shares)) - np.log(2)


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


def _log_density(
    places: np.ndarray, log_slopes: np.ndarray, count: int, units: np.ndarray
) -> float:
    """Estimate each place's density from its nearest others (Kozachenko and Leonenko, 1987)."""
    k, width = max(2, int(np.sqrt(len(places)))), places.shape[1]
    if units.any():
        # Spread each value over its unit, or ties would have no distance between them.
        within = np.random.default_rng(0).uniform(-0.5, 0.5, places.shape) * units[:, None]
        places = places + within * np.exp(log_slopes / width)[:, None]
    places = places.clip(-1e100, 1e100)
    # Two more points at the centre give even a single stray a density, with heavy tails.
    tree = KDTree(np.vstack([places, np.zeros((2, width))]))
    radii = tree.query(places, [k + 1], p=np.inf)[0][:, 0]
    with np.errstate(divide="ignore"):
        logps = special.digamma(k) - special.digamma(count + 2) - width * np.log(2 * radii)
        logps = logps.clip(max=-width * np.log(LEAST_SPREAD)) + log_slopes
        return float(logps.clip(max=-np.log(units)).sum())
