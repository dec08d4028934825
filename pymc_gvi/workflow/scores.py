"""Predictive scores on rows that are left out."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState
from scipy import special

from pymc_gvi.api.bambi_models import in_pymc_terms
from pymc_gvi.api.preparation import Choices, prepare
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData, Scores, from_arviz, to_arviz, to_scores
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.labels import entry_labels
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.draw.importance import MAX_PARETO_K
from pymc_gvi.inference.fit import Fit
from pymc_gvi.workflow import importance, kfold
from pymc_gvi.workflow.draws import (
    Names,
    labelled_as_weights,
    posterior_of,
    select,
    stacked,
    template,
)
from pymc_gvi.workflow.folds import is_structured, split
from pymc_gvi.workflow.parallel import check_client, shared_seed
from pymc_gvi.workflow.proper import even_log_density, proper_scores

SCORE_ADVICE = "Use a robust loss, or score a fit by GVI with folds=."


def loo(
    idata: ArviZData,
    model: pm.Model | None = None,
    *,
    observed: Names = None,
    trim: float = 0.1,
    folds: int | ArrayLike | Mapping[str, ArrayLike] | None = None,
    future: bool = False,
    client: Any = None,
    random_seed: RandomState = None,
) -> Scores:
    """Estimate how well a fit predicts rows that it has not seen.

    Under KL, a row is left out by Pareto-smoothed importance sampling, with the log ratios
    ``w * loss``. ``az.loo`` takes them to be minus the log likelihood, which misjudges a robust
    fit. Under any other divergence no such ratios exist, and the model is fitted again in folds.

    Parameters
    ----------
    idata
        A fit by GVI, or by any method that targets the ordinary posterior.
    model
        Needed for folds, and if ``idata`` does not hold each row's log likelihood and loss.
    observed
        The observed variables to score, all by default. Their rows are pooled.
    trim
        The share of the rows, those predicted worst, that ``robust_elpd`` leaves out, and the
        largest share that ``proper_elpd`` takes for outliers.
    folds
        Use this many folds, whatever the divergence. Where folds are needed, the default is 10.
        With a label for each row, or a dict of those by observed variable, the rows that share a
        label are left out together, which scores predictions for new groups.
    future
        Predict the later half of the rows from earlier ones alone, in 10 blocks or in ``folds``.
        Rows are in the order of time, unless their labels are dates or ``folds`` holds their times.
    client
        A ``dask.distributed.Client`` to fit the folds on.
    random_seed
        For the folds, and for new draws if the losses were not stored.

    Returns
    -------
    ELPDData
        ``az.compare`` accepts it. Under every ArviZ it has ``elpd``, ``se``, ``p``, ``elpd_i`` and,
        unless from folds, ``pareto_k``. If groups were left out, ``elpd_i`` has the total of each,
        and ``row_elpd`` has the rows. ``robust_elpd`` is the rows' trimmed mean times their
        number, ``robust_se`` its standard error, and ``method`` says how it was found.
        ``proper_elpd`` is the log score of the fit mixed with a share of outliers, spread evenly
        over the range of the data. Unlike the trimmed mean, it does not favour narrow fits.

    Warns
    -----
    UserWarning
        If importance sampling is unreliable for some rows.
    """
    idata, model = in_pymc_terms(idata, model)
    scores = score(idata, model, observed, trim, folds, future, client, shared_seed(random_seed))
    if scores.warning:
        warnings.warn(unreliable(scores.pareto_k, scores.good_k), stacklevel=2)
    return scores


def score(
    idata: ArviZData,
    model: pm.Model | None,
    observed: Names,
    trim: float,
    folds: Any,
    future: bool,
    client: Any,
    seed: int,
) -> Scores:
    """Do the work of :func:`loo`, and leave the warning to the caller."""
    check_number("trim", trim, below=0.5)
    check_client(client)
    is_whole = is_structured(folds, future)
    if is_whole or folds is not None:
        if model is None or (importance.saved_fit(idata) is None and not is_whole):
            raise GVIError("To score by folds, pass a fit by gvi.sample and its model=.")
    elif reason := importance.obstacle(idata, model):
        raise GVIError(reason)

    pooled = partial(_pooled, idata, model)
    clusters = None
    if folds is None and not future and importance.has_ratios(idata):
        rows = importance.pointwise(idata, model, seed)
        names = select(observed, rows.log_likelihood, "observed")
        held, seen, pareto_k = map(pooled, zip(*(_reweighted(rows, x) for x in names), strict=True))
        like = [template(rows.log_likelihood[name]) for name in names]
        even = pooled(_even(idata, model, like)).to_numpy().ravel()
        method, count, good_k = "importance sampling", rows.count, rows.good_k
        diagnostics = {"pareto_k": pareto_k, "warning": bool((~(pareto_k <= good_k)).any())}
    else:
        fit, is_corrected = _refittable(idata, model, seed)
        names = select(observed, fit.graph.observations, "observed")
        # The future of a variable that is not scored has to be hidden too.
        hidden = fit.graph.observations if future else names
        sizes = {name: fit.graph.row_labels(name) for name in hidden}
        parts = split(fit.graph, sizes, folds, future, np.random.default_rng(seed))
        densities = kfold.cross_validate(fit, parts, is_corrected, client, seed)
        held, seen = (pooled([x[name] for name in names]) for x in densities)
        if parts.is_grouped:
            by_row = [(densities[1][x].T * 0 + parts.of_row[x]).T for x in names]
            clusters = pooled(by_row).to_numpy().ravel().astype(int)
        even = (
            pooled(_even(idata, model, [densities[1][name] for name in names])).to_numpy().ravel()
        )
        if future:
            even = even[held.notnull().to_numpy().ravel()]
            held = held.dropna(held.dims[0])
            seen = seen.where(pooled([densities[0][x] for x in names]).notnull())
        method, count, good_k = parts.method, kfold.DRAWS, MAX_PARETO_K
        diagnostics = {"warning": False}

    values = held.to_numpy().ravel()
    robust, contributions = trimmed_total(values, trim)
    fields = {
        "elpd": float(values.sum()),
        "se": total_se(values, clusters),
        "p": float(seen.sum() - values.sum()),
        "n_samples": count,
        "n_data_points": values.size,
        "scale": "log",
        "good_k": good_k,
        "elpd_i": held,
    }
    extras: dict[str, Any] = {"robust_elpd": robust, "robust_se": total_se(contributions, clusters)}
    proper = proper_scores(values, even, trim) if np.isfinite(even).all() else values * np.nan
    extras |= {"proper_elpd": float(proper.sum()), "proper_elpd_i": proper}
    extras["proper_se"] = total_se(proper, clusters)
    extras |= {"method": method, "clusters": clusters, "row_elpd": held}
    if clusters is not None:  # ArviZ takes its standard errors over the entries of elpd_i
        totals = xr.DataArray(np.bincount(clusters, values), dims="group")
        fields |= {"elpd_i": totals, "n_data_points": totals.size}
    return to_scores(fields | diagnostics, extras)


def trimmed_total(values: np.ndarray, trim: float) -> tuple[float, np.ndarray]:
    """Return the count times the mean without the lowest values, and each one's part in it."""
    kept = np.sort(values)[int(trim * len(values)) :]
    # A trimmed mean varies as the mean of the winsorised values does, over the share kept.
    return float(len(values) * kept.mean()), np.maximum(values, kept[0]) * len(values) / len(kept)


