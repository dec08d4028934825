"""A Gaussian whose precision is a dense core, bordered by independent blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special, stats

#: Leading coordinates of the noise that come from a Sobol' sequence.
SOBOL_COORDINATES = 32


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which coordinates are correlated.

    ``core`` lists those that are correlated with all. Each row of ``blocks`` lists some that are
    also correlated with each other; short rows are padded at the end with -1. Noise is laid out in
    this order, padding included.
    """

    core: np.ndarray
    blocks: np.ndarray

    @classmethod
    def of(cls, core: Sequence[int] | np.ndarray, blocks: Sequence[np.ndarray] = ()) -> "Pattern":
        padded = np.full((len(blocks), max(map(len, blocks), default=0)), -1)
        for row, block in zip(padded, blocks, strict=True):
            row[: len(block)] = block
        return cls(np.asarray(core, dtype=int), padded)

    @classmethod
    def dense(cls, size: int) -> "Pattern":
        return cls.of(np.arange(size))

    @classmethod
    def diagonal(cls, size: int) -> "Pattern":
        return cls(np.arange(0), np.arange(size)[:, None])

    @cached_property
    def order(self) -> np.ndarray:
        """The coordinate at each place of the noise."""
        return np.concatenate([self.core, self.blocks.ravel()])

    @cached_property
    def places(self) -> np.ndarray:
        """The place of each coordinate in the noise."""
        return np.argsort(self.order)[np.count_nonzero(self.order < 0) :]

    @property
    def min_draws(self) -> int:
        """The fewest draws whose second moments can be made exact, with a little to spare."""
        return max(2 * (len(self.core) + self.blocks.shape[1]) + 8, 16)

    def split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split draws into the core (draws, r) and the blocks (blocks, k, draws)."""
        r = len(self.core)
        return x[:, :r], x[:, r:].T.reshape(*self.blocks.shape, len(x))

    def join(self, core: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Invert :meth:`split`."""
        return core.__array_namespace__().concat([core, blocks.reshape(-1, len(core)).T], axis=1)

    def pad(self, x: np.ndarray) -> np.ndarray:
        """Put the last axis of ``x`` into the order of the noise, with zeros as padding."""
        return x.__array_namespace__().where(self.order < 0, 0.0, x[..., self.order])

    def noise(self, rng: np.random.Generator, draws: int = 0) -> np.ndarray:
        """Return antithetic Normal draws, with exact second moments wherever q has a parameter.

        The average of any quadratic with this pattern is then exact. That takes ``min_draws``, so
        there are never fewer.
        """
        half, width = max(draws, self.min_draws) // 2, len(self.order)
        x = rng.standard_normal((half, width))
        if lead := min(len(self.core) or width, SOBOL_COORDINATES) * (half >= 64):
            points = stats.qmc.Sobol(lead, rng=rng).random_base2((half - 1).bit_length())[:half]
            points[:, 0] = (1 + points[:, 0]) / 2  # the antithetic half fills in the other side
            x[:, :lead] = special.ndtri(np.clip(points, 1e-9, 1 - 1e-9))
        if half >= 2 * width:
            x = _orthonormal(x)
        else:
            core, blocks = self.split(x)
            core = _orthonormal(core)
            blocks = _orthonormal((blocks - blocks @ core @ core.T / half).mT)
            x = np.hstack([core, blocks.transpose(1, 0, 2).reshape(half, -1)])
        return np.vstack([x, -x])


def _times(matrices: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x * matrices if matrices.shape[1] == 1 else matrices @ x


def _orthonormal(x: np.ndarray) -> np.ndarray:
    """Give the columns unit mean square and no correlation, changing the first ones least."""
    return x @ np.linalg.inv(np.linalg.cholesky(x.mT @ x / x.shape[-2])).mT


@dataclass(frozen=True, eq=False)
class Gaussian:
    """``mean + L noise``, with L lower triangular in the order of the noise.

    L is stored as ``core`` (r, r), ``cross`` (blocks, k, r) and ``blocks`` (blocks, k, k).
    """

    pattern: Pattern
    mean: np.ndarray
    core: np.ndarray
    cross: np.ndarray
    blocks: np.ndarray

    @classmethod
    def independent(cls, pattern: Pattern, mean: np.ndarray, sd: np.ndarray | float) -> "Gaussian":
        scales = np.where(pattern.order < 0, 1.0, pattern.pad(np.broadcast_to(sd, mean.shape)))
        r, (count, k) = len(pattern.core), pattern.blocks.shape
        blocks = scales[r:].reshape(count, k, 1) * np.eye(k)
        return cls(pattern, mean, np.diag(scales[:r]), np.zeros((count, k, r)), blocks)

    @classmethod
    def of(
        cls, pattern: Pattern, mean: np.ndarray, sd: np.ndarray, cov: Callable[[], np.ndarray]
    ) -> "Gaussian":
        """Match the moments. The covariance is computed only if the pattern is dense."""
        q = cls.independent(pattern, mean, sd)
        if len(pattern.core) < len(mean):
            return q
        return replace(q, core=np.linalg.cholesky(cov()[np.ix_(pattern.core, pattern.core)]))

    def at(self, mean: np.ndarray) -> "Gaussian":
        return replace(self, mean=mean)

    def stretched(self, factors: np.ndarray) -> "Gaussian":
        """Multiply each coordinate's distance from the mean by a positive factor."""
        core, blocks = self.pattern.split(1 + self.pattern.pad(factors - 1)[None])
        return replace(
            self, core=core.T * self.core, cross=blocks * self.cross, blocks=blocks * self.blocks
        )

    def scale(self, noise: np.ndarray) -> np.ndarray:
        """Return ``L noise`` for each draw, in the order of the coordinates."""
        core, blocks = self.pattern.split(noise)
        leaves = _times(self.blocks, blocks) + (self.border @ core.T).reshape(blocks.shape)
        return self.pattern.join(core @ self.core.T, leaves)[:, self.pattern.places]

    def whiten(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``L' slope`` for each draw, split like the noise."""
        padded = self.pattern.pad(slopes)
        core, blocks = self.pattern.split(padded)
        core = core @ self.core + padded[:, len(self.core) :] @ self.border
        return core, _times(self.blocks.mT, blocks)

    def pull(self, slopes: np.ndarray) -> np.ndarray:
        """Turn gradients with respect to the draws into gradients with respect to the noise."""
        return self.pattern.join(*self.whiten(slopes))

    def times_covariance(self, slopes: np.ndarray) -> np.ndarray:
        return self.scale(self.pull(slopes))

    @property
    def border(self) -> np.ndarray:
        return self.cross.reshape(self.pattern.blocks.size, len(self.core))

    @property
    def sd(self) -> np.ndarray:
        leaves = (self.cross**2).sum(axis=-1) + (self.blocks**2).sum(axis=-1)
        variances = np.concatenate([(self.core**2).sum(axis=1), leaves.ravel()])
        return np.sqrt(variances)[self.pattern.places]

    @property
    def diagonal(self) -> np.ndarray:
        """The sd of each coordinate, given those before it in the noise."""
        leaves = np.diagonal(self.blocks, axis1=1, axis2=2).ravel()
        return np.concatenate([np.diag(self.core), leaves])[self.pattern.places]

    @property
    def entropy(self) -> float:
        return float(np.log(self.diagonal).sum() + len(self.mean) * np.log(2 * np.pi * np.e) / 2)
