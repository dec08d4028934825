"""Find the rows that depend on other rows, which new rows cannot simply replace.

One entry of an input is changed, to see whether other rows of any result change with it.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from pytensor.graph import Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_gvi import compat
from pymc_gvi.errors import GVIError
from pymc_gvi.numerics.execute.inspection import by_value
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.forward import Forward
from pymc_gvi.workflow.new_data import NewData, as_text, dims_of

#: The Ops that treat each row of a table of data by itself.
_BY_ROW: tuple[type[Op], ...] = (Elemwise, DimShuffle, Dot, SpecifyShape, *compat.GATHER_OPS)


def check_ties(fit: Fitted, new: NewData, names: list[str]) -> None:
    """Refuse new labels under which a sum over steps would start again, and warn of such data."""
    model, posterior = fit.graph.model, fit.posterior
    outputs = [model[name] for name in names]
    used = by_value(outputs)
    free = [
        (rv, axis, dim)
        for rv in model.free_RVs
        for axis, dim in enumerate(dims_of(model, rv.name))
        if dim in new.coords and rv in used and rv.name in posterior
    ]
    data = [x for x in new.values if model[x] in used and new.containers[x].ndim]
    data = [x for x in data if not np.array_equal(new.values[x], new.old_value(x))]
    if not free and not data:
        return
    fitted = Forward(fit, NewData(model, {}, {}))
    indices = [fitted.hold_as_input(name) for name in new.values]
    graphs = fitted.build(outputs)
    for rv, axis, dim in free:
        old = as_text(model.coords.get(dim) or range(posterior.sizes.get(dim, 0)))
        labels = as_text(new.coords[dim]) if dim in new.named else []
        if labels == old or rv.name not in fitted.inputs:
            continue
        later, earlier = _reach(fitted, graphs, fitted.inputs[rv.name], axis, indices)
        if earlier:
            raise GVIError(
                f"Every entry of {rv.name!r} along {dim!r} affects the others' rows, as under a "
                "mean over them, so other labels would change the fitted ones. Predict for the "
                "fitted labels only."
            )
        if later and labels[: len(old)] != old:
            raise GVIError(
                f"Each entry of {rv.name!r} carries over to later rows of {dim!r}, as in a running "
                "sum, which would start again. To go on from the fitted end, pass "
                f"coords={{{dim!r}: [*fitted_labels, *new_labels]}}, and data for them all."
            )
    for name in data:
        old_rows, rows = new.old_value(name), new.values[name]
        later, earlier = _reach(fitted, graphs, fitted.inputs[name], 0, indices, _BY_ROW)
        is_same_span = len(rows) == len(old_rows) and not new.named
        goes_on = is_same_span or np.array_equal(rows[: len(old_rows)], old_rows)
        if earlier or (later and not goes_on):
            cause, remedy = (
                ("a mean or a scale over all rows", "compute those once, outside the model")
                if earlier
                else ("a running sum or a lag", "pass the fitted rows, followed by the new ones")
            )
            warnings.warn(
                f"The model combines different rows of {name!r}, as {cause} does, and now sees "
                f"only the rows that you passed. To keep what was fitted, {remedy}.",
                stacklevel=3,
            )


def _reach(
    fitted: Forward,
    graphs: Sequence[Variable],
    source: Variable,
    axis: int,
    indices: Sequence[Variable],
    harmless: tuple[type[Op], ...] = (),
) -> tuple[bool, bool]:
    """Say whether an entry of ``source`` changes later rows of some result, and earlier rows."""
    results = _results(graphs, source, indices)
    first, second = (np.moveaxis(fitted.given[source][i], axis, 0) for i in (0, -1))
    length = len(first)
    if length < 2 or all(isinstance(x.owner.op, harmless) for x in results):
        return False, False
    # Values from another draw or another row are sure to be valid ones.
    others = second if (first != second).any() else np.roll(first, 1, axis=0)
    rows = np.flatnonzero((first != others).reshape(length, -1).any(axis=1))
    program, later, earlier = Program(list(fitted.given), results), False, False
    before = program(*(x[0] for x in fitted.given.values()))
    for row in rows[[0, len(rows) // 2, -1]] if len(rows) else ():
        value = first.copy()
        value[row] = others[row]
        value = np.moveaxis(value, 0, axis)
        after = program(*(value if x is source else y[0] for x, y in fitted.given.items()))
        for old, now in zip(before, after, strict=True):
            if np.shape(old) != np.shape(now):
                continue
            places = np.nonzero(np.atleast_1d((old != now) & (old == old)))
            along = [x for x, n in zip(places, np.shape(old), strict=False) if n == length]
            if along and all((x != row).any() for x in along):
                later, earlier = True, earlier or all((x < row).any() for x in along)
    return later, earlier


def _results(
    graphs: Sequence[Variable], source: Variable, indices: Sequence[Variable]
) -> list[Variable]:
    """Return what is computed from ``source``, up to random draws and to indexing by new data."""
    reached, random = {source: None}, set()
    for node in toposort(graphs):
        if any(isinstance(x.type, RandomType) or x in random for x in node.inputs):
            random.update(node.outputs)
            continue
        is_gather = isinstance(node.op, compat.GATHER_OPS)
        if is_gather and not by_value(node.inputs[1:]).isdisjoint(indices):
            continue
        if not isinstance(node.op, Shape | Shape_i) and any(x in reached for x in node.inputs):
            reached |= dict.fromkeys(node.outputs)
    return [x for x in reached if x is not source and isinstance(x.type, TensorType)]
