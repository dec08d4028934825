"""Choose between interpreting a graph and compiling it."""

from collections.abc import Callable, Collection, Sequence
from threading import Lock
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable, vectorize_graph

from pymc_gvi.compat import DEFAULT_COMPILER
from pymc_gvi.errors import GVIError, import_extra, quoted
from pymc_gvi.graph.interpreter import Program

Function = Callable[..., list[np.ndarray]]

BACKENDS = ("auto", "numpy", "numba", "c", "jax")
_LINKERS = {"numba": "NUMBA", "jax": "JAX", "c": pytensor.Mode("cvm", "fast_run")}


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise GVIError(f"backend must be one of {quoted(BACKENDS)}, got {backend!r}.")
    if backend == "jax":
        import_extra("jax", "jax")


def build(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    batched: Collection[Variable],
    backend: str,
) -> Function:
    """Return a function with the calling convention of :class:`Program`."""
    if backend in ("auto", "numpy"):
        program = Program(inputs, outputs, batched)
        # Whole-array NumPy keeps up with compiled code. A Python loop over time steps or elements,
        # repeated for every draw of every step, soon costs more than the compiler.
        if backend == "numpy" or not program.slow_nodes:
            return program
        backend = DEFAULT_COMPILER
    return _Compiled(inputs, outputs, batched, backend)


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
        self._function = pytensor.function(
            self._inputs,
            vectorize_graph(list(outputs), stacked),
            mode=_LINKERS[backend],
            on_unused_input="ignore",
        )
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple]:
        return _Compiled, self._arguments

    def __call__(self, *arguments: Any, same: Any = None) -> list[np.ndarray]:
        values = [np.asarray(a, x.dtype) for a, x in zip(arguments, self._inputs, strict=True)]
        with self._lock, np.errstate(all="ignore"):
            results = [np.array(result) for result in self._function(*values)]
        draws = len(arguments[self._first])
        return [
            np.broadcast_to(result, (draws, *result.shape[result.ndim - ndim :]))
            for result, ndim in zip(results, self._ndims, strict=True)
        ]
