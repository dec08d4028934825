"""Find the right optimum cheaply, from several starts, before the final fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.data import Subset
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.settling import DEAR_STEP, Optimum, Search, Settler, finish
from pymc_gvi.inference.starts import dispersed_starts, robust_starts
from pymc_gvi.inference.target import Target
from pymc_gvi.losses import LogLoss
from pymc_gvi.solvers.gaussian import Gaussian

#: Another optimum is a rival if its objective is this near: it holds over 5% as much mass.
RIVAL_GAP = 3.0


class Pilot:
    """Searches for the optimum of the Gibbs posterior that the final fit starts from."""

    def __init__(self, problem: Problem, starts: int | None, rng: np.random.Generator) -> None:
        self._problem, self._starts, self._rng = problem, starts, rng
        self._settler = Settler(problem, rng)
        #: Another optimum that is nearly as good, if one was found.
        self.rival: Optimum | None = None
        #: The fit under the log loss.
        self.plain: Optimum | None = None

    def search(self, q: Gaussian | None = None) -> Search:
        """Yield the steps of the main start, ``q`` if given, and return the best optimum."""
        problem, settler = self._problem, self._settler
        if q is not None:
            q = yield from settler.loosened(problem.target(), q, steps=80)
            return (yield from settler.anchored(problem.target(), q))
        subset = self._subsample()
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
            best = self._best(main, target, robust_starts(settler, target, first, self._rng), 7)
        else:
            is_plain = all(loss == LogLoss() for loss in target.data.losses.values())
            main = first if is_plain else (yield from settler.anchored(target, first.q))
            starts = dispersed_starts(settler, main, self._starts, self._rng)
            best = self._best(main, main.target, starts, 4)
        if best.value == np.inf:
            self._refuse(best.target, best.q)
        if best.target.subset:
            best = yield from settler.anchored(replace(best.target, subset={}), best.q)
        return best

    def _subsample(self) -> Subset:
        size = max(4000, 100 * self._problem.form.size)
        return {
            name: np.sort(self._rng.choice(rows, size, replace=False))
            for name, rows in self._problem.data.rows.items()
            if rows > 3 * size
        }

    def _from_scratch(self, target: Target) -> Search:
        q = yield from self._settler.loosened(target, self._first_guess(target))
        return (yield from self._settler.settle(target, q))

    def _first_guess(self, target: Target) -> Gaussian:
        """Choose the best of a few widths about the start. Too narrow a one dives into funnels."""
        form = self._problem.form
        mean = self._problem.graph.start[: form.size]
        guesses = [Gaussian.independent(form.pilot, mean, sd) for sd in (0.5, 0.02, 1e-3, 1e-6)]
        values = [self._settler.value(target, q) for q in guesses]
        if min(values) == np.inf:
            self._refuse(target, guesses[-1])
        return guesses[int(np.argmin(values))]

    def _robust_fit(self, target: Target, plain: Gaussian) -> Search:
        graph = self._problem.graph
        if not graph.started:
            return self._settler.continued(target, plain)
        # The log-loss fit has one optimum, and would forget where the user asked to start.
        mean, given = plain.mean.copy(), graph.layout.indices(graph.started)
        mean[given] = graph.start[given]
        return self._settler.anchored(target, plain.at(mean))

    def _best(
        self, main: Optimum, target: Target, starts: Iterator[Gaussian], most: int
    ) -> Optimum:
        """Settle each start, and compare the sound optima under one set of weights."""
        affordable = 1 + int(DEAR_STEP // (self._settler.cost(main.target) + 1))
        found = [main]
        for q in islice(starts, (self._starts or min(most, affordable)) - 1):
            optimum = finish(self._settler.anchored(target, q, [x for x in found if x.settled]))
            if not any(optimum is x for x in found):
                found.append(optimum)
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
        values = np.array([self._settler.value(common, x.q) for x in sound])
        best = sound[int(np.argmin(values))]
        for other, gap in zip(sound, values - values.min(), strict=True):
            is_apart = other.settled and best.distance(other.q).max(initial=0) > 3
            if gap < RIVAL_GAP and is_apart and _has_ridge(common, best.q.mean, other.q.mean):
                self.rival = other
        return best

    def _refuse(self, target: Target, q: Gaussian) -> None:
        full = self._problem.graph.with_start_state(self._settler.draws(q))
        names = quoted(self._problem.culprits(target, full))
        if target.data is self._problem.likelihood:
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
    shares = target.data.ignored(target.complete(optimum.q.mean[None])[0], target.subset)
    return max(shares.values(), default=0) > 0.5
