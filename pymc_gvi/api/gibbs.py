"""The Gibbs posterior as a PyMC model, so that MCMC can check a fit."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.util import RandomState
from pytensor.graph import Variable

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.bambi_codes import as_given
from pymc_gvi.api.bambi_models import hides_centring, pymc_model
from pymc_gvi.api.opvi import read_fit
from pymc_gvi.api.reading import problem_of
from pymc_gvi.api.storage import record
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.choices import effect_losses, losses_by_name
from pymc_gvi.inference.objective.partitioned import Partitioned
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.request import Labels, LossChoice, Request
from pymc_gvi.inference.run import solved
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.execute.rewrites import substitute
from pymc_gvi.numerics.execute.tabulated import untabulated
from pymc_gvi.verdict import warn_of_each


def gibbs_model(
    loss: LossChoice,
    *,
    model: pm.Model | None = None,
    fit: GVIApproximation | ArviZData | None = None,
    potentials: Labels | None = None,
    random_seed: RandomState = None,
    **choices: Any,
) -> pm.Model:
    """Return a model whose posterior is the prior times ``exp(-w * sum of losses)``.

    That is what GVI approximates under KL, so ``pm.sample`` on it checks a fit. A robust loss is
    flat far from the data, so where there is a fit, the new model's initial point is its mean.

    Parameters
    ----------
    loss
        As in :class:`GVI`.
    model
        By default, the model in context, or that of ``fit``. It is left unchanged.
    fit
        An approximation or ArviZ data, fitted under ``loss``, that supplies automatic weights.
        An approximation also supplies the data, as they were when it was fitted. Without a fit, one
        is made now if it is needed.
    potentials
        As in :class:`GVI`. They matter only under a ``LogLoss`` with a weight.
    random_seed
        For the fit that is made now.
    **choices
        For that fit too, such as ``sample_weight``. With ArviZ data, as in :func:`restore`.
    """
    if isinstance(fit, GVIApproximation):
        fitted = read_fit(fit)
    elif fit is not None:
        lacking = {"loss": loss} if "loss" in record.read(fit).lacking else {}
        fitted = restore_fit(fit, model, **lacking | choices)
    else:
        if isinstance(model, Partitioned):
            raise GVIError("A Partitioned model is not in memory. Use a model of a subsample.")
        if potentials is None and not isinstance(loss, LogLoss):
            potentials = {potential.name: "prior" for potential in pymc_model(model).potentials}
        fitted = Fit.first(problem_of(model, Request(loss, potentials=potentials).but(**choices)))
        if fitted.is_adaptive or fitted.request.chooses_power:
            fitted = solved(fitted, random_seed)
            warn_of_each(fitted.verdict.about("fit"), stacklevel=2)
    problem, graph = fitted.problem, fitted.graph
    is_own = model is None or as_given(model) is as_given(graph.bambi)
    if not is_own and pymc_model(model) is not graph.model:
        raise GVIError("fit was made on another model. Pass its own, or leave out model.")
    target = _under(fitted, loss)
    source = graph.model
    if hides_centring(source):
        warnings.warn(
            "In this model, as inside Bambi, the Intercept is that of centred predictors. To "
            "compare with Bambi's draws, subtract each slope times the mean of its predictor.",
            stacklevel=2,
        )
    parts = [*source.free_RVs, *source.deterministics, *source.potentials]
    copies = dict(zip((x.name for x in parts), graph.detach(parts), strict=True))
    initial = dict(source.rvs_to_initial_values)
    if fitted.is_located:
        values = graph.draws(list(graph.free), fitted.centre)
        initial |= {source[name]: value[0] for name, value in values.items()}

    with pm.Model(model=None) as gibbs:
        for dim, labels in source.coords.items():
            gibbs.add_coord(dim, labels, length=int(graph.data_of(source.dim_lengths[dim])))
        for rv in source.free_RVs:
            gibbs.register_rv(
                copies[rv.name],
                rv.name,
                dims=source.named_vars_to_dims.get(rv.name),
                default_transform=source.rvs_to_transforms[rv],
                initval=initial[rv],
            )
        for x in source.deterministics:
            pm.Deterministic(x.name, copies[x.name], dims=source.named_vars_to_dims.get(x.name))
        for name, label in problem.labels.items():
            if label == "prior":
                pm.Potential(name, copies[name])
        inputs = _in_terms_of(graph, copies)
        for name, (right, wide) in problem.doubts.items():
            (ratio,) = substitute([pt.softplus(wide - right)], inputs)
            pm.Potential(f"{name}_doubt", ratio)
        flat = pt.concatenate([inputs[x.input].ravel().astype("float64") for x in graph.layout])
        for name, addend in target.addends.items():
            energy = addend.graph(flat[: graph.layout.size], flat[graph.layout.size :])
            pm.Potential(name, -untabulated([energy])[0])
    return gibbs


def _under(fit: Fit, loss: LossChoice) -> Target:
    """Return the fit's energy on all its rows, with any loss of a fixed weight put in."""
    graph, target = fit.graph, replace(fit.target, data=fit.data).on_samples({})
    wanted = losses_by_name(graph, loss, fit.problem.labels) | effect_losses(graph, loss)
    for name, own in target.losses.items():
        if (choice := wanted.get(name)) in (own, fit.problem.target.losses[name]):
            continue
        if choice is not None and choice.chooses_power and choice.at_power(own.power) == own:
            continue
        if choice is None or choice.weight == "auto" or name not in graph.scorable:
            raise GVIError(
                f"fit gave {name!r} the loss {own!r}, so it has no automatic weight "
                f"for {choice!r}. Pass a fit under the same loss, or leave out fit."
            )
        target = replace(target.with_data([target.data[name].under(choice).bounded()]), fences=())
    return target


def _in_terms_of(graph: ModelGraph, rvs: Mapping[str, Variable]) -> dict[Variable, Variable]:
    """Map each free variable's graph, and its unconstrained input, to a random variable."""
    replacements = {}
    for name, original in graph.free.items():
        rv, transform = rvs[name], graph.model.rvs_to_transforms[original]
        free = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        replacements[graph.layout[name].input] = getattr(free, "values", free)
        replacements[graph.constrained[name]] = getattr(rv, "values", rv)
    return replacements
