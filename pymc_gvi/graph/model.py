"""A model as the engine reads it: its variables and priors, and its data row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorType

from pymc_gvi.compat import bambi_rows
from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.graph.distributions import is_a, location_and_scale, parameters
from pymc_gvi.graph.likelihoods import observation_of, with_censoring_limits
from pymc_gvi.graph.observation import FarRows, Observation
from pymc_gvi.graph.snapshot import Snapshot
from pymc_gvi.graph.table import labelled_rows
from pymc_gvi.inputs import as_column, as_counts, as_pandas, joined
from pymc_gvi.numerics.execute.rewrites import substitute


class ModelGraph(Snapshot):
    """A snapshot with its observed variables.

    Parameters
    ----------
    sample_weight
        How many times each row counts, or a dict of that by observed variable.
    is_survey
        Whether those weights, and any in the model, are a survey's.
    """

    def __init__(
        self,
        model: pm.Model,
        start: Mapping[str, Any] | None = None,
        sample_weight: Any = None,
        is_survey: bool = False,
        order: Sequence[str] = (),
    ) -> None:
        super().__init__(model, start, order)
        self._sample_weight, self.is_survey = sample_weight, is_survey
        #: As for an :class:`Observation`. Set them before the observations are read.
        self.is_tailored, self.far = True, dict[str, FarRows]()

    @cached_property
    def observations(self) -> dict[str, Observation]:
        found = {}
        for name, observation in self._unweighted.items():
            weights = observation.weights
            if name in self.sample_weight:
                weights = weights.times(self.sample_weight[name])
            weights = weights.as_survey() if self.is_survey and not weights.is_even else weights
            own = replace(observation, is_tailored=self.is_tailored, far=self.far.get(name))
            own = replace(own, weights=weights, locations=self._locations)
            found[name] = with_censoring_limits(own)
        return found

    @property
    def likelihoods(self) -> list[Variable]:
        """The distribution of each observed variable whose rows have one."""
        return [x.distribution for x in self.observations.values() if x.distribution is not None]

    @cached_property
    def scorable(self) -> dict[str, Observation]:
        """The observed variables, and the Potentials as they are scored if they count as data."""
        found = dict(self.observations)
        for name, logp in self.potentials.items():
            own = Observation(name, None, pt.dscalar(), np.zeros(()), logp, self.layout, self.start)
            found[name] = own.with_even_weights()
        return found

    @cached_property
    def sample_weight(self) -> dict[str, np.ndarray]:
        """The user's weights, by observed variable and in the order of its rows."""
        if (given := self._sample_weight) is None:
            return {}
        found = self._unweighted
        named = [self.observed_name(x) for x in (given if isinstance(given, dict) else found)]
        if not named:
            raise GVIError("sample_weight has no observed variable to count the rows of.")
        if lacking := [name for name in named if name not in found or not found[name].logp.ndim]:
            raise GVIError(
                f"sample_weight counts the rows of an observed variable, and {lacking[0]!r} is "
                "none, or is one row. Pass a dict with the names of those that have rows."
            )
        columns = self.by_row("sample_weight", given, named)
        return {name: as_counts(column, name) for name, column in columns.items()}

    def observed_name(self, key: Any) -> str:
        """PyMC renames the observed part of a variable that has missing values."""
        name = getattr(key, "name", key)
        return f"{name}_observed" if f"{name}_observed" in self._unweighted else name

    def whole_name(self, name: str) -> str:
        """Invert :meth:`observed_name`."""
        return name if self.present_rows(name) is None else name.removesuffix("_observed")

    def by_row(self, argument: str, given: Any, names: Sequence[str]) -> dict[str, pd.Series]:
        """Read a value for each row of these variables. Those of missing responses are dropped."""
        if not isinstance(given, Mapping):
            given = dict.fromkeys(names, given)
        given = {self.observed_name(x): given[x] for x in given}
        if set(given) != set(names):
            raise GVIError(f"{argument} is given for {quoted(given)}. Give it for {quoted(names)}.")
        columns = {}
        for name in names:
            column, is_present = as_pandas(given[name]), self.present_rows(name)
            if is_present is None or np.shape(column) != is_present.shape:
                columns[name] = as_column(argument, column, name, self.row_labels(name))
            else:
                whole = name.removesuffix("_observed")
                labels = self.row_labels(whole, len(is_present))
                columns[name] = as_column(argument, column, whole, labels)[is_present]
        return columns

    def codes(self, argument: str, labels: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Number the rows' labels in sorted order. A row that does not count gets -1."""
        weights = [self.observations[name].weights for name in names]
        columns = self.by_row(argument, labels, names).values()
        counted = [x.iloc[rows.index] for x, rows in zip(columns, weights, strict=True)]
        codes, _ = pd.factorize(joined(argument, counted), sort=True)
        if (codes < 0).any():
            raise GVIError(f"{argument} has missing labels. Give every row one.")
        parts = np.split(codes, np.cumsum(list(map(len, counted)))[:-1])
        return {n: rows.filled(x, -1) for n, rows, x in zip(names, weights, parts, strict=True)}

    def present_rows(self, name: str) -> np.ndarray | None:
        """Mark the rows that are not missing, if this is the observed part of a longer variable."""
        model, whole = self.model, name.removesuffix("_observed")
        if whole == name or f"{whole}_unobserved" not in model.named_vars or model[whole].ndim != 1:
            return None
        present, missing = model[name], model[f"{whole}_unobserved"]
        marks = {x: pt.full(x.shape, int(x is present), dtype=x.dtype) for x in (present, missing)}
        return self.at_start(substitute([model[whole]], marks)[0]) == 1

    def row_labels(self, name: str, count: int | None = None) -> pd.Index | int:
        """Return the labels of an observed variable's rows, or their number if they have none."""
        count = self._unweighted[name].weights.size if count is None else count
        dim = next(iter(self.labels.named_vars_to_dims.get(name, ())), None)
        labels = pd.Index(self.labels.coords.get(dim) or (), tupleize_cols=False)
        if dim == "row" and (index := labelled_rows(self.model)) is not None:
            return index if len(index) == count else count
        if dim == "__obs__" and self.bambi:
            return bambi_rows(self.bambi).index
        is_positions = list(labels) == list(range(len(labels)))
        return count if is_positions or len(labels) != count else labels

    @cached_property
    def _locations(self) -> dict[Variable, Variable]:
        found = {}
        for name, rv in self.free.items():
            is_tensor = isinstance(rv.type, TensorType)
            is_located = is_tensor and (is_a(rv, pm.LogNormal) or is_a(rv, pm.MvNormal))
            location = (parameters(rv) if is_located else location_and_scale(rv) or [None])[0]
            if location is not None and not all(location.type.broadcastable):
                found[self.layout[name].input] = self.express([location])[0]
        return found

    @cached_property
    def _unweighted(self) -> dict[str, Observation]:
        return {rv.name: observation_of(self, rv) for rv in self.model.observed_RVs}
