"""Put back into predictions the share of the rows that a robust fit discounted."""

import numpy as np
import pymc as pm

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import is_a, is_discrete, location_and_scale
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.workflow.fitted import Fitted

#: Under these, a gap can be neither added nor a factor, so a discounted value itself is taken.
BOUNDED = (pm.Bernoulli, pm.Binomial, pm.BetaBinomial, pm.Categorical, pm.Beta, pm.Censored)


def with_outliers(
    arrays: dict[str, np.ndarray], fitted: Fitted, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Move that share of the draws, each by as much as one discounted row lay from its fit.

    Under a likelihood with a location the gap is added, and under any other it is a factor.
    """
    weights = fitted.groups.get("observation_weights")
    if weights is None:
        raise GVIError("include_outliers needs the rows' weights, which only gvi.sample stores.")
    fitted.check_rows()
    graph, arrays = fitted.graph, dict(arrays)
    thetas = (thetas := fitted.stored_thetas(graph))[:: len(thetas) // 200 + 1]
    for name in (x for x in graph.observations if x in arrays):
        observation, is_low = graph.observations[name], weights[name].to_numpy() < LOW_WEIGHT
        if not is_low.any():
            continue
        if is_low.shape != observation.data.shape:
            raise GVIError(f"The rows of {name!r} are vectors. Leave out include_outliers.")
        data, expected = (
            observation.data[is_low],
            observation.replicated(thetas).mean(axis=0)[is_low],
        )
        draws = arrays[name] = arrays[name].copy()
        counted = fitted.weights(name, len(is_low))
        counts = (np.ones(is_low.shape).T * counted.filled(counted.counts)).T
        is_odd = rng.random(draws.shape) < np.average(is_low, weights=counts)
        rows = rng.choice(len(data), is_odd.sum(), p=counts[is_low] / counts[is_low].sum())
        if location_and_scale(observation.rv):
            draws[is_odd] += (data - expected)[rows]
        elif any(is_a(observation.rv, x) for x in BOUNDED):
            draws[is_odd] = data[rows]
        else:
            moved = draws[is_odd] * (data / np.maximum(expected, 1e-12))[rows]
            draws[is_odd] = moved.round() if is_discrete(observation.rv) else moved
    return arrays
