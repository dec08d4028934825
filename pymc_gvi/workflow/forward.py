"""A model's graph, run forward from the posterior draws of any method."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions import transforms
from pymc.distributions.shape_utils import change_dist_size
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorType

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.interpreter import simulate
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.rewrites import by_value, split_checks, substitute, with_dims_of
from pymc_gvi.workflow.draws import stacked, template
from pymc_gvi.workflow.new_data import NewData, dims_of

#: Transforms that tie the entries of a variable to each other.
TYING_TRANSFORMS = (
    transforms.Ordered,
    transforms.Chain,
    transforms.SumTo1,
    transforms.ZeroSumTransform,
)


class Forward:
    """Rebuilds a model's variables around new data, with posterior draws as the inputs."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, new: NewData) -> None:
        self._model, self._posterior, self.new = model, posterior, new
        self._graph = ModelGraph(model)
        #: The draws of each input. The first only counts them.
        self.given = {pt.dscalar(): np.zeros(posterior.sizes["chain"] * posterior.sizes["draw"])}
        self.constants = {name: pt.constant(x) for name, x in new.values.items()}
        #: Each input whose fitted groups stand in other places than before, with their dimension.
        self.moved: list[tuple[Variable, str]] = []
        self._known = {
            model[name]: with_dims_of(model[name], x) for name, x in self.constants.items()
        }
        for dim, labels in new.coords.items():
            length = model.dim_lengths[dim]
            self._known[length] = with_dims_of(length, pt.constant(len(labels), dtype=length.dtype))

    def build(self, variables: Sequence[Variable]) -> list[Variable]:
        """Write variables of the model in terms of the inputs in ``given``."""
        return split_checks(self._graph.express(self._rebuilt(variables)))[0]

    def log_likelihood(self) -> dict[str, np.ndarray]:
        """Return the log density of every fitted row at each draw.

        PyMC's own function refuses a model that has initvals, and scores one minibatch only.
        """
        graph, rng, values = self._graph, np.random.default_rng(0), []
        for slot in graph.layout:
            rv = self._model[slot.name]
            transform = self._model.rvs_to_transforms[rv]
            values.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
        draws = simulate(self.build(values), self.given, rng)
        given = {slot.input: x for slot, x in zip(graph.layout, draws, strict=True)}
        logps = {}
        for name, x in graph.observations.items():
            graphs = split_checks(substitute([x.logp], {x.value: pt.constant(x.data)}))[0]
            (logp,) = simulate(graphs, given, rng)
            logps[name] = logp if logp.ndim > 1 else logp[:, None]
        return logps

    def _rebuilt(self, variables: Sequence[Variable]) -> list[Variable]:
        model = self._model
        for x in list(ancestors(variables, blockers=[*model.basic_RVs, *self._known])):
            if x in self._known:
                continue
            if x in model.free_RVs:
                self._known[x] = self._free(x)
            elif x in model.observed_RVs:
                self._known[x] = self._observed(x)
            elif x in model.data_vars:
                self.new.check_left_out(x.name)
        return substitute(variables, self._known)

    def _observed(self, rv: Variable) -> Variable:
        name, old = rv.name, self._graph.data_of(self._model.rvs_to_values[rv]).shape
        dims, coords = dims_of(self._model, name), self.new.coords
        shape = [len(coords[x]) if x in coords else n for x, n in zip(dims, old, strict=True)]
        if old and (rows := self._new_rows(rv, dims[0], old[0])):
            shape[0] = rows
            if f"{name.removesuffix('_observed')}_unobserved" in self._model.named_vars:
                raise GVIError(
                    f"{name!r} is tied to the rows that were not missing. To predict new rows, "
                    "pass the same model built on complete rows only."
                )
        if isinstance(rv.owner.op, MinibatchRandomVariable):
            rv = rv.owner.inputs[0]
        if isinstance(rv.type, TensorType) and (tuple(shape) != old or self._graph.batch_size):
            rv = change_dist_size(rv, shape[: rv.ndim - (rv.owner.op.ndim_supp or 0)])
        return self._rebuilt([rv.owner.clone().outputs[rv.index]])[0]

    def _new_rows(self, rv: Variable, dim: str | None, old: int) -> int | None:
        """Return the number of rows in the new data that feed ``rv``, if any do."""
        model, new = self._model, self.new
        used = by_value([rv], model.free_RVs)
        lengths = {
            name: len(new.values[name]) if name in new.values else old
            for name, container in new.containers.items()
            if container in used and new.old_shape(name)[:1] == (old,)
            if dim is None or dims_of(model, name)[0] in (dim, None)
        }
        if lengths.keys().isdisjoint(new.values):
            return None
        if len(set(lengths.values())) > 1:
            raise GVIError(
                f"The inputs of {rv.name!r} differ in their numbers of rows: {lengths}. Pass new "
                "values for each, with the same rows."
            )
        for x in model.free_RVs:
            if x in used and dims_of(model, x.name) == (None,) and self._draws(x).shape[1] == old:
                raise GVIError(
                    f"{x.name!r} has one entry for each fitted row, so its draws may not apply to "
                    "new rows. Give it dims: those of the rows, to draw new entries from the "
                    "population, or others, to keep the posterior."
                )
        return max(lengths.values())

    def _draws(self, rv: Variable) -> np.ndarray:
        if rv.name not in self._posterior:
            raise GVIError(
                f"The posterior has no draws of {rv.name!r}. Pass the model that was fitted, and a "
                "fit that stored all its free variables."
            )
        model, draws = self._model, self._posterior[rv.name]
        if set(dims := dims_of(model, rv.name)) == set(template(draws).dims):
            draws = draws.transpose("chain", "draw", *dims)
        one = template(draws)
        expected = self._graph.observe(self._graph.express([rv]))[0].shape
        is_same = one.shape == expected and all(
            _as_text(model.coords[dim]) == _as_text(one[dim].to_index())
            for dim in dims
            if dim in one.coords and model.coords.get(dim) is not None
        )
        if not is_same:
            raise GVIError(
                f"The draws of {rv.name!r} have other labels or another shape than in the model. "
                "Pass the model that was fitted, and new groups as coords=."
            )
        return stacked(draws)

    def _free(self, rv: Variable) -> Variable:
        """Return the draws of a free variable, with new entries drawn from the population."""
        draws, dims = self._draws(rv), dims_of(self._model, rv.name)
        is_new, moved = np.zeros(draws.shape[1:], dtype=bool), []
        for axis, dim in enumerate(dims):
            if dim in self.new.coords:
                places = self._places(dim, is_new.shape[axis])
                draws, is_new = draws.take(places, axis + 1), is_new.take(places, axis)
                np.moveaxis(is_new, axis, 0)[places < 0] = True
                if (places < 0).any():
                    self._check_exchangeable(rv, axis)
                if ((places >= 0) & (places != np.arange(len(places)))).any():
                    moved.append(dim)
        fitted = pt.tensor(dtype=rv.dtype, shape=is_new.shape)
        self.given[fitted] = draws
        self.moved += [(fitted, str(dim)) for dim in moved]
        if not is_new.any():
            return with_dims_of(rv, fitted)
        fresh = change_dist_size(rv, is_new.shape[: rv.ndim - rv.owner.op.ndim_supp])
        return pt.switch(is_new, self._rebuilt([fresh])[0], fitted)

    def _places(self, dim: str, length: int) -> np.ndarray:
        """Return where each new label stands among the fitted ones, or -1."""
        labels, old = self.new.coords[dim], self._model.coords.get(dim) or range(length)
        if dim not in self.new.named:
            return np.full(len(labels), -1)
        if len(set(labels)) < len(labels):
            raise GVIError(f"coords repeats labels of {dim!r}. Name each group once.")
        fitted = {label: place for place, label in enumerate(_as_text(old))}
        return np.array([fitted.get(label, -1) for label in _as_text(labels)])

    def _check_exchangeable(self, rv: Variable, axis: int) -> None:
        model, op = self._model, rv.owner.op
        is_batch = isinstance(rv.type, TensorType) and axis < rv.ndim - op.ndim_supp
        is_tied = isinstance(model.rvs_to_transforms[rv], TYING_TRANSFORMS)
        if not is_batch or is_tied or rv in by_value(model.potentials, model.free_RVs):
            raise GVIError(
                f"The entries of {rv.name!r} along {dims_of(model, rv.name)[axis]!r} are tied to "
                "each other or to a Potential, so a new one cannot be drawn from the population. "
                "Predict for the fitted ones only, or give them independent priors."
            )


def _as_text(labels: Sequence) -> list[str]:
    return [str(label) for label in pd.Index(list(labels), tupleize_cols=False)]
