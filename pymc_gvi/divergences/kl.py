"""The Kullback-Leibler divergence, both ways round."""

from dataclasses import dataclass

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.block import BlockPrior, Factor
from pymc_gvi.divergences.marginal import Dual, Marginal
from pymc_gvi.errors import check_number


@dataclass(frozen=True)
class KL(Divergence):
    r"""The divergence of Bayesian inference, :math:`\int q \log(q / \pi)`. It takes any prior.

    Parameters
    ----------
    weight
        Multiplies it, as ``KLqp(beta=...)`` does. Above 1, the posterior is wider and nearer
        to the prior.
    """

    weight: float = 1

    needs_proper_prior = False

    def __post_init__(self) -> None:
        check_number("The weight of KL", self.weight)

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        return prior.kl(q) * self.weight


@dataclass(frozen=True)
class ReverseKL(Divergence):
    r""":math:`\int \pi \log(\pi / q)`, which makes q cover the prior."""

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        return prior.reverse_kl(q)

    def objection(self, factor: Factor) -> str | None:
        has_none = factor.has_no_variance
        objection = "has tails too heavy for a variance, so the divergence is infinite"
        return objection if has_none else None


@dataclass(frozen=True)
class Jeffreys(ReverseKL):
    """The sum of KL and reverse KL."""

    def penalty(self, q: Marginal, prior: BlockPrior) -> Dual:
        return prior.kl(q) + prior.reverse_kl(q)
