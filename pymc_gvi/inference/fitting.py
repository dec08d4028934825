"""The default solver: which minimiser runs when, on how many draws, and when it is done."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from pymc_gvi.inference import annealing, stochastic
from pymc_gvi.inference.pilot import Pilot
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.settling import WEIGHT_TOLERANCE
from pymc_gvi.inference.shifts import largest_shifts, shifts
from pymc_gvi.inference.state import State
from pymc_gvi.solvers.gaussian import Gaussian
from pymc_gvi.solvers.lbfgs import lbfgs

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
MAX_DRAWS = 4096
#: Twenty steps that gain less than this on unseen draws, in nats, only fit the fixed ones.
MIN_UNSEEN_GAIN = 0.005


def solve(
    problem: Problem,
    state: State,
    starts: int | None,
    rng: np.random.Generator,
    guess: Gaussian | None = None,
    weights_only: bool = False,
    searches_again: bool = False,
) -> Iterator[float]:
    """Update ``state`` step by step, and yield the objective after each.

    A state that has been fitted is carried on from. Otherwise the search starts at ``guess``, or
    at the model's initial point. With ``weights_only``, it ends once the weights have settled.
    With ``searches_again``, a fitted state is kept only if it lies at the optimum that is found.
    """
    state.reset()
    pilot, is_cold = Pilot(problem, starts, rng), not state.is_fitted
    is_network = problem.structure.is_network
    searches_again &= problem.has_gradient and not is_network
    guess, has_weights = None if searches_again else guess, False
    if is_cold and guess is not None and (is_network or problem.by_score):
        state.params = problem.form.from_gaussian(guess)
    elif is_cold and is_network:
        state.params = stochastic.cold_start(problem, rng)
    elif is_cold and problem.has_gradient:
        has_weights = yield from _search(problem, state, pilot, guess)
    elif searches_again:
        warm, noise = state.params, problem.form.noise.noise(rng, problem.form.noise.min_draws)
        has_weights = yield from _search(problem, state, pilot, None)
        if largest_shifts(shifts(problem, state.params, warm, noise)).max(initial=0) < 1:
            state.params = warm
    state.is_fitted = True
    if problem.by_score or is_network:
        yield from stochastic.solve(problem, state, rng)
        return

    if state.is_adaptive and not has_weights:
        yield from _settle(problem, state, rng)
    if not weights_only:
        yield from (annealing.anneal if annealing.suits(problem) else _polish)(problem, state, rng)


def _settle(problem: Problem, state: State, rng: np.random.Generator) -> Iterator[float]:
    """Alternate short runs of L-BFGS with new weights, where the pilot has not settled them."""
    pattern = problem.form.noise
    draws = _first_draws(problem, state) if problem.form.overfits else max(pattern.min_draws, 32)
    noise = pattern.noise(rng, draws)
    state.unsettled, is_near = list(state.target.weights), False
    for _ in range(20):
        if state.refresh(problem, noise) < WEIGHT_TOLERANCE and is_near:
            state.unsettled = []
            return
        is_near = (yield from _minimise(problem, state, noise, 25))[0] < 0.3


def _minimise(
    problem: Problem, state: State, noise: np.ndarray, steps: int, unseen: np.ndarray | None = None
) -> Generator[float, None, tuple[float, bool]]:
    """Run L-BFGS. Return its estimate of the distance to the optimum, and whether it overfitted.

    Once the objective on ``unseen`` noise turns upwards or stops falling, the fixed draws have
    given all that they can, and the best point so far stands.
    """
    objective, is_exact = problem.objective(state.target), not problem.form.overfits
    evaluate = partial(objective.whitened, noise=noise)
    iterates = lbfgs(evaluate, problem.family.move, state.params, TOLERANCE, is_exact)
    distance, best, checks = np.inf, state.params, [np.inf]
    for step, (params, value, error) in enumerate(islice(iterates, steps)):
        state.params, distance = params, error
        if np.isfinite(value):
            yield value
        if unseen is not None and step % 10 == 9:
            checks.append(objective.value(params, unseen))
            best = params if checks[-1] <= min(checks) else best
            has_risen = checks[-1] > min(checks) + 0.3 + 0.01 * problem.form.size
            if has_risen or min(checks[:-2], default=np.inf) < min(checks) + MIN_UNSEEN_GAIN:
                state.params = best
                return 0.0, True
    is_stuck = distance >= STALL_TOLERANCE
    if is_stuck and unseen is not None and objective.value(state.params, unseen) > min(checks):
        state.params = best
        return 0.0, True
    return distance, False


def _search(
    problem: Problem, state: State, pilot: Pilot, guess: Gaussian | None
) -> Generator[float, None, bool]:
    """Run the pilot, and say whether it left the weights settled."""
    search = pilot.search(guess)
    while True:
        try:
            target, iterate = next(search)
        except StopIteration as end:
            optimum = end.value
            break
        state.set_gaussian(problem.form, iterate.q)
        if target.data.losses == problem.data.losses:
            state.target = replace(state.target, weights=target.weights)
        if np.isfinite(iterate.value):
            yield iterate.value
    state.set_gaussian(problem.form, optimum.q)
    if not problem.without_gradient and optimum.target.data is not problem.likelihood:
        state.target = optimum.target
    if pilot.rival:
        state.rival = optimum.q, pilot.rival.q
    state.plain = pilot.plain.q if pilot.plain else None
    return optimum.settled and not problem.without_gradient


def _cost(problem: Problem, state: State) -> int:
    """Return the number of elements computed for each draw."""
    return state.target.cost + 30 * problem.form.size


def _first_draws(problem: Problem, state: State) -> int:
    least = problem.form.noise.min_draws
    affordable = int(FIRST_BUDGET / _cost(problem, state)) // 2 * 2
    return max(min(max(256, 2 * least), affordable), least, 32)


def _polish(problem: Problem, state: State, rng: np.random.Generator) -> Iterator[float]:
    """Minimise the true objective on fixed draws, and add draws until fresh ones agree."""
    pattern, cost, draws = problem.form.noise, _cost(problem, state), _first_draws(problem, state)
    most = max(min(MAX_DRAWS, int(LAST_BUDGET / cost)), 2 * draws)
    noise, before = pattern.noise(rng, draws), None

    while True:
        fresh = pattern.noise(rng, len(noise))
        # Overfitting shows first in the far draws, so a cheap model is watched on many.
        watched = int(np.clip(FIRST_BUDGET / cost, len(noise), MAX_DRAWS)) // 2 * 2
        unseen = pattern.noise(rng, max(watched, len(noise))) if problem.form.overfits else None
        steps = MAX_STEPS if before is None else MAX_LATER_STEPS
        error, overfitted = yield from _minimise(problem, state, noise, steps, unseen)
        if not np.isfinite(error):
            # A far draw lies outside the support. The verdict measures how many do.
            return
        state.is_done = error < STALL_TOLERANCE
        if before is None:
            # Two sets of draws differ by more than either does from the truth.
            state.error = _next_shift(problem, state, fresh) / np.sqrt(2)
        else:
            state.error = largest_shifts(shifts(problem, before, state.params, fresh)) / 2
        is_steady = state.is_done and state.error.max(initial=0) < DRAWS_TOLERANCE
        # One step cannot show how far a slow valley goes on, so cheap draws are added anyway.
        is_steady &= not (overfitted and before is None and len(noise) * cost < FIRST_BUDGET)
        is_hopeless = not state.is_done and (before is not None or error > 1)
        if is_steady or is_hopeless or len(noise) >= most:
            return
        noise, before = pattern.noise(rng, min(4 * len(noise), most + most % 2)), state.params


def distance_left(problem: Problem, state: State, rng: np.random.Generator) -> float:
    """Estimate how many sds a fit is from the optimum, on fresh draws."""
    pattern = problem.form.noise
    noise = pattern.noise(rng, max(pattern.min_draws, 256))
    return float(_next_shift(problem, state, noise).max(initial=0))


def _next_shift(problem: Problem, state: State, noise: np.ndarray) -> np.ndarray:
    """Return how far a natural-gradient step on this noise would move each coordinate."""
    value, gradient = problem.objective(state.target).whitened(state.params, noise)
    if not np.isfinite(value + gradient.sum()):
        return np.full(problem.form.size, np.inf)
    moved = problem.family.move(state.params, -np.clip(gradient, -1, 1))
    return largest_shifts(shifts(problem, state.params, moved, noise))
