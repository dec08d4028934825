"""Prepare a log density for differentiation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from threading import RLock

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc import SymbolicRandomVariable
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, Variable, ancestors, rewrite_graph
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All

from pymc_gvi.compat import FILL_TO_ALLOC, SELF_BUILDING_GRAPHS
from pymc_gvi.numerics.execute.inspection import equals, is_elementwise, is_op

_FLAGS_LOCK = RLock()


def substitute(
    outputs: Sequence[Variable], new: Mapping[Variable, Variable], resizes: bool = False
) -> list[Variable]:
    """Rebuild graphs around new variables, whose static shapes may differ from the old.

    With ``resizes``, it also forgets the static shapes that were derived from their sizes.
    """
    memo = dict(new)
    for node in toposort(outputs, blockers=list(new)):
        inputs = [memo.get(variable, variable) for variable in node.inputs]
        if any(a is not b for a, b in zip(inputs, node.inputs, strict=True)):
            rebuilt = _rebuild(node, inputs, resizes)
            for old, variable in zip(node.outputs, rebuilt.outputs, strict=True):
                memo.setdefault(old, variable)
    return [memo.get(variable, variable) for variable in outputs]


def _rebuild(node: Apply, inputs: list[Variable], resizes: bool) -> Apply:
    op = node.op
    fits = all(old.type.is_super(new.type) for old, new in zip(node.inputs, inputs, strict=True))
    if resizes and not isinstance(op, OpFromGraph | Scan):
        return op.make_node(*inputs)
    if (fits and not resizes) or not isinstance(op, OpFromGraph):
        return node.clone_with_new_inputs(inputs, strict=False)
    # Its inner graph is tied to the old shapes, so a new one has to be made.
    if isinstance(op, SELF_BUILDING_GRAPHS):
        return op(*inputs, return_list=True)[0].owner
    if isinstance(op, Einsum):
        return pt.einsum(op.subscripts, *inputs).owner
    if isinstance(op, TruncatedRV):
        base = op.base_rv_op.make_node(*inputs[:-2]).default_output()
        return op.rv_op(base, *inputs[-2:], max_n_steps=op.max_n_steps).owner
    if isinstance(op, CustomSymbolicDistRV) or not isinstance(op, SymbolicRandomVariable):
        own = [x.type() for x in inputs]
        results = substitute(op.inner_outputs, dict(zip(op.inner_inputs, own, strict=True)), True)
        if not isinstance(op, CustomSymbolicDistRV):
            return OpFromGraph(own, results, inline=op.is_inline).make_node(*inputs)
        return type(op)(own, results, extended_signature=op.extended_signature).make_node(*inputs)
    if op.extended_signature is None:
        return node.clone_with_new_inputs(inputs, strict=False)
    view = Apply(op, inputs, [output.type() for output in node.outputs])
    return op.rv_op(*op.dist_params(view), size=op.size_param(view)).owner


def split_checks(outputs: Sequence[Variable]) -> tuple[list[Variable], list[Variable]]:
    """Take PyMC's parameter checks out of graphs, and return the conditions they test.

    PyMC turns a failed check into a log density of minus infinity, which a bounded loss would
    forgive. Kept apart, the conditions can rule the draw out under any loss. A check in one
    branch of a switch stays there, since that branch may not be taken.
    """
    branches = [x for x in ancestors(outputs) if is_elementwise(x, ps.Switch)]
    always = set(ancestors([*outputs, *(x.owner.inputs[0] for x in branches)], blockers=branches))
    memo: dict[Variable, Variable] = {}
    conditions: list[Variable] = []
    for node in toposort(outputs):
        inputs = [memo.get(variable, variable) for variable in node.inputs]
        if isinstance(node.op, CheckParameterValue):
            parts = [part for check in inputs[1:] for part in _conjuncts(check)]
            memo[node.outputs[0]] = inputs[0]
            if node.outputs[0] in always or not node.op.can_be_replaced_by_ninf:
                conditions += parts
            elif parts:
                is_valid = reduce(pt.and_, (_by_entry(x, inputs[0]) for x in parts))
                memo[node.outputs[0]] = pt.switch(is_valid, inputs[0], -np.inf)
        elif any(a is not b for a, b in zip(inputs, node.inputs, strict=True)):
            memo.update(zip(node.outputs, node.clone_with_new_inputs(inputs).outputs, strict=True))
    return [memo.get(variable, variable) for variable in outputs], conditions


def unchecked(outputs: Sequence[Variable]) -> list[Variable]:
    """Return graphs without PyMC's parameter checks, which would raise an error."""
    return split_checks(outputs)[0]


