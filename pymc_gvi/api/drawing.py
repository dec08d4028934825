"""Draw from a fit, and return the draws as ArviZ data."""

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from pymc_gvi.api.builders import handed_over, is_builder
from pymc_gvi.api.keywords import as_choices
from pymc_gvi.api.preparation import prepare
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.api.storage.writing import as_arviz, names_to_store
from pymc_gvi.compat import ArviZData
from pymc_gvi.inference.draw import correction
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.plan import before_draws, drawing, run_stages
from pymc_gvi.inference.progress import progress_bar
from pymc_gvi.inference.run import Run
from pymc_gvi.inference.runtime import finish, fit_settings, stoppable, untimed
from pymc_gvi.verdict import warn_of_each

#: The arguments of ``sample`` that are no part of a request.
OF_THE_CALL = ("model", "random_seed", "time_limit", "progressbar", "quiet")


def of_the_request(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those arguments of ``sample`` that a request holds, under its own names."""
    return {name: x for name, x in as_choices(options)[0].items() if name not in OF_THE_CALL}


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
    fit: Fit,
    rng: np.random.Generator,
    is_judged: bool = False,
    progressbar: bool = False,
    started: float | None = None,
) -> ArviZData:
    """The caller gives the warnings that the draws record, and says when it ``started``."""
    started = started or perf_counter()
    check_draws(fit)
    fit = drawn(fit, rng, is_judged, progressbar)
    with untimed():
        return as_arviz(fit, rng, perf_counter() - started)


def sample_quietly(options: Mapping[str, Any], begin: Callable[..., Fit] = prepare) -> ArviZData:
    """Run ``sample`` up to its warnings. ``begin`` turns the model and the choices into a fit."""
    started, (choices, labels) = perf_counter(), as_choices(options)
    model, seed, time_limit, progressbar, quiet = (choices.pop(x, None) for x in OF_THE_CALL)
    progressbar = options.get("progressbar", True) and not quiet
    with stoppable(time_limit):
        fit = begin(model, **choices)
        fit.graph.relabel(**labels)
        check_draws(fit)
        if not quiet:
            fit.problem.describe()
        run = Run(fit, before_draws(fit), seed)
        fit = run.advance(progressbar=progressbar)
        return draw(fit, np.random.default_rng(run.seed), True, progressbar, started)


def handed_out(idata: ArviZData, model: Any) -> ArviZData:
    """Give the warnings that the draws record, and leave a builder as its own ``fit`` would."""
    warn_of_each(findings_of(idata), stacklevel=3)
    return handed_over(model, idata) if is_builder(model) else idata
