"""Several fits in one table."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState
from scipy import special

from pymc_gvi.api.storage import record
from pymc_gvi.compat import ArviZData, Scores, from_arviz
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.labels import entry_labels
from pymc_gvi.workflow import importance, marginal
from pymc_gvi.workflow.draws import (
    Fits,
    Names,
    draw_tables,
    posterior_of,
    select,
    varying_sd,
)
from pymc_gvi.workflow.fitted import CODE, Fitted
from pymc_gvi.workflow.folds import is_structured
from pymc_gvi.workflow.parallel import shared_seed
from pymc_gvi.workflow.scores import Tally, score, unreliable

#: A gap between two scores is clear if it is this many standard errors: a test at 5%.
CLEAR = 1.645


def compare(
    fits: Fits,
    model: pm.Model | Mapping[Any, pm.Model] | None = None,
    *,
    var_names: Names = None,
    reference: Any = None,
    observed: Names = None,
    trim: float = 0.1,
    folds: int | ArrayLike | Mapping[str, ArrayLike] | None = None,
    future: bool = False,
    evidence: bool = False,
    client: Any = None,
    random_seed: RandomState = None,
    **choices: Any,
) -> pd.DataFrame:
    """Set the estimates and the predictive scores of several fits side by side.

    Parameters
    ----------
    fits
        ArviZ data by name, from any method, with any numbers of chains and draws.
    model
        Lets :func:`loo` score fits that did not store their log likelihood, or that need folds.
        For fits of different models, a dict with the names in ``fits``.
    var_names
        The posterior variables to list and to take distances over, all by default.
    reference
        The name of the fit that distances are taken from, by default the first.
    observed, trim, folds, future, client, random_seed
        As in :func:`loo`. Only fits by GVI take a number of folds, and the others keep importance
        sampling.
    evidence
        Add Bayes factors, by :func:`evidence`.
    **choices
        As in :func:`restore`, for the fits that need them. For several, a dict by name of fit.

    Returns
    -------
    DataFrame
        A column for each fit, and sections of rows, which ``table.loc[section]`` selects.

        ``"mean"``, ``"sd"``
            A row for each entry of each variable.
        ``"distance"``
            ``mean_shift`` is the largest gap to a mean of the reference, in the reference's sds.
            ``sd_ratio`` is the ratio of sds that lies furthest from 1.
        ``"score"``
            ``rank`` by ``proper_elpd``, with 0 the best. A fit under another loss goes ahead of one
            under the log loss only if it leads by 1.6 standard errors. ``proper_dse``, ``dse``
            and ``robust_dse`` are the standard errors of the gaps to the first. ``pareto_k`` is the
            largest. The other rows are those of :func:`loo`. The section is left out if there is
            no model and no fit holds a log likelihood.
        ``"evidence"``
            ``log`` and ``se``, and against the reference ``log_bayes_factor`` and its ``dse``.
            ``probability`` is that of each model, if all were as likely beforehand. A robust fit
            has no evidence, so its cells are empty, and the first fit that has one is the
            reference in its place.

    Warns
    -----
    UserWarning
        If a fit cannot be scored, its score is unreliable, or its labels are not the reference's.
    """
    tables = draw_tables(fits, var_names)
    reference = next(iter(fits)) if reference is None else reference
    if reference not in tables:
        raise GVIError(f"reference is {reference!r}, but the fits are {quoted(fits)}.")
    for key, idata in fits.items():
        if names := _labelled_otherwise(idata, fits[reference], tables[key]):
            warnings.warn(
                f"The entries of {quoted(names)} have other labels in {key!r} than in "
                f"{reference!r}, and the distance leaves out those that differ. Give the fits the "
                "same coords.",
                stacklevel=2,
            )
    means = pd.concat([x.mean(skipna=False) for x in tables.values()], axis=1, sort=False)
    sds = pd.concat([x.std(skipna=False) for x in tables.values()], axis=1, sort=False)
    distances = [_distance(x, tables[reference]) for x in tables.values()]
    sections = {"mean": means, "sd": sds, "distance": pd.DataFrame(distances).T}

    models = _model_of_each(fits, model)
    fitted = {key: _fitted(key, x, models.get(key), choices) for key, x in fits.items()}
    if models or any("log_likelihood" in x.groups for x in fitted.values()):
        scores, seed = {}, shared_seed(random_seed)
        for key, own in fitted.items():
            if reason := importance.obstacle(own):
                warnings.warn(f"The fit {key!r} has no score. {reason}", stacklevel=2)
                continue
            own_folds = folds if own.saved or is_structured(folds, future) else None
            scores[key] = found = score(own, observed, trim, own_folds, future, client, seed)
            if found.warning:
                reason = unreliable(found.pareto_k, found.good_k)
                warnings.warn(f"The score of {key!r} is unreliable. {reason}", stacklevel=2)
        sections["score"] = _score_table(fitted, scores, observed, trim)
    if evidence:
        if others := _on_other_data(fitted, dict.fromkeys(fits), None):
            raise GVIError(f"{quoted(others)} saw other data, and a Bayes factor needs the same.")
        sections["evidence"] = _evidence_table(fitted, reference, shared_seed(random_seed))
    table = pd.concat(sections, names=["section", "name"]).astype(float)
    return table.set_axis(pd.Index(list(fits), tupleize_cols=False), axis=1)


def _fitted(key: Any, idata: ArviZData, model: Any, choices: Mapping[str, Any]) -> Fitted:
    lacking = record.read(idata).lacking if "variational" in from_arviz(idata) else ()
    own = {name: x.get(key, x) if isinstance(x, Mapping) else x for name, x in choices.items()}
    return Fitted(idata, model, **{n: x for n, x in own.items() if n in lacking or n not in CODE})


def _evidence_table(fits: Mapping[Any, Fitted], reference: Any, seed: int) -> pd.DataFrame:
    """Only an ordinary posterior has an evidence. With no such fit, the first one says why."""
    keys = [key for key, x in fits.items() if x.is_bayes] or list(fits)
    found = {key: marginal.evidence_of(fits[key], seed) for key in keys}
    base = found.get(reference, found[keys[0]])
    shares = dict(zip(keys, special.softmax([x.log for x in found.values()]), strict=True))
    rows = {
        key: [x.log, x.se, x.log - base.log, np.hypot(x.se, base.se) * (x is not base), shares[key]]
        for key, x in found.items()
    }
    columns = ["log", "se", "log_bayes_factor", "dse", "probability"]
    return pd.DataFrame([rows.get(key, [np.nan] * 5) for key in fits], columns=columns).T


def _model_of_each(fits: Fits, model: Any) -> Mapping[Any, pm.Model]:
    if not isinstance(model, Mapping):
        model = model or pm.Model.get_context(error_if_none=False)
        return {} if model is None else dict.fromkeys(fits, model)
    if unknown := [key for key in model if key not in fits]:
        raise GVIError(f"model has {quoted(unknown)}, but the fits are {quoted(fits)}.")
    return model


def _labelled_otherwise(idata: ArviZData, reference: ArviZData, table: pd.DataFrame) -> list[Any]:
    """Name the variables in ``table`` that both fits have, but not with the same entries."""
    ours, theirs = posterior_of(idata), posterior_of(reference)
    shared = {name: set(entry_labels(x)) for name, x in ours.items() if name in theirs}
    return [
        name
        for name, labels in shared.items()
        if not labels.isdisjoint(table.columns) and labels != set(entry_labels(theirs[name]))
    ]


def _distance(draws: pd.DataFrame, reference: pd.DataFrame) -> dict[str, float]:
    sd = pd.Series(varying_sd(reference.to_numpy()), reference.columns)
    ratios = (draws.std(ddof=0) / sd).dropna()
    furthest = np.nan if ratios.empty else ratios[np.maximum(ratios, 1 / ratios).idxmax()]
    shift = ((draws.mean() - reference.mean()).abs() / sd).max()
    return {"mean_shift": shift, "sd_ratio": furthest}


def _score_table(
    fits: Mapping[Any, Fitted], scores: dict[Any, Scores], observed: Names, trim: float
) -> pd.DataFrame:
    fields = ["robust_elpd", "robust_se", "elpd", "se", "p", "proper_elpd", "proper_se"]
    rows = ["rank", "robust_elpd", "robust_se", "robust_dse", "elpd", "se", "p", "pareto_k"]
    rows += ["proper_elpd", "proper_dse", "proper_se", "dse"]
    table = pd.DataFrame(np.nan, rows, range(len(fits)))
    scored = {place: scores[key] for place, key in enumerate(fits) if key in scores}
    for place, found in scored.items():
        table.loc[fields, place] = [getattr(found, field) for field in fields]
        if getattr(found, "pareto_k", None) is not None:
            table.loc["pareto_k", place] = float(found.pareto_k.max())
    if others := _on_other_data(fits, scores, observed):
        warnings.warn(
            f"The fits are not ranked, since {quoted(others)} scored other data than "
            f"{next(iter(scores))!r}. Fit them all to the same rows, in the same order.",
            stacklevel=3,
        )
    elif scored:
        tally = next(iter(scored.values())).tally
        held = {place: x.row_elpd.to_numpy().ravel() for place, x in scored.items()}
        proper = {place: x.proper_elpd_i for place, x in scored.items()}
        # With no data to spread outliers over, the plain log score is the proper one.
        proper = proper if np.isfinite(list(proper.values())).all() else held
        plain = [i for i, x in enumerate(fits.values()) if i in scored and x.is_log_loss]
        table.loc["rank"] = _ranks(proper, plain, tally)
        trimmed = {place: tally.trimmed(x, trim)[1] for place, x in held.items()}
        for row, parts in (("robust_dse", trimmed), ("proper_dse", proper), ("dse", held)):
            best = parts[table.loc["rank"].idxmin()]
            table.loc[row, list(parts)] = [tally.se(x - best) for x in parts.values()]
    return table


def _ranks(rows: dict[int, np.ndarray], plain: list[int], tally: Tally) -> pd.Series:
    """Rank by total, but keep each ``plain`` fit ahead of any other that leads it by chance."""
    totals = {place: (tally.total(x), 0.0) for place, x in rows.items()}
    for place in set(rows) - set(plain):
        for other in sorted(plain, key=totals.__getitem__, reverse=True):
            gaps = rows[place] - rows[other]
            if (lead := tally.total(gaps)) >= CLEAR * tally.se(gaps):
                break  # It must not fall behind a fit that it clearly beats.
            if lead >= 0:
                totals[place] = (totals[other][0], -1 / (1 + lead))
    return pd.Series({i: sum(other > x for other in totals.values()) for i, x in totals.items()})


def _on_other_data(
    fits: Mapping[Any, Fitted], scores: dict[Any, Any], observed: Names
) -> list[Any]:
    """Name the scored fits whose rows differ from those of the first, as far as can be told."""
    data = {}
    for key in scores:
        stored = fits[key].groups.get("observed_data", xr.Dataset())
        names = sorted(select(observed, stored, "observed")) if stored else []
        parts = []
        for name in names:
            rows = fits[key].weights(name, len(values := np.atleast_1d(stored[name])))
            parts += [values[rows.index].ravel(), rows.counts]
        data[key] = np.concatenate(parts) if parts else None
    known = next((x for x in data.values() if x is not None), np.zeros(0))
    sizes = [getattr(x, "n_data_points", 0) for x in scores.values()]
    return [
        key
        for (key, values), size in zip(data.items(), sizes, strict=True)
        if size != sizes[0] or not (values is None or np.array_equal(values, known))
    ]
