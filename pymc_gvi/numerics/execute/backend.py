"""Choose between interpreting a graph and compiling it."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache, cached_property, partial
from importlib import import_module
from threading import Lock, RLock
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph, Op, Variable, vectorize_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.link.utils import fgraph_to_python
from pytensor.scan.op import Scan
from pytensor.tensor import TensorConstant, TensorType
from pytensor.tensor.elemwise import Elemwise

from pymc_gvi.compat import DEFAULT_COMPILER
from pymc_gvi.errors import GVIError, import_extra, log, quoted
from pymc_gvi.numerics.execute.inspection import is_elementwise
from pymc_gvi.numerics.execute.interpreter import Program
from pymc_gvi.numerics.execute.rewrites import rewrite, substitute
from pymc_gvi.numerics.execute.tabulated import Lookup, untabulated

Function = Callable[..., list[np.ndarray]]

BACKENDS = ("auto", "numpy", "numba", "c", "jax")
#: Compiling a scan and its gradient takes as long as this many calls of NumPy.
COMPILER_COST = 1.5e7
_LINKERS = {"numba": "NUMBA", "jax": "JAX", "c": pytensor.Mode("cvm", "fast_run")}


_DISPATCH, _IMPORT_LOCK = re.compile(r"pytensor\.link\.jax\.dispatch|pymc\..*dispatch_jax"), RLock()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise GVIError(f"backend must be one of {quoted(BACKENDS)}, got {backend!r}.")
    if backend == "jax":
        import_extra("jax", "jax")


@contextmanager
def _jax_dispatch() -> Iterator[Any]:
    """Borrow PyTensor's conversions to JAX, and leave no trace of that.

    Importing them turns double precision on for the whole process. Users of PyTensor rely on that
    and other users of JAX do not want it, so the import is undone along with its effect.
    """
    config = import_extra("jax", "jax").config
    with _IMPORT_LOCK:
        before, known = config.jax_enable_x64, set(sys.modules)
        try:
            yield import_module("pytensor.link.jax.dispatch")
        finally:
            if new := [x for x in set(sys.modules) - known if _DISPATCH.match(x)]:
                config.update("jax_enable_x64", before)
            for name in new:
                del sys.modules[name]


def as_jax(
    inputs: Sequence[Variable], outputs: Sequence[Variable], is_double: bool
) -> tuple[Callable, list[np.ndarray]]:
    """Return graphs as a function that JAX can trace, in double or in single precision.

    The data that it takes after its inputs come with it, so that one program serves other data.
    """
    outputs = rewrite(outputs, "ShapeOpt", "canonicalize", "jax")

    def convert(op: Op, node: Apply, **options: Any) -> Callable:
        if isinstance(op, Lookup):
            return op.tables.as_far_as_known
        node = node if is_double else _in_single_precision(node)
        return dispatch.jax_funcify(node.op, node=node, **options)

    large = (x for x in graph_inputs(outputs) if isinstance(x, TensorConstant) and x.data.size > 64)
    data = {x: x.type() for x in large if x.dtype != "bool"}
    graph = FunctionGraph([*inputs, *data.values()], substitute(outputs, data), clone=True)
    with _jax_dispatch() as dispatch:
        function = fgraph_to_python(graph, convert, type_conversion_fn=dispatch.jax_typify)
    return function, [x.data for x in data]


def _in_single_precision(node: Apply) -> Apply:
    """Narrow the types that a node asks for, since JAX would warn of each as it did so."""
    op = copy(node.op)
    for name in {"dtype", "acc_dtype"} & {name for name, x in vars(op).items() if x}:
        setattr(op, name, getattr(op, name).replace("64", "32"))
    outputs = [x.type() for x in node.outputs]
    for x in (x for x in outputs if isinstance(x.type, TensorType)):
        x.type = x.type.clone(dtype=x.dtype.replace("64", "32"))
    if is_elementwise(node.outputs[0], ps.Cast):
        op = Elemwise(ps.Cast(ps.get_scalar_type(outputs[0].dtype)))
    return Apply(op, node.inputs, outputs)


def build(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    batched: Collection[Variable],
    backend: str,
) -> Function:
    """Return a function with the calling convention of :class:`Program`."""
    if backend not in ("auto", "numpy"):
        return _Compiled(inputs, outputs, batched, backend)
    program = Program(inputs, outputs, batched)
    if names := sorted({_name(node.op) for node in program.one_by_one}):
        _report(", ".join(names))
    # Compiled code cannot stack draws whose arrays differ in shape.
    if backend == "numpy" or program.varies_in_shape:
        return program
    # Whole-array NumPy keeps up with compiled code. A Python loop over time steps or elements,
    # repeated for every draw of every step, soon costs more than the compiler.
    if any(isinstance(node.op, Scan | Elemwise) for node in program.one_by_one):
        return _Compiled(inputs, outputs, batched, DEFAULT_COMPILER)
    return _CompiledOnceItPays(program, inputs, outputs, batched) if program.loops else program


def _name(op: Any) -> str:
    return type(getattr(op, "scalar_op", getattr(op, "core_op", op))).__name__


@cache
def _report(names: str) -> None:
    log.info(f"These operations cannot take all draws at once, which slows the fit: {names}")


class _CompiledOnceItPays:
    """Interprets a graph with a ``scan`` until that has cost as much as compiling it would."""

    def __init__(self, program: Program, *arguments: Any) -> None:
        self._program, self._arguments = program, arguments

    @cached_property
    def _compiled(self) -> Function:
        return _Compiled(*self._arguments, backend=DEFAULT_COMPILER)  # type: ignore[misc]

    def __call__(self, *arguments: Any, same: Any = None) -> list[np.ndarray]:
        is_dear = sum(loop.operations for loop in self._program.loops) > COMPILER_COST
        return (self._compiled if is_dear else self._program)(*arguments, same=same)


class _Compiled:
    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        batched: Collection[Variable],
        backend: str,
    ) -> None:
        self._arguments = inputs, outputs, batched, backend
        stacked = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in batched}
        self._inputs = [stacked.get(x, x) for x in inputs]
        self._first = next(i for i, x in enumerate(inputs) if x in stacked)
        self._ndims = [output.ndim for output in outputs]
        is_jax = backend == "jax"
        self._precision = partial(import_module("jax").enable_x64, True) if is_jax else nullcontext
        with _jax_dispatch() if is_jax else nullcontext(), self._precision():
            results = vectorize_graph(untabulated(outputs), stacked)
            options = {"mode": _LINKERS[backend], "on_unused_input": "ignore"}
            self._function = pytensor.function(self._inputs, results, **options)
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple]:
        return _Compiled, self._arguments

    def __call__(self, *arguments: Any, same: Any = None) -> list[np.ndarray]:
        values = [np.asarray(a, x.dtype) for a, x in zip(arguments, self._inputs, strict=True)]
        with self._lock, self._precision(), np.errstate(all="ignore"):
            results = [np.array(result) for result in self._function(*values)]
        draws = len(arguments[self._first])
        return [
            np.broadcast_to(result, (draws, *result.shape[result.ndim - ndim :]))
            for result, ndim in zip(results, self._ndims, strict=True)
        ]
