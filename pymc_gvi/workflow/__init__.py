"""What follows a fit: compare, diagnose, tune and predict."""

from pymc_gvi.workflow.comparison import compare
from pymc_gvi.workflow.conflict import prior_conflict
from pymc_gvi.workflow.marginal import Evidence, evidence
from pymc_gvi.workflow.prediction import predict
from pymc_gvi.workflow.reports.gathering import report
from pymc_gvi.workflow.reports.page import Report
from pymc_gvi.workflow.rows import influence, observation_weights
from pymc_gvi.workflow.scores import loo
from pymc_gvi.workflow.sweeping import Sweep, sweep
from pymc_gvi.workflow.tuning import Tuning, tune
from pymc_gvi.workflow.updating import update
from pymc_gvi.workflow.watching import anomalies

__all__ = [
    "Evidence",
    "Report",
    "Sweep",
    "Tuning",
    "anomalies",
    "compare",
    "evidence",
    "influence",
    "loo",
    "observation_weights",
    "predict",
    "prior_conflict",
    "report",
    "sweep",
    "tune",
    "update",
]
