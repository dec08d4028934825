"""The first choice: how a row of data is scored."""

from pymc_gvi.losses.base import Loss
from pymc_gvi.losses.closed_forms import register_power_integral
from pymc_gvi.losses.custom import CustomLoss
from pymc_gvi.losses.log import LogLoss
from pymc_gvi.losses.power import BetaLoss, GammaLoss
from pymc_gvi.losses.residual import HuberLoss, QuantileLoss
from pymc_gvi.losses.score_matching import ScoreMatchingLoss

__all__ = [
    "BetaLoss",
    "CustomLoss",
    "GammaLoss",
    "HuberLoss",
    "LogLoss",
    "Loss",
    "QuantileLoss",
    "ScoreMatchingLoss",
    "register_power_integral",
]
