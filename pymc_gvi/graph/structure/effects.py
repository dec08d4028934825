"""Where each effect's prior puts it, and how widely, given the variables that it depends on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.timeseries import RandomWalkRV
from pymc.distributions.transforms import log, logodds
from pytensor.graph import Variable, ancestors
from pytensor.tensor.elemwise import DimShuffle
from scipy import fft

from pymc_gvi.graph.distributions import as_distribution, is_a, location_and_scale, parameters
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.structure.roles import MAX_TERMS, Structure, parameter_graphs
from pymc_gvi.numerics.execute.inspection import depends_on, is_dot, is_elementwise, is_op
from pymc_gvi.numerics.execute.rewrites import unchecked

#: The longest walk that is turned into waves, which takes a dense matrix.
MAX_WALK = 1000


@dataclass(frozen=True, eq=False)
class Effect:
    """An effect is ``mean + root w`` under its prior, where w is roughly a standard Normal.

    The data see ``offset + factor * effect`` through some ``noise``. All these are
    graphs of other variables.

    Attributes
    ----------
    terms
        If it is over 1, ``root`` is a lower matrix that ties together the effect's ``axis``.
    is_field
        Whether ``root`` is a lower matrix over all the entries, as a Gaussian process's is.
    unit
        If given, the variable is w in this unit, and the model itself applies that matrix.
    waves
        If given, the effect is a walk, and all this is said of its coefficients on these rows.
    """

    slot: Slot
    mean: Variable
    root: Variable
    offset: Variable
    factor: Variable
    noise: Variable
    terms: int
    waves: np.ndarray | None = None
    axis: int = -1
    unit: Variable | None = None
    is_field: bool = False

    def widened(self, slack: Variable) -> "Effect":
        """Return the effect with the prior sd of each entry multiplied by ``slack``."""
        if self.terms == 1:
            return replace(self, root=self.root * slack)
        slack = pt.moveaxis(slack, self.axis, -1)
        unit = None if self.unit is None else self.unit * slack
        return replace(self, root=self.root * slack[..., None, :], unit=unit)


def find_effects(graph: ModelGraph, structure: Structure) -> Iterator[Effect]:
    """Yield the effects that have a known form. Each depends on none that comes after it."""
    slots = [x for x in graph.layout.continuous if x.name in structure.effects and x.size]
    slots = [x for x in slots if not hasattr(graph.free[x.name].type, "dims")]
    # The chains sum the discrete variables out, so no map may depend on them.
    discrete = [x for x in graph.layout if x.discrete]
    slots = [x for x in slots if structure.involves[x.name].isdisjoint(y.name for y in discrete)]
    forms = {x: form for x in slots if (form := prior_form(graph, x))}
    variables = list(ancestors(parameter_graphs(graph))) if forms else []
    for i, (slot, (mean, root, waves)) in enumerate(forms.items()):
        terms = slot.shape[-1] if root.ndim > len(slot.shape) else 1
        seen = [pt.constant(0.0), pt.constant(1.0)]
        later = [x.input for x in (*list(forms)[i:], *discrete)]
        noise = _noise(graph, later)
        if field := _field(graph, structure, slot, root, variables, later):
            root, seen, unit = field
            (mean,) = unchecked(graph.express([mean]))
            yield Effect(slot, mean, root, seen[0], seen[1], noise, 1, unit=unit, is_field=True)
            continue
        is_standard = not structure.involves[slot.name]
        if is_standard and (found := _cholesky(graph, slot, variables, later)):
            terms, axis = slot.shape[found[1]], found[1]
            unit = pt.constant(np.ones(terms))
            yield Effect(slot, seen[0], found[0], seen[0], seen[1], noise, terms, None, axis, unit)
            continue
        if terms == 1 and graph.model.rvs_to_transforms[graph.free[slot.name]] is None:
            seen = _as_seen(graph, slot, slot.input, variables, later)
            if waves is not None:
                seen = [(seen[0] / seen[1] * np.ones(slot.shape)) @ waves.T, pt.constant(1.0)]
            elif not seen[1].owner:
                seen[1] = _by_shape(graph, structure, slot)
        mean, root = unchecked(graph.express([mean, root]))
        if depends_on([root, seen[1]], [x.input for x in graph.layout.continuous]):
            yield Effect(slot, mean, root, seen[0], seen[1], noise, terms, waves)


def prior_form(
    graph: ModelGraph, slot: Slot
) -> tuple[Variable, Variable, np.ndarray | None] | None:
    """Return the prior's centre and spread on the unconstrained scale, and a walk's waves."""
    rv = graph.free[slot.name]
    transform, zero = graph.model.rvs_to_transforms[rv], pt.constant(0.0)
    if hasattr(rv.type, "dims"):
        rv = as_distribution(graph.express([rv.owner.clone().default_output()])[0])
    if transform is None and (found := location_and_scale(rv)):
        return *found, None
    if transform is log and is_a(rv, pm.LogNormal):
        return parameters(rv)[0], parameters(rv)[1], None
    if transform is log and (is_a(rv, pm.Gamma) or is_a(rv, pm.InverseGamma)):
        shape, scale = parameters(rv)
        return pt.log(scale * shape if is_a(rv, pm.Gamma) else scale / shape), shape**-0.5, None
    if transform is logodds and is_a(rv, pm.Beta):
        a, b = parameters(rv)
        return pt.log(a / b), pt.sqrt(1 / a + 1 / b), None
    if is_a(rv, pm.ZeroSumNormal):
        return zero, parameters(rv)[0], None
    is_joint = transform is None and is_a(rv, pm.MvNormal)
    if is_joint and (slot.size > 1 == len(slot.shape) or 1 < slot.shape[-1] <= MAX_TERMS):
        mean, cov = parameters(rv)
        return mean, pt.linalg.cholesky(cov) * np.ones((*slot.shape, 1)), None
    is_walk = isinstance(rv.owner.op, RandomWalkRV) and 1 < slot.shape[-1] <= MAX_WALK
    if transform is None and is_walk and (found := location_and_scale(rv.owner.inputs[1])):
        # Cosines are independent under a walk. The data pin the slow ones, and the prior the quick.
        count = slot.shape[-1]
        waves, orders = fft.dct(np.eye(count), norm="ortho", axis=0), np.arange(count)
        drift, scale = (x * np.ones((*slot.shape[:-1], count - 1)) for x in found)
        scale = scale.mean(axis=-1, keepdims=True) ** (orders > 0)
        sizes = scale / (2 * np.sin(np.pi / 2 * orders.clip(0.01) / count))
        return pt.dot(drift.cumsum(axis=-1), waves.T[1:]), sizes, waves
    return None


def _as_seen(
    graph: ModelGraph, slot: Slot, seen: Variable, variables: list[Variable], later: list[Variable]
) -> list[Variable]:
    """Follow an effect through the sums and products that it enters, entry by entry."""
    offset, factor = pt.constant(0.0), pt.constant(1.0)
    steps = [x for x in variables if is_elementwise(x, (ps.Mul, ps.Add))]
    while (user := next((x for x in steps if x.owner.inputs.count(seen) == 1), None)) is not None:
        others = [x for x in user.owner.inputs if x is not seen]
        if depends_on(others, later) or graph.observe([user])[0].shape != slot.shape:
            break
        if is_elementwise(user, ps.Mul):
            offset, factor = pt.mul(offset, *others), pt.mul(factor, *others)
        else:
            offset = pt.add(offset, *others)
        seen = user
    return unchecked([offset, factor])


def _field(
    graph: ModelGraph,
    structure: Structure,
    slot: Slot,
    root: Variable,
    variables: list[Variable],
    later: list[Variable],
) -> tuple[Variable, list[Variable], Variable | None] | None:
    """Return a long vector's lower matrix, how the data see it, and its unit if not centred."""
    if len(slot.shape) != 1 or slot.size <= MAX_TERMS:
        return None
    (root,) = unchecked(graph.express([root]))
    if root.ndim == 2:
        return root, _as_seen(graph, slot, slot.input, variables, later), None

    def views(of: Variable) -> list[Variable]:
        return [of, *(x for x in variables if is_op(x, DimShuffle) and x.owner.inputs[0] is of)]

    for product in () if structure.involves[slot.name] else filter(is_dot, variables):
        matrix, own = product.owner.inputs[:2]
        if matrix.ndim == 2 and own in views(slot.input) and not depends_on([matrix], later):
            (matrix,) = unchecked([matrix])
            (value,) = graph.observe([matrix], graph.origin + 0.3)
            is_square = value.shape == (slot.size, slot.size)
            if is_square and not np.triu(value, 1).any() and np.diag(value).all():
                seen = next((x for x in views(product) if x.ndim == 1), product)
                return matrix * root, _as_seen(graph, slot, seen, variables, later), root
    return None


