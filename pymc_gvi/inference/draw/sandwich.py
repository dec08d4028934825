"""The sampling spread of a posterior's centre, from the scatter of the rows' gradients.

In units where the posterior of the global parameters is a standard Normal, its precision is the
prior's share plus the loss's curvature A. The sandwich puts the gradients' scatter in the place of
A, and the draws are mapped linearly to it (Shaby, 2014).
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.distributions import is_a, location_and_scale
from pymc_gvi.graph.structure.coupling import MANY, probe
from pymc_gvi.inference.draw.dependence import excess_variance, nested_effects, times_of
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.numerics.execute.rewrites import by_value

Clusters = Mapping[str, np.ndarray]

#: The draws that the posterior's covariance is taken from, and those that measure leverage.
DRAWS, LEVERAGE_DRAWS = 4000, 32
#: The draws at which the rows of a hierarchy are taken, and the fewest if it has many parameters.
MOST_BASES, FEWEST_BASES = 16, 4
#: Fewer draws from chains than this measure the posterior worse than q does.
FEWEST_DRAWS = 512
#: The fewest rows or clusters, in all and for each parameter, and the most parameters.
MIN_UNITS, UNITS_PER_PARAMETER, MAX_PARAMETERS = 10, 2, 1000
#: A parameter that rests on fewer rows or clusters than this has no reliable sandwich.
MIN_FREEDOM = 5
#: A row is taken to explain at most this share of its own residual. A cluster that has an effect
#: of its own would be corrected too much at that share, since the prior holds the effect too.
MAX_LEVERAGE, MAX_CLUSTER_LEVERAGE = 0.9, 0.5
#: The losses that are held at a time.
BATCH = 2**22
#: What to change in a model whose rows scatter too much, by its likelihood.
CURES = {
    **dict.fromkeys([pm.Bernoulli, pm.Categorical], "add the terms that the model lacks"),
    pm.Poisson: "use a negative binomial",
    pm.Binomial: "use a beta-binomial",
}


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The sandwich covariance of ``columns``, in the units where their posterior's is the identity.

    Attributes
    ----------
    root
        The Cholesky factor of the posterior's covariance, which sets those units.
    directions
        For each unit step, how all the coordinates move along with it.
    errors, freedom
        For each column, the relative standard error of its variance, and the number of equally
        informative rows or clusters that it rests on.
    """

    columns: np.ndarray
    root: np.ndarray
    directions: np.ndarray
    covariance: np.ndarray
    errors: np.ndarray
    freedom: np.ndarray
    #: For each column, how many times dependence in time has widened its sd.
    by_time: np.ndarray | float = 1.0
    #: For each column, whether the losses are near enough to quadratic along it to judge it by.
    is_quadratic: np.ndarray | bool = True

    @property
    def ratios(self) -> np.ndarray:
        """Each column's sandwich sd over its posterior sd."""
        axes = _unit_rows(self.root)
        return np.sqrt(((axes @ self.covariance) * axes).sum(axis=1))

    def widened(self, thetas: np.ndarray) -> np.ndarray:
        """Like :meth:`mapped`, but no direction gets narrower."""
        values, vectors = np.linalg.eigh(self.covariance)
        return replace(self, covariance=vectors * values.clip(1) @ vectors.T).mapped(thetas)

    def mapped(self, thetas: np.ndarray) -> np.ndarray:
        """Give draws the sandwich covariance, widened as a Student t for its own uncertainty."""
        freedom = np.maximum(np.minimum(2 / (self.errors**2 + 1e-12), self.freedom), MIN_FREEDOM)
        factors = np.sqrt(freedom / (freedom - 2))
        factors /= np.where(self.freedom < MIN_FREEDOM, self.ratios.clip(1e-6, 1), 1)
        gaps = thetas[:, self.columns] - thetas[:, self.columns].mean(axis=0)
        units = np.linalg.solve(self.root, gaps.T).T
        wider = units @ _power(self.covariance, 0.5) @ self.root.T * factors
        return thetas + np.linalg.solve(self.root, (wider - gaps).T).T @ self.directions


def obstacle(fit: Fit, clusters: Clusters | None = None) -> str | None:
    """Say why the sandwich cannot hold for this fit, if that is so."""
    problem = fit.problem
    if reason := problem.why_unchecked:
        return reason
    if fit.target.temperature != 1:
        return "another divergence than KL() sets the spread on purpose"
    if fit.target.states.size:
        return "the posterior of discrete variables is far from a Gaussian"
    if problem.partitions:
        return "the rows of a partitioned model are not in memory"
    if clusters and problem.without_gradient:
        return "clusters need a loss that has a gradient"
    if clusters and any(x.name in fit.graph.potentials for x in _scored(fit)):
        return "the entries of a Potential that is data have no cluster labels"
    units, count = _units(fit, clusters), len(global_columns(fit))
    if not 0 < count <= MAX_PARAMETERS:
        return f"it takes 1 to {MAX_PARAMETERS} global parameters, and the model has {count}"
    if units < (needed := max(MIN_UNITS, UNITS_PER_PARAMETER * count)):
        kind = "clusters" if clusters else "rows"
        return f"{count} parameters need {needed} {kind} or more, and there are {units}"
    return None


