"""The GVI objective and its gradient, for any family and divergence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from pymc_gvi.divergences.marginal import Marginal
from pymc_gvi.families.base import Params
from pymc_gvi.families.functions import FamilyFunctions, Moments
from pymc_gvi.inference.objective.choices import Block
from pymc_gvi.inference.objective.target import Target


@dataclass(frozen=True)
class Objective:
    """``E_q[w loss] + KL(q || prior)``, plus ``D - KL`` on the marginal of each block.

    The target leaves out the priors of the blocks, so each block adds its divergence and gives
    back the entropy of its marginal.
    """

    target: Target
    blocks: Sequence[Block]
    q: FamilyFunctions
    by_score: bool = False

    def value(self, params: Params, noise: np.ndarray) -> float:
        thetas, entropy, moments = self.q.forward(params, noise)
        energies, _ = self.target.energy(thetas, gradient=False)
        return _finite(energies.mean() - entropy + self._penalties(moments)[0])

    def evaluate(self, params: Params, noise: np.ndarray) -> tuple[float, list[np.ndarray]]:
        """Return the value, and its gradient with respect to each parameter."""
        thetas, entropy, moments = self.q.forward(params, noise)
        energies, slopes = self.target.energy(thetas, gradient=not self.by_score)
        penalty, moment_slopes = self._penalties(moments)
        value = _finite(energies.mean() - entropy + penalty)
        if value == np.inf:
            return value, [np.zeros(shape) for shape in self.q.shapes.values()]
        if not self.by_score:
            # Taking the entropy along the draws too cancels the noise as q nears the posterior
            # (Roeder et al., 2017). The gradient is then unbiased, but not that of the value.
            along_draws = self.q.family.overfits
            slopes = (slopes + self.q.slope(params, thetas) if along_draws else slopes) / len(noise)
            of_entropy = 0 if along_draws else -1
            return value, self.q.backward(params, noise, slopes, of_entropy, moment_slopes)

        # Near the optimum the energy is close to minus log q, whose mean has a known gradient.
        # That makes log q the control variate.
        energies, logq = energies - energies.mean(), self.q.logq(params, thetas)
        logq = logq - logq.mean()
        share = -(energies @ logq) / (logq @ logq + 1e-300)
        scores = self.q.score(params, thetas, (energies + share * logq) / len(noise))
        known = self.q.backward(params, noise, slopes, share - 1, moment_slopes)
        return value, [a + b for a, b in zip(scores, known, strict=True)]

    def whitened(self, params: Params, noise: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value, and its gradient with respect to a step of the family."""
        value, gradient = self.evaluate(params, noise)
        return value, self.q.whiten(params, gradient)

    def cautions(self, params: Params) -> list[tuple[Block, str]]:
        noise = np.zeros((1, len(self.q.family.noise.order)))
        moments = self.q.forward(params, noise)[2] if self.blocks else ()
        return [
            (block, caution)
            for block, q in zip(self.blocks, map(_marginal, moments), strict=True)
            if q and (caution := block.divergence.caution(q, block.prior))
        ]

    def _penalties(self, moments: Sequence[Moments]) -> tuple[float, list[Moments]]:
        total, slopes = 0.0, []
        for block, (mean, cov) in zip(self.blocks, moments, strict=True):
            if (q := _marginal((mean, cov))) is None:
                return np.inf, []
            with np.errstate(all="ignore"):
                penalty = block.divergence.penalty(q, block.prior) + q.entropy
                mean_slope, cov_slope = q.gradient(penalty)
            slopes.append((mean_slope, cov_slope.reshape(cov.shape)))
            total += penalty.value
        return total, slopes


def _marginal(moments: Moments) -> Marginal | None:
    """Return None if a trial step has made the covariance singular."""
    mean, cov = moments
    if cov.size == len(mean):
        is_valid = np.all((cov > 0) & np.isfinite(cov))
        return Marginal(mean, np.sqrt(cov).ravel()) if is_valid else None
    factor, failed = lapack.dpotrf(cov, lower=True)
    return None if failed or not np.isfinite(factor).all() else Marginal(mean, factor)


def _finite(value: float) -> float:
    return float(value) if np.isfinite(value) else np.inf
