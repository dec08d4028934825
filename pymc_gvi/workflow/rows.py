"""What each row does to a fit."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState
from pytensor.graph import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_gvi.api.bambi_models import as_reported, in_pymc_terms, is_bambi, reported_names
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import ConvergenceWarning, GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.term import Term
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.inputs import Columns, as_matrix
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import split_checks
from pymc_gvi.workflow import importance
from pymc_gvi.workflow.draws import (
    Names,
    labelled_as_weights,
    posterior_of,
    select,
    stacked,
    template,
    varying_sd,
)
from pymc_gvi.workflow.refits import RowRefits
from pymc_gvi.workflow.same_model import check_same_rows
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
        counts in full, and near 0 for one that is ignored. Under the log loss all are 1.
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
        For new draws, if the losses were not stored.

    Returns
    -------
    Dataset
        A variable for each observed variable, over its rows or over the dimension ``value``.

    Notes
    -----
    Under the beta loss a far outlier keeps a small, constant pull on a free scale. The curve
    returns to zero for a location, and under the gamma loss for the scale too.
    """
    bambi = model if is_bambi(model) else None
    idata, model = in_pymc_terms(idata, model)
    names = select(var_names, posterior_of(idata).data_vars)
    if values is None and row is not None:
        raise GVIError("row places an added point, so it needs values=. Leave it out for all rows.")
    if values is None and (reason := importance.obstacle(idata, model)):
        raise GVIError(reason)
    if values is None and importance.has_ratios(idata):
        found = importance.pointwise(idata, model, random_seed)
        found = replace(found, posterior=as_reported(bambi, found.posterior))
        result = _reweighted(found, observed, names)
        return labelled_as_weights(result, idata, model)
    if model is None or importance.saved_fit(idata) is None:
        raise GVIError(
            "An influence curve fits the model again, so it needs a fit by gvi.sample and its "
            "model=. For the ordinary posterior, use gvi.sample with the default loss."
        )

    fit = restore_fit(idata, model)
    check_same_rows(idata, model)
    terms = {x: fit.data[x].term for x in select(observed, fit.graph.observations, "observed")}
    with fit_settings():
        refits = RowRefits(fit)
        shift = _shift_from(fit, names, refits.thetas, bambi)
        if values is None:
            shifts = {
                name: np.array([shift(refits.without(name, i)) for i in range(term.rows)])
                for name, term in terms.items()
            }
            result = labelled_as_weights(labelled(model, shifts), idata, model)
        else:
            points = _points(terms, values)
            rows = {name: _position(observation_weights(idata)[name], row) for name in terms}
            curves = {
                name: ("value", [shift(refits.adding(name, position, x)) for x in points])
                for name, position in rows.items()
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


def _reweighted(rows: importance.Pointwise, observed: Names, names: list[str]) -> xr.Dataset:
    draws = np.hstack([stacked(rows.posterior[x]).reshape(rows.count, -1) for x in names])
    standard = np.nan_to_num((draws - draws.mean(axis=0)) / varying_sd(draws))
    shifts = {}
    for name in select(observed, rows.log_likelihood, "observed"):
        blocks = rows.log_weights(name)
        largest, pareto_k = np.hstack([[abs(np.exp(x) @ standard).max(1), k] for _, x, k in blocks])
        like = template(rows.log_likelihood[name])
        shifts[name] = like.copy(data=largest.reshape(like.shape))
        if not (pareto_k <= rows.good_k).all():
            advice = "Their influence is larger than shown. A robust loss bounds it."
            warnings.warn(f"In {name!r}: {unreliable(pareto_k, rows.good_k, advice)}", stacklevel=3)
    return xr.Dataset(shifts)


def _shift_from(
    fit: Fit, names: list[str], thetas: np.ndarray, bambi: Any
) -> Callable[[np.ndarray], float]:
    """Return a function that measures how far other draws lie from ``thetas``."""

    def reported(thetas: np.ndarray) -> np.ndarray:
        stored = dict.fromkeys([*fit.graph.free, *reported_names(bambi), *names])
        arrays = fit.graph.draws(list(stored), thetas, np.random.default_rng(0))
        posterior = as_reported(bambi, labelled(fit.graph.labels, arrays, 1))
        return np.hstack([stacked(posterior[x]).reshape(len(thetas), -1) for x in names])

    watched = reported if bambi else _watcher(fit, names)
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


def _watcher(fit: Fit, names: list[str]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from unconstrained draws to every entry of the named variables."""
    graph = fit.graph
    # An imputed response is drawn afresh each time, and its noise would drown any shift.
    graphs = split_checks(graph.express([graph.model[name] for name in names]))[0]
    graphs = [x for x in graphs if not any(isinstance(y.type, RandomType) for y in ancestors([x]))]
    if not graphs:
        raise GVIError("var_names has only imputed responses. Name a free variable.")
    inputs = [slot.input for slot in graph.layout]
    program = Program(inputs, graphs, inputs)

    def watched(thetas: np.ndarray) -> np.ndarray:
        full = fit.target.complete(thetas, np.random.default_rng(0))
        parts = program(*graph.layout.read(full).values())
        return np.hstack([x.reshape(len(thetas), -1) for x in parts])

    return watched
