"""Find the right optimum cheaply, from several starts, before the final fit."""

from dataclasses import replace
from functools import partial

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.locate.gaussian_fitter import (
    FEW_STEPS,
    MAX_STEPS,
    GaussianFitter,
    NewtonSteps,
    Optimum,
    finish,
)
from pymc_gvi.inference.locate.modes import find_modes
from pymc_gvi.inference.locate.outliers.concentration import explanations
from pymc_gvi.inference.locate.outliers.holding import hold
from pymc_gvi.inference.locate.outliers.rows import Rows
from pymc_gvi.inference.locate.outliers.wording import Reference
from pymc_gvi.inference.locate.starts import first_point, held_scales
from pymc_gvi.inference.locate.thinning import on_all_rows
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: Large data are searched on a subsample of this many rows, or this many for each parameter.
SUBSAMPLE_ROWS, ROWS_PER_PARAMETER = 4000, 100
#: The widths that are tried for the first guess.
FIRST_SDS = (0.5, 0.02, 1e-3, 1e-6)


class OptimumSearch:
    """Searches for the optimum of the Gibbs posterior that the final fit starts from."""

    def __init__(
        self, problem: Problem, starts: int | None, rng: np.random.Generator, is_brief: bool = False
    ) -> None:
        #: The problem, in which the search replaces each power of "auto".
        self.problem = problem
        # One start cannot show whether a power holds.
        self._starts = None if starts == 1 and problem.chooses_power else starts
        self._rng = rng
        # A Gaussian creeps along a funnel, and chains need no more than a rough one.
        self._steps = FEW_STEPS if is_brief and not problem.redescends else MAX_STEPS
        self._given: np.ndarray | None = None
        self._problem = problem
        self._fitter = GaussianFitter(self._problem, rng)
        #: The other modes that hold mass, and whether a mode has copies with switched labels.
        self.others: list[Gaussian] = []
        self.has_copies = False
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
        if not self.problem.target.groups:
            return found
        target = replace(found.target, groups=self.problem.target.groups)
        rows = Rows.of(target := target.anchored_at(found.q.mean, found.q.sd), target)
        usual = yield from self._fitter.anchored(target, found.q)
        return usual if q is not None else (yield from self._held(rows, found.q, usual))

    def _held(self, rows: Rows, plain: Gaussian, usual: Optimum) -> NewtonSteps:
        if not rows.parts:
            return usual
        contest = partial(explanations, self._fitter, plain, self._given, self._starts, self._rng)
        found, reference = yield from hold(self._fitter, rows, plain, usual, contest)
        self.references.append(reference)
        self.problem = self.problem.at_powers(found.target.powers)
        return found

    def _search_rows(self, q: Gaussian | None) -> NewtonSteps:
        problem, fitter = self._problem, self._fitter
        of_rows = replace(problem.target, groups=())
        if q is not None:
            target = (
                of_rows.thinned(problem.stand_in_size, self._rng) if problem.partitions else of_rows
            )
            q = yield from fitter.loosened(target, q, steps=MAX_STEPS)
            found = yield from fitter.anchored(target, q)
            return (yield from on_all_rows(fitter, found, self._rng))
        size = max(SUBSAMPLE_ROWS, ROWS_PER_PARAMETER * problem.family.size)
        plain = problem.plain.thinned(size, self._rng)
        self.plain = first = yield from self._from_scratch(plain)
        if plain.is_sampled and not first.settled:
            # A rare category may be missing from the subsample, and leave a direction flat.
            plain = plain.thinned(2**62, self._rng)
            self.plain = first = yield from self._from_scratch(plain)
        if problem.without_gradient:
            return first

        target = of_rows.each(lambda x: x.on_sample(plain.data[x.name].sample))
        if any(loss.redescends for loss in target.losses.values()):
            best = yield from fitter.continued(target, first.q)
            best = yield from self._held(Rows.of(plain, target), first.q, best)
        else:
            is_plain = all(loss == LogLoss() for loss in target.losses.values())
            main = replace(first, target=target)
            if not is_plain:
                main = yield from fitter.anchored(target, first.q)
            (best, *others), self.has_copies = find_modes(fitter, main, self._starts, self._rng)
            self.others = [finish(on_all_rows(fitter, x, self._rng)).q for x in others]
        if best.value == np.inf:
            self._refuse(best.target, best.q)
        return (yield from on_all_rows(fitter, best, self._rng))

    def _from_scratch(self, target: Target) -> NewtonSteps:
        problem, fitter = self._problem, self._fitter
        q = self._first_guess(target)
        if (scales := held_scales(problem)).size:
            # Effects that start equal would drag their scale into the funnel's neck.
            held = replace(target, held=(scales, q.mean[scales]))
            q = (yield from fitter.settle(held, q, steps=FEW_STEPS)).q
        q = yield from fitter.loosened(target, q)
        return (yield from fitter.settle(target, q, steps=self._steps))

    def _first_guess(self, target: Target) -> Gaussian:
        """Choose the best of a few widths about the start. Too narrow a one dives into funnels."""
        family, mean = self._problem.family, first_point(self._problem, self._rng)
        guesses = [Gaussian.independent(family.pilot, mean, sd) for sd in FIRST_SDS]
        values = [self._fitter.value(target, q) for q in guesses]
        if min(values) == np.inf:
            self._refuse(target, guesses[-1])
        return guesses[int(np.argmin(values))]

    def _refuse(self, target: Target, q: Gaussian) -> None:
        full = self._problem.graph.with_start_state(self._fitter.draws(q))
        names = quoted(self._problem.culprits(target, full))
        if all(isinstance(x, LogLoss) for x in target.losses.values()):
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
