"""The sampling spread of a posterior's centre, from the scatter of the rows' gradients.

In units where the posterior of the global parameters is a standard Normal, its precision is the
prior's share plus the loss's curvature A. The sandwich puts the gradients' scatter in the place of
A, and the draws are mapped linearly to it (Shaby, 2014).
"""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_gvi.inference.draw.calibratable import Clusters, global_columns
from pymc_gvi.inference.draw.dependence import excess_variance
from pymc_gvi.inference.draw.scatter import cluster_parts, row_parts
from pymc_gvi.inference.fit import Fit

#: The draws that the posterior's covariance is taken from.
DRAWS = 4000

#: Fewer draws from chains than this measure the posterior worse than q does.
FEWEST_DRAWS = 512
#: A parameter that rests on fewer rows or clusters than this has no reliable sandwich.
MIN_FREEDOM = 5


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The sandwich covariance of ``columns``, in the units where their posterior's is the identity.

    Attributes
    ----------
    root
        The Cholesky factor of the posterior's covariance, which sets those units.
    directions
        For each unit step, how all the coordinates move along with it.
    errors, freedom
        For each column, the relative standard error of its variance, and the number of equally
        informative rows or clusters that it rests on.
    """

    columns: np.ndarray
    root: np.ndarray
    directions: np.ndarray
    covariance: np.ndarray
    errors: np.ndarray
    freedom: np.ndarray
    #: For each column, how many times dependence in time has widened its sd.
    by_time: np.ndarray | float = 1.0
    #: For each column, whether the losses are near enough to quadratic along it to judge it by.
    is_quadratic: np.ndarray | bool = True

    @property
    def ratios(self) -> np.ndarray:
        """Each column's sandwich sd over its posterior sd."""
        return np.sqrt(_along(_unit_rows(self.root), self.covariance))

    def widened(self, thetas: np.ndarray) -> np.ndarray:
        """Like :meth:`mapped`, but no direction gets narrower."""
        values, vectors = np.linalg.eigh(self.covariance)
        return replace(self, covariance=vectors * values.clip(1) @ vectors.T).mapped(thetas)

    def mapped(self, thetas: np.ndarray) -> np.ndarray:
        """Give draws the sandwich covariance, widened as a Student t for its own uncertainty."""
        freedom = np.maximum(np.minimum(2 / (self.errors**2 + 1e-12), self.freedom), MIN_FREEDOM)
        factors = np.sqrt(freedom / (freedom - 2))
        factors /= np.where(self.freedom < MIN_FREEDOM, self.ratios.clip(1e-6, 1), 1)
        gaps = thetas[:, self.columns] - thetas[:, self.columns].mean(axis=0)
        units = np.linalg.solve(self.root, gaps.T).T
        wider = units @ _power(self.covariance, 0.5) @ self.root.T * factors
        return thetas + np.linalg.solve(self.root, (wider - gaps).T).T @ self.directions


def by_label(fit: Fit, found: Sandwich, values: np.ndarray) -> pd.Series:
    """Label a number for each column. Columns with no label of their own give their largest."""
    series = pd.Series(values, list(map(fit.graph.label_at, found.columns)))
    return series.groupby(level=0, sort=False).max()


