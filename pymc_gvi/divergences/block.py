"""The prior of a block of variables, and the integrals that divergences are built from."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.divergences.tilting import (
    LOG_2PI,
    Quadratic,
    Tilted,
    by_bridge,
    by_quadrature,
    fixed_noise,
    in_closed_form,
)
from pymc_gvi.graph.prior import Prior


class Factor:
    """A part of a block's prior that is independent of the rest."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.size = prior, prior.layout.size
        self._alone: dict[float, Tilted] = {}

    @cached_property
    def quadratic(self) -> Quadratic | None:
        """The prior's energy if it is Gaussian, which shows as a gradient that is linear."""
        prior, start = self.prior, self.prior.start
        steps = np.ones((1, self.size)) if prior.factorises else np.eye(self.size)
        slopes = prior.energy(np.vstack([start, start + steps]))[1]
        precision = slopes[1] - slopes[0] if prior.factorises else slopes[1:] - slopes[0]
        spectrum = precision if prior.factorises else np.linalg.eigvalsh(np.nan_to_num(precision))
        if not np.all(np.isfinite(precision)) or not np.all(spectrum > 0):
            return None
        if prior.factorises:
            centre, sd = start - slopes[0] / precision, precision**-0.5
        else:
            centre, sd = start - np.linalg.solve(precision, slopes[0]), np.diag(precision) ** -0.5
        radii = np.array([0, 0.3, 1, 3, 10, 100])[:, None]
        offsets = sd * radii * np.random.default_rng(0).normal(size=(len(radii), self.size))
        values = prior.energy(centre + offsets, gradient=False)[0]
        pulls = offsets * precision if prior.factorises else offsets @ precision
        expected = (pulls * offsets).sum(axis=1) / 2
        is_gaussian = np.allclose(values - values[0], expected, rtol=1e-6, atol=1e-6)
        return Quadratic(centre, precision, values[0]) if is_gaussian else None

    def tilt(self, q: Marginal, a: float, b: float) -> Tilted:
        if q.is_diagonal and self.quadratic and self.quadratic.precision.ndim == 2:
            dense = in_closed_form(self.quadratic, Marginal(q.mean, np.diag(q.factor)), a, b)
            return Tilted(dense.log_mass, dense.mean, np.diag(dense.cov), dense.energy)
        if self.quadratic:
            return in_closed_form(self.quadratic, q, a, b)
        if q.is_diagonal and self.prior.factorises:
            return by_quadrature(self.prior, q, a, b)
        return by_bridge(self.prior, q, a, b)

    def alone(self, power: float) -> Tilted:
        """Integrate a power of the prior by itself, with x measured from its start."""
        unit = np.ones(self.size) if self.prior.factorises else np.eye(self.size)
        if power not in self._alone:
            with np.errstate(all="ignore"):
                self._alone[power] = self.tilt(Marginal(self.prior.start, unit), 0.0, power)
        return self._alone[power]

    @cached_property
    def log_normaliser(self) -> float:
        return 0.0 if self.prior.is_normalised else self.alone(1.0).log_mass

    @cached_property
    def centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Taken from the squared density, so that they exist for heavy tails too."""
        squared = self.alone(2.0)
        variances = squared.cov if squared.cov.ndim == 1 else np.diag(squared.cov)
        return self.prior.start + squared.mean, np.sqrt(2 * variances)

    def tail_energies(self, distances: np.ndarray) -> np.ndarray:
        """Return the energy at each distance (rows) from the centre, along each axis, both ways."""
        centre, _ = self.centre_and_scale
        if self.prior.factorises:
            sides = [self.prior.coordinate_energies(centre + s * distances) for s in (1, -1)]
            return np.hstack(sides)
        axes = np.vstack([np.eye(self.size), -np.eye(self.size)])
        return np.array([self.prior.energy(centre + axes * row, False)[0] for row in distances])

    @cached_property
    def has_light_tails(self) -> bool:
        """Whether the density falls faster than any Gaussian's in some direction."""
        if self.quadratic:
            return False
        radius = np.maximum(4 * self.centre_and_scale[1], 5.0)
        near, middle, far = self.tail_energies(radius * np.array([[1], [2], [4]]))
        with np.errstate(invalid="ignore"):
            return not np.all(np.isfinite(far) & (far - middle < 5 * np.abs(middle - near) + 10))

    @cached_property
    def has_no_variance(self) -> bool:
        """Whether the density falls no faster than the inverse cube in some direction."""
        near, far = self.tail_energies(self.centre_and_scale[1] * np.array([[1e3], [1e4]]))
        with np.errstate(invalid="ignore"):
            return bool(np.any(far - near < 3.2 * np.log(10)))


