"""The one search: for the optimum, for clusters of outliers, and for other modes."""

import sys
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate import modes
from pymc_gvi.inference.locate.fitter import MAX_STEPS, Descent, Optimum, Step
from pymc_gvi.inference.locate.gaussian_fitter import GaussianFitter
from pymc_gvi.inference.locate.labels import softened
from pymc_gvi.inference.locate.outliers.concentration import explanations
from pymc_gvi.inference.locate.outliers.explanations import Explanation
from pymc_gvi.inference.locate.outliers.holding import RIVAL_GAP, hold
from pymc_gvi.inference.locate.outliers.rows import NEAR, Rows
from pymc_gvi.inference.locate.outliers.wording import Reference
from pymc_gvi.inference.locate.sparse_fitter import SparseFitter, fitter_for
from pymc_gvi.inference.locate.thinning import on_all_rows
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.runtime import finish, relayed
from pymc_gvi.inference.shifts import largest_shifts, shifts
from pymc_gvi.losses import LogLoss
from pymc_gvi.numerics.solvers.gaussian import Gaussian

#: Large data are searched on a subsample of this many rows, or this many for each parameter.
SUBSAMPLE_ROWS, ROWS_PER_PARAMETER = 4000, 100

Held = Generator[Step, None, tuple[Optimum, tuple[Reference, ...]]]


def locate(fit: Fit, rng: np.random.Generator, steps: int = MAX_STEPS) -> Steps:
    """Take a fit to a Gaussian at the best optimum. The first descent takes at most ``steps``."""
    problem, earlier = fit.problem, fit
    if fit.is_located or (fit.is_warm and problem.without_gradient):
        return fit

    def shown(step: Step) -> Fit | None:
        nonlocal fit
        if all(x == problem.target.losses[name] for name, x in step.target.losses.items()):
            fit = fit.but(target=fit.target.weighted(step.target.weights))
        return (fit := fit.stepped(step.q, step.value)) if np.isfinite(step.value) else None

    found = yield from relayed(Search(fit, rng).run(steps), shown)
    found = found.but(history=fit.history)
    if found.is_optimal or not earlier.is_warm or isinstance(earlier.point, Gaussian):
        return found
    # An earlier fit that lies near has the family's own shape already.
    is_near = largest_shifts(shifts(found, earlier, found.noise(rng))).max(initial=0) < 1
    return found.but(point=earlier.point) if is_near else found


