"""Ask what a PyTensor graph is made of, and what depends on what."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i


def is_elementwise(variable: Variable, kind: type | tuple[type, ...]) -> bool:
    """Say whether ``variable`` is the result of the given scalar Op."""
    op = variable.owner and variable.owner.op
    return isinstance(op, Elemwise) and isinstance(op.scalar_op, kind)


def depends_on(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> bool:
    return not set(inputs).isdisjoint(ancestors(outputs))


def by_value(outputs: Sequence[Variable], blockers: Sequence[Variable] = ()) -> set[Variable]:
    """Return the variables whose values, and not just shapes, the outputs depend on."""
    shapes = [x for x in ancestors(outputs) if is_op(x, Shape | Shape_i)]
    return set(ancestors(outputs, blockers=[*shapes, *blockers]))


def equals(variable: Variable, number: float) -> bool:
    """Say whether a variable is plainly this constant."""
    return isinstance(constant := bare(variable), Constant) and bool(
        np.all(constant.data == number)
    )


def is_dot(variable: Variable) -> bool:
    return is_op(variable, Dot | Einsum)


def is_op(variable: Variable, kind: Any) -> bool:
    """Say whether ``variable`` is the result of the given Op, or of that Op over a batch."""
    op = variable.owner and variable.owner.op
    return isinstance(op, kind) or isinstance(getattr(op, "core_op", None), kind)


def bare(variable: Variable) -> Variable:
    """Look through the casts and the new axes around a variable."""
    while is_op(variable, DimShuffle) or is_elementwise(variable, ps.Cast):
        variable = variable.owner.inputs[0]
    return variable


def dependents(outputs: Sequence[Variable], inputs: Iterable[Variable]) -> set[Variable]:
    """Return the inputs, and all in the graphs that depends on their values."""
    found = set(inputs)
    for node in toposort(outputs):
        if not isinstance(node.op, Shape | Shape_i) and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
