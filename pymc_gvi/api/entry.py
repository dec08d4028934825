"""``fit`` and ``sample``: GVI in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal

import pymc as pm
from numpy.typing import ArrayLike
from pymc.util import RandomState
from pymc.variational.opvi import Approximation

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.drawing import handed_out, sample_quietly
from pymc_gvi.api.preparation import prepare
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families import Family
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.plan import fitting
from pymc_gvi.inference.request import (
    DEFAULT_DIVERGENCE,
    DEFAULT_LOSS,
    DivergenceChoice,
    LossChoice,
    Request,
)
from pymc_gvi.inference.run import Run
from pymc_gvi.inference.runtime import stoppable
from pymc_gvi.verdict import warn_of_each


def fit(
    *,
    loss: LossChoice = DEFAULT_LOSS,
    divergence: DivergenceChoice = DEFAULT_DIVERGENCE,
    family: str | Family | Approximation = "auto",
    model: pm.Model | Partitioned | None = None,
    random_seed: RandomState = None,
    sample_weight: ArrayLike | Mapping[str, ArrayLike] | None = None,
    time_limit: float | None = None,
    progressbar: bool = True,
    **choices: Any,
) -> GVIApproximation:
    """Fit a model by GVI, and return a PyMC ``Approximation``, as ``pm.fit`` does.

    Parameters
    ----------
    loss
        How each row is scored, such as ``BetaLoss()`` against outliers.
    divergence
        How firmly the prior is held, such as ``Doubt()`` for one that may be wrong.
    family
        The form of the approximation q.
    model
        By default, the model in context.
    random_seed
        The same seed gives the same fit.
    sample_weight
        How many times each row counts, or a dict of that by observed variable.
    time_limit
        Seconds. What there is by then comes back with a warning, as it does after Ctrl-C.
    progressbar
        Show a progress bar if the fit takes over a second.
    **choices
        The other arguments of :class:`GVI`, which says more of these too: ``gradient``,
        ``potentials``, ``starts``, ``start``, ``backend`` and ``solver``.

    Warns
    -----
    ConvergenceWarning
        If the fit should not be trusted. It is still returned.
    """
    if misplaced := [x.name for x in fields(Request) if x.kw_only and x.name in choices]:
        raise GVIError(f"fit has no argument {quoted(misplaced)}. Use gvi.sample for draws.")
    choices |= {"loss": loss, "divergence": divergence, "family": family}
    with stoppable(time_limit):
        start = prepare(model, sample_weight=sample_weight, **choices)
        start.problem.describe()
        run = Run(start, fitting(start), random_seed)
        result = run.advance(progressbar=progressbar)
    warn_of_each(result.verdict.findings, stacklevel=2)
    return GVIApproximation(result, run.seed)


def sample(
    draws: int = 1000,
    *,
    loss: LossChoice = DEFAULT_LOSS,
    divergence: DivergenceChoice = DEFAULT_DIVERGENCE,
    family: str | Family | Approximation = "auto",
    model: pm.Model | Partitioned | None = None,
    random_seed: RandomState = None,
    sample_weight: ArrayLike | Mapping[str, ArrayLike] | None = None,
    time_limit: float | None = None,
    chains: int | None = 4,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    resample: bool = False,
    correct: bool | Literal["auto"] = "auto",
    calibrate: bool | Literal["auto"] | ArrayLike | Mapping[str, ArrayLike] = "auto",
    progressbar: bool = True,
    **choices: Any,
) -> ArviZData:
    """Fit a model by GVI, and return draws as ArviZ data, as ``pm.sample`` does.

    Parameters
    ----------
    loss
        How each row is scored, such as ``BetaLoss()`` against outliers.
    divergence, family, model, random_seed
        As in :func:`fit`. By default, the model is the one in context. A built ``ModelBuilder``
        is left as after its own ``fit``.
    draws, chains
        Draws per chain, and chains. Uncorrected draws are independent, so R-hat says nothing of
        them. Each corrected chain is several short ones end to end, and R-hat and ESS hold.
    var_names
        The Deterministics to store, all by default. Free variables are always stored.
    log_likelihood
        Store each row's log likelihood and loss at each draw, which :func:`loo` needs.
    resample
        Correct the draws towards the Gibbs posterior by Pareto-smoothed importance resampling.
        This needs KL, and a Pareto k of at most 0.7.
    correct
        Move q's draws to the Gibbs posterior by short Hamiltonian chains. ``"auto"`` does so
        where it is needed, if the divergence is KL and the family was left to us. ``True``
        insists, and ``False`` gives q's own draws.
    calibrate
        ``True`` gives the global parameters their sandwich spread, which holds even if the
        likelihood is wrong about the noise. With a label for each row, or a dict of those by
        observed variable, rows that share a label may also depend on each other. ``"auto"`` only
        widens, under a loss with an automatic weight, if the intervals are found too narrow.
    sample_weight, time_limit, progressbar, **choices
        As in :func:`fit`. The keywords of ``pm.sample`` are taken too: those that only tune NUTS
        are ignored, ``initvals`` and ``idata_kwargs`` are honoured, and the rest are refused.

    Returns
    -------
    ArviZ data
        ``posterior.attrs`` records the choices, the weights, ``converged``, the kinds of the
        ``findings``, how the fit was ``checked``, and whether the draws were ``corrected``.

    Warns
    -----
    ConvergenceWarning
        If the fit should not be trusted. Its draws are still returned.
    """
    choices |= {"loss": loss, "divergence": divergence, "family": family, "draws": draws}
    choices |= {"chains": chains, "var_names": var_names, "log_likelihood": log_likelihood}
    choices |= {"resample": resample, "correct": correct, "calibrate": calibrate}
    choices |= {"model": model, "random_seed": random_seed, "sample_weight": sample_weight}
    idata = sample_quietly(choices | {"time_limit": time_limit, "progressbar": progressbar})
    return handed_out(idata, model)
