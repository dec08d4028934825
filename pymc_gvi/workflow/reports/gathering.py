"""Gather all that can be said of a fit, and weigh it up in one verdict."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gvi.api.bambi_models import hides_centring
from pymc_gvi.api.drawing import draw
from pymc_gvi.api.storage import record
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.inference.draw import sandwich
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.judge.likelihood import MOST_ROWS, too_narrow
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.inference.run import refit
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.losses import LogLoss
from pymc_gvi.verdict import Finding, by_harm
from pymc_gvi.workflow.conflict import COLUMNS, CONFLICT, conflict_table
from pymc_gvi.workflow.draws import draw_tables, posterior_of
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.reports.page import MOST_SHOWN, Report, number
from pymc_gvi.workflow.reports.rows import row_tables

NEEDS_MODEL = "Pass model= to gvi.report for this, and any loss or family that holds code."
CENTRED = " Bambi puts its prior on the intercept of centred predictors, which is listed here."
FINDINGS = ["kind", "variable", "size", "message", "remedy"]


def report(idata: ArviZData, model: pm.Model | None = None, **choices: Any) -> Report:
    """Describe a fit on one page: its verdict, estimates, discounted data, priors and spread.

    Parameters
    ----------
    idata
        What :func:`sample` returned.
    model
        The model that was fitted, by default the one in context. Without it, the page has no
        expected values, prior conflict or sandwich.
    **choices
        As in :func:`restore`.

    Returns
    -------
    Report
        Print it, show it in a notebook, or read its tables as data frames.
    """
    saved, attributes = record.read(idata), posterior_of(idata).attrs
    fitted = Fitted(idata, model, **choices)
    fit, thetas = (
        (fitted.fit, fitted.many_thetas()) if fitted.can_be_restored else (None, np.zeros((0, 0)))
    )
    if fit:
        fitted.check_rows()
    discounted, rows = row_tables(fitted, fit, thetas)
    findings = findings_of(idata)
    # What is measured in a fit's sds means nothing if those have collapsed.
    is_sound = not any(x.kind in ("collapse", "unfinished", "time_limit") for x in findings)
    missing = NEEDS_MODEL if fit is None else "The fit failed, so this was not looked at."
    fit = fit if is_sound else None
    conflict = conflict_table(fitted, thetas) if fit else pd.DataFrame(columns=COLUMNS)
    calibration, spread, narrow = _calibration(attributes, fit, thetas)
    if not any(x.scope == "spread" for x in findings):
        findings += narrow
    findings = by_harm([*findings, *_conflicts(conflict)])
    plain = _undiscounted(fit, idata) if fit and len(discounted) else None

    has_rows = "observation_weights" in from_arviz(idata)
    notes = {
        "Estimates": "The posterior mean and sd, and the ends of a 90% interval.",
        "Discounted rows and groups": _discounting(len(discounted), has_rows),
        "What discounting changed": plain and _changed(plain),
        "Predictive check": _predictive(rows),
        "Prior conflict": _conflict_note(fit, conflict) if fit else missing,
        "Calibration": spread or missing,
    }
    unseen = {
        "whether the priors conflict with the data": conflict["conflict"].isna().all(),
        "whether the intervals are wide enough for the scatter of the rows": calibration.empty,
        "which rows were discounted": not has_rows and not saved.is_log_loss,
    }
    return Report(
        _verdict(attributes, findings, [what for what, is_so in unseen.items() if is_so]),
        _estimates(idata),
        discounted,
        conflict,
        calibration,
        {title: note for title, note in notes.items() if note},
        pd.DataFrame(map(asdict, findings), columns=FINDINGS),
        _estimates(plain) if plain else pd.DataFrame(),
        rows,
    )


def _verdict(
    attributes: Mapping, findings: tuple[Finding, ...], unseen: list[str]
) -> tuple[str, ...]:
    how, _, why = str(attributes.get("checked", "none: the fit is older")).partition(": ")
    first = "The fit passed its checks."
    if any(x.scope != "note" for x in findings):
        first = "Do not trust this fit yet."
    elif why:
        first = "Nothing was found against the fit, but it could not be checked."
    checked = (
        f"It was not compared with the posterior: {why}." if why else f"It was checked by {how}."
    )
    return (
        first,
        *("A note: " * (x.scope == "note") + str(x) for x in findings),
        f"The loss was {attributes['loss']}, the divergence {attributes['divergence']} and the "
        f"family {attributes['family']}. {checked}"
        + " The chains' corrected draws are reported."
        * attributes.get("corrected", 0),
        *[f"This page does not tell {', nor '.join(unseen)}."] * bool(unseen),
    )


def _estimates(idata: ArviZData) -> pd.DataFrame:
    draws = draw_tables({"fit": idata}, None)["fit"]
    estimates = pd.DataFrame({"mean": draws.mean(), "sd": draws.std()})
    estimates[["5%", "95%"]] = draws.quantile([0.05, 0.95]).T
    # Short variables come first, so that a thousand group effects cannot hide them.
    variables = estimates.index.str.partition("[").get_level_values(0)
    sizes = variables.map(variables.value_counts())
    return estimates.iloc[np.argsort(sizes > MOST_SHOWN // 3, kind="stable")]


def _undiscounted(fit: Fit, idata: ArviZData) -> ArviZData:
    names = [x.name for x in fit.graph.model.deterministics if x.name in posterior_of(idata)]
    request = fit.request.without_draws().but(
        loss=LogLoss(), draws=500, var_names=names, correct="auto"
    )
    return draw(refit(fit, fit.problem.changed(request), 0, True), np.random.default_rng(0))


def _changed(plain: ArviZData) -> str:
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
    clashes = table[table["conflict"].abs() > CONFLICT].sort_values(
        "conflict", key=abs, ascending=False
    )
    for _, rows in clashes.groupby(lambda x: x.partition("[")[0], sort=False):
        row, name = rows.iloc[0], rows.index[0]
        alone = f", and the data alone say {number(row['data'])}" * bool(np.isfinite(row["data"]))
        message = (
            f"The prior of {name!r} conflicts with the data by {abs(row['conflict']):.1f} sds: "
            f"it is centred on {number(row['prior'])}{alone}."
            + f" So do {len(rows) - 1} more of its entries."
            * (len(rows) > 1)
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
    if reason := sandwich.obstacle(fit):
        return empty, f"The spread was not compared with the sandwich, because {reason}.", ()
    found = sandwich.estimate(fit, thetas, most_rows=MOST_ROWS)
    if not np.any(found.is_quadratic):
        return empty, "The posterior is too far from a Gaussian to compare with the sandwich.", ()
    ratios = sandwich.by_label(fit, found, np.where(found.is_quadratic, found.ratios, np.nan))
    table = ratios.to_frame("sandwich_ratio")
    return table, f"{meaning} Near 1, the intervals are wide enough.", tuple(too_narrow(fit, found))
