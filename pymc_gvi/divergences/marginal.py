"""The Gaussian marginal of q on a block, and quantities that carry their gradient in it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular


@dataclass(frozen=True)
class Dual:
    """A number, with its gradient in the marginal's whitened coordinates.

    The marginal ``mean + L noise`` is perturbed to ``mean + L (shift + (I + stretch) noise)``.
    ``stretch`` is symmetric, or just a diagonal when L is.
    """

    value: float
    shift: np.ndarray | float = 0.0
    stretch: np.ndarray | float = 0.0

    def __add__(self, other: "Dual | float") -> "Dual":
        other = other if isinstance(other, Dual) else Dual(other)
        return Dual(
            self.value + other.value, self.shift + other.shift, self.stretch + other.stretch
        )

    def __mul__(self, factor: float) -> "Dual":
        return Dual(self.value * factor, self.shift * factor, self.stretch * factor)

    def __sub__(self, other: "Dual | float") -> "Dual":
        return self + other * -1.0

    def __truediv__(self, divisor: float) -> "Dual":
        return self * (1 / divisor)

    def exp(self) -> "Dual":
        value = np.exp(self.value)
        return Dual(value, self.shift * value, self.stretch * value)


@dataclass(frozen=True, eq=False)
class Marginal:
    """A Gaussian, whose ``factor`` is a Cholesky factor or a vector of standard deviations."""

    mean: np.ndarray
    factor: np.ndarray

    @property
    def is_diagonal(self) -> bool:
        return self.factor.ndim == 1

    @property
    def identity(self) -> np.ndarray:
        return np.ones(len(self.mean)) if self.is_diagonal else np.eye(len(self.mean))

    @cached_property
    def inverse(self) -> np.ndarray:
        if self.is_diagonal:
            return 1 / self.factor
        return solve_triangular(self.factor, self.identity, lower=True, check_finite=False)

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.factor if self.is_diagonal else np.diag(self.factor)).sum())

    @property
    def entropy(self) -> Dual:
        constant = len(self.mean) * np.log(2 * np.pi * np.e) / 2
        return Dual(self.log_determinant + constant, 0.0, self.identity)

    def times(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Multiply each row by a matrix of the same form as the factor."""
        return rows * matrix if self.is_diagonal else rows @ matrix

    def draw(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + self.times(noise, self.factor.T)

    def outer(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the mean outer product of rows, as a gradient with respect to the stretch."""
        if self.is_diagonal:
            return (a * b).mean(axis=0)
        # The factor is triangular, so only the lower triangle is a true derivative.
        lower = np.tril(a.T @ b / len(a))
        return lower + np.tril(lower, -1).T

    def gradient(self, dual: Dual) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient with respect to the mean, and to the covariance or variances."""
        shift = np.broadcast_to(dual.shift, self.mean.shape)
        stretch = np.broadcast_to(dual.stretch, self.factor.shape)
        if self.is_diagonal:
            return shift * self.inverse, stretch * self.inverse**2 / 2
        return shift @ self.inverse, self.inverse.T @ stretch @ self.inverse / 2
