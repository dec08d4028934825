"""The saved form of a fit: strings and numbers that netCDF can hold, and no pickle.

``docs/saving.md`` describes the format. Earlier formats are brought up to it as they are read.
"""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pymc_gvi.api.bambi_codes import as_given
from pymc_gvi.api.storage.choices import decode, decode_family, encode, encode_family, is_ours
from pymc_gvi.api.storage.findings import decode_findings, encode_findings
from pymc_gvi.api.storage.migration import migrated
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.divergences import Divergence
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families import Family
from pymc_gvi.families.base import BoundFamily
from pymc_gvi.families.family import UsersFamily
from pymc_gvi.inference.draw.calibration import clusters_of
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import at_powers
from pymc_gvi.inference.objective.target import Addend
from pymc_gvi.inference.request import Request, check_kinds, parts_of
from pymc_gvi.losses import Loss
from pymc_gvi.losses.custom import CustomLoss
from pymc_gvi.losses.log import LogLoss
from pymc_gvi.verdict import Verdict

FORMAT_VERSION = 3
#: The fields of a request that JSON holds as they are.
PLAIN = (
    *("gradient", "potentials", "starts", "backend", "solver", "draws", "chains", "var_names"),
    *("log_likelihood", "resample", "correct", "include_transformed"),
)


@dataclass(frozen=True)
class Record:
    """A saved fit. ``settings`` is the decoded JSON."""

    settings: dict[str, Any]
    vectors: Mapping[str, np.ndarray]

    @property
    def verdict(self) -> Verdict:
        pareto_k, checked = self.settings["pareto_k"], self.settings["checked"]
        return Verdict(
            decode_findings(self.settings["findings"]),
            pareto_k=np.nan if pareto_k is None else pareto_k,
            checked=checked,
            is_right=checked.startswith("importance sampling"),
            is_broken=False,
        )

    @property
    def lacking(self) -> list[str]:
        """The choices that hold code, or whose class has not been imported."""
        return [name for name, x in self._rebuilt.items() if x is None]

    @property
    def is_log_loss(self) -> bool:
        loss = self._rebuilt["loss"]
        return all(type(x) is LogLoss for x in parts_of(loss))

    def by_variable(self, kind: str) -> dict[str, np.ndarray]:
        return {name: self.vectors[f"{kind}_{i}"] for i, name in enumerate(self.settings[kind])}

    def request(self, **changes: Any) -> Request:
        """Return what was asked for, with some changes. Those have to include what is lacking."""
        asked, found = dict(self.settings["request"]), self._rebuilt
        if lacking := [name for name in self.lacking if changes.get(name) is None]:
            raise GVIError(
                f"This fit's {lacking[0]}, {self._names(lacking[0])}, holds code that was not "
                f"saved. Import the module that defines it, or pass it again as {lacking[0]}=."
            )
        if isinstance(asked["family"], dict):
            asked["family"] = decode(asked["family"], Family)
        # An earlier format kept only the family that was fitted.
        asked["family"] = asked["family"] or getattr(found["family"], "family", found["family"])
        asked["start"] = {name: np.array(x) for name, x in asked["start"].items()} or None
        if asked["calibrate"] == "by cluster":
            asked["calibrate"] = self.by_variable("clusters")
        asked |= {"loss": found["loss"], "divergence": found["divergence"]}
        asked["sample_weight"] = self.by_variable("sample_weight") or None
        return Request().but(**asked | changes)

    def as_fitted(self, **given: Any) -> tuple[Request, BoundFamily]:
        """Return the request and the family. Choices that are given have to be those fitted."""
        given = {name: x for name, x in given.items() if x is not None}
        check_kinds(given.get("loss", {}), given.get("divergence", {}))
        for name in {"loss", "divergence"} & set(given):
            saved, choice = self.settings[name], given[name]
            choice = at_powers(choice, self.settings["powers"]) if name == "loss" else choice
            if not _is_same(encode(choice), saved):
                raise GVIError(
                    f"The {name} {given[name]!r} is not the one that was fitted, which was saved "
                    f"as {saved}. Pass that one. To change it, restore the fit and pass it as "
                    "family= to a new one."
                )
        request = self.request(**{name: given.get(name) for name in self.lacking})
        family = self._rebuilt["family"] or UsersFamily(given["family"], self.settings["size"])
        return request, family

    @cached_property
    def _rebuilt(self) -> dict[str, Any]:
        asked = self.settings["request"]
        return {
            "loss": decode(asked["loss"], Loss),
            "divergence": decode(asked["divergence"], Divergence),
            "family": decode_family(self.settings, self.vectors["pattern"]),
        }

    def _names(self, choice: str) -> str:
        saved = self.settings[choice]
        parts = [x for _, x in saved] if isinstance(saved, list) else [saved]
        return quoted(x if isinstance(x, str) else x["name"] for x in parts)


