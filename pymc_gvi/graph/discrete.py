"""List the joint states of a model's discrete variables, so that they can be summed out."""

import itertools
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.execute.interpreter import evaluate
from pymc_gvi.execute.rewrites import depends_on
from pymc_gvi.graph.model import ModelGraph

MAX_STATES = 2048
_ADVICE = (
    "Marginalise by hand (pm.Mixture does it for one label per row) or with "
    "pymc_extras.marginalize, or use pm.sample."
)


def joint_states(graph: ModelGraph) -> np.ndarray:
    """Return one row for each state. With no discrete variable, that is one empty row."""
    slots = [slot for slot in graph.layout if slot.discrete]
    supports = [_support(graph, slot.name) for slot in slots]
    count = prod(len(support) ** slot.size for support, slot in zip(supports, slots, strict=True))
    if count > MAX_STATES:
        raise GVIError(
            f"The discrete variables {quoted(slot.name for slot in slots)} have more than "
            f"{MAX_STATES} joint states, the most that GVI sums over. {_ADVICE}"
        )
    axes = [s for s, slot in zip(supports, slots, strict=True) for _ in range(slot.size)]
    return np.array(list(itertools.product(*axes)), dtype=float)


def _support(graph: ModelGraph, name: str) -> range:
    rv = graph.free[name]
    op = rv.owner.op
    bounds: list[Variable | int] | None = None
    if isinstance(op, pm.Bernoulli.rv_type):
        return range(2)
    if isinstance(op, pm.Categorical.rv_type):
        (p,) = graph.express(op.dist_params(rv.owner))
        return range(int(graph.observe([p.shape[-1]])[0]))
    if isinstance(op, pm.Binomial.rv_type | pm.BetaBinomial.rv_type):
        bounds = [0, op.dist_params(rv.owner)[0]]
    elif isinstance(op, pm.DiscreteUniform.rv_type):
        bounds = list(op.dist_params(rv.owner))
    elif isinstance(op, pm.Truncated.rv_type):
        bounds = rv.owner.inputs[-2:]
    if bounds:
        ends = graph.express([pt.as_tensor(bound) for bound in bounds])
        if not depends_on(ends, [slot.input for slot in graph.layout]):
            lower, upper = evaluate(ends)
            if np.isfinite(upper).all():
                first = lower.min() if np.isfinite(lower).all() else 0
                return range(int(first), int(upper.max()) + 1)
    raise GVIError(
        f"The discrete variable {name!r} has no fixed, finite support, so GVI cannot sum it out. "
        f"Bound it with pm.Truncated. {_ADVICE}"
    )
