"""A snapshot of a PyMC model, as plain tensor graphs of its unconstrained variables."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.logprob.transforms import CircularTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import graph_inputs
from pytensor.sparse import as_sparse_variable
from pytensor.tensor import TensorType
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy.sparse import issparse

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.distributions import is_discrete
from pymc_gvi.graph.layout import Layout
from pymc_gvi.numerics.execute.inspection import by_value, is_elementwise, is_op
from pymc_gvi.numerics.execute.interpreter import evaluate, simulate
from pymc_gvi.numerics.execute.rewrites import (
    infer_shapes,
    rewrite,
    substitute,
    unchecked,
    with_dims_of,
)

#: The distributions whose log density may be constant because the user wants a flat prior.
MAY_BE_FLAT = (FlatRV, HalfFlatRV, CustomDistRV, CustomSymbolicDistRV)


class Snapshot:
    """The parts of a model, with its data as they are now and minibatches unwrapped to all rows.

    Parameters
    ----------
    model
        Is read, and never changed.
    start
        Values that override the model's initial point.
    order
        The unconstrained variables of a saved fit. A copy of a model may list them differently.
    """

    def __init__(
        self, model: pm.Model, start: Mapping[str, Any] | None = None, order: Sequence[str] = ()
    ) -> None:
        self.model = model = _with_counts_untransformed(model)
        #: The Bambi model that it was built by, if draws are to follow Bambi's conventions.
        self.bambi: Any = None
        #: What stands for the data of each observed variable.
        self.observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self._frozen: dict[Variable, Variable] = {}
        self._inputs: dict[str, Variable] = {}
        #: The dims and coords as they are now, which is all that labelling draws needs of a model.
        self.labels: Any = SimpleNamespace(
            named_vars_to_dims=dict(model.named_vars_to_dims), coords=dict(model.coords)
        )
        self._read_data([*model.data_vars, *model.deterministics, *model.dim_lengths.values()])
        for rv in model.free_RVs:
            if isinstance(rv.owner.op, MinibatchRandomVariable):
                raise GVIError(
                    f"The free variable {rv.name!r} has a total_size, which GVI supports on "
                    "observed variables only. Give it one entry for each row of the data."
                )
            self._inputs[rv.name] = self._tensor_input(rv)
        values = self.lower(model.replace_rvs_by_values(model.free_RVs))
        #: Each free variable on its own scale.
        self.constrained = dict(zip(self._inputs, values, strict=True))

        #: Missing responses that nothing depends on. They are drawn afterwards, not fitted.
        self.imputed = [rv.name for rv in model.free_RVs if self._is_missing_response(rv)]
        places = {name: i for i, name in enumerate(order)}
        rvs = sorted(model.free_RVs, key=lambda rv: places.get(model.rvs_to_values[rv].name, 0))
        self.free = {rv.name: rv for rv in rvs if rv.name not in self.imputed}
        if not self.free:
            raise GVIError(
                "The model has no free variable, so there is no posterior to fit. "
                "Give at least one parameter a prior."
            )
        point = self._initial_values(start or {})
        self.layout = Layout(
            (name, model.rvs_to_values[rv].name, self._inputs[name], point[name].shape)
            for name, rv in self.free.items()
        )
        named = {getattr(key, "name", key) for key in start or {}}
        #: The continuous variables whose start the user gave.
        self.started = [x.name for x in self.layout.continuous if named & {x.name, x.value_name}]
        #: Those, and the variables with an ``initval``.
        self.placed = {
            n for n, rv in self.free.items() if model.rvs_to_initial_values[rv] is not None
        }
        self.placed.update(self.started)
        self.start = np.concatenate([point[slot.name].ravel() for slot in self.layout], dtype=float)
        # The mean of a wide LogNormal, which is PyMC's start, can overflow.
        self.start[np.flatnonzero(~self.layout.marks(self.placed) & np.isposinf(self.origin))] = 0

    @property
    def origin(self) -> np.ndarray:
        """The continuous coordinates of the start."""
        return self.start[: self.layout.size]

    @cached_property
    def priors(self) -> dict[str, Variable]:
        """The log prior of each free variable, Jacobian included, and not summed."""
        logps = self.lower(self.model.logp(list(self.free.values()), sum=False))
        for (name, rv), logp in zip(self.free.items(), logps, strict=True):
            # The density of a joint variable's missing entries is in that of its observed ones.
            may_lack = is_op(rv, (*MAY_BE_FLAT, PartialObservedRV))
            if not may_lack and _is_placeholder(logp, self._inputs[name]):
                raise GVIError(
                    f"The variable {name!r} has no log density, because it needs its own "
                    "sampler, as a BART variable does. Use pm.sample for this model, or replace "
                    "the variable with a spline or a Gaussian process."
                )
        return {name: not_random(name, x) for name, x in zip(self.free, logps, strict=True)}

    @cached_property
    def potentials(self) -> dict[str, Variable]:
        for potential in self.model.potentials:
            if minibatches([potential]):
                raise GVIError(
                    f"The Potential {potential.name!r} uses pm.Minibatch, and GVI cannot tell how "
                    "it was scaled. Write it over all the rows, or as an observed variable."
                )
        graphs = zip(self.model.potentials, self.express(self.model.potentials), strict=True)
        return {p.name: not_random(p.name, graph) for p, graph in graphs}

    def express(self, variables: Sequence[Variable]) -> list[Variable]:
        """Write variables of the model in terms of the unconstrained inputs and the data."""
        known = {rv: with_dims_of(rv, self.constrained[name]) for name, rv in self.free.items()}
        return self.lower(substitute(variables, known | self.observed))

    def draws(
        self, names: Sequence[str], thetas: np.ndarray, rng: Any = 0
    ) -> dict[str, np.ndarray]:
        """Return the named variables and Deterministics at each flat draw."""
        given = self.layout.read(thetas)
        graphs = unchecked(self.express([self.model[name] for name in names]))
        # An untransformed variable is a view of the draws, which may be too large to copy.
        derived = [graph for graph in graphs if graph not in given]
        values = given | dict(zip(derived, simulate(derived, given, rng), strict=True))
        return {name: values[graph] for name, graph in zip(names, graphs, strict=True)}

    def unconstrained(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Invert :meth:`draws` for the free variables."""
        given = {
            name: pt.tensor(dtype=x.dtype, shape=x.type.shape) for name, x in self.free.items()
        }
        known = {rv: with_dims_of(rv, given[name]) for name, rv in self.free.items()}
        graphs = []
        for rv in (self.free[slot.name] for slot in self.layout):
            transform = self.model.rvs_to_transforms[rv]
            graphs.append(transform.forward(rv, *rv.owner.inputs) if transform else rv)
        graphs = self.lower(substitute(graphs, known | self.observed))
        parts = simulate(unchecked(graphs), {x: draws[name] for name, x in given.items()})
        return np.hstack([x.reshape(len(x), -1) for x in parts], dtype=float)

    def with_start_state(self, thetas: np.ndarray) -> np.ndarray:
        """Complete continuous draws with the discrete variables' starting values."""
        return np.hstack([thetas, np.tile(self.start[self.layout.size :], (len(thetas), 1))])

    def observe(
        self, graphs: Sequence[Variable], theta: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Evaluate expressed graphs at one continuous draw, by default the start."""
        theta = self.origin if theta is None else theta
        return [x[0] for x in self.evaluate(graphs, theta[None])]

    def evaluate(self, graphs: Sequence[Variable], thetas: np.ndarray) -> list[np.ndarray]:
        """Evaluate expressed graphs at each continuous draw."""
        given = self.layout.read(self.with_start_state(thetas))
        return simulate(unchecked(graphs), given)

    def at_start(self, variable: Variable) -> np.ndarray:
        """Evaluate a variable of the model at the start."""
        return self.observe(self.express([variable]))[0]

    def data_of(self, variable: Variable) -> np.ndarray:
        """Return the numbers in an observed variable, a container or any graph of those."""
        variable = self.observed.get(variable, variable)
        return evaluate(self.lower([variable]))[0].astype(variable.dtype, copy=False)

    def detach(self, variables: Sequence[Variable]) -> list[Variable]:
        """Rebuild variables of the model with data in the place of the observed variables."""
        return self._freeze(substitute(variables, self.observed))

    def label_at(self, column: int) -> str:
        """Label an unconstrained coordinate as ArviZ would: ``a``, or ``a[north, slope]``."""
        slot = self.layout[self.layout.name_at(column)]
        dims = chain(self.labels.named_vars_to_dims.get(slot.name, ()), repeat(None))
        place, parts = np.unravel_index(column - slot.start, slot.shape), []
        for i, length, dim in zip(place, slot.shape, dims, strict=False):
            labels = self.labels.coords.get(dim) or ()
            if len(labels) == length + 1:  # a coordinate of shares or of a zero sum has no label
                return slot.name
            parts.append(str(labels[i] if len(labels) == length else i))
        return f"{slot.name}[{', '.join(parts)}]" if parts else slot.name

    def relabel(self, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Sequence]) -> None:
        """Add to the dims and coords that the draws will have. The model keeps its own."""
        self.labels.named_vars_to_dims |= {name: tuple(x) for name, x in dims.items()}
        self.labels.coords |= {name: tuple(x) for name, x in coords.items()}

    def wrapped(self, thetas: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Take each angle to the turn that is nearest to ``centre``. Its density repeats."""
        if not self.angles:
            return thetas
        turns = np.round((thetas - centre) / (2 * np.pi))
        return thetas - self.layout.marks(self.angles) * 2 * np.pi * turns

    @cached_property
    def angles(self) -> list[str]:
        transforms = {name: self.model.rvs_to_transforms[rv] for name, rv in self.free.items()}
        return [name for name, x in transforms.items() if isinstance(x, CircularTransform)]

    @cached_property
    def default_start(self) -> dict[str, np.ndarray]:
        """Each variable's own initial point, whatever ``start`` and its ``initval`` say."""
        return self._support_points({})

    @property
    def batch_size(self) -> int | None:
        """The size of the model's own minibatches, if it has any."""
        return next((x.type.shape[0] for x in minibatches(list(self.observed.values()))), None)

    def _tensor_input(self, rv: Variable) -> Variable:
        value = self.model.rvs_to_values[rv]
        if value.dtype.startswith("float") and is_discrete(rv):
            whole = pt.tensor(dtype="int64", shape=value.type.shape)
            self._frozen[value] = whole.astype(value.dtype)
            return whole
        if isinstance(value.type, TensorType):
            return value
        tensor = pt.tensor(dtype=value.type.dtype, shape=value.type.shape)
        self._frozen[value] = with_dims_of(value, tensor)
        return tensor

    def _read_data(self, graphs: Sequence[Variable]) -> None:
        for variable in graph_inputs(graphs):
            is_data = isinstance(variable, SharedVariable) and hasattr(variable.type, "dtype")
            if is_data and variable not in self._frozen:
                value = variable.get_value(borrow=True)
                constant = as_sparse_variable(value) if issparse(value) else pt.constant(value)
                constant.name = variable.name
                self._frozen[variable] = with_dims_of(variable, constant)

    def _freeze(self, graphs: Sequence[Variable]) -> list[Variable]:
        self._read_data(graphs)
        batches = minibatches(graphs)
        whole = substitute(list(batches.values()), self._frozen)
        new = self._frozen | dict(zip(batches, whole, strict=True))
        return substitute(graphs, new, resizes=bool(batches))

    def lower(self, graphs: Sequence[Variable]) -> list[Variable]:
        graphs = self._freeze(graphs)
        if not any(hasattr(x.type, "dims") for x in ancestors(graphs)):
            return graphs
        tensors = [x.values if hasattr(x.type, "dims") else x for x in graphs]
        return rewrite(tensors, "lower_xtensor")

    def _is_missing_response(self, rv: Variable) -> bool:
        model = self.model
        if not rv.name.endswith("_unobserved") or not isinstance(rv.owner.op, RandomVariable):
            return False
        others = [x for x in model.basic_RVs + model.potentials if x is not rv]
        return rv not in set(ancestors(others))

    def _support_points(self, overrides: dict[Variable, Any]) -> dict[str, np.ndarray]:
        graphs = make_initial_point_expression(
            free_rvs=self.model.free_RVs,
            rvs_to_transforms=self.model.rvs_to_transforms,
            initval_strategies=overrides,
            return_transformed=True,
        )
        graphs = infer_shapes(unchecked(self.lower(graphs)))
        values = simulate(graphs, {pt.scalar(): np.zeros(1)})
        return {name: value[0] for name, value in zip(self._inputs, values, strict=True)}

    def _initial_values(self, start: Mapping[str, Any]) -> dict[str, np.ndarray]:
        model = self.model
        known = {*self._inputs, *(value.name for value in model.value_vars)}
        if unknown := [key for key in start if getattr(key, "name", key) not in known]:
            raise GVIError(
                f"start names {quoted(unknown)}, but the free variables are {quoted(self._inputs)}."
            )
        overrides = model.rvs_to_initial_values | convert_str_to_rv_dict(model, start)
        point = self._support_points(overrides)
        for name, value in point.items():
            expected = self._inputs[name].type.shape
            sizes = zip(expected, value.shape, strict=False)
            if value.ndim != len(expected) or any(x not in (None, actual) for x, actual in sizes):
                raise GVIError(
                    f"The start of {name!r} has shape {value.shape} on the unconstrained scale, "
                    f"where the variable has {expected}. Give one value for each entry."
                )
        return point


def _with_counts_untransformed(model: pm.Model) -> pm.Model:
    """Return a view of a model in which PyMC has not taken a truncated count for continuous."""
    counts = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] and is_discrete(rv)]
    if not counts:
        return model
    view = object.__new__(type(model))
    vars(view).update(vars(model))
    view.rvs_to_transforms = model.rvs_to_transforms | dict.fromkeys(counts)
    return view


def _is_placeholder(logp: Variable, value: Variable) -> bool:
    """Say whether a log density reads no more of its variable than the shape."""
    fills = [x for x in ancestors([logp]) if is_elementwise(x, ps.Second)]
    return value not in by_value([logp, *(x.owner.inputs[1] for x in fills)], blockers=fills)


def minibatches(graphs: Sequence[Variable]) -> dict[Variable, Variable]:
    """Map each minibatch in the graphs to the data that it is drawn from."""
    batches = (x for x in ancestors(graphs) if is_op(x, MinibatchOp))
    return {x: x.owner.inputs[x.index] for x in batches if isinstance(x.type, TensorType)}


def not_random(name: str, logp: Variable) -> Variable:
    if any(isinstance(x.type, RandomType) for x in by_value([logp])):
        raise GVIError(
            f"The log density of {name!r} is itself random, as a Simulator's is. GVI needs one "
            "that it can evaluate: use pm.sample_smc for this model."
        )
    return logp
