"""A report, as text and as a page of HTML."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from importlib.util import find_spec
from textwrap import fill

import numpy as np
import pandas as pd

from pymc_gvi.times import plain_dates
from pymc_gvi.workflow.reports import figures

#: The rows of a table that are shown. The data frames hold them all.
MOST_SHOWN = 30
STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;color:#222;max-width:52em;margin:2em auto;"
    "padding:0 1em}h2{border-bottom:1px solid #ddd;margin-top:1.6em}img{max-width:100%}"
    "table{display:block;overflow-x:auto;"
    "border-collapse:collapse;border:0;font-size:14px;margin:1em 0}"
    "td,th{border:0;border-bottom:1px solid #eee;padding:.2em .8em;text-align:right}"
    "tbody th{text-align:left;font-weight:400}h2+p.first{font-size:1.25em;font-weight:600}"
)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What :func:`report` found. It prints as text, and shows as HTML in a notebook.

    Attributes
    ----------
    verdict
        Whether the fit can be trusted, each finding, and what was and was not checked.
    estimates
        The mean, the sd and a 90% interval of each entry of each variable.
    discounted
        The rows and the groups with a weight under 0.3, the lightest first. A row has its own
        label, its predictors and its group.
    prior_conflict
        The table of :func:`prior_conflict`.
    calibration
        For each global parameter, its sandwich sd over the sd that the posterior had.
    findings
        All that the checks found, the most harmful first: its kind, the variable that is most
        affected, its size, what was seen and the remedy. Notes that are no warning come last.
    undiscounted
        The ``estimates`` of a fit under the log loss, if this one discounted anything.
    title, model
        The heading, and lines on the rows, the likelihood and the priors.
    """

    verdict: tuple[str, ...]
    estimates: pd.DataFrame
    discounted: pd.DataFrame
    prior_conflict: pd.DataFrame
    calibration: pd.DataFrame
    _notes: dict[str, str]
    findings: pd.DataFrame = field(default_factory=pd.DataFrame)
    undiscounted: pd.DataFrame = field(default_factory=pd.DataFrame)
    _rows: dict[str, pd.DataFrame] = field(default_factory=dict)
    title: str = "Report on a fit"
    model: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [self.title, "=" * len(self.title), *(f"  {x}" for x in self.model[:MOST_SHOWN])]
        parts += ["", "Verdict", "-------", *(fill(line, 100) for line in self.verdict)]
        for title, note, table in self._sections():
            parts += ["", title, "-" * len(title), fill(note, 100)]
            parts += [table.to_string()] * (not table.empty)
        return plain_dates("\n".join(parts))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        first, *others = map(escape, self.verdict)
        parts = [
            f"<h1>{escape(self.title)}</h1>",
            f"<p>{'<br>'.join(map(escape, self.model[:MOST_SHOWN]))}</p>",
            "<h2>Verdict</h2>",
            f'<p class="first">{first}</p>',
            *(f"<p>{x}</p>" for x in others),
        ]
        pictures = self._pictures() if find_spec("matplotlib") else {}
        for title, note, table in self._sections():
            parts += [f"<h2>{title}</h2>", f"<p>{escape(note)}</p>", *pictures.get(title, ())]
            parts += [table.to_html(border=0, index_names=False)] * (not table.empty)
        # These classes keep a notebook from reading dollar signs in labels as mathematics.
        return plain_dates(f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>')

    def to_html(self) -> str:
        """Return one self-contained page, to save or to send. Its pictures need Matplotlib."""
        head = f'<meta charset="utf-8"><title>{escape(self.title)}</title><style>{STYLE}</style>'
        body = self._repr_html_()
        page = f'<!DOCTYPE html><html lang="en"><head>{head}</head><body>{body}</body></html>'
        return page.encode("ascii", "xmlcharrefreplace").decode()

    def _pictures(self) -> dict[str, list[str]]:
        rows = self._rows.items()
        return {
            "Estimates": [figures.forest(self.estimates, self.undiscounted)],
            "Discounted rows and groups": [figures.data(*x) for x in rows],
            "Predictive check": [figures.ranks(name, x) for name, x in rows if "rank" in x],
        }

    def _sections(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        tables = {
            "Estimates": self.estimates,
            "Discounted rows and groups": self.discounted.set_index(["variable", "label"]),
            "What discounting changed": self._changes(),
            "Prior conflict": self.prior_conflict,
            "Calibration": self.calibration,
        }
        for title, note in self._notes.items():
            table = tables.get(title, pd.DataFrame())
            if len(table) > MOST_SHOWN:
                note += f" The first {MOST_SHOWN} of {len(table)} are shown."
            yield title, note, _rounded(table.head(MOST_SHOWN), self.estimates["sd"])

    def _changes(self) -> pd.DataFrame:
        if self.undiscounted.empty:
            return self.undiscounted
        ours, theirs = self.estimates, self.undiscounted.reindex(self.estimates.index)
        table = pd.DataFrame({"this fit": ours["mean"], "with every row": theirs["mean"]})
        table["shift in sds"] = (theirs["mean"] - ours["mean"]) / ours["sd"]
        return table.dropna().sort_values("shift in sds", key=abs, ascending=False)


def number(value: object, sd: float = np.nan) -> str:
    """Round to the second digit of the sd, or else to three. Write out all but the most extreme."""
    if not isinstance(value, float):
        return str(value)
    size = sd * 10 if sd > 1e-12 * abs(value) else abs(value)
    if np.isnan(value) or not 1e-7 < size < 1e15:
        return "" if np.isnan(value) else f"{value:.3g}"
    return f"{value:,.{max(2 - int(np.floor(np.log10(size))), 0)}f}"


def _rounded(table: pd.DataFrame, sds: pd.Series) -> pd.DataFrame:
    """Shares and numbers of sds have no units, and need two decimals only."""
    own = [sds.get(x, np.nan) if isinstance(x, str) else np.nan for x in table.index]
    free = ("weight", "conflict", "sensitivity", "chance_wrong", "ratio", "sds")
    columns = {
        name.replace("_", " "): [f"{x:.2f}".replace("nan", "") for x in column]
        if name.endswith(free) and column.dtype.kind == "f"
        else list(map(number, column, own))
        for name, column in table.items()
    }
    return pd.DataFrame(columns, table.index)
