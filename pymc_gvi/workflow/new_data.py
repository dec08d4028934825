"""Check new data against a model's ``pm.Data`` containers and dimensions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inputs import Columns, as_matrix, as_pandas, check_same_order, label_text, row_index
from pymc_gvi.times import as_dates


def dims_of(model: pm.Model, name: str) -> tuple[str | None, ...]:
    """Return the dimension of each axis of a variable, or None where it has no name."""
    dims = tuple(model.named_vars_to_dims.get(name, ()))
    return dims + (None,) * (model[name].ndim - len(dims))


class NewData:
    """New values for some containers, and the dimensions that follow from them.

    Attributes
    ----------
    values
        The checked arrays, by container.
    coords
        The labels of each dimension that is new or has changed.
    named
        The dimensions whose labels the user gave. Any other in ``coords`` is of new rows.
    """

    def __init__(
        self, model: pm.Model, data: Mapping[str, Any], coords: Mapping[str, Sequence]
    ) -> None:
        self._model = model
        #: The containers that can be replaced, by name.
        self.containers = {x.name: x for x in model.data_vars}
        if unknown := [name for name in data if name not in self.containers]:
            tables = [name for name, x in self.containers.items() if x.ndim == 2]
            raise GVIError(
                f"data has {quoted(unknown)}, but the model's pm.Data containers are "
                f"{quoted(self.containers) or 'none'}. Only what is in pm.Data can be replaced."
                + (f" Pass a whole table as {{{tables[0]!r}: table}}." if tables else "")
            )
        if unknown := [dim for dim in coords if dim not in model.dim_lengths]:
            raise GVIError(
                f"coords has {quoted(unknown)}, but the model's dimensions are "
                f"{quoted(model.dim_lengths) or 'none'}."
            )
        self.coords = {dim: _like(dim, x, model.coords.get(dim) or ()) for dim, x in coords.items()}
        self.named = set(coords)
        #: The rows of observed variables, where no input says how many there are.
        self.rows: Mapping[str, int] = {}
        firsts = (dim for rv in model.observed_RVs for dim in dims_of(model, rv.name)[:1])
        self._row_dims = set(filter(None, firsts))
        data = {name: self._in_order(name, given) for name, given in data.items()}
        self.values = {name: self._array(name, given) for name, given in data.items()}
        indexes = {repr(x): row_index(data[x]) for x in data if self._is_by_row(x)}
        indexes |= {f"coords[{x!r}]": pd.Index(coords[x]) for x in self.named & self._row_dims}
        check_same_order(indexes)
        self._is_labelled = any(index is not None for index in indexes.values())
        for name, array in self.values.items():
            for axis, dim in enumerate(dims_of(model, name)):
                if dim in self._row_dims and dim not in self.coords:
                    is_labelled = axis == 0 and _has_index(data[name], len(array))
                    labels = data[name].index if is_labelled else range(array.shape[axis])
                    self.coords[dim] = list(labels)
        for name, array in self.values.items():
            self._check_lengths(name, array.shape)

    def old_value(self, name: str) -> np.ndarray:
        return self.containers[name].get_value(borrow=True)

    def old_shape(self, name: str) -> tuple[int, ...]:
        return self.old_value(name).shape

    def check_left_out(self, name: str) -> None:
        """Refuse a container that is needed, was not given, and no longer fits."""
        for dim, length in zip(dims_of(self._model, name), self.old_shape(name), strict=True):
            if dim in self.coords and length != len(self.coords[dim]):
                raise GVIError(
                    f"{name!r} still has {length} entries along {dim!r}, which now has "
                    f"{len(self.coords[dim])}. Pass new values for {name!r} too."
                )
            if dim in self.coords and self._has_moved(dim):
                raise GVIError(
                    f"{name!r} still follows the fitted labels of {dim!r}, which the new data or "
                    f"coords change or reorder. Pass new values for {name!r} too."
                )

    def _in_order(self, name: str, given: Any) -> Any:
        """Put the axes of an xarray in the order of the model's, and keep its labels."""
        dims = dims_of(self._model, name)
        if isinstance(given, xr.DataArray) and set(given.dims) == set(dims):
            given = given.transpose(*dims)
        return as_pandas(given) if isinstance(given, xr.DataArray) else given

    def _has_moved(self, dim: str) -> bool:
        """Say whether the fitted rows come in another order, or the groups are other ones."""
        old, new = list(self._model.coords.get(dim) or ()), self.coords[dim]
        if dim in self._row_dims:
            return self._is_labelled and old != new and set(old) == set(new)
        return bool(old) and old != new

    def _is_by_row(self, name: str) -> bool:
        return all(dim is None or dim in self._row_dims for dim in dims_of(self._model, name)[:1])

    def _labels(self, dim: str | None) -> tuple | None:
        labels = self.coords.get(dim or "", self._model.coords.get(dim))
        return None if labels is None else tuple(labels)

    def _array(self, name: str, given: Any) -> np.ndarray:
        container, old = self.containers[name], self.old_shape(name)
        dims = dims_of(self._model, name)
        if len(old) == 2:
            labels = self._labels(dims[1])
            array = as_matrix(name, given, Columns(len(labels) if labels else old[1], labels))[0]
        elif len(old) == 1:
            array = as_matrix(name, given, Columns(1))[0].ravel()
        else:
            array = as_matrix(name, np.ravel(given))[0].reshape(np.shape(given))
        if array.ndim != len(old) or not array.size:
            raise GVIError(
                f"{name!r} has shape {array.shape}, where the model's has {old}. Pass as many "
                "axes, and at least one row."
            )
        if old and not self._is_by_row(name) and _has_index(given, len(array)):
            labels = self._labels(dims[0])
            if labels is not None and set(labels) == set(given.index):
                array = array[given.index.get_indexer(labels)]
        is_float = container.dtype.startswith("float")
        if not is_float and not np.array_equal(array.astype(container.dtype), array):
            raise GVIError(
                f"The model holds {name!r} as {container.dtype}, which cannot hold the new values. "
                "Pass whole numbers, or build the model with floats in that pm.Data."
            )
        return array.astype(container.dtype)

    def _check_lengths(self, name: str, shape: tuple[int, ...]) -> None:
        dims = dims_of(self._model, name)
        for dim, length, old in zip(dims, shape, self.old_shape(name), strict=True):
            if dim in self.coords and length != len(self.coords[dim]):
                raise GVIError(
                    f"{name!r} has {length} entries along {dim!r}, but the other data or coords "
                    f"have {len(self.coords[dim])}. Give them all the same length."
                )
            if dim is not None and dim not in self.coords and length != old:
                if any(dim in dims_of(self._model, rv.name) for rv in self._model.free_RVs):
                    raise GVIError(
                        f"{name!r} has {length} entries along {dim!r}, where the fit has {old}. "
                        f"Pass their labels as coords={{{dim!r}: [...]}}."
                    )
                self.coords[dim] = list(range(length))


