"""Read an observed variable as rows, each with a distribution, a log density and a count."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable, get_scaling
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.censoring import imputed_limits, lacks_limits
from pymc_gvi.graph.discrete import support_of
from pymc_gvi.graph.distributions import CUSTOM, as_distribution, base_of, is_distribution, kind
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.snapshot import Snapshot, minibatches, not_random
from pymc_gvi.graph.steps import as_series
from pymc_gvi.numerics.execute.inspection import by_value, depends_on, is_elementwise
from pymc_gvi.numerics.execute.interpreter import evaluate
from pymc_gvi.numerics.execute.rewrites import substitute


def observation_of(graph: Snapshot, rv: Variable) -> Observation:
    name, observed = rv.name, graph.model.rvs_to_values[rv]
    data, scale = graph.data_of(observed), 1.0
    if not np.isfinite(data).all():
        rows = np.unique(np.argwhere(~np.isfinite(np.atleast_1d(data)))[:, 0])
        raise GVIError(
            f"The data of {name!r} are infinite or NaN in rows {rows[:10].tolist()}. "
            "Correct or drop those rows."
        )
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        rv, *total_size = rv.owner.inputs
        scale = float(graph.data_of(get_scaling(total_size, pt.as_tensor(data.shape))))
    elif minibatches([observed]):
        raise GVIError(
            f"{name!r} is observed through pm.Minibatch but has no total_size. "
            "Pass total_size, the number of rows in the whole data."
        )
    value = pt.tensor(dtype=str(data.dtype), shape=data.shape)
    found = Observation(name, None, value, data, value, graph.layout, graph.start)
    try:
        found = _with_density(graph, rv, found, scale)
    except GVIError:
        raise
    except ValueError as error:
        raise GVIError(
            f"The likelihood of {name!r} does not fit its data, of shape {data.shape}: "
            f"{error}. After pm.set_data, set the inputs back or replace the responses "
            "too; a factory's model has to be built again."
        ) from error
    not_random(name, found.logp)
    return found


def with_censoring_limits(found: Observation) -> Observation:
    """Give the events of a censored variable a limit, on any side where they lack one."""
    rv = found.distribution
    bounds = rv.owner.inputs[1:] if rv is not None and isinstance(rv.owner.op, CensoredRV) else []
    if not bounds or depends_on(bounds, [slot.input for slot in found.layout]):
        return found
    limits, is_changed, rows = [], False, found.typical_rows
    counts = (np.ones(found.data.shape).T * found.weights.filled(found.weights.counts).squeeze()).T
    for sign, bound in zip((-1, 1), evaluate(bounds), strict=True):
        data = sign * found.data.astype(float)
        upper = sign * np.broadcast_to(bound, data.shape)
        if lacks_limits(data[rows], upper[rows]):
            bound, is_changed = sign * imputed_limits(data, upper, rows, counts), True
        limits.append(None if np.isinf(bound).all() else bound)
    if not is_changed:
        return found
    rv = pm.Censored.dist(base_of(rv), *limits)
    return replace(found, distribution=rv, logp=pm.logp(rv, found.value), has_imputed_limits=True)


def _with_density(graph: Snapshot, rv: Variable, found: Observation, scale: float) -> Observation:
    # A copy of the node, since the variable itself would be replaced by its data.
    own = rv.owner.clone().outputs[rv.index]
    if hasattr(rv.owner.op, "n_dependent_rvs"):
        own = _as_mixture(graph, own, found.data.shape)
    if own is None or isinstance(rv.owner.op, PartialObservedRV):
        (logp,) = graph.lower(graph.model.logp([rv], sum=False))
        return replace(found, logp=logp).with_even_weights(scale)
    if kind(own) == "DimCensored" and not isinstance(own.owner.op, CUSTOM):
        own = _inlined(own)[own.index]
    distribution = as_distribution(graph.express([own])[0])
    if (series := as_series(distribution)) and series.has_steps:
        steps, logp, is_first = series.stepwise(found.value, found.data)
        found = replace(found, distribution=steps, logp=logp, is_first=is_first)
        return found.with_even_weights(scale)
    distribution, counts = _unweighted(distribution, found) or (distribution, None)
    logp = pm.logp(distribution, found.value)
    found = replace(found, distribution=distribution, logp=logp).with_even_weights(scale)
    return found if counts is None else replace(found, weights=found.weights.times(counts))


def _unweighted(rv: Variable, found: Observation) -> tuple[Variable, np.ndarray] | None:
    """Split a log density that is data times that of its draws, as Bambi's ``weighted`` is."""
    if not isinstance(rv.owner.op, CustomSymbolicDistRV):
        return None
    logp, inputs = pm.logp(rv, found.value), [found.value, *(x.input for x in found.layout)]
    factors = logp.owner.inputs if is_elementwise(logp, ps.Mul) else []
    if not (fixed := [x for x in factors if by_value([x]).isdisjoint(inputs)]):
        return None
    inner = _inlined(rv)[rv.index]
    if not is_distribution(inner):
        return None
    weights, whole, own = found.evaluate([pt.mul(1.0, *fixed), logp, pm.logp(inner, found.value)])
    if whole.ndim != 2 or not np.allclose(whole, weights * own, equal_nan=True):
        return None
    return inner, np.broadcast_to(weights, whole.shape)[0]


def _inlined(rv: Variable) -> list[Variable]:
    op = rv.owner.op
    given = dict(zip(op.inner_inputs, rv.owner.inputs, strict=True))
    return substitute(op.inner_outputs, given, resizes=True)


def _as_mixture(graph: Snapshot, rv: Variable, shape: tuple[int, ...]) -> Variable | None:
    """Read what ``pymc_extras.marginalize`` made as a mixture, if each row had its own label."""
    by_row = [tuple(range(len(shape)))]
    if not kind(rv).startswith("MarginalFinite") or list(rv.owner.op.dims_connections) != by_row:
        return None
    label, response = _inlined(rv)[:2]
    if not isinstance(response.owner.op, RandomVariable) or response.owner.op.ndim_supp:
        return None
    support = support_of(graph, label, "label")
    states = [pt.constant(np.full(shape, x, label.dtype)) for x in support]
    if label.ndim != len(shape) or tuple(graph.at_start(label.shape)) != shape:
        return None
    shares = pt.stack([pt.exp(pm.logp(label, x, warn_rvs=False)) for x in states], axis=-1)
    return pm.Mixture.dist(shares, [substitute([response], {label: x})[0] for x in states])
