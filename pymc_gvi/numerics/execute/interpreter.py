"""Run a PyTensor graph in NumPy, at many draws at once, with nothing to compile.

Compiling a model takes far longer than fitting it. PyTensor's own Python mode avoids that, but
loops in Python over the draws of many Ops, and cannot be called from two threads.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType

from pymc_gvi.numerics.execute import matrix_kernels  # noqa: F401  (it registers its kernels)
from pymc_gvi.numerics.execute.elementwise import Kernel, elementwise, working_dtype
from pymc_gvi.numerics.execute.inspection import by_value
from pymc_gvi.numerics.execute.kernels import Flags, kernel
from pymc_gvi.numerics.execute.loops import Loop, can_loop
from pymc_gvi.numerics.execute.random_kernels import new_seeds
from pymc_gvi.numerics.execute.specialise import Schedule, Step, specialise

#: A call of NumPy costs as much as computing this many elements.
CALL_COST = 2000
#: Simplifying a program costs about as much as this many calls.
CALLS_TO_SPECIALISE = 4
#: The most shapes of arguments that a program remembers.
MAX_SCHEDULES = 32


class Program:
    """A function from ``inputs`` to ``outputs``.

    The ``batched`` inputs are passed with a leading axis of draws. If there are any, every output
    has that axis too. A batched random generator is passed as a seed for each draw. Outputs may
    be views of the inputs, so do not write to them. With ``zero_wins``, zero times infinity or NaN
    is zero, which is slower.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        batched: Collection[Variable] = (),
        zero_wins: bool = False,
    ) -> None:
        self._arguments = list(inputs), list(outputs), list(batched), zero_wins
        self._zero_wins = zero_wins
        self._slots: dict[Variable, int] = {}
        self._constants: list[Any] = []
        self._steps: list[Step] = []
        #: The nodes that have no kernel, and are called once for each draw.
        self.one_by_one: list[Apply] = []
        self.loops: list[Loop] = []

        self._varying = {self._add(variable) for variable in inputs}
        self._batched = {self._slots[variable] for variable in batched}
        seen: dict[Any, list[int]] = {}
        with np.errstate(all="ignore"):
            for node in toposort(outputs, blockers=inputs):
                self._add_node(node, seen)
        self._outputs = [self._slot(variable) for variable in outputs]
        self._general = Schedule(self._steps, self._outputs, self._constants)
        self._special: dict[Any, Schedule | int] = {}
        # The batched arguments that set a shape, and a program for draws that agree in them.
        shaping = by_value([x for node in self.one_by_one for x in _sets_shape(node)], inputs)
        self._keys = [i for i, x in enumerate(inputs) if x in shaping and i in self._batched]
        if self._keys:
            rest = [x for x in batched if x not in shaping]
            self._alike = Program(inputs, outputs, rest, zero_wins)

    def __reduce__(self) -> tuple[type, tuple]:
        return Program, self._arguments

    @property
    def varies_in_shape(self) -> bool:
        return bool(self._keys)

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, *arguments: Any, same: Hashable = None) -> list[np.ndarray]:
        """Calls with one label as ``same`` promise to differ only in their batched arguments."""
        if self._keys:
            return self._by_shape(arguments)
        # Draws outside the support give infinities and NaN, which the callers look for.
        with np.errstate(all="ignore"):
            values = self._schedule(arguments, same)(arguments)
        if self._batched.issuperset(self._outputs) or not self._batched:
            return values
        draws = len(arguments[min(self._batched)])
        return [
            x if slot in self._batched else _repeat(x, draws)
            for slot, x in zip(self._outputs, values, strict=True)
        ]

    def shapes(self, *arguments: Any) -> dict[Variable, tuple[int, ...]]:
        """Return the shape of every variable in the graph, without the axis of draws."""
        shapes = self._trace(arguments)
        return {x: shapes[slot][slot in self._batched :] for x, slot in self._slots.items()}

    def work(self, *arguments: Any) -> tuple[int, int]:
        """Count the elements computed for each draw: in all, and in the largest array."""
        shapes = [x for slot, x in enumerate(self._trace(arguments)) if slot in self._batched]
        sizes = [prod(x[1:]) for x in shapes]
        # NumPy is slow on stacks of tiny matrices.
        tiny = [prod(x[1:]) for x in shapes if len(x) > 3 and 1 < max(x[-2:]) <= 4]
        return sum(sizes) + 10 * sum(tiny), max(sizes, default=1)

    def _by_shape(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        """Run together the draws whose arrays have the same shapes."""
        keys = np.hstack([arguments[i].reshape(len(arguments[i]), -1) for i in self._keys])
        kinds = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        order, parts = np.argsort(kinds, kind="stable"), []
        for draws in np.split(order, np.cumsum(np.bincount(kinds))[:-1]):
            own = [
                x[draws[0] if i in self._keys else draws] if i in self._batched else x
                for i, x in enumerate(arguments)
            ]
            values = self._alike(*own)
            is_shared = not self._alike._batched
            parts.append([_repeat(x, len(draws)) for x in values] if is_shared else values)
        return [np.concatenate(column)[np.argsort(order)] for column in zip(*parts, strict=True)]

    def _trace(self, arguments: Sequence[Any]) -> list[tuple[int, ...]]:
        shapes = [np.shape(x) for x in (*arguments, *self._constants[len(arguments) :])]

        def noting(step: Step, *values: Any) -> Any:
            result = step.function(*values)
            for slot, x in zip(step.outputs, result if step.outputs[1:] else [result], strict=True):
                shapes[slot] = np.shape(x)
            return result

        steps = [step._replace(function=partial(noting, step)) for step in self._steps]
        with np.errstate(all="ignore"):
            Schedule(steps, self._outputs, self._constants)(arguments)
        return shapes

    def _schedule(self, arguments: Sequence[Any], same: Hashable) -> Schedule:
        """Return the steps for these shapes, which are simplified once they have come up often."""
        key = same, *(getattr(x, "shape", None) for x in arguments)
        found = self._special.get(key, 0)
        if isinstance(found, Schedule):
            return found
        if len(self._special) > MAX_SCHEDULES:
            # Labels may never come up again, as those of minibatches do not.
            self._special = dict([x for x in self._special.items() if x[0][0] is None][-8:])
        if found < CALLS_TO_SPECIALISE:
            self._special[key] = found + 1
            return self._general if same is None else self._schedule(arguments, None)
        values = [*arguments, *self._constants[len(arguments) :]]
        varying = [i for i in range(len(arguments)) if same is None or i in self._batched]
        schedule = self._special[key] = specialise(self._steps, self._outputs, values, varying)
        return schedule

    def _add(self, variable: Variable, value: Any = None) -> int:
        self._slots[variable] = len(self._constants)
        self._constants.append(value)
        return self._slots[variable]

    def _slot(self, variable: Variable) -> int:
        if variable in self._slots:
            return self._slots[variable]
        if isinstance(variable, SharedVariable):
            return self._add(variable, _working(variable, variable.get_value(borrow=True)))
        if isinstance(variable, Constant):
            return self._add(variable, _working(variable, variable.data))
        raise ValueError(f"The graph depends on {variable}, which is not among its inputs.")

    def _add_node(self, node: Apply, seen: dict[Any, list[int]]) -> None:
        inputs = [self._slot(variable) for variable in node.inputs]
        key = (node.op, *inputs)
        if key in seen:
            self._slots.update(zip(node.outputs, seen[key], strict=True))
            return
        flags = [slot in self._batched for slot in inputs]
        own = self._function(node, flags)
        function = own or _one_draw_at_a_time(node, flags)
        outputs = seen[key] = [self._add(variable) for variable in node.outputs]
        if self._varying.isdisjoint(inputs):
            result = function(*[self._constants[slot] for slot in inputs])
            for slot, value in zip(outputs, result if outputs[1:] else [result], strict=True):
                self._constants[slot] = value
            return
        self._varying.update(outputs)
        if any(flags) and not isinstance(node.op, Shape | Shape_i):
            self._batched.update(outputs)
        is_shaped = own or all(None not in getattr(x.type, "shape", [None]) for x in node.outputs)
        self._steps.append(Step(function, inputs, outputs, node if is_shaped else None, flags))

    def _function(self, node: Apply, flags: Flags) -> Kernel | None:
        if isinstance(node.op, OpFromGraph):
            inputs = node.op.inner_inputs
            batched = [variable for variable, flag in zip(inputs, flags, strict=True) if flag]
            inner = self._inner(inputs, node.op.inner_outputs, batched)
            return inner if node.outputs[1:] else lambda *values: inner(*values)[0]
        if can_loop(node, flags):
            self.loops.append(Loop(node, flags, self._inner))
            return self.loops[-1]
        if isinstance(node.op, Elemwise):
            function = elementwise(node, self._zero_wins)
        else:
            function = kernel(node.op, node, flags)
        if function is None and any(flags):
            self.one_by_one.append(node)
        return function

    def _inner(self, *arguments: Any) -> "Program":
        inner = Program(*arguments, zero_wins=self._zero_wins)  # type: ignore[misc]
        self.one_by_one += inner.one_by_one
        self.loops += inner.loops
        return inner


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray]:
    """Return the values of graphs that have no inputs."""
    return Program([], outputs)()


