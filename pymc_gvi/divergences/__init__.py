"""The second choice: how far the posterior may stray from the prior."""

from pymc_gvi.divergences.base import Divergence
from pymc_gvi.divergences.doubt import Doubt
from pymc_gvi.divergences.fisher import FisherDivergence
from pymc_gvi.divergences.kl import KL, Jeffreys, ReverseKL
from pymc_gvi.divergences.power import BetaDivergence, GammaDivergence
from pymc_gvi.divergences.renyi import AlphaDivergence, Renyi

__all__ = [
    "KL",
    "AlphaDivergence",
    "BetaDivergence",
    "Divergence",
    "Doubt",
    "FisherDivergence",
    "GammaDivergence",
    "Jeffreys",
    "Renyi",
    "ReverseKL",
]
