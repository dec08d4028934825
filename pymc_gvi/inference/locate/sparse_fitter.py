"""Take a start of the sparse family to its optimum, and find the starts that outliers call for."""

from collections.abc import Generator, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from pymc_gvi.families.base import Params
from pymc_gvi.families.sparse_density import BoundSparse
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.gaussian_fitter import MAX_STEPS, Optimum
from pymc_gvi.inference.locate.hyperparameters import HyperSearch
from pymc_gvi.inference.locate.outliers import strays
from pymc_gvi.inference.locate.outliers.explanations import ROUGH_GAP, Explanation, explain
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.inference.objective.fence import Fence
from pymc_gvi.inference.objective.target import Target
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
class Summary(Gaussian):
    """The means and sds of a member of the family, with the search that has got there."""

    search: HyperSearch
    params: Params


class SparseFitter:
    """A :class:`Fitter` whose Gaussians are summaries. ``fit`` takes the steps."""

    def __init__(self, fit: Fit, rng: np.random.Generator) -> None:
        family = fit.problem.family
        assert isinstance(family, BoundSparse)
        self.fit, self.problem, self._family = fit, fit.problem, family
        self._noise = family.noise.noise(rng, max(DRAWS, family.noise.min_draws))
        scales = self.problem.graph.layout.indices(self.problem.structure.group_scales)
        self._is_smoothing = np.isin(family.hyper, scales)
        self.start = self._summary(HyperSearch(family, fit), fit.params)

    def draws(self, q: Gaussian) -> np.ndarray:
        assert isinstance(q, Summary)
        return self.problem.q.draw(q.params, self._noise)

    def value(self, target: Target, q: Gaussian) -> float:
        return self._moved(target, q, 0).value

    def fence(self, target: Target, q: Gaussian, normal: np.ndarray) -> None:
        """Chains do not carry a stretch of a series over to a patch of outliers."""

    def floored(self, found: Optimum) -> Target:
        """Keep each noise from zero, where a bounded loss gains without limit in a series."""
        columns = self._family.hyper[self._family.is_scale * ~self._is_smoothing > 0]
        floors = (Fence.below(found.q, column) for column in columns)
        return replace(found.target, fences=tuple(floors))

    def settle(
        self, target: Target, q: Gaussian, known: Sequence[Optimum] = (), steps: int = MAX_STEPS
    ) -> Generator[Fit, None, Optimum]:
        """Alternate searches with new weights, until both come to rest."""
        assert isinstance(q, Summary)
        search, is_settled = copy(q.search), False
        fit = self.fit.but(point=q.params, target=target, is_optimal=False)
        for attempt in range(MAX_ROUNDS):
            fit, change = fit.reweighted(self._noise)
            if is_settled := fit.is_optimal and change < WEIGHT_TOLERANCE:
                break
            was_optimal = fit.is_optimal or not attempt
            fit = yield from search.run(fit, fit.target)
            fit = fit.but(point=search.params(fit.target, self._noise))
            if not was_optimal and not fit.is_optimal:
                break
        self.fit = self.fit.but(history=fit.history)
        return Optimum(fit.target, self._summary(search, fit.params), search.value, is_settled)

    anchored = settle

    def explanations(self, rows: Rows, plain: Optimum) -> list[Explanation]:
        """Return the log-loss fit and smoother ones that contest it, the most probable first."""
        found = [replace(Explanation.of(rows, plain.q, self.draws(plain.q)), evidence=-plain.value)]
        is_noise = self._family.is_scale * ~self._is_smoothing
        for smoothing in SMOOTHINGS:
            search = self._moved(rows.target, plain.q, smoothing)
            for share in (*SHARES, None, None):
                distances = rows.distances(search.centre[None])[0]
                kept = distances <= (np.quantile(distances, share) if share else NEAR)
                # The noise has to take up what the series no longer follows.
                rise = np.log(np.median(distances) / MEDIAN_DISTANCE).clip(0)
                search = search.moved(rows.counting(kept), rise * is_noise)
            centre, masks = search.centre, kept[None]
            if not (rows.are_majorities(masks) and all(x.is_contested_by(centre) for x in found)):
                continue
            # Its hyperparameters are far from their best, so it is allowed to trail by more.
            evidence = strays.log_probabilities(rows, centre[None], masks)[0] - search.value
            if evidence > found[0].evidence - 3 * ROUGH_GAP:
                start = self._summary(search, search.params(rows.counting(kept), self._noise))
                found.append(explain(self, rows, start, centre))
                found.sort(key=lambda x: -x.evidence)
        return found

    def _moved(self, target: Target, q: Gaussian, smoothing: float) -> HyperSearch:
        assert isinstance(q, Summary)
        return q.search.moved(target, -smoothing * self._is_smoothing)

    def _summary(self, search: HyperSearch, params: Params) -> Summary:
        draws = self.problem.q.draw(params, self._noise)
        q = Gaussian.independent(Pattern.diagonal(draws.shape[1]), draws.mean(0), draws.std(0))
        return Summary(q.pattern, q.mean, q.core, q.cross, q.blocks, search, params)