class BlockPrior:
    """The joint prior of a block, with every integral against a Gaussian marginal ``q``.

    All are taken on the unconstrained scale.
    """

    def __init__(self, joint: Prior, parts: Sequence[Prior]) -> None:
        self.joint, self.size = joint, joint.layout.size
        self.factors = [Factor(part) for part in parts]
        ends = np.cumsum([factor.size for factor in self.factors])
        self._columns = [slice(e - f.size, e) for e, f in zip(ends, self.factors, strict=True)]

    @cached_property
    def scale(self) -> np.ndarray:
        """The spread of each coordinate, which is its standard deviation if it is Gaussian."""
        return np.concatenate([factor.centre_and_scale[1] for factor in self.factors])

    def log_power(self, b: float) -> float:
        """Return the log of the integral of ``prior^b``."""
        return sum(f.alone(b).log_mass - b * f.log_normaliser for f in self.factors)

    def log_overlap(self, q: Marginal, a: float, b: float) -> Dual:
        """Return the log of the integral of ``q^a prior^b``."""
        log_q_height = -q.log_determinant - self.size * LOG_2PI / 2
        constant = q.log_determinant + a * log_q_height
        if b == 0:
            return Dual(constant + self.size * (LOG_2PI - np.log(a)) / 2, 0.0, (1 - a) * q.identity)
        tilted = self._tilt(q, a, b)
        square = tilted.cov + q.outer(tilted.mean[None], tilted.mean[None])
        value = constant + tilted.log_mass - b * sum(f.log_normaliser for f in self.factors)
        return Dual(value, a * tilted.mean, a * (square - q.identity))

    def kl(self, q: Marginal) -> Dual:
        """Return KL(q || prior)."""
        noise = fixed_noise(self.size, q.is_diagonal)
        values, slopes = self.joint.energy(q.draw(noise))
        slopes = q.times(slopes, q.factor)
        cross_entropy = values.mean() + sum(factor.log_normaliser for factor in self.factors)
        return Dual(cross_entropy, slopes.mean(axis=0), q.outer(slopes, noise)) - q.entropy

    def reverse_kl(self, q: Marginal) -> Dual:
        """Return KL(prior || q), for which the prior's moments and entropy are enough."""
        parts = [factor.alone(1.0) for factor in self.factors]
        mean = self.joint.start + np.concatenate([part.mean for part in parts])
        entropy = sum(p.energy + f.log_normaliser for p, f in zip(parts, self.factors, strict=True))
        offset = q.times(mean - q.mean, q.inverse.T)
        if q.is_diagonal:
            variances = [p.cov if p.cov.ndim == 1 else np.diag(p.cov) for p in parts]
            square = np.concatenate(variances) * q.inverse**2 + offset**2
        else:
            square = q.inverse @ _join([p.cov for p in parts]) @ q.inverse.T
            square += np.outer(offset, offset)
        excess = square - q.identity
        value = q.entropy.value + (excess * q.identity).sum() / 2 - entropy
        return Dual(value, -offset, -excess)

    def _tilt(self, q: Marginal, a: float, b: float) -> Tilted:
        if q.is_diagonal:
            parts = [
                factor.tilt(Marginal(q.mean[columns], q.factor[columns]), a, b)
                for factor, columns in zip(self.factors, self._columns, strict=True)
            ]
            means, covs = np.concatenate([p.mean for p in parts]), [p.cov for p in parts]
            return Tilted(sum(p.log_mass for p in parts), means, np.concatenate(covs))
        if self._quadratic:
            return in_closed_form(self._quadratic, q, a, b)
        return by_bridge(self.joint, q, a, b)

    @cached_property
    def _quadratic(self) -> Quadratic | None:
        parts = [factor.quadratic for factor in self.factors if factor.quadratic]
        if len(parts) < len(self.factors):
            return None
        centre = np.concatenate([part.centre for part in parts])
        return Quadratic(centre, _join([p.precision for p in parts]), sum(p.minimum for p in parts))


def _join(matrices: Sequence[np.ndarray]) -> np.ndarray:
    return block_diag(*(np.diag(x) if x.ndim == 1 else x for x in matrices))
