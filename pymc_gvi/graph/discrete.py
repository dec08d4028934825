"""List the joint states of a model's discrete variables, so that they can be summed out."""

import itertools
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.distributions import CUSTOM, MIXTURES, base_of, is_a, is_truncated
from pymc_gvi.graph.snapshot import Snapshot
from pymc_gvi.numerics.execute.inspection import depends_on
from pymc_gvi.numerics.execute.interpreter import evaluate

MAX_STATES = 2048
_ADVICE = (
    "Marginalise by hand (pm.Mixture does it for one label per row) or with "
    "pymc_extras.marginalize, or use pm.sample."
)


def joint_states(graph: Snapshot) -> np.ndarray:
    """Return one row for each state. With no discrete variable, that is one empty row."""
    slots = [slot for slot in graph.layout if slot.discrete]
    supports = [support_of(graph, graph.free[slot.name], slot.name) for slot in slots]
    count = prod(len(support) ** slot.size for support, slot in zip(supports, slots, strict=True))
    if count > MAX_STATES:
        raise GVIError(
            f"The discrete variables {quoted(slot.name for slot in slots)} have more than "
            f"{MAX_STATES} joint states, the most that GVI sums over. {_ADVICE}"
        )
    axes = [s for s, slot in zip(supports, slots, strict=True) for _ in range(slot.size)]
    return np.array(list(itertools.product(*axes)), dtype=float)


def support_of(graph: Snapshot, rv: Variable, name: str) -> range:
    ends = graph.express([pt.as_tensor(x) for x in _bounds(graph, rv)])
    if not depends_on(ends, [slot.input for slot in graph.layout]):
        lower, upper = evaluate(ends)
        if np.isfinite(lower).all() and np.isfinite(upper).all():
            return range(int(np.ceil(lower.min())), int(np.floor(upper.max())) + 1)
    if name.endswith("_unobserved"):
        raise GVIError(
            f"{name.removesuffix('_unobserved')!r} has missing values, which GVI cannot draw "
            "afterwards for this likelihood, or if other variables depend on them. Drop those rows."
        )
    raise GVIError(
        f"The discrete variable {name!r} has no fixed, finite support, so GVI cannot sum it out. "
        f"Bound it on both sides with pm.Truncated. {_ADVICE}"
    )


def _bounds(graph: Snapshot, rv: Variable) -> list[Variable | float]:
    """Return the least and the greatest value, or an infinity where that is not known."""
    op = rv.owner.op
    if is_a(rv, pm.Bernoulli):
        return [0, 1]
    if is_a(rv, pm.Categorical):
        (p,) = graph.express(op.dist_params(rv.owner))
        return [0, int(graph.observe([p.shape[-1]])[0]) - 1]
    if is_a(rv, pm.Binomial) or is_a(rv, pm.BetaBinomial):
        return [0, op.dist_params(rv.owner)[0]]
    if is_a(rv, pm.DiscreteUniform):
        return list(op.dist_params(rv.owner))
    if is_truncated(rv):
        (low, high), (lower, upper) = _bounds(graph, base_of(rv)), rv.owner.inputs[-2:]
        # A given bound stands in for one that depends on a variable.
        high = np.inf if depends_on([pt.as_tensor(high)], graph.model.free_RVs) else high
        return [pt.maximum(low, lower), pt.minimum(high, upper)]
    return [-np.inf if isinstance(op, (*CUSTOM, *MIXTURES)) else 0, np.inf]
