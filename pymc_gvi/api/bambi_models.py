"""Read a Bambi model as a PyMC model, and carry draws between their two conventions.

Bambi fits the intercept of centred predictors and reports that of the raw ones. It also leaves
the standardised group effects, and the likelihood's parameters for each row, out of its draws.
"""

from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Constant, ancestors

from pymc_gvi.api.builders import built_model, is_builder
from pymc_gvi.compat import ArviZData, as_bambi_reports, from_arviz, to_arviz
from pymc_gvi.errors import GVIError

#: A ``pm.Model`` or a ``bambi.Model``. Bambi is not imported, since it is no dependency.
AnyModel: TypeAlias = Any

CENTRED = (
    "This is the PyMC model inside a Bambi model, and its Intercept is that of centred predictors, "
    "while Bambi's draws and its predict use the raw ones. Pass the bambi.Model itself as model=."
)


def is_bambi(model: AnyModel) -> bool:
    return any(x.__module__ == "bambi.models" for x in type(model).__mro__)


def pymc_model(model: AnyModel) -> pm.Model:
    """Return the PyMC model that is meant, which by default is the one in context."""
    if is_bambi(model):
        if tuple(map(int, (found := version("bambi")).split(".")[:2])) < (0, 17):
            raise GVIError(f"This is Bambi {found}, and GVI needs 0.17 or later. Upgrade it.")
        if not model.built:
            model.build()
        return model.backend.model
    if is_builder(model):
        return built_model(model)
    if model is not None and not isinstance(model, pm.Model):
        kind = type(model).__name__
        raise GVIError(f"model must be a pm.Model or a bambi.Model, or a builder, got a {kind}.")
    return pm.modelcontext(model)


def hides_centring(model: pm.Model) -> bool:
    """Say whether Bambi made this model, with predictors that it centred."""
    if not (rows := len(model.coords.get("__obs__") or ())):
        return False
    tables = (x.data for x in ancestors(model.observed_RVs) if isinstance(x, Constant))
    return any(
        np.all(np.abs(x.mean(axis=0)) < 1e-9 * x.std(axis=0))
        for x in tables
        if isinstance(x, np.ndarray) and x.ndim == 2 and len(x) == rows
    )


def reported_names(model: AnyModel) -> list[str]:
    """Return the Deterministics that Bambi's own fit stores."""
    names = (x.name for x in pymc_model(model).deterministics)
    return [name for name in names if "__obs__" not in _dims(model, name)]


def as_reported(model: AnyModel, posterior: xr.Dataset) -> xr.Dataset:
    """Give the PyMC model's draws the intercepts of a Bambi model, and leave them otherwise."""
    return posterior.assign(as_bambi_reports(model, posterior)) if is_bambi(model) else posterior


def in_pymc_terms(idata: ArviZData, model: AnyModel) -> tuple[ArviZData, pm.Model | None]:
    """Return a fit with the draws of the PyMC model's own variables, and that model if any."""
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        return idata, None
    inner, groups = pymc_model(model), from_arviz(idata)
    posterior = groups.get("posterior", xr.Dataset())
    if posterior.attrs.get("modeling_interface") != "bambi":
        return idata, inner
    if not is_bambi(model):
        if hides_centring(inner):
            raise GVIError(CENTRED)
        return idata, inner
    # Reporting the draws once more subtracts from each intercept what has to be added back.
    again = as_bambi_reports(model, posterior)
    own = posterior.assign({name: 2 * posterior[name] - x for name, x in again.items()})
    for effect in inner.deterministics:
        if (offset := f"{effect.name}_offset") in inner.named_vars and offset not in own:
            others = [x for x in inner.unobserved_RVs if x is not effect]
            (scale,) = {x.name for x in ancestors([effect], others) if x in others} - {offset}
            own[offset] = posterior[effect.name] / posterior[scale]
    own = own.assign({x: own[x].transpose("chain", "draw", *_dims(model, x), ...) for x in own})
    own.attrs = posterior.attrs | {"modeling_interface": "pymc"}
    return to_arviz(groups | {"posterior": own}), inner


def _dims(model: AnyModel, name: Any) -> tuple[str, ...]:
    return tuple(pymc_model(model).named_vars_to_dims.get(name, ()))
