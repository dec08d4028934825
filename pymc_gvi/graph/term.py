"""One term of the objective, evaluated in chunks of draws and rows."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from timeit import repeat
from typing import Any, Literal

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, disconnected_grad
from pytensor.graph import Variable, ancestors

from pymc_gvi.graph.layout import Layout
from pymc_gvi.graph.observation import ONE_ROW, Observation
from pymc_gvi.graph.rows import ALL_ROWS, RowIndex, RowSlicer
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.numerics.execute.backend import Function, build
from pymc_gvi.numerics.execute.inspection import by_value, is_elementwise
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import (
    merge_branches,
    split_checks,
    stabilise,
    substitute,
    with_gradient,
)

#: Elements in the largest array of a chunk. At this size the arrays stay in the processor's cache.
CHUNK_ELEMENTS = 2**16
#: Elements computed in a call, above which threads repay their start.
THREADED_WORK = 4e6
#: The elements that an Op is counted as if it takes milliseconds, as an ODE's solver does.
SLOW_OP = 10**7

_ROUNDINGS = (ps.Floor, ps.Ceil, ps.Trunc, ps.Sign, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)

#: Stands in for the rows' counts, where they are not used.
ONCE = np.ones(1)
#: With up to this many elements for each draw, a chunk takes all the rows.
MAX_WHOLE = CHUNK_ELEMENTS // 4

#: Whether a gradient is wanted. With "only", the values may be left at zero.
Gradient = bool | Literal["only"]
Chunk = tuple[slice, RowIndex, slice]


@dataclass(frozen=True, eq=False)
class Setting:
    """The inputs of a loss: its power, and any ``row_inputs`` that are not at their default."""

    power: float = 1.0
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)


#: A number stands for a power alone.
Power = float | Setting


class Term:
    """Named graphs with one entry per row, of which ``"loss"`` enters the objective.

    Parameters
    ----------
    graphs
        Each has the rows on its first axis. Without an observation, the term is one row.
    power
        The input for a loss's beta or gamma.
    theta
        Any flat draw, to find shapes at.
    """

    def __init__(
        self,
        graphs: Mapping[str, Variable],
        layout: Layout,
        theta: np.ndarray,
        backend: str,
        observation: Observation | None = None,
        power: Variable | None = None,
    ) -> None:
        outputs, conditions = split_checks(list(graphs.values()))
        outputs = merge_branches(stabilise([*outputs, *conditions]))
        used = set(ancestors(outputs))
        # A term that involves no variable still needs an input to count the draws by.
        self._slots = [slot for slot in layout if slot.input in used] or [next(iter(layout))]
        self._size, self._backend, self._theta = layout.size, backend, theta[None]
        self._power = pt.dscalar("power") if power is None else power
        self._whole = observation.value if observation else pt.dscalar("value")
        self.data = observation.data if observation else np.zeros(())
        self._weights = observation.weights if observation else ONE_ROW

        examples = {slot.input: slot.read(self._theta)[0] for slot in self._slots}
        examples |= {self._power: np.array(1.5), self._whole: self.data}
        inputs = observation.row_inputs if observation else {}
        self._defaults = {x.name: np.broadcast_to(y, x.type.shape) for x, y in inputs.items()}
        examples |= dict(zip(inputs, self._defaults.values(), strict=True))
        slicer = RowSlicer(outputs, examples)
        #: The shape of the losses at one draw.
        self.shape = slicer.shapes[outputs[list(graphs).index("loss")]]
        self.rows = slicer.rows = self.shape[0] if observation and self.shape else 1
        follows_rows = self.rows > 1 and self.data.shape[:1] == (self.rows,)
        self._value = slicer.free(self._whole) if follows_rows else self._whole
        self._row_inputs = [slicer.free(x) if self.rows > 1 else x for x in inputs]
        outputs = [slicer.slice(output) for output in outputs]
        self.names, self._graphs = list(graphs), dict(zip(graphs, outputs, strict=False))
        self._valid = pt.constant(np.array(True))
        for condition in outputs[len(graphs) :]:
            self._valid &= condition.all()
        self._columns, self._table = slicer.columns, slicer.table()
        #: How many rows of the data each of the chosen ones stands for.
        self._times = pt.dvector("times")
        self._functions: dict[Any, Function] = {}
        self._gradients: dict[bool, list[Variable]] = {}

    @property
    def variables(self) -> list[str]:
        """The free variables that the term involves."""
        used = set(ancestors([self._graphs["loss"]]))
        return [slot.name for slot in self._slots if slot.input in used]

    @property
    def variables_in_steps(self) -> list[str]:
        """The free variables that pass through a comparison or a rounding."""
        used = set(ancestors(filter(_is_stepped, ancestors([self._graphs["loss"]]))))
        return [slot.name for slot in self._slots if slot.input in used]

    @cached_property
    def differentiable(self) -> bool:
        try:
            self._total_function(True, self._pooled.is_even)
        except (NotImplementedError, NullTypeGradError):  # PyTensor has no other way to ask
            return False
        return True

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + sum(column.nbytes for column in self._table.select(ALL_ROWS))

    def predictors(self, rows: np.ndarray) -> np.ndarray:
        """Return a table of the numbers that the chosen rows take from the model's data."""
        return self._table.side_by_side(rows)

    def cost(self, rows: int | None = None) -> int:
        """Return the number of elements computed for one draw."""
        fixed, per_row, _ = self._work
        return fixed + per_row * (len(self._pooled) if rows is None else rows)

    @cached_property
    def calls(self) -> int:
        """The calls of NumPy that the loss takes, however few the draws."""
        program = self._loss_program
        before = sum(loop.operations for loop in program.loops)
        if program.loops:
            program(*self._arguments(self._theta, 1.5, slice(1)))
        return len(program) + sum(loop.operations for loop in program.loops) - before

    def total(
        self,
        thetas: np.ndarray,
        gradient: Gradient = True,
        power: Power = 1.0,
        weights: RowWeights | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the summed loss of each draw and its gradient, which is zero if not asked for.

        The rows count by ``weights``, by default the observation's own. Their counts may have a
        first axis of draws. A draw with invalid parameters has an infinite loss.
        """
        rows = self._counted(weights)
        if rows.counts.ndim > 1:
            return self._sum(self._masked_gradient, thetas, power, rows)
        is_even = self._pooled.is_even and rows.is_even
        values, slopes = self._sum(self._total_function(gradient, is_even), thetas, power, rows)
        if np.isnan(slopes).any():
            lost = np.flatnonzero(np.isnan(slopes).any(axis=1) & (values < np.inf))
            if lost.size and gradient == "only":
                slopes[lost] = self.total(thetas[lost], True, power, weights)[1]
            elif lost.size:
                slopes[lost] = self._sum(self._guarded_gradient, thetas[lost], power, rows)[1]
        return values, slopes

    def graph(
        self,
        theta: Variable,
        state: Variable,
        power: Power = 1.0,
        weights: RowWeights | None = None,
    ) -> Variable:
        """Return :meth:`total` as a graph of one draw, and of the discrete variables' ``state``."""
        rows = self._counted(weights)
        values = self._arguments(self._theta, power, rows.index, rows.counts)
        pairs = zip(self._inputs(), values, strict=True)
        given = {x: pt.constant(np.array(value, x.dtype)) for x, value in pairs}
        flat = pt.concatenate([theta, state])
        for slot in self._slots:
            given[slot.input] = flat[slot.columns].reshape(slot.shape).astype(slot.input.dtype)
        total, valid = substitute([self._total(rows.is_even), self._valid], given)
        return rows.scale * total + disconnected_grad(pt.switch(valid, 0.0, np.inf))

    def _counted(self, weights: RowWeights | None) -> RowWeights:
        return self._pooled if weights is None or weights is self._weights else weights

    def _sum(
        self, function: Function, thetas: np.ndarray, power: Power, rows: RowWeights
    ) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = np.zeros(len(thetas)), np.zeros((len(thetas), self._size))
        is_own, counts = rows is self._pooled, rows.counts
        is_whole = is_own and len(rows) == self.rows
        chunks, count = self._chunks(len(thetas), ALL_ROWS if is_whole else rows.index)
        # With the same rows in every call, all that depends on the data alone is computed once.
        same = (power, rows, id(self.data)) if chunks[-1][2].start == 0 else None
        if counts.ndim > 1:
            counts = counts.repeat(len(thetas) // len(counts), axis=0)

        def run(chunk: Chunk) -> list[np.ndarray]:
            draws, chosen, places = chunk
            arguments = partial(self._arguments, thetas[draws], power, chosen)
            if counts.ndim > 1:
                return function(*arguments(), counts[draws, places])
            return function(*arguments(counts[places]), same=same)

        with np.errstate(invalid="ignore", over="ignore"):
            for (draws, _, _), (total, valid, *parts) in self._map(run, chunks, len(thetas), count):
                values[draws] += np.where(valid, total, np.inf)
                for slot, part in zip(self._continuous, parts, strict=False):
                    slopes[draws, slot.columns] += part.reshape(len(part), slot.size)
            if rows.scale == 1:
                return values, slopes
            return values * rows.scale, slopes * rows.scale

    @cached_property
    def _pooled(self) -> RowWeights:
        used = by_value([self._graphs["loss"], self._valid])
        is_rowwise = self._value is not self._whole and not used & {self._whole, self._columns[0]}
        return self._table.pooled(self.data, self._weights) if is_rowwise else self._weights

    def pointwise(
        self,
        names: Sequence[str],
        thetas: np.ndarray,
        power: Power = 1.0,
        rows: RowIndex = ALL_ROWS,
        values: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Return the named graphs at each draw and row.

        ``values`` stands in for the observed data of those rows, with one data set for each draw.
        """
        key = (*names, values is None)
        if key not in self._functions:
            outputs = [self._graphs[name] for name in names]
            self._functions[key] = self._build(outputs, batch_value=values is not None)
        chunks, count = self._chunks(len(thetas), rows)

        def run(chunk: Chunk) -> list[np.ndarray]:
            arguments = self._arguments(thetas[chunk[0]], power, chunk[1])
            if values is not None:
                arguments[-1] = values[chunk[0], chunk[2]] if self.rows > 1 else values[chunk[0]]
            return self._functions[key](*arguments)

        shape = (count, *self.shape[1:]) if self.rows > 1 else self.shape
        results = [np.empty((len(thetas), *shape)) for _ in names]
        for (draws, _, place), parts in self._map(run, chunks, len(thetas), count):
            for result, part in zip(results, parts, strict=True):
                result[(draws, place) if self.rows > 1 else draws] = part
        return results

    @cached_property
    def _continuous(self) -> list:
        return [slot for slot in self._slots if not slot.discrete]

    def _inputs(self) -> list[Variable]:
        whole = [] if self._value is self._whole else [self._whole]
        inputs = [slot.input for slot in self._slots]
        by_row = [*self._columns, *self._row_inputs]
        return [*inputs, self._power, self._times, *by_row, *whole, self._value]

    def _arguments(
        self, thetas: np.ndarray, power: Power, rows: RowIndex, times: np.ndarray = ONCE
    ) -> list[np.ndarray]:
        data = [self.data] if self._value is self._whole else [self.data, self.data[rows]]
        values = [slot.read(thetas) for slot in self._slots]
        setting = power if isinstance(power, Setting) else Setting(power)
        arrays = (setting.arrays.get(name, x) for name, x in self._defaults.items())
        by_row = [*self._table.select(rows), *(x[rows] if self.rows > 1 else x for x in arrays)]
        return [*values, np.array(float(setting.power)), times, *by_row, *data]

    def _build(self, outputs: Sequence[Variable], batch_value: bool = False) -> Function:
        batched = [slot.input for slot in self._slots] + [self._value] * batch_value
        return build(self._inputs(), outputs, batched, self._backend)

    def _total(self, is_even: bool) -> Variable:
        losses = self._graphs["loss"]
        return (losses if is_even else losses.T * self._times).sum()

    def _total_function(self, gradient: Gradient, is_even: bool) -> Function:
        if (gradient, is_even) not in self._functions:
            outputs = [self._total(is_even), self._valid]
            if gradient and self._continuous:
                if is_even not in self._gradients:
                    # Rewriting pays on many rows, but takes minutes on a graph of many nodes.
                    is_tidied = sum(1 for _ in ancestors(outputs)) < 150 and self.cost() > 2e4
                    self._gradients[is_even] = self._with_gradient(outputs[0], is_tidied)
                outputs = self._gradients[is_even]
            if gradient == "only":
                outputs = [pt.constant(0.0), pt.constant(np.array(True)), *outputs[2:]]
            self._functions[gradient, is_even] = self._build(outputs)
        return self._functions[gradient, is_even]

    def _with_gradient(self, total: Variable, tidy: bool = False) -> list[Variable]:
        return with_gradient(total, [x.input for x in self._continuous], [self._valid], tidy)

    @cached_property
    def _guarded_gradient(self) -> Function:
        """The gradient where the unused branch of a switch has an infinite slope."""
        batched, outputs = [x.input for x in self._slots], self._with_gradient(self._total(False))
        return Program(self._inputs(), outputs, batched, zero_wins=True)

    @cached_property
    def _masked_gradient(self) -> Function:
        """The total and its gradient, with a count for each loss at each draw, which may be 0."""
        counts = pt.tensor(dtype="float64", shape=[None] * len(self.shape))
        total = pt.switch(counts > 0, counts * self._graphs["loss"], 0.0).sum()
        batched = [*(slot.input for slot in self._slots), counts]
        inputs = [*self._inputs(), counts]
        return Program(inputs, self._with_gradient(total), batched, zero_wins=True)

    @cached_property
    def _loss_program(self) -> Program:
        batched = [slot.input for slot in self._slots]
        return Program(self._inputs(), [self._graphs["loss"], self._valid], batched)

    @cached_property
    def _work(self) -> tuple[int, int, int]:
        """Elements computed per draw: whatever the rows, per row, and per row in one array."""
        program, own = self._loss_program, 0
        if program.one_by_one:
            # What an Op does inside cannot be counted, so a slow one is told by the clock.
            run = partial(program, *self._arguments(self._theta, 1.5, slice(1)))
            own = SLOW_OP * (min(repeat(run, number=1, repeat=2)) > 7e-4 + 2e-5 * self.calls)
        if self.rows <= 1:
            return own, *program.work(*self._arguments(self._theta, 1.5, ALL_ROWS))
        few, more = (
            program.work(*self._arguments(self._theta, 1.5, np.zeros(n, dtype=int)))
            for n in (64, 128)
        )
        per_row = max((more[0] - few[0]) // 64, 1)
        return own + few[0] - 64 * per_row, per_row, max((more[1] - few[1]) // 64, 1)

    def _chunks(self, draws: int, rows: RowIndex) -> tuple[list[Chunk], int]:
        """Split the work into draws, rows of the data, and those rows' place in the result."""
        chosen = range(self.rows)[rows] if isinstance(rows, slice) else rows
        fixed, per_row, width = self._work
        # Take rows enough that the work which every chunk repeats stays a small part.
        step = max(CHUNK_ELEMENTS // (width * min(draws, 64)), 8 * fixed // per_row, 16)
        step = max(step, len(chosen)) if width * len(chosen) <= max(MAX_WHOLE, 50 * fixed) else step
        batch = max(CHUNK_ELEMENTS // (width * max(min(step, len(chosen)), 1)), 1)
        places = [slice(i, i + step) for i in range(0, max(len(chosen), 1), step)]
        runs = [chosen[place] for place in places]
        parts = [slice(p.start, p.stop) if isinstance(p, range) else p for p in runs]
        batches = [slice(i, i + batch) for i in range(0, draws, batch)]
        return [(x, *run) for run in zip(parts, places, strict=True) for x in batches], len(chosen)

    def _map(
        self, run: Callable[[Chunk], Any], chunks: list[Chunk], draws: int, rows: int
    ) -> Iterable[tuple[Chunk, Any]]:
        is_small = len(chunks) == 1 or draws * self.cost(rows) < THREADED_WORK
        if is_small or self._loss_program.one_by_one:
            yield from zip(chunks, map(run, chunks), strict=True)
            return
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            yield from zip(chunks, pool.map(run, chunks), strict=True)


def _is_stepped(variable: Variable) -> bool:
    is_float = getattr(variable, "dtype", "float").startswith("float")
    return not is_float or is_elementwise(variable, _ROUNDINGS)