def _even(idata: ArviZData, model: pm.Model | None, like: list[xr.DataArray]) -> list[xr.DataArray]:
    """Return each row's log density as an outlier, or NaN if the data are not at hand."""
    data = {name: x.to_numpy() for name, x in from_arviz(idata).get("observed_data", {}).items()}
    if model is not None and not data:
        data = {name: x.data for name, x in ModelGraph(model).observations.items()}
    return [
        x.copy(data=even_log_density(data[x.name], x.shape))
        if x.name in data and data[x.name].size % x.size == 0
        else x * np.nan
        for x in like
    ]


def _refittable(idata: ArviZData, model: pm.Model | None, seed: int) -> tuple[Fit, bool]:
    """Return a fit of the same posterior, and whether chains are to correct its draws."""
    if importance.saved_fit(idata):
        return restore_fit(idata, model), bool(posterior_of(idata).attrs.get("corrected"))
    if reason := importance.obstacle(to_arviz(_without_stored(idata)), model):
        raise GVIError(reason)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of Bambi's centring
        run = prepare(Choices(model=model, random_seed=seed), "auto")
    fit = run.advance()
    return fit, not fit.verdict.is_right


def _without_stored(idata: ArviZData) -> dict[str, xr.Dataset]:
    return {name: x for name, x in from_arviz(idata).items() if name != "log_likelihood"}


def total_se(values: np.ndarray, clusters: np.ndarray | None = None) -> float:
    values = values if clusters is None else np.bincount(clusters, values)
    return float(np.sqrt(len(values) * values.var(ddof=1)))


def unreliable(pareto_k: Any, good_k: float, advice: str = SCORE_ADVICE) -> str:
    count = int((~(np.asarray(pareto_k) <= good_k)).sum())
    return (
        f"The Pareto k is above {good_k:.2f} for {count} of {np.size(pareto_k)} rows. They move "
        f"the posterior too far for importance sampling, which understates their effect. {advice}"
    )


def _reweighted(rows: importance.Pointwise, name: str) -> list[xr.DataArray]:
    """Return each row's log predictive density without it and with it, and its Pareto k."""
    logps = stacked(rows.log_likelihood[name]).reshape(rows.count, -1).T
    parts = []
    for block, log_weights, pareto_k in rows.log_weights(name):
        held = special.logsumexp(logps[block] + log_weights, axis=1)
        parts.append([held, special.logsumexp(logps[block], axis=1, b=1 / rows.count), pareto_k])
    held, seen, pareto_k = np.hstack(parts)
    like = template(rows.log_likelihood[name])
    return [like.copy(data=x.reshape(like.shape)) for x in (held, seen, pareto_k)]


def _pooled(
    idata: ArviZData, model: pm.Model | None, variables: Sequence[xr.DataArray]
) -> xr.DataArray:
    """Join several observed variables, in an order that does not depend on the fit."""
    variables = [labelled_as_weights(x.to_dataset(), idata, model)[x.name] for x in variables]
    if len(variables) == 1:
        return variables[0]
    variables = sorted(variables, key=lambda x: str(x.name))
    labels = [label for x in variables for label in entry_labels(x)]
    values = np.concatenate([x.to_numpy().ravel() for x in variables])
    return xr.DataArray(values, {"observation": labels}, "observation")
