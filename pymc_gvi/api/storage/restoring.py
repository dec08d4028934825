"""Rebuild a fit from its ArviZ data and its model."""

from dataclasses import replace

import numpy as np
import pymc as pm
import xarray as xr

from pymc_gvi.api.reading import read_model
from pymc_gvi.api.storage import record
from pymc_gvi.compat import ArviZData, from_arviz
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.labels import labelled
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import DivergenceChoice, LossChoice, check_kinds
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.numerics.solvers.gaussian import Gaussian


def restore_fit(
    idata: ArviZData,
    model: pm.Model | Partitioned | None,
    loss: LossChoice | None = None,
    divergence: DivergenceChoice | None = None,
) -> Fit:
    """Rebuild the fit, and refuse a model or data other than those that were fitted."""
    saved = record.read(idata)
    settings, (graph, partitions) = (
        saved.settings,
        read_model(
            model, None, saved.sample_weight or None, saved.settings.get("is_survey", False)
        ),
    )
    if graph.layout.shapes != settings["model"]["variables"]:
        raise GVIError(
            f"This is another model: the fit has the variables {settings['model']['variables']}, "
            f"and the model has {graph.layout.shapes}. Pass the model that was fitted."
        )
    _check_labels(idata, graph)
    check_kinds({} if loss is None else loss, {} if divergence is None else divergence)
    # The fit may have had a start= because the model's own initial point is invalid.
    graph.start = saved.start
    problem = Problem(
        graph,
        saved.choice("loss", loss),
        saved.choice("divergence", divergence),
        saved.family,
        potentials=settings["potentials"],
        solver=settings.get("solver", "auto"),
        partitions=partitions,
        is_automatic=settings.get("is_automatic", False),
    )
    target = problem.target
    if settings["anchor"] is not None:
        target = target.each(lambda x: x.anchored_at(np.array(settings["anchor"])))
    fences = tuple(Fence(np.array(x), offset) for x, offset in settings.get("fences", ()))
    fit = Fit(
        problem,
        problem.q.params_from(saved.parameters),
        replace(target, fences=fences).weighted(settings["weights"]),
        is_started=True,
        is_sketch=settings.get("is_sketch", False),
        modes=tuple(
            Gaussian.independent(problem.family.pilot, *np.array(x))
            for x in settings.get("modes", ())
        ),
        history=tuple(saved.history),
        verdict=saved.verdict,
    )
    then, now = settings["model"]["densities"], record.fingerprint(fit)["densities"]
    for name in then | now:
        if not np.allclose(then.get(name, np.nan), now.get(name, np.nan), rtol=1e-6, atol=1e-4):
            raise GVIError(
                f"This is another model, or other data: the log density of {name!r} differs from "
                "when the fit was made. Pass the model that was fitted, with its data."
            )
    if not target.groups:
        return fit
    draws = fit.sample(400, np.random.default_rng(0))
    return fit.but(target=fit.target.anchored_at(draws.mean(axis=0), draws.std(axis=0)))


def _check_labels(idata: ArviZData, graph: ModelGraph) -> None:
    """Refuse coords that would put the fitted entries under other names."""
    posterior = from_arviz(idata).get("posterior", xr.Dataset())
    now = labelled(graph.labels, {slot.name: np.zeros(slot.shape) for slot in graph.layout})
    for dim, labels in now.indexes.items():
        saved = posterior.indexes.get(dim, ())
        if len(saved) == len(labels) and list(map(str, saved)) != list(map(str, labels)):
            raise GVIError(
                f"The fit has other labels of {dim!r} than the model, or has them in another "
                "order. Pass the model that was fitted, with its coords."
            )
