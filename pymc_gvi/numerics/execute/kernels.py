"""NumPy versions of PyTensor's Ops that take a leading axis of draws.

A rule gets a node, and a flag for each input that says whether it has that axis. It returns a
function of arrays, or None to have the interpreter call the Op once per draw.
"""

from collections.abc import Sequence
from functools import partial, singledispatch
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Op
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import ProdWithoutZeros
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import SortOp
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pymc_gvi import compat
from pymc_gvi.numerics.execute.elementwise import Kernel, library_function, working_dtype

Flags = Sequence[bool]
ALL = slice(None)


@singledispatch
def kernel(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    function = compat.AXIS_FUNCTIONS.get(type(op))
    if function is None or not isinstance(op.axis, int):
        return None
    return partial(function, axis=_from_end(op.axis, node))


def _from_end(axis: int, node: Apply) -> int:
    ndim = node.inputs[0].ndim
    return axis % ndim - ndim


def _reduced(node: Apply) -> tuple[int, ...]:
    axes = range(node.inputs[0].ndim) if node.op.axis is None else node.op.axis
    return tuple(_from_end(a, node) for a in axes)


def _all_batched(values: Sequence[np.ndarray], batched: Flags) -> list[np.ndarray]:
    if all(batched) or not any(batched):
        return list(values)
    draws = len(values[batched.index(True)])
    return [
        x if has_draws else np.broadcast_to(x, (draws, *x.shape))
        for x, has_draws in zip(values, batched, strict=True)
    ]


def align(x: np.ndarray, has_draws: bool, ndim: int) -> np.ndarray:
    """Pad ``x`` behind its draws, so that it broadcasts against an array of ``ndim`` axes."""
    return x.reshape(len(x), *[1] * (ndim - x.ndim), *x.shape[1:]) if has_draws else x


@kernel.register(TypeCastingOp)
@kernel.register(SpecifyShape)
@kernel.register(ScalarFromTensor)
@kernel.register(TensorFromScalar)
def _identity(op: Op, node: Apply, batched: Flags) -> Kernel:
    if isinstance(op, ScalarFromTensor):
        return lambda x: x[()]
    return lambda x, *_: np.asarray(x)


@kernel.register(Shape)
@kernel.register(Shape_i)
def _shape(op: Op, node: Apply, batched: Flags) -> Kernel:
    return lambda x: np.array(x.shape[batched[0] :], dtype="int64")[getattr(op, "i", ALL)]


@kernel.register(DimShuffle)
def _dimshuffle(op: Op, node: Apply, batched: Flags) -> Kernel:
    lead = int(batched[0])
    order = [*range(lead), *(axis + lead for axis in (*op.shuffle, *op.drop))]
    kept = (None if axis == "x" else ALL for axis in op.new_order)
    index = (*[ALL] * lead, *kept, *[0] * len(op.drop))
    if order == sorted(order):
        return lambda x: x[index]
    return lambda x: x.transpose(order)[index]


@kernel.register(CAReduce)
def _reduce(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    ufunc = library_function(op.scalar_op)
    if not isinstance(ufunc, np.ufunc):
        return None
    axis, dtype = _reduced(node), working_dtype(node.outputs[0].dtype)

    def run(x: np.ndarray) -> np.ndarray:
        if axis == (-1,) and ufunc is np.add and x.dtype.kind == "f" and x.flags.c_contiguous:
            return x @ np.ones(x.shape[-1])
        # NumPy is slow to reduce a short last axis, such as a mixture's components.
        if axis in ((-1,), (-2,)) and x.size > 1024 and max(x.shape[axis[0] :]) <= 4:
            x = np.ascontiguousarray(np.moveaxis(x, axis[0], 0))
            return ufunc.reduce(x, 0, dtype)
        return ufunc.reduce(x, axis, dtype)

    return run


@kernel.register(ProdWithoutZeros)
def _product_without_zeros(op: Op, node: Apply, batched: Flags) -> Kernel:
    return lambda x: np.where(x == 0, 1, x).prod(_reduced(node)) * x.any(_reduced(node))


@kernel.register(CumOp)
def _cumulative(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if op.axis is None:
        return None
    axis = _from_end(op.axis, node)
    return lambda x: (np.cumsum if op.mode == "add" else np.cumprod)(x, axis)


@kernel.register(SortOp)
def _sort(op: Op, node: Apply, batched: Flags) -> Kernel:
    return lambda *values: np.sort(values[0], _from_end(int(compat.axis_of(op, values)[0]), node))


@kernel.register(Reshape)
def _reshape(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if batched[1]:
        return None
    return lambda x, shape: x.reshape((*x.shape[: batched[0]], *shape))


@kernel.register(Alloc)
def _alloc(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if any(batched[1:]):
        return None
    return lambda x, *shape: np.broadcast_to(
        align(x, batched[0], len(shape) + 1), (*x.shape[: batched[0]], *map(int, shape))
    )


@kernel.register(MakeVector)
def _make_vector(op: Op, node: Apply, batched: Flags) -> Kernel:
    if not any(batched):
        return lambda *values: np.array(values, working_dtype(op.dtype))

    def run(*values: np.ndarray) -> np.ndarray:
        result = np.empty((len(values[batched.index(True)]), len(values)), working_dtype(op.dtype))
        for i, value in enumerate(values):
            result[:, i] = value
        return result

    return run


@kernel.register(Join)
def _join(op: Op, node: Apply, batched: Flags) -> Kernel:
    ndim, flags = node.outputs[0].ndim, compat.axis_of(op, batched)[1]

    def run(*values: Any) -> np.ndarray:
        axis, parts = compat.axis_of(op, values)
        return np.concatenate(_all_batched(parts, flags), int(axis) % ndim - ndim)

    return run


@kernel.register(Split)
def _split(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if len(node.outputs) == 1:
        return lambda x, *_: x
    if any(batched[1:]):
        return None

    def run(*values: Any) -> list[np.ndarray]:
        axis, (x, sizes) = compat.axis_of(op, values)
        return np.split(x, np.cumsum(sizes)[:-1], _from_end(int(axis), node))

    return run


@kernel.register(ExtractDiag)
def _diagonal(op: Op, node: Apply, batched: Flags) -> Kernel:
    axes = _from_end(op.axis1, node), _from_end(op.axis2, node)
    return lambda x: x.diagonal(op.offset, *axes)


@kernel.register(Subtensor)
def _slice(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if any(batched[1:]):
        return None
    lead = (ALL,) * batched[0]
    return lambda x, *indices: x[lead + compat.index_of(op, indices)]


@kernel.register(IncSubtensor)
def _update_slice(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if any(batched[2:]):
        return None
    lead = (ALL,) * any(batched)

    def run(x: np.ndarray, y: np.ndarray, *indices: Any) -> np.ndarray:
        out = np.array(_all_batched([x, y], batched[:2])[0], order="C")
        index = (*lead, *compat.index_of(op, indices))
        y = align(y, batched[1], out[index].ndim)
        out[index] = y if op.set_instead_of_inc else out[index] + y
        return out

    return run


def positions(op: Op, shape: tuple[int, ...], indices: Sequence[Any], batched: Flags) -> np.ndarray:
    """Return where in one flattened draw an advanced index points, behind an axis of draws."""
    grid = np.arange(prod(shape)).reshape(shape)
    if not any(batched):
        return grid[compat.index_of(op, indices)][None]
    ndim = 1 + max(x.ndim - flag for x, flag in zip(indices, batched, strict=True))
    return grid[tuple(align(x, flag, ndim) for x, flag in zip(indices, batched, strict=True))]


def _can_index(op: Op, indices: Sequence[Any], batched: Flags) -> bool:
    """An index that varies by draw must be integer arrays on the leading axes."""
    return not any(batched) or all(
        getattr(x, "dtype", "").startswith(("int", "uint")) for x in compat.index_of(op, indices)
    )


def offset(places: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Turn positions in one draw of ``x`` into positions in all of it."""
    return places + align(np.arange(len(x)) * x[0].size, True, places.ndim)


def _gather(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if not any(batched):
        return lambda x, *indices: x[compat.index_of(op, indices)]
    if not _can_index(op, node.inputs[1:], batched[1:]):
        return None

    def run(x: np.ndarray, *indices: Any) -> np.ndarray:
        places = positions(op, x.shape[batched[0] :], indices, batched[1:])
        if not any(batched[1:]):
            return x.reshape(len(x), -1).take(places[0], axis=1)
        return x.take(offset(places, x) if batched[0] else places)

    return run


def _scatter(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if not any(batched):
        as_one_draw: Any = _scatter(op, node, [True, *batched[1:]])
        return lambda x, *rest: as_one_draw(x[None], *rest)[0]
    if not _can_index(op, node.inputs[2:], batched[2:]):
        return None

    def run(*values: Any) -> np.ndarray:
        draws = len(values[batched.index(True)])
        x = np.broadcast_to(values[0], (draws, *values[0].shape[batched[0] :]))
        targets = offset(positions(op, x.shape[1:], values[2:], batched[2:]), x)
        y = np.broadcast_to(align(values[1], batched[1], targets.ndim), targets.shape)
        if op.set_instead_of_inc or getattr(op, "ignore_duplicates", False):
            out = x.flatten()
            out[targets] = y if op.set_instead_of_inc else out[targets] + y
            return out.reshape(x.shape)
        sums = np.bincount(targets.ravel(), y.ravel(), x.size)
        return x + sums.reshape(x.shape).astype(x.dtype, copy=False)

    return run


for _op in compat.GATHER_OPS:
    kernel.register(_op, _gather)
for _op in compat.SCATTER_OPS:
    kernel.register(_op, _scatter)
