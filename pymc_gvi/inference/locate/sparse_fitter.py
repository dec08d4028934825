"""Take a start of the sparse family to its optimum, and find the starts that outliers call for."""

from collections.abc import Generator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_gvi.families.sparse_density import BoundSparse, Member
from pymc_gvi.inference.locate.fitter import MAX_STEPS, Descent, Fitter, Optimum, Step
from pymc_gvi.inference.locate.gaussian_fitter import GaussianFitter
from pymc_gvi.inference.locate.hyperparameters import HyperSearch
from pymc_gvi.inference.locate.outliers import strays
from pymc_gvi.inference.locate.outliers.explanations import ROUGH_GAP, Explanation, explain
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.runtime import relayed
from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern

#: The log ratio within which an automatic weight has settled, and the most changes of it.
WEIGHT_TOLERANCE, MAX_ROUNDS = 0.05, 8
#: The draws over which gradients are averaged, to move the mode to the mean.
DRAWS = 64
#: How far the log scales are lowered, for crude fits that cannot follow a patch of outliers.
SMOOTHINGS = (2.0, 3.5, 5.0)
#: The shares of the rows that a crude fit is refitted on, before it takes back the near ones.
SHARES = (0.75, 0.6, 0.6)
#: The median distance of rows that a fit explains.
MEDIAN_DISTANCE = 0.75


@dataclass(frozen=True, eq=False)
class Summary(Member):
    """A member of the family, with the search that has got there."""

    search: HyperSearch


class SparseFitter(Fitter):
    """A fitter whose Gaussians are summaries.

    It sets no fences, since chains do not carry a stretch of a series over to a patch of outliers.
    """

    def __init__(self, problem: Problem, family: BoundSparse, rng: np.random.Generator) -> None:
        self.problem, self._family = problem, family
        self._noise = family.noise.noise(rng, DRAWS)
        scales = problem.graph.layout.indices(problem.structure.group_scales)
        self._is_smoothing = np.isin(family.hyper, scales)
        self._is_noise = family.is_scale * ~self._is_smoothing

    def draws(self, q: Gaussian) -> np.ndarray:
        return self.problem.q.draw(self._family.from_gaussian(q), self._noise)

    def value(self, target: Target, q: Gaussian) -> float:
        return self._smoothed(target, q, 0).value

    def floors(self, q: Gaussian) -> tuple[Fence, ...]:
        """Keep each noise from zero, where a bounded loss gains without limit in a series."""
        return tuple(Fence.below(q, int(x)) for x in self._family.hyper[self._is_noise > 0])

    def first(self, target: Target, warm: Gaussian | None, steps: int) -> Descent:
        cold = Gaussian.independent(self._family.pilot, self.problem.graph.origin, 0.1)
        return self.settle(target, warm or cold)

    def settle(
        self, target: Target, q: Gaussian, known: Sequence[Optimum] = (), steps: int = MAX_STEPS
    ) -> Descent:
        params = self._family.from_gaussian(q)
        search = copy(q.search) if isinstance(q, Summary) else HyperSearch(self._family, params)
        is_optimal = is_settled = False
        for attempt in range(MAX_ROUNDS):
            target, change = target.reweighted(self.draws(q))
            if is_settled := bool(is_optimal and change < WEIGHT_TOLERANCE):
                break
            was_optimal = is_optimal or not attempt
            is_optimal = yield from relayed(search.run(target), partial(Step, target, q))
            if search.value == np.inf:
                break
            q = self._summary(search, target)
            if not was_optimal and not is_optimal:
                break
        return Optimum(target, q, search.value, is_settled)

    def explanations(self, rows: Rows, plain: Optimum) -> list[Explanation]:
        """Return the log-loss fit and smoother ones that contest it, the most probable first."""
        found = [replace(Explanation.of(rows, plain.q, self.draws(plain.q)), evidence=-plain.value)]
        for smoothing in SMOOTHINGS:
            search = self._smoothed(rows.target, plain.q, smoothing)
            for share in (*SHARES, None, None):
                distances = rows.distances(search.centre[None])[0]
                kept = distances <= (np.quantile(distances, share) if share else NEAR)
                # The noise has to take up what the series no longer follows.
                rise = np.log(np.median(distances) / MEDIAN_DISTANCE).clip(0)
                search = search.moved(rows.counting(kept), rise * self._is_noise)
            centre, masks = search.centre, kept[None]
            if not (rows.are_majorities(masks) and all(x.is_contested_by(centre) for x in found)):
                continue
            # Its hyperparameters are far from their best, so it is allowed to trail by more.
            evidence = strays.log_probabilities(rows, centre[None], masks)[0] - search.value
            if evidence > found[0].evidence - 3 * ROUGH_GAP:
                start = self._summary(search, rows.counting(kept))
                found.append(explain(self, rows, start, centre))
                found.sort(key=lambda x: -x.evidence)
        return found

    def trimmed(self, rows: Rows, q: Gaussian) -> Generator[Step, None, Gaussian]:
        """Refit the log loss without the far rows, until the smaller noise shows no more."""
        count = 0
        for _ in range(MAX_ROUNDS):
            is_near = rows.distances(q.mean[None])[0] < NEAR
            if (~is_near).sum() <= count:
                break
            q, count = (yield from self.settle(rows.counting(is_near), q)).q, (~is_near).sum()
        return q

    def _smoothed(self, target: Target, q: Gaussian, smoothing: float) -> HyperSearch:
        assert isinstance(q, Summary)
        return q.search.moved(target, -smoothing * self._is_smoothing)

    def _summary(self, search: HyperSearch, target: Target) -> Summary:
        params = search.params(target, self.problem.q, self._noise)
        draws = self.problem.q.draw(params, self._noise)
        q = Gaussian.independent(Pattern.diagonal(draws.shape[1]), draws.mean(0), draws.std(0))
        return Summary(q.pattern, q.mean, q.core, q.cross, q.blocks, params, copy(search))


def fitter_for(problem: Problem, rng: np.random.Generator) -> Fitter:
    if isinstance(problem.family, BoundSparse):
        return SparseFitter(problem, problem.family, rng)
    return GaussianFitter(problem, rng)
