"""Find the right optimum cheaply, from several starts, before the final fit."""

from collections.abc import Iterator
from dataclasses import replace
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
from pymc_gvi.fitting.rivals import APART
from pymc_gvi.fitting.starts import dispersed_starts, first_point, held_scales, robust_starts
from pymc_gvi.fitting.thinning import on_all_rows, stand_in_size, subsample
from pymc_gvi.losses import LogLoss
from pymc_gvi.objective.problem import Problem
from pymc_gvi.objective.target import Target
from pymc_gvi.solvers.gaussian import Gaussian

#: Another optimum is a rival if its objective is this near: it holds over 5% as much mass.
RIVAL_GAP = 3.0
#: The most starts that are tried unasked, under a loss that is bounded and under one that is not.
MOST_ROBUST_STARTS, MOST_STARTS = 7, 4
#: Large data are searched on a subsample of this many rows, or this many for each parameter.
SUBSAMPLE_ROWS, ROWS_PER_PARAMETER = 4000, 100
#: The widths that are tried for the first guess.
FIRST_SDS = (0.5, 0.02, 1e-3, 1e-6)


class OptimumSearch:
    """Searches for the optimum of the Gibbs posterior that the final fit starts from."""

    def __init__(self, problem: Problem, starts: int | None, rng: np.random.Generator) -> None:
        self._whole, self._starts, self._rng = problem, starts, rng
        self._problem = problem.gathered(stand_in_size(problem), rng).without_groups()
        self._fitter = GaussianFitter(self._problem, rng)
        #: Another optimum that is nearly as good, if one was found.
        self.rival: Optimum | None = None
        #: The fit under the log loss.
        self.plain: Optimum | None = None

    def search(self, q: Gaussian | None = None) -> NewtonSteps:
        """Yield the steps of the main start, ``q`` if given, and return the best optimum."""
        found = yield from self._search_rows(q)
        if not self._whole.groups:
            return found
        return (yield from self._fitter.discounting(found, self._whole.groups))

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
            main = yield from self._robust_fit(target, first.q)
            best = self._best(
                main, target, robust_starts(fitter, target, first, self._rng), MOST_ROBUST_STARTS
            )
        else:
            is_plain = all(loss == LogLoss() for loss in target.data.losses.values())
            main = replace(first, target=target)
            if not is_plain:
                main = yield from fitter.anchored(target, first.q)
            starts = dispersed_starts(fitter, main, self._starts, self._rng)
            best = self._best(main, main.target, starts, MOST_STARTS)
        if best.value == np.inf:
            self._refuse(best.target, best.q)
        return (yield from self._on_all_rows(best))

    def _on_all_rows(self, found: Optimum) -> NewtonSteps:
        if not found.target.subset and self._problem.data is self._whole.data:
            return found
        return (yield from on_all_rows(self._fitter, found, self._whole, self._rng))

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

    def _robust_fit(self, target: Target, plain: Gaussian) -> NewtonSteps:
        graph = self._problem.graph
        if not graph.started:
            return self._fitter.continued(target, plain)
        # The log-loss fit has one optimum, and would forget where the user asked to start.
        mean, given = plain.mean.copy(), graph.layout.indices(graph.started)
        mean[given] = graph.start[given]
        return self._fitter.anchored(target, plain.at(mean))

    def _best(
        self, main: Optimum, target: Target, starts: Iterator[Gaussian], most: int
    ) -> Optimum:
        """Settle each start, and compare the sound optima under one set of weights."""
        affordable = 1 + int(DEAR_STEP // (self._fitter.cost(main.target) + 1))
        found = [main]
        for q in islice(starts, (self._starts or min(most, affordable)) - 1):
            optimum = finish(self._fitter.anchored(target, q, [x for x in found if x.settled]))
            if not any(optimum is x for x in found):
                mean = self._problem.graph.wrapped(optimum.q.mean, main.q.mean)
                found.append(replace(optimum, q=optimum.q.at(mean)))
        if len(found) == 1:
            return main
        sound = [x for x in found if x.settled and not _ignores_most(x)]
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


def _ignores_most(optimum: Optimum) -> bool:
    target = optimum.target
    shares = target.data.ignored(target.complete(optimum.q.mean[None]), target.subset)
    return any(share[0] > 0.5 for share in shares.values())
