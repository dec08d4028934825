"""Score new data against a fit."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.util import RandomState
from scipy import special

from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inputs import as_matrix, as_pandas, check_same_order, in_order_of, row_index
from pymc_gvi.workflow.draws import stacked, template
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.prediction import predicted

#: Beyond this share of the draws, a tail is continued as a Normal's.
RARE = 0.0025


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
        As in :func:`predict`, with the new responses under the observed variable's name.

    Returns
    -------
    DataFrame
        By label, and with several responses first by variable: ``observed``, ``expected``, the
        two-sided ``tail_probability``, and ``weight``, which is what the fit's loss gives a
        Normal row that lies as far out.
    """
    given = dict(as_pandas(data).items())
    fitted = Fitted(idata, model)
    observed = [rv.name for rv in fitted.graph.model.observed_RVs]
    responses = {name: as_pandas(given.pop(name)) for name in observed if name in given}
    if not responses:
        raise GVIError(f"data holds no responses to score. Give it {quoted(observed)}.")
    check_same_order({repr(name): row_index(x) for name, x in (given | responses).items()})
    rows = {name: len(np.atleast_1d(x)) for name, x in responses.items()}
    found = predicted(fitted, given, coords, list(responses), random_seed, rows)
    powers, tables = json.loads(fitted.posterior.attrs.get("powers", "{}")), {}
    for name, response in responses.items():
        draws = from_arviz(found)["predictions"][name]
        index, dim = template(draws).to_series().index, str(template(draws).dims[0])
        if coords and dim in coords:
            response = in_order_of(repr(name), response, pd.Index(coords[dim]))
        elif (own := row_index(response)) is not None and len(own) == len(index):
            index = own
        values = as_matrix(name, np.ravel(response))[0].ravel()
        if len(values) != len(index):
            raise GVIError(
                f"{name!r} has {len(values)} values for {len(index)} rows. Give one each."
            )
        tables[name] = _scored(values, stacked(draws).reshape(-1, len(values)), powers.get(name, 1))
        tables[name].index = index
    return pd.concat(tables, names=["variable"]) if len(tables) > 1 else tables[name]


def _scored(values: np.ndarray, draws: np.ndarray, power: float) -> pd.DataFrame:
    # A count lies in the middle of its ties.
    below = ((draws < values).mean(axis=0) + (draws <= values).mean(axis=0)) / 2
    distances = -special.ndtri(np.minimum(below, 1 - below).clip(1 / len(draws)))
    low, middle, high = np.quantile(draws.astype(float), [RARE, 0.5, 1 - RARE], axis=0)
    reach = np.where(values > middle, high, low) - middle
    beyond = np.divide(values - middle, reach, np.zeros(len(values)), where=reach != 0)
    distances = np.where(
        beyond > 1, np.maximum(-beyond * special.ndtri(RARE), distances), distances
    )
    return pd.DataFrame(
        {
            "observed": values,
            "expected": draws.mean(axis=0),
            "tail_probability": 2 * special.ndtr(-distances),
            "weight": np.minimum(np.sqrt(power) * np.exp((1 - power) * distances**2 / 2), 1),
        }
    )
