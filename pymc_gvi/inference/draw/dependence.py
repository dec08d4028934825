"""Rows that depend on each other: in time, or through clusters that hold whole groups."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import fft, stats

from pymc_gvi.graph.labels import by_row
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.fit import Fit
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import unchecked, with_gradient
from pymc_gvi.times import as_times

#: With fewer times than this, nothing can be told of their dependence.
FEWEST_TIMES = 20


def times_of(graph: ModelGraph, name: str) -> np.ndarray | None:
    """Return the rank in time of each of a variable's losses, if they have a time coordinate."""
    has_dims = name in graph.labels.named_vars_to_dims or name.endswith("_observed")
    observation = graph.observations.get(name)
    if not (has_dims and observation and (ndim := observation.logp.ndim)):
        return None
    shape, counted = observation.data.shape[:ndim], observation.weights
    rows = by_row(graph, {name: np.broadcast_to(False, shape)})[name]
    for axis, dim in enumerate(rows.dims):
        if (times := as_times(str(dim), rows[dim].to_index())) is not None:
            ranks = pd.factorize(times if axis else times[counted.index], sort=True)[0]
            if ranks.max() >= FEWEST_TIMES - 1 and ranks.min() >= 0:
                ranks = ranks if axis else counted.filled(ranks, 0)
                return np.broadcast_to(ranks.reshape(-1, *[1] * (ndim - axis - 1)), shape)
    return None


def excess_variance(series: np.ndarray) -> tuple[np.ndarray, float]:
    """Return what autocorrelation adds to the variance of each column's sum, and on what freedom.

    It is read off the slowest cosines (Lazarus, Lewis, Stock and Watson, 2018), and is zero unless
    the columns are clearly autocorrelated.
    """
    count, series = len(series), series - series.mean(axis=0)
    plain, slowest = (series**2).sum(axis=0) + 1e-300, max(round(0.4 * count ** (2 / 3)), 6)
    # The fit has itself taken up about one of them, as a trend does.
    long_run = count * (fft.dct(series, axis=0, norm="ortho")[1 : slowest + 1] ** 2).sum(axis=0)
    products = series[1:] * series[:-1]
    next_door = products.sum(axis=0) / np.sqrt((products**2).sum(axis=0) + 1e-300)
    if stats.norm.sf(next_door).min() > 0.01 / len(plain):
        return np.zeros(len(plain)), np.inf
    return (long_run / (slowest - 1) - plain).clip(0), slowest - 1


def nested_effects(fit: Fit, used: Iterable[np.ndarray]) -> Callable[[int, np.ndarray], np.ndarray]:
    """Return the gradient of the priors of the effects that lie within one cluster.

    For the population they are that cluster's data. ``used`` marks what each cluster's rows see.
    """
    graph, size = fit.graph, fit.graph.layout.size
    owners, users = np.zeros(size), np.zeros(size)
    for cluster, is_used in enumerate(used if fit.problem.structure.effects else ()):
        owners, users = np.where(is_used, cluster, owners), users + is_used
    which, total = pt.dscalar(), pt.constant(np.float64(0))
    for slot in (graph.layout[name] for name in fit.problem.structure.effects):
        (logp,) = unchecked([graph.priors[slot.name]])
        own = np.where(users == 1, owners, -1)[slot.columns].reshape(slot.shape)
        if logp.ndim == own.ndim - 1 > 0:  # one density for the several effects of a group
            own = own[..., 0]
        total -= (logp * pt.eq(own, which)).sum() if logp.ndim == own.ndim else 0
    inputs = [slot.input for slot in graph.layout]
    program = Program([*inputs, which], with_gradient(total, inputs, [], False)[1:], inputs)

    def slopes(cluster: int, points: np.ndarray) -> np.ndarray:
        parts = program(*graph.layout.read(points).values(), np.array(float(cluster)))
        return np.hstack([x.reshape(len(points), -1) for x in parts])

    return slopes
