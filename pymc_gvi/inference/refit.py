"""Fit again from an earlier fit, on the graphs that it already built."""

from collections.abc import Mapping

import numpy as np
from pymc.util import RandomState

from pymc_gvi.inference.approximation import GVIApproximation
from pymc_gvi.inference.choices import DivergenceChoice, LossChoice
from pymc_gvi.inference.data import LocalData
from pymc_gvi.inference.gvi import GVI


def refit(
    approx: GVIApproximation,
    *,
    loss: LossChoice | None = None,
    divergence: DivergenceChoice | None = None,
    rows: Mapping[str, np.ndarray] | None = None,
    random_seed: RandomState = None,
) -> GVIApproximation:
    """Return a new fit that starts at ``approx``, which is left as it was.

    ``rows`` keeps only those rows, on the first axis, of the observed variables that it names.
    """
    before = approx._problem
    problem = before.changed(
        before.loss if loss is None else loss,
        before.divergence if divergence is None else divergence,
    )
    if rows is not None:
        assert isinstance(problem.data, LocalData)
        problem.data = problem.data.keeping(rows)
    inference = GVI._continuing(problem, approx, random_seed)
    return inference._run(None, progressbar=False, theme=None)
