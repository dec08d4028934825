"""The saved form of a fit: strings and numbers that netCDF can hold, and no pickle.

The ``variational`` group has the vectors ``parameters``, ``pattern``, ``start`` and ``history``,
and the attributes ``format_version`` and ``settings``. The last is JSON. ``pattern`` holds the
family's integer fields. Format 1 had no others; format 2 keeps them in ``settings["options"]``.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import xarray as xr

from pymc_gvi import divergences, losses
from pymc_gvi.api.storage import families
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError
from pymc_gvi.families.base import BoundFamily
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import at_powers
from pymc_gvi.verdict import Finding, Verdict, by_harm
from pymc_gvi.version import __version__

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Record:
    """A saved fit. ``settings`` is the decoded JSON."""

    settings: dict[str, Any]
    pattern: np.ndarray
    parameters: np.ndarray
    start: np.ndarray
    history: np.ndarray
    sample_weight: dict[str, np.ndarray]

    @property
    def family(self) -> BoundFamily:
        return families.decode(self.settings, self.pattern)

    @property
    def verdict(self) -> Verdict:
        settings = self.settings
        return Verdict(
            _findings(settings["findings"]) if "findings" in settings else _classified(settings),
            pareto_k=np.nan if settings["pareto_k"] is None else settings["pareto_k"],
            checked=settings.get("checked", "none: the fit was saved before chains checked fits"),
            is_right=settings.get("checked", "").startswith("importance sampling"),
            is_broken=False,
        )

    @property
    def holds_no_code(self) -> bool:
        """Whether the loss and the divergence can be rebuilt from the record alone."""
        return all(
            part["options"] is not None and part["name"] in module.__all__
            for name, module in (("loss", losses), ("divergence", divergences))
            for part in _parts(self.settings[name])
        )

    @property
    def is_log_loss(self) -> bool:
        """Whether every observed variable had the log loss, under any weight for all rows."""
        return not self.settings.get("is_weighted") and all(
            part["name"] == "LogLoss" for part in _parts(self.settings["loss"])
        )

    def choice(self, name: str, given: Any = None) -> Any:
        """Rebuild the ``"loss"`` or the ``"divergence"``, or check the one that is given."""
        saved = self.settings[name]
        if given is None:
            return _decode(saved, losses if name == "loss" else divergences)
        if name == "loss":
            given = at_powers(given, self.settings.get("powers", {}))
        found = _encode(given)
        if isinstance(found, list) and isinstance(saved, list):
            found, saved = (sorted(x, key=lambda pair: str(pair[0])) for x in (found, saved))
        if found != saved:
            raise GVIError(
                f"The {name} {given!r} is not the one that was fitted, which was saved as {saved}. "
                "Pass that one. To change it, restore the fit and pass it as family= to a new one."
            )
        return given


def attributes(fit: Fit, verdict: Verdict) -> dict[str, str | int | float]:
    """Return the summary for ``idata.posterior.attrs``, given the verdict on the draws."""
    problem = fit.problem
    return {
        "inference_library": "pymc_gvi",
        "inference_library_version": __version__,
        "loss": repr(problem.loss),
        "divergence": repr(problem.divergence),
        "family": problem.family.name,
        "gradient": "score" if problem.by_score else "reparameterization",
        "weights": json.dumps(dict(fit.weights)),
        "powers": json.dumps(fit.target.powers),
        "converged": int(verdict.converged),
        "findings": ",".join(dict.fromkeys(x.kind for x in verdict.doubts)),
        "finding_details": json.dumps(_details(verdict), default=float),
        "warnings": "\n".join(verdict.warnings),
        "cautions": "\n".join(map(str, verdict.about("note"))),
        "checked": verdict.checked,
    } | ({} if np.isnan(verdict.pareto_k) else {"pareto_k": verdict.pareto_k})


def findings_of(idata: ArviZData) -> tuple[Finding, ...]:
    """Return what was found of the draws, in order of harm."""
    attrs = idata["posterior"].attrs
    if "finding_details" in attrs:
        return _findings(json.loads(attrs["finding_details"]))
    return _classified({x: attrs.get(x, "").splitlines() for x in ("warnings", "cautions")})


def _details(verdict: Verdict) -> list[dict[str, Any]]:
    # JSON has no NaN, so a finding with no size is saved without one.
    return [
        {name: x for name, x in asdict(finding).items() if name != "size" or np.isfinite(x)}
        for finding in by_harm(verdict.findings)
    ]


def _findings(details: list[dict[str, Any]]) -> tuple[Finding, ...]:
    return tuple(Finding(**x) for x in details)


def _classified(saved: Mapping[str, Any]) -> tuple[Finding, ...]:
    """Give kinds to messages that were saved without them, by the lists that they are in."""
    kinds = dict.fromkeys(saved["warnings"], "unclassified")
    lists = {"q_faults": "poor_family", "too_narrow": "too_narrow", "cautions": "neighbours"}
    for name, kind in lists.items():
        kinds |= dict.fromkeys(saved.get(name, ()), kind)
    return tuple(Finding(kind, message) for message, kind in kinds.items())


def fingerprint(fit: Fit) -> dict[str, Any]:
    """Describe a model by its variables, and by its log densities at two fixed draws."""
    plain, width = fit.problem.plain, len(fit.problem.family.noise.order)
    full = fit.graph.with_start_state(fit.draw(np.cos(np.outer([1, 2], np.arange(1, width + 1)))))
    totals = {"the prior": plain.prior.total(full, gradient=False)[0]}
    totals |= {name: x.total(full, False)[0] for name, x in plain.data.items()}
    return {
        "variables": fit.graph.layout.shapes,
        "densities": {n: np.nan_to_num(x, posinf=0, neginf=0).tolist() for n, x in totals.items()},
    }


def write(fit: Fit) -> xr.Dataset:
    problem, verdict = fit.problem, fit.verdict
    anchors = (x.observation.anchor for x in fit.target.data.values() if x.observation.anchored)
    family, pattern = families.encode(problem.family)
    settings = family | {
        "loss": _encode(problem.loss),
        "divergence": _encode(problem.divergence),
        "potentials": dict(problem.potentials or {}),
        "solver": problem.solver,
        "weights": dict(fit.weights),
        "powers": fit.target.powers,
        "anchor": next((x.tolist() for x in anchors), None),
        "fences": [[x.normal.tolist(), x.offset] for x in fit.target.fences],
        "modes": [[q.mean.tolist(), q.sd.tolist()] for q in fit.modes],
        "is_sketch": fit.is_sketch,
        "is_weighted": any(not x.weights.is_even for x in fit.graph.observations.values()),
        "sample_weight": list(fit.graph.sample_weight),
        "is_survey": fit.graph.is_survey,
        "is_kl": not problem.blocks,
        "kl_weight": problem.temperature,
        "is_automatic": problem.is_automatic,
        "warnings": list(verdict.warnings),
        "findings": _details(verdict),
        "checked": verdict.checked,
        "pareto_k": None if np.isnan(verdict.pareto_k) else verdict.pareto_k,
        "model": fingerprint(fit),
    }
    vectors = {
        "parameters": problem.q.vector(fit.params),
        "pattern": pattern,
        "start": fit.graph.start,
        "history": np.array(fit.history, dtype=float),
    }
    vectors |= {f"sample_weight_{i}": x for i, x in enumerate(fit.graph.sample_weight.values())}
    return xr.Dataset(
        {name: (f"{name}_index", x) for name, x in vectors.items()},
        attrs={"format_version": FORMAT_VERSION, "settings": json.dumps(settings, default=float)},
    )


def read(idata: ArviZData) -> Record:
    """Read the record of a fit, or refuse if there is none or it is too new."""
    group = from_arviz(idata).get("variational")
    if group is None or "format_version" not in group.attrs:
        raise GVIError(
            "This ArviZ data has no 'variational' group, so it did not come whole from gvi.sample. "
            "Pass what gvi.sample returned, or what arviz.from_netcdf read back."
        )
    if (found := int(group.attrs["format_version"])) > FORMAT_VERSION:
        raise GVIError(
            f"This fit was saved in format {found}, and this pymc_gvi reads up to format "
            f"{FORMAT_VERSION}. Upgrade pymc_gvi."
        )
    pattern, parameters, start, history = (
        group[x].to_numpy() for x in ("pattern", "parameters", "start", "history")
    )
    settings = json.loads(group.attrs["settings"])
    names = enumerate(settings.get("sample_weight", ()))
    return Record(
        settings,
        pattern,
        parameters,
        start,
        history,
        {x: group[f"sample_weight_{i}"].to_numpy() for i, x in names},
    )


def _encode(choice: Any) -> Any:
    if isinstance(choice, Mapping):
        return [[_key(key), _encode(value)] for key, value in choice.items()]
    options = {x.name: getattr(choice, x.name) for x in fields(choice)}
    is_plain = all(isinstance(x, str | int | float | np.number) for x in options.values())
    return {"name": type(choice).__name__, "options": options if is_plain else None}


def _parts(saved: Any) -> list[dict[str, Any]]:
    return [part for _, part in saved] if isinstance(saved, list) else [saved]


def _key(key: Any) -> str | list:
    return [_key(x) for x in key] if isinstance(key, tuple) else getattr(key, "name", key)


def _decode(saved: Any, module: Any) -> Any:
    if isinstance(saved, list):
        return {k if isinstance(k, str) else tuple(k): _decode(x, module) for k, x in saved}
    if saved["options"] is None or saved["name"] not in module.__all__:
        argument = "loss" if module is losses else "divergence"
        raise GVIError(
            f"This fit used a {saved['name']}, which holds code and so was not saved. "
            f"Pass it again: gvi.restore(idata, model, {argument}=...)."
        )
    return getattr(module, saved["name"])(**saved["options"])
