"""``fit`` and ``sample``: GVI in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_gvi.adapters.approximation import GVIApproximation
from pymc_gvi.adapters.preparation import Choices, prepare
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import check_count, warn_of_each
from pymc_gvi.storage.draws import Request, draw


def fit(*, progressbar: bool = True, **choices: Any) -> GVIApproximation:
    """Fit a model by GVI, and return a PyMC ``Approximation``, as ``pm.fit`` does.

    Parameters
    ----------
    progressbar
        Show a progress bar if the fit takes over a second.
    **choices
        The arguments of :class:`GVI`: ``loss``, ``divergence``, ``family``, ``gradient``,
        ``potentials``, ``starts``, ``start``, ``backend``, ``solver``, ``model`` and
        ``random_seed``.

    Warns
    -----
    ConvergenceWarning
        If the fit should not be trusted. It is still returned.
    """
    run = prepare(Choices.of(choices))
    run.fit.problem.describe()
    result = run.advance(progressbar=progressbar)
    warn_of_each(result.verdict.warnings, stacklevel=2)
    return GVIApproximation(result, run.seed)


def sample(
    draws: int = 1000,
    *,
    chains: int = 4,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    resample: bool = False,
    progressbar: bool = True,
    **choices: Any,
) -> ArviZData:
    """Fit a model by GVI, and return draws as ArviZ data, as ``pm.sample`` does.

    Parameters
    ----------
    draws, chains
        Draws per chain, and chains. All are independent draws from one fit, so R-hat says nothing.
    var_names
        The Deterministics to store, all by default. Free variables are always stored.
    log_likelihood
        Store each row's log likelihood and loss at each draw, which :func:`loo` needs.
    resample
        Correct the draws towards the Gibbs posterior by Pareto-smoothed importance resampling.
        This needs KL, and a Pareto k of at most 0.7.
    progressbar, **choices
        As in :func:`fit`.

    Returns
    -------
    ArviZ data
        ``posterior.attrs`` records the choices, the weights, ``converged`` and ``pareto_k``.

    Warns
    -----
    ConvergenceWarning
        If the fit should not be trusted. Its draws are still returned.
    """
    check_count("draws, the only argument without a keyword,", draws)
    request = Request(draws, chains, var_names, log_likelihood, resample)
    run = prepare(Choices.of(choices))  # checks the choices against the model, and makes the plan
    request.check(run.fit.problem)  # refuses draws that cannot be had, before any work is done
    run.fit.problem.describe()
    result = run.advance(progressbar=progressbar)  # runs the plan's stages, and ends in a verdict
    warn_of_each(result.verdict.warnings, stacklevel=2)
    return draw(result, request, np.random.default_rng(run.seed))
