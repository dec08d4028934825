"""Find which group effects interact, by nudging them and watching the gradient."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pymc_gvi.graph.layout import Layout, Slot

#: The most coordinates that join the dense part of q because they do not split into blocks.
MAX_DENSE = 200
#: The largest block of coordinates that are correlated with each other.
MAX_BLOCK = 40
#: With more coordinates than this, the groups are too many for the order to matter.
MAX_SORTED = 60

NONE, MANY = -1, -2
Gradient = Callable[[np.ndarray], np.ndarray]


def find_blocks(
    layout: Layout, names: Sequence[str], gradient: Gradient, theta: np.ndarray
) -> tuple[list[str], list[np.ndarray]]:
    """Split local variables into small blocks that are independent given the other variables.

    Returns the variables that need a dense covariance instead, and the coordinates of each block.
    Correlations that are too many for either are left out.
    """
    slots = sorted((layout[name] for name in names), key=lambda slot: slot.size)
    units, partners = {}, {}
    for slot in slots:
        units[slot.name], partners[slot.name] = probe(slot, gradient, theta)

    def tangled(a: Slot, b: Slot) -> bool:
        return MANY in partners[a.name][b.columns] and MANY in partners[b.name][a.columns]

    dense: list[str] = []
    while True:
        blocks = _components(slots, units, partners, layout.size)
        # Crossed factors, and effects that are tied to each other, are tangled.
        loose = [a for a in slots if any(tangled(a, b) for b in slots)]
        if not loose and max(map(len, blocks), default=0) > MAX_BLOCK:
            loose = slots
        if not loose:
            return dense, blocks
        if len(layout.indices(dense)) + loose[0].size > MAX_DENSE:
            cuts = (np.split(x, range(MAX_BLOCK, len(x), MAX_BLOCK)) for x in blocks)
            return dense, [part for parts in cuts for part in parts]
        dense.append(loose[0].name)
        slots = [slot for slot in slots if slot is not loose[0]]


def by_confounding(
    shared: np.ndarray, local: np.ndarray, gradient: Gradient, theta: np.ndarray
) -> np.ndarray:
    """Sort global coordinates so that those which the local ones can stand in for come last.

    The spread of an intercept follows the group scale if the groups are few. A triangular factor
    would pass that on to every coordinate after it.
    """
    columns = np.concatenate([shared, local])
    if len(shared) < 2 or not local.size or len(columns) > MAX_SORTED:
        return shared
    nudges = np.zeros((len(columns) + 1, len(theta)))
    nudges[1:, columns] = 1e-4 * np.eye(len(columns))
    slopes = gradient(theta + nudges)[:, columns]
    curvature = np.abs(slopes[1:] - slopes[0])
    own = np.diag(curvature) + 1e-300
    shares = (curvature / own[:, None] * (curvature / own))[: len(shared), len(shared) :]
    return shared[np.argsort(shares.sum(axis=1), kind="stable")]


def probe(slot: Slot, gradient: Gradient, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group a variable's entries into units, and find the unit that each coordinate meets.

    Each bit of a unit's number gets two nudges: one of the units that have it, one of the others.
    A coordinate that meets a single unit reacts to just one of each pair, and so spells its number.
    """
    axes = np.argsort(slot.shape)[::-1] if slot.shape else [0]
    grids = np.indices(slot.shape or (1,)).reshape(len(axes), -1)
    options = []
    for unit in [*grids[axes], np.arange(slot.size)][: len(axes) + (len(axes) > 1)]:
        places = np.arange(max(int(unit.max()).bit_length(), 1))[:, None]
        bits = unit >> places & 1
        nudges = np.zeros((2 * len(bits) + 1, len(theta)))
        nudges[1:, slot.columns] = np.vstack([bits, 1 - bits]) * (0.1 + 0.1 * np.cos(unit) ** 2)
        slopes = gradient(theta + nudges)
        changed = np.abs(slopes[1:] - slopes[0]) > 1e-10 * np.abs(slopes).max(axis=0)
        ones, zeros = changed[: len(bits)], changed[len(bits) :]
        partner = np.where(changed.any(axis=0), (ones << places).sum(axis=0), NONE)
        partner[(ones & zeros).any(axis=0)] = MANY
        options.append((unit, partner))
        if MANY not in partner[slot.columns] and np.bincount(unit).max() <= MAX_BLOCK:
            return unit, partner
    return options[0]


def _components(
    slots: Sequence[Slot],
    units: dict[str, np.ndarray],
    partners: dict[str, np.ndarray],
    size: int,
) -> list[np.ndarray]:
    if not slots:
        return []
    members = np.concatenate([np.arange(size)[slot.columns] for slot in slots])
    edges = []
    for slot in slots:
        unit, partner = units[slot.name], partners[slot.name][members]
        first = slot.start + np.unique(unit, return_index=True)[1]
        linked = (partner >= 0) & (partner < len(first))
        edges += [
            [np.arange(size)[slot.columns], first[unit]],
            [members[linked], first[partner[linked]]],
        ]
    ends = np.hstack(edges)
    links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(size, size))
    labels = connected_components(links, directed=False)[1][members]
    order = np.argsort(labels, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(labels[order])) + 1)
