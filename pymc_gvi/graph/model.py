"""A model as the engine reads it: its variables and priors, and its data row by row."""

from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_gvi.errors import GVIError
from pymc_gvi.graph.likelihoods import observation_of
from pymc_gvi.graph.observation import Observation
from pymc_gvi.graph.snapshot import Snapshot
from pymc_gvi.inputs import Columns, as_matrix, by_variable


class ModelGraph(Snapshot):
    """A snapshot with its observed variables."""

    @cached_property
    def observations(self) -> dict[str, Observation]:
        return {rv.name: observation_of(self, rv) for rv in self.model.observed_RVs}

    @cached_property
    def scorable(self) -> dict[str, Observation]:
        """The observed variables, and the Potentials as they are scored if they count as data."""
        return self.observations | {
            name: Observation(
                name, None, pt.dscalar(), np.zeros(()), logp, 1.0, self.layout, self.start
            )
            for name, logp in self.potentials.items()
        }

    def count_rows(self, sample_weight: Any) -> None:
        """Have each row count this many times, before anything is built from the rows."""
        self.sample_weight = counts_of(self, sample_weight)
        for name, counts in self.sample_weight.items():
            observation = self.observations[name]
            observation.counts = counts * (1 if observation.counts is None else observation.counts)


def counts_of(graph: ModelGraph, sample_weight: Any) -> dict[str, np.ndarray]:
    """Check ``sample_weight``, and return it by variable in the order of the rows."""
    found, result = graph.observations, {}
    named = sample_weight if isinstance(sample_weight, dict) else dict.fromkeys(found)
    if not named:
        raise GVIError("sample_weight has no observed variable to count the rows of.")
    if lacking := [name for name in named if name not in found or not found[name].logp.ndim]:
        raise GVIError(
            f"sample_weight counts the rows of an observed variable, and {lacking[0]!r} is none, "
            "or is one row. Pass a dict with the names of those that have rows."
        )
    sizes = {name: len(found[name].evaluate([found[name].logp])[0][0]) for name in named}
    rows = {name: graph.row_labels(name, size) for name, size in sizes.items()}
    for name, column in by_variable("sample_weight", sample_weight, rows).items():
        counts = as_matrix("sample_weight", column, Columns(1))[0].ravel()
        if counts.min() < 0 or not counts.any():
            raise GVIError(f"sample_weight is negative or all zero for {name!r}. Pass counts.")
        result[name] = counts
    return result
