"""Find the groups of a group effect, and their population on the scale that the data see."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i
from scipy import linalg

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.structure.coupling import MANY, Gradient, probe
from pymc_gvi.graph.structure.effects import prior_form
from pymc_gvi.graph.structure.roles import MAX_TERMS, Structure
from pymc_gvi.numerics.execute.inspection import is_op
from pymc_gvi.numerics.execute.rewrites import substitute, unchecked

#: With fewer groups, no majority can say which one is odd.
MIN_GROUPS = 3
#: The most other coordinates of one group that are integrated out of its evidence.
MAX_COMPANIONS = 60


@dataclass(frozen=True, eq=False)
class Groups:
    """G groups of k effects each. What the data see of a group is ``scale @ effects``.

    Attributes
    ----------
    names
        The free variables that hold the effects.
    columns
        Their coordinates, of shape (G, k).
    companions
        The other coordinates that belong to one group alone, with -1 as padding.
    effects, mean, root, scale
        Graphs of shape (G, k) or (G, k, k). The effects are Normal, with that mean and root.
    """

    names: tuple[str, ...]
    columns: np.ndarray
    companions: np.ndarray
    effects: Variable
    mean: Variable
    root: Variable
    scale: Variable

    def joined(self, other: "Groups") -> "Groups | None":
        """Return both as one, if they are effects of the same groups, as intercepts and slopes."""
        if len(self.columns) != len(other.columns) or not all(
            set(theirs) <= set(ours)
            for theirs, ours in zip(other.columns, self.companions, strict=True)
        ):
            return None
        rest = np.where(np.isin(self.companions, other.columns), -1, self.companions)
        k, size = self.columns.shape[1], self.columns.shape[1] + other.columns.shape[1]

        def diagonal(first: Variable, second: Variable) -> Variable:
            whole = pt.as_tensor(np.zeros((len(self.columns), size, size)))
            return whole[:, :k, :k].set(first)[:, k:, k:].set(second)

        return Groups(
            self.names + other.names,
            np.hstack([self.columns, other.columns]),
            rest[:, (rest >= 0).any(axis=0)],
            pt.concatenate([self.effects, other.effects], axis=1),
            pt.concatenate([self.mean, other.mean], axis=1),
            diagonal(self.root, other.root),
            diagonal(self.scale, other.scale),
        )


def effect_behind(graph: ModelGraph, structure: Structure, name: str) -> str:
    """Return the free group effect that a variable is, or that a Deterministic is made of."""
    if name not in graph.free:
        (value,) = graph.express([graph.model[name]])
        used, size = set(ancestors([value])), graph.observe([value])[0].size
        slots = [graph.layout[x] for x in structure.effects]
        found = [x.name for x in slots if x.input in used and x.size == size]
        name = found[0] if len(found) == 1 else name
    if name not in structure.effects or graph.layout[name].size == 1:
        raise _no_groups(name, "it is not a vector of effects whose mean or spread is learnt")
    return name


def find_groups(graph: ModelGraph, name: str, gradient: Gradient, theta: np.ndarray) -> Groups:
    """Split an effect into groups by the ``gradient`` of the log posterior around ``theta``."""
    slot = graph.layout[name]
    mean, root = _normal_prior(graph, slot)
    unit, partner = probe(slot, gradient, theta)
    count = unit.max() + 1
    if MANY in partner[slot.columns] or slot.size > count * MAX_TERMS:
        raise _no_groups(name, "its entries share rows, or are tied to each other")
    if count < MIN_GROUPS:
        raise _no_groups(name, f"it has {count}, and at least {MIN_GROUPS} are needed")
    places = np.argsort(unit, kind="stable").reshape(count, -1)
    k, width = places.shape[1], root.type.shape[-1]
    # Two entries of a group are correlated only if they lie in the same row of the prior.
    line, position = np.divmod(places, width)
    root = root.reshape((-1, width, width))[line[..., None], position[..., None], position[:, None]]
    root *= line[..., None] == line[:, None]

    partner[slot.columns] = -1
    members = [np.flatnonzero(partner == group) for group in range(count)]
    most = max(map(len, members))
    companions = np.full((count, most * (most <= MAX_COMPANIONS)), -1)
    for row, member in zip(companions, members, strict=True):
        row[: len(member)] = member[: len(row)]
    is_centred = any(x.input in set(ancestors([mean, root])) for x in graph.layout if x is not slot)
    unscaled = pt.as_tensor(np.tile(np.eye(k), (count, 1, 1)))
    scale = unscaled if is_centred else _scale(graph, slot, places, theta)
    effects, mean = slot.input.ravel()[places], mean.ravel()[places]
    return Groups((name,), slot.start + places, companions, effects, mean, root, scale)


def _no_groups(name: str, reason: str) -> GVIError:
    return GVIError(
        f"loss names {name!r}, which is not observed and has no groups to discount: {reason}. "
        "Name an observed variable, or a Normal group effect that is indexed by group."
    )


def _normal_prior(graph: ModelGraph, slot: Slot) -> tuple[Variable, Variable]:
    """Return the prior's mean, and a lower root for each entry or for each correlated row."""
    form = prior_form(graph, slot)
    normals = tuple(x.rv_type for x in (pm.Normal, pm.LogNormal, pm.MvNormal))
    is_field = form and form[1].ndim > len(slot.shape) and slot.shape[-1] > MAX_TERMS
    if form is None or is_field or not is_op(graph.free[slot.name], normals):
        raise _no_groups(slot.name, "its prior is not a Normal, a LogNormal or an MvNormal")
    mean, root = unchecked(graph.express(form[:2]))
    is_correlated = root.ndim > len(slot.shape)
    root = root if is_correlated else root[..., None, None]
    width = slot.shape[-1] if is_correlated else 1
    shape = (*slot.shape, width) if width > 1 else (*slot.shape, 1, 1)
    return mean + np.zeros(slot.shape), pt.specify_shape(root + np.zeros(shape), shape)