def _sets_shape(node: Apply) -> list[Variable]:
    """Return the inputs of an Op with no kernel whose values may set the shape of its result."""
    if all(None not in getattr(x.type, "shape", ()) for x in node.outputs):
        return []
    has_stopping_rule = isinstance(node.op, Scan) and node.op.info.as_while
    if has_stopping_rule or isinstance(node.op, Nonzero | Unique):
        return node.inputs
    if isinstance(node.op, (RandomVariable, Blockwise, Elemwise)):
        return []
    return [x for x in node.inputs if not getattr(x.type, "dtype", "float").startswith("float")]


def _working(variable: Variable, value: Any) -> Any:
    if isinstance(variable.type, DenseTensorType):
        return np.asarray(value, dtype=working_dtype(variable.dtype))
    return value


def _declared(variable: Variable, value: Any) -> Any:
    if isinstance(variable.type, DenseTensorType):
        return np.asarray(value, variable.dtype)
    return np.random.default_rng(value) if isinstance(variable.type, RandomType) else value


def _repeat(value: Any, draws: int) -> np.ndarray:
    return np.broadcast_to(value, (draws, *np.shape(value)))


def _one_draw_at_a_time(node: Apply, batched: Flags) -> Kernel:
    """Call the Op's own Python implementation."""
    storage: dict[Variable, list[Any]] = {x: [None] for x in (*node.inputs, *node.outputs)}
    computed = {variable: [True] for variable in storage}
    thunk = node.op.make_thunk(node, storage, computed, no_recycling=[], impl="py")
    lock = Lock()

    def once(values: Sequence[Any]) -> list[Any]:
        with lock:
            for variable, value in zip(node.inputs, values, strict=True):
                storage[variable][0] = _declared(variable, value)
            for variable in node.outputs:
                storage[variable][0] = None
            thunk()
            return [_working(variable, storage[variable][0]) for variable in node.outputs]

    def run(*values: Any) -> Any:
        if any(batched):
            draws = [
                once([x[i] if flag else x for x, flag in zip(values, batched, strict=True)])
                for i in range(len(values[batched.index(True)]))
            ]
            results = [np.array(column) for column in zip(*draws, strict=True)]
        else:
            results = once(values)
        return results if node.outputs[1:] else results[0]

    return run


def simulate(
    outputs: Sequence[Variable], given: Mapping[Variable, np.ndarray], seed: Any = 0
) -> list[np.ndarray]:
    """Evaluate graphs at each draw of the ``given`` variables, with fresh randomness for each."""
    draws, rng = len(next(iter(given.values()))), np.random.default_rng(seed)
    sources = [x for x in graph_inputs(outputs) if isinstance(x.type, RandomType)]
    streams = [new_seeds(rng, draws) for _ in sources]
    inputs = [*given, *sources]
    program, arguments = Program(inputs, outputs, inputs), [*given.values(), *streams]
    if draws == 1:
        return program(*arguments)
    batch = max(2**20 // program.work(*(x[:1] for x in arguments))[1], 1)
    results: list[np.ndarray] = []
    for i in range(0, draws, batch):
        parts = program(*(x[i : i + batch] for x in arguments))
        results = results or [np.empty((draws, *x.shape[1:]), x.dtype) for x in parts]
        for result, part in zip(results, parts, strict=True):
            result[i : i + batch] = part
    return results
