"""Fit a Gaussian to ``exp(-energy)`` by natural gradients, on fixed draws.

In q's whitened coordinates, the mean of the energy's gradient and its covariance with the noise
are the objective's gradient and curvature. So each step is a Newton step for the mean, and sets
the covariance to the inverse curvature. Neither depends on the units of the variables.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: Maps draws to the energy of each, and its gradient.
Energy = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

#: The steps that are tried in turn: a floor under the curvature, and a length. A standard deviation
#: grows by at most the inverse root of the floor. Raising the floor first cuts the step only in
#: the flat directions, where few draws leave the curvature mostly noise.
ATTEMPTS = [(1e-3, 1.0), (0.03, 1.0)] + [(0.3, 0.5**n) for n in (0, 1, 2, 3, 5, 7, 10, 14, 19)]


@dataclass(frozen=True)
class Iterate:
    """A Gaussian, its objective, and the largest entry of its natural gradient."""

    q: Gaussian
    value: float
    error: float


class _Model:
    """The objective at ``q``, with the quadratic model that steps are taken on."""

    def __init__(self, energy: Energy, q: Gaussian, noise: np.ndarray) -> None:
        self.q, self.value, self.error = q, np.inf, np.inf
        self._solved: dict[float, tuple] = {}
        with np.errstate(all="ignore"):
            values, slopes = energy(q.mean + q.scale(noise))
            value = float(values.mean() - q.entropy)
            if not np.isfinite(value):
                return
            core, blocks = q.whiten(slopes)
            core_noise, block_noise = q.pattern.split(noise)
            padding = (q.pattern.blocks < 0)[..., None] * np.eye(blocks.shape[1])
            self.slopes = core.mean(axis=0), blocks.mean(axis=-1, keepdims=True)
            self.core = _mirror(core.T @ core_noise / len(noise))
            self.cross = blocks @ core_noise / len(noise)
            self.blocks = _mirror(blocks @ block_noise.mT / len(noise)) + padding
            parts = [*self.slopes, self.cross]
            parts += [x - np.eye(x.shape[-1]) for x in (self.core, self.blocks)]
            error = np.max([np.abs(part).max(initial=0) for part in parts])
        if error < 1e100:
            self.value, self.error = value, float(error)

    def step(self, floor: float, length: float) -> Gaussian:
        q, (core_slope, block_slope) = self.q, self.slopes
        if floor not in self._solved:
            blocks = _Spectrum(self.blocks, floor)
            coupling = blocks.inverse @ self.cross
            flat = (-1, len(self.core)) if self.cross.size else (0, len(self.core))
            core = _Spectrum(self.core - self.cross.reshape(flat).T @ coupling.reshape(flat), floor)
            core_step = core.inverse @ ((coupling * block_slope).sum(axis=(0, 1)) - core_slope)
            block_step = -(blocks.inverse @ block_slope)[..., 0] - coupling @ core_step
            shift = q.scale(np.concatenate([core_step, block_step.ravel()])[None])[0]
            self._solved[floor] = blocks, coupling, core, shift
        blocks, coupling, core, shift = self._solved[floor]
        to_core, to_blocks = core.root(length), blocks.root(length)
        cross = (q.cross - length * q.blocks @ coupling) @ to_core
        mean = q.mean + length * shift
        return Gaussian(q.pattern, mean, q.core @ to_core, cross, q.blocks @ to_blocks)


class _Spectrum:
    def __init__(self, curvature: np.ndarray, floor: float) -> None:
        self._values, self._vectors = np.linalg.eigh(curvature)
        largest = np.abs(self._values).max(axis=-1, keepdims=True, initial=0)
        # Eigenvalues far below the largest are rounding error.
        self._sizes = np.maximum(np.abs(self._values), np.maximum(1e-13 * largest, floor))
        self.inverse = (self._vectors / self._sizes[..., None, :]) @ self._vectors.mT

    def root(self, length: float) -> np.ndarray:
        """Return the Cholesky factor of the curvature to the power of minus ``length``."""
        # Far from the optimum, negative curvature is mostly noise, and its size is the best guide.
        # Short steps widen q along it instead, which is sure to descend.
        sizes = self._sizes if length > 0.2 else np.where(self._values < 0, 0.1, self._sizes)
        upper = np.linalg.qr((self._vectors * sizes[..., None, :] ** (-length / 2)).mT, mode="r")
        return upper.mT * np.sign(np.diagonal(upper, axis1=-2, axis2=-1))[..., None, :]


def _mirror(matrix: np.ndarray) -> np.ndarray:
    # L is triangular, so the lower triangle alone is the gradient of the objective.
    return np.tril(matrix) + np.tril(matrix, -1).mT


def newton(energy: Energy, q: Gaussian, noise: np.ndarray, tolerance: float) -> Iterator[Iterate]:
    """Yield ``q`` and each improvement on it, until within tolerance or until none is found."""
    current, first = _Model(energy, q, noise), 0
    while True:
        yield Iterate(current.q, current.value, current.error)
        if current.error < tolerance or current.value == np.inf:
            return
        slack = 1e-3 + 1e-12 * abs(current.value)
        # Begin just above the step that served last, and try the longer ones last.
        for attempt in [*range(first, len(ATTEMPTS)), *range(first)]:
            trial = _Model(energy, current.step(*ATTEMPTS[attempt]), noise)
            is_closer = trial.value < current.value + slack and trial.error < 0.7 * current.error
            if trial.value < current.value or is_closer:
                current, first = trial, min(max(attempt - 1, 0), 3)
                break
        else:
            return
