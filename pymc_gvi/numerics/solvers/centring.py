"""Coordinates in which a non-centred effect is centred as far as the data pin it down.

Where the data fix ``scale * z``, the posterior of z is a thin curved ridge that Newton's method
creeps along. That of ``z * scale ** share`` is straight (Gorinova, Moore and Hoffman, 2019).
"""

from dataclasses import replace

import numpy as np

from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.newton import Energy


class Centring:
    """The coordinates that suit ``q``, which is read as the tangent of a curved distribution.

    Parameters
    ----------
    scaled_by
        For each coordinate, that of the log scale which multiplies it, or -1. Scales come before
        their effects in the core of the pattern.
    """

    def __init__(self, q: Gaussian, scaled_by: np.ndarray) -> None:
        self._effects = np.flatnonzero(scaled_by >= 0)
        self._scales = scaled_by[self._effects]
        self._origin = q.mean[self._scales]
        self._shares = pinned_shares(q)[self._effects]
        #: ``q`` in these coordinates.
        self.q = self._sheared(q, self._shares * q.mean[self._effects])

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """Return draws from the curved distribution, in the model's coordinates."""
        return self._uncentred(self.q.mean + self.q.scale(noise))[0]

    def energy(self, energy: Energy) -> Energy:
        """Return an energy in these coordinates, Jacobian included."""

        def centred(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            thetas, log_factors = self._uncentred(points)
            values, slopes = energy(thetas)
            pulls = self._shares * (1 - (slopes * thetas)[:, self._effects])
            for scale in np.unique(self._scales):
                slopes[:, scale] += pulls[:, self._scales == scale].sum(axis=1)
            slopes[:, self._effects] *= np.exp(log_factors)
            return values - log_factors.sum(axis=1), slopes

        return centred if self._effects.size else energy

    def tangent(self, q: Gaussian) -> Gaussian:
        """Take a Gaussian in these coordinates to the model's, to first order."""
        (mean,), (log_factors,) = self._uncentred(q.mean[None])
        factors = np.ones(len(mean))
        factors[self._effects] = np.exp(log_factors)
        return self._sheared(q.stretched(factors).at(mean), -self._shares * mean[self._effects])

    def _uncentred(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        thetas, log_factors = points.copy(), self._shares * (self._origin - points[:, self._scales])
        with np.errstate(over="ignore", invalid="ignore"):
            thetas[:, self._effects] *= np.exp(log_factors)
        return thetas, log_factors

    def _sheared(self, q: Gaussian, slopes: np.ndarray) -> Gaussian:
        """Add to each effect's deviation its scale's, times a slope."""
        columns, places = np.vstack([q.core, q.border]), q.pattern.places
        columns[places[self._effects]] += slopes[:, None] * columns[places[self._scales]]
        core, border = np.split(columns, [len(q.core)])
        return replace(q, core=core, cross=border.reshape(q.cross.shape))


def pinned_shares(q: Gaussian) -> np.ndarray:
    """Return the share of each coordinate's precision that a unit prior does not account for."""
    # A first guess has no correlations, and is narrow whatever the data say.
    is_fitted = q.cross.any() or np.tril(q.core, -1).any()
    return np.clip(1 - q.diagonal**2, 0, 1) * is_fitted
