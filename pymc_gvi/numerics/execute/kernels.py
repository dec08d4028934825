"""NumPy versions of PyTensor's Ops that take a leading axis of draws.

A rule gets a node, and a flag for each input that says whether it has that axis. It returns a
function of arrays, or None to have the interpreter call the Op once per draw.
"""

from collections.abc import Sequence
from functools import partial, singledispatch
from math import prod
from typing import Any

import numpy as np
from pytensor import sparse
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Op
from pytensor.tensor.basic import (
    Alloc,
    AllocDiag,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, ProdWithoutZeros
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import SortOp
from pytensor.tensor.subtensor import IncSubtensor, Subtensor
from scipy.linalg import lapack

from pymc_gvi import compat
from pymc_gvi.numerics.execute.elementwise import Kernel, library_function, working_dtype

Flags = Sequence[bool]
ALL = slice(None)
#: A stack of matrices up to this size is factorised all at once, a column at a time.
SMALL_MATRIX = 6


@singledispatch
def kernel(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    function = compat.AXIS_FUNCTIONS.get(type(op))
    if function is None or not isinstance(op.axis, int):
        return None
    return partial(function, axis=_from_end(op.axis, node))


def _from_end(axis: int, node: Apply) -> int:
    ndim = node.inputs[0].ndim
    return axis % ndim - ndim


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
    index = (
        *[ALL] * lead,
        *(None if axis == "x" else ALL for axis in op.new_order),
        *[0] * len(op.drop),
    )
    if order == sorted(order):
        return lambda x: x[index]
    return lambda x: x.transpose(order)[index]


@kernel.register(CAReduce)
def _reduce(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    ufunc = library_function(op.scalar_op)
    if not isinstance(ufunc, np.ufunc):
        return None
    axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
    axis = tuple(_from_end(a, node) for a in axes)
    dtype = working_dtype(node.outputs[0].dtype)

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
    axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
    axis = tuple(_from_end(a, node) for a in axes)
    return lambda x: np.where(x == 0, 1, x).prod(axis) * x.any(axis)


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


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b``, as one matrix product wherever one side is shared by the whole stack."""
    if a.shape[-1] == 1:
        return a * b
    if a.size == 0 or b.size == 0:
        return a @ b
    if a.ndim > 2 and a.ndim >= b.ndim and b.size == b.shape[-2] * b.shape[-1]:
        product = a.reshape(-1, a.shape[-1]) @ b.reshape(b.shape[-2:])
        return product.reshape(*a.shape[:-1], b.shape[-1])
    if b.shape[-1] == 1 and b.ndim > 2 and b.ndim >= a.ndim and a.shape[-2] > 1:
        return _matmul(b.mT, a.mT).mT
    return a @ b


def _factor_each(routine: Kernel, matrices: np.ndarray, lower: bool) -> np.ndarray:
    """Apply a LAPACK routine that gives a triangle. A failure gives NaN, as in PyMC."""
    out = np.empty(matrices.shape)
    if matrices.size == 0:
        return out
    size = matrices.shape[-1]
    if (
        size <= SMALL_MATRIX and matrices.size > 4 * size**3
    ):  # small ones, such as one for each of many groups
        by_columns = _inverses if routine is lapack.dtrtri else _choleskys
        return by_columns(matrices) if lower else by_columns(matrices.mT).mT
    stack = out.reshape(-1, size, size)
    for i, matrix in enumerate(matrices.reshape(stack.shape)):
        result, failed = routine(matrix, lower=lower)
        stack[i] = np.nan if failed else result
    return np.tril(out) if lower else np.triu(out)


def _choleskys(matrices: np.ndarray) -> np.ndarray:
    out = np.zeros(matrices.shape)
    for j in range(out.shape[-1]):
        column = matrices[..., j:, j] - (out[..., j:, :j] * out[..., j, None, :j]).sum(axis=-1)
        out[..., j:, j] = column / np.sqrt(column[..., :1])
    return out


def _inverses(triangles: np.ndarray) -> np.ndarray:
    out = np.zeros(triangles.shape)
    for i, unit in enumerate(np.eye(out.shape[-1])):
        known = (triangles[..., i, :i, None] * out[..., :i, :]).sum(axis=-2)
        out[..., i, :] = (unit - known) / triangles[..., i, i, None]
    return out


@singledispatch
def _stacked(op: Op) -> Kernel | None:
    """Return a function for a matrix Op that broadcasts over any leading axes."""
    return None


@_stacked.register(AllocDiag)
def _diagonal_matrix(op: Op) -> Kernel | None:
    if op.offset or op.inner_inputs[0].ndim > 1:
        return None
    return lambda x: np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0)


@_stacked.register(Dot)
def _dot(op: Op) -> Kernel:
    return _matmul


@_stacked.register(compat.Cholesky)
def _cholesky(op: Op) -> Kernel:
    return lambda a: _factor_each(lapack.dpotrf, a, op.lower)


@_stacked.register(compat.SolveTriangular)
@_stacked.register(compat.CholeskySolve)
def _solve(op: Op) -> Kernel | None:
    if getattr(op, "unit_diagonal", False):
        return None

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inverse = _factor_each(lapack.dtrtri, a, op.lower)
        if isinstance(op, compat.CholeskySolve):
            inverse = inverse.mT @ inverse if op.lower else inverse @ inverse.mT
        return _matmul(inverse, b) if op.b_ndim == 2 else _matmul(inverse, b[..., None])[..., 0]

    return run


@kernel.register(Dot)
@kernel.register(Blockwise)
@kernel.register(compat.Cholesky)
@kernel.register(compat.CholeskySolve)
@kernel.register(compat.SolveTriangular)
def _matrix_op(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    return _stacked(getattr(op, "core_op", op))


@kernel.register(sparse.StructuredDot)
@kernel.register(sparse.Dot)
def _sparse_product(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    """Multiply a fixed sparse matrix, on either side, by the matrices of all draws at once."""
    kinds = [isinstance(x.type, sparse.SparseTensorType) for x in node.inputs]
    if kinds == list(batched) or kinds[0] == kinds[1] or batched[0] == batched[1]:
        return None
    if any(x.ndim != 2 for x in node.inputs):
        return None

    def on_the_left(matrix: Any, x: np.ndarray) -> np.ndarray:
        product = matrix @ x.swapaxes(0, 1).reshape(x.shape[1], -1)
        return product.reshape(-1, len(x), x.shape[2]).swapaxes(0, 1)

    return on_the_left if kinds[0] else lambda x, matrix: on_the_left(matrix.T, x.mT).mT
