"""A family for series and maps, in which each site is correlated through its neighbours."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from pymc_gvi.errors import GVIError
from pymc_gvi.families.base import CHEAP_DENSE, BoundFamily, Context
from pymc_gvi.families.family import Family
from pymc_gvi.families.sparse_density import BoundSparse, differences
from pymc_gvi.graph.layout import Slot
from pymc_gvi.graph.structure.coupling import MAX_BLOCK, MAX_DENSE
from pymc_gvi.graph.structure.sparsity import MAX_NEIGHBOURS, Gradient, find_pattern
from pymc_gvi.numerics.execute.triangular import elimination

#: The most hyperparameters. The time of a fit grows with the square of their number.
MAX_HYPER = 16
#: The most entries for each site in the factor of the precision.
MAX_FILL = 100
#: The first sites of a series stand with the global variables. They carry its level and slope,
#: which do not shrink with the size of its steps.
PIVOTS = 2


@dataclass(frozen=True)
class Sparse(Family):
    """A Gaussian with a sparse precision, whose mean and spread follow the hyperparameters.

    It serves latent random walks, AR processes, CAR and ICAR, whether they are written as
    distributions, as Potentials or as cumulative sums. The hyperparameters are fitted with the
    sites integrated out by Laplace's method, as INLA does (Rue, Martino and Chopin, 2009). It needs
    KL and a gradient.
    """

    def bind(self, context: Context) -> BoundFamily:
        if isinstance(found := bind_sparse(context), str):
            raise GVIError(f"The sparse family cannot be used: {found}. Use family='auto'.")
        return found


def has_series(context: Context) -> bool:
    """Say, cheaply, whether a long variable is summed up, or its prior ties it to a few others."""
    long = [slot for slot in context.layout.continuous if slot.size > MAX_BLOCK]
    if not long or not context.can_integrate:
        return False
    before, theta = context.sums()[0], context.theta
    for slot in long:
        columns = np.arange(len(theta))[slot.columns]
        nudges = np.zeros((4, len(theta)))
        nudges[[1, 2, 3], columns[np.arange(1, 4) * slot.size // 4]] = 1e-3
        slopes = context.prior_gradient(theta + nudges)[:, columns]
        changes = slopes[1:] - slopes[0]
        sizes = np.abs(changes - np.median(changes, axis=1, keepdims=True))
        met = (sizes > 1e-6 * sizes.max()).sum(axis=1)
        if (before[0, columns] >= 0).any() or 1 < met.max() <= MAX_NEIGHBOURS:
            # Laplace's method fails on steps with heavy tails, and a short series can do without.
            far = context.prior_gradient(theta + 1e3 * nudges)[:, columns]
            is_gaussian = np.allclose(far[1:] - far[0], 1e3 * changes, atol=sizes.max())
            return is_gaussian or len(theta) > CHEAP_DENSE
    return False


def bind_sparse(context: Context) -> BoundSparse | str:
    """Return the family for this model, or the reason that there is none."""
    layout, structure = context.layout, context.structure
    if not context.can_integrate:
        return "it needs KL, a gradient and the deterministic solver"
    long = [x.name for x in layout.continuous if x.size > MAX_BLOCK and not _is_global(context, x)]
    if not long:
        return f"no variable has more than {MAX_BLOCK} entries"
    before, weights = context.sums()
    is_long = np.isin(np.arange(layout.size), layout.indices(long))
    before, weights = np.where(is_long, before, -1), np.where(is_long, weights, 1)
    gradient = _of_sums(context.gradient, differences(before, weights), context.theta)
    variables, columns = [layout.indices([name]) for name in long], layout.indices(long)
    links, is_dense = find_pattern(gradient, np.zeros(layout.size), variables)
    if is_dense.sum() > MAX_DENSE or is_dense.mean() > 0.5:
        return f"too many coordinates meet more than {MAX_NEIGHBOURS} others"

    kinds = np.repeat(np.arange(len(long)), list(map(len, variables)))
    rows, others = links.nonzero()
    is_tie = (kinds[rows] == kinds[others]) & (rows != others)
    ties = sparse.coo_array((is_tie[is_tie], (rows[is_tie], others[is_tie])), links.shape)
    pieces = csgraph.connected_components(ties, directed=False)[1]
    series = np.unique(kinds[np.bincount(pieces)[pieces] > MAX_BLOCK])
    if not series.size:
        return f"no variable has more than {MAX_BLOCK} entries that are tied in a series or a map"
    is_dense[(np.searchsorted(kinds, series)[:, None] + np.arange(PIVOTS)).ravel()] = True
    kept = np.flatnonzero(~is_dense)
    order, fill = elimination(links[kept][:, kept])
    kept = kept[order]
    pairs = np.array(links[kept][:, kept].nonzero(), dtype=int)

    parents = frozenset().union(*structure.effects.values(), *_tied_to(context, long))
    names = [x.name for x in layout.continuous if x.name in (parents | structure.scales) - {*long}]
    hyper, sites = layout.indices(names), columns[kept]
    dense = np.setdiff1d(np.arange(layout.size), np.r_[hyper, sites])
    if len(hyper) > MAX_HYPER or len(dense) > MAX_DENSE + PIVOTS * len(series):
        return f"it holds at most {MAX_HYPER} hyperparameters and {MAX_DENSE} other global ones"
    if fill.shape[1] > MAX_FILL * len(sites):
        return "the sites are tied so widely that the factor of their precision is not sparse"
    is_scale = np.isin(hyper, layout.indices(structure.scales)).astype(int)
    kinds = np.unique(kinds[kept], return_inverse=True)[1]
    return BoundSparse(
        layout.size, hyper, is_scale, dense, sites, kinds, pairs, fill, before, weights
    )


def _is_global(context: Context, slot: Slot) -> bool:
    """Say whether a variable's entries each meet most of a longer one, as coefficients do."""
    longest = max(context.layout.continuous, key=lambda x: x.size)
    if slot is longest or slot.size > MAX_DENSE or (context.sums()[0][0, slot.columns] >= 0).any():
        return False
    nudges = np.zeros((4, len(context.theta)))
    nudges[[1, 2, 3], slot.start + np.arange(1, 4) * slot.size // 4] = 1e-3
    gradient = _of_sums(context.gradient, differences(*context.sums()), context.theta)
    slopes = gradient(nudges)[:, longest.columns]
    sizes = np.abs(slopes[1:] - slopes[0])
    return bool(((sizes > 1e-6 * sizes.max()).mean(axis=1) > 0.5).all())


def _of_sums(gradient: Gradient, to_steps: sparse.csr_array, theta: np.ndarray) -> Gradient:
    """Return the gradient with respect to changes in the running sums, about ``theta``."""
    return lambda changes: gradient(theta + changes @ to_steps.T) @ to_steps


def _tied_to(context: Context, names: list[str]) -> list[frozenset[str]]:
    """Return the variables of each prior or Potential that involves one of these."""
    return [x for x in context.structure.involves.values() if not x.isdisjoint(names)]
