"""The posterior of (sigma2, rho2) on a grid.

Each variance is mapped to the real line, where the density is smooth and decays at both ends. The
trapezoid rule then converges exponentially, so comparing with every other node bounds its error.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import special

from pymc_gvi.conjugate.spectrum import Spectrum

Axes: TypeAlias = tuple[np.ndarray, np.ndarray]

# Nodes whose log density is this far below the peak are left out.
_DEPTH = 30.0
_NODES = (65, 129, 257, 513, 1025)
_TOLERANCE = 1e-5
# The farthest that the grid goes on the real line; the exponential overflows at 709.
_REACH = 300.0
# A moment is integrated only if its integrand decays at least at this rate.
_DECAY = 0.25


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """A frozen SciPy distribution of a variance, seen from the real line."""

    dist: Any

    @property
    def center(self) -> float:
        """The median's position, held in reach: that of InvGamma(0.001, 0.001) is about 1e298."""
        with np.errstate(over="ignore", divide="ignore"):
            return float(self.position(self.dist.median()).clip(-_REACH / 2, _REACH / 2))

    def variance(self, u: np.ndarray) -> np.ndarray:
        """Map the real line to the support."""
        low, high = self.dist.support()
        return low + (np.exp(u) if np.isinf(high) else (high - low) * special.expit(u))

    def position(self, variance: np.ndarray) -> np.ndarray:
        """Map to the real line, moving values from outside the support to just inside it."""
        low, high = self.dist.support()
        if np.isinf(high):
            return np.log(np.maximum(variance - low, 1e-6 * low))
        share = (variance - low) / (high - low)
        return special.logit(np.clip(share, 1e-6 * low / high, 1 - 1e-6))

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """Return the log density of u, Jacobian included."""
        low, high = self.dist.support()
        jacobian = u if np.isinf(high) else np.log(high - low) + u + 2 * special.log_expit(-u)
        variance = self.variance(u)
        # Far out, a light tail overflows on its way to -inf, and rounding reaches the bounds,
        # where a density may be infinite.
        with np.errstate(over="ignore", divide="ignore"):
            density = self.dist.logpdf(variance) + jacobian
        return np.where((low < variance) & (variance < high), density, -np.inf)

    def finite_moments(self, data_decay: float) -> int:
        """Return how many moments, up to 2, are left once the data add to the tail's decay."""
        far = self.center + np.array([50.0, 51.0])
        near_value, far_value = self.log_density(far)
        if np.isfinite(self.dist.support()[1]) or np.isinf(far_value):
            return 2
        return int(np.clip(near_value - far_value + data_decay - _DECAY, 0, 2))


@dataclass(frozen=True, eq=False)
class Grid:
    """The joint log density of y and the two mapped variances, on evenly spaced nodes."""

    axes: Axes
    log_density: np.ndarray

    @property
    def steps(self) -> np.ndarray:
        """The spacing of each axis."""
        return np.array([axis[1] - axis[0] for axis in self.axes])

    @property
    def weights(self) -> np.ndarray:
        """The posterior mass of each node."""
        return special.softmax(self.log_density)

    @property
    def log_evidence(self) -> float:
        """The log of the integral."""
        return float(special.logsumexp(self.log_density) + np.log(self.steps).sum())


