"""Bring the settings of formats 1 and 2 up to format 3."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import xarray as xr

from pymc_gvi.api.storage.findings import classified

OLDEST: dict[str, Any] = {
    "solver": "auto",
    "powers": {},
    "fences": [],
    "modes": [],
    "sample_weight": [],
    "is_automatic": False,
    "checked": "none: the fit was saved before chains checked fits",
}


def migrated(old: dict[str, Any], groups: Mapping[str, xr.Dataset]) -> dict[str, Any]:
    """They kept no request, so it is read off what was decided and drawn."""
    old, posterior = OLDEST | old, groups.get("posterior", xr.Dataset())
    attrs, is_automatic = posterior.attrs, old["is_automatic"]
    is_right = old["checked"].startswith("importance sampling")
    # That is what "auto" would have done.
    was_left = bool(attrs.get("corrected")) == (is_automatic and not is_right)
    calibrated = attrs.get("calibrated", "")
    request: dict[str, Any] = {
        name: old[name] for name in ("loss", "divergence", "potentials", "solver")
    } | {
        "family": "auto" if is_automatic else None,
        "start": {},
        "draws": posterior.sizes.get("draw", 1000),
        "chains": posterior.sizes.get("chain", 4),
        "log_likelihood": "log_likelihood" in groups,
        "resample": bool(attrs.get("resampled")),
        "correct": "auto" if was_left else bool(attrs.get("corrected")),
        "calibrate": "by cluster" if calibrated.startswith("by cluster") else bool(calibrated),
    }
    findings = old["findings"] if "findings" in old else list(map(asdict, classified(old)))
    return old | {
        "request": request,
        "findings": findings,
        "fences": [[*x, None] for x in old["fences"]],
        "model": old["model"] | {"losses": {}},
        "is_survey": False,
        # Each loss was its formula, on the raw scale and on all the rows.
        "is_tailored": False,
        "skips_codes": False,
        "row_anchors": {},
        "far": [],
        # The labels of clusters were not saved, nor the weights in a Bambi model.
        "clusters": [],
        "row_weight": None if old.get("is_weighted") else [],
    }
