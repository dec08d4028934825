"""The Gibbs posterior as a PyMC model, so that MCMC can check a fit."""

import warnings
from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.util import RandomState
from pytensor.graph import Variable

from pymc_gvi.api.approximation import GVIApproximation
from pymc_gvi.api.bambi_models import hides_centring, pymc_model
from pymc_gvi.api.opvi import read_fit
from pymc_gvi.api.preparation import Choices, prepare
from pymc_gvi.api.storage.restoring import restore_fit
from pymc_gvi.compat import ArviZData
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.choices import (
    Labels,
    LossChoice,
    at_powers,
    effect_losses,
    losses_by_name,
)
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.execute.rewrites import substitute
from pymc_gvi.verdict import warn_of_each


def gibbs_model(
    loss: LossChoice,
    *,
    model: pm.Model | None = None,
    fit: GVIApproximation | ArviZData | None = None,
    potentials: Labels | None = None,
    random_seed: RandomState = None,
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
    """
    if isinstance(fit, GVIApproximation):
        fitted = read_fit(fit)
    elif fit is not None:
        holds_code = "CustomLoss" in fit.posterior.attrs.get("loss", "")
        fitted = restore_fit(fit, model, loss=loss if holds_code else None)
    else:
        if potentials is None and not isinstance(loss, LogLoss):
            potentials = {potential.name: "prior" for potential in pymc_model(model).potentials}
        choices = Choices(loss, model=model, potentials=potentials, random_seed=random_seed)
        run = prepare(choices, checks="never")
        fitted = run.advance() if run.fit.is_adaptive or run.fit.problem.chooses_power else run.fit
        warn_of_each(fitted.verdict.about("fit") if fitted.is_started else (), stacklevel=2)

    problem, graph, data = fitted.problem, fitted.graph, fitted.data
    if model is not None and pymc_model(model) is not graph.model:
        raise GVIError("fit was made on another model. Pass its own, or leave out model.")
    if effects := effect_losses(graph, loss):
        raise GVIError(
            f"A loss on the groups of {quoted(effects)} is built from the fit, so it has no model "
            "for pm.sample. To check such a fit by chains, use gvi.sample(correct=True)."
        )
    losses = losses_by_name(graph, at_powers(loss, fitted.target.all_powers), problem.labels)
    for name, choice in losses.items():
        if choice.weight == "auto" and choice != data.losses[name]:
            raise GVIError(
                f"fit gave {name!r} the loss {data.losses[name]!r}, so it has no automatic weight "
                f"for {choice!r}. Pass a fit under the same loss, or leave out fit."
            )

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
    if fitted.is_started:
        noise = np.zeros((1, len(problem.family.noise.order)))
        centre = fitted.target.complete(fitted.draw(noise))
        values = graph.draws(list(graph.free), centre, np.random.default_rng(0))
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
        for name, (right, wide) in problem.doubts.items():
            (ratio,) = substitute([pt.softplus(wide - right)], _in_terms_of(graph, copies))
            pm.Potential(f"{name}_doubt", ratio)
        for name, choice in losses.items():
            observation = data.observations[name].anchored_at(data.anchor)
            rows = choice.graphs(observation, pt.constant(np.float64(choice.power)))["loss"]
            inputs = _in_terms_of(graph, copies) | {
                observation.value: pt.constant(observation.data)
            }
            weight = fitted.weights[name] if choice.weight == "auto" else choice.weight
            pm.Potential(
                f"{name}_loss", -weight * observation.scale * substitute([rows], inputs)[0]
            )
    return gibbs


def _in_terms_of(graph: ModelGraph, rvs: Mapping[str, Variable]) -> dict[Variable, Variable]:
    """Map each free variable's graph, and its unconstrained input, to a random variable."""
    replacements = {}
    for name, original in graph.free.items():
        rv, transform = rvs[name], graph.model.rvs_to_transforms[original]
        free = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        replacements[graph.layout[name].input] = getattr(free, "values", free)
        replacements[graph.constrained[name]] = getattr(rv, "values", rv)
    return replacements
