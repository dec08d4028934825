"""Train a network or a sparse GP by Adam, on minibatches of the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pymc_gvi.families.base import Params
from pymc_gvi.families.functions import flatten
from pymc_gvi.graph.weights import RowWeights
from pymc_gvi.inference.fit import Fit, Steps
from pymc_gvi.inference.locate.outliers.misfit import are_lone_errors
from pymc_gvi.inference.locate.outliers.rows import Rows
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.refine.descend import run_adam, step_noise
from pymc_gvi.inference.runtime import relayed
from pymc_gvi.numerics.solvers.adam import Schedule
from pymc_gvi.numerics.solvers.gaussian import Gaussian
from pymc_gvi.verdict import Finding

#: A network's objective creeps on for ever as units are pruned, with no gain in its predictions.
#: An epoch has to gain this much for each coordinate.
NETWORK_GAIN = 0.02
#: Epochs for which the weights' hyperparameters stay put. They would shrink to fit the cold start.
WARM_UP = 3
#: Epochs in which a robust loss finds the rows that are plainly errors.
SCOUTING = 4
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


def cold_start(fit: Fit, rng: np.random.Generator) -> Fit:
    """Move to a narrow q near the start, far enough to break the symmetry of hidden units."""
    if fit.is_located or fit.is_warm:
        return fit
    family = fit.problem.family
    mean = fit.graph.origin + rng.normal(0, 0.1, family.size)
    return fit.but(point=Gaussian.independent(family.pilot, mean, _recipe(fit.problem).start_sd))


def batches_of(
    target: Target, size: int, rng: np.random.Generator
) -> Iterator[dict[str, RowWeights]]:
    """Yield batches that pass through each variable's rows in a new order every time."""

    def passes(rows: RowWeights) -> Iterator[RowWeights]:
        while True:
            yield from map(rows.part, np.array_split(rng.permutation(len(rows)), len(rows) // size))

    local = {name: x.rows for name, x in target.data.items() if not x.remote}
    streams = {name: passes(rows) for name, rows in local.items() if len(rows) >= 2 * size}
    while True:
        yield {name: next(stream) for name, stream in streams.items()}


class NetworkSteps:
    """Steps that move a network's mean in its own units, and the rest of q relative to itself."""

    def __init__(self, problem: Problem) -> None:
        family, structure = problem.family, problem.structure
        parents = frozenset().union(*structure.effects.values()) & structure.scales
        is_parent = problem.graph.layout.marks(parents)
        # A family may hold its mean in an order of its own.
        self._origin, self._is_parent = (
            family.from_gaussian(Gaussian.independent(family.pilot, 1.0 * x, 1.0))["mean"]
            for x in (problem.graph.origin, is_parent)
        )
        # A log sd is relative as it stands, which saves a mean field two calls in each step.
        self._q, self._is_relative = problem.q, family.is_diagonal
        # Adam moves every entry of a factor as far, and their effects on q add up.
        self._damping = flatten(
            [
                np.maximum(np.eye(*shape), family.size**-0.5) if len(shape) == 2 else np.ones(shape)
                for shape in problem.q.shapes.values()
            ]
        )
        self._count, self._warm_up = 0, WARM_UP * _recipe(problem).schedule.epoch

    def slopes(self, params: Params, gradient: Sequence[np.ndarray]) -> np.ndarray:
        """Turn a gradient with respect to the parameters into one with respect to a step."""
        q = self._q
        if self._is_relative:
            return flatten(gradient)
        whitened = q.unflatten(q.whiten(params, gradient))
        parts = zip(q.shapes, gradient, whitened, strict=True)
        return flatten([raw if name == "mean" else x for name, raw, x in parts])

    def move(self, params: Params, step: np.ndarray) -> Params:
        q = self._q
        steps = dict(zip(q.shapes, q.unflatten(step), strict=True))
        # Far from the start, steps are relative, so that a scale in odd units still arrives.
        shift = steps["mean"] * np.maximum(np.abs(params["mean"] - self._origin) / 3, 1)
        self._count += 1
        if self._count <= self._warm_up:
            shift *= 1 - self._is_parent
        if self._is_relative:
            moved = {name: params[name] + x for name, x in steps.items()}
        else:
            moved = q.move(params, step * self._damping)
        return moved | {"mean": params["mean"] + shift}


def train(fit: Fit, rng: np.random.Generator) -> Steps:
    problem = fit.problem
    is_cold = not (fit.is_located or fit.is_warm or problem.partitions)
    if is_cold and not problem.structure.has_inducing_points:
        fit = yield from _without_errors(fit, rng)
    return (yield from _epochs(fit, rng))


def _without_errors(fit: Fit, rng: np.random.Generator) -> Steps:
    """Find the lone errors in a few epochs, and then train on all other rows under the log loss.

    A robust loss alone gives up the rows that a network is slow to learn, and never gets them back.
    """
    plain = fit.problem.plain
    parts = [x for x in Rows.of(plain, fit.target).parts if x.loss.is_tailored]
    if not (parts := [x for x in parts if not x.is_count and len(x.shape) == 1]):
        return fit
    for step in islice(_epochs(fit, rng), SCOUTING):
        yield (fit := step or fit)
    target, mean = fit.target, fit.centre[0]
    for part in parts:
        errors = part.rows[are_lone_errors(part, mean)]
        rows = part.robust.rows.without(errors)
        fit = fit.but(target=fit.target.with_data([plain.data[part.name].on_rows(rows)]))
    # If the fit is stopped here, it has to be under the loss that was asked for.
    fit = yield from relayed(_epochs(fit, rng), lambda x: x and x.but(target=target))
    return fit.but(target=target, is_optimal=False)


def _epochs(fit: Fit, rng: np.random.Generator) -> Steps:
    problem, pattern = fit.problem, fit.problem.family.noise
    recipe, steps = _recipe(problem), NetworkSteps(problem)
    gain = max(recipe.schedule.gain, NETWORK_GAIN * problem.family.size)
    batches = batches_of(fit.target, problem.graph.batch_size or recipe.batch_size, rng)

    def estimate(fit: Fit, params: Params) -> tuple[float, np.ndarray]:
        objective = problem.objective(fit.target.on_samples(next(batches)))
        if problem.by_score:
            noise = step_noise(fit, rng)
        else:
            noise = rng.standard_normal(len(pattern.order)) * np.array([[1], [-1]])
        value, gradient = objective.evaluate(params, noise)
        return value, steps.slopes(params, gradient)

    fixed = fit.noise(rng, recipe.draws)
    return run_adam(fit, estimate, steps.move, replace(recipe.schedule, gain=gain), fixed)


def cautions(problem: Problem, thetas: np.ndarray) -> Iterator[Finding]:
    """Say if hidden units were trained in units where they saturate, given draws from the fit."""
    graph, structure = problem.graph, problem.structure
    if not structure.network_inputs:
        return
    moves = np.abs(thetas.mean(axis=0) - graph.origin)
    moves[graph.layout.indices(structure.scales)] = 0
    inputs = max(np.sqrt(np.mean(x**2.0)) for x in graph.observe(list(structure.network_inputs)))
    if max(inputs, moves.max()) > MAX_SIZE:
        cause = f"{graph.layout.name_at(int(moves.argmax()))!r} had to move by {moves.max():.3g}"
        cause = f"its inputs are about {inputs:.3g}" if inputs > MAX_SIZE else cause
        yield Finding(
            "large_units",
            f"The network is in large units ({cause}), where hidden units stall in a poor optimum.",
            "Standardise its inputs and target, as gvi.models.neural_network does.",
        )