def _by_entry(condition: Variable, value: Variable) -> Variable:
    """Keep a condition's entries apart if they line up with those of ``value``.

    Otherwise one row that does not count, such as one with a code, could rule out all the others.
    """
    if not is_op(condition, Elemwise):
        return condition.all()
    steps = (x for x in ancestors([value]) if x.owner and not is_op(x, Elemwise))
    reshaped = [x for x in steps if not getattr(x.owner.op, "is_left_expand_dims", False)]
    compared = {x for x in condition.owner.inputs if not all(x.type.broadcastable)}
    return condition if compared <= set(ancestors([value], reshaped)) else condition.all()


def _conjuncts(condition: Variable) -> Iterator[Variable]:
    wrappers = All | MakeVector | DimShuffle | pt.basic.ScalarFromTensor
    if is_op(condition, wrappers) or is_elementwise(condition, ps.AND):
        for part in condition.owner.inputs:
            yield from _conjuncts(part)
    elif not _bounds_a_sigmoid(condition):
        yield pt.as_tensor(condition)


def _bounds_a_sigmoid(condition: Variable) -> bool:
    """Spot ``0 <= p`` and ``p <= 1`` for a logistic p: always true, and dear on many rows."""
    if not is_elementwise(condition, (ps.LE, ps.GE)):
        return False
    low, high = condition.owner.inputs[:: 1 if is_elementwise(condition, ps.LE) else -1]
    is_floor = is_elementwise(high, ps.Sigmoid) and equals(low, 0)
    return is_floor or (is_elementwise(low, ps.Sigmoid) and equals(high, 1))


def merge_branches(outputs: Sequence[Variable]) -> list[Variable]:
    """Write ``switch(c, f(a), f(b))`` as ``f(switch(c, a, b))``, so that f is computed once.

    A Bernoulli's log density has this form, and f takes most of its time. Also write the chance
    of a zero count, which a hurdle model takes from an incomplete beta function, as a power,
    and the log of a censored time's survival without the distribution function, which rounds to 1.
    """
    memo: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        if is_elementwise(node.outputs[0], ps.Switch):
            merged = _merged(*substitute(node.inputs, memo) if memo else node.inputs)
            if merged is not None and merged.type == node.outputs[0].type:
                memo[node.outputs[0]] = merged
        elif is_elementwise(node.outputs[0], ps.Log1mexp):
            undone = _complement(*substitute(node.inputs, memo))
            if undone is not None and undone.type == node.outputs[0].type:
                memo[node.outputs[0]] = undone
        elif is_elementwise(node.outputs[0], ps.BetaInc) and equals(node.inputs[1], 1):
            a, b, x = substitute(node.inputs, memo)
            memo[node.outputs[0]] = x ** (a * b)
    return substitute(outputs, memo) if memo else list(outputs)


def _complement(log_chance: Variable) -> Variable | None:
    """Return the log of one minus a chance, if the chance was computed from that."""
    if is_elementwise(log_chance, ps.Log1mexp):
        return log_chance.owner.inputs[0]
    if not is_elementwise(log_chance, ps.Switch):
        return None
    condition, *branches = log_chance.owner.inputs
    found = [pt.constant(0.0) if equals(x, -np.inf) else _complement(x) for x in branches]
    return None if None in found else pt.switch(condition, *found)


