"""Put a likelihood's integral in terms of a few numbers that are free of units, for a table."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.graph.distributions import (
    CUSTOM,
    LOCATION_SCALE,
    MIXTURES,
    is_a,
    is_discrete,
    limits,
    parameters,
    unbounded,
    with_parameters,
)
from pymc_gvi.graph.observation import Observation
from pymc_gvi.losses.domains import POSITIVE, REAL, Domain
from pymc_gvi.losses.quadrature import Quadrature, shared_by_rows
from pymc_gvi.numerics.execute.inspection import depends_on
from pymc_gvi.numerics.execute.rewrites import split_checks, unchecked
from pymc_gvi.numerics.execute.tabulated import KNOTS, MOST_KNOTS, Lookup, Tables

#: The families that become free of a parameter once the logs of their values are standardised.
#: Each gives the centre and the spread of the logs, and its parameters after that.
_OF_LOGS: dict[type, Callable[..., tuple]] = {
    pm.LogNormal.rv_type: lambda mu, sigma: (mu, sigma, [0.0, 1.0]),
    pm.Weibull.rv_type: lambda shape, scale: (pt.log(scale), 1 / shape, [1.0, 1.0]),
    pm.Gamma.rv_type: lambda shape, scale: (pt.log(scale), 1.0, [shape, 1.0]),
    pm.Exponential.rv_type: lambda scale: (pt.log(scale), 1.0, [1.0]),
}


class Axis(NamedTuple):
    """A parameter's coordinate in the table, and the way back from any coordinate."""

    coordinate: Variable
    backward: Callable[[Variable], Variable]


def numerical_integral(
    observation: Observation, rv: Variable, power: Variable, scale: Domain
) -> Variable:
    """Return the log integral between the atoms: from a table if one serves, or by quadrature."""
    one_row = shared_by_rows(observation, rv)
    parts, spread = _standardised(observation, rv, scale) if one_row is None else ([], 1.0)
    axes = [x for x in parts if isinstance(x, Axis)]
    # Parameters that are data, such as numbers of trials, get a table for each set of values.
    data = np.broadcast_arrays(0.0, *(x for x in parts if isinstance(x, np.ndarray)))
    levels, level = np.unique(np.reshape(data, (len(data), -1)), return_inverse=True, axis=1)
    if not axes or levels.shape[1] * KNOTS ** len(axes) > MOST_KNOTS:
        nodes = Quadrature(observation, rv if one_row is None else one_row).nodes
        return nodes.on_scale(scale).log_integral(power)
    inputs = [pt.dscalar(), pt.lvector(), *(pt.dvector() for _ in axes)]
    chosen, *free = (pt.shape_padright(x, observation.value.ndim - 1) for x in inputs[1:])
    known, values = list(levels[1:]), []
    for part in parts:
        if isinstance(part, np.ndarray):
            part = pt.constant(known.pop(0))[chosen]
        values.append(part.backward(free.pop(0)) if isinstance(part, Axis) else part)
    nodes = Quadrature(observation, with_parameters(rv, values), splits=2).nodes
    (exact,) = unchecked([nodes.on_scale(scale).log_integral(inputs[0]).ravel()])
    lookup = Lookup(Tables(inputs, exact, levels.shape[1]))
    found = lookup(power, pt.constant(level.reshape(data[0].shape)), *(x.coordinate for x in axes))
    return found[0] + (1 - power) * pt.log(spread)


def _standardised(
    observation: Observation, rv: Variable, scale: Domain
) -> tuple[list, Variable | float]:
    """Return the parameters and the bounds, and the spread that was divided out of them.

    There are none for a likelihood that is more than a function of a few numbers.
    """
    base, bounds = unbounded(rv), limits(rv) or ()
    op = base.owner.op
    if isinstance(op, (*CUSTOM, *MIXTURES)) or limits(base) or any(op.ndims_params):
        return [], 1.0
    values: list = list(parameters(base))
    if places := LOCATION_SCALE.get(type(op)):
        domain, (centre, spread) = REAL, (values[i] for i in places)
        values[places[0]], values[places[1]] = 0.0, 1.0
    elif type(op) in _OF_LOGS and not scale.is_real_line:
        domain, (centre, spread, values) = POSITIVE, _OF_LOGS[type(op)](*values)
    else:
        ends = [x if x is None else _axis(observation, x) for x in bounds]
        if any(isinstance(x, Axis) for x in ends) or (ends and not is_discrete(rv)):
            return [], 1.0
        return [*_axes(observation, base, values), *ends], 1.0

    def end(bound: Variable, side: float) -> Axis:
        # An absent bound must give no gradient.
        is_absent = pt.isinf(place := domain.forward(bound))
        place = (pt.switch(is_absent, 0.0, place) - centre) / spread
        place = pt.switch(is_absent, side, place).clip(-1e4, 1e4)
        return Axis(3 * pt.arcsinh(place), partial(_bound_at, domain))

    sides = zip(bounds, (-np.inf, np.inf), strict=False)
    ends = [x if x is None else end(x, side) for x, side in sides]
    return [*_axes(observation, base, values), *ends], spread


def _bound_at(domain: Domain, coordinate: Variable) -> Variable:
    return domain.backward(domain.representable(pt.sinh(coordinate / 3)))


def _axes(observation: Observation, rv: Variable, values: list) -> list:
    has_chance = is_a(rv, pm.Binomial) or is_a(rv, pm.NegativeBinomial)
    return [
        _axis(observation, x, partial(_is_positive, observation, rv, i), has_chance and i == 1)
        for i, x in enumerate(values)
    ]


def _is_positive(observation: Observation, rv: Variable, place: int) -> bool:
    """Say whether the family has no density at a negative value of the parameter."""
    values = list(parameters(rv))
    values[place] = -abs(values[place])
    graphs, checks = split_checks([pm.logp(with_parameters(rv, values), observation.data)])
    logp, *passes = observation.evaluate([*graphs, *checks])
    return not (np.isfinite(logp).any() and all(x.any() for x in passes))


def _axis(
    observation: Observation,
    value: Variable | float,
    is_positive: Callable[[], bool] = bool,
    is_chance: bool = False,
) -> Axis | Variable | np.ndarray:
    """Choose a coordinate in which the integral is smooth, over all that the value may be."""
    (found,) = observation.evaluate([value := pt.as_tensor(value).astype("float64")])
    if not depends_on([value], [x.input for x in observation.layout]):
        return pt.constant(found.flat[0]) if (found == found.flat[0]).all() else found[0]
    if is_chance:
        return Axis(pm.math.logit(value), pt.sigmoid)
    if found.min() >= 0 and is_positive():
        return Axis(pt.log(value), pt.exp)
    return Axis(pt.arcsinh(value), pt.sinh)
