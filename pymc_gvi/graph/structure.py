"""What a model's graph says about its shape: hierarchy, networks and hard constraints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.rewrites import is_elementwise

Names = frozenset[str]
NONE: Names = frozenset()


@dataclass(frozen=True)
class Structure:
    """The roles of the free variables, by name.

    Attributes
    ----------
    involves
        For each free variable and Potential, the other free variables in its log density.
    effects
        Group effects, centred or not, each with the variables that set its location or spread.
    scales
        The variables that are constrained to be positive or to lie in an interval.
    is_network
        Whether learnt features of the rows feed a learnt linear layer.
    """

    involves: dict[str, Names]
    effects: dict[str, Names]
    scales: Names
    is_network: bool


def find_structure(graph: ModelGraph) -> Structure:
    layout = graph.layout
    densities = graph.priors | graph.potentials
    # Products are looked for in the parameters, since a log density has products of its own.
    parameters = [
        *graph.express([x for rv in graph.free.values() for x in rv.owner.inputs]),
        *(x.logp if x.distribution is None else x.rv for x in graph.observations.values()),
        *graph.potentials.values(),
    ]
    uses = _free_variables(graph, [*densities.values(), *parameters])
    involves = {name: uses.get(logp, NONE) - {name} for name, logp in densities.items()}
    effects = {slot.name: involves[slot.name] for slot in layout.continuous if involves[slot.name]}
    scales = frozenset(
        slot.name for slot in layout.continuous if _is_bounded(graph.constrained[slot.name], uses)
    )

    is_network = False
    for product, factor, other in _products(parameters):
        own, others = uses.get(factor, NONE), uses.get(other, NONE)
        if not own or not others or own & others:
            continue
        if _is_dot(product) and not others & scales and _is_hidden_layer(other, uses):
            is_network = True
        elif len(own) == 1 and (others & scales or is_elementwise(_bare(other), ps.Exp)):
            slot = layout[min(own)]
            is_offset = slot.name in scales or not graph.start[slot.columns].any()
            is_larger = slot.size > 1 and all(layout[name].size <= slot.size for name in others)
            if is_offset and is_larger and not slot.discrete:
                effects[slot.name] = effects.get(slot.name, NONE) | others
    return Structure(involves, effects, scales, is_network)


def is_hard_constraint(potential: Variable) -> bool:
    """Say whether a Potential drops off a cliff where a condition fails."""
    for variable in ancestors([potential]):
        if is_elementwise(variable, ps.Switch):
            branches = [_bare(x) for x in variable.owner.inputs[1:]]
            is_cliff = [isinstance(x, Constant) and np.any(x.data <= -1e3) for x in branches]
            # PyMC's own log densities guard their support like this, beside a real density.
            if any(is_cliff) and all(isinstance(x, Constant) for x in branches):
                return True
        if is_elementwise(variable, ps.Log):
            argument = _bare(variable.owner.inputs[0])
            if argument.dtype == "bool" or (
                is_elementwise(argument, ps.Switch)
                and all(isinstance(_bare(x), Constant) for x in argument.owner.inputs[1:])
            ):
                return True
    return False


def _free_variables(graph: ModelGraph, outputs: Sequence[Variable]) -> dict[Variable, Names]:
    """Map each variable in the graphs to the free variables that its value depends on."""
    uses = {slot.input: frozenset([slot.name]) for slot in graph.layout}
    for node in toposort([*outputs, *graph.constrained.values()]):
        if not isinstance(node.op, Shape | Shape_i):
            used = NONE.union(*(uses.get(x, NONE) for x in node.inputs))
            uses.update(dict.fromkeys(node.outputs, used))
    return uses


def _products(outputs: Sequence[Variable]) -> Iterator[tuple[Variable, Variable, Variable]]:
    for variable in ancestors(outputs):
        if _is_dot(variable) or is_elementwise(variable, ps.Mul):
            factors = variable.owner.inputs
            yield from ((variable, a, b) for a in factors for b in factors if a is not b)


def _is_dot(variable: Variable) -> bool:
    op = variable.owner and variable.owner.op
    return isinstance(getattr(op, "core_op", op), Dot)


def _bare(variable: Variable) -> Variable:
    while variable.owner and (
        isinstance(variable.owner.op, DimShuffle) or is_elementwise(variable, ps.Cast)
    ):
        variable = variable.owner.inputs[0]
    return variable


def _is_bounded(constrained: Variable, uses: dict[Variable, Names]) -> bool:
    bounding = (ps.Exp, ps.Sigmoid, ps.Softplus)
    return any(is_elementwise(x, bounding) and uses.get(x) for x in ancestors([constrained]))


def _is_hidden_layer(features: Variable, uses: dict[Variable, Names]) -> bool:
    """Say whether ``features`` is a nonlinear function of a learnt projection."""
    linear = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Cast, ps.TrueDiv)
    activations = [
        x
        for x in ancestors([features])
        if x.owner and isinstance(x.owner.op, Elemwise) and not is_elementwise(x, linear)
    ]
    return any(
        uses.get(x) and (_is_dot(x) or (is_elementwise(x, ps.Mul) and x.ndim > 1))
        for x in ancestors(activations)
    )