class Search:
    """Proposes starts, and weighs where they lead.

    Optima that keep the same rows are modes of one posterior. Those that keep others are rivals.
    """

    def __init__(self, fit: Fit, rng: np.random.Generator) -> None:
        self._fit, self._problem, self._rng = fit, fit.problem, rng
        self._fitter, graph, starts = fitter_for(fit.problem, rng), fit.graph, fit.request.starts
        self._starts = None if starts == "auto" else int(starts)
        is_given = graph.layout.marks(graph.started)
        #: The user's start, with NaN where there is none.
        self._given = np.where(is_given, graph.origin, np.nan) if graph.started else None

    def run(self, steps: int) -> Generator[Step, None, Fit]:
        problem, fitter, fit = self._problem, self._fitter, self._fit
        plain = yield from self._plain(steps)
        main, references = yield from self._under_loss(plain)
        # A Gaussian that can meet every row slides into the neck of the noise, which is no mode.
        may_collapse = references and problem.is_saturated and isinstance(fitter, GaussianFitter)
        found = modes.Modes([main]) if may_collapse else self._modes(main, references)
        if found.has_moved and references:
            # The rows were chosen in a poor mode, and so are chosen again.
            plain = yield from fitter.settle(plain.target, found.modes[0].q)
            main, references = yield from self._under_loss(plain)
            found = replace(self._modes(main, references), left=found.left)
        nearest = min(found.modes, key=lambda x: x.distance(main.q).max(initial=0))
        main, nearest = (main, nearest) if references else (found.modes[0],) * 2
        if main.value == np.inf:
            self._refuse(main)
        elsewhere = (replace(x, target=main.target) for x in found.modes if x is not nearest)
        others = [finish(on_all_rows(fitter, x, self._rng)).q for x in elsewhere]
        main = yield from on_all_rows(fitter, main, self._rng)
        if problem.target.groups:
            main, of_groups = yield from self._of_groups(main)
            references += of_groups
        # A fence that stands in the way of outliers must not cut off a mode.
        fences = [x for x in main.target.fences if all(x.allows(q.mean) for q in others)]
        if main.settled and not (others or problem.why_unchecked or may_collapse):
            main = replace(main, target=main.target.tethered(main.q.mean))
        fences *= main.target.has_plateau
        if is_sparse := isinstance(fitter, SparseFitter):
            # A tether leaves every row a weight above 1 there, which still gains without limit.
            fences += fitter.floors(main.q) if references else ()
        is_settled = main.settled and not problem.without_gradient
        target = replace(main.target, fences=tuple(fences))
        return fit.but(
            point=main.q,
            target=fit.target if problem.without_gradient else target,
            is_located=True,
            is_optimal=is_sparse and main.settled,
            unsettled=() if is_settled else fit.unsettled,
            log_loss_fit=None if is_sparse else plain.q,
            modes=(main.q, *others) if others else (),
            notes=tuple(found.notes(problem.graph, main.q)),
            references=references,
        )

    def _plain(self, steps: int) -> Descent:
        """Fit the log loss, on a sample of large data."""
        problem, fit = self._problem, self._fit
        warm = fit.gaussian() if fit.is_warm else None
        size = max(SUBSAMPLE_ROWS, ROWS_PER_PARAMETER * problem.family.size)
        thin, whole = (problem.plain.thinned(x, self._rng) for x in (size, sys.maxsize))
        found = yield from self._without_codes(thin, warm, steps)
        if not found.settled and thin.cost < whole.cost:
            # A rare category may be missing from the sample, and leave a direction flat.
            found = yield from self._without_codes(whole, warm, steps)
        return self._refuse(found) if found.value == np.inf else found

    def _without_codes(self, target: Target, warm: Gaussian | None, steps: int) -> Descent:
        """Fit the log loss, without any vast responses that spoil it and that a loss will ignore.

        They would otherwise steer the search.
        """
        found = yield from self._fitter.first(target, warm, steps)
        losses = self._problem.target.losses
        bounded = [x for name, x in target.data.items() if losses[name].is_tailored]
        if not (rest := [y for x in bounded if (y := x.without_vast()) is not x]):
            return found
        without = yield from self._fitter.first(target.with_data(rest), warm, steps)
        means = target.complete(np.stack([without.q.mean, found.q.mean]))
        # A model that explains them fits the other rows nearly as well as it does without them.
        gain = sum(np.diff(x.total(means, False)[0])[0] for x in rest)
        is_explained = gain < sum(x.scored_rows.counts.sum() * x.scored_rows.scale for x in rest)
        is_explained = is_explained and found.value < np.inf
        return found if is_explained or without.value == np.inf else without

    def _under_loss(self, plain: Optimum) -> Held:
        """Go on from the log-loss fit to the optimum of the losses on the rows."""
        fitter, samples = self._fitter, plain.target.data
        target = replace(self._problem.target, groups=())
        target = target.each(lambda x: x.on_sample(samples[x.name].sample))
        if self._problem.without_gradient or all(x == LogLoss() for x in target.losses.values()):
            return plain, ()
        target = softened(target, fitter.draws(plain.q))
        rows = Rows.of(plain.target, target, is_series=isinstance(fitter, SparseFitter))
        if not rows.parts:
            return (yield from fitter.anchored(target, plain.q)), ()
        if isinstance(fitter, GaussianFitter):
            usual = yield from fitter.continued(target, plain.q)
            return (yield from self._held(rows, plain.q, usual))
        assert isinstance(fitter, SparseFitter)
        if self._starts == 1 and self._given is not None:
            usual = yield from fitter.first(target, None, MAX_STEPS)
            return (yield from hold(fitter, rows, plain.q, usual, partial(_near_best, [])))
        # From a series that has followed its outliers, a robust loss may take the noise to zero.
        known = fitter.explanations(rows, plain)
        start = (yield from fitter.trimmed(rows, plain.q)) if known[0].q is plain.q else known[0].q
        usual = yield from fitter.anchored(target, start)
        if not usual.settled:  # It has slid towards a noise of zero, which a tether prevents.
            usual = yield from fitter.anchored(target.tethered(start.mean), start)
        contest = partial(_near_best, known)
        return (yield from hold(fitter, rows, plain.q, usual, contest, known[0].q))

    def _of_groups(self, found: Optimum) -> Held:
        target = replace(found.target, groups=self._problem.target.groups)
        target = target.anchored_at(found.q.mean, found.q.sd)
        usual = yield from self._fitter.anchored(target, found.q)
        rows = Rows.of(target, target)
        return (yield from self._held(rows, found.q, usual)) if rows.parts else (usual, ())

    def _held(self, rows: Rows, plain: Gaussian, usual: Optimum) -> Held:
        contest = partial(explanations, self._fitter, plain, self._given, self._starts, self._rng)
        return hold(self._fitter, rows, plain, usual, contest)

    def _modes(self, main: Optimum, references: tuple[Reference, ...]) -> modes.Modes:
        """A bounded loss is flat far out, so the log loss of the rows that it kept stands in."""
        for explanation in (x.explanation for x in references):
            main = replace(main, target=explanation.rows.counting(explanation.distances < NEAR))
        return modes.find_modes(self._fitter, main, self._starts, self._rng)

    def _refuse(self, found: Optimum) -> NoReturn:
        full = self._problem.graph.with_start_state(self._fitter.draws(found.q))
        names = quoted(self._problem.culprits(found.target, full))
        if all(isinstance(x, LogLoss) for x in found.target.losses.values()):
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


def _near_best(known: list[Explanation], own: Explanation) -> tuple[list[Explanation], None]:
    # One that trails by far is no rival, and weighing the fit against it would take a second.
    near = [x for x in known if x.evidence > known[0].evidence - RIVAL_GAP]
    return [x for x in near if own.is_contested_by(x.q.mean)], None
