"""Crude fits that half of the rows support, from many starts in one batch.

Each start is refitted on the half of the rows that it explains best (the concentration steps of
Rousseeuw and Van Driessen, 2006), and then takes back every row that is near.
"""

from typing import Any

import numpy as np

from pymc_gvi.inference.locate.fitter import FEW_STEPS, Fitter
from pymc_gvi.inference.locate.outliers import strays
from pymc_gvi.inference.locate.outliers.explanations import (
    ROUGH_GAP,
    Explanation,
    disagree,
    explain,
)
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.runtime import finish
from pymc_gvi.numerics.solvers.batch import inverse_curvatures, minimise_each
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.numerics.solvers.newton import Energy

#: The most and the fewest starts that are tried unasked, and the elements of one batch of them.
MOST_STARTS, FEWEST_STARTS, BATCH_COST = 32, 8, 2e6
#: The crude fits use a sample of this many rows, or this many for each parameter.
CRUDE_ROWS, ROWS_PER_PARAMETER = 400, 30
#: The most crude fits that are weighed in earnest.
SHORTLIST = 3
#: The most coordinates whose curvature is measured for each start.
MOST_MEASURED = 50
#: The most refits on half of the rows and on the near ones, and the gradients in one refit.
HALF_ROUNDS, NEAR_ROUNDS, STEPS = 3, 5, 10
#: The draws over which rows are seen to move together, and the components that split them.
DRAWS, COMPONENTS = 64, 3
#: The halves that are stretches of like predictors. One leaves out any run of up to a third.
STRETCHES = 6


