"""Take in new data: score it against a fit, or fit again with it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.util import RandomState
from scipy import special

from pymc_gvi.api.bambi_models import in_pymc_terms
from pymc_gvi.api.entry import sample
from pymc_gvi.api.storage import record
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import ConvergenceWarning, GVIError, quoted
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.steps import as_series
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inputs import as_matrix, as_pandas, check_same_order, in_order_of, row_index
from pymc_gvi.times import as_times
from pymc_gvi.verdict import warn_of_each
from pymc_gvi.workflow.draws import SAMPLE_DIMS, posterior_of, stacked, template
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
    observed = [rv.name for rv in in_pymc_terms(idata, model)[1].observed_RVs]  # type: ignore[union-attr]
    responses = {name: as_pandas(given.pop(name)) for name in observed if name in given}
    if not responses:
        raise GVIError(f"data holds no responses to score. Give it {quoted(observed)}.")
    check_same_order({repr(name): row_index(x) for name, x in (given | responses).items()})
    rows = {name: len(np.atleast_1d(x)) for name, x in responses.items()}
    found = predicted(idata, model, given, coords, list(responses), random_seed, rows)
    powers, tables = json.loads(posterior_of(idata).attrs.get("powers", "{}")), {}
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


def update(idata: ArviZData, model: pm.Model, **options: Any) -> ArviZData:
    """Fit a model that has more rows, steps or groups, with an earlier fit's choices and from it.

    The model holds all the data, old and new, and the answer is that of a fresh fit. The search
    for outliers and modes is skipped, unless the new data turn out to call for it.

    Parameters
    ----------
    idata
        What :func:`sample` or this function returned.
    model
        The same model on the larger data. Entries of its variables are matched by their labels.
    **options
        Any arguments of :func:`sample`, which override the earlier ones.
    """
    saved, posterior = record.read(idata), posterior_of(idata)
    settings, attrs = saved.settings, posterior.attrs
    if (saved.sample_weight and "sample_weight" not in options) or (
        attrs.get("calibrated") == "by cluster" and "calibrate" not in options
    ):
        raise GVIError(
            "The earlier fit had a weight or a cluster for each row. Pass those of all the rows, "
            "as sample_weight= or calibrate=."
        )
    earlier: dict[str, Any] = {
        x: saved.choice(x) for x in ("loss", "divergence") if x not in options
    } | {
        "model": model,
        "draws": posterior.sizes["draw"],
        "chains": posterior.sizes["chain"],
        "family": "auto" if settings.get("is_automatic") else attrs["family"],
        "potentials": settings["potentials"] or None,
        "solver": settings.get("solver", "auto"),
        "calibrate": "calibrated" in attrs,
        "log_likelihood": "log_likelihood" in from_arviz(idata),
    }
    own, inner = in_pymc_terms(idata, model)
    assert inner is not None
    quick: dict[str, Any] = {
        "start": _carried_over(posterior_of(own), ModelGraph(inner)),
        "starts": 1,
    }
    if not settings.get("modes"):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = sample(**earlier | quick | options)
        findings = record.findings_of(found)
        is_stopped = any(x.kind in ("unfinished", "time_limit") for x in findings)
        is_sound = not any(x.scope in ("fit", "q") for x in findings)
        if is_stopped or (is_sound and not _has_more_outliers(idata, found)):
            warn_of_each(findings, stacklevel=2)
            return found
    return sample(**earlier | options)


def _carried_over(posterior: xr.Dataset, graph: ModelGraph) -> dict[str, np.ndarray]:
    """Start entries at their fitted means, new steps at the last, and new groups at the average."""
    start = {}
    for slot in (x for x in graph.layout.continuous if x.name in posterior):
        (initial,) = graph.observe([graph.constrained[slot.name]])
        like, old = labelled(graph.labels, {slot.name: initial})[slot.name], posterior[slot.name]
        new = old.mean(SAMPLE_DIMS)
        if new.dims != like.dims or (initial.shape != slot.shape and new.shape != like.shape):
            continue  # Shares and zero sums cannot be extended.
        for dim in map(str, like.dims):
            before, labels = (x[dim].to_index() for x in (new, like))
            places = before.get_indexer(labels) if before.is_unique else np.arange(len(labels))
            is_new, values = (places < 0) | (places >= len(before)), new.drop_vars(dim)
            is_series = as_series(graph.free[slot.name]) or as_times(dim, labels) is not None
            filler = values.isel({dim: [-1]}) if is_series else values.mean(dim, keepdims=True)
            new = xr.concat([values, filler], dim).isel({dim: np.where(is_new, -1, places)})
        start[slot.name] = new.to_numpy()
    return start


def _has_more_outliers(before: ArviZData, after: ArviZData) -> bool:
    """Say whether more new rows were discounted than a few lone outliers would account for."""
    old, new = (from_arviz(x).get("observation_weights", xr.Dataset()) for x in (before, after))
    for name, weights in new.items():
        earlier = old[name].to_numpy() if name in old else np.ones(0)
        more = int((weights < LOW_WEIGHT).sum() - (earlier < LOW_WEIGHT).sum())
        if more > 2 + 0.1 * (weights.size - earlier.size):
            return True
    return False
