"""Gather all that can be said of a fit, and weigh it up in one verdict."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gvi.api.bambi_models import hides_centring
from pymc_gvi.api.drawing import draw
from pymc_gvi.api.reading import changed
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.axes import variable_of
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import check_number
from pymc_gvi.graph.labels import entry_labels
from pymc_gvi.inference.draw import calibratable, sandwich
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.judge.likelihood import MOST_ROWS, too_narrow
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inference.run import refit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.losses import LogLoss
from pymc_gvi.verdict import Finding, by_harm
from pymc_gvi.workflow.conflict import COLUMNS, CONFLICT, conflict_table
from pymc_gvi.workflow.draws import Names, distinct, posterior_of, select, stacked, template
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.reports.opening import are_chains, described, of_other_draws
from pymc_gvi.workflow.reports.page import MOST_SHOWN, Report, number
from pymc_gvi.workflow.reports.rows import row_tables

NEEDS_MODEL = "Pass model= to gvi.report for this, and any loss or family that holds code."
CENTRED = " Bambi puts its prior on the intercept of centred predictors, which is listed here."
#: The draws that are summarised at a time, and the most entries that are also given undiscounted.
BLOCK, MOST_COMPARED = 2**22, 5000
FINDINGS = ["kind", "variable", "size", "message", "remedy"]


def report(
    idata: ArviZData,
    model: pm.Model | None = None,
    *,
    var_names: Names = None,
    title: str | None = None,
    prob: float = 0.9,
    **choices: Any,
) -> Report:
    """Describe a fit on one page: its model, verdict, estimates, discounted data and priors.

    Parameters
    ----------
    idata
        A fit by any method, so that MCMC, VI and GVI can be read alike.
    model
        The model that was fitted, by default the one in context. Without it, the page has no
        expected values, prior conflict or sandwich.
    var_names
        The variables to show, all by default. The verdict covers the others too.
    title
        The page's heading.
    prob
        The probability in each estimate's interval.
    **choices
        As in :func:`restore`.

    Returns
    -------
    Report
        Print it, show it in a notebook, or read its tables as data frames.
    """
    check_number("prob", prob, below=1)
    fitted = Fitted(idata, model, **choices)
    attributes, names = fitted.reported.attrs, select(var_names, fitted.reported.data_vars)
    if fitted.can_be_restored and not fitted.saved:
        fitted.check_rows()
    fit = fitted.fit if fitted.can_be_restored else None
    if fit and fitted.saved:
        fitted.check_rows()
    thetas = fitted.many_thetas() if fit else np.zeros((0, 0))
    discounted, rows = row_tables(fitted, fit, thetas)
    findings = findings_of(idata) if fitted.saved else tuple(of_other_draws(fitted))
    # What is measured in a fit's sds means nothing if those have collapsed.
    is_sound = not any(x.kind in ("collapse", "unfinished", "time_limit") for x in findings)
    missing = NEEDS_MODEL if fit is None else "The fit failed, so this was not looked at."
    fit = fit if is_sound else None
    conflict = conflict_table(fitted, thetas) if fit else pd.DataFrame(columns=COLUMNS)
    calibration, spread, narrow = _calibration(attributes, fit, thetas)
    if not any(x.scope == "spread" for x in findings):
        findings += narrow
    findings = by_harm([*findings, *_conflicts(conflict)])
    plain = _undiscounted(fit, fitted.reported, names) if fit and len(discounted) else None

    has_rows = "observation_weights" in fitted.groups or not fitted.saved
    notes = {
        "Estimates": f"The posterior mean and sd, and the ends of a {100 * prob:g}% interval.",
        "Discounted rows and groups": _discounting(len(discounted), has_rows),
        "What discounting changed": plain and _changes_note(plain),
        "Predictive check": _predictive(rows),
        "Prior conflict": _conflict_note(fit, conflict) if fit else missing,
        "Calibration": spread or missing,
    }
    unseen = {
        "whether the priors conflict with the data": conflict["conflict"].isna().all(),
        "whether the intervals are wide enough for the scatter of the rows": calibration.empty,
        "which rows were discounted": not has_rows and not fitted.is_log_loss,
    }

    def chosen(table: pd.DataFrame) -> pd.DataFrame:
        is_shown = [var_names is None or variable_of(x) in names for x in table.index]
        return table.loc[is_shown]

    return Report(
        _verdict(fitted, findings, [what for what, is_so in unseen.items() if is_so]),
        _estimates(fitted.reported, names, prob),
        discounted,
        chosen(conflict),
        chosen(calibration),
        {title: note for title, note in notes.items() if note},
        pd.DataFrame(map(asdict, findings), columns=FINDINGS),
        _estimates(posterior_of(plain), names, prob) if plain else pd.DataFrame(),
        rows,
        title or "Report on a fit",
        described(fitted),
    )


def _verdict(fitted: Fitted, findings: tuple[Finding, ...], unseen: list[str]) -> tuple[str, ...]:
    attributes, method = fitted.reported.attrs, "These draws are from another method than GVI."
    if fitted.saved:
        how, _, why = str(attributes.get("checked", "none: the fit is older")).partition(": ")
        method = (
            f"The loss was {attributes['loss']}, the divergence {attributes['divergence']} and the "
            f"family {attributes['family']}."
        )
    else:
        how = "R-hat, effective draws and divergences"
        why = "" if are_chains(fitted) else "its draws are no chains"
    first = "The fit passed its checks."
    if any(x.scope != "note" for x in findings):
        first = "Do not trust this fit yet."
    elif why:
        first = "Nothing was found against the fit, but it could not be checked."
    method += (
        f" It was not compared with the posterior: {why}." if why else f" It was checked by {how}."
    )
    if attributes.get("corrected"):
        method += " The chains' corrected draws are reported."
    said = [f"A note: {x}" if x.scope == "note" else str(x) for x in findings]
    gaps = [f"This page does not tell {', nor '.join(unseen)}."] if unseen else []
    return first, *said, method, *gaps


def _estimates(posterior: xr.Dataset, names: list[str], prob: float) -> pd.DataFrame:
    """Short variables come first, so that a thousand group effects cannot hide them."""
    levels, parts, labels = [(1 - prob) / 2, (1 + prob) / 2], [np.zeros((4, 0))], list[str]()
    variables = (posterior[name] for name in names if name in posterior)
    for variable in sorted(variables, key=lambda x: template(x).size > MOST_SHOWN // 3):
        draws, labels = stacked(variable), labels + entry_labels(variable)
        for block in np.array_split(draws.reshape(len(draws), -1), draws.size // BLOCK + 1, axis=1):
            block = block.T.astype(float, order="C")
            ends = np.quantile(block, levels, axis=1, overwrite_input=True)
            parts.append(np.vstack([block.mean(axis=1), block.std(axis=1, ddof=1), *ends]))
    columns = ["mean", "sd", *(f"{100 * x:.4g}%" for x in levels)]
    return pd.DataFrame(np.hstack(parts).T, distinct(labels), columns)


def _undiscounted(fit: Fit, posterior: xr.Dataset, shown: list[str]) -> ArviZData:
    names = [x.name for x in fit.graph.model.deterministics if x.name in shown]
    names = [name for name in names if template(posterior[name]).size <= MOST_COMPARED]
    request = fit.request.without_draws().but(loss=LogLoss())
    request = request.but(draws=500, var_names=names, correct="auto")
    return draw(refit(fit, changed(fit.problem, request), 0, True), np.random.default_rng(0))


def _changes_note(plain: ArviZData) -> str:
    caveat = " That fit did not pass its own checks." * (not posterior_of(plain).attrs["converged"])
    return f"The means beside those of an ordinary fit, in which every row counts in full.{caveat}"


def _discounting(count: int, has_rows: bool) -> str:
    if not has_rows:
        return "This fit holds no weights of rows, as a partitioned one does not."
    if not count:
        return f"None has a weight under {LOW_WEIGHT}."
    return f"These have a weight under {LOW_WEIGHT}, where 1 counts in full and 0 not at all."


def _predictive(rows: dict[str, pd.DataFrame]) -> str:
    ranks = {name: x["rank"][x["weight"] >= LOW_WEIGHT] for name, x in rows.items() if "rank" in x}
    shares = [f"{x.between(0.05, 0.95).mean():.0%} for {name!r}" for name, x in ranks.items()]
    return (
        "If the model is right for the rows that count, they fall evenly among its predictions, "
        f"and about 90% lie within their own 90% intervals. That share is {', '.join(shares)}."
    ) * bool(shares)


def _conflicts(table: pd.DataFrame) -> Iterator[Finding]:
    """Yield the worst entry of each variable whose prior is in conflict."""
    ranked = table.sort_values("conflict", key=abs, ascending=False)
    for _, rows in ranked[ranked["conflict"].abs() > CONFLICT].groupby(variable_of, sort=False):
        row, name = rows.iloc[0], rows.index[0]
        alone = f", and the data alone say {number(row['data'])}" * bool(np.isfinite(row["data"]))
        others = f" So do {len(rows) - 1} more of its entries." if len(rows) > 1 else ""
        message = (
            f"The prior of {name!r} conflicts with the data by {abs(row['conflict']):.1f} sds: "
            f"it is centred on {number(row['prior'])}{alone}.{others}"
        )
        if np.isfinite(chance := row.get("chance_wrong", np.nan)):
            remedy = f"It was doubted, and the chance that it is wrong is {chance:.0%}."
            yield Finding("doubted_prior", message, remedy, name, abs(row["conflict"]))
        else:
            remedy = "Check that prior, or let it give way with divergence=gvi.Doubt()."
            yield Finding("prior_conflict", message, remedy, name, abs(row["conflict"]))


def _conflict_note(fit: Fit, table: pd.DataFrame) -> str:
    clashes = ", ".join(table.index[table["conflict"].abs() > CONFLICT])
    return (
        f"The prior and the data conflict for {clashes or 'no variable that is listed'}. A "
        f"conflict is a gap of over {CONFLICT} sds between the prior's median and what the data "
        "alone say. A blank means that the prior is flat or the data have no say. A sensitivity "
        "is the shift, in sds, if the prior or the loss counts twice."
        + " The last column is the chance that a doubted prior is wrong." * bool(fit.problem.doubts)
        + CENTRED * hides_centring(fit.graph.model)
    )


@fit_settings()
def _calibration(
    attributes: Mapping, fit: Fit | None, thetas: np.ndarray
) -> tuple[pd.DataFrame, str, tuple[Finding, ...]]:
    empty = pd.DataFrame(columns=["sandwich_ratio"], dtype=float)
    meaning = "The ratio is the sampling sd, by the sandwich formula, over the posterior's sd."
    if "calibrated" in attributes:
        ratios = pd.Series(json.loads(attributes["sandwich_ratios"]), name="sandwich_ratio")
        done = f"The intervals above were calibrated {attributes['calibrated']}."
        return ratios.to_frame(), f"{meaning} {done}", ()
    if fit is None:
        return empty, "", ()
    if reason := calibratable.obstacle(fit):
        return empty, f"The spread was not compared with the sandwich, because {reason}.", ()
    found = sandwich.estimate(fit, thetas, most_rows=MOST_ROWS)
    if not np.any(found.is_quadratic):
        return empty, "The posterior is too far from a Gaussian to compare with the sandwich.", ()
    ratios = sandwich.by_label(fit, found, np.where(found.is_quadratic, found.ratios, np.nan))
    table = ratios.to_frame("sandwich_ratio")
    return table, f"{meaning} Near 1, the intervals are wide enough.", tuple(too_narrow(fit, found))
