"""Draw from a fit, and return the draws as ArviZ data."""

from functools import partial
from typing import Any

import numpy as np
from pymc.util import RandomState

from pymc_gvi.api.builders import handed_over, is_builder
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.api.storage.writing import as_arviz, names_to_store
from pymc_gvi.compat import ArviZData
from pymc_gvi.inference.draw import correction
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.plan import before_draws, drawing, run_stages
from pymc_gvi.inference.progress import progress_bar
from pymc_gvi.inference.run import Run
from pymc_gvi.inference.runtime import finish, fit_settings, untimed
from pymc_gvi.verdict import warn_of_each


def check_draws(fit: Fit) -> None:
    """Refuse draws that cannot be made or stored, before any work is done."""
    correction.check_request(fit)
    names_to_store(fit)


@fit_settings()
def drawn(
    fit: Fit, rng: np.random.Generator, is_judged: bool = False, progressbar: bool = False
) -> Fit:
    """Return the fit with the draws that it requests."""
    with progress_bar("Correcting", progressbar) as show:
        steps = run_stages(drawing(fit, is_judged), fit, rng)
        return finish(steps, partial(show, "by short chains"))


@fit_settings()
def draw(
    fit: Fit, rng: np.random.Generator, is_judged: bool = False, progressbar: bool = False
) -> ArviZData:
    """The caller gives the warnings that the draws record."""
    check_draws(fit)
    fit = drawn(fit, rng, is_judged, progressbar)
    with untimed():
        return as_arviz(fit, rng)


def sampled(fit: Fit, model: Any, random_seed: RandomState, progressbar: bool) -> ArviZData:
    """Take a fit that has not begun through all the stages of ``sample``."""
    check_draws(fit)
    fit.problem.describe()
    run = Run(fit, before_draws(fit), random_seed)
    fit = run.advance(progressbar=progressbar)
    idata = draw(fit, np.random.default_rng(run.seed), True, progressbar)
    warn_of_each(findings_of(idata), stacklevel=3)
    return handed_over(model, idata) if is_builder(model) else idata
