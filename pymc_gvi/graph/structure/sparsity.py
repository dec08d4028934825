"""Find which coordinates meet in the energy's Hessian, and compute it there, from gradients alone.

Both take a number of gradients that does not grow with the length of a series or the size of a map.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

Gradient = Callable[[np.ndarray], np.ndarray]

#: Coordinates are nudged in this many random groups at a time, for this many rounds.
GROUPS, ROUNDS = 64, 6
#: A coordinate that meets more others than this is no part of a sparse pattern.
MAX_NEIGHBOURS = 30
#: A response counts if it is this large beside the coordinate's response to itself.
NEGLIGIBLE = 1e-6


def find_pattern(
    gradient: Gradient, theta: np.ndarray, variables: list[np.ndarray]
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return which coordinates of ``variables`` meet, and those that meet too many.

    Two coordinates meet if each responds to the other's group in every round. A term in the sum of
    a variable, as a soft sum-to-zero constraint is, is left out.
    """
    columns, rng = np.concatenate(variables), np.random.default_rng(0)
    size = len(columns)
    kinds = np.repeat(np.arange(len(variables)), list(map(len, variables)))
    # The first rounds spell each coordinate's label, so that its neighbours can be listed.
    digits = max(int(np.ceil(np.log(size) / np.log(GROUPS))), 1)
    labels = rng.choice(GROUPS**digits, size, replace=False)
    groups = [labels // GROUPS**i % GROUPS for i in range(digits)]
    groups += [rng.integers(GROUPS, size=size) for _ in range(ROUNDS)]
    meets = [_responses(gradient, theta, columns, kinds, x, rng) for x in groups]
    is_hub = np.max([x.sum(axis=1) for x in meets], axis=0) > MAX_NEIGHBOURS
    if is_hub.mean() > 0.5:
        return sparse.csr_array((size, size), dtype=bool), is_hub

    owner = np.full(GROUPS**digits, -1)
    owner[labels[~is_hub]] = np.flatnonzero(~is_hub)
    found = []
    for rows in np.array_split(np.flatnonzero(~is_hub), size // 256 + 1):
        spelt = np.zeros(len(rows), dtype=int)
        for i in range(digits):
            pairs, digit = np.nonzero(meets[i][rows])
            rows, spelt = rows[pairs], spelt[pairs] + digit * GROUPS**i
        rows, others = rows[owner[spelt] >= 0], owner[spelt][owner[spelt] >= 0]
        for group, responds in zip(groups, meets, strict=True):
            holds = responds[rows, group[others]] & responds[others, group[rows]]
            rows, others = rows[holds], others[holds]
        found.append([rows, others])
    ends = np.hstack([*found, np.tile(np.arange(size), (2, 1))])
    return sparse.csr_array((np.ones(ends.shape[1], bool), tuple(ends)), (size, size)), is_hub


def _responses(
    gradient: Gradient,
    theta: np.ndarray,
    columns: np.ndarray,
    kinds: np.ndarray,
    groups: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Say for each coordinate which groups change its gradient."""
    nudges = np.zeros((GROUPS + 1, len(theta)))
    nudges[1 + groups, columns] = 1e-3 * rng.uniform(1, 2, len(columns))
    slopes = gradient(theta + nudges)[:, columns]
    changes = slopes[1:] - slopes[0]
    for kind in np.unique(kinds):
        changes[:, kinds == kind] -= np.median(changes[:, kinds == kind], axis=1, keepdims=True)
    sizes = np.abs(changes)
    return (sizes > NEGLIGIBLE * sizes.max(axis=0)).T | (groups[:, None] == np.arange(GROUPS))


@dataclass(frozen=True, eq=False)
class Curvature:
    """A Hessian among the ``sites``, along their ``border``, and in the dense ``core``.

    ``uniform[k]`` is added between all the sites of variable k.
    """

    sites: sparse.csc_array
    uniform: np.ndarray
    border: np.ndarray
    core: np.ndarray


@dataclass(frozen=True, eq=False)
class HessianProbe:
    """Nudges at once all the sites that share no neighbour.

    Attributes
    ----------
    dense, sites
        The coordinates that meet all others, and those that meet a few.
    kinds
        The variable of each site, counted from 0.
    pairs
        The places in ``sites`` that meet, as two rows, with each pair both ways.
    """

    dense: np.ndarray
    sites: np.ndarray
    kinds: np.ndarray
    pairs: np.ndarray

    def __call__(
        self, gradient: Gradient, theta: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, Curvature]:
        """Return the gradient, and the Hessian by central differences over ``steps``."""
        (rows, others), colours, (lone, far) = self.pairs, self._colours, self._lone
        count, dense, sites = colours.max() + 1, self.dense, self.sites
        # Random signs keep the weak ties that the pattern leaves out from adding up.
        signed = steps[sites] * self._signs
        nudges = np.zeros((count + len(dense) + len(lone), len(theta)))
        nudges[colours, sites] = signed
        singles = np.r_[dense, sites[lone]]
        nudges[count + np.arange(len(singles)), singles] = steps[singles]
        slopes = gradient(np.vstack([theta + nudges, theta - nudges, theta]))
        changes = (slopes[: len(nudges)] - slopes[len(nudges) : -1]) / 2
        by_colour, by_dense, by_lone = np.split(changes, [count, count + len(dense)])

        levels = (
            np.median(x[sites[y]]) if y.any() else 0 for x, y in zip(by_lone, far, strict=True)
        )
        uniform = np.fromiter(levels, float) / steps[sites[lone]]
        sums = np.zeros((count, len(lone)))
        np.add.at(sums, (colours, self.kinds), signed)
        shared = (sums * uniform)[colours[others], self.kinds[rows]]
        entries = (by_colour[colours[others], sites[rows]] - shared) / signed[others]
        halves = sparse.csc_array((entries / 2, (rows, others)))
        by_dense = by_dense / steps[dense, None]
        core = (by_dense[:, dense] + by_dense[:, dense].T) / 2
        return slopes[-1], Curvature(halves + halves.T, uniform, by_dense[:, sites].T, core)

    @cached_property
    def _signs(self) -> np.ndarray:
        return np.random.default_rng(0).choice([-1.0, 1.0], len(self.sites))

    @cached_property
    def _links(self) -> sparse.csr_array:
        return sparse.csr_array((np.ones(self.pairs.shape[1]), tuple(self.pairs)))

    @cached_property
    def _colours(self) -> np.ndarray:
        """Give each site the first colour that none within two links has."""
        near, colours = self._links @ self._links, [-1] * len(self.sites)
        for site, others in enumerate(np.split(near.indices, near.indptr[1:-1])):
            taken = {colours[x] for x in others.tolist()}
            colours[site] = next(x for x in range(len(taken) + 1) if x not in taken)
        return np.array(colours)

    @cached_property
    def _lone(self) -> tuple[np.ndarray, np.ndarray]:
        """A site of each variable, and the sites of that variable which it does not meet."""
        lone = np.unique(self.kinds, return_index=True)[1]
        return lone, (self._links[lone].toarray() == 0) & (self.kinds == self.kinds[lone, None])
