"""Find the right optimum cheaply, from several starts, before the final fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.fitting.gaussian_fitter import (
    DEAR_STEP,
    FEW_STEPS,
    MAX_STEPS,
    GaussianFitter,
    NewtonSteps,
    Optimum,
    finish,
)
from pymc_gvi.fitting.outliers.concentration import explanations
from pymc_gvi.fitting.outliers.explanations import APART
from pymc_gvi.fitting.outliers.holding import RIVAL_GAP, hold
from pymc_gvi.fitting.outliers.rows import Rows
from pymc_gvi.fitting.outliers.wording import Reference
from pymc_gvi.fitting.starts import dispersed_starts, first_point, held_scales
from pymc_gvi.fitting.thinning import on_all_rows, stand_in_size, subsample
from pymc_gvi.losses import LogLoss
from pymc_gvi.objective.data import LocalData
from pymc_gvi.objective.problem import Problem
from pymc_gvi.objective.target import Target
from pymc_gvi.solvers.gaussian import Gaussian

#: The most starts across the prior that are tried unasked.
MOST_STARTS = 4
#: Large data are searched on a subsample of this many rows, or this many for each parameter.
SUBSAMPLE_ROWS, ROWS_PER_PARAMETER = 4000, 100
#: The widths that are tried for the first guess.
FIRST_SDS = (0.5, 0.02, 1e-3, 1e-6)


class OptimumSearch:
    """Searches for the optimum of the Gibbs posterior that the final fit starts from."""

    def __init__(self, problem: Problem, starts: int | None, rng: np.random.Generator) -> None:
        #: The problem, in which the search replaces each power of "auto".
        self.problem = problem
        # One start cannot show whether a power holds.
        self._starts = None if starts == 1 and problem.chooses_power else starts
        self._rng = rng
        self._given: np.ndarray | None = None
        self._problem = problem.gathered(stand_in_size(problem), rng).without_groups()
        self._fitter = GaussianFitter(self._problem, rng)
        #: Another optimum that is nearly as good, if one was found.
        self.rival: Optimum | None = None
        #: The fit under the log loss.
        self.plain: Optimum | None = None
        #: What the robust losses on rows and on groups are held against.
        self.references: list[Reference] = []

    def search(self, q: Gaussian | None = None) -> NewtonSteps:
        """Yield the steps of the main start, ``q`` if given, and return the best optimum."""
        graph, size = self.problem.graph, self.problem.family.size
        if graph.started:
            is_given = np.isin(np.arange(size), graph.layout.indices(graph.started))
            self._given = np.where(is_given, graph.start[:size], np.nan)
        elif q is not None and self.problem.redescends and self._starts != 1:
            self._given, q = q.mean, None
        found = yield from self._search_rows(q)
        if not self.problem.groups:
            return found
        target = replace(found.target, groups=self.problem.groups)
        rows = Rows.of_groups(target := target.anchored_at(found.q.mean, found.q.sd))
        usual = yield from self._fitter.anchored(target, found.q)
        return usual if q is not None else (yield from self._held(rows, found.q, usual))

    def _held(self, rows: Rows, plain: Gaussian, usual: Optimum) -> NewtonSteps:
        if not rows.parts:
            return usual
        contest = partial(explanations, self._fitter, plain, self._given, self._starts, self._rng)
        found, reference = yield from hold(self._fitter, rows, plain, usual, contest)
        self.references.append(reference)
        self.problem = self.problem.at_powers(found.target.all_powers)
        return found

    def _search_rows(self, q: Gaussian | None) -> NewtonSteps:
        problem, fitter = self._problem, self._fitter
        if q is not None:
            q = yield from fitter.loosened(problem.target(), q, steps=MAX_STEPS)
            found = yield from fitter.anchored(problem.target(), q)
            return (yield from self._on_all_rows(found))
        size = max(SUBSAMPLE_ROWS, ROWS_PER_PARAMETER * problem.family.size)
        subset = subsample(problem.data, size, self._rng)
        plain = replace(problem.target(problem.likelihood), subset=subset)
        self.plain = first = yield from self._from_scratch(plain)
        if subset and not first.settled:
            # A rare category may be missing from the subsample, and leave a direction flat.
            plain = replace(plain, subset={})
            self.plain = first = yield from self._from_scratch(plain)
        if problem.without_gradient:
            return first

        target = replace(problem.target(), subset=plain.subset)
        if any(loss.redescends for loss in target.data.losses.values()):
            best = yield from fitter.continued(target, first.q)
            if isinstance(target.data, LocalData):
                rows = Rows.of_data(plain, target.data, plain.subset)
                best = yield from self._held(rows, first.q, best)
        else:
            is_plain = all(loss == LogLoss() for loss in target.data.losses.values())
            main = replace(first, target=target)
            if not is_plain:
                main = yield from fitter.anchored(target, first.q)
            starts = dispersed_starts(fitter, main, self._starts, self._rng)
            best = self._best(main, starts)
        if best.value == np.inf:
            self._refuse(best.target, best.q)
        return (yield from self._on_all_rows(best))

    def _on_all_rows(self, found: Optimum) -> NewtonSteps:
        if not found.target.subset and self._problem.likelihood is self.problem.likelihood:
            return found
        return (yield from on_all_rows(self._fitter, found, self.problem, self._rng))

    def _from_scratch(self, target: Target) -> NewtonSteps:
        problem, fitter = self._problem, self._fitter
        q = self._first_guess(target)
        if (scales := held_scales(problem)).size:
            # Effects that start equal would drag their scale into the funnel's neck.
            held = replace(target, held=(scales, q.mean[scales]))
            q = (yield from fitter.settle(held, q, steps=FEW_STEPS)).q
        q = yield from fitter.loosened(target, q)
        return (yield from fitter.settle(target, q))

    def _first_guess(self, target: Target) -> Gaussian:
        """Choose the best of a few widths about the start. Too narrow a one dives into funnels."""
        family, mean = self._problem.family, first_point(self._problem, self._rng)
        guesses = [Gaussian.independent(family.pilot, mean, sd) for sd in FIRST_SDS]
        values = [self._fitter.value(target, q) for q in guesses]
        if min(values) == np.inf:
            self._refuse(target, guesses[-1])
        return guesses[int(np.argmin(values))]

    def _best(self, main: Optimum, starts: Iterator[Gaussian]) -> Optimum:
        """Settle each start, and compare the optima under one set of weights."""
        target, affordable = main.target, 1 + int(DEAR_STEP // (self._fitter.cost(main.target) + 1))
        found = [main]
        for q in islice(starts, (self._starts or min(MOST_STARTS, affordable)) - 1):
            optimum = finish(self._fitter.anchored(target, q, [x for x in found if x.settled]))
            if not any(optimum is x for x in found):
                mean = self._problem.graph.wrapped(optimum.q.mean, main.q.mean)
                found.append(replace(optimum, q=optimum.q.at(mean)))
        if len(found) == 1:
            return main
        sound = [x for x in found if x.settled]
        if not main.settled and not main.target.automatic:
            # Newton's method may be slow where L-BFGS is not, so the main start stays in the race.
            sound.append(main)
        if not sound:
            return min(found, key=lambda x: x.value == np.inf)
        common = sound[0].target
        if common.data.anchored:
            common = replace(common, data=main.target.data)
        values = np.array([self._fitter.value(common, x.q) for x in sound])
        best = sound[int(np.argmin(values))]
        for other, gap in zip(sound, values - values.min(), strict=True):
            is_apart = other.settled and best.distance(other.q).max(initial=0) > APART
            if gap < RIVAL_GAP and is_apart and _has_ridge(common, best.q.mean, other.q.mean):
                self.rival = other
        return best

    def _refuse(self, target: Target, q: Gaussian) -> None:
        full = self._problem.graph.with_start_state(self._fitter.draws(q))
        names = quoted(self._problem.culprits(target, full))
        if all(isinstance(x, LogLoss) for x in target.data.losses.values()):
            raise GVIError(
                f"The log density of {names} is not finite right beside the start, which lies on "
                "the edge of its support. Pass a start= inside it, or add a transform."
            )
        raise GVIError(
            f"The loss of {names} is not finite where the data put the parameters. Under BetaLoss "
            "and GammaLoss, the integral of the density's power diverges when the density has a "
            "steep pole, as a Gamma, Weibull or Beta has with a shape under 1 - 1 / beta. Use a "
            "beta nearer to 1, or model the log of the data."
        )


def _has_ridge(target: Target, one: np.ndarray, other: np.ndarray) -> bool:
    """Say whether the energy rises between two points, as it does not along one long valley."""
    energies = target.energy(np.linspace(one, other, 17), gradient=False)[0]
    return bool(energies.max() > energies[[0, -1]].max() + 0.5)
