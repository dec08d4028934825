"""Rebuild an approximation from the ArviZ data of its fit."""

from dataclasses import replace

import numpy as np
import pymc as pm

from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError
from pymc_gvi.inference import record
from pymc_gvi.inference.approximation import GVIApproximation
from pymc_gvi.inference.choices import DivergenceChoice, LossChoice, check_kinds
from pymc_gvi.inference.partitioned import Partitioned, read_model
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.state import State


def restore(
    idata: ArviZData,
    model: pm.Model | Partitioned | None = None,
    *,
    loss: LossChoice | None = None,
    divergence: DivergenceChoice | None = None,
) -> GVIApproximation:
    """Rebuild an approximation from the ArviZ data of a fit, for more draws or more fitting.

    Parameters
    ----------
    idata
        What :func:`sample` returned, or what ``arviz.from_netcdf`` read back.
    model
        The model that was fitted, with the same data. By default, the model in context.
    loss, divergence
        Needed only if they hold code, as a ``CustomLoss`` does, which is not saved.

    Returns
    -------
    Approximation
        Pass it as ``family=`` to go on fitting.
    """
    saved = record.read(idata)
    settings, (graph, partitions) = saved.settings, read_model(model)
    variables = [[slot.value_name, list(slot.shape)] for slot in graph.layout]
    if variables != settings["model"]["variables"]:
        raise GVIError(
            f"This is another model: the fit has the variables {settings['model']['variables']}, "
            f"and the model has {variables}. Pass the model that was fitted."
        )
    check_kinds({} if loss is None else loss, {} if divergence is None else divergence)
    # The fit may have had a start= because the model's own initial point is invalid.
    graph.start = saved.start
    problem = Problem(
        graph,
        saved.choice("loss", loss),
        saved.choice("divergence", divergence),
        saved.form,
        potentials=settings["potentials"],
        partitions=partitions,
    )
    if settings["anchor"] is not None:
        problem.data = problem.data.rebuilt(problem.data.losses, np.array(settings["anchor"]))
    params = dict(
        zip(problem.family.shapes, problem.family.unflatten(saved.parameters), strict=True)
    )
    state = State(params, replace(problem.target(), weights=settings["weights"]), is_fitted=True)

    then = settings["model"]["densities"]
    now = record.fingerprint(problem, record.probes(problem, state))["densities"]
    for name in then | now:
        if not np.allclose(then.get(name, np.nan), now.get(name, np.nan), rtol=1e-6, atol=1e-4):
            raise GVIError(
                f"This is another model, or other data: the log density of {name!r} differs from "
                "when the fit was made. Pass the model that was fitted, with its data."
            )
    approx = GVIApproximation(problem, state, int(np.random.default_rng().integers(2**30)))
    approx._verdict, approx.hist = saved.verdict, saved.history
    return approx
