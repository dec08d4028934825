"""Predictive scores on rows that are left out."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState

from pymc_gvi.compat import ArviZData, Scores, to_scores
from pymc_gvi.errors import GVIError, check_number
from pymc_gvi.graph.labels import entry_labels
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.draw.importance import MAX_PARETO_K
from pymc_gvi.workflow import importance, kfold
from pymc_gvi.workflow.draws import Names, select
from pymc_gvi.workflow.fitted import Fitted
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
    **choices: Any,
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
    **choices
        As in :func:`restore`.

    Returns
    -------
    ELPDData
        ``az.compare`` accepts it. Under every ArviZ it has ``elpd``, ``se``, ``p``, ``elpd_i`` and,
        unless from folds, ``pareto_k``. If groups were left out, ``elpd_i`` has the total of each,
        and ``row_elpd`` has the rows. ``robust_elpd`` is the rows' trimmed mean times their
        number, ``robust_se`` its standard error, and ``method`` says how it was found.
        ``proper_elpd`` is the log score of the fit mixed with a share of outliers, spread evenly
        over the range of the data. Unlike the trimmed mean, it does not favour narrow fits. With
        ``sample_weight``, ``elpd_i`` has each row's score times its weight, if that is not 0.

    Warns
    -----
    UserWarning
        If importance sampling is unreliable for some rows.
    """
    fitted = Fitted(idata, model, **choices)
    scores = score(fitted, observed, trim, folds, future, client, shared_seed(random_seed))
    if scores.warning:
        warnings.warn(unreliable(scores.pareto_k, scores.good_k), stacklevel=2)
    return scores


def score(
    fitted: Fitted, observed: Names, trim: float, folds: Any, future: bool, client: Any, seed: int
) -> Scores:
    """Do the work of :func:`loo`, and leave the warning to the caller."""
    check_number("trim", trim, below=0.5)
    check_client(client)
    is_whole = is_structured(folds, future)
    if is_whole or folds is not None:
        if fitted.model is None or not (fitted.saved or is_whole):
            raise GVIError("To score by folds, pass a fit by gvi.sample and its model=.")
        fitted.check_rows()
    elif reason := importance.obstacle(fitted):
        raise GVIError(reason)
    if folds is None and not future and fitted.is_kl:
        variables = importance.pointwise(fitted, observed, seed)[1]
        tables = [_table(fitted, x.rows, *x.measured(attrgetter("scores"))) for x in variables]
        method, count, good_k = "importance sampling", variables[0].count, variables[0].good_k
        kind = "loo"
    else:
        fit = fitted.finished(seed)
        names = select(observed, fit.graph.observations, "observed")
        # The future of a variable that is not scored has to be hidden too.
        hidden = list(fit.graph.observations) if future else names
        parts = split(fit.graph, hidden, folds, future, np.random.default_rng(seed))
        found, tables = kfold.cross_validate(fit, parts, client, seed), []
        for name in names:
            tables.append(table := _table(fitted, rows := fit.data[name].offered, *found[name]))
            if parts.is_grouped:
                table["cluster"] = next(iter(table.dims)), rows.filled(parts.pieces[name].folds, 0)
        method, count, good_k = parts.method, kfold.DRAWS, MAX_PARETO_K
        kind = "lfo_cv" if future else "loo_kfold"
    return _summed(pooled(tables), trim, {"n_samples": count, "good_k": good_k}, method, kind)


@dataclass(frozen=True)
class Tally:
    """How the scores of rows add up: each ``counts`` times, and for an error by ``clusters``."""

    counts: np.ndarray
    clusters: np.ndarray | None = None

    def total(self, values: np.ndarray) -> float:
        return float(self.counts @ values)

    @np.errstate(invalid="ignore", over="ignore")  # A gross outlier's density may underflow.
    def se(self, values: np.ndarray) -> float:
        if self.clusters is not None:
            totals = np.bincount(self.clusters, self.counts * values)
            return Tally(np.ones(len(totals))).se(totals)
        size = self.counts.sum()
        squares = self.total((values - self.total(values) / size) ** 2)
        return float(np.sqrt(size * squares / (size - 1)))

    def trimmed(self, values: np.ndarray, trim: float) -> tuple[float, np.ndarray]:
        """Return the count times the mean without the lowest values, and each one's part in it."""
        order, size = np.argsort(values), self.counts.sum()
        kept = np.clip(self.counts[order].cumsum() - int(trim * size), 0, self.counts[order])
        lowest, kept = values[order][kept > 0], kept[kept > 0]
        # A trimmed mean varies as the mean of the winsorised values does, over the share kept.
        parts = np.maximum(values, lowest[0]) * size / kept.sum()
        return float(size * kept @ lowest / kept.sum()), parts


