"""What a model's graph says about its shape: hierarchy, networks and hard constraints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i

from pymc_gvi.compat import SOLVES, Cholesky
from pymc_gvi.graph.distributions import location_and_scale
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.numerics.execute.inspection import bare, is_dot, is_elementwise, is_op
from pymc_gvi.numerics.execute.interpreter import simulate
from pymc_gvi.numerics.execute.rewrites import unchecked

Names = frozenset[str]
NONE: Names = frozenset()
Uses = dict[Variable, Names]

#: The scalar Ops of which activations are made. Sums of exponentials or of waves are not
#: networks but nonlinear regressions, whose parameters have a meaning.
SMOOTH_ACTIVATIONS = (ps.Tanh, ps.Sigmoid, ps.Softplus, ps.Erf, ps.Erfc)
ACTIVATIONS = (*SMOOTH_ACTIVATIONS, ps.Abs, ps.Clip, ps.Switch, ps.GT, ps.GE, ps.Maximum)
#: With fewer hidden units than this, a model is a nonlinear regression too.
MIN_UNITS = 4
#: More scales than this on one variable are local scales, and not those of a group's terms.
MAX_TERMS = 10


@dataclass(frozen=True)
class Structure:
    """The roles of the free variables, by name.

    Attributes
    ----------
    involves
        For each free variable and Potential, the other free variables in its log density.
    effects
        Group effects, centred or not, each with the variables that set its location or spread.
    pooled
        The effects whose prior pools groups. A single number's does not, nor does one that follows
        the noise alone, as a conjugate prior does.
    scales
        The variables that are constrained to be positive or to lie in an interval.
    scaled_by
        For each column of a non-centred effect, the column of its scale. Elsewhere -1.
    is_network
        Whether learnt features of the rows feed a learnt linear layer. The features are hidden
        units, or come from inducing points.
    has_inducing_points
        Whether that layer goes through a solve with a learnt matrix, as in a sparse GP with a
        learnt kernel. Every draw then costs a factorisation.
    network_inputs
        The data that enter hidden units.
    has_products
        Whether two vectors of free variables are multiplied, as in an item-response model. The
        data then fix only the product of their sizes.
    """

    involves: dict[str, Names]
    effects: dict[str, Names]
    pooled: Names
    scales: Names
    scaled_by: np.ndarray
    is_network: bool
    has_inducing_points: bool
    network_inputs: frozenset[Variable]
    has_products: bool

    @property
    def centred_scales(self) -> Names:
        """The scales that stand in the prior of a group effect."""
        return NONE.union(*(self.involves[name] for name in self.effects)) & self.scales

    @property
    def group_scales(self) -> list[str]:
        """The scales of the group effects, other than those that are effects themselves."""
        return sorted(NONE.union(*self.effects.values()) & self.scales - set(self.effects))


def find_structure(graph: ModelGraph) -> Structure:
    layout = graph.layout
    densities = graph.priors | graph.potentials
    parameters = parameter_graphs(graph)
    uses = _free_variables(graph, [*densities.values(), *parameters])
    involves = {name: uses.get(logp, NONE) - {name} for name, logp in densities.items()}
    effects = {slot.name: involves[slot.name] for slot in layout.continuous if involves[slot.name]}
    scales = frozenset(
        slot.name for slot in layout.continuous if _is_bounded(graph.constrained[slot.name], uses)
    )

    summed = {x.owner.inputs[0] for x in ancestors(parameters) if is_op(x, Sum)}
    inputs: set[Variable] = set()
    has_inducing_points = has_products = False
    for product, factor, other in _products(parameters):
        own, others = uses.get(factor, NONE), uses.get(other, NONE)
        if not own or not others:
            continue
        is_vector = [any(layout[x].size > 1 for x in side) for side in (own - others, others - own)]
        has_products |= all(is_vector)
        weights = max((layout[name].size for name in own - others), default=0)
        is_layer = is_dot(product) or product in summed
        found = _hidden_inputs(other, uses) if is_layer and weights >= MIN_UNITS else set()
        if found and _are_output_weights(graph, factor, weights):
            inputs |= found
        elif is_dot(product) and weights > 1 and _is_learnt_basis(other, product, uses):
            has_inducing_points = True
        elif len(own) == 1 and not own & others:
            slot = layout[min(own)]
            is_scaled = others & scales or is_elementwise(bare(other), ps.Exp)
            # A local scale multiplies the global one directly. A kernel's lengthscale does not.
            is_offset = (
                not _has_learnt_dot(factor, uses)
                if slot.name in scales
                else not (graph.start[slot.columns].any() and graph.default_start[slot.name].any())
            )
            is_largest = all(layout[name].size <= slot.size for name in others)
            is_larger = slot.size > 1 and _axes(factor) and is_largest
            # A factor behind a link, as in shape / exp(X @ b), is no multiple of the variable.
            is_linked = _is_bounded(factor, uses, graph.constrained[slot.name])
            if is_scaled and is_offset and is_larger and not (slot.discrete or is_linked):
                effects[slot.name] = effects.get(slot.name, NONE) | others
    is_network = bool(inputs) or has_inducing_points
    scaled_by = np.full(layout.size, -1)
    for name, parents in effects.items():
        if not involves[name] and name not in scales and len(parents & scales) == 1:
            for column, part in _scaled_columns(layout[name], layout[min(parents & scales)]):
                scaled_by[part] = column
    located = filter(None, map(location_and_scale, graph.likelihoods))
    noises = NONE.union(*(uses.get(scale, NONE) for _, scale in located))
    vectors = (name for name in effects if layout[name].size > 1)
    pooled = frozenset(name for name in vectors if name in noises or effects[name] - noises)
    network = is_network, has_inducing_points, frozenset(inputs)
    return Structure(involves, effects, pooled, scales, scaled_by, *network, has_products)


def parameter_graphs(graph: ModelGraph) -> list[Variable]:
    """Return the graphs to look for products in, since a log density has products of its own."""
    of_priors = graph.express([x for rv in graph.free.values() for x in rv.owner.inputs])
    rows = graph.observations.values()
    likelihoods = [x.logp if x.distribution is None else x.distribution for x in rows]
    return [*of_priors, *likelihoods, *graph.potentials.values()]


def _scaled_columns(effect: Slot, scale: Slot) -> Iterator[tuple[int, np.ndarray]]:
    """Match a scale to an effect by their shapes: one for all, or one for each term."""
    columns = effect.start + np.arange(effect.size).reshape(effect.shape)
    if scale.size == 1:
        yield scale.start, columns.ravel()
        return
    for axis, terms in sorted(enumerate(effect.shape), key=lambda x: x[1]):
        # A packed Cholesky factor has its diagonal at the triangular numbers.
        for places in (np.arange(terms), np.cumsum(np.arange(1, terms + 1)) - 1):
            if 1 < terms < min(effect.size, MAX_TERMS) and places[-1] + 1 == scale.size:
                parts = np.moveaxis(columns, axis, 0).reshape(terms, -1)
                yield from zip((scale.start + places).tolist(), parts, strict=True)
                return


def is_hard_constraint(potential: Variable) -> bool:
    """Say whether a Potential drops off a cliff where a condition fails."""
    for variable in ancestors([potential]):
        if is_elementwise(variable, ps.Switch):
            branches = [bare(x) for x in variable.owner.inputs[1:]]
            is_cliff = [isinstance(x, Constant) and np.any(x.data <= -1e3) for x in branches]
            # PyMC's own log densities guard their support like this, beside a real density.
            if any(is_cliff) and all(isinstance(x, Constant) for x in branches):
                return True
        if is_elementwise(variable, ps.Log):
            argument = bare(variable.owner.inputs[0])
            if argument.dtype == "bool" or (
                is_elementwise(argument, ps.Switch)
                and all(isinstance(bare(x), Constant) for x in argument.owner.inputs[1:])
            ):
                return True
    return False


def _free_variables(graph: ModelGraph, outputs: Sequence[Variable]) -> Uses:
    """Map each variable in the graphs to the free variables that its value depends on."""
    uses = {slot.input: frozenset([slot.name]) for slot in graph.layout}
    for node in toposort([*outputs, *graph.constrained.values()]):
        if not isinstance(node.op, Shape | Shape_i):
            used = NONE.union(*(uses.get(x, NONE) for x in node.inputs))
            uses.update(dict.fromkeys(node.outputs, used))
    return uses


def _products(outputs: Sequence[Variable]) -> Iterator[tuple[Variable, Variable, Variable]]:
    for variable in ancestors(outputs):
        if is_dot(variable) or is_elementwise(variable, (ps.Mul, ps.TrueDiv)):
            factors = variable.owner.inputs
            yield from ((variable, a, b) for a in factors for b in factors if a is not b)


def _has_learnt_dot(variable: Variable, uses: Uses) -> bool:
    return any(is_dot(x) and uses.get(x) for x in ancestors([variable]))


def _is_bounded(variable: Variable, uses: Uses, since: Variable | None = None) -> bool:
    """Say whether a free variable is squashed on its way here, other than within ``since``."""
    way = set(ancestors([variable])) - set(ancestors([] if since is None else [since]))
    return any(is_elementwise(x, (ps.Exp, ps.Sigmoid, ps.Softplus)) and uses.get(x) for x in way)


def _hidden_inputs(features: Variable, uses: Uses) -> set[Variable]:
    """Return the data that reach ``features`` by a learnt projection and its activations."""
    if any(is_op(x, (*SOLVES, Cholesky)) for x in ancestors([features])):
        return set()  # a kernel matrix, whose distances are clipped
    activations = [
        x for x in ancestors([features]) if is_elementwise(x, ACTIVATIONS) and _axes(x) > 1
    ]
    is_projected = {
        data: is_dot(product) or _axes(data) < _axes(product)
        for product, weights, data in _products(activations)
        if uses.get(weights) and not uses.get(data) and _axes(data) and _axes(weights)
    }
    # Hidden units all see the same inputs. A unit with a column of its own, as a channel's
    # saturation curve has, is a part of the model with a meaning.
    return set(is_projected) if all(is_projected.values()) else set()


def _are_output_weights(graph: ModelGraph, factor: Variable, size: int) -> bool:
    """Say whether a factor takes both signs and is the same for every row.

    Shares of latent classes do not, nor the gates of a mixture of experts.
    """
    rng = np.random.default_rng(0)
    thetas = graph.origin + rng.normal(0, 3, (32, graph.layout.size))
    given = graph.layout.read(graph.with_start_state(thetas))
    observed = {x.value: x.data for x in graph.observations.values()}
    given |= {x: np.broadcast_to(data, (32, *data.shape)) for x, data in observed.items()}
    (values,) = simulate(unchecked([factor]), given, rng)
    return bool(values[0].size <= size and (values < 0).any() and (values > 0).any())


def _is_learnt_basis(features: Variable, product: Variable, uses: Uses) -> bool:
    """Say whether ``features`` depends only on what sets a matrix that ``product`` solves with."""
    solves = [x for x in ancestors([product]) if is_op(x, SOLVES)]
    matrices = [uses.get(x.owner.inputs[0], NONE) for x in solves]
    is_kernel = any(uses[features] <= used < uses[product] for used in matrices)
    return is_kernel and _axes(features) > 1 and _has_learnt_dot(features, uses)


def _axes(variable: Variable) -> int:
    """Count the axes that are not broadcast."""
    return variable.type.broadcastable.count(False)
