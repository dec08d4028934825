"""Find the sets of rows that explain the data, and weigh them by their evidence."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_gvi.fitting.gaussian_fitter import FEW_STEPS, GaussianFitter, finish
from pymc_gvi.fitting.outliers import strays
from pymc_gvi.fitting.outliers.concentration import NEAR, Concentration
from pymc_gvi.fitting.outliers.rows import Rows
from pymc_gvi.solvers.gaussian import Gaussian

#: A row within this distance, which for a Normal is in sds, pulls on a fit under a mild loss.
PULLING = 4.5
#: Two fits are apart if some coordinate differs by this many sds.
APART = 3.0
#: The least share of the rows that an explanation keeps: half, less the tails of that half.
MAJORITY = 0.45
#: The most crude fits that are weighed in earnest, and how far their rough evidence may trail.
SHORTLIST, ROUGH_GAP = 3, 12.0
#: The most times that an explanation is fitted and its rows are chosen again.
ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Explanation:
    """A fit that leaves some rows out.

    Attributes
    ----------
    distances
        How far each row lies from what the fit predicts, allowing for the fit's own uncertainty.
    evidence
        The log probability of all the data, if the far rows have a distribution of their own.
    """

    rows: Rows
    q: Gaussian
    distances: np.ndarray
    evidence: float = -np.inf

    @classmethod
    def of(cls, rows: Rows, q: Gaussian, draws: np.ndarray) -> "Explanation":
        distances = rows.distances(draws)
        return cls(rows, q, distances.mean(axis=0) / np.sqrt(1 + distances.var(axis=0)))

    def gaps(self, mean: np.ndarray) -> np.ndarray:
        """Return how far each coordinate lies from this fit's, in its sds."""
        return np.abs(mean - self.q.mean) / self.q.sd

    def taken_in(self, mean: np.ndarray) -> np.ndarray:
        """Say which of the outliers have drawn another fit, with this mean, away to themselves."""
        is_apart = self.gaps(mean).max(initial=0) > APART
        return is_apart & _taken_in(self.distances, self.rows.distances(mean[None])[0])


def _taken_in(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    # Under heavy tails, a milder loss takes in a few more rows, but does not halve their distance.
    return (before > NEAR) & (after < np.minimum(before / 2, PULLING))


def _disagree(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(_taken_in(one, other).any() or _taken_in(other, one).any())


def shortlist(
    rows: Rows, crude: Concentration, points: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    """Return the most probable of some crude fits, which all disagree about some outlier."""
    is_majority = np.all([x.mean(axis=1) >= MAJORITY for _, x in rows.split(masks)], axis=0)
    points, masks = points[is_majority], masks[is_majority]
    if not len(points):
        return points
    # The restricted likelihood of a regression, which charges a fit for the rows that it uses up.
    counts = masks.sum(axis=1)
    spare = np.maximum(counts - crude.freedom, counts / 2)
    means = np.where(masks, rows.logps(points), 0).sum(axis=1) / counts
    scores = spare * (means - np.log(counts / spare) / 2)
    scores += strays.log_probabilities(rows, points, masks)
    distances, chosen = crude.distances(points, masks), list[int]()
    for i in np.argsort(-scores):
        is_new = all(_disagree(distances[i], distances[j]) for j in chosen)
        if is_new and scores[i] > np.nanmax(scores) - ROUGH_GAP:
            chosen.append(i)
    return points[chosen[:SHORTLIST]]


def contests(rows: Rows, point: np.ndarray, fit: Explanation) -> bool:
    """Say whether a crude fit and another fit disagree about some outlier."""
    return _disagree(*rows.distances(np.stack([point, fit.q.mean])))


def explain(fitter: GaussianFitter, rows: Rows, plain: Gaussian, point: np.ndarray) -> Explanation:
    """Fit the log loss to the rows that lie near ``point``, until they stay the same."""
    kept = rows.distances(point[None])[0] < NEAR
    q = plain if rows.are_groups else _narrowed(fitter, rows, plain, point, kept)
    for _ in range(ROUNDS):
        target, fitted = rows.counting(kept), kept
        optimum = finish(fitter.settle(target, q, steps=FEW_STEPS))
        q = optimum.q
        found = Explanation.of(rows, q, fitter.draws(q))
        if np.array_equal(kept := found.distances < NEAR, fitted):
            break
    if min(x.mean() for _, x in rows.split(fitted)) < MAJORITY:
        return found
    left_out = strays.log_probabilities(rows, q.mean[None], fitted[None])[0]
    evidence = left_out - fitter.value(target, q)
    return replace(found, evidence=evidence if np.isfinite(evidence) else -np.inf)


def _narrowed(
    fitter: GaussianFitter, rows: Rows, plain: Gaussian, point: np.ndarray, kept: np.ndarray
) -> Gaussian:
    """Move the plain fit to ``point``, and narrow it as much as the kept rows' density rises."""
    before, after = rows.logps(np.stack([plain.mean, point]))
    rise = np.median((after - before)[kept]) / rows.parts[0].width if kept.any() else 0.0
    factors = np.full(len(point), np.exp(-np.clip(rise, 0, 20)))
    factors[fitter.problem.graph.layout.indices(fitter.problem.structure.scales)] = 1
    return plain.stretched(factors).at(point)
