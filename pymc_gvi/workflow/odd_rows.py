"""Put back into predictions the share of the rows that a robust fit discounted."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import (
    CUSTOM,
    as_distribution,
    is_discrete,
    is_distribution,
    is_label,
    limits,
    location_and_scale,
    unbounded,
)
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.losses.domains import domain_of
from pymc_gvi.numerics.execute.inspection import is_op
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.kernels import align
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.forward import Forward


def with_outliers(
    arrays: dict[str, np.ndarray], fitted: Fitted, forward: Forward, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Move that share of the draws, each by as much as one discounted row lay from its fit.

    Under a likelihood with a location the gap is added, and under any other it is a factor.
    Between two bounds, such as 0 and a number of trials, the draw takes that row's place instead.
    """
    weights = fitted.groups.get("observation_weights")
    if weights is None:
        raise GVIError("include_outliers needs the rows' weights, which only gvi.sample stores.")
    fitted.check_rows()
    graph, arrays = fitted.graph, dict(arrays)
    thetas = (thetas := fitted.stored_thetas(graph))[:: len(thetas) // 200 + 1]
    for name in (x for x in graph.observations if x in arrays):
        observation, is_low = graph.observations[name], weights[name].to_numpy() < LOW_WEIGHT
        is_low[fitted.far_rows(name)] = False  # Their predictors were odd, and not their responses.
        if not is_low.any():
            continue
        if is_low.shape != observation.data.shape:
            raise GVIError(f"The rows of {name!r} are vectors. Leave out include_outliers.")
        data = observation.data[is_low]
        expected = observation.replicated(thetas).mean(axis=0)[is_low]
        draws = arrays[name] = arrays[name].copy()
        counted = fitted.weights(name, len(is_low))
        counts = (np.ones(is_low.shape).T * counted.filled(counted.counts)).T
        is_odd = rng.random(draws.shape) < np.average(is_low, weights=counts)
        rows = rng.choice(len(data), is_odd.sum(), p=counts[is_low] / counts[is_low].sum())
        (new,) = forward.build([graph.model[name]])
        ends = simulate(_support(as_distribution(new)), forward.given, rng)
        low, high = (np.broadcast_to(align(x, True, draws.ndim), draws.shape)[is_odd] for x in ends)
        own_ends = observation.evaluate(_support(observation.rv))
        first, last = (np.broadcast_to(x[0], is_low.shape)[is_low][rows] for x in own_ends)
        if is_label(observation.rv):
            moved = data[rows]
        elif np.isfinite([low, high, first, last]).all():
            moved = low + (high - low) * (data[rows] - first) / (last - first)
        elif location_and_scale(unbounded(observation.rv)):
            moved = draws[is_odd] + (data - expected)[rows]
        else:
            moved = draws[is_odd] * (data / np.maximum(expected, 1e-12))[rows]
        draws[is_odd] = np.clip(moved.round() if is_discrete(observation.rv) else moved, low, high)
    return arrays


def _support(rv: Variable) -> list[Variable]:
    """Return the lowest and the highest value, as far as they are known."""
    ends = [pt.constant(-np.inf), pt.constant(np.inf)]
    if not is_distribution(rv) or is_op(rv, CUSTOM):
        return ends
    domain, margin = domain_of(rv), 0.5 * is_discrete(rv)
    bounds = limits(rv) or (None, None)
    for lower, upper, inset in ((domain.lower, domain.upper, margin), (*bounds, 0)):
        ends[0] = ends[0] if lower is None else pt.maximum(ends[0], lower + inset)
        ends[1] = ends[1] if upper is None else pt.minimum(ends[1], upper - inset)
    return ends