def estimate(
    fit: Fit, thetas: np.ndarray, clusters: Clusters | None = None, most_rows: int = sys.maxsize
) -> Sandwich:
    """Find the sandwich around the mean of these draws, from ``most_rows`` of each variable."""
    columns, centre = global_columns(fit), thetas.mean(axis=0)
    deviations = thetas - centre
    spread = np.atleast_2d(np.cov(deviations[:, columns].T, ddof=0))
    root = np.linalg.cholesky(spread + np.diag(1e-12 * np.diag(spread) + 1e-300))
    directions = np.linalg.solve(root, deviations[:, columns].T) @ deviations / len(thetas)
    axes, series = _unit_rows(root), list[np.ndarray]()
    leverages: list[float] = []
    if clusters:
        parts = cluster_parts(fit, centre, directions, deviations, axes, clusters)
    else:
        parts = row_parts(fit, thetas, directions, axes, most_rows, series, leverages)
    scatter, pull, sums = np.zeros((len(root), len(root))), np.zeros(len(root)), np.zeros((4, 1))
    curvature, count = np.zeros_like(scatter), 0.0
    for slopes, shares, own_curvature, repeats, scale in parts:
        squares, shares = (slopes @ axes.T) ** 2, np.abs(shares)
        times = scale * repeats
        scatter, pull = scatter + times * slopes.T @ slopes, pull + times @ slopes
        sums = sums + times @ np.array([squares, scale * squares**2, shares, shares**2])
        curvature, count = curvature + own_curvature, count + times.sum()
    if not np.isfinite(scatter + curvature).all():
        return Sandwich(columns, root, directions, np.eye(len(root)), *np.zeros((2, len(root))))
    values, vectors = np.linalg.eigh(np.eye(len(root)) - curvature)
    # Chance correlations in the directions add the same to the curvature and to the scatter.
    shares = values.clip(-len(centre) / len(thetas), 1)
    prior = vectors * shares @ vectors.T
    # A prior that pulls against the data gives every row the same small slope, which is no noise.
    covariance = _power(prior + scatter - np.outer(pull, pull) / count, 1)
    variances = _along(axes, covariance) + 1e-300
    errors = np.sqrt((sums[1] - sums[0] ** 2 / count).clip(0)) / variances
    # A funnel or a skewed posterior is wider than its curvature at the centre says. The scatter
    # is then measured against that curvature, as it would be large under a right likelihood too.
    back = vectors / np.sqrt(1 + (shares - values).clip(0)) @ vectors.T
    freedom, by_time = np.maximum(sums[2], 1) ** 2 / (sums[3] + 1e-12), np.ones(len(root))
    for excess, cosines in (excess_variance(x @ axes.T) for x in series):
        by_time = np.sqrt(by_time**2 + excess / variances)
        errors = np.where(excess > 0, np.maximum(errors, np.sqrt(2 / cosines)), errors)
    covariance, factors = back @ covariance @ back.T, by_time
    if leverages:
        factors = factors * _for_effects(_along(axes, covariance), errors, leverages)
    back = np.linalg.solve(axes, factors[:, None] * axes)
    covariance = back @ covariance @ back.T
    # At draws, scatter and curvature agree under a right likelihood, however curved the ridge.
    is_quadratic = (_along(axes, curvature) < 2) | bool(leverages)
    return Sandwich(columns, root, directions, covariance, errors, freedom, by_time, is_quadratic)


def _for_effects(variances: np.ndarray, errors: np.ndarray, leverages: list[float]) -> np.ndarray:
    """Return a factor for each sd that was measured at the draws of a hierarchy.

    A gap from 1 that is within its noise is dropped. A real one is larger than it shows, since the
    part of each residual that an effect took up is drawn with the likelihood's own spread.
    """
    gaps = variances - 1
    gaps *= (1 - (2 * errors * variances) ** 2 / (gaps**2 + 1e-12)).clip(0)
    return np.sqrt((1 + np.maximum(gaps, gaps / (1 - np.mean(leverages)))) / variances)


def _along(axes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return a quadratic form at each of the axes."""
    return ((axes @ matrix) * axes).sum(axis=1)


def _unit_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    """Raise a symmetric matrix to a power, with its eigenvalues taken as positive."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    return vectors * (np.abs(values) + 1e-9) ** power @ vectors.T


def draws_for(fit: Fit, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return draws to measure the posterior by: those of chains if they are enough, or q's."""
    if fit.draws and fit.draws.stats and len(fit.draws.thetas) >= FEWEST_DRAWS:
        return fit.draws.thetas
    return fit.draw(fit.noise(rng, count))