@dataclass(frozen=True, eq=False)
class HyperPosterior:
    """The evidence times two independent hyper-priors, first sigma2's and then rho2's."""

    spectrum: Spectrum
    priors: tuple[Hyperprior, Hyperprior]

    @property
    def moments(self) -> tuple[int, int]:
        """How many posterior moments of each variance the grid integrates."""
        noise, size = self.priors
        spectrum = self.spectrum
        return noise.finite_moments(spectrum.count / 2), size.finite_moments(spectrum.rank / 2)

    def variances(self, axes: Axes) -> Axes:
        """Map points on the real line to sigma2 and rho2."""
        return self.priors[0].variance(axes[0]), self.priors[1].variance(axes[1])

    def evaluate(self, box: np.ndarray, nodes: int) -> Grid:
        """Evaluate on a square grid; ``box`` holds the two ends of each axis."""
        axes = tuple(np.linspace(box[:, 0], box[:, 1], nodes, axis=1))
        sigma2, rho2 = self.variances(axes)
        evidence = np.array([self.spectrum.log_evidence(value, rho2) for value in sigma2])
        return Grid(axes, evidence + self._log_prior((axes[0][:, None], axes[1])))

    def matters(self, grid: Grid) -> np.ndarray:
        """Mark the nodes that count towards the mass, or towards a moment of either variance."""
        tilted = self._integrands(grid)
        return np.any(tilted > tilted.max(axis=(1, 2), keepdims=True) - _DEPTH, axis=0)

    def integrate(self) -> tuple[Grid, bool]:
        """Return a grid that covers and resolves the posterior, and whether it succeeded."""
        box = self._find_box()
        for nodes in _NODES:
            grid = self.evaluate(box, nodes)
            tilted = self._integrands(grid)
            fine = special.logsumexp(tilted, axis=(1, 2))
            coarse = special.logsumexp(tilted[:, ::2, ::2], axis=(1, 2)) + np.log(4)
            if resolved := bool(np.abs(fine - coarse).max() < _TOLERANCE):
                break
        edges = np.pad(np.zeros((nodes - 2, nodes - 2), dtype=bool), 1, constant_values=True)
        covered = (tilted[:, edges].max(axis=1) - fine).max() < -_DEPTH / 2
        return grid, resolved and bool(covered)

    def _log_prior(self, axes: Axes) -> np.ndarray:
        return self.priors[0].log_density(axes[0]) + self.priors[1].log_density(axes[1])

    def _integrands(self, grid: Grid) -> np.ndarray:
        (sigma2, rho2), (noise_order, size_order) = self.variances(grid.axes), self.moments
        tilts = 0.0, noise_order * np.log(sigma2)[:, None], size_order * np.log(rho2)
        return np.stack([grid.log_density + tilt for tilt in tilts])

    def _scouts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return points where a peak too narrow for a coarse grid could be, and their density."""
        ridge = self.spectrum.ridge_line(self.spectrum.log_penalties(step=0.1))
        noise, size = (
            np.append(prior.position(values), prior.center)
            for prior, values in zip(self.priors, ridge, strict=True)
        )
        # The evidence's ridge, and the ridge with either variance held at its prior median.
        points = (
            np.concatenate([noise, noise, np.full_like(noise, noise[-1])]),
            np.concatenate([size, np.full_like(size, size[-1]), size]),
        )
        density = self.spectrum.log_evidence(*self.variances(points)) + self._log_prior(points)
        return np.array(points), density

    def _find_box(self) -> np.ndarray:
        """Shrink a box around all that matters, and widen any side that cuts through it."""
        scouts, density = self._scouts()
        box = np.column_stack([scouts.min(axis=1) - 5, scouts.max(axis=1) + 5])
        for _ in range(60):
            grid = self.evaluate(box.clip(-_REACH, _REACH), _NODES[0])
            peak = max(density.max(), grid.log_density.max())
            live = np.nonzero(self.matters(grid))
            previous, box = box, np.empty((2, 2))
            for k, (axis, step) in enumerate(zip(grid.axes, grid.steps, strict=True)):
                first, last = live[k].min(), live[k].max()
                low = axis[first] - step * (32 if first == 0 else 1)
                high = axis[last] + step * (32 if last == len(axis) - 1 else 1)
                kept = scouts[k, density > peak - _DEPTH]
                box[k] = kept.min(initial=low), kept.max(initial=high)
            if np.all(np.abs(box - previous) < 4 * grid.steps[:, None]):
                break
        return box.clip(-_REACH, _REACH)
