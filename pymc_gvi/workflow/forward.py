"""A model's graph, run forward from the posterior draws of any method."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Chain, Ordered, SumTo1, ZeroSumTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.random.op import RandomVariable

from pymc_gvi.compat import GATHER_OPS
from pymc_gvi.errors import GVIError
from pymc_gvi.graph.steps import Series, as_series
from pymc_gvi.inference.objective.scored import LOW_WEIGHT
from pymc_gvi.numerics.execute.inspection import by_value, is_op
from pymc_gvi.numerics.execute.rewrites import substitute, unchecked, with_dims_of
from pymc_gvi.workflow.fitted import Fitted
from pymc_gvi.workflow.forecast import steps_of
from pymc_gvi.workflow.new_data import NewData, as_text, dims_of

#: Transforms that tie the entries of a variable to each other.
TYING_TRANSFORMS = (Ordered, Chain, SumTo1, ZeroSumTransform)


class Forward:
    """Rebuilds a model's variables around new data, with posterior draws as the inputs."""

    def __init__(self, fitted: Fitted, new: NewData) -> None:
        self._graph, self._draws, self.new = fitted.graph, fitted.draws_of, new
        model, posterior = self._model, self._posterior = fitted.graph.model, fitted.posterior
        #: The draws of each input. The first only counts them.
        self.given = {pt.dscalar(): np.zeros(posterior.sizes["chain"] * posterior.sizes["draw"])}
        self.constants = {name: pt.constant(x) for name, x in new.values.items()}
        #: The input that stands for each fitted variable.
        self.inputs: dict[str, Variable] = {}
        self._weights: Mapping = fitted.groups.get("observation_weights", {})
        #: Each input whose fitted groups stand in other places than before, with their dimension.
        self.moved: list[tuple[Variable, str]] = []
        self._known = {
            model[name]: with_dims_of(model[name], x) for name, x in self.constants.items()
        }
        for dim, labels in new.coords.items():
            length = model.dim_lengths[dim]
            self._known[length] = with_dims_of(length, pt.constant(len(labels), dtype=length.dtype))
        #: The names of the observed variables. At new rows, none has any missing values.
        self.responses = [rv.name for rv in model.observed_RVs]
        self._completed: dict[Variable, Variable] = {}
        for i, name in enumerate(self.responses) if new.values or new.coords or new.rows else ():
            if self._graph.present_rows(name) is not None:
                self.responses[i] = name.removesuffix("_observed")
                self._completed[model[self.responses[i]]] = model[name]

    def build(self, variables: Sequence[Variable]) -> list[Variable]:
        """Write variables of the model in terms of the inputs in ``given``."""
        return unchecked(self._graph.express(self._rebuilt(variables)))

    def hold_as_input(self, name: str) -> Variable:
        """Make a container an input, which holds the fitted data."""
        container, value = self._model[name], self.new.old_value(name)
        variable = self.inputs[name] = pt.tensor(dtype=container.dtype, shape=value.shape)
        self.given[variable] = value[None]
        self._known[container] = with_dims_of(container, variable)
        return variable

    def _rebuilt(self, variables: Sequence[Variable]) -> list[Variable]:
        model = self._model
        blockers = [*model.basic_RVs, *self._known, *self._completed]
        for x in list(ancestors(variables, blockers)):
            if x in self._known:
                continue
            if x in self._completed:
                self._known[x] = self._whole(self._completed[x], x.name)
            elif x in model.free_RVs:
                self._known[x] = self._unfitted(x) if self._is_unfitted(x) else self._free(x)
            elif x in model.observed_RVs:
                self._known[x] = self._observed(x, self._graph.data_of(x).shape)
            elif x in model.data_vars:
                self.new.check_left_out(x.name)
        return substitute(variables, self._known)

    def _whole(self, part: Variable, name: str) -> Variable:
        """Return a response with missing values at the new rows. A series keeps those imputed."""
        present = np.asarray(self._graph.present_rows(part.name))
        whole = part.owner.inputs[0]
        series = self._series(whole) if isinstance(part.owner.op, PartialObservedRV) else None
        time = dims_of(self._model, name)[series.axis] if series else None
        if series is None or time not in self.new.named:
            return self._observed(self._unmasked(part, name), present.shape)
        data = np.zeros(present.shape)
        data[present] = self._graph.data_of(part).ravel()
        (imputed,) = self._rebuilt([self._model[f"{name}_unobserved"]])
        past = pt.constant(data)[np.nonzero(~present)].set(imputed)
        return self._continued(series, past, present.shape, str(time))

    def _unmasked(self, part: Variable, name: str) -> Variable:
        """Undo PyMC's choice of the rows that were not missing, in the parameters of ``part``."""
        picks = (x for x in part.owner.inputs if is_op(x, GATHER_OPS))
        sources = {x: x.owner.inputs[0] for x in picks if x.owner.inputs[-1].dtype == "bool"}
        if not isinstance(part.owner.op, RandomVariable):
            raise GVIError(f"{name!r} has missing values. Pass the model built on complete rows.")
        values = [sources.get(x, x) for x in part.owner.op.dist_params(part.owner)]
        whole = part.owner.op.make_node(part.owner.inputs[0], None, *values).default_output()
        whole.name = name
        return whole

    def _observed(self, rv: Variable, old: tuple[int, ...]) -> Variable:
        name = rv.name
        dims, shape = dims_of(self._model, name), self._new_shape(name, old)
        if old and (rows := self._new_rows(rv, dims[0], old[0]) or self.new.rows.get(name)):
            shape[0] = rows
            if rv in self._completed.values():
                raise GVIError(
                    f"{name!r} is tied to the rows that were not missing. To predict new rows, "
                    f"ask for {name.removesuffix('_observed')!r}."
                )
        if isinstance(rv.owner.op, MinibatchRandomVariable):
            rv = rv.owner.inputs[0]
        if series := self._series(rv):
            return self._observed_series(rv, series, tuple(shape))
        is_as_fitted = tuple(shape) == old and rv in self._model.observed_RVs
        if isinstance(rv.type, TensorType) and (self._graph.batch_size or not is_as_fitted):
            rv = change_dist_size(rv, shape[: rv.ndim - (rv.owner.op.ndim_supp or 0)])
        return self._rebuilt([rv.owner.clone().outputs[rv.index]])[0]

    def _new_shape(self, name: str, old: tuple[int, ...]) -> list[int]:
        axes, coords = zip(dims_of(self._model, name), old, strict=True), self.new.coords
        return [len(coords[dim]) if dim in coords else length for dim, length in axes]

    def _series(self, rv: Variable) -> Series | None:
        return as_series(rv) and as_series(rv, self._rebuilt(rv.owner.inputs))

    def _observed_series(self, rv: Variable, series: Series, shape: tuple[int, ...]) -> Variable:
        data, dims = self._graph.data_of(rv), dims_of(self._model, rv.name)
        time, length = dims[series.axis], data.shape[series.axis]
        places = self._places(str(time), length) if time in self.new.named else None
        if places is None or np.array_equal(places, np.arange(length)):
            return series.fresh(shape[: series.axis], shape[series.axis])
        if others := [dim for dim in dims if dim != time and dim in self.new.coords]:
            raise GVIError(
                f"A forecast of {rv.name!r} goes on from its data, so it keeps the fitted labels "
                f"of {others[0]!r}. Pass new labels of {time!r} alone."
            )
        odd = length - _last_believed(self._weights.get(rv.name), series, length)
        return self._continued(series, pt.constant(data), data.shape, str(time), odd)

    def _continued(
        self, series: Series, past: Variable, shape: Sequence, dim: str, odd: int = 0
    ) -> Variable:
        """Return a series at the new labels of its time, given its ``past`` but the ``odd`` end."""
        length = shape[series.axis]
        fitted = self._model.coords.get(dim) or range(length)
        steps = steps_of(dim, fitted, self.new.coords[dim], self._places(dim, length))
        batch, more = tuple(shape[: series.axis]), max(steps.max() + 1 - length, 0)
        if not (odd and more):
            return pt.take(series.extended(past, batch, more), steps, series.axis)
        after = series.after(pt.take(past, np.arange(length - odd), series.axis), batch, odd + more)
        future = pt.take(after, np.arange(odd, odd + more), series.axis)
        return pt.take(pt.concatenate([past, future], series.axis), steps, series.axis)

    def _is_unfitted(self, rv: Variable) -> bool:
        """Say whether a variable was added after the fit, to forecast with."""
        if rv.name in self._posterior:
            return False
        return bool(as_series(rv)) or rv not in by_value(self._model.observed_RVs)

    def _unfitted(self, rv: Variable) -> Variable:
        """Draw a variable given the fitted ones, and given the data of the observed ones."""
        data = {x: pt.constant(self._graph.data_of(x)) for x in self._graph.observed}
        (given_data,) = substitute([rv.owner.clone().outputs[rv.index]], data)
        if (series := self._series(given_data)) is None:
            return self._rebuilt([given_data])[0]
        shape = tuple(self._new_shape(rv.name, self._graph.at_start(rv).shape))
        return series.fresh(shape[: series.axis], shape[series.axis])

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
            is_unnamed = dims_of(model, x.name) == (None,) and not self._is_unfitted(x)
            if x in used and is_unnamed and self._draws(x.name).shape[1] == old:
                raise GVIError(
                    f"{x.name!r} has one entry for each fitted row, so its draws may not apply to "
                    "new rows. Give it dims: those of the rows, to draw new entries from the "
                    "population, or others, to keep the posterior."
                )
        return max(lengths.values())

    def _free(self, rv: Variable) -> Variable:
        """Return the draws of a free variable, with new entries drawn from the population."""
        draws, dims = self._draws(rv.name), dims_of(self._model, rv.name)
        is_new, moved = np.zeros(draws.shape[1:], dtype=bool), []
        series = as_series(rv)
        time = dims[series.axis] if series and dims[series.axis] in self.new.named else None
        for axis, dim in enumerate(dims):
            if dim in self.new.coords and dim != time:
                places = self._places(dim, is_new.shape[axis])
                draws, is_new = draws.take(places, axis + 1), is_new.take(places, axis)
                np.moveaxis(is_new, axis, 0)[places < 0] = True
                if (places < 0).any():
                    self._check_exchangeable(rv, axis)
                if ((places >= 0) & (places != np.arange(len(places)))).any():
                    moved.append(dim)
        result = self.inputs[rv.name] = pt.tensor(dtype=rv.dtype, shape=is_new.shape)
        self.given[result] = draws
        self.moved += [(result, str(dim)) for dim in moved]
        series = self._series(rv) if time or is_new.any() else None
        if is_new.any():
            if series:
                fresh = series.fresh(is_new.shape[: series.axis], is_new.shape[series.axis])
            else:
                batch = is_new.shape[: rv.ndim - rv.owner.op.ndim_supp]
                (fresh,) = self._rebuilt([change_dist_size(rv, batch)])
            result = pt.switch(is_new, fresh, result)
        if series and time:
            result = self._continued(series, result, is_new.shape, time)
            if as_text(self.new.coords[time])[:1] != as_text(self._model.coords[time] or [0])[:1]:
                self.moved.append((self.inputs[rv.name], time))
        return with_dims_of(rv, result)

    def _places(self, dim: str, length: int) -> np.ndarray:
        """Return where each new label stands among the fitted ones, or -1."""
        labels, old = self.new.coords[dim], self._model.coords.get(dim) or range(length)
        if dim not in self.new.named:
            return np.full(len(labels), -1)
        if len(set(labels)) < len(labels):
            raise GVIError(f"coords repeats labels of {dim!r}. Name each group once.")
        fitted = {label: place for place, label in enumerate(as_text(old))}
        return np.array([fitted.get(label, -1) for label in as_text(labels)])

    def _check_exchangeable(self, rv: Variable, axis: int) -> None:
        model, op = self._model, rv.owner.op
        is_batch = isinstance(rv.type, TensorType) and axis < rv.ndim - op.ndim_supp
        is_tied = isinstance(model.rvs_to_transforms[rv], TYING_TRANSFORMS)
        if not is_batch or is_tied or rv in by_value(model.potentials, model.free_RVs):
            raise GVIError(
                f"The entries of {rv.name!r} along {dims_of(model, rv.name)[axis]!r} are tied to "
                "each other or to a Potential, so a new one cannot be drawn from the population. "
                "Predict for the fitted ones only, or give them independent priors. To forecast a "
                "random walk or a pm.AR, pass the new times as coords=."
            )


def _last_believed(weights: xr.DataArray | None, series: Series, length: int) -> int:
    """Return the end of the last run of steps, as long as the series' memory, that all counted."""
    if weights is None or weights.shape[-1:] != (length,):
        return length
    # A step whose sample weight is 0 has NaN.
    is_low = (weights.fillna(0).to_numpy() < LOW_WEIGHT).reshape(-1, length).any(axis=0)
    ends = range(length, max(series.order, length // 2), -1)
    return next((x for x in ends if not is_low[x - series.order : x].any()), length)
