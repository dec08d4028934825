"""Simplify a program for arguments of given shapes, by watching it run once.

With the shapes fixed, much of a gradient's graph is constant: shapes, fills, factors of one, and
switches on the data. On small arrays, each step that is dropped is time saved.
"""

from collections.abc import Collection, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pymc_gvi import compat
from pymc_gvi.numerics.execute.elementwise import Kernel
from pymc_gvi.numerics.execute.kernels import offset, positions

#: A constant is spread to the shape of a result this small, since NumPy is slow to broadcast.
SMALL = 4096
_POWERS: dict[Any, Kernel] = {1: np.positive, 2: np.square, 0.5: np.sqrt, -1: np.reciprocal}


class Step(NamedTuple):
    """A function between slots. ``node`` is None if it cannot be simplified."""

    function: Kernel
    inputs: Sequence[int]
    outputs: Sequence[int]
    node: Apply | None = None
    #: Which inputs have the axis of draws.
    batched: Sequence[bool] = ()


class Schedule:
    """The steps that some outputs need, each with the slots that it is the last to read."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[int], constants: list[Any]) -> None:
        needed, self.outputs, self._steps = set(outputs), outputs, []
        for step in reversed(steps):
            if needed.intersection(step.outputs):
                output = step.outputs if step.outputs[1:] else step.outputs[0]
                self._steps.append((step.function, step.inputs, output, set(step.inputs) - needed))
                needed.update(step.inputs)
        self._steps.reverse()
        self._constants = [x if slot in needed else None for slot, x in enumerate(constants)]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values = [*arguments, *self._constants[len(arguments) :]]
        read = values.__getitem__
        for function, inputs, output, released in self._steps:
            if type(output) is int:
                values[output] = function(*map(read, inputs))
            else:
                for slot, value in zip(output, function(*map(read, inputs)), strict=True):
                    values[slot] = value
            for slot in released:
                values[slot] = None
        return [values[slot] for slot in self.outputs]


def specialise(
    steps: Sequence[Step],
    outputs: Sequence[int],
    values: Sequence[Any],
    varying: Collection[int],
) -> Schedule:
    """Return the schedule for any calls in which only the ``varying`` slots' entries change."""
    simplifier = _Simplifier(values, varying)
    last_read = {slot: i for i, step in enumerate(steps) for slot in step.inputs}
    for i, step in enumerate(steps):
        simplifier.add(step)
        simplifier.forget([x for x in step.inputs if last_read[x] == i and x not in outputs])
    constants = [None if i in simplifier.varying else x for i, x in enumerate(simplifier.values)]
    return Schedule(simplifier.steps, [simplifier.same.get(x, x) for x in outputs], constants)


