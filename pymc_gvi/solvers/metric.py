"""A linear change of coordinates that makes a distribution look more like a standard Normal.

It matches the spread of the draws to the inverse spread of their gradients, which is exact for a
Gaussian even if the draws are too narrow. nutpie adapts its metric in the same way.
"""

from dataclasses import dataclass

import numpy as np

#: Up to this many coordinates, all correlations are learnt. Beyond it, those of this many.
MAX_DENSE, DENSE_LEAD = 400, 30


@dataclass(frozen=True, eq=False)
class Metric:
    """``x = scales * (root u)``, where the symmetric ``root`` acts on the leading coordinates.

    ``longest`` is the sd of u in the direction where that is largest.
    """

    scales: np.ndarray
    root: np.ndarray
    longest: float = 1.0

    @classmethod
    def identity(cls, size: int) -> "Metric":
        return cls(np.ones(size), np.eye(0))

    @classmethod
    def fitted(cls, points: np.ndarray, slopes: np.ndarray) -> "Metric":
        count, size = points.shape
        points, slopes = points - points.mean(axis=0), slopes - slopes.mean(axis=0)
        # Chains that have not moved tell nothing, and a flat direction has no gradient.
        scales = np.sqrt((points.std(axis=0) + 1e-3) / (slopes.std(axis=0) + 1e-3))
        points, slopes = points / scales, slopes * scales
        lead = size if size <= MAX_DENSE else DENSE_LEAD
        # Shrinking both towards their common diagonal leaves alone what the draws cannot show.
        spread, steepness = (x[:, :lead].T @ x[:, :lead] / count for x in (points, slopes))
        ridge = np.diag(np.diag(spread) + 1e-6) * (0.01 + 0.3 * lead / count)
        half = _power(steepness + ridge, 0.5)
        inverse = np.linalg.inv(half)
        root = _power(inverse @ _power(half @ (spread + ridge) @ half, 0.5) @ inverse, 0.5)
        whitened = np.linalg.solve(root, points[:, :lead].T)
        # A sample covariance overstates its largest eigenvalue, by Marchenko and Pastur's factor.
        widest = np.linalg.norm(whitened, 2) / (np.sqrt(count) + np.sqrt(lead))
        return cls(scales, root, max(widest, whitened.std(axis=1).max(), 1.0))

    def push(self, momenta: np.ndarray) -> np.ndarray:
        """Turn rows of u into rows of x."""
        return self._turned(momenta.copy()) * self.scales

    def pull(self, slopes: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to x into gradients with respect to u."""
        return self._turned(slopes * self.scales)

    def _turned(self, rows: np.ndarray) -> np.ndarray:
        rows[:, : len(self.root)] = rows[:, : len(self.root)] @ self.root
        return rows


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12 * values.max()) ** power @ vectors.T