def _scale(graph: ModelGraph, slot: Slot, places: np.ndarray, theta: np.ndarray) -> Variable:
    """Return the matrices that multiply the groups of a non-centred effect."""
    outputs = [x.logp for x in graph.observations.values()]
    products = _first_products(graph, slot, [*outputs, *graph.priors.values()])
    seen = pt.concatenate([x.ravel() for x in products])

    def response(entries: np.ndarray, amounts: np.ndarray | int) -> Variable:
        value = np.zeros(slot.size)
        value[entries] = amounts
        moved, still = (
            substitute([seen], {slot.input: pt.constant(x.reshape(slot.shape))})[0]
            for x in (value, 0 * value)
        )
        return moved - still

    count, k = places.shape
    slopes = pt.stack([response(x, 1) for x in places.T], axis=1)
    numbered = pt.stack([response(x, np.arange(1, count + 1)) for x in places.T], axis=1)
    plain, marked = graph.observe([slopes, numbered], theta)
    # An entry that sees one group alone has moved by that group's number.
    sizes = (plain**2).sum(axis=1)
    numbers = (plain * marked).sum(axis=1) / np.where(sizes > 0, sizes, 1)
    chosen = np.zeros((count, k), dtype=int)
    for group in range(count):
        own = np.flatnonzero(np.isclose(numbers, group + 1, rtol=1e-9))
        if len(own) < k or np.linalg.matrix_rank(plain[own]) < k:
            raise _no_groups(slot.name, "not every group is multiplied by a scale of its own rows")
        chosen[group] = np.sort(own[linalg.qr(plain[own].T, mode="r", pivoting=True)[1][:k]])
    return unchecked([slopes[chosen]])[0]


def _first_products(graph: ModelGraph, slot: Slot, outputs: Sequence[Variable]) -> list[Variable]:
    """Return the results in which an effect first meets other free variables."""
    alone, others = {slot.input}, {x.input for x in graph.layout} - {slot.input}
    products = []
    for node in toposort(outputs):
        if isinstance(node.op, Shape | Shape_i):
            continue
        has_own, has_others = (not x.isdisjoint(node.inputs) for x in (alone, others))
        if has_own or has_others:
            (others if has_others else alone).update(node.outputs)
        if has_own and has_others:
            products += node.outputs
    return products
