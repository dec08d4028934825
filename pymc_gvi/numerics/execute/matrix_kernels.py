"""Kernels for products, factors and solves of matrices, which take a leading axis of draws."""

from functools import singledispatch
from typing import Any

import numpy as np
from pytensor import sparse
from pytensor.graph import Apply, Op
from pytensor.tensor.basic import (
    AllocDiag,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
from scipy.linalg import lapack

from pymc_gvi import compat
from pymc_gvi.numerics.execute.elementwise import Kernel
from pymc_gvi.numerics.execute.kernels import Flags, kernel

#: A stack of matrices up to this size is factorised all at once, a column at a time.
SMALL_MATRIX = 6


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
    if size <= SMALL_MATRIX and matrices.size > 4 * size**3:  # such as one for each of many groups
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
