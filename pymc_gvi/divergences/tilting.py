"""Three ways to integrate ``exp(-a |x|^2 / 2) prior(mean + L x)^b`` over x, with its moments.

Plain Monte Carlo from q fails when the prior conflicts with q, since the mass then lies between
the two. Each way here first finds where that mass is.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
from scipy import special

from pymc_gvi.divergences.marginal import Marginal
from pymc_gvi.graph.prior import Prior
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern
from pymc_gvi.numerics.solvers.newton import newton

LOG_2PI = np.log(2 * np.pi)


@dataclass(frozen=True)
class Tilted:
    """The log integral, and the mean of x, of its square, and of the prior's energy under it."""

    log_mass: float
    mean: np.ndarray
    cov: np.ndarray
    energy: float = np.nan


@dataclass(frozen=True)
class Quadratic:
    """A Gaussian prior's energy, with the precision as a vector if it is diagonal."""

    centre: np.ndarray
    precision: np.ndarray
    minimum: float


def diverged(q: Marginal) -> Tilted:
    return Tilted(np.inf, np.zeros_like(q.mean), q.identity)


def in_closed_form(prior: Quadratic, q: Marginal, a: float, b: float) -> Tilted:
    offset = q.times(prior.centre - q.mean, q.inverse.T)
    if q.is_diagonal:
        curvature, turn = prior.precision * q.factor**2, q.identity
    else:
        precision = np.diag(prior.precision) if prior.precision.ndim == 1 else prior.precision
        curvature, turn = np.linalg.eigh(q.factor.T @ precision @ q.factor)
    total = a + b * curvature
    if not np.all(total > 0):
        return diverged(q)
    offset = q.times(offset, turn)
    pull = b * curvature / total
    log_mass = (LOG_2PI - np.log(total) - a * pull * offset**2).sum() / 2 - b * prior.minimum
    energy = prior.minimum + (curvature * (1 / total + ((1 - pull) * offset) ** 2)).sum() / 2
    cov = q.times(turn / total, turn.T)
    return Tilted(log_mass, q.times(pull * offset, turn.T), cov, energy)


def by_quadrature(prior: Prior, q: Marginal, a: float, b: float) -> Tilted:
    """Integrate each coordinate by the trapezoid rule, on a grid that closes in on the mass."""
    # Without q the tails are the prior's, which may be heavy.
    t = np.arange(-100, 101)[:, None] * 0.04 if a else np.arange(-400, 401)[:, None] * 0.03
    nodes, log_widths = 2 * np.sinh(t), np.log(2 * np.cosh(t) * (t[1] - t[0]))
    centre, scale = np.zeros_like(q.mean), np.ones_like(q.mean)
    for _ in range(40):
        x = centre + scale * nodes
        energies = prior.coordinate_energies(q.draw(x))
        usable = np.isfinite(energies)
        energies = np.where(usable, energies, 0.0)
        terms = np.where(usable, log_widths - a * x**2 / 2 - b * energies, -np.inf)
        peak = terms.max(axis=0)
        weights = np.exp(terms - peak)
        mass = weights.sum(axis=0)
        weights /= mass
        mean = (weights * x).sum(axis=0)
        variance = (weights * (x - mean) ** 2).sum(axis=0)
        # Counting the cells' own width keeps a grid that is too coarse from collapsing.
        width = scale * (weights * np.exp(log_widths)).sum(axis=0)
        spread = np.sqrt(variance + width**2)
        if np.all((np.abs(mean - centre) < spread) & (np.abs(np.log(spread / scale)) < 0.7)):
            log_mass = (peak + np.log(mass * scale)).sum()
            return Tilted(log_mass, mean, variance, (weights * energies).sum())
        centre, scale = mean, spread
    return diverged(q)


def by_bridge(prior: Prior, q: Marginal, a: float, b: float) -> Tilted:
    """Fit a Gaussian r to the integrand, and correct it by importance sampling.

    For 0 < a < 1 and b = 1 - a, r minimises KL(r || q) / (1 - a) + KL(r || prior) / a.
    """
    size = len(q.mean)
    noise = fixed_noise(size)

    def energy(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = prior.energy(q.draw(x))
        return a * (x**2).sum(axis=1) / 2 + b * values, a * x + b * q.times(slopes, q.factor)

    start = Gaussian.independent(Pattern.dense(size), np.zeros(size), 1.0)
    fit = deque(islice(newton(energy, start, noise, 1e-3), 100), maxlen=1)[0]
    if not fit.error < 0.5:
        return diverged(q)
    x = fit.q.mean + fit.q.scale(noise)
    values = prior.energy(q.draw(x), gradient=False)[0]
    log_ratios = ((noise**2).sum(axis=1) - size - a * (x**2).sum(axis=1)) / 2 - b * values
    weights = special.softmax(log_ratios)
    mean = weights @ x
    cov = (x - mean).T * weights @ (x - mean)
    log_mass = special.logsumexp(log_ratios) - np.log(len(x)) + fit.q.entropy
    return Tilted(log_mass, mean, np.diag(cov) if q.is_diagonal else cov, weights @ values)


@cache
def fixed_noise(size: int, diagonal: bool = False) -> np.ndarray:
    pattern = Pattern.diagonal(size) if diagonal else Pattern.dense(size)
    draws = 2048 if size <= 64 else max(256, 2 * pattern.min_draws)
    return pattern.noise(np.random.default_rng(0), draws)
