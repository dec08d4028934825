"""Run a ``scan`` with the axis of draws, so that one Python step serves all draws."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Alloc, ARange, Nonzero
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pymc_gvi.compat import GATHER_OPS, index_of
from pymc_gvi.numerics.execute.elementwise import working_dtype
from pymc_gvi.numerics.execute.inspection import by_value
from pymc_gvi.numerics.execute.kernels import Flags


def can_loop(node: Apply, batched: Flags) -> bool:
    """Say whether a node is a scan of fixed length over plain arrays of fixed shapes."""
    op = node.op
    if not isinstance(op, Scan) or op.info.as_while or batched[0]:
        return False
    by_step = op.inner_inputs[: len(op.inner_inputs) - op.info.n_non_seqs]
    if not by_value(_shaping(op.inner_outputs)).isdisjoint(by_step):
        return False
    is_plain = all(isinstance(x.type, TensorType) for x in op.inner_inputs)
    return is_plain and not op.info.n_untraced_sit_sot and not any(op.outer_nitsot(batched))


def _shaping(outputs: Sequence[Variable]) -> list[Variable]:
    """Return the variables whose values set a shape, as the end of a slice does."""
    found: list[Any] = []
    for node in toposort(outputs):
        if isinstance(node.op, (Subtensor, *GATHER_OPS)):
            index = index_of(node.op, node.inputs[1:])
            found += [y for x in index if isinstance(x, slice) for y in (x.start, x.stop, x.step)]
            found += [x for x in index if getattr(x, "dtype", "") == "bool"]
        elif isinstance(node.op, ARange | Nonzero | Alloc | Reshape):
            found += node.inputs[isinstance(node.op, Alloc | Reshape) :]
    return [x for x in found if isinstance(x, Variable)]


class Loop:
    """A scan's kernel. What does not depend on the states is computed for all steps at once.

    Parameters
    ----------
    program
        Makes a ``Program`` from inputs, outputs, and the inputs that have the axis of draws.
    """

    def __init__(self, node: Apply, batched: Flags, program: Callable[..., Any]) -> None:
        op, info = node.op, node.op.info
        #: With no axis of draws, the loop runs as if for one draw.
        self._is_single = not any(batched)
        self._op, self._batched = op, batched
        self._taps = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
        self._writes = [*info.mit_mot_out_slices, *[(0,)] * (len(self._taps) - info.n_mit_mot)]
        self._dtypes = [working_dtype(x.dtype) for x in node.outputs]

        inputs, outputs = op.inner_inputs, op.inner_outputs
        sequences, others = op.inner_seqs(inputs), op.inner_non_seqs(inputs)
        states = inputs[len(sequences) : len(inputs) - len(others)]
        self._has_draws = op.outer_non_seqs(batched)
        varying = [*sequences, *compress(others, self._has_draws)]
        ready = _ready(outputs, states, varying)
        shared = [x for x in others if x not in varying]
        self._ahead = program([*sequences, *others], ready, varying) if ready else None
        self._body = program([*ready, *states, *shared], outputs, [*ready, *states])
        #: The operations that the loop has run so far, each a call of NumPy.
        self.operations = 0

    def __call__(self, *values: Any) -> Any:
        op, batched, steps = self._op, self._batched, int(values[0])
        draws = 1 if self._is_single else len(values[list(batched).index(True)])

        def by_step(x: np.ndarray, has_draws: bool) -> np.ndarray:
            x = x if has_draws else np.broadcast_to(x, (draws, *x.shape))
            return x.swapaxes(0, 1)

        def flat(x: np.ndarray) -> np.ndarray:
            return x.reshape(steps * draws, *x.shape[2:])

        timed = slice(1, 1 + op.info.n_seqs + len(self._taps))
        arrays = list(map(by_step, values[timed], batched[timed]))
        buffers = [np.array(x, order="C") for x in arrays[op.info.n_seqs :]]
        others = list(zip(op.outer_non_seqs(values), self._has_draws, strict=True))
        ready = []
        if self._ahead is not None and steps:
            repeated = [
                flat(np.broadcast_to(x, (steps, *x.shape))) if flag else x for x, flag in others
            ]
            ready = self._ahead(*(flat(x[:steps]) for x in arrays[: op.info.n_seqs]), *repeated)
            ready = [x.reshape(steps, draws, *x.shape[1:]) for x in ready]

        shared = [x for x, flag in others if not flag]

        def places(taps: list) -> list[tuple[np.ndarray, int, int]]:
            rows = zip(buffers, self._taps, taps, strict=True)
            return [(x, tap - min(own), len(x)) for x, own, row in rows for tap in row]

        reads, writes = places(self._taps), places(self._writes)
        traces: list[list[np.ndarray]] = [[] for _ in range(op.info.n_nit_sot)]
        for step in range(steps):
            states = [x[(step + lag) % size].copy() for x, lag, size in reads]
            results = self._body(*[x[step] for x in ready], *states, *shared)
            for (x, lag, size), result in zip(writes, results, strict=False):
                x[(step + lag) % size] = result
            for trace, result in zip(traces, results[len(writes) :], strict=True):
                trace.append(result)
        self.operations += steps * len(self._body)

        # A buffer that is shorter than the loop holds its last entries, in a ring.
        for i in range(op.info.n_mit_mot, len(buffers)):
            if (end := steps - min(self._taps[i])) > len(buffers[i]):
                buffers[i] = np.roll(buffers[i], -end, axis=0)
        outputs = op.inner_nitsot_outs(op.inner_outputs)
        for trace, kept, output in zip(traces, op.outer_nitsot(values), outputs, strict=True):
            empty = np.zeros((0, draws, *[0] * output.ndim))
            stacked = np.array(trace[-int(kept) :]) if trace else empty
            padding = np.zeros((int(kept) - len(stacked), *stacked.shape[1:]))
            buffers.append(np.concatenate([stacked, padding]) if len(padding) else stacked)
        typed = zip(buffers, self._dtypes, strict=True)
        results = [x.swapaxes(0, 1).astype(dtype, order="C") for x, dtype in typed]
        results = [x[0] for x in results] if self._is_single else results
        return results if results[1:] else results[0]


def _ready(
    outputs: Sequence[Variable], states: Sequence[Variable], varying: Sequence[Variable]
) -> list[Variable]:
    """Return the last variables before the states come in, of those that vary by step or draw."""
    late, varies = set(states), set(varying)
    ready: dict[Variable, None] = {}
    for node in toposort(outputs):
        is_shape = isinstance(node.op, Shape | Shape_i) and node.inputs[0] in varies
        # A shape has no axis of draws, so it cannot be handed over with the others.
        if is_shape or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
            ready |= dict.fromkeys(x for x in node.inputs if x in varies)
        elif not varies.isdisjoint(node.inputs):
            varies.update(node.outputs)
    ready |= dict.fromkeys(x for x in outputs if x in varies)
    return list(ready)
