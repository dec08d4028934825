"""Find the right optimum with a Gaussian, for the later stages to go on from."""

from dataclasses import fields, replace

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate.search import OptimumSearch
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.shifts import largest_shifts, shifts
from pymc_gvi.numerics.solvers.gaussian import Gaussian


def search(
    fit: Fit,
    rng: np.random.Generator,
    starts: int | None,
    guess: Gaussian | None = None,
    is_brief: bool = False,
) -> Steps:
    if fit.is_started:
        return fit
    problem, searcher = fit.problem, OptimumSearch(fit.problem, starts, rng, is_brief)
    steps = searcher.search(guess)
    while True:
        try:
            target, iterate = next(steps)
        except StopIteration as end:
            optimum = end.value
            break
        if all(x == problem.target.losses[name] for name, x in target.losses.items()):
            fit = fit.but(target=fit.target.weighted(target.weights))
        if np.isfinite(iterate.value):
            yield (fit := fit.stepped(iterate.q, iterate.value))
    if not problem.without_gradient:
        # Another divergence moves q away from this optimum, and has no chains to keep in.
        fit = fit.but(
            target=replace(optimum.target, fences=()) if problem.blocks else optimum.target
        )
    return fit.but(
        problem=searcher.problem,
        point=optimum.q,
        references=tuple(searcher.references),
        is_started=True,
        unsettled=() if optimum.settled and not problem.without_gradient else fit.unsettled,
        modes=(optimum.q, *searcher.others) if searcher.others else (),
        has_copies=searcher.has_copies,
        log_loss_fit=searcher.plain and searcher.plain.q,
    )


def search_again(
    fit: Fit, rng: np.random.Generator, starts: int | None, guess: Gaussian | None
) -> Steps:
    """Search afresh, and keep the earlier point if it is within an sd of what was found."""
    pattern = fit.problem.family.noise
    noise = pattern.noise(rng, pattern.min_draws)
    found = yield from search(fit.but(is_started=False), rng, starts, guess)
    is_near = largest_shifts(shifts(found, fit, noise)).max(initial=0) < 1
    return found.but(point=fit.params) if is_near else found


def continuing(earlier: Fit, problem: Problem) -> tuple[Fit, Gaussian | None]:
    """Begin a fit of ``problem`` where another ended.

    If its parameters do not serve as they are, also return a Gaussian for the search to start at.
    """
    before, family = earlier.problem, problem.family
    is_same = type(before.family) is type(family) and all(
        np.array_equal(getattr(before.family, x.name), getattr(family, x.name))
        for x in fields(family)
    )
    # A flexible family that has far to go loses its shape on the way.
    has_far_to_go = (problem.loss, problem.temperature) != (before.loss, before.temperature)
    if is_same and not (family.overfits and has_far_to_go):
        return Fit(problem, earlier.params, problem.target, earlier.is_started), None
    guess = Gaussian.of(family.pilot, *before.q.moments(earlier.params))
    return Fit(problem, guess, problem.target), guess