def _cholesky(
    graph: ModelGraph, slot: Slot, variables: list[Variable], later: list[Variable]
) -> tuple[Variable, int] | None:
    """Return the lower matrix that multiplies a non-centred effect, and the axis it acts on."""
    own_views = (x for x in variables if x.owner and x.owner.inputs == [slot.input] and x.ndim == 2)
    transposes = (x for x in own_views if getattr(x.owner.op, "is_matrix_transpose", False))
    views = {slot.input: 0} | dict.fromkeys(transposes, 1)
    for product in (x for x in variables if is_dot(x) and len(slot.shape) == 2):
        for side, (own, matrix) in enumerate([product.owner.inputs[::-1], product.owner.inputs]):
            if own in views and matrix.ndim == 2 and not depends_on([matrix], later):
                root = unchecked([matrix.T if side else matrix])[0]
                (value,) = graph.observe([root], graph.origin + 0.3)
                is_small = 1 < len(value) == len(value.T) <= MAX_TERMS
                if is_small and not np.triu(value, 1).any():
                    return root, side ^ views[own]
    return None


def _by_shape(graph: ModelGraph, structure: Structure, slot: Slot) -> Variable:
    """Return the scale of an effect that is indexed first, as in ``z[group] * scale``."""
    columns, log_factor = structure.scaled_by[slot.columns], pt.constant(0.0)
    if columns.min() >= 0:
        scale = graph.layout[graph.layout.name_at(columns[0])]
        log_factor = scale.input.ravel()[columns - scale.start].reshape(slot.shape)
    return pt.exp(log_factor) if log_factor.owner else pt.constant(1.0)


def _noise(graph: ModelGraph, later: list[Variable]) -> Variable:
    """Return the scale of the likelihood, if there is just one."""
    pair = location_and_scale(graph.likelihoods[0]) if len(graph.likelihoods) == 1 else None
    if pair is None or not all(pair[1].type.broadcastable) or depends_on([pair[1]], later):
        return pt.constant(1.0)
    return unchecked([pair[1].sum()])[0]
