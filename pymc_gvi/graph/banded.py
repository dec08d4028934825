"""Solve with and multiply by a banded triangular matrix, inside a graph."""

import numpy as np
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable
from scipy.linalg import lapack

from pymc_gvi.compat import OpWithPullback
from pymc_gvi.graph.elementwise import Kernel
from pymc_gvi.graph.kernels import Flags, kernel


def solve(band: np.ndarray, rows: np.ndarray, transposed: bool) -> np.ndarray:
    """Solve ``L x = row`` or ``L' x = row`` for each row. L's lower band is as LAPACK holds it."""
    if not rows.size:
        return rows
    return lapack.dtbtrs(band, rows.T, uplo="L", trans="T" if transposed else "N")[0].T


def multiply(band: np.ndarray, rows: np.ndarray, transposed: bool) -> np.ndarray:
    result, size = np.zeros(rows.shape), band.shape[1]
    for lag, entries in enumerate(band):
        early, late = np.s_[:, : size - lag], np.s_[:, lag:]
        result[early if transposed else late] += (
            entries[: size - lag] * rows[late if transposed else early]
        )
    return result


class Banded(OpWithPullback):
    """Applies L, or its inverse, or the transpose of either, to rows. L gets no gradient."""

    __props__ = ("inverse", "transposed")

    def __init__(self, inverse: bool, transposed: bool) -> None:
        self.inverse, self.transposed = inverse, transposed

    def make_node(self, band: Variable, rows: Variable) -> Apply:
        return Apply(self, [band, rows], [rows.type()])

    def apply(self, band: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (solve if self.inverse else multiply)(band, rows, self.transposed)

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = self.apply(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(self, inputs: list, outputs: list, slopes: list) -> list[Variable]:
        return [
            DisconnectedType()(),
            Banded(self.inverse, not self.transposed)(inputs[0], slopes[0]),
        ]


@kernel.register(Banded)
def _banded(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    return None if any(batched) else op.apply
