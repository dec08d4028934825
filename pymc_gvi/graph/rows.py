"""Rewrite a graph over all the rows of the data into one over any chosen rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.sort import SortOp
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.subtensor import Subtensor

from pymc_gvi import compat
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.numerics.execute.inspection import dependents
from pymc_gvi.numerics.execute.interpreter import Program, evaluate
from pymc_gvi.numerics.execute.tabulated import Lookup

RowIndex = slice | np.ndarray
ALL_ROWS = slice(None)
#: Equal rows are pooled if at most this share of the rows is left.
MAX_DISTINCT = 0.7
#: The rows that are looked at first.
SAMPLE_ROWS = 50_000


class RowSlicer:
    """Push ``output[rows]`` down a graph, as far as the data.

    Where no rule applies, the variable is computed in full and then indexed, which is slower but
    still right. The sliced graphs take ``columns`` as extra inputs, and ``select`` fills them.

    Parameters
    ----------
    outputs
        The graphs that will be sliced.
    varying
        The inputs that change between calls, each with an example of its value.
    """

    def __init__(self, outputs: Sequence[Variable], varying: Mapping[Variable, np.ndarray]) -> None:
        #: The length of the axis of rows. Set it, from ``shapes``, before slicing.
        self.rows = 1
        self.shapes = Program(list(varying), outputs).shapes(*varying.values())
        self._examples = varying
        self._varying = dependents(outputs, varying)
        self._index = pt.lvector("rows")
        self._sources: list[tuple[Variable, int]] = []
        self.columns = [self._index]
        self._done: dict[tuple[Variable, int], Variable] = {}

    def slice(self, variable: Variable) -> Variable:
        """Return ``variable`` at the chosen rows, if its first axis runs over the rows."""
        has_rows = self.rows > 1 and self.shapes[variable][:1] == (self.rows,)
        return self._take(variable, 0) if has_rows else variable

    def free(self, variable: Variable) -> Variable:
        """Return a new input that stands for the chosen rows of the input ``variable``."""
        taken = pt.tensor(dtype=variable.dtype, shape=(None, *variable.type.shape[1:]))
        return self._done.setdefault((variable, 0), taken)

    def table(self) -> "Table":
        """Compute, once, all that the sliced graphs need of the data."""
        sources = [variable for variable, _ in self._sources]
        arrays = Program(list(self._examples), sources)(*self._examples.values())
        axes = [axis for _, axis in self._sources]
        return Table([(np.arange(self.rows), 0), *zip(arrays, axes, strict=True)])

    def _take(self, variable: Variable, axis: int) -> Variable:
        if variable.type.broadcastable[axis]:
            return variable
        if (variable, axis) not in self._done:
            if variable not in self._varying:
                shape = [None if i == axis else n for i, n in enumerate(variable.type.shape)]
                taken = pt.tensor(dtype=variable.dtype, shape=shape)
                self.columns.append(taken)
                self._sources.append((variable, axis))
            else:
                taken = variable.owner and self._push(variable.owner, variable, axis)
                if taken is None:
                    taken = pt.take(variable, self._index, axis=axis)
            self._done[variable, axis] = taken
        return self._done[variable, axis]

    def _push(self, node: Apply, out: Variable, axis: int) -> Variable | None:
        op, inputs = node.op, node.inputs
        first = inputs[0]

        def rebuild(axes: Mapping[int, int]) -> Variable:
            taken = [self._take(x, axes[i]) if i in axes else x for i, x in enumerate(inputs)]
            return op(*taken, return_list=True)[node.outputs.index(out)]

        if isinstance(op, (Elemwise, Lookup, *compat.ELEMENTWISE_GRAPHS)):
            axes = {i: axis - out.ndim + x.ndim for i, x in enumerate(inputs)}
            return rebuild({i: own for i, own in axes.items() if own >= 0})
        if isinstance(op, Blockwise) and axis < op.batch_ndim(node):
            return rebuild(dict.fromkeys(range(len(inputs)), axis))
        if isinstance(op, SpecifyShape):
            ones = [i for i, is_one in enumerate(out.type.broadcastable) if is_one]
            return pt.specify_broadcastable(self._take(first, axis), *ones)
        if isinstance(op, TypeCastingOp):
            return rebuild({0: axis})
        if isinstance(op, DimShuffle):
            return rebuild({0: op.new_order[axis]})
        if isinstance(op, (CAReduce, *compat.REDUCING_GRAPHS)):
            reduced = {a % first.ndim for a in node.op.axis}
            return rebuild({0: [a for a in range(first.ndim) if a not in reduced][axis]})
        if isinstance(op, Softmax | LogSoftmax | CumOp | SortOp):
            along = compat.axis_of(op, inputs)[0]
            along = evaluate([along])[0] if isinstance(along, Variable) else along
            crosses = along is None or axis in np.atleast_1d(along) % out.ndim
            return None if crosses else rebuild({0: axis})
        if isinstance(op, Dot):
            return rebuild({axis: axis})
        core = getattr(op, "core_op", op)
        if isinstance(core, Dot):
            return rebuild({axis - out.ndim + 2: axis})
        if isinstance(core, compat.SolveTriangular | compat.CholeskySolve) and core.b_ndim == 2:
            return rebuild({1: axis}) if axis == out.ndim - 1 else None
        if isinstance(op, Join):
            parts = {i: axis for i, x in enumerate(inputs) if x.ndim}
            is_whole = all(self.shapes[inputs[i]][axis] == self.rows for i in parts)
            return rebuild(parts) if is_whole else None
        if isinstance(op, Alloc):
            shape = [self._index.size if i == axis else n for i, n in enumerate(self.shapes[out])]
            inner = axis - out.ndim + first.ndim
            return pt.alloc(self._take(first, inner) if inner >= 0 else first, *shape)
        if isinstance(op, Reshape):
            return self._reshape(first, out, axis)
        if isinstance(op, (Subtensor, *compat.GATHER_OPS)):
            return self._indexed(node, axis)
        return None

    def _reshape(self, source: Variable, out: Variable, axis: int) -> Variable | None:
        old, new = self.shapes[source], self.shapes[out]
        for inner, length in enumerate(old):
            if length == self.rows and np.prod(old[:inner]) == np.prod(new[:axis]):
                return self._take(source, inner).reshape((*new[:axis], -1, *new[axis + 1 :]))
        return None

    def _indexed(self, node: Apply, axis: int) -> Variable | None:
        source, *indices = node.inputs
        index = compat.index_of(node.op, indices)
        if isinstance(node.op, Subtensor):
            index += (slice(None),) * (source.ndim - len(index))
            inner = [i for i, entry in enumerate(index) if isinstance(entry, slice)][axis]
            is_whole = index[inner] == slice(None)
            return node.op(self._take(source, inner), *indices) if is_whole else None
        arrays = [x for x in index if isinstance(x, pt.TensorVariable)]
        leads = all(x is y for x, y in zip(arrays, index, strict=False))
        ndim = max((x.ndim for x in arrays), default=0)
        if axis >= ndim or not leads or any(x.dtype == "bool" for x in arrays):
            return None
        taken = {x: self._take(x, i) for x in arrays if (i := axis - ndim + x.ndim) >= 0}
        first = arrays[0]
        if axis == 0 and first in taken and self._counts_the_rows(first, source):
            # take_along_axis, as in a Categorical: the source has the rows too.
            source, shape = self._take(source, 0), (-1, *[1] * (ndim - 1))
            taken[first] = pt.arange(self._index.size).reshape(shape)
        return node.op(source, *(taken.get(x, x) for x in indices))

    def _counts_the_rows(self, index: Variable, source: Variable) -> bool:
        if index in self._varying or self.shapes[source][0] != self.rows:
            return False
        (values,) = Program(list(self._examples), [index])(*self._examples.values())
        return np.array_equal(values.ravel(), np.arange(self.rows))


class Table:
    """The arrays behind a sliced graph's columns, each with its axis of rows."""

    def __init__(self, arrays: Sequence[tuple[np.ndarray, int]]) -> None:
        self._arrays = arrays

    def select(self, rows: RowIndex) -> list[np.ndarray]:
        return [array[(*[ALL_ROWS] * axis, rows)] for array, axis in self._arrays]

    def side_by_side(self, rows: np.ndarray) -> np.ndarray:
        """Return the distinct columns that vary over these rows, as one matrix."""
        parts = [np.moveaxis(x.take(rows, axis), axis, -1) for x, axis in self._arrays[1:]]
        table = np.vstack([np.zeros(len(rows)), *(x.reshape(-1, len(rows)) for x in parts)])
        varies = np.ptp(table, axis=1) > 1e-12 * np.abs(table).max(axis=1)
        distinct = {x.tobytes(): x for x in table[varies]}
        return np.array(list(distinct.values())).reshape(-1, len(rows)).T

    def pooled(self, data: np.ndarray, weights: RowWeights) -> RowWeights:
        """Count each set of equal rows as its first one, if that leaves far fewer."""
        # Where even a sample has next to no repeats, the whole is not worth going through.
        some = weights.index[:: len(weights) // SAMPLE_ROWS + 1]
        if len(some) < len(weights) and self._labels(data, some, 0.995) is None:
            return weights
        if (labels := self._labels(data, weights.index, MAX_DISTINCT)) is None:
            return weights
        firsts = weights.index[np.unique(labels, return_index=True)[1]]
        return replace(weights, index=firsts, counts=np.bincount(labels, weights.counts))

    def _labels(self, data: np.ndarray, rows: np.ndarray, most: float) -> np.ndarray | None:
        """Number the sets of equal rows, unless they are more than this share of the rows."""
        labels = np.zeros(len(rows), dtype=int)
        for array, axis in [(data, 0), *self._arrays[1:]]:
            for column in np.moveaxis(array, axis, -1).reshape(-1, len(data)):
                codes, levels = pd.factorize(column[rows], use_na_sentinel=False)
                labels, sets = pd.factorize(labels * len(levels) + codes)
                if len(sets) > most * len(rows):
                    return None
        return labels
