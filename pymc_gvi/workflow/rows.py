"""What each row does to a fit."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState
from pytensor.graph import ancestors

from pymc_gvi.api.bambi_models import as_reported, reported_names
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.term import Term
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.inputs import Columns, as_matrix
from pymc_gvi.workflow import importance
from pymc_gvi.workflow.draws import Names, select, stacked, varying_sd
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.importance import LeftOut, Pointwise
from pymc_gvi.workflow.refits import RowRefits
from pymc_gvi.workflow.scores import unreliable


def observation_weights(idata: ArviZData) -> xr.Dataset:
    """Return how fully each row counted in a fit.

    Parameters
    ----------
    idata
        What :func:`sample` returned. Nothing else is needed.

    Returns
    -------
    Dataset
        A variable for each observed variable, with the model's coords: near 1 for a row that
        counts in full, and near 0 for one that is ignored. Under the log loss all are 1. A row
        whose ``sample_weight`` is 0 was not in the fit, and has NaN.
    """
    weights = from_arviz(idata).get("observation_weights")
    if weights is None:
        raise GVIError(
            "This ArviZ data has no 'observation_weights' group. Pass what gvi.sample returned for "
            "a model with observed data in memory. Under NUTS and ADVI, every row counts in full."
        )
    return weights.copy(deep=True)


def influence(
    idata: ArviZData,
    model: pm.Model | None = None,
    *,
    values: ArrayLike | None = None,
    row: Hashable | None = None,
    observed: Names = None,
    var_names: Names = None,
    random_seed: RandomState = None,
    **choices: Any,
) -> xr.Dataset:
    """Measure how far each row, or one added point, moves the posterior.

    The measure is the largest shift of any posterior mean, in posterior standard deviations. Under
    KL, rows are taken out by importance sampling. Under other divergences, and for an added point,
    the model is fitted again each time, with the weights of the losses held fixed.

    Parameters
    ----------
    idata
        A fit by GVI. For the influence of each row, NUTS and ADVI serve too.
    model
        Needed to fit again, and if ``idata`` does not hold each row's log likelihood and loss.
    values
        Trace the influence curve of an added point whose response takes each of these values.
    row
        The row whose predictors the added point shares, by default the first. Name it by its label
        in :func:`observation_weights`, which is its position if the rows have no labels.
    observed
        The observed variables to go through, all by default.
    var_names
        The posterior variables to watch, all by default.
    random_seed
        For new draws if the losses were not stored.
    **choices
        As in :func:`restore`.

    Returns
    -------
    Dataset
        A variable for each observed variable, over its rows or over the dimension ``value``.

    Notes
    -----
    Under the beta loss a far outlier keeps a small, constant pull on a free scale. The curve
    returns to zero for a location, and under the gamma loss for the scale too.
    """
    fitted = Fitted(idata, model, **choices)
    names = select(var_names, fitted.posterior.data_vars)
    if values is None and row is not None:
        raise GVIError("row places an added point, so it needs values=. Leave it out for all rows.")
    if values is None and (reason := importance.obstacle(fitted)):
        raise GVIError(reason)
    if values is None and fitted.is_kl:
        posterior, variables = importance.pointwise(fitted, observed, random_seed, names)
        posterior = as_reported(fitted.bambi, posterior)
        # Bambi's predict adds to the posterior, and fresh draws lack what it added.
        draws = _entries(posterior, [x for x in names if x in posterior or var_names is not None])
        return fitted.with_row_labels(_reweighted(draws, variables))
    if fitted.model is None or fitted.saved is None:
        raise GVIError(
            "An influence curve fits the model again, so it needs a fit by gvi.sample and its "
            "model=. For the ordinary posterior, use gvi.sample with the default loss."
        )
    fit = fitted.fit
    fitted.check_rows()
    terms = {x: fit.data[x].term for x in select(observed, fit.graph.observations, "observed")}
    with fit_settings():
        refits = RowRefits(fit)
        shift = _shift_from(fit, names, refits.thetas, fitted.bambi)
        if values is None:
            shifts = {}
            for name in terms:
                rows = fit.data[name].offered
                found = [shift(refits.without(name, i)) for i in rows.index]
                shifts[name] = rows.filled(np.array(found), np.nan)
            result = fitted.with_row_labels(labelled(fit.graph.labels, shifts))
        else:
            points = _points(terms, values)
            positions = {name: _position(observation_weights(idata)[name], row) for name in terms}
            curves = {
                name: ("value", [shift(refits.adding(name, position, x)) for x in points])
                for name, position in positions.items()
            }
            result = xr.Dataset(curves, {"value": points})
    if not refits.converged:
        warnings.warn(
            "Some refits did not converge, so the influence is inaccurate. Try less extreme "
            "values, a milder loss or tighter priors, above all on a group scale near zero.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _entries(posterior: xr.Dataset, names: list[str]) -> np.ndarray:
    return np.hstack([x.reshape(len(x), -1) for x in (stacked(posterior[name]) for name in names)])


def _reweighted(draws: np.ndarray, variables: list[Pointwise]) -> xr.Dataset:
    standard, shifts = np.nan_to_num((draws - draws.mean(axis=0)) / varying_sd(draws)), {}

    def measure(left: LeftOut) -> np.ndarray:
        return np.array([abs(np.exp(left.log_weights) @ standard).max(axis=1), left.pareto_k])

    for rows in variables:
        shifts[name := rows.like.name], pareto_k = rows.measured(measure)
        if not ((pareto_k := pareto_k[rows.rows.index]) <= rows.good_k).all():
            advice = "Their influence is larger than shown. A robust loss bounds it."
            warnings.warn(f"In {name!r}: {unreliable(pareto_k, rows.good_k, advice)}", stacklevel=3)
    return xr.Dataset(shifts)


def _shift_from(
    fit: Fit, names: list[str], thetas: np.ndarray, bambi: Any
) -> Callable[[np.ndarray], float]:
    """Return a function that measures how far other draws lie from ``thetas``."""
    graph = fit.graph
    # An imputed response is drawn afresh each time, and its noise would drown any shift.
    imputed = [graph.model[name] for name in graph.imputed]
    if not (names := [x for x in names if set(imputed).isdisjoint(ancestors([graph.model[x]]))]):
        raise GVIError("var_names has only imputed responses. Name a free variable.")
    stored = list(dict.fromkeys([*graph.free, *reported_names(bambi), *names] if bambi else names))

    def watched(thetas: np.ndarray) -> np.ndarray:
        full = fit.target.complete(thetas, np.random.default_rng(0))
        arrays = graph.draws(stored, full)
        return _entries(as_reported(bambi, labelled(graph.labels, arrays, 1)), names)

    before = watched(thetas)
    mean, sd = before.mean(axis=0), varying_sd(before)
    return lambda other: float(np.nan_to_num(np.abs(watched(other).mean(axis=0) - mean) / sd).max())


def _position(weights: xr.DataArray, row: Hashable | None) -> int:
    if row is None:
        return 0
    labels = weights[weights.dims[0]].to_index()
    places = pd.Series(range(len(labels)), labels)
    if row in labels and np.size(places.loc[row]) == 1:
        return int(np.ravel(places.loc[row])[0])
    if row in labels:
        raise GVIError(
            f"{np.size(places.loc[row])} rows of {weights.name!r} have the label {row!r}. Fit a "
            "model whose rows have distinct labels, as after reset_index()."
        )
    raise GVIError(
        f"row must be the label of one row of {weights.name!r}, such as {labels[:3].tolist()}, "
        f"got {row!r}."
    )


def _points(terms: dict[str, Term], values: ArrayLike) -> np.ndarray:
    points = as_matrix("values", values, Columns(1))[0].ravel()
    for name, term in terms.items():
        if term.data.ndim > 1 or term.shape != term.data.shape:
            raise GVIError(
                f"A row of {name!r} is not one number, so it has no influence curve. Choose "
                "another variable with observed=, or leave out values."
            )
        if term.data.dtype.kind != "f" and (points != points.round()).any():
            raise GVIError(
                f"{name!r} is discrete. Pass whole numbers as values, or choose another variable "
                "with observed=."
            )
    return points
