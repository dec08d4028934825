"""Any number of rows, compressed to one triangular factor of [X y]."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from pymc_gvi.inputs import check_dense

EPS = float(np.finfo(float).eps)

# Rows per step: few enough to stay in cache, which keeps the time linear in the rows.
_BLOCK = 1024


class Reduced(NamedTuple):
    """A problem of full row rank: ``|y - X t|^2 = |targets - rows t|^2 + rss`` for every t."""

    rows: np.ndarray
    targets: np.ndarray
    rss: float
    #: Columns of X that span the rest.
    independent: np.ndarray


@dataclass(frozen=True, eq=False)
class Summary:
    """The R of a QR factorisation of [X y]. Unlike X'X, it does not square the condition number."""

    factor: np.ndarray
    count: int = 0

    @classmethod
    def empty(cls, width: int) -> Self:
        """Return the summary of no rows."""
        check_dense(width)
        return cls(np.zeros((width + 1, width + 1)))

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray) -> Self:
        """Return the summary of these rows."""
        return cls.empty(X.shape[1]).add(X, y)

    def add(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Return the summary of these rows and those seen before."""
        factor, size = self.factor, len(self.factor)
        for start in range(0, len(y), _BLOCK):
            rows = slice(start, start + _BLOCK)
            block = np.empty((len(y[rows]), size), order="F")
            block[:, :-1], block[:, -1] = X[rows], y[rows]
            factor = linalg.lapack.dtpqrt(0, min(8, size), factor, block, overwrite_b=True)[0]
        return type(self)(factor, self.count + len(y))

    @property
    def norms(self) -> np.ndarray:
        """The length of each column of X, then that of y."""
        return np.hypot.reduce(self.factor, axis=0)

    @property
    def rounding(self) -> float:
        """The relative error that rounding may have left in each column of the factor."""
        return 2 * EPS * (len(self.factor) + np.sqrt(self.count))

    @cached_property
    def reduced(self) -> Reduced:
        """Drop directions that hold only rounding, which a flat prior would take for data."""
        scale = np.where(self.norms > 0, self.norms, 1.0)[:-1]
        Q, R, pivots = linalg.qr(self.factor[:, :-1] / scale, pivoting=True)
        rank = min(int((np.abs(np.diag(R)) > self.rounding).sum()), self.count)
        if rank == len(scale):
            rows, targets = self.factor[:-1, :-1], self.factor[:, -1]
        else:
            rows, targets = R[:rank, np.argsort(pivots)] * scale, Q.T @ self.factor[:, -1]
        rss = float(targets[rank:] @ targets[rank:]) if rank < self.count else 0.0
        return Reduced(rows, targets[:rank], rss, pivots[:rank])
