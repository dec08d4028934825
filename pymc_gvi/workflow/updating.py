"""Fit again with more data."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState

from pymc_gvi.api.drawing import handed_out, of_the_request, sample_quietly
from pymc_gvi.api.reading import problem_of
from pymc_gvi.api.storage import record
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.workflow.draws import stacked
from pymc_gvi.workflow.fitted import Fitted

#: The sd of the start. The search tries wider ones, and a network needs a narrow one.
START_SD = 1e-4


def update(
    idata: ArviZData,
    model: pm.Model | Partitioned,
    *,
    random_seed: RandomState = None,
    time_limit: float | None = None,
    progressbar: bool = True,
    **options: Any,
) -> ArviZData:
    """Fit a model that has more rows, steps or groups, with an earlier fit's choices and from it.

    The model holds all the data, old and new. The answer is that of a fresh fit, whose search
    begins at the earlier means.

    Parameters
    ----------
    idata
        What :func:`sample` or this function returned.
    model
        The same model on the larger data.
    random_seed, time_limit, progressbar, **options
        Any arguments of :func:`sample`, which override the earlier ones.
    """
    saved = record.read(idata)
    request = saved.request(**of_the_request(options))
    by_row = [x for x in ("sample_weight", "calibrate") if isinstance(getattr(request, x), dict)]
    if not set(by_row) <= set(options):
        raise GVIError(
            "The earlier fit had a weight or a cluster for each row. Pass those of all the rows, "
            "as sample_weight= or calibrate=."
        )
    fitted = Fitted(idata, model)
    if request.start and {"start", "initvals"}.isdisjoint(options):
        earlier = saved.settings["model"]["variables"]
        same = {name for name, shape in fitted.graph.layout.shapes if [name, shape] in earlier}
        request = request.but(start={name: x for name, x in request.start.items() if name in same})

    def begin(model: Any, **choices: Any) -> Fit:
        fit = Fit.first(problem_of(model, request))
        return fit if "start" in choices else _warm(fit, fitted.posterior)

    options |= {"model": model, "random_seed": random_seed, "time_limit": time_limit}
    return handed_out(sample_quietly(options | {"progressbar": progressbar}, begin), model)


def _warm(fit: Fit, posterior: xr.Dataset) -> Fit:
    """Start at the earlier means. A variable that has grown keeps the model's own start."""
    graph = fit.graph
    values = graph.draws(list(graph.free), graph.start[None])
    for name in (x.name for x in graph.layout.continuous if x.name in posterior):
        mean = stacked(posterior[name]).mean(axis=0, keepdims=True)
        if mean.shape == values[name].shape:
            values[name] = mean
    mean = graph.unconstrained(values)[0, : graph.layout.size]
    mean = np.where(np.isfinite(mean), mean, graph.origin)
    start = Gaussian.independent(fit.problem.family.pilot, mean, START_SD)
    return fit.but(point=start, is_warm=True)