class _Simplifier:
    def __init__(self, values: Sequence[Any], varying: Collection[int]) -> None:
        self.values, self.varying = list(values), set(varying)
        self.steps: list[Step] = []
        #: Slots that turned out to hold the same as an earlier one.
        self.same: dict[int, int] = {}
        #: Slots whose shape depends on the entries of the arguments, as under a mask.
        self._unshaped: set[int] = set()

    def forget(self, slots: Sequence[int]) -> None:
        for slot in self.varying.intersection(slots).difference(self.same.values()):
            self.values[slot] = None

    def add(self, step: Step) -> None:
        step = step._replace(inputs=[self.same.get(x, x) for x in step.inputs])
        result = step.function(*(self.values[x] for x in step.inputs))
        for slot, value in zip(step.outputs, result if step.outputs[1:] else [result], strict=True):
            self.values[slot] = value
        if self.varying.isdisjoint(step.inputs):
            return
        if not self._has_fixed_shape(step):
            self._unshaped.update(step.outputs)
        elif step.node and not step.outputs[1:]:
            op = step.node.op
            is_fill = isinstance(getattr(op, "scalar_op", None), ps.Second)
            is_filled = is_fill and step.inputs[1] not in self.varying
            if isinstance(op, Shape | Shape_i) or is_filled or np.size(result) == 0:
                return
            if isinstance(op, Elemwise):
                step = self._elementwise(step, op.scalar_op, np.asarray(result))
            elif isinstance(op, IncSubtensor) and self.varying.isdisjoint(step.inputs[2:]):
                step = self._update(step, op, result.shape)
            elif isinstance(op, compat.SCATTER_OPS) and self.varying.isdisjoint(step.inputs[2:]):
                step = self._scatter(step, op, result.shape)
            elif self.varying.isdisjoint(step.inputs[1:]):
                step = self._indexing(step, op)
            if step.function is np.positive:
                self.same[step.outputs[0]] = step.inputs[0]
        self.varying.update(step.outputs)
        self.steps.append(step)

    def _has_fixed_shape(self, step: Step) -> bool:
        if step.node is None or not self._unshaped.isdisjoint(step.inputs):
            return False
        op, varying = step.node.op, self.varying.intersection(step.inputs)
        kinds = {np.asarray(self.values[x]).dtype.kind for x in varying}
        if isinstance(op, compat.GATHER_OPS + compat.SCATTER_OPS):
            return "b" not in kinds
        is_plain = isinstance(op, Elemwise | DimShuffle | CAReduce | Shape | Shape_i)
        return is_plain or kinds <= {"f", "O"}

    def _elementwise(self, step: Step, op: Any, result: np.ndarray) -> Step:
        """Return a cheaper step. One that changes nothing has the function ``np.positive``."""

        def like_result(slot: int) -> bool:
            x = np.asarray(self.values[slot])
            return slot in self.varying and (x.shape, x.dtype) == (result.shape, result.dtype)

        inputs = list(step.inputs)
        fixed = {x: _collapsed(self.values[x]) for x in inputs if x not in self.varying}
        numbers = {slot: x.item() for slot, x in fixed.items() if x.size == 1}
        kept = None
        if isinstance(op, ps.Switch) and inputs[0] in numbers:
            kept = inputs[1 if numbers[inputs[0]] else 2]
        elif isinstance(op, ps.Second | ps.Identity | ps.Cast):
            kept = inputs[-1]
        elif isinstance(op, ps.Pow) and numbers.get(inputs[1]) in _POWERS:
            if like_result(inputs[0]) and result.dtype.kind == "f":
                return Step(_POWERS[numbers[inputs[1]]], inputs[:1], step.outputs)
        elif isinstance(op, ps.Add | ps.Mul | ps.AND | ps.Sub | ps.TrueDiv):
            unit = int(not isinstance(op, ps.Add | ps.Sub))
            first = int(isinstance(op, ps.Sub | ps.TrueDiv))
            rest = inputs[:first] + [x for x in inputs[first:] if numbers.get(x) != unit]
            is_bitwise = isinstance(op, ps.AND) and result.dtype.kind != "b"
            kept = rest[0] if len(rest) == 1 and not is_bitwise else None
        if kept is not None and like_result(kept):
            return Step(np.positive, [kept], step.outputs)

        shapes = [np.shape(fixed.get(x, self.values[x])) for x in inputs]
        if np.broadcast_shapes(*shapes) != result.shape:
            return step
        is_arithmetic = isinstance(op, ps.Add | ps.Mul | ps.Sub | ps.TrueDiv)
        for slot, x in fixed.items():
            if is_arithmetic and result.dtype.kind == "f":
                x = x.astype(float)
            if x.size > 1 and result.size <= SMALL:
                x = np.broadcast_to(x, result.shape).copy()
            self.values.append(x)
            inputs = [len(self.values) - 1 if other == slot else other for other in inputs]
        return step._replace(inputs=inputs)

    def _indexing(self, step: Step, op: Any) -> Step:
        """Work out a fixed index once."""
        source, *indices = (self.values[x] for x in step.inputs)
        if isinstance(op, Subtensor):
            index = (slice(None),) * step.batched[0] + compat.index_of(op, indices)
            return Step(itemgetter((*index, ...)), step.inputs[:1], step.outputs)
        if isinstance(op, compat.GATHER_OPS) and not any(step.batched[1:]):
            places = step.function(np.arange(source.size).reshape(source.shape), *indices)
            return Step(partial(_take, places), step.inputs[:1], step.outputs)
        return step

    def _update(self, step: Step, op: Any, shape: tuple[int, ...]) -> Step:
        """Work out once the slice that is written to."""
        base, new, *indices = (self.values[x] for x in step.inputs)
        index = (slice(None),) * any(step.batched) + compat.index_of(op, indices) + (...,)
        if any(step.batched[2:]) or np.shape(new) != np.broadcast_to(0, shape)[index].shape:
            return step
        is_set = op.set_instead_of_inc or (step.inputs[0] not in self.varying and not base.any())

        def update(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            result = np.empty(shape, base.dtype)
            result[...] = x
            result[index] = y if is_set else result[index] + y
            return result

        return Step(update, step.inputs[:2], step.outputs)

    def _scatter(self, step: Step, op: Any, shape: tuple[int, ...]) -> Step:
        """Work out once where the entries are added, as in the gradient of group effects."""
        _, added, *indices = (self.values[x] for x in step.inputs)
        adds_all = not op.set_instead_of_inc and not getattr(op, "ignore_duplicates", False)
        if not adds_all or any(step.batched[2:]):
            return step
        has_draws = any(step.batched)
        places = positions(op, shape[has_draws:], indices, ())
        places = offset(places, np.broadcast_to(0, shape)) if has_draws else places[0]
        # A value with no axis of draws may have the right shape by chance.
        is_whole = places.shape == np.shape(added) and step.batched[1] == has_draws
        if not is_whole or added.dtype.kind != "f" or not places.size:
            return step
        places, size = places.ravel(), prod(shape)

        def scatter(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return x + np.bincount(places, y.ravel(), size).reshape(shape)

        return Step(scatter, step.inputs[:2], step.outputs)


def _take(places: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x.take(places, mode="wrap")  # which skips the check of bounds


def _collapsed(value: Any) -> np.ndarray:
    """Cut an array to length 1 along each axis on which it repeats, or to a single number."""
    x = np.asarray(value)
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        if x.strides[axis] == 0 or (x == first).all():
            x = first
    return x.reshape(()) if x.size == 1 else np.ascontiguousarray(x)
