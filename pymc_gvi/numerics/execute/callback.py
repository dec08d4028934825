"""Call a Python function in the middle of an interpreted graph."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph import Apply, Op, Variable

from pymc_gvi.numerics.execute.elementwise import Kernel
from pymc_gvi.numerics.execute.kernels import Flags, kernel


class Callback(Op):
    """Calls its first input with the others. Its results have the types of ``like``."""

    def __init__(self, like: Sequence[Variable]) -> None:
        self._types = [x.type for x in like]

    def make_node(self, function: Variable, *inputs: Variable) -> Apply:
        return Apply(self, [function, *inputs], [kind() for kind in self._types])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        for output, result in zip(outputs, _call(*inputs), strict=True):
            output[0] = result


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@kernel.register(Callback)
def _callback(op: Op, node: Apply, batched: Flags) -> Kernel:
    return _call