def _has_index(given: Any, rows: int) -> bool:
    index = row_index(given)
    return index is not None and len(index) == rows and index.is_unique


def _like(dim: str, labels: Sequence, fitted: Sequence) -> list:
    """Return new labels as the kind of date or period that the fitted ones are."""
    kind = pd.api.types.infer_dtype(fitted)
    if kind == "string" and pd.api.types.infer_dtype(labels).startswith(("date", "period")):
        raise GVIError(f"The fitted labels of {dim!r} are text. Pass text, such as {fitted[-1]!r}.")
    if not kind.startswith(("date", "period")) or isinstance(next(iter(labels), None), pd.Period):
        return list(labels)
    zone = getattr(fitted[0], "tzinfo", None)
    if zone and all(getattr(x, "tzinfo", None) for x in labels):
        return [pd.Timestamp(x).tz_convert(zone) for x in labels]
    if (dates := as_dates(map(str, labels))) is None:
        raise GVIError(f"The fitted labels of {dim!r} are dates. Pass dates, such as {fitted[-1]}.")
    if kind == "period":
        return list(dates.to_period(fitted[0].freq))
    return list(dates.date if kind == "date" else dates.tz_localize(zone))


def as_text(labels: Sequence) -> list[str]:
    return list(map(label_text, pd.Index(list(labels), tupleize_cols=False)))
