"""One page on a fit, for a reader who did not make it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from html import escape
from textwrap import fill

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gvi.bambi_models import hides_centring, in_pymc_terms
from pymc_gvi.checks.doubt import MOST_ROWS, TOO_NARROW
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.fitting.fit import Fit
from pymc_gvi.graph.observation import Observation
from pymc_gvi.objective.data import LOW_WEIGHT
from pymc_gvi.objective.labels import entry_labels
from pymc_gvi.objective.runtime import fit_settings
from pymc_gvi.sampling import sandwich
from pymc_gvi.storage import record
from pymc_gvi.storage.restoring import restore_fit
from pymc_gvi.verdict import Finding
from pymc_gvi.workflow.conflict import COLUMNS, CONFLICT, conflict_table
from pymc_gvi.workflow.draws import draw_tables, own_thetas, posterior_of

#: The rows of a table that are shown. The data frames hold them all.
MOST_SHOWN = 30
NEEDS_MODEL = "Pass model= to gvi.report for this."
CENTRED = " Bambi puts its prior on the intercept of centred predictors, which is listed here."
DISCOUNTED = ["variable", "label", "observed", "expected", "weight"]
FINDINGS = ["kind", "variable", "size", "message", "remedy"]


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What :func:`report` found. It prints as text, and shows as HTML in a notebook.

    Attributes
    ----------
    verdict
        Whether the fit can be trusted, how it was made and checked, and its warnings.
    estimates
        The mean, the sd and a 90% interval of each entry of each variable.
    discounted
        The rows and the groups with a weight under 0.3, the lightest first.
    prior_conflict
        The table of :func:`prior_conflict`.
    calibration
        For each global parameter, its sandwich sd over the sd that the posterior had.
    findings
        All that the checks found, the most harmful first: its kind, the variable that is most
        affected, its size, what was seen and the remedy. Notes that are no warning come last.
    """

    verdict: tuple[str, ...]
    estimates: pd.DataFrame
    discounted: pd.DataFrame
    prior_conflict: pd.DataFrame
    calibration: pd.DataFrame
    _notes: dict[str, str]
    findings: pd.DataFrame

    def __str__(self) -> str:
        parts = ["Verdict", "-------", *(fill(line, 100) for line in self.verdict)]
        for title, note, table in self._sections():
            parts += ["", title, "-" * len(title), fill(note, 100)]
            parts += [table.to_string(float_format=_number, na_rep="")] * (not table.empty)
        return "\n".join(parts)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = ["<h3>Verdict</h3>", *(f"<p>{escape(line)}</p>" for line in self.verdict)]
        for title, note, table in self._sections():
            parts += [f"<h3>{title}</h3>", f"<p>{escape(note)}</p>"]
            parts += [table.to_html(float_format=_number, na_rep="")] * (not table.empty)
        # These classes keep a notebook from reading dollar signs in labels as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def to_html(self) -> str:
        """Return the page as HTML, to save or to send."""
        return self._repr_html_()

    def _sections(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        discounted = self.discounted.set_index(DISCOUNTED[:2])
        tables = self.estimates, discounted, self.prior_conflict, self.calibration
        for (title, note), table in zip(self._notes.items(), tables, strict=True):
            if len(table) > MOST_SHOWN:
                note += f" The first {MOST_SHOWN} of {len(table)} are shown."
            yield title, note, table.head(MOST_SHOWN)


def report(idata: ArviZData, model: pm.Model | None = None) -> Report:
    """Describe a fit on one page: its verdict, estimates, discounted data, priors and spread.

    Parameters
    ----------
    idata
        What :func:`sample` returned.
    model
        The model that was fitted, by default the one in context. Without it, the page has no
        expected values, prior conflict or sandwich.

    Returns
    -------
    Report
        Print it, show it in a notebook, or read its tables as data frames.
    """
    saved, attributes = record.read(idata), posterior_of(idata).attrs
    own, model = in_pymc_terms(idata, model)
    fit = restore_fit(own, model) if model is not None and saved.holds_no_code else None
    thetas = own_thetas(fit, own) if fit else np.zeros((0, 0))
    draws = draw_tables({"fit": idata}, None)["fit"]
    estimates = draws.agg(["mean", "std"]).T.set_axis(["mean", "sd"], axis=1)
    estimates[["5%", "95%"]] = draws.quantile([0.05, 0.95]).T
    # Short variables come first, so that a thousand group effects cannot hide them.
    variables = estimates.index.str.partition("[").get_level_values(0)
    sizes = variables.map(variables.value_counts())
    estimates = estimates.iloc[np.argsort(sizes > MOST_SHOWN // 3, kind="stable")]

    discounted = _discounted(idata, fit, thetas)
    conflict = conflict_table(fit, thetas) if fit else pd.DataFrame(columns=COLUMNS)
    calibration, spread = _calibration(attributes, fit, thetas)
    clashes = ", ".join(conflict.index[conflict["conflict"].abs() > CONFLICT])
    notes = {
        "Estimates": "The posterior mean and sd, and the ends of a 90% interval.",
        "Discounted rows and groups": (
            f"These have a weight under {LOW_WEIGHT}, where 1 counts in full and 0 not at all."
            if len(discounted)
            else f"None has a weight under {LOW_WEIGHT}."
        ),
        "Prior conflict": (
            f"The prior and the data conflict for {clashes or 'no variable'}. A conflict is a gap "
            f"of over {CONFLICT} sds. The first three columns are rough medians, and a blank means "
            "that the prior is flat or the data have no say. A sensitivity is the shift, in sds, "
            "if the prior or the loss counts twice." + CENTRED * hides_centring(fit.graph.model)
            if fit
            else NEEDS_MODEL
        ),
        "Calibration": spread,
    }
    findings = record.findings_of(idata)
    table = pd.DataFrame(map(asdict, findings), columns=FINDINGS)
    verdict = _verdict(attributes, findings)
    return Report(verdict, estimates, discounted, conflict, calibration, notes, table)


def _verdict(attributes: dict, findings: tuple[Finding, ...]) -> tuple[str, ...]:
    how, _, why = str(attributes.get("checked", "none: the fit is older")).partition(": ")
    checked = (
        f"It was not compared with the posterior: {why}." if why else f"It was checked by {how}."
    )
    return (
        "The fit passed its checks." if attributes["converged"] else "Do not trust this fit yet.",
        *("A note: " * (x.scope == "note") + str(x) for x in findings),
        f"The loss was {attributes['loss']}, the divergence {attributes['divergence']} and the "
        f"family {attributes['family']}. {checked}"
        + " The chains' corrected draws are reported."
        * attributes.get("corrected", 0),
    )


@fit_settings()
def _discounted(idata: ArviZData, fit: Fit | None, thetas: np.ndarray) -> pd.DataFrame:
    groups, rows = from_arviz(idata), []
    observations = dict(fit.graph.observations) if fit else {}
    for group in fit.target.groups if fit else ():
        assert group.studies
        observations |= dict.fromkeys(group.keys, group.studies.observations[group.name])
    for name, weights in groups.get("observation_weights", xr.Dataset()).items():
        if not (low := np.flatnonzero(weights.to_numpy().ravel() < LOW_WEIGHT)).size:
            continue
        observation, labels = observations.get(str(name)), entry_labels(weights)
        blank = np.full(weights.shape, np.nan)
        data = observation.data if observation else groups["observed_data"].get(name, blank)
        expected = _expected(observation, thetas) if observation else blank
        data, expected = (np.reshape(np.asarray(x), (weights.size, -1)) for x in (data, expected))
        for i in low:
            label, weight = labels[i][len(str(name)) + 1 : -1], weights.to_numpy().flat[i]
            rows.append((name, label, _cell(data[i]), _cell(expected[i]), weight))
    table = pd.DataFrame(rows, columns=DISCOUNTED)
    return table.sort_values("weight", kind="stable", ignore_index=True)


def _expected(observation: Observation, thetas: np.ndarray) -> np.ndarray:
    """Return the mean of data that are drawn from the fitted likelihood."""
    count = int(np.clip(2e7 // observation.data.size, 50, 500))
    return observation.replicated(thetas[:: -(-len(thetas) // count)]).mean(axis=0)


@fit_settings()
def _calibration(attributes: dict, fit: Fit | None, thetas: np.ndarray) -> tuple[pd.DataFrame, str]:
    empty = pd.DataFrame(columns=["sandwich_ratio"], dtype=float)
    meaning = "The ratio is the sampling sd, by the sandwich formula, over the posterior's sd."
    if "calibrated" in attributes:
        ratios = pd.Series(json.loads(attributes["sandwich_ratios"]), name="sandwich_ratio")
        done = f"The intervals above were calibrated {attributes['calibrated']}."
        return ratios.to_frame(), f"{meaning} {done}"
    if fit is None:
        return empty, NEEDS_MODEL
    if reason := sandwich.obstacle(fit):
        return empty, f"The spread was not compared with the sandwich, because {reason}."
    found = sandwich.estimate(fit, thetas, most_rows=MOST_ROWS)
    ratios = pd.Series(
        found.ratios, list(map(fit.graph.label_at, found.columns)), name="sandwich_ratio"
    )
    wide = ", ".join(ratios.index[ratios > TOO_NARROW])
    advice = f" The intervals of {wide} may be too narrow: pass calibrate=True to gvi.sample."
    return ratios.to_frame(), meaning + advice * bool(wide)


def _cell(values: np.ndarray) -> float | str:
    return float(values[0]) if len(values) == 1 else ", ".join(map(_number, values))


def _number(value: float) -> str:
    return f"{value:.4g}"
