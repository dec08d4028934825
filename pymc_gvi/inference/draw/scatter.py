"""The gradients of the rows or of their clusters, whose scatter the sandwich is made of."""

from collections.abc import Iterator

import numpy as np

from pymc_gvi.inference.draw.calibratable import Clusters, count_units, global_columns, scored_data
from pymc_gvi.inference.draw.dependence import nested_effects, times_of
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.scored import Scored

#: The draws that measure leverage.
LEVERAGE_DRAWS = 32
#: The draws at which the rows of a hierarchy are taken, and the fewest if it has many parameters.
MOST_BASES, FEWEST_BASES = 16, 4
#: A row is taken to explain at most this share of its own residual. A cluster that has an effect
#: of its own would be corrected too much at that share, since the prior holds the effect too.
MAX_LEVERAGE, MAX_CLUSTER_LEVERAGE = 0.9, 0.5
#: The losses that are held at a time.
BATCH = 2**22
#: Gradients, the shares of each column's precision, a curvature, how often each gradient was
#: drawn, and the scale of their sample.
Parts = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | float, np.ndarray, float]]


def row_parts(
    fit: Fit,
    thetas: np.ndarray,
    directions: np.ndarray,
    axes: np.ndarray,
    most_rows: int,
    series: list[np.ndarray],
    leverages: list[float],
) -> Parts:
    """Take differences over one sd, which also serve a loss with kinks or with no gradient.

    The gradients of rows that have a time are also summed by it, and added to ``series``.

    The mean of a hierarchy is no typical point: its effects hug their rows, and it may lie off a
    curved ridge. So the rows are taken at draws, and their mean leverage is added to ``leverages``.
    """
    k, centre = len(directions), thetas.mean(axis=0)
    has_effects = k < fit.graph.layout.size
    count = int(np.clip(160 // k, FEWEST_BASES, MOST_BASES))
    bases = _spaced(thetas, count) if has_effects else centre[None]
    random = _spaced(thetas, LEVERAGE_DRAWS) - centre
    own = np.vstack([directions, axes @ directions])
    for scored in scored_data(fit):
        when, width = times_of(fit.graph, scored.name), int(np.prod(scored.term.shape[1:]))
        numbers = max(scored.term.data.size // int(np.prod(scored.term.shape)), 1)
        rows = scored.rows
        if when is None and len(rows) >= 2 * most_rows:
            rows = rows.sample(most_rows, np.random.default_rng(0))
        series += [] if when is None else [np.zeros((when.max() + 1, k))]
        curvature = sum(_curvature(scored.on_sample(rows), x, directions) for x in bases)
        count = min(len(rows) * (4 * k + 2 * len(random)) * width // BATCH + 1, len(rows))
        for part in np.array_split(np.arange(len(rows)), count):
            index, repeats = rows.index[part], rows.repeats[part].repeat(width)
            factors = scored.weight * rows.counts[part].repeat(width) / repeats
            bends = factors * differences(scored, centre, random, index)[1].mean(axis=0)
            leverage = np.nan_to_num(bends / numbers).clip(0, MAX_LEVERAGE)
            leverages += [min(leverage.mean(), MAX_CLUSTER_LEVERAGE)] * has_effects
            for base in bases:
                slopes, bends = factors * differences(scored, base, own, index)
                slopes = (slopes[:k] / np.sqrt(1 - leverage * (not has_effects))).T
                if when is not None:
                    summed = repeats[:, None] * slopes / len(bases)
                    np.add.at(series[-1], when[index].ravel(), summed)
                share = curvature / count / len(bases) ** 2
                yield slopes, bends[k:].T, share, repeats / len(bases), rows.scale


def _spaced(thetas: np.ndarray, count: int) -> np.ndarray:
    return thetas[:: max(len(thetas) // count, 1)][:count]


def differences(
    scored: Scored, base: np.ndarray, steps: np.ndarray, index: np.ndarray
) -> np.ndarray:
    """Return each loss's first and second difference along each step."""
    points = base + np.vstack([steps, -steps, np.zeros_like(base)])
    losses = scored.pointwise(["loss"], points, index)[0].reshape(len(points), -1)
    up, down = np.split(losses[:-1], 2)
    return np.array([(up - down) / 2, up + down - 2 * losses[-1]])


def _curvature(scored: Scored, centre: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the curvature of a loss along each pair of directions."""
    if scored.term.differentiable:
        slopes = scored.total(centre + np.vstack([directions, -directions]))[1]
        found = np.subtract(*np.split(slopes, 2)) @ directions.T / 2
        return (found + found.T) / 2
    pairs = (directions[:, None] + np.multiply.outer([1, -1], directions)[:, None]) / 2
    steps = np.multiply.outer([1, -1], pairs).reshape(-1, len(centre))
    totals = scored.total(centre + steps, False)[0].reshape(2, *pairs.shape[:3])
    return np.subtract(*totals.sum(axis=0))


def cluster_parts(
    fit: Fit,
    centre: np.ndarray,
    directions: np.ndarray,
    deviations: np.ndarray,
    axes: np.ndarray,
    clusters: Clusters,
) -> Parts:
    """Correct each cluster's gradient for what the fit took up of it (Bell and McCaffrey, 2002)."""
    along = axes @ directions
    points, found, curvature = centre + np.vstack([along, -along]), [], np.zeros(())
    count, scored = count_units(fit, clusters), [x for x in scored_data(fit) if x.name in clusters]

    def of_rows(cluster: int, points: np.ndarray) -> np.ndarray:
        slopes = np.zeros_like(points)
        for x in scored:
            if rows := x.rows.times(clusters[x.name] == cluster):
                slopes += x.on_sample(rows).total(points)[1]
        return slopes

    # Between a location and a scale, a cluster's curvature is only its residual, and no leverage.
    is_scale = fit.graph.layout.marks(fit.problem.structure.scales)
    is_alike = is_scale == is_scale[global_columns(fit), None]
    of_effects = nested_effects(fit, (of_rows(i, points[:1])[0] != 0 for i in range(count)))
    for cluster in range(count):
        slopes = of_rows(cluster, points) + of_effects(cluster, points)
        change = np.subtract(*np.split(slopes, 2)) / 2
        is_used, curvature = change.any(axis=0), curvature + change @ along.T
        taken_up = (deviations[:, is_used] @ (change * is_alike)[:, is_used].T).var(axis=0)
        found.append([along @ slopes.mean(axis=0), (change * along).sum(axis=1), taken_up])
    slopes, shares, taken_up = np.swapaxes(found, 0, 1)
    # A cluster's own curvature is noisy, and may be near zero.
    leverage = taken_up / np.maximum(shares, np.abs(shares.mean(axis=0)) + 1e-300)
    slopes = slopes / np.sqrt(1 - leverage.clip(0, MAX_CLUSTER_LEVERAGE))
    inverse = np.linalg.inv(axes)
    curvature = inverse @ (curvature + curvature.T) @ inverse.T / 2
    yield slopes @ inverse.T, shares, curvature, np.ones(count), 1.0
