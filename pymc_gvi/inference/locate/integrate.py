"""Fit the sparse family: a Gaussian for the hyperparameters, with the rest integrated out."""

from functools import partial

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate.outliers.explanations import Explanation
from pymc_gvi.inference.locate.outliers.holding import RIVAL_GAP, hold
from pymc_gvi.inference.locate.outliers.rows import Rows
from pymc_gvi.inference.locate.sparse_fitter import SparseFitter, Summary


def integrate(
    fit: Fit, rng: np.random.Generator, again: bool = False, starts: int | None = None
) -> Steps:
    """With ``again``, outliers are looked for even if the fit is started.

    They are not if there is one start, which the user gave.
    """
    problem, fitter = fit.problem, SparseFitter(fit, rng)
    plain = problem.plain
    is_given = starts == 1 and problem.graph.started and not problem.chooses_power
    is_afresh = (
        (again or not fit.is_started) and not is_given and (fit.is_adaptive or problem.redescends)
    )
    first = (yield from fitter.settle(plain, fitter.start)) if is_afresh else None
    if first and (rows := Rows.of(plain, fit.target, is_series=True)).parts:
        # From a series that has followed its outliers, a robust loss may take the noise to zero.
        known = fitter.explanations(rows, first)
        usual = yield from fitter.settle(fit.target, known[0].q)
        found, reference = yield from hold(fitter, rows, first.q, usual, partial(_contest, known))
        fit = fit.but(problem=problem.at_powers(found.target.powers), references=(reference,))
    else:
        found = yield from fitter.settle(fit.target, first.q if first else fitter.start)
    assert isinstance(found.q, Summary)
    is_floored = problem.redescends and not problem.blocks
    return fit.but(
        point=found.q.params,
        target=fitter.floored(found) if is_floored else found.target,
        history=fitter.fit.history,
        is_started=True,
        is_optimal=found.settled,
        unsettled=() if found.settled else fit.unsettled,
    )


def _contest(known: list[Explanation], own: Explanation) -> tuple[list[Explanation], None]:
    # One that trails by far is no rival, and weighing the fit against it would take a second.
    near = [x for x in known if x.evidence > known[0].evidence - RIVAL_GAP]
    return [x for x in near if own.is_contested_by(x.q.mean)], None
