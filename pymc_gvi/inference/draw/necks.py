"""Check that the chains have reached the small values of a series' scales.

Near zero a sparse q no longer follows the posterior, and chains in its noise turn back there. They
all do so alike, so no spread between them shows it. Laplace's method has no such trouble.
"""

from collections.abc import Iterator

import numpy as np
from scipy import integrate, stats

from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.inference.draw.chains import TOLERANCE, ShortChains
from pymc_gvi.inference.draw.mixing import LEVELS
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.hyperparameters import HyperSearch
from pymc_gvi.verdict import Finding

#: The share of the draws that stands for a tail, and the sds beyond it at which that is measured.
TAIL, DEPTHS = 0.03, np.array([0, 0.3, 0.8, 1.6, 3, 6])


def unreached(fit: Fit, short: ShortChains) -> Iterator[Finding]:
    """Yield a finding for each scale whose missing tail moves a quantile by more than its noise."""
    family = fit.problem.family
    if not isinstance(family, BoundSparse):
        return
    hypers = np.concatenate(short.kept()[..., family.hyper])
    for i in np.flatnonzero(family.is_scale).tolist():
        share = _missing_share(fit, family, hypers, i)
        shift = float(np.diff(stats.norm.ppf([LEVELS[0], LEVELS[0] + share * (1 - LEVELS[0])]))[0])
        if shift > 2 * TOLERANCE:
            name = fit.graph.label_at(family.hyper[i])
            yield Finding(
                "not_mixed",
                f"The chains did not reach the smallest values of {name!r}, which hold about "
                f"{share:.0%} of the posterior. The data allow it to be nearer to zero than these "
                "draws say.",
                "If it cannot be zero, give it a prior that says so, such as a Gamma or a "
                "LogNormal. If it can, also fit the model without that term.",
                name,
                shift,
            )


def _missing_share(fit: Fit, family: BoundSparse, hypers: np.ndarray, i: int) -> float:
    """Continue the draws' density into the tail by the marginal, and subtract the draws there."""
    own = hypers[:, i]
    low, edge, high = np.quantile(own, TAIL * np.array([2, 3, 4]) / 3)
    start = hypers[(low <= own) & (own <= high)].mean(axis=0)
    start[i], depths = edge, DEPTHS * own.std()
    steps = np.outer(-np.diff(depths), np.eye(len(start))[i])
    # Each search begins at the last one's mode.
    search, values = HyperSearch(family, fit.params), []
    for gap in (start - fit.params["mean"][: len(start)], *steps):
        values.append((search := search.moved(fit.target, gap)).value)
    grid = np.linspace(0, depths[-1], 200)
    falls = np.interp(grid, depths, np.clip(np.subtract(values, values[0]), -50, 50))
    mass = TAIL * 2 / 3 / (high - low) * integrate.trapezoid(np.exp(-falls), grid)
    return max(1 - 1 / (1 + mass - TAIL), 0)
