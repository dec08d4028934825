"""Find the variables that are summed up into a series, whose sums are what the data see."""

import numpy as np
from pytensor.graph import Variable, ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.numerics.execute.inspection import by_value, is_op


def find_sums(graph: ModelGraph, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Describe the running sums ``u`` of the steps ``theta``, for every coordinate.

    Returns, for each of two levels of summing, the coordinate that comes before it or -1, and the
    weight that it has in its sum.
    """
    size = graph.layout.size
    before, weights = np.full((2, size), -1), np.ones(size)
    outputs = [x.logp for x in graph.observations.values()] + list(graph.potentials.values())
    sums = [x for x in by_value(outputs) if _is_sum(x)]
    for slot in graph.layout.continuous:
        own = [x for x in sums if slot.size > 2 and slot.input in by_value([x])]
        # The longest sum is the series, and the innermost of those takes the steps.
        own.sort(key=lambda x: sum(map(_is_sum, ancestors([x]))))
        if not own or (found := _weights(graph, slot, own[0], theta)) is None:
            continue
        axis = own[0].owner.op.axis if own[0].ndim == len(slot.shape) > 1 else -1
        columns = np.moveaxis(np.arange(size)[slot.columns].reshape(slot.shape), axis, -1)
        is_twice = own[0] in set(ancestors(own[-1].owner.inputs))
        before[: 1 + is_twice, columns[..., 1:]] = columns[..., :-1]
        weights[slot.columns] = found
    return before, weights


def _is_sum(variable: Variable) -> bool:
    return is_op(variable, CumOp) and getattr(variable.owner.op, "mode", None) == "add"


def _weights(
    graph: ModelGraph, slot: Slot, total: Variable, theta: np.ndarray
) -> np.ndarray | None:
    """Return how much each entry adds to the sum, if each adds to one term of it."""
    thetas = np.tile(theta, (2, 1))
    thetas[1, slot.columns] += 1
    (terms,) = total.owner.inputs
    if any(x.value in by_value([terms]) for x in graph.observations.values()):
        return None
    changes = np.diff(graph.evaluate([terms], thetas)[0], axis=0).ravel()
    changes = np.abs(changes[changes != 0])
    if len(changes) != slot.size:
        # The first entries may be left unused, or stand for the start.
        return np.ones(slot.size) if slot.size / 2 < len(changes) < slot.size else None
    return changes / np.median(changes)
