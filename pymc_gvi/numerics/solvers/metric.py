"""A linear change of coordinates that makes a distribution look more like a standard Normal.

It matches the spread of the draws to the inverse spread of their gradients, which is exact for a
Gaussian even if the draws are too narrow. nutpie adapts its metric in the same way.
"""

from typing import NamedTuple

import numpy as np

#: Up to this many coordinates, all correlations are learnt. Beyond it, those along the leading
#: coordinates, and along the widest and the steepest directions: this many of each.
MAX_DENSE, FEW = 400, 8


class Metric(NamedTuple):
    """``point = centre + scales * (root unit)``, in operations that JAX can trace too.

    The symmetric ``root`` acts within the span of an orthonormal ``basis``, or with None on all
    coordinates. ``longest`` is the sd of the units in the direction where that is largest.
    """

    centre: np.ndarray
    scales: np.ndarray
    root: np.ndarray
    basis: np.ndarray | None
    longest: float = 1.0

    @classmethod
    def identity(cls, size: int) -> "Metric":
        basis = None if size <= MAX_DENSE else np.eye(size, 3 * FEW)
        return cls(np.zeros(size), np.ones(size), np.eye(size if basis is None else 3 * FEW), basis)

    @classmethod
    def fitted(cls, points: np.ndarray, slopes: np.ndarray) -> "Metric":
        """The first half of the rows should come from other chains than the second."""
        centre, pull, size = points.mean(axis=0), slopes.mean(axis=0), points.shape[1]
        points, slopes, basis = points - centre, slopes - pull, None
        # In an exponential tail the gradient is constant, and only its size tells of the spread.
        spread = points.std(axis=0) + 1e-100
        lack = (np.minimum(np.abs(pull), 1 / spread) / 2 - slopes.std(axis=0)).clip(0)
        slopes = slopes + lack * points / spread
        # Chains that have not moved tell nothing, and a flat direction has no gradient.
        scales = np.sqrt(spread / (slopes.std(axis=0) + 1e-100))
        scales = np.where(points.any(axis=0) & slopes.any(axis=0), scales, 1.0)
        points, slopes = points / scales, slopes * scales
        if size > MAX_DENSE:
            # A direction that is found in some draws looks wider there than it is.
            (seen, points), (pulls, slopes) = (np.array_split(x, 2) for x in (points, slopes))
            basis = np.linalg.qr(np.hstack([np.eye(size, FEW), _widest(seen), _widest(pulls)]))[0]
            points, slopes = points @ basis, slopes @ basis
        count, width = points.shape
        # With few draws, shrinking both towards their diagonal leaves alone what those cannot show.
        spread, steepness = (x.T @ x / count for x in (points, slopes))
        ridge = np.diag(np.maximum(np.diag(spread), np.diag(steepness)) + 1e-12)
        ridge *= 1e-12 + max(width / count - 0.2, 0) ** 2
        # Their geometric mean, by factors, since products would square the condition number.
        wide, steep = (np.linalg.cholesky(x + ridge) for x in (spread, steepness))
        _, sizes, turn = np.linalg.svd(steep.T @ wide)
        axes, lengths, _ = np.linalg.svd(wide @ turn.T / np.sqrt(sizes))
        root = axes * lengths @ axes.T
        units = np.linalg.solve(root, points.T)
        # A sample covariance overstates its largest eigenvalue, by Marchenko and Pastur's factor.
        widest = np.linalg.eigvalsh(units @ units.T)[-1] ** 0.5 / (count**0.5 + width**0.5)
        metric = cls(centre, scales, root, basis, max(widest, units.std(axis=1).max(), 1.0))
        # The mean gradient takes the noise out of the mean, wholly so for a Gaussian.
        return metric._replace(centre=metric.points(-metric.pull(pull[None]))[0])

    def points(self, units: np.ndarray) -> np.ndarray:
        return self.centre + self._turned(units, self.root) * self.scales

    def units(self, points: np.ndarray) -> np.ndarray:
        return self._turned((points - self.centre) / self.scales, np.linalg.inv(self.root))

    def pull(self, slopes: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to points into gradients with respect to units."""
        return self._turned(slopes * self.scales, self.root)

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scales).sum() + np.linalg.slogdet(self.root)[1])

    def _turned(self, rows: np.ndarray, root: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return rows @ root
        within = rows @ self.basis
        return rows + (within @ root - within) @ self.basis.T


def _widest(rows: np.ndarray) -> np.ndarray:
    return rows.T @ np.linalg.eigh(rows @ rows.T)[1][:, -FEW:]
