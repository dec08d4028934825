"""What the checks found, as values that code can read, and the verdict that they add up to."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import nan
from typing import Literal

from pymc_gvi.errors import ConvergenceWarning

#: What a finding is about: any draws from the fit, or only q's own draws, which chains correct, or
#: only a spread that calibrating replaces. A note is no reason for distrust.
Scope = Literal["fit", "q", "spread", "note"]

#: Every kind of finding with its scope, the most harmful first.
KINDS: dict[str, Scope] = {
    "unfinished": "fit",
    "time_limit": "fit",
    "collapse": "fit",
    "breakdown": "fit",
    "rival": "fit",
    "minority": "fit",
    "lack_of_fit": "fit",
    "wrong_integral": "fit",
    "latent_censoring": "fit",
    "prior_conflict": "fit",
    "unsettled_weight": "fit",
    "large_units": "fit",
    "bounded_divergence": "fit",
    "too_sure": "fit",
    "few_rows": "fit",
    "unclassified": "fit",
    "modes": "q",
    "not_converged": "q",
    "not_mixed": "q",
    "poor_family": "q",
    "outside_support": "q",
    "not_resampled": "q",
    "autocorrelated": "spread",
    "too_narrow": "spread",
    "weak_calibration": "spread",
    "off_centre": "spread",
    "calibrated": "note",
    "far_rows": "note",
    "higher_mode": "note",
    "assumed_censoring": "note",
    "doubted_prior": "note",
    "mode_shares": "note",
    "label_switching": "note",
    "lower_optimum": "note",
    "neighbours": "note",
}


@dataclass(frozen=True)
class Finding:
    """One thing that a check found: what it saw, and what to do about it.

    ``variable`` is the one that is most affected. ``size`` is the figure that the message gives.
    """

    kind: str
    message: str
    remedy: str = ""
    variable: str = ""
    size: float = nan

    @property
    def scope(self) -> Scope:
        return KINDS[self.kind]

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


def by_harm(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda x: list(KINDS).index(x.kind)))


def warn_of_each(findings: Iterable[Finding], stacklevel: int) -> None:
    """Give a ``ConvergenceWarning`` for each but the notes, with the caller's ``stacklevel``."""
    for finding in findings:
        if finding.scope != "note":
            warnings.warn(str(finding), ConvergenceWarning, stacklevel=stacklevel + 1)
        elif finding.kind == "higher_mode":  # The fit is right, but the model may not be.
            warnings.warn(str(finding), stacklevel=stacklevel + 1)


@dataclass(frozen=True)
class Verdict:
    """All that was found, and what was checked.

    Attributes
    ----------
    checked
        How q was compared with the posterior, or ``"none"`` and why.
    is_near, is_right
        Whether importance sampling has shown q to need only a small correction, or none.
    is_broken
        Whether the fit stopped or failed, so that there is nothing to compare.
    """

    findings: tuple[Finding, ...]
    pareto_k: float = nan
    checked: str = "none: the fit did not finish"
    is_near: bool = False
    is_right: bool = False
    is_broken: bool = True

    def about(self, *scopes: Scope) -> tuple[Finding, ...]:
        return by_harm(x for x in self.findings if x.scope in scopes)

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The reasons not to trust the fit."""
        return self.about("fit", "q", "spread")

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(str, self.faults))

    @property
    def converged(self) -> bool:
        return not self.faults

    def revised(self, new: Iterable[Finding], old: Iterable[Finding] = ()) -> "Verdict":
        """Return the verdict with ``new`` findings in the place of ``old`` ones."""
        gone = set(map(str, old))
        return replace(self, findings=(*(x for x in self.findings if str(x) not in gone), *new))
