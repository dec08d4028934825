"""A smooth but dear function of a few numbers, read from a table that fills as it is used.

The knots are fixed, so a value does not depend on what was asked before. Each cell is checked
against the function at its centre, and where the two disagree the function itself is used.
"""

from collections.abc import Sequence
from functools import reduce
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort

from pymc_gvi.compat import OpWithPullback
from pymc_gvi.numerics.execute.elementwise import Kernel
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.kernels import Flags, kernel
from pymc_gvi.numerics.execute.rewrites import substitute, with_gradient

#: The knots lie this far apart and reach this far from zero, with one more at each end.
STEP, REACH = 0.25, 30
KNOTS = 2 * round(REACH / STEP) + 3
#: The most knots of one table, and the settings whose tables are kept.
MOST_KNOTS, MOST_KEPT = 2e7, 16
#: The largest error that a cell may have at its centre.
TOLERANCE = 5e-4
#: The points that are computed at a time.
BATCH = 512
#: Turns the values at -1, 0, 1 and 2 into the coefficients of the cubic through them.
CUBIC = np.linalg.inv(np.vander([-1.0, 0, 1, 2], increasing=True))
UNKNOWN, SMOOTH, ROUGH = range(3)


class Tables:
    """A function, and its table for each setting.

    Parameters
    ----------
    inputs
        The setting, a vector of levels, and a vector for each coordinate.
    levels
        How many there are. Nothing is interpolated between them.
    """

    def __init__(self, inputs: Sequence[Variable], output: Variable, levels: int) -> None:
        self.inputs, self.output, self._levels = inputs, output, levels
        self._strides = KNOTS ** np.arange(len(inputs) - 2)
        self._size = KNOTS ** len(self._strides)
        self._program = Program(inputs, [output])
        self._kept: dict[float, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple]:
        return Tables, (self.inputs, self.output, self._levels)

    def __call__(
        self, setting: np.ndarray, level: np.ndarray, *points: np.ndarray
    ) -> list[np.ndarray]:
        """Return the values, and the slopes in each coordinate."""
        index, cells, shares = self._places(level, points)
        is_inside = reduce(np.logical_and, [abs(x) < REACH for x in points])
        values, states = self._filled(setting.item(), np.asarray(index), is_inside)
        found = self._read(values[None], level * self._size, cells, shares)
        if (is_rough := (states != SMOOTH) | ~is_inside).any():
            levels, *rough = (x[is_rough] for x in np.broadcast_arrays(level, *points))
            found[:, is_rough] = self._by_differences(setting.item(), levels, np.array(rough))
        return [found[i, ...] for i in range(len(found))]

    def as_far_as_known(self, setting: Any, level: Any, *points: Any) -> list[Any]:
        """Read the table as it stands, in any array library. What it lacks is taken for zero."""
        values = np.nan_to_num(self._table(np.asarray(setting).item())[0])[None]
        index, _, shares = self._places(level, points)
        values = index.__array_namespace__().asarray(values)
        found = interpolated(values, index, self._strides, shares)
        return [found[0], *(found[1:] / STEP)]

    def _places(self, level: Any, points: Sequence[Any]) -> tuple[Any, list, list]:
        """Return the place of each cell in the table and on each axis, and the shares of it."""
        index, cells, shares = level * self._size, [], []
        for x, stride in zip(points, self._strides.tolist(), strict=True):
            xp = x.__array_namespace__()
            place = xp.fmin(xp.fmax(x + REACH, 0), 2 * REACH - 1e-4) / STEP
            cells.append(place.astype(int))
            shares.append(place - cells[-1])
            index = index + stride * cells[-1]
        return index, cells, shares

    def _read(self, values: np.ndarray, index: Any, cells: list, shares: list) -> np.ndarray:
        """Where only one coordinate differs by row, the others make one line for each draw."""
        *outer, inner = order = sorted(range(len(cells)), key=lambda i: np.size(cells[i]))
        index = np.asarray(index + sum(cells[i] * self._strides[i] for i in outer))
        knots = np.arange(np.min(cells[inner], initial=KNOTS), np.max(cells[inner], initial=0) + 4)
        if outer and index.size * len(knots) < np.broadcast(index, cells[inner]).size:
            lines = index[..., None] + knots * self._strides[inner]
            outer_shares = [shares[i][..., None] for i in outer]
            lines = interpolated(values, lines, self._strides[outer], outer_shares)
            starts = len(knots) * np.arange(index.size).reshape(index.shape) - knots[0]
            lines = lines.reshape(len(lines), -1)
            found = interpolated(lines, starts + cells[inner], [1], [shares[inner]])
        else:
            index = np.asarray(index + cells[inner] * self._strides[inner])
            found = interpolated(values, index, self._strides[order], [shares[i] for i in order])
        found[1:] = found[1 + np.argsort(order)] / STEP
        return found

    def _table(self, setting: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the knots' values, which of those are known, and the state of each cell."""
        if (table := self._kept.get(setting)) is None:
            size = self._size * self._levels
            table = np.zeros(size), np.zeros(size, bool), np.zeros(size, np.int8)
            self._kept = dict([*self._kept.items(), (setting, table)][-MOST_KEPT:])
        return table

    def _filled(
        self, setting: float, index: np.ndarray, is_inside: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Work out the cells that are new. Return the knots' values, and each cell's state."""
        with self._lock:
            values, is_known, states = self._table(setting)
            if (is_new := (states.take(index) == UNKNOWN) & is_inside).any():
                cells, count = pd.unique(index[is_new]), len(self._strides)
                around = self._strides @ np.indices([4] * count).reshape(count, -1)
                knots = np.unique(cells[:, None] + around)
                knots = knots[~is_known[knots]]
                levels, places = np.divmod(np.r_[knots, cells], self._size)
                offsets = np.repeat([-1, 0.5], [len(knots), len(cells)])
                places = places // self._strides[:, None] % KNOTS + offsets
                exact = self._exact(setting, levels, places * STEP - REACH)
                values[knots], is_known[knots] = exact[: len(knots)], True
                found = interpolated(values[None], cells, self._strides, [0.5] * count)[0]
                errors = abs(found - exact[len(knots) :])
                states[cells] = np.where(errors < TOLERANCE, SMOOTH, ROUGH)
            return values, states.take(index)

    def _by_differences(self, setting: float, levels: np.ndarray, points: np.ndarray) -> np.ndarray:
        steps = 1e-3 * np.eye(len(points))
        moved = np.hstack([points + x[:, None] for x in (0 * steps[0], *steps, *-steps)])
        found = self._exact(setting, np.resize(levels, moved.shape[1]), moved)
        found = found.reshape(-1, len(levels))
        return np.vstack([found[0], np.subtract(*np.split(found[1:], 2)) / 2e-3])

    def _exact(self, setting: float, levels: np.ndarray, points: np.ndarray) -> np.ndarray:
        parts = (slice(i, i + BATCH) for i in range(0, len(levels), BATCH))
        found = [self._program(np.array(setting), levels[x], *points[:, x])[0] for x in parts]
        return np.concatenate(found)


def interpolated(tables: Any, index: Any, strides: Any, shares: Sequence[Any]) -> Any:
    """Interpolate each row of ``tables`` by cubics, and append the first one's slopes.

    ``index`` is the knot before each point's cell, and ``shares`` say how far into that it lies.
    """
    xp = tables.__array_namespace__()
    for stride in reversed(strides):
        index = index + stride * np.arange(4).reshape(4, *[1] * index.ndim)
    found = xp.take(tables, index, axis=1)
    for t in shares:
        coefficients = xp.moveaxis(CUBIC @ found.reshape(len(found), 4, -1), 1, 0)
        a, b, c, d = coefficients.reshape(4, len(found), *found.shape[2:])
        slope = b[:1] + t * (2 * c[:1] + 3 * t * d[:1])
        found = xp.concatenate([a + t * (b + t * (c + t * d)), slope])
    return found


class Lookup(OpWithPullback):
    """Maps a setting, a level and coordinates to the function's value and its slopes."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    def make_node(self, setting: Variable, *points: Variable) -> Apply:
        like = pt.add(*points).astype("float64").type
        padded = [pt.atleast_Nd(x, n=like.ndim) for x in points]
        return Apply(self, [setting, *padded], [like() for _ in points])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        for output, result in zip(outputs, self.tables(*inputs), strict=True):
            output[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i > 1, *[False] * (len(node.outputs) - 1)] for i in range(len(node.inputs))]

    def pullback(self, inputs: list, outputs: list, slopes: list) -> list[Variable]:
        found = [
            (slopes[0] * slope).sum(np.flatnonzero(x.broadcastable).tolist(), keepdims=True)
            for x, slope in zip(inputs[2:], outputs[1:], strict=True)
        ]
        return [DisconnectedType()(), DisconnectedType()(), *found]


@kernel.register(Lookup)
def _lookup(op: Op, node: Apply, batched: Flags) -> Kernel | None:
    return None if batched[0] else op.tables


def untabulated(outputs: Sequence[Variable]) -> list[Variable]:
    """Put each function in the place of its table, which compilers know nothing of."""
    memo: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        if isinstance(node.op, Lookup):
            (setting, *points), tables = substitute(node.inputs, memo), node.op.tables
            points = pt.broadcast_arrays(*points)
            given = zip(tables.inputs, [setting, *(x.ravel() for x in points)], strict=True)
            slopes = with_gradient(tables.output.sum(), tables.inputs[2:], [], False)[1:]
            found = substitute([tables.output, *slopes], dict(given))
            for output, x in zip(node.outputs, found, strict=True):
                memo[output] = pt.specify_shape(x.reshape(points[0].shape), output.type.shape)
    return substitute(outputs, memo) if memo else list(outputs)