def _is_same(one: Any, other: Any) -> bool:
    """The entries of a dict of choices may come in any order."""
    if isinstance(one, list) and isinstance(other, list):
        return sorted(one, key=lambda x: str(x[0])) == sorted(other, key=lambda x: str(x[0]))
    return one == other


def fingerprint(fit: Fit) -> dict[str, Any]:
    """Describe a model by its variables, and by its log densities at two fixed draws.

    A loss that the user wrote is described in the same way, since only its name is saved.
    """
    plain, width = fit.problem.plain, len(fit.problem.family.noise.order)
    full = fit.graph.with_start_state(fit.draw(np.cos(np.outer([1, 2], np.arange(1, width + 1)))))

    def totals(addends: Mapping[str, Addend]) -> dict[str, list[float]]:
        values = {name: x.total(full, False)[0] for name, x in addends.items()}
        return {name: np.nan_to_num(x, posinf=0, neginf=0).tolist() for name, x in values.items()}

    own = {
        name: replace(x.on_sample(None), weight=1.0)
        for name, x in fit.target.data.items()
        if name in plain.data and (isinstance(x.loss, CustomLoss) or not is_ours(type(x.loss)))
    }
    densities = totals({"the prior": plain.prior, **plain.data})
    return {"variables": fit.graph.layout.shapes, "densities": densities, "losses": totals(own)}


def write(fit: Fit) -> xr.Dataset:
    problem, graph, request, verdict = fit.problem, fit.graph, fit.request, fit.verdict
    family, pattern = encode_family(problem.family)
    anchors = (x.observation.anchor for x in fit.target.data.values() if x.observation.anchored)
    clusters = clusters_of(fit) if request.insists_on_calibrating else None
    weights = {n: x.weights for n, x in graph.observations.items() if not x.weights.is_whole}
    scored = fit.target.data.items()
    by_variable = {
        "sample_weight": graph.sample_weight,
        "row_weight": {name: x.filled(x.counts) for name, x in weights.items()},
        "clusters": clusters or {},
        "far": {} if problem.partitions else {n: x.far.index for n, x in scored if x.far},
    }
    started = (graph.layout[name] for name in graph.started)
    asked = {name: getattr(request, name) for name in PLAIN} | {
        "loss": encode(request.loss),
        "divergence": encode(request.divergence),
        "family": _family(request.family),
        "start": {x.value_name: x.read(graph.start[None])[0] for x in started},
        "calibrate": "by cluster" if clusters else request.calibrate,
    }
    settings = family | {
        "request": asked,
        "loss": encode(at_powers(request.loss, fit.target.powers)),
        "divergence": asked["divergence"],
        "weights": dict(fit.weights),
        "powers": fit.target.powers,
        "anchor": next((x.tolist() for x in anchors), None),
        "row_anchors": {n: astuple(x.anchor) for n, x in scored if x.anchor},
        "is_tailored": graph.is_tailored,
        "skips_codes": as_given(graph.bambi) is not graph.bambi,
        "fences": [[x.normal.tolist(), x.offset, x.column] for x in fit.target.fences],
        "modes": [[q.mean.tolist(), q.sd.tolist()] for q in fit.modes],
        "is_sketch": fit.is_sketch,
        "is_survey": graph.is_survey,
        "is_kl": not problem.blocks,
        "kl_weight": request.temperature,
        "findings": encode_findings(verdict),
        "checked": verdict.checked,
        "pareto_k": None if np.isnan(verdict.pareto_k) else verdict.pareto_k,
        "model": fingerprint(fit),
    }
    vectors = {
        "parameters": problem.q.vector(fit.params),
        "pattern": pattern,
        "start": graph.start,
        "history": np.array(fit.history, dtype=float),
    }
    for kind, arrays in by_variable.items():
        settings[kind] = list(arrays)
        vectors |= {f"{kind}_{i}": x for i, x in enumerate(arrays.values())}
    text = json.dumps(
        settings, default=lambda x: dict(x) if isinstance(x, Mapping) else np.asarray(x).tolist()
    )
    return xr.Dataset(
        {name: (f"{name}_index", x) for name, x in vectors.items()},
        attrs={"format_version": FORMAT_VERSION, "settings": text},
    )


def _family(family: Any) -> Any:
    """A user's own family is saved as the one that was fitted."""
    if isinstance(family, Family) and is_ours(type(family)):
        return encode(family)
    return family if isinstance(family, str) else None


def read(idata: ArviZData) -> Record:
    """Read the record of a fit, or refuse if there is none or it is too new."""
    group = (groups := from_arviz(idata)).get("variational")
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
    settings = json.loads(group.attrs["settings"])
    settings = settings if found == FORMAT_VERSION else migrated(settings, groups)
    return Record(settings, {str(name): x.to_numpy() for name, x in group.items()})
