"""``fit`` and ``sample``: GVI in one call."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError, check_count, quoted
from pymc_gvi.inference.approximation import GVIApproximation, check_request
from pymc_gvi.inference.gvi import GVI


def fit(*, progressbar: bool = True, **choices: Any) -> GVIApproximation:
    """Fit a model by GVI, and return a PyMC ``Approximation``, as ``pm.fit`` does.

    Parameters
    ----------
    progressbar
        Show a progress bar if the fit takes over a second.
    **choices
        The arguments of :class:`GVI`: ``loss``, ``divergence``, ``family``, ``gradient``,
        ``potentials``, ``starts``, ``start``, ``backend``, ``model`` and ``random_seed``.

    Warns
    -----
    ConvergenceWarning
        If the fit should not be trusted. It is still returned.
    """
    check_names(choices)
    return GVI(**choices).fit(progressbar=progressbar)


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
    check_names(choices)
    inference = GVI(**choices)
    check_request(inference._problem, draws, chains, var_names, log_likelihood, resample)
    return inference.fit(progressbar=progressbar).sample(
        draws, chains=chains, var_names=var_names, log_likelihood=log_likelihood, resample=resample
    )


def check_names(choices: dict[str, Any]) -> None:
    known = signature(GVI).parameters
    if unknown := [name for name in choices if name not in known]:
        raise GVIError(
            f"GVI has no argument {quoted(unknown)}. Its arguments are {quoted(known)}, where "
            "start holds initial values. It needs no tuning and no step count, though "
            "GVI(...).fit(n) caps the steps."
        )
