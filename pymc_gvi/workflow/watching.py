"""Score new data against a fit."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.util import RandomState
from scipy import special

from pymc_gvi.api.bambi_codes import as_given
from pymc_gvi.compat import (
    ArviZData,
    as_generator,
    bambi_likelihood,
    bambi_responses,
    bambi_rows,
    from_arviz,
)
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.distributions import as_distribution, is_a
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.steps import as_series
from pymc_gvi.inputs import Columns, as_matrix, as_pandas, check_same_order, in_order_of, row_index
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import unchecked
from pymc_gvi.workflow.draws import stacked, template
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.new_data import dims_of
from pymc_gvi.workflow.prediction import forward_to, predicted
from pymc_gvi.workflow.tails import expected_and_tails


def anomalies(
    idata: ArviZData,
    model: pm.Model | None,
    data: Mapping[str, Any] | pd.DataFrame,
    coords: Mapping[str, Sequence] | None = None,
    *,
    random_seed: RandomState = 0,
) -> pd.DataFrame:
    """Score new rows against a fit's predictions, with no refit.

    Parameters
    ----------
    idata, model, coords, random_seed
        As in :func:`predict`. Each step of a series is scored against the forecast from the fit.
    data
        As in :func:`predict`, with the new responses under the observed variable's name. For a
        Bambi model, a data frame with the predictors and the response.

    Returns
    -------
    DataFrame
        By label, and with several responses first by variable: ``observed``, ``expected``, the
        two-sided ``tail_probability`` under the likelihood, and ``weight``, which is what the
        fit's loss gives a Normal row that lies as far out.
    """
    fitted = Fitted(idata, model)
    powers = json.loads(fitted.posterior.attrs.get("powers", "{}"))
    if fitted.bambi:
        power = max(powers.values(), default=1)
        return _of_bambi(fitted, idata, as_pandas(data), power, random_seed)
    given = dict(as_pandas(data).items())
    observed = [fitted.graph.whole_name(rv.name) for rv in fitted.graph.observed]
    responses = {name: as_pandas(given.pop(name)) for name in observed if name in given}
    if not responses:
        raise GVIError(f"data holds no responses to score. Give it {quoted(observed)}.")
    check_same_order({repr(name): row_index(x) for name, x in (given | responses).items()})
    coords = dict(coords or {})
    for name, response in responses.items():
        responses[name] = _placed(fitted.graph, name, response, bool(given), coords)
    rows = {name: len(np.atleast_1d(x)) for name, x in responses.items()}
    forward, tables = forward_to(fitted, given, coords, rows), {}
    found = from_arviz(predicted(fitted, forward, list(responses), random_seed))["predictions"]
    for name, response in responses.items():
        values, index = _matched(name, response, template(found[name]), coords)
        (rv,), draws = forward.build([fitted.graph.model[name]]), stacked(found[name])
        scores = expected_and_tails(as_distribution(rv), values, draws, forward.given, random_seed)
        power = powers.get(fitted.graph.observed_name(name), 1)
        tables[name] = _table(values, *scores, power).set_axis(index)
    return pd.concat(tables, names=["variable"]) if len(tables) > 1 else tables[name]


def _placed(graph: ModelGraph, name: str, response: Any, has_inputs: bool, coords: dict) -> Any:
    """Let the index of the responses say which rows they are, where nothing else does.

    It sets the times of a series in ``coords``, and otherwise puts fitted rows in their order.
    """
    model, index = graph.model, row_index(response)
    dim, fitted = next(iter(dims_of(model, name)), None), model[graph.observed_name(name)]
    if dim is None or dim in coords:
        return response
    is_series = as_series(fitted) or any(dim in dims_of(model, x.name) for x in graph.free.values())
    if is_series and index is not None and not index.equals(pd.RangeIndex(len(index))):
        coords[dim] = index
    elif as_series(fitted) and fitted.ndim == 1:
        raise GVIError(
            f"{name!r} is a series. Say which steps these are, as coords={{{dim!r}: times}}."
        )
    elif not has_inputs and model.coords.get(dim):
        return in_order_of(repr(name), response, pd.Index(model.coords[dim], tupleize_cols=False))
    return response


def _of_bambi(
    fitted: Fitted, idata: ArviZData, frame: Any, power: float, seed: RandomState
) -> pd.DataFrame:
    needed = bambi_rows(fitted.bambi).columns
    if lacking := [x for x in needed if x not in getattr(frame, "columns", ()) or frame[x].hasnans]:
        raise GVIError(f"data must be a data frame with a value of {quoted(lacking)} in each row.")
    if frame.empty:
        raise GVIError("data has no rows to score. Pass at least one.")
    model, known = as_given(fitted.bambi), bambi_rows(fitted.bambi)
    # A call such as scale(y) must not take its mean from the new rows.
    responses, values = np.split(bambi_responses(model, pd.concat([known, frame])), [len(known)])
    if not np.array_equal(responses, bambi_responses(model, known)):
        raise GVIError(
            "The response's formula combines its rows, as scale(y) does, so new rows cannot be "
            "scored. Compute that column before you build the model."
        )
    rv, values = bambi_likelihood(model, idata, frame, values)
    if rv.ndim != 3 or values.shape != (len(frame),) or is_a(rv, pm.Categorical):
        raise GVIError(
            "anomalies takes no Bambi response that is a class, a vector, or inside censored(), "
            "truncated() or weighted(). Write the model in PyMC, or use Bambi's predict."
        )
    given, rng = {pt.dscalar(): np.zeros(1)}, as_generator(seed)
    draws = simulate(unchecked([rv]), given, rng)[0].reshape(-1, len(frame))
    return _table(values, *expected_and_tails(rv, values, draws, given, rng), power).set_axis(
        frame.index
    )


def _matched(
    name: str, response: Any, like: xr.DataArray, coords: Mapping
) -> tuple[np.ndarray, pd.Index]:
    """Return the responses in the order and the shape of their predictions, and their labels."""
    index, dim = like.to_series().index, like.dims[0]
    if dim in coords:
        response = in_order_of(repr(name), response, pd.Index(coords[dim]))
    elif (own := row_index(response)) is not None and len(own) == len(index):
        index = own
    if isinstance(response, pd.DataFrame) and like.ndim == 2 and like.dims[1] != f"{name}_dim_1":
        labels = tuple(like[like.dims[1]].to_index())
        response = as_matrix(name, response, Columns(len(labels), labels))[0]
    values = as_matrix(name, np.ravel(response))[0]
    if len(values) != len(index):
        raise GVIError(f"{name!r} has {len(values)} values for {len(index)} rows. Give one each.")
    return values.reshape(like.shape), index


def _table(
    values: np.ndarray, expected: np.ndarray, tails: np.ndarray, power: float
) -> pd.DataFrame:
    distances = special.ndtri(tails.clip(1e-300))
    weights = np.minimum(np.sqrt(power) * np.exp((1 - power) * distances**2 / 2), 1)
    columns = dict(observed=values, expected=expected, tail_probability=2 * tails, weight=weights)
    return pd.DataFrame({name: np.ravel(x).astype(float) for name, x in columns.items()})
