"""Factorise a sparse precision, and use sparse triangular matrices inside a graph."""

from typing import Any

import numpy as np
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from pymc_gvi.compat import OpWithPullback
from pymc_gvi.numerics.execute.elementwise import Kernel
from pymc_gvi.numerics.execute.kernels import Flags, kernel

#: The most matrices that a triangle keeps.
MAX_KEPT = 40


def factorise(matrix: sparse.sparray, order: str = "NATURAL") -> SuperLU:
    """Return an LU with no pivoting, which for a symmetric matrix is its ``L D L'``."""
    options = {"SymmetricMode": True}
    return splu(matrix.tocsc(), order, diag_pivot_thresh=0, relax=1, panel_size=1, options=options)


def elimination(links: sparse.sparray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order that keeps a Cholesky factor sparse, and that factor's rows and columns."""
    # With no positive entry off the diagonal, nothing cancels in the factor.
    laplacian = sparse.diags_array(links.sum(axis=1) * (1 + 1e-9)) - 1.0 * links
    lu = factorise(laplacian, "MMD_AT_PLUS_A")
    return np.argsort(lu.perm_c), np.array(lu.L.nonzero(), dtype=int)


class Triangle:
    """The places of a triangular matrix's entries, as two rows. It keeps the latest matrices."""

    def __init__(self, places: np.ndarray) -> None:
        self._places = places
        self._known: dict[tuple[int, bool], Any] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Triangle, (self._places,)

    def apply(
        self, values: np.ndarray, rows: np.ndarray, inverse: bool, transposed: bool
    ) -> np.ndarray:
        """Multiply each row by the matrix, or by its inverse, or by the transpose of either.

        ``values`` may hold the entries of another matrix for each row.
        """
        if values.ndim == 2:
            pairs = zip(values, rows[:, None], strict=True)
            return np.vstack([self.apply(x, row, inverse, transposed) for x, row in pairs])
        key = id(values), inverse
        if (known := self._known.get(key)) is None:
            matrix = sparse.csc_array((values, tuple(self._places)))
            # Holding the values keeps their id from being used again.
            known = values, factorise(matrix) if inverse else matrix
            self._known = dict([*self._known.items(), (key, known)][-MAX_KEPT:])
        if inverse:
            return known[1].solve(rows.T, "T" if transposed else "N").T
        return rows @ (known[1] if transposed else known[1].T)

    def __call__(
        self, values: Variable, rows: Variable, inverse: bool = False, transposed: bool = False
    ) -> Variable:
        """Like :meth:`apply`, in a graph. The matrix gets no gradient."""
        return _Apply(self, inverse, transposed)(values, rows)


class _Apply(OpWithPullback):
    __props__ = ("triangle", "inverse", "transposed")

    def __init__(self, triangle: Triangle, inverse: bool, transposed: bool) -> None:
        self.triangle, self.inverse, self.transposed = triangle, inverse, transposed

    def make_node(self, values: Variable, rows: Variable) -> Apply:
        return Apply(self, [values, rows], [rows.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = self.triangle.apply(inputs[0], inputs[1], self.inverse, self.transposed)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(self, inputs: list, outputs: list, slopes: list) -> list[Variable]:
        back = self.triangle(inputs[0], slopes[0], self.inverse, not self.transposed)
        return [DisconnectedType()(), back]


@kernel.register(_Apply)
def _apply(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    if any(batched):
        return None
    return lambda values, rows: op.triangle.apply(values, rows, op.inverse, op.transposed)
