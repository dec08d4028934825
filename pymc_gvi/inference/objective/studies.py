"""What each group's own rows say of its effect: an estimate and its variance.

Both come from a Newton step on the energy without the effects' prior, which is exact for Normal
rows. They follow the other parameters to first order.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.structure.groups import Groups

#: The step, in sds of q, over which derivatives are taken.
STEP = 0.2
#: A group with no rows gets this share of the population's precision.
FLOOR = 1e-6
#: The longest Newton step, in sds of the estimate. The fit is anchored again if it moves.
MAX_STEP = 4
#: A variance is erratic if its log changes by this much over one sd of another parameter.
ERRATIC = 4
#: The most numbers in the draws at which the gradient is taken.
MAX_ELEMENTS = 1e8


@dataclass(frozen=True, eq=False)
class Evidence:
    """At ``centre + d``, the estimates gain ``drift @ d`` and the log variances ``growth @ d``.

    ``pooled`` is each effect's covariance there, given both its rows and its population.
    """

    centre: np.ndarray
    estimates: np.ndarray
    covariances: np.ndarray
    pooled: np.ndarray
    drift: np.ndarray
    growth: np.ndarray


def check_size(graph: ModelGraph, groups: Groups) -> None:
    block = np.hstack([groups.columns, groups.companions])
    others = graph.layout.size - np.count_nonzero(block >= 0)
    if 2 * block.shape[1] * (others + 1) * graph.layout.size > MAX_ELEMENTS:
        raise GVIError(
            f"The groups of {quoted(groups.names)} share their rows with {others} other "
            "parameters, which is too many to discount them. Give the loss to the rows instead."
        )


def measure(
    graph: ModelGraph,
    groups: Groups,
    gradient: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    sd: np.ndarray,
) -> Evidence:
    """``gradient`` is that of the energy without the prior of these effects."""
    block, k = np.hstack([groups.columns, groups.companions]), groups.columns.shape[1]
    is_real, others = block >= 0, np.setdiff1d(np.arange(len(centre)), block)
    thetas = np.tile(centre, (len(others) + 1, 1))
    thetas[1 + np.arange(len(others)), others] += STEP * sd[others]
    scales, roots = graph.evaluate([groups.scale, groups.root], thetas)
    unscale = np.linalg.inv(scales)

    def slopes(points: np.ndarray) -> np.ndarray:
        """Take the gradient at values of the blocks, which hold effects as the data see them."""
        own, full = points.copy(), thetas.copy()
        own[..., :k] = (unscale @ points[..., :k, None])[..., 0]
        full[:, block[is_real]] = own[:, is_real]
        found = gradient(full)[:, block] * is_real
        found[..., :k] = (unscale.mT @ found[..., :k, None])[..., 0]
        return found

    start, steps = centre[block], STEP * sd[block]
    start[:, :k] = (scales[0] @ start[:, :k, None])[..., 0]
    steps[:, :k] = np.linalg.norm(scales[0] * steps[:, None, :k], axis=-1)
    floor = np.eye(block.shape[1]) * np.where(is_real, FLOOR * (STEP / steps) ** 2, 1)[..., None]
    population = scales[0] @ roots[0]
    floor[:, :k, :k] = FLOOR * np.linalg.inv(population @ population.mT)

    def newton(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the inverse curvature of each block."""
        moves = np.eye(block.shape[1])[:, None, None] * steps
        up, down = (np.stack([slopes(points + x) for x in side], -1) for side in (moves, -moves))
        curvature = (up - down) * steps[..., None] / 2
        values, vectors = np.linalg.eigh((curvature + curvature.mT) / 2)
        # Under heavy tails or a robust loss, the curvature can be negative or nearly zero.
        outer, slope = steps[..., None] * steps[:, None], (up + down).mean(axis=-1) / 2
        curvature = vectors * np.abs(values)[..., None, :] @ vectors.mT + floor * outer
        pull = (slope * steps)[..., None]
        excess = 1 / MAX_STEP**2 - 1 / (pull.mT @ np.linalg.solve(curvature, pull) + 1e-300)
        return slope, outer * np.linalg.inv(curvature + excess.clip(0) * pull @ pull.mT)

    points = np.tile(start, (len(thetas), 1, 1))
    slope, inverse = newton(points)
    # Where an intercept moves, the effects make up for it, so that each row is fitted as before.
    follow = (inverse[0] @ (slope - slope[0])[..., None])[..., 0]
    points = points - follow * (np.abs(follow) < 25 * steps).all(axis=-1, keepdims=True)
    slope, inverse = newton(points)
    estimates = (points - (inverse @ slope[..., None])[..., 0])[..., :k]
    covariances = inverse[..., :k, :k]
    precisions = np.linalg.inv(covariances)
    log_sizes = -np.log(np.trace(population.mT @ precisions @ population, axis1=-2, axis2=-1))
    pooled = np.linalg.inv(precisions[0] + floor[:, :k, :k] / FLOOR)

    # Near a point where a group's curvature changes sign, no line can follow its evidence.
    is_erratic = (np.abs(log_sizes - log_sizes[0]) > STEP * ERRATIC).any(axis=0)
    estimates[:, is_erratic], log_sizes[:, is_erratic] = estimates[0, is_erratic], 0

    def derivative(values: np.ndarray) -> np.ndarray:
        result = np.zeros((*values.shape[1:], len(centre)))
        result[..., others] = np.moveaxis(values[1:] - values[0], 0, -1) / (STEP * sd[others])
        return result

    return Evidence(
        centre, estimates[0], covariances[0], pooled, derivative(estimates), derivative(log_sizes)
    )