def explanations(
    fitter: Fitter,
    plain: Gaussian,
    given: np.ndarray | None,
    starts: int | None,
    rng: np.random.Generator,
    own: Explanation,
) -> tuple[list[Explanation], Explanation | None]:
    """Return the explanations that contest ``own``, and the one that the user's start leads to.

    ``plain`` is the log-loss fit. ``given`` is the start, with NaN where there is none.
    """
    rows = own.rows
    few = rows.thinned(max(CRUDE_ROWS, ROWS_PER_PARAMETER * len(plain.mean)), rng)
    crude = Concentration(fitter.problem, few, plain)
    count = starts or int(np.clip(BATCH_COST // few.cost, FEWEST_STARTS, MOST_STARTS))
    masks = crude.masks(count, rng)

    def explained(point: np.ndarray) -> Explanation:
        return explain(fitter, rows, plain if rows.are_groups else crude.narrowed(point), point)

    points = own.q.mean[None]
    if count > 1 and fitter.problem.structure.effects and not rows.are_groups:
        # Crude fits hold the scales of priors, which the rows that pull hardest may have set.
        pulls = rows.logps(fitter.draws(plain)).std(axis=0)
        calm = rows.counting(pulls <= np.quantile(pulls, 0.75))
        points = np.vstack([points, finish(fitter.settle(calm, plain, steps=FEW_STEPS)).q.mean])
    if count > 1 and not (kept := few.above_lowest).all():
        # A free shape can make zeros the most probable values, so that no half leaves them out.
        points = np.vstack([points, crude.fit(kept)])
    points = crude.shortlist(*crude.fits(masks, points)) if count > 1 else points
    found = [explained(point) for point in points if own.is_contested_by(point)]
    if given is None:
        return found, None
    points, kept = crude.fits(masks, np.zeros((0, len(given))), given)
    return found, explained([*crude.shortlist(points, kept), *points][0])


class Concentration:
    """Point estimates on masks of ``rows``. ``q`` is the fit to them all, and sets the units."""

    def __init__(self, problem: Problem, rows: Rows, q: Gaussian) -> None:
        self._rows, self._q = rows, q
        layout, structure = problem.graph.layout, problem.structure
        self._is_scale = layout.marks(structure.scales)
        self._is_effect = layout.marks(structure.effects)
        if rows.are_groups:
            self._is_free = self._known_from_groups(problem)
        else:
            # A point estimate of a group's scale would be zero, unless it is that of the noise too.
            held = {*structure.group_scales, *(structure.scales & set(structure.effects))}
            self._is_free = ~layout.marks(held - (structure.centred_scales & rows.variables))
        #: The rows that a fit can pass through exactly.
        self.freedom = min(int((self._is_free & ~self._is_scale).sum()), rows.size // 2)

    def masks(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return sets of rows, of which some are likely to be free of outliers.

        Rows whose log likelihoods rise and fall together over draws are a cluster, whatever the
        model (compare Peña and Yohai, 1999). Halves leave those out, or a stretch of like
        predictors, or one side of the fit, and the other sets are small and random.
        """
        q, size = self._q, self._rows.size
        steps = q.scale(rng.standard_normal((DRAWS, len(q.pattern.order))))
        # A scale moves all the rows alike, and would hide the cluster.
        moving = self._is_free & ~self._is_scale
        logps = self._rows.logps(q.mean + steps * (moving if moving.any() else self._is_free))
        logps -= logps.mean(axis=0)
        pulls = np.linalg.norm(logps, axis=0)
        shapes = logps / (pulls + 1e-300)
        strengths, directions = np.linalg.eigh(shapes @ shapes.T)
        components = directions.T[::-1] @ shapes
        residuals = self._rows.residuals(q.mean)
        places = np.concatenate([part.places for part in self._rows.parts])
        scores = [np.abs(residuals), *((places + i / STRETCHES) % 1 for i in range(STRETCHES))]
        scores += [strengths[::-1] @ components**2, residuals, -residuals, pulls]
        for x in components[:COMPONENTS]:
            scores += [np.abs(x), x, -x]
        halves = self._lowest(np.array(scores[:count]), 0.5)
        few = self._lowest(rng.random((count - len(halves), size)), (self.freedom + 1) / size)
        return np.vstack([halves, few])

    def fits(
        self, masks: np.ndarray, points: np.ndarray, given: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct fits that these masks and points lead to, and the rows of each.

        The coordinates that are not NaN in ``given`` are held there while a half is chosen.
        """
        starts, is_free = np.tile(self._q.mean, (len(masks), 1)), self._is_free
        if given is not None:
            starts, is_free = np.where(np.isnan(given), starts, given), is_free & np.isnan(given)
        # On so few rows, a scale would collapse and the prior would count for too much.
        counts = masks / masks.mean(axis=1, keepdims=True)
        starts = self._refit(starts, counts, is_free & ~self._is_scale, True)
        share = (1 + (self.freedom + 1) / self._rows.size) / 2
        # A start that says where all of the fit lies may well point to a minority.
        share /= 1 if given is None or (is_free & ~self._is_scale).any() else 2
        for _ in range(HALF_ROUNDS):
            starts, masks = _distinct(starts, self._lowest(-self._rows.heights(starts), share))
            starts = self._refit(starts, masks, is_free)
        starts = np.vstack([starts, points])
        masks = np.vstack([masks, np.ones((len(points), masks.shape[1]), dtype=bool)])
        for _ in range(NEAR_ROUNDS):
            before, masks = masks, self.distances(starts, masks) < NEAR
            is_steady = np.array_equal(before, masks)
            starts, masks = _distinct(starts, masks)
            starts = self._refit(starts, masks, self._is_free)
            if is_steady:
                break
        return starts, masks

    def fit(self, mask: np.ndarray) -> np.ndarray:
        return self._refit(self._q.mean[None], mask[None], self._is_free, True)[0]

    def distances(self, points: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return the rows' distances, allowing for a fit being closer to the rows that it saw."""
        unused = 1 - np.minimum(self.freedom / (masks.sum(axis=1, keepdims=True) + 1), 0.5)
        return self._rows.distances(points) * np.where(masks, 1, unused)

    def shortlist(self, points: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return the most probable of some fits, which all disagree about some outlier."""
        rows = self._rows
        is_majority = rows.are_majorities(masks)
        points, masks = points[is_majority], masks[is_majority]
        if len(points) < 2:
            return points
        # The restricted likelihood of a regression, which charges a fit for the rows it uses up.
        counts = masks.sum(axis=1)
        spare = np.maximum(counts - self.freedom, counts / 2)
        means = np.where(masks, rows.logps(points).clip(max=rows.ceilings), 0).sum(axis=1) / counts
        scores = spare * (means - np.log(counts / spare) / 2)
        scores += strays.log_probabilities(rows, points, masks)
        distances, chosen = self.distances(points, masks), list[int]()
        for i in np.argsort(-scores):
            is_new = all(disagree(distances[i], distances[j]) for j in chosen)
            if is_new and scores[i] > np.nanmax(scores) - ROUGH_GAP:
                chosen.append(i)
        return points[chosen[:SHORTLIST]]

    def narrowed(self, point: np.ndarray) -> Gaussian:
        """Move q to ``point``, and narrow it by as much as the near rows' density rises."""
        before, after = self._rows.logps(np.stack([self._q.mean, point]))
        rise = np.median(np.sort(after - before)[len(after) // 2 :]) / self._rows.parts[0].width
        factors = np.where(self._is_scale, 1.0, np.exp(-np.clip(rise, 0, 20)))
        return self._q.stretched(factors).at(point)

    def _refit(
        self, points: np.ndarray, masks: np.ndarray, is_free: np.ndarray, measures: bool = False
    ) -> np.ndarray:
        """Minimise in q's units. If it ``measures``, also in those of each mask's own curvature."""
        q, rows = self._q, self._rows

        def energy_of(places: Any) -> Energy:
            # The loss of groups has their effects integrated out, unlike the rest of the model.
            own = masks[places]
            return rows.loss(own) if rows.are_groups else rows.counting(own).energy

        # Without a row of great leverage, a slope may be a million times less certain than in q.
        columns = np.flatnonzero(is_free & ~self._is_effect)[: MOST_MEASURED * measures]
        inverses = inverse_curvatures(energy_of(...), points, columns, q.sd[columns])

        def precondition(slopes: np.ndarray, places: np.ndarray) -> np.ndarray:
            steps = is_free * q.times_covariance(np.where(is_free, slopes, 0.0))
            steps[:, columns] += (inverses[places] @ slopes[:, columns, None])[..., 0]
            return steps

        return minimise_each(energy_of, points, precondition, STEPS)

    def _lowest(self, scores: np.ndarray, share: float) -> np.ndarray:
        """Keep this share of each part's rows, by each row of ``scores``."""
        ranks = (x.argsort(axis=1).argsort(axis=1) for _, x in self._rows.split(scores))
        return np.hstack([x < share * x.shape[1] for x in ranks])

    def _known_from_groups(self, problem: Problem) -> np.ndarray:
        """Say which coordinates owe much of their precision to the comparison of the groups."""
        q, columns = self._q, np.flatnonzero(problem.graph.layout.marks(self._rows.variables))
        steps = np.zeros((len(columns) + 1, len(q.mean)))
        steps[np.arange(len(columns)), columns] = 0.1 * q.sd[columns]
        slopes = self._rows.loss(np.ones(self._rows.size))(q.mean + steps)[1]
        shares = ((slopes - slopes[-1]) * steps).sum(axis=1)[:-1] / 0.1**2
        return np.isin(np.arange(len(q.mean)), columns[shares > 0.2])


def _distinct(points: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    firsts = list({mask.tobytes(): i for i, mask in reversed(list(enumerate(masks)))}.values())
    return points[firsts], masks[firsts]
