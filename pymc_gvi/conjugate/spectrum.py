"""Regression under the prior N(0, rho2 I), in the basis of X's singular vectors.

There everything is diagonal, so each new pair of hyperparameters costs O(h). The posterior mean
depends only on ``penalty = sigma2 / rho2``, which is ridge regression's lambda.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from pymc_gvi.conjugate.summary import EPS, Summary
from pymc_gvi.errors import GVIError

# This factor beyond the range of the squared singular values, a penalty has no more effect.
_MARGIN = 1e8


def graded_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a thin SVD that keeps its small singular values when columns differ in scale."""
    Q, R, pivots = linalg.qr(matrix, mode="economic", pivoting=True)
    V, singular, Ut = linalg.svd(R.T, full_matrices=False, lapack_driver="gesvd")
    return Q @ Ut.T, singular, V[np.argsort(pivots)]


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``X = U diag(singular) basis'``, with ``rotated = U'y``; only X's rank is kept."""

    singular: np.ndarray
    basis: np.ndarray
    rotated: np.ndarray
    summary: Summary

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray) -> Self:
        """Decompose checked data."""
        summary = Summary.of(X, y)
        U, singular, basis = graded_svd(summary.reduced.rows)
        return cls(singular, basis, U.T @ summary.reduced.targets, summary)

    @property
    def count(self) -> int:
        """The number of rows."""
        return self.summary.count

    @property
    def rank(self) -> int:
        """The number of independent columns."""
        return len(self.singular)

    @property
    def rss(self) -> float:
        """The least-squares residual sum of squares, no smaller than the rounding of y."""
        floor = (EPS * self.summary.norms[-1]) ** 2 if self.count > self.rank else 0.0
        return max(self.summary.reduced.rss, floor)

    @property
    def interpolates(self) -> bool:
        """Whether least squares fits y to within rounding."""
        return bool(np.sqrt(self.rss) <= 8 * self.summary.rounding * self.summary.norms[-1])

    def check_scale(self) -> None:
        """Refuse data that hold no scale for the hyperparameters."""
        for name, nonzero in (("X", self.rank), ("y", self.summary.norms[-1])):
            if not nonzero:
                raise GVIError(
                    f"{name} is 0 in every row, so it says nothing of the scale of sigma2 and "
                    "rho2. Check the data, or fix both with GaussianLinear."
                )

    def log_evidence(self, sigma2: ArrayLike, rho2: ArrayLike) -> np.ndarray:
        """Return log p(y | sigma2, rho2), broadcast over the two."""
        variance = self._variance(sigma2, rho2)
        inside = (np.log(variance) + self.rotated**2 / variance).sum(axis=-1)
        outside = (self.count - self.rank) * np.log(sigma2) + np.divide(self.rss, sigma2)
        return -(self.count * np.log(2 * np.pi) + inside + outside) / 2

    def gradient(self, sigma2: ArrayLike, rho2: ArrayLike) -> np.ndarray:
        """Return the derivatives of the log evidence in sigma2 and rho2, along a first axis."""
        variance = self._variance(sigma2, rho2)
        inside = (self.rotated**2 / variance - 1) / variance
        outside = np.divide(np.divide(self.rss, sigma2) - (self.count - self.rank), sigma2)
        return np.stack([inside.sum(axis=-1) + outside, inside @ self.singular**2]) / 2

    def ridge_line(self, log_penalty: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the sigma2 and rho2 with the most evidence at each penalty."""
        penalty = np.exp(log_penalty)
        misfit = (self.rotated**2 / self._variance(1.0, 1 / penalty)).sum(axis=-1) + self.rss
        return misfit / self.count, misfit / self.count / penalty

    def log_penalties(self, step: float) -> np.ndarray:
        """Return a grid from no shrinkage to complete shrinkage, whatever the units."""
        self.check_scale()
        low = self.singular[-1] ** 2
        size = np.mean((self.rotated / self.singular) ** 2)
        if self.count > self.rank and size > 0:  # Precise data want a far smaller penalty.
            low = min(low, self.rss / (self.count - self.rank) / size)
        return np.arange(np.log(low / _MARGIN), np.log(self.singular[0] ** 2 * _MARGIN), step)

    def shrink(self, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior means along the basis, and variances / sigma2, for each penalty."""
        variance = 1 / (self.singular**2 + penalty[..., None])
        return self.singular * self.rotated * variance, variance

    def split(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' coordinates along the basis, and what it leaves of them."""
        along = X @ self.basis
        return along, X - along @ self.basis.T if self.rank < X.shape[1] else np.zeros_like(X)

    def predict(self, X: np.ndarray, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return predictive means, and variances / sigma2, with shape (rows, penalties)."""
        (along, unseen), (mean, variance) = self.split(X), self.shrink(penalty)
        from_prior = np.square(unseen).sum(axis=1, keepdims=True) / penalty
        return along @ mean.T, 1 + along**2 @ variance.T + from_prior

    def _variance(self, sigma2: ArrayLike, rho2: ArrayLike) -> np.ndarray:
        return np.asarray(sigma2)[..., None] + np.asarray(rho2)[..., None] * self.singular**2