def _merged(condition: Variable, yes: Variable, no: Variable) -> Variable | None:
    (yes_sign, yes), (no_sign, no) = _signed(yes), _signed(no)
    signs = yes_sign if yes_sign == no_sign else pt.switch(condition, yes_sign, no_sign)
    if yes is no:
        return signs * yes
    if is_elementwise(yes, ps.Softplus) and is_elementwise(no, ps.Softplus):
        inner = _merged(condition, yes.owner.inputs[0], no.owner.inputs[0])
        return None if inner is None else signs * pt.softplus(inner)
    return None


def _signed(variable: Variable) -> tuple[np.float64, Variable]:
    """Split a minus sign off a variable."""
    inputs = variable.owner.inputs if variable.owner else []
    is_minus = is_elementwise(variable, ps.Mul) and len(inputs) == 2 and equals(inputs[0], -1)
    if is_minus or is_elementwise(variable, ps.Neg):
        return np.float64(-1), inputs[-1]
    return np.float64(1), variable


@contextmanager
def _no_compiler() -> Iterator[None]:
    """Keep constant folding from compiling. The flag is global, so threads take turns."""
    with _FLAGS_LOCK, pytensor.config.change_flags(cxx=""):
        yield


def _copy(outputs: Sequence[Variable]) -> list[Variable]:
    """Copy graphs but not their inputs, since rewrites work in place."""
    copies = clone_get_equiv(list(graph_inputs(outputs)), outputs, False, False)
    return [copies[output] for output in outputs]


def rewrite(outputs: Sequence[Variable], *groups: str) -> list[Variable]:
    """Apply PyTensor's rewrites of the given names, to a copy of the graphs."""
    with _no_compiler():
        return list(rewrite_graph(_copy(outputs), include=groups))


def infer_shapes(outputs: Sequence[Variable]) -> list[Variable]:
    """Drop what is computed for its shape alone, such as a draw that needs a compiled ``scan``."""
    by_axis = "local_shape_to_shape_i", "local_track_shape_i"
    return rewrite(outputs, "ShapeOpt", FILL_TO_ALLOC, *by_axis)


def stabilise(outputs: Sequence[Variable]) -> list[Variable]:
    """Apply PyMC's rewrites for numerical stability, to a copy of the graphs."""
    with _no_compiler():
        return list(rewrite_pregrad(_copy(outputs)))


def with_gradient(
    total: Variable, inputs: Sequence[Variable], extras: Sequence[Variable], tidy: bool
) -> list[Variable]:
    """Return ``total``, the ``extras`` and the gradient with respect to each input.

    To ``tidy`` the graph takes time, and saves more on large arrays.
    """
    total = _with_differences(total)
    gradient = pt.grad(total, list(inputs), disconnected_inputs="ignore")
    outputs = [total, *extras, *gradient]
    return rewrite(outputs, "canonicalize") if tidy else outputs


def _with_differences(total: Variable) -> Variable:
    """Take the slopes of the incomplete beta and gamma functions in their shapes by differences.

    PyTensor's own are loops over each element, which are a hundred times as dear.
    """
    memo: dict[Variable, Variable] = {}
    for node in toposort([total]):
        if is_elementwise(node.outputs[0], (ps.BetaInc, ps.GammaInc, ps.GammaIncC)):
            *shapes, x = substitute(node.inputs, memo)
            held = [disconnected_grad(y) for y in shapes]
            result = node.op(*held, x)
            for i in (i for i, y in enumerate(shapes) if not isinstance(y, Constant)):
                step = 1e-5 * held[i] / pt.sqrt(1 + held[i])
                up, down = (
                    node.op(*held[:i], held[i] + y, *held[i + 1 :], x) for y in (step, -step)
                )
                result += (shapes[i] - held[i]) * disconnected_grad((up - down) / (2 * step))
            memo[node.outputs[0]] = result
    return substitute([total], memo)[0] if memo else total


def with_dims_of(variable: Variable, tensor: Variable) -> Variable:
    """Give ``tensor`` the named dimensions of a ``pymc.dims`` variable, if it is one."""
    if not hasattr(variable.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor  # importing it warns that it is experimental

    return as_xtensor(tensor, dims=variable.type.dims)