def unreliable(pareto_k: Any, good_k: float, advice: str = SCORE_ADVICE) -> str:
    count = int((~(np.asarray(pareto_k) <= good_k)).sum())
    return (
        f"The Pareto k is above {good_k:.2f} for {count} of {np.size(pareto_k)} rows. They move "
        f"the posterior too far for importance sampling, which understates their effect. {advice}"
    )


def scored_rows(
    data: np.ndarray | None, rows: RowWeights, far: np.ndarray, *found: xr.DataArray
) -> xr.Dataset:
    """Gather the entries of one variable, each with its log density as an outlier.

    That is also the score of the ``far`` rows, since a code in a predictor predicts nothing.
    """
    held, seen, *pareto_k = found
    even = xr.full_like(held, np.nan)
    if data is not None and data.size % held.size == 0:
        even[...] = even_log_density(data, rows.filled(np.ones((len(rows), *held.shape[1:]))) > 0)
        far = np.intersect1d(far, rows.index)
        held.data[far] = seen.data[far] = even.data[far]
    table = xr.Dataset({"held": held, "seen": seen, "even": even}, attrs={"name": held.name})
    table["count"] = held.dims[0], rows.filled(rows.counts)
    return table.assign(pareto_k=pareto_k[0]) if pareto_k else table


def _table(fitted: Fitted, rows: RowWeights, *found: xr.DataArray) -> xr.Dataset:
    name = str(found[0].name)
    data: Any = fitted.groups.get("observed_data", xr.Dataset()).get(name)
    if data is None and fitted.model is not None and name in fitted.graph.observations:
        data = fitted.graph.observations[name].data
    data = None if data is None else np.asarray(data)
    return fitted.with_row_labels(scored_rows(data, rows, fitted.far_rows(name), *found))


def pooled(tables: list[xr.Dataset]) -> xr.Dataset:
    """Join the rows that were scored, in an order of the variables that no fit affects."""
    parts = []
    for table in sorted(tables, key=lambda x: x.attrs["name"]):
        dims = table["held"].dims
        table = xr.broadcast(table.dropna(dims[0], subset=["held"], how="all"))[0].transpose(*dims)
        labels = entry_labels(table["held"].rename(table.attrs["name"])) if tables[1:] else None
        flat = {name: ("observation", x.to_numpy().ravel()) for name, x in table.items()}
        parts.append(table if labels is None else xr.Dataset(flat, {"observation": labels}))
    return xr.concat(parts, "observation") if tables[1:] else parts[0]


@np.errstate(invalid="ignore")
def _summed(
    table: xr.Dataset, trim: float, fields: dict[str, Any], method: str, kind: str
) -> Scores:
    values, seen, even, counts = (
        table[x].to_numpy().ravel() for x in ("held", "seen", "even", "count")
    )
    tally = Tally(counts, table["cluster"].to_numpy().ravel() if "cluster" in table else None)
    held = table["held"].rename(table.attrs.get("name"))
    fields |= {"elpd": tally.total(values), "se": tally.se(values), "p": tally.total(seen - values)}
    fields |= {"n_data_points": round(counts.sum()), "scale": "log", "warning": False}
    fields["elpd_i"] = held.copy(data=held * table["count"])
    if tally.clusters is not None:  # ArviZ takes its standard errors over the entries of elpd_i
        totals = xr.DataArray(np.bincount(tally.clusters, counts * values), dims="group")
        fields |= {"elpd_i": totals, "n_data_points": totals.size}
    if (pareto_k := table.get("pareto_k")) is not None:
        fields |= {"pareto_k": pareto_k, "warning": bool((~(pareto_k <= fields["good_k"])).any())}
    robust, contributions = tally.trimmed(values, trim)
    has_range = np.isfinite(even).all()
    proper = proper_scores(values, even, counts, trim) if has_range else values * np.nan
    extras: dict[str, Any] = {"robust_elpd": robust, "robust_se": tally.se(contributions)}
    extras |= {"proper_elpd": tally.total(proper), "proper_se": tally.se(proper)}
    extras |= {"proper_elpd_i": proper, "method": method, "tally": tally, "row_elpd": held}
    return to_scores(fields, extras, kind)