def check(fit: Fit, clusters: Clusters | None) -> None:
    if reason := obstacle(fit, clusters):
        raise GVIError(
            f"calibrate cannot hold here, because {reason}. Leave it out, and widen the "
            "likelihood instead, with a dispersion parameter or group effects."
        )


def by_label(fit: Fit, found: Sandwich, values: np.ndarray) -> pd.Series:
    """Label a number for each column. Columns with no label of their own give their largest."""
    series = pd.Series(values, list(map(fit.graph.label_at, found.columns)))
    return series.groupby(level=0, sort=False).max()


def global_columns(fit: Fit) -> np.ndarray:
    """Return the coordinates other than group effects and their scales."""
    problem, layout = fit.problem, fit.graph.layout
    left_out = set(problem.structure.group_scales)
    # Over all the rows, orthogonal columns would seem to share none.
    rng = np.random.default_rng(0)
    halves = [
        x.on_sample(x.rows.sample(np.clip(len(x.rows) // 2, 1, MAX_PARAMETERS), rng))
        for x in problem.plain.data.values()
    ]

    def slopes(thetas: np.ndarray) -> np.ndarray:
        return np.sum([x.total(thetas)[1] for x in halves], axis=0)

    for slot in (layout[name] for name in problem.structure.effects if layout[name].size > 1):
        # Coefficients with a learnt prior look like effects, but every row sees them all. So do
        # the steps of a running sum, of which there are as many as rows.
        is_few = problem.has_gradient and 2 * slot.size <= _units(fit, None)
        if not (is_few and MANY in probe(slot, slopes, problem.nearby[0])[1][slot.columns]):
            left_out.add(slot.name)
    return layout.indices(x.name for x in layout.continuous if x.name not in left_out)


def estimate(
    fit: Fit,
    thetas: np.ndarray,
    clusters: Clusters | None = None,
    most_rows: int = sys.maxsize,
) -> Sandwich:
    """Find the sandwich around the mean of these draws, from ``most_rows`` of each variable."""
    columns, centre = global_columns(fit), thetas.mean(axis=0)
    deviations = thetas - centre
    spread = np.atleast_2d(np.cov(deviations[:, columns].T, ddof=0))
    root = np.linalg.cholesky(spread + np.diag(1e-12 * np.diag(spread) + 1e-300))
    directions = np.linalg.solve(root, deviations[:, columns].T) @ deviations / len(thetas)
    axes, series = _unit_rows(root), list[np.ndarray]()
    leverages: list[float] = []
    if clusters:
        parts = _by_cluster(fit, centre, directions, deviations, axes, clusters)
    else:
        parts = _by_row(fit, thetas, directions, axes, most_rows, series, leverages)
    scatter, pull, sums = np.zeros((len(root), len(root))), np.zeros(len(root)), np.zeros((4, 1))
    curvature, count = np.zeros_like(scatter), 0.0
    for slopes, shares, own_curvature, repeats, scale in parts:
        squares, shares = (slopes @ axes.T) ** 2, np.abs(shares)
        times = scale * repeats
        scatter, pull = scatter + times * slopes.T @ slopes, pull + times @ slopes
        sums = sums + times @ np.array([squares, scale * squares**2, shares, shares**2])
        curvature, count = curvature + own_curvature, count + times.sum()
    if not np.isfinite(scatter + curvature).all():
        return Sandwich(columns, root, directions, np.eye(len(root)), *np.zeros((2, len(root))))
    values, vectors = np.linalg.eigh(np.eye(len(root)) - curvature)
    # Chance correlations in the directions add the same to the curvature and to the scatter.
    shares = values.clip(-len(centre) / len(thetas), 1)
    prior = vectors * shares @ vectors.T
    # A prior that pulls against the data gives every row the same small slope, which is no noise.
    covariance = _power(prior + scatter - np.outer(pull, pull) / count, 1)
    variances = ((axes @ covariance) * axes).sum(axis=1) + 1e-300
    errors = np.sqrt((sums[1] - sums[0] ** 2 / count).clip(0)) / variances
    # A funnel or a skewed posterior is wider than its curvature at the centre says. The scatter
    # is then measured against that curvature, as it would be large under a right likelihood too.
    back = vectors / np.sqrt(1 + (shares - values).clip(0)) @ vectors.T
    freedom, by_time = np.maximum(sums[2], 1) ** 2 / (sums[3] + 1e-12), np.ones(len(root))
    for excess, cosines in (excess_variance(x @ axes.T) for x in series):
        by_time = np.sqrt(by_time**2 + excess / variances)
        errors = np.where(excess > 0, np.maximum(errors, np.sqrt(2 / cosines)), errors)
    covariance, factors = back @ covariance @ back.T, by_time
    if leverages:
        factors = factors * _for_effects(
            ((axes @ covariance) * axes).sum(axis=1), errors, leverages
        )
    back = np.linalg.solve(axes, factors[:, None] * axes)
    covariance = back @ covariance @ back.T
    # At draws, scatter and curvature agree under a right likelihood, however curved the ridge.
    is_quadratic = (((axes @ curvature) * axes).sum(axis=1) < 2) | bool(leverages)
    return Sandwich(columns, root, directions, covariance, errors, freedom, by_time, is_quadratic)


def _for_effects(variances: np.ndarray, errors: np.ndarray, leverages: list[float]) -> np.ndarray:
    """Return a factor for each sd that was measured at the draws of a hierarchy.

    A gap from 1 that is within its noise is dropped. A real one is larger than it shows, since the
    part of each residual that an effect took up is drawn with the likelihood's own spread.
    """
    gaps = variances - 1
    gaps *= (1 - (2 * errors * variances) ** 2 / (gaps**2 + 1e-12)).clip(0)
    return np.sqrt((1 + np.maximum(gaps, gaps / (1 - np.mean(leverages)))) / variances)


#: Gradients, the shares of each column's precision, a curvature, how often each gradient was
#: drawn, and the scale of their sample.
Parts = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | float, np.ndarray, float]]


def _by_row(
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
    bases = (
        _spaced(thetas, int(np.clip(160 // k, FEWEST_BASES, MOST_BASES)))
        if has_effects
        else centre[None]
    )
    random, own = (
        _spaced(thetas, LEVERAGE_DRAWS) - centre,
        np.vstack([directions, axes @ directions]),
    )
    for scored in _scored(fit):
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
                    np.add.at(
                        series[-1], when[index].ravel(), repeats[:, None] * slopes / len(bases)
                    )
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


def _by_cluster(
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
    count, scored = _units(fit, clusters), [x for x in _scored(fit) if x.name in clusters]

    def of_rows(cluster: int, points: np.ndarray) -> np.ndarray:
        slopes = np.zeros_like(points)
        for x in scored:
            if rows := x.rows.times(clusters[x.name] == cluster):
                slopes += x.on_sample(rows).total(points)[1]
        return slopes

    # Between a location and a scale, a cluster's curvature is only its residual, and no leverage.
    is_scale = np.isin(
        np.arange(len(centre)), fit.graph.layout.indices(fit.problem.structure.scales)
    )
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
    yield (
        slopes @ inverse.T,
        shares,
        inverse @ (curvature + curvature.T) @ inverse.T / 2,
        np.ones(count),
        1.0,
    )


def _scored(fit: Fit) -> list[Scored]:
    """Return all that is data. A Potential of one number has no scatter, and keeps its share."""
    potentials = fit.graph.potentials
    return [x for x in fit.data.values() if x.name not in potentials or np.prod(x.term.shape) > 1]


def _units(fit: Fit, clusters: Clusters | None) -> int:
    if clusters:
        return 1 + max(int(x.max()) for x in clusters.values())
    return int(sum(x.rows.total * np.prod(x.term.shape[1:]) for x in _scored(fit)))


def _unit_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    """Raise a symmetric matrix to a power, with its eigenvalues taken as positive."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix))
    return vectors * (np.abs(values) + 1e-9) ** power @ vectors.T


def noise_scales(fit: Fit) -> np.ndarray:
    """Return the coordinates that set the scale of a likelihood, and not its location."""
    pairs = [
        x
        for o in fit.graph.observations.values()
        if o.distribution is not None and (x := location_and_scale(o.distribution))
    ]
    alone = by_value([scale for _, scale in pairs]) - by_value([mean for mean, _ in pairs])
    return fit.graph.layout.indices(x.name for x in fit.graph.layout if x.input in alone)


def is_automatic(fit: Fit) -> bool:
    """Say whether the spread was left to us, and not set by a fixed weight."""
    names = fit.graph.observations
    return bool(names) and all(fit.data[name].loss.weight == "auto" for name in names)


def draws_for(fit: Fit, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return draws to measure the posterior by: those of chains if they are enough, or q's."""
    if fit.draws and fit.draws.stats and len(fit.draws.thetas) >= FEWEST_DRAWS:
        return fit.draws.thetas
    pattern = fit.problem.family.noise
    return fit.draw(pattern.noise(rng, max(pattern.min_draws, count)))


def cure(fit: Fit) -> str:
    """Say what to change in a model whose rows scatter too much."""
    rvs = [x.distribution for x in fit.graph.observations.values() if x.distribution is not None]
    cures = (x for family, x in CURES.items() if all(is_a(rv, family) for rv in rvs))
    return next(cures, "let the spread of the likelihood vary")
