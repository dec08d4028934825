"""The one place that touches the internals of PyMC's variational module."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.variational import opvi
from pymc.variational.approximations import SingleGroupApproximation
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Variable

from pymc_gvi.compat import OpWithPullback
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.families.base import Params
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.objective.problem import Problem
from pymc_gvi.inference.refine.train import batches_of
from pymc_gvi.numerics.execute.interpreter import evaluate
from pymc_gvi.numerics.solvers.gaussian import Gaussian


class FamilyGroup(opvi.Group):
    """Any family, as a PyMC ``Group`` over the whole model."""

    def __init__(self, group: None, problem: Problem, params: Params, **kwargs: Any) -> None:
        self.family, self._layout = problem.family, problem.graph.layout
        self.shared_params = {
            name: pytensor.shared(np.array(x), name, shape=x.shape) for name, x in params.items()
        }
        super().__init__(group, **kwargs)

    def __init_group__(self, group: Sequence[Variable]) -> None:
        # PyMC's own version compiles the initial point again, and refuses discrete variables.
        self.group = group
        self.input = pt.dvector("gvi_input")
        self.symbolic_initial = pt.dmatrix("gvi_noise")
        for slot in self._layout.continuous:
            value = self.model.rvs_to_values[self.model[slot.name]]
            self.replacements[value] = self.input[slot.columns].reshape(slot.shape)
            self.ordering[slot.value_name] = (slot.value_name, slot.columns, slot.shape, "float64")
        self._finalize_init()

    def _new_initial_shape(
        self, size: Variable, dim: Variable, more_replacements: Any = None
    ) -> Variable:
        return pt.stack([size, len(self.family.noise.order)])

    @opvi.node_property
    def symbolic_random(self) -> Variable:
        return self.family.draw(self.shared_params, self.symbolic_initial)

    @opvi.node_property
    def symbolic_logq_not_scaled(self) -> Variable:
        return self.family.own_logq(self.shared_params, self.symbolic_initial)

    @opvi.node_property
    def moments(self) -> tuple[Variable, Variable, Variable]:
        return self.family.moments(self.shared_params)

    mean = property(lambda self: self.moments[0])
    std = property(lambda self: self.moments[1])
    cov = property(lambda self: self.moments[2])


class FamilyApproximation(SingleGroupApproximation):
    """A PyMC ``Approximation`` whose shared parameters mirror those of a :class:`Fit`."""

    _group_class = FamilyGroup
    _fit: Fit

    def __init__(self, fit: Fit, seed: int) -> None:
        super().__init__(fit.problem, fit.params, model=fit.graph.model, random_seed=seed)
        write_fit(self, fit)

    def __getattr__(self, name: str) -> Any:
        if name == "groups":  # not yet set while unpickling
            raise AttributeError(name)
        return super().__getattr__(name)

    def get_optimization_replacements(self, s: Any, d: Any) -> dict:
        return {}  # they serve PyMC's own log densities, which are not used


def write_fit(approx: FamilyApproximation, fit: Fit) -> None:
    approx._fit, approx.hist = fit, np.array(fit.history)
    for name, shared in approx.groups[0].shared_params.items():
        shared.set_value(fit.params[name])


def read_fit(approx: FamilyApproximation) -> Fit:
    """Return the fit, with what PyMC's optimisers or the user wrote to the shared parameters."""
    params = {name: np.asarray(x.get_value()) for name, x in approx.groups[0].shared_params.items()}
    return approx._fit.but(point=params)


class _Evaluate(OpWithPullback):
    """A NumPy function that returns a value and its gradient, as a differentiable Op."""

    def __init__(self, function: Callable[..., tuple[float, list[np.ndarray]]]) -> None:
        self.function = function

    def make_node(self, noise: Variable, *params: Variable) -> Apply:
        return Apply(self, [noise, *params], [pt.dscalar(), *(x.type() for x in params)])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        value, gradient = self.function(*inputs)
        for output, result in zip(outputs, [value, *gradient], strict=True):
            output[0] = np.array(result, dtype=float)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        rest = [False] * (len(node.outputs) - 1)
        return [[i > 0, *rest] for i in range(len(node.inputs))]

    def pullback(self, inputs: list, outputs: list, slopes: list) -> list[Variable]:
        return [DisconnectedType()(), *(slopes[0] * gradient for gradient in outputs[1:])]


class GVIOperator(opvi.Operator):
    """The objective that the default solver minimises, for PyMC's own optimisers."""

    def apply(self, f: Any) -> Variable:
        problem, group = self.approx._fit.problem, self.approx.groups[0]
        rng = np.random.default_rng(group.rng.randint(2**30))
        size = problem.graph.batch_size
        batches = batches_of(problem.target, size, rng) if size else repeat({})

        def objective(noise: np.ndarray, *values: np.ndarray) -> tuple[float, list[np.ndarray]]:
            if problem.by_score:  # its control variate needs many draws
                noise = problem.family.noise.noise(rng, max(len(noise), 64))
            target = self.approx._fit.target.on_samples(next(batches))
            params = dict(zip(problem.q.shapes, values, strict=True))
            value, gradient = problem.objective(target).evaluate(params, noise)
            return value * target.temperature, [x * target.temperature for x in gradient]

        params = [group.shared_params[name] for name in problem.q.shapes]
        return _Evaluate(objective)(group.symbolic_initial, *params)[0]


def gaussian_of(approx: opvi.Approximation, problem: Problem) -> Gaussian:
    """Read any Gaussian approximation as a start for the pilot."""
    layout, pattern = problem.graph.layout, problem.family.pilot
    mean, sd = np.full(layout.size, np.nan), np.full(layout.size, np.nan)
    for group in approx.groups:
        means, sds = evaluate([group.mean, group.std])
        for slot in layout.continuous:
            _, place, shape, _ = group.ordering.get(slot.value_name, [None] * 4)
            if shape == slot.shape:
                mean[slot.columns], sd[slot.columns] = means[place], sds[place]
    if missing := [x.name for x in layout.continuous if np.isnan((mean + sd)[x.columns]).any()]:
        raise GVIError(
            f"The Approximation passed as family has no fit of {quoted(missing)} in this model's "
            "shape. Pass one that was fitted to the same model."
        )
    first = approx.groups[0]
    if list(first.ordering) != [slot.value_name for slot in layout.continuous]:
        return Gaussian.independent(pattern, mean, sd)
    return Gaussian.of(pattern, mean, sd, lambda: evaluate([first.cov])[0])
