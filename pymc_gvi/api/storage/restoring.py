"""Rebuild a fit from its ArviZ data and its model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_gvi.api.reading import read_model
from pymc_gvi.api.storage import record
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.observation import FarRows
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.anchor import Anchor
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.numerics.solvers.gaussian import Gaussian

EARLIER_FACTORY = (
    " To build a factory's model as version 0.3 did, pass skip_codes=False, and to "
    "logistic_regression also standardize_binary=True."
)


@fit_settings()
def restore_fit(idata: ArviZData, model: Any, **choices: Any) -> Fit:
    """Rebuild the fit, and refuse a model or data other than those that were fitted."""
    saved = record.read(idata)
    (request, family), settings = saved.as_fitted(**choices), saved.settings
    order = [name for name, _ in settings["model"]["variables"]]
    as_read = request.but(calibrate=settings["is_survey"])
    graph, partitions = read_model(model, as_read, settings["skips_codes"], order)
    graph.is_tailored, far = settings["is_tailored"], saved.by_variable("far")
    graph.far = {x.name: FarRows(far.get(x.name, np.arange(0))) for x in graph.observed}
    if graph.layout.shapes != settings["model"]["variables"]:
        raise GVIError(
            f"This is another model: the fit has the variables {settings['model']['variables']}, "
            f"and the model has {graph.layout.shapes}. Pass the model that was fitted."
        )
    check_labels(from_arviz(idata).get("posterior", xr.Dataset()), graph)
    graph.start = saved.vectors["start"]  # which a model with a random initial point needs
    problem = Problem.of(graph, request, partitions, family)
    fences = (Fence(np.array(x), offset, column=column) for x, offset, column in settings["fences"])
    target = problem.target.at_powers(settings["powers"]).weighted(settings["weights"])
    if settings["anchor"] is not None:
        target = target.each(lambda x: x.anchored_at(np.array(settings["anchor"])))
    for name, (theta, *rest) in settings["row_anchors"].items():
        target = target.with_data([target.data[name].held_at(Anchor(tuple(theta), *rest))])
    fit = Fit(
        problem,
        problem.q.params_from(saved.vectors["parameters"]),
        replace(target, fences=tuple(fences)),
        is_located=True,
        is_sketch=settings.get("is_sketch", False),
        modes=tuple(Gaussian.independent(family.pilot, *np.array(x)) for x in settings["modes"]),
        history=tuple(saved.vectors["history"]),
        verdict=saved.verdict,
    )
    then, now = settings["model"], record.fingerprint(fit)
    if name := _differing(then["densities"], now["densities"]):
        is_earlier_factory = "X" in graph.model.named_vars and not graph.is_tailored
        raise GVIError(
            f"This is another model, or other data: the log density of {name!r} differs from "
            "when the fit was made. Pass the model that was fitted, with its data."
            + (EARLIER_FACTORY if is_earlier_factory else "")
        )
    if name := _differing(then["losses"], now["losses"]):
        raise GVIError(f"The loss of {name!r} has other code than was fitted. Pass the same loss=.")
    if not target.groups:
        return fit
    draws = fit.sample(400, np.random.default_rng(0))
    return fit.but(target=fit.target.anchored_at(draws.mean(axis=0), draws.std(axis=0)))


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Name a total that has changed. With none saved, there is nothing to hold them to."""
    for name in {**then, **now} if then else ():
        if not np.allclose(then.get(name, np.nan), now.get(name, np.nan), rtol=1e-6, atol=1e-4):
            return name
    return None


def check_labels(posterior: xr.Dataset, graph: ModelGraph) -> None:
    """Refuse coords that would put the fitted entries under other names."""
    now = labelled(graph.labels, {slot.name: np.zeros(slot.shape) for slot in graph.layout})
    for dim, labels in now.indexes.items():
        saved = posterior.indexes.get(dim, ())
        if len(saved) == len(labels) and list(map(str, saved)) != list(map(str, labels)):
            raise GVIError(
                f"The fit has other labels of {dim!r} than the model, or has them in another "
                "order. Pass the model that was fitted, with its coords."
            )
