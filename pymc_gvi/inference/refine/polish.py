"""Minimise the objective by L-BFGS on fixed draws, and add draws until fresh ones agree."""

from collections.abc import Generator
from functools import partial
from itertools import islice

import numpy as np

from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.shifts import largest_shifts, next_shift, shifts
from pymc_gvi.numerics.solvers.lbfgs import lbfgs

#: The distance from the optimum, in standard errors, at which L-BFGS stops.
TOLERANCE = 0.01
#: If L-BFGS can go no further, as at a kink, this near is still good enough.
STALL_TOLERANCE = 0.05
#: The most steps on the first fixed draws, and on each larger set.
MAX_STEPS, MAX_LATER_STEPS = 1500, 150
#: The fixed draws suffice if fresh ones move no mean or log sd by more than this many sds.
DRAWS_TOLERANCE = 0.06
#: Elements computed per step that the first fixed draws may cost, and that any may.
FIRST_BUDGET, LAST_BUDGET = 4e6, 2e8
#: The fewest draws, those that a cheap model starts with, and the most.
MIN_DRAWS, FIRST_DRAWS, MAX_DRAWS = 32, 256, 4096
#: A family that can overfit its draws is tried on unseen ones after this many steps.
CHECK_EVERY = 10
#: Two such checks that gain less than this, in nats, show that the steps only fit the fixed draws.
MIN_UNSEEN_GAIN = 0.005


def polish(fit: Fit, rng: np.random.Generator, budget: float = LAST_BUDGET) -> Steps:
    """Draws are added until a step would compute ``budget`` elements."""
    family, cost, draws = fit.problem.family, fit.cost, first_draws(fit)
    is_final = budget == LAST_BUDGET
    most = max(min(MAX_DRAWS, int(budget / cost)), 2 * draws * is_final)
    noise, before = family.noise.noise(rng, draws), None

    while True:
        fresh = family.noise.noise(rng, len(noise))
        # Overfitting shows first in the far draws, so a cheap model is watched on many.
        watched = int(np.clip(FIRST_BUDGET / cost, len(noise), MAX_DRAWS)) // 2 * 2
        unseen = family.noise.noise(rng, max(watched, len(noise))) if family.overfits else None
        steps = MAX_STEPS if before is None and is_final else MAX_LATER_STEPS
        fit, distance, overfitted = yield from minimise(fit, noise, steps, unseen)
        if not np.isfinite(distance):
            return fit  # A far draw lies outside the support. The verdict measures how many do.
        if before is None:
            # Two sets of draws differ by more than either does from the truth.
            error = next_shift(fit, fresh) / np.sqrt(2)
        else:
            error = largest_shifts(shifts(before, fit, fresh)) / 2
        fit = fit.but(is_optimal=distance < STALL_TOLERANCE, error=error)
        is_steady = fit.is_optimal and error.max(initial=0) < DRAWS_TOLERANCE
        # One step cannot show how far a slow valley goes on, so cheap draws are added anyway.
        is_steady &= not (overfitted and before is None and len(noise) * cost < FIRST_BUDGET)
        is_hopeless = not fit.is_optimal and (before is not None or distance > 1)
        if is_steady or is_hopeless or len(noise) >= most:
            return fit
        noise, before = family.noise.noise(rng, min(4 * len(noise), most + most % 2)), fit


def is_starved(fit: Fit) -> bool:
    family = fit.problem.family
    return len(family.noise.core) > 20 and first_draws(fit) < 4 * family.size


def first_draws(fit: Fit) -> int:
    least, affordable = fit.problem.family.noise.min_draws, int(FIRST_BUDGET / fit.cost) // 2 * 2
    return max(min(max(FIRST_DRAWS, 2 * least), affordable), least, MIN_DRAWS)


def minimise(
    fit: Fit, noise: np.ndarray, steps: int, unseen: np.ndarray | None = None
) -> Generator[Fit, None, tuple[Fit, float, bool]]:
    """Run L-BFGS. Return the fit, its distance from the optimum, and whether it overfitted.

    Once the objective on ``unseen`` noise turns upwards or stops falling, the fixed draws have
    given all that they can, and the best point so far stands.
    """
    objective, family = fit.objective, fit.problem.family
    evaluate = partial(objective.whitened, noise=noise)
    iterates = lbfgs(evaluate, fit.problem.q.move, fit.params, TOLERANCE, not family.overfits)
    distance, best, checks = np.inf, fit.params, [np.inf]
    for step, (params, value, distance) in enumerate(islice(iterates, steps), 1):  # noqa: B007
        if np.isfinite(value):
            yield (fit := fit.stepped(params, value))
        if unseen is not None and step % CHECK_EVERY == 0:
            checks.append(objective.value(params, unseen))
            best = params if checks[-1] <= min(checks) else best
            has_risen = checks[-1] > min(checks) + 0.3 + 0.01 * family.size
            if has_risen or min(checks[:-2], default=np.inf) < min(checks) + MIN_UNSEEN_GAIN:
                return fit.but(point=best), 0.0, True
    is_stuck = distance >= STALL_TOLERANCE
    if is_stuck and unseen is not None and objective.value(fit.params, unseen) > min(checks):
        return fit.but(point=best), 0.0, True
    return fit, distance, False
