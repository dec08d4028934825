"""The distance between the slopes of two log densities."""

from dataclasses import dataclass

import numpy as np

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.divergences.tilting import fixed_noise


@dataclass(frozen=True)
class FisherDivergence(Divergence):
    r""":math:`E_q \lVert \nabla \log q - \nabla \log \pi \rVert^2`.

    It depends on units, so each unconstrained coordinate is measured in units of its prior's scale.
    """

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        noise = fixed_noise(prior.size, q.is_diagonal)
        thetas = q.draw(noise)
        gap = prior.joint.energy(thetas)[1] - q.times(noise, q.inverse)
        pull = 2 * prior.scale**2 * gap
        # The prior's Hessian times the pull, by a central difference of its gradient.
        step = 1e-4 / (np.linalg.norm(pull / prior.scale, axis=1, keepdims=True) + 1e-300)
        up, down = (prior.joint.energy(thetas + sign * step * pull)[1] for sign in (1, -1))
        through_prior = q.times((up - down) / (2 * step), q.factor)
        stretch = q.outer(through_prior, noise) + q.outer(noise, q.times(pull, q.inverse.T))
        return Dual((pull * gap).sum(axis=1).mean() / 2, through_prior.mean(axis=0), stretch)
