"""Generalized Variational Inference for PyMC."""

from pymc_gvi import conjugate, divergences, families, features, losses, models, plots
from pymc_gvi.api.entry import fit, sample
from pymc_gvi.api.gibbs import gibbs_model
from pymc_gvi.api.gvi import GVI
from pymc_gvi.api.restore import restore
from pymc_gvi.api.sampler import as_sampler
from pymc_gvi.divergences import KL, Doubt, Renyi
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.losses import BetaLoss, GammaLoss, LogLoss
from pymc_gvi.version import __version__ as __version__
from pymc_gvi.workflow import (
    anomalies,
    compare,
    evidence,
    influence,
    loo,
    observation_weights,
    predict,
    prior_conflict,
    report,
    sweep,
    tune,
    update,
)

__all__ = [
    "GVI",
    "KL",
    "BetaLoss",
    "ConvergenceWarning",
    "Doubt",
    "GVIError",
    "GammaLoss",
    "LogLoss",
    "Partitioned",
    "Renyi",
    "anomalies",
    "as_sampler",
    "compare",
    "conjugate",
    "divergences",
    "evidence",
    "families",
    "features",
    "fit",
    "gibbs_model",
    "influence",
    "loo",
    "losses",
    "models",
    "observation_weights",
    "plots",
    "predict",
    "prior_conflict",
    "report",
    "restore",
    "sample",
    "sweep",
    "tune",
    "update",
]
