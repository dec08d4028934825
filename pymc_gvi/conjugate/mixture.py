"""A mixture of Normals for each row, as a SciPy distribution."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import special, stats
from scipy.optimize import elementwise

# From row numbers to the means and sds of their components, both (rows, components).
Components: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

# The most values of (rows, components) held at once.
_CHUNK = 2**20


class NormalMixture(stats.rv_continuous):
    """Mixtures that share their weights. The shape parameter is the number of the row.

    ``scipy.stats.Mixture`` takes only scalar components, so it cannot be vectorised over rows.
    """

    def __init__(self, weights: np.ndarray, components: Components, **kwargs: Any) -> None:
        self._weights, self._components = weights, components
        super().__init__(**{"name": "normal_mixture", "shapes": "row", **kwargs})

    def _updated_ctor_param(self) -> dict[str, Any]:
        # Freezing rebuilds the distribution from these, as for scipy.stats.rv_histogram.
        own = {"weights": self._weights, "components": self._components}
        return super()._updated_ctor_param() | own

    def _argcheck(self, row: np.ndarray) -> np.ndarray:
        return row >= 0

    def _map(self, function: Callable[..., np.ndarray], x: Any, row: np.ndarray) -> np.ndarray:
        """Apply ``function(x, means, sds)`` to a few rows at a time."""
        x, row = np.broadcast_arrays(x, row)
        result, size = np.empty(x.size), max(1, _CHUNK // len(self._weights))
        for start in range(0, x.size, size):
            part = slice(start, start + size)
            rows, repeats = np.unique(row.flat[part].astype(int), return_inverse=True)
            mean, sd = self._components(rows)
            result[part] = function(x.flat[part][:, None], mean[repeats], sd[repeats])
        return result.reshape(x.shape)

    def _logpdf(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        def logpdf(x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
            return special.logsumexp(stats.norm.logpdf(x, mean, sd) + np.log(self._weights), axis=1)

        return self._map(logpdf, x, row)

    def _pdf(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        return np.exp(self._logpdf(x, row))

    def _cdf(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        return self._map(self._lower_tail, x, row)

    def _sf(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        return self._map(lambda x, mean, sd: self._lower_tail(-x, -mean, sd), x, row)

    def _ppf(self, q: np.ndarray, row: np.ndarray) -> np.ndarray:
        return self._map(self._quantile, q, row)

    def _isf(self, q: np.ndarray, row: np.ndarray) -> np.ndarray:
        return self._map(lambda q, mean, sd: -self._quantile(q, -mean, sd), q, row)

    def _stats(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray, None, None]:
        center = self._map(lambda _, mean, sd: mean @ self._weights, 0.0, row)
        spread = self._map(
            lambda c, mean, sd: ((mean - c) ** 2 + sd**2) @ self._weights, center, row
        )
        return center, spread, None, None

    def _rvs(self, row: np.ndarray, size: Any = None, random_state: Any = None) -> np.ndarray:
        def draw(_: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
            picks = random_state.choice(len(self._weights), len(mean), p=self._weights)
            rows = np.arange(len(mean))
            return random_state.normal(mean[rows, picks], sd[rows, picks])

        return self._map(draw, np.zeros(size), row)

    def _lower_tail(self, x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        return special.ndtr((x - mean) / sd) @ self._weights

    def _quantile(self, q: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        # A mixture's quantile lies among those of its components.
        own, unit = mean + sd * special.ndtri(q), sd.min(axis=1)

        def excess(x: np.ndarray, i: np.ndarray) -> np.ndarray:
            return self._lower_tail((x * unit[i])[:, None], mean[i], sd[i]) - q[i, 0]

        bracket = own.min(axis=1) / unit - 1, own.max(axis=1) / unit + 1
        found = elementwise.find_root(
            excess, bracket, args=(np.arange(len(q)),), tolerances={"xatol": 1e-10}
        )
        return found.x * unit
