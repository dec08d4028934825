"""Fit on fresh noise at every step: for the score gradient, and for networks on minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pymc_gvi.families.base import Params
from pymc_gvi.families.functions import flatten
from pymc_gvi.inference.data import Subset
from pymc_gvi.inference.problem import Problem
from pymc_gvi.inference.state import State
from pymc_gvi.solvers.adam import Schedule, adam
from pymc_gvi.solvers.gaussian import Gaussian

#: Steps are in standard errors, so one schedule serves any units.
WHITENED = Schedule(rate=0.2, final_rate=0.01, epoch=50, gain=0.05, accelerates=True)
#: A network's objective creeps on for ever as units are pruned, with no gain in its predictions.
#: An epoch has to gain this much for each coordinate.
NETWORK_GAIN = 0.02
#: Epochs for which the weights' hyperparameters stay put. They would shrink to fit the cold start.
WARM_UP = 3
MAX_EPOCHS = 400
#: Inputs or weights beyond this size show that a network's data were not standardised.
MAX_SIZE = 20


@dataclass(frozen=True)
class Recipe:
    """How a network is trained, with steps in the units of its weights.

    In standard errors, they would stall at a cold start.
    """

    schedule: Schedule
    batch_size: int
    start_sd: float
    #: The fixed draws that measure progress, on all the rows.
    draws: int


#: q starts so narrow that the hidden units find their features before any is pruned.
HIDDEN_UNITS = Recipe(Schedule(rate=0.01, final_rate=1e-3, epoch=500, gain=1.0), 64, 1e-4, 32)
#: A step costs a factorisation whatever its rows, so the steps are fewer, longer and less noisy.
INDUCING_POINTS = Recipe(Schedule(rate=0.05, final_rate=5e-3, epoch=100, gain=1.0), 128, 1e-2, 16)


def _recipe(problem: Problem) -> Recipe:
    return INDUCING_POINTS if problem.structure.has_inducing_points else HIDDEN_UNITS


def cold_start(problem: Problem, rng: np.random.Generator) -> Params:
    """Return a narrow q near the start, moved enough to break the symmetry of hidden units."""
    form = problem.form
    mean = problem.graph.start[: form.size] + rng.normal(0, 0.1, form.size)
    return form.from_gaussian(Gaussian.independent(form.pilot, mean, _recipe(problem).start_sd))


def minibatches(rows: dict[str, int], size: int, rng: np.random.Generator) -> Iterator[Subset]:
    """Yield batches that pass through each variable's rows in a new order every time."""

    def passes(count: int) -> Iterator[np.ndarray]:
        while True:
            yield from np.array_split(rng.permutation(count), count // size)

    streams = {name: passes(count) for name, count in rows.items() if count >= 2 * size}
    while True:
        yield {name: next(stream) for name, stream in streams.items()}


def solve(problem: Problem, state: State, rng: np.random.Generator) -> Iterator[float]:
    """Update ``state`` and yield the objective, once for each epoch."""
    family, pattern, is_network = problem.family, problem.form.noise, problem.structure.is_network
    recipe, origin = _recipe(problem), problem.graph.start[: problem.form.size]
    fixed = pattern.noise(rng, max(pattern.min_draws, recipe.draws if is_network else 256))
    size = problem.graph.batch_size or recipe.batch_size
    batches = minibatches(problem.data.rows if is_network else {}, size, rng)
    parents = frozenset().union(*problem.structure.effects.values())
    hyperparameters = problem.graph.layout.indices(parents & problem.structure.scales)

    def estimate(params: Params) -> tuple[float, np.ndarray]:
        objective = problem.objective(replace(state.target, subset=next(batches)))
        if problem.by_score:
            noise = pattern.noise(rng, max(2 * pattern.min_draws, 128))
        else:
            noise = rng.standard_normal(len(pattern.order)) * np.array([[1], [-1]])
        if not is_network:
            return objective.whitened(params, noise)
        value, gradient = objective.evaluate(params, noise)
        return value, flatten(gradient)

    def add(params: Params, step: np.ndarray) -> Params:
        steps = dict(zip(family.shapes, family.unflatten(step), strict=True))
        if "mean" in steps:
            # Far from the start, steps are relative, so that a bias in large units still arrives.
            steps["mean"] = steps["mean"] * np.maximum(np.abs(params["mean"] - origin) / 3, 1)
            if is_cold:
                steps["mean"][hyperparameters] = 0
        return {name: params[name] + x for name, x in steps.items()}

    def measure(params: Params) -> float:
        return problem.objective(state.target).value(params, fixed)

    state.refresh(problem, fixed)
    network = replace(recipe.schedule, gain=max(recipe.schedule.gain, NETWORK_GAIN * len(origin)))
    move, schedule = (add, network) if is_network else (family.move, WHITENED)
    epochs = adam(estimate, move, measure, state.params, schedule)
    change, is_cold = 0.0, True
    for epoch, (state.params, value, state.is_done) in enumerate(islice(epochs, MAX_EPOCHS), 1):
        is_cold = epoch < WARM_UP
        if np.isfinite(value):
            yield value
        change = 0.0 if state.is_done and change < 0.1 else state.refresh(problem, fixed)
    state.unsettled = state.target.automatic if change > 0.1 else []


def cautions(problem: Problem, thetas: np.ndarray) -> Iterator[str]:
    """Say if hidden units were trained in units where they saturate, given draws from the fit."""
    graph, structure = problem.graph, problem.structure
    if not structure.network_inputs:
        return
    moves = np.abs(thetas.mean(axis=0) - graph.start[: problem.form.size])
    moves[graph.layout.indices(structure.scales)] = 0
    inputs = max(np.sqrt(np.mean(x**2.0)) for x in graph.observe(list(structure.network_inputs)))
    if max(inputs, moves.max()) > MAX_SIZE:
        cause = f"{graph.layout.name_at(int(moves.argmax()))!r} had to move by {moves.max():.3g}"
        cause = f"its inputs are about {inputs:.3g}" if inputs > MAX_SIZE else cause
        yield (
            f"The network is in large units ({cause}), where hidden units stall in a poor "
            "optimum. Standardise its inputs and target, as gvi.models.neural_network does."
        )
