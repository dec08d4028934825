"""Find a likelihood's predictors in its graph, and the rows that lie far out in one of them.

A predictor is a column of data that a parameter multiplies, within a location or behind a link.
An exposure, an offset, a number of trials, a known standard error and an index are none.
"""

from collections.abc import Iterator

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.subtensor import Subtensor

from pymc_gvi.compat import GATHER_OPS
from pymc_gvi.graph.distributions import (
    CUSTOM,
    MIXTURES,
    base_of,
    components,
    is_a,
    is_discrete,
    limits,
    location_and_scale,
    parameters,
    weights_of,
)
from pymc_gvi.graph.observation import FarRows, Observation
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.numerics.execute.inspection import dependents, is_dot, is_elementwise
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import substitute, unchecked
from pymc_gvi.spreads import MOST_CODED, are_far

LINKS = (ps.Exp, ps.Sigmoid, ps.Softplus, ps.Erf, ps.Erfc, ps.Tanh)
#: The rows by which a column is judged.
MOST_ROWS = 20_000


def far_rows(observation: Observation) -> FarRows | None:
    layout, weights = observation.layout, observation.weights
    if observation.distribution is None or weights.size < 2:
        return None
    found = dict(_parameters(observation.rv))
    given = {x: y[0] for x, y in layout.read(observation.anchor[None]).items()}
    given[observation.value] = observation.data
    graphs = list(found)
    # The rows of a centred effect see its location too, as those of a non-centred one do.
    for effect, location in reversed(list(observation.locations.items())):
        graphs = substitute(graphs, {effect: effect + location})
    graphs = unchecked(graphs)
    products = _products(graphs, tuple(found.values()), list(given))
    if not products:
        return None
    typical = weights.sample(MOST_ROWS, np.random.default_rng(0)).written_out()
    is_far, coefficients, names = np.zeros(weights.size, bool), [], []
    arrays = Program(list(given), list(products))(*given.values())
    for (column, (product, is_picked)), array in zip(products.items(), arrays, strict=True):
        has_rows = weights.size in array.shape
        if not (has_rows or is_picked):
            continue
        axis = array.shape.index(weights.size if has_rows else max(array.shape))
        table = np.moveaxis(array, axis, 0)
        some = typical if has_rows else slice(None, None, len(table) // MOST_ROWS + 1)
        marks = are_far(table.reshape(len(table), -1).astype(float, copy=False), some)
        if not is_picked:
            marks[weights.filled(np.ones(len(weights))) == 0] = False
            is_far |= marks.any(axis=1)
        elif marks.any():
            marked = np.moveaxis(np.where(marks.reshape(table.shape), np.nan, table), 0, axis)
            is_far |= _reached(substitute(graphs, {column: pt.constant(marked)}), given, weights)
        for j in np.flatnonzero(marks.any(axis=0)):
            one = np.zeros(table.shape, array.dtype)
            one.flat[j] = 1
            alone = substitute([product], {column: pt.constant(np.moveaxis(one, 0, axis))})[0]
            coefficients.append(_coefficient(observation, alone, given))
            names.append(_name(column))
    return FarRows(np.flatnonzero(is_far), tuple(coefficients), tuple(names))


def _reached(graphs: list[Variable], given: dict, weights: RowWeights) -> np.ndarray:
    """Mark the rows that count and have a NaN in some parameter, if they are few enough.

    A value that reaches more rows than a code may fill is carried on by the model, as by a scan.
    """
    is_reached = np.zeros(weights.size, bool)
    for array in (
        x for x in Program(list(given), graphs)(*given.values()) if weights.size in x.shape
    ):
        table = np.moveaxis(array, array.shape.index(weights.size), 0)[weights.index]
        is_reached[weights.index] |= np.isnan(table).reshape(len(table), -1).any(axis=1)
    return is_reached & (is_reached.sum() <= MOST_CODED * len(weights))


def _parameters(rv: Variable) -> Iterator[tuple[Variable, bool]]:
    """Yield each parameter, and whether it is on a scale where effects add up."""
    if limits(rv):
        yield from _parameters(base_of(rv))
    elif isinstance(rv.owner.op, MIXTURES):
        yield weights_of(rv), False
        yield from (x for part in components(rv) for x in _parameters(part))
    elif pair := location_and_scale(rv):
        yield from zip(pair, (True, False), strict=True)
    else:
        located = (pm.LogNormal, pm.MvNormal, pm.MvStudentT, pm.VonMises)
        is_custom = isinstance(rv.owner.op, CUSTOM) and not is_discrete(rv)
        is_linear = is_custom or any(is_a(rv, x) for x in located)
        yield from ((x, is_linear) for x in parameters(rv))


def _products(
    graphs: list[Variable], are_linear: tuple[bool, ...], free: list[Variable]
) -> dict[Variable, tuple[Variable, bool]]:
    """Map each array that may hold predictors to the product in which a parameter scales it.

    Also say whether the rows are picked from that product, as they are around a missing response.
    """
    varying = dependents(graphs, free)
    found, seen = dict[Variable, tuple[Variable, bool]](), set()
    stack: list[tuple[Variable, bool, bool, Variable | None]] = [
        (x, is_linear, False, None) for x, is_linear in zip(graphs, are_linear, strict=True)
    ]
    while stack:
        variable, is_linear, is_picked, product = stack.pop()
        if variable not in varying:
            if product is not None and not all(getattr(variable.type, "broadcastable", ())):
                found[variable] = product, is_picked
            continue
        if variable.owner is None or (key := (variable, is_linear, product is None)) in seen:
            continue
        seen.add(key)
        op, inputs = variable.owner.op, variable.owner.inputs
        if isinstance(op, (Subtensor, *GATHER_OPS)):
            # A column that multiplies what was picked is a predictor, and no part of that is.
            is_picked, product = True, None
        if is_elementwise(variable, (ps.Switch, ps.TrueDiv, ps.Pow)):
            # A condition is no predictor, nor is a divisor or an exponent.
            passive = inputs[0 if is_elementwise(variable, ps.Switch) else 1]
            inputs = [x for x in inputs if x is not passive or x in varying]
        elif not (isinstance(op, Elemwise | Join) or is_dot(variable)):
            inputs = [x for x in inputs if x in varying]
        is_linear |= is_elementwise(variable, LINKS) or isinstance(op, Softmax | LogSoftmax)
        is_linear &= not is_elementwise(variable, ps.Log)
        is_product = is_linear and is_elementwise(variable, (ps.Mul, ps.TrueDiv))
        for x in inputs:
            has_partner = any(y in varying for y in inputs if y is not x)
            is_scaled = has_partner and (is_product or is_dot(variable))
            stack.append((x, is_linear, is_picked, variable if is_scaled else product))
    return found


def _name(column: Variable) -> str:
    """Return the name of the one data container behind an array, or an empty string."""
    leaves = (x for x in ancestors([column]) if not x.owner and isinstance(x, pt.TensorVariable))
    names = {x.name for x in leaves if x.name and x.ndim}
    return names.pop() if len(names) == 1 else ""


def _coefficient(observation: Observation, product: Variable, given: dict) -> int:
    """Return the coordinate on which a product depends most, where one predictor is 1."""
    slots = observation.layout.continuous
    inputs = [x.input for x in slots if x.input in set(ancestors([product]))]
    slopes = pt.grad(product.sum(), inputs, disconnected_inputs="ignore") if inputs else []
    sizes = dict(zip(inputs, Program(list(given), slopes)(*given.values()), strict=True))
    flat = [np.abs(np.ravel(sizes.get(x.input, np.zeros(x.size)))) for x in slots]
    return int(np.argmax(np.nan_to_num(np.concatenate(flat)))) if flat else 0
