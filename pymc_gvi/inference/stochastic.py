"""Fit on fresh noise at every step: for the score gradient, and for networks on minibatches."""

from collections.abc import Iterator
from dataclasses import replace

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
#: Steps are in the units of the weights. In standard errors they would stall at a cold start.
NETWORK = Schedule(rate=0.01, final_rate=1e-3, epoch=500, gain=1.0)
BATCH_SIZE = 64
#: A network's objective creeps on for ever as units are pruned, with no gain in its predictions.
#: An epoch has to gain this much for each coordinate.
NETWORK_GAIN = 0.02
COLD_SD = 1e-4
MAX_EPOCHS = 400


def cold_start(problem: Problem, rng: np.random.Generator) -> Params:
    """Break the symmetry of the hidden units, with q so narrow that the data prune none at first."""
    form = problem.form
    mean = problem.graph.start[: form.size] + rng.normal(0, 0.1, form.size)
    return form.from_gaussian(Gaussian.independent(form.pilot, mean, COLD_SD))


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
    fixed = pattern.noise(rng, max(pattern.min_draws, 32 if is_network else 256))
    origin = problem.graph.start[: problem.form.size]
    size = problem.graph.batch_size or BATCH_SIZE
    batches = minibatches(problem.data.rows if is_network else {}, size, rng)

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
        return {name: params[name] + x for name, x in steps.items()}

    def measure(params: Params) -> float:
        return problem.objective(state.target).value(params, fixed)

    state.refresh(problem, fixed)
    network = replace(NETWORK, gain=max(NETWORK.gain, NETWORK_GAIN * len(origin)))
    move, schedule = (add, network) if is_network else (family.move, WHITENED)
    epochs = adam(estimate, move, measure, state.params, schedule)
    change = 0.0
    for _, (state.params, value, state.is_done) in zip(range(MAX_EPOCHS), epochs, strict=False):
        if np.isfinite(value):
            yield value
        change = 0.0 if state.is_done and change < 0.1 else state.refresh(problem, fixed)
    state.unsettled = state.target.automatic if change > 0.1 else []
