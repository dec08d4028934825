"""How far out values lie among their predictions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy import special, stats

from pymc_gvi.graph.distributions import is_a, is_discrete, is_distribution
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import unchecked

#: Draws measure a tail down to this share of them.
RARE = 0.0025

#: The logs of the distances beyond a value at which its density is summed, in units of its reach.
STEP = 0.5
LOG_DISTANCES = np.arange(-12, 12, STEP)


def expected_and_tails(
    rv: Variable, values: np.ndarray, draws: np.ndarray, given: dict, seed: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions' centre, and the chance of a value further out on the same side.

    A tie counts for half. Classes have no sides, so theirs is half the chance of one as rare.
    """

    def averaged(graphs: list[Variable]) -> list[np.ndarray]:
        found = simulate(unchecked(graphs), given, seed)
        return [x.reshape(-1, *values.shape).mean(axis=0) for x in found]

    if not is_distribution(rv) or rv.owner.op.ndim_supp:
        return draws.mean(axis=0), _of_draws(values, draws)
    if is_a(rv, pm.VonMises):
        centre = stats.circmean(draws, np.pi, -np.pi, axis=0)
        turns = (np.angle(np.exp(1j * (x - centre))) for x in (values, draws))
        return centre, _of_draws(*turns)
    if is_a(rv, pm.Categorical):
        classes = np.arange(max(draws.max(), values.max()) + 1)
        own, *others = averaged([_density(rv, x + 0 * values) for x in (values, *classes)])
        return draws.mean(axis=0), np.sum(others, axis=0, where=others <= own) / 2
    before = np.ceil(values) - 1 if is_discrete(rv) else np.nextafter(values, -np.inf)
    try:
        logs = [f(rv, x, warn_rvs=False) for f in (pm.logcdf, pm.logccdf) for x in (before, values)]
    except NotImplementedError:  # PyMC has no other way to ask
        return draws.mean(axis=0), _by_density(rv, values, draws, averaged)
    below, above = ((pt.exp(a) + pt.exp(b)) / 2 for a, b in (logs[:2], logs[2:]))
    # A mixture's distribution function may round to over 1, where the log of the rest is NaN.
    above = pt.switch(pt.isnan(above) & (below > 1 - 1e-5), 0.0, above)
    return draws.mean(axis=0), np.minimum(*averaged([below, above]))


def _density(rv: Variable, values: np.ndarray) -> Variable:
    return pt.exp(pm.logp(rv, values.astype(rv.dtype), warn_rvs=False))


def _by_density(
    rv: Variable, values: np.ndarray, draws: np.ndarray, averaged: Callable
) -> np.ndarray:
    """Where the draws are too few, integrate the density outwards from the value."""
    tails, reach = _of_draws(values, draws), _reach(values, draws)
    is_far = (tails < RARE) & (reach != 0)
    if is_discrete(rv) or not is_far.any():
        return tails
    steps = (reach * x for x in np.exp(LOG_DISTANCES))
    parts = [STEP * abs(x) * _density(rv, values + x) for x in steps]
    (sums,) = averaged([pt.add(*(pt.switch(pt.isnan(x), 0.0, x) for x in parts))])
    # A log density that the user wrote may go on beyond its support.
    return np.where(is_far & (sums < 2 * RARE), sums, tails)


def _reach(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the way from the median to the last quantile that is known, on each value's side."""
    low, middle, high = np.quantile(draws.astype(float), [RARE, 0.5, 1 - RARE], axis=0)
    return np.where(values > middle, high, low) - middle


def _of_draws(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Continue the draws' tails as a Normal's, since a series' forecast has no density."""
    below = ((draws < values).mean(axis=0) + (draws <= values).mean(axis=0)) / 2
    tails, reach = np.minimum(below, 1 - below).clip(1 / len(draws)), _reach(values, draws)
    gaps = values - np.median(draws, axis=0)
    beyond = np.divide(gaps, reach, np.zeros(values.shape), where=reach != 0)
    continued = special.ndtr(beyond * special.ndtri(RARE))
    return np.where(beyond > 1, np.minimum(continued, tails), tails)
