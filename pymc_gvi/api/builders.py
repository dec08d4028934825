"""Hand a fit to a model builder of pymc-marketing or pymc-extras, as if its own ``fit`` had run."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import pymc as pm

from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError


def is_builder(model: Any) -> bool:
    return any(x.__name__ == "ModelBuilder" for x in type(model).__mro__)


def built_model(builder: Any) -> pm.Model:
    if not isinstance(model := getattr(builder, "model", None), pm.Model):
        raise GVIError(
            f"This {type(builder).__name__} has no model yet. Call its build_model with your data."
        )
    return model


def handed_over(builder: Any, idata: ArviZData) -> ArviZData:
    """Run the builder's own ``fit``, which stores what it needs, with these draws for NUTS's."""
    parameters, arguments = signature(builder.fit).parameters, []
    if "X" in parameters:
        # A media-mix model keeps its target beside its other data.
        held = getattr(builder, "xarray_dataset", {})
        y = held["_target"].rename(builder.output_var) if "_target" in held else builder.y
        arguments = [builder.X, y]
    if "method" in parameters:  # pymc-marketing
        return _fit_with(builder, "_fit_mcmc", lambda *_, **__: idata, *arguments, method="mcmc")
    return _fit_with(
        builder, "sample_model", lambda **_: builder.set_idata_attrs(idata), *arguments
    )


def _fit_with(builder: Any, name: str, sampler: Callable, *arguments: Any, **options: Any) -> Any:
    """Fit this one builder with a sampler in the place of its method ``name``."""
    setattr(builder, name, sampler)
    try:
        return builder.fit(*arguments, **options)
    finally:
        delattr(builder, name)
