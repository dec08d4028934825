"""What was found of a fit, as attributes of its draws and back."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from pymc_gvi.compat import ArviZData
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import at_powers
from pymc_gvi.verdict import Finding, Verdict, by_harm
from pymc_gvi.version import __version__


def attributes(fit: Fit, verdict: Verdict) -> dict[str, str | int | float]:
    """Return the summary for ``idata.posterior.attrs``, given the verdict on the draws."""
    problem = fit.problem
    return {
        "inference_library": "pymc_gvi",
        "inference_library_version": __version__,
        "loss": repr(at_powers(fit.request.loss, fit.target.powers)),
        "divergence": repr(fit.request.divergence),
        "family": problem.family.name,
        "gradient": "score" if problem.by_score else "reparameterization",
        "weights": json.dumps(dict(fit.weights)),
        "powers": json.dumps(fit.target.powers),
        "converged": int(verdict.converged),
        "findings": ",".join(dict.fromkeys(x.kind for x in verdict.faults)),
        "finding_details": json.dumps(encode_findings(verdict), default=float),
        "warnings": "\n".join(verdict.warnings),
        "cautions": "\n".join(map(str, verdict.about("note"))),
        "checked": verdict.checked,
    } | ({} if np.isnan(verdict.pareto_k) else {"pareto_k": verdict.pareto_k})


def findings_of(idata: ArviZData) -> tuple[Finding, ...]:
    """Return what was found of the draws, in order of harm."""
    attrs = idata["posterior"].attrs
    if "finding_details" in attrs:
        return decode_findings(json.loads(attrs["finding_details"]))
    return classified({x: attrs.get(x, "").splitlines() for x in ("warnings", "cautions")})


def encode_findings(verdict: Verdict) -> list[dict[str, Any]]:
    # JSON has no NaN, so a finding with no size is saved without one.
    return [
        {name: x for name, x in asdict(finding).items() if name != "size" or np.isfinite(x)}
        for finding in by_harm(verdict.findings)
    ]


def decode_findings(details: list[dict[str, Any]]) -> tuple[Finding, ...]:
    return tuple(Finding(**x) for x in details)


def classified(saved: Mapping[str, Any]) -> tuple[Finding, ...]:
    """Give kinds to messages that were saved without them, by the lists that they are in."""
    kinds = dict.fromkeys(saved["warnings"], "unclassified")
    lists = {"q_faults": "poor_family", "too_narrow": "too_narrow", "cautions": "neighbours"}
    for name, kind in lists.items():
        kinds |= dict.fromkeys(saved.get(name, ()), kind)
    return tuple(Finding(kind, message) for message, kind in kinds.items())
