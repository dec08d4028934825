"""What follows a fit: compare, diagnose, tune and predict."""

from pymc_gvi.workflow.comparison import compare
from pymc_gvi.workflow.conflict import prior_conflict
from pymc_gvi.workflow.prediction import predict
from pymc_gvi.workflow.reporting import Report, report
from pymc_gvi.workflow.rows import influence, observation_weights
from pymc_gvi.workflow.scores import loo
from pymc_gvi.workflow.sweeping import Sweep, sweep
from pymc_gvi.workflow.tuning import Tuning, tune

__all__ = [
    "Report",
    "Sweep",
    "Tuning",
    "compare",
    "influence",
    "loo",
    "observation_weights",
    "predict",
    "prior_conflict",
    "report",
    "sweep",
    "tune",
]
