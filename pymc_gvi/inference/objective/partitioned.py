"""Data that stay on Dask workers. Parameters go out, and sums and a sample of rows come back."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gvi.errors import GVIError, import_extra, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.graph.term import Gradient
from pymc_gvi.inference.objective.anchor import Anchor
from pymc_gvi.inference.objective.scored import Scored, Totals
from pymc_gvi.inference.objective.spilling import Partition
from pymc_gvi.inference.runtime import fit_settings
from pymc_gvi.losses import LogLoss, Loss

Build = Callable[[pd.DataFrame], pm.Model]
#: The categories of each categorical column.
Levels = dict[str, list]

#: The rows that come to the client, so that it can build the model once and read its prior.
HEAD_ROWS = 1000
#: The rows of each partition that are scored together and in halves, to test ``build``.
CHECKED_ROWS = 4000
#: The most cells in the sample that comes to the client to stand for all rows.
MAX_GATHERED = 5e7


class Partitioned:
    """A model whose rows are spread over the partitions of a Dask data frame.

    Pass it as ``model=`` to :func:`sample`, :func:`fit` or :class:`GVI`. The loss is a sum over
    rows, so each partition is scored on its worker, and the prior counts once.

    Parameters
    ----------
    build
        Makes the model from a pandas data frame. It must give the same free variables, coords and
        priors for any rows, and treat each row by itself: fix levels and scalings beforehand.
    frame
        A Dask data frame.
    client
        A Dask ``Client``. By default a ``LocalCluster`` is started, and lives as long as this does.
    """

    def __init__(self, build: Build, frame: Any, client: Any = None) -> None:
        dataframe = import_extra("dask.dataframe", "dask")
        distributed = import_extra("distributed", "dask")
        if not isinstance(frame, dataframe.DataFrame):
            raise GVIError(
                f"frame must be a Dask data frame, got {type(frame).__name__}. Use "
                "dask.dataframe.from_pandas, or pass build(frame) itself as the model."
            )
        if not callable(build):
            raise GVIError("build must be a function from a pandas data frame to a pm.Model.")
        if client is None:
            # NumPy releases the GIL, so threads serve, and a script needs no main guard.
            client = distributed.Client(
                processes=False, dashboard_address=None, set_as_default=False
            )
            weakref.finalize(self, client.close)
        self.build, self.frame, self.client = build, frame, client


def head_model(source: Partitioned) -> pm.Model:
    """Return the model of the first rows."""
    head = source.frame.head(HEAD_ROWS, npartitions=-1, compute=False)
    if not len(rows := source.client.compute(head).result()):
        raise GVIError("The frame of the Partitioned model has no rows. Check its filters.")
    return _build(source.build, rows)


@dataclass(frozen=True)
class _Reference:
    """What every partition's model has to agree with, at a few draws."""

    variables: list[tuple[str, tuple[int, ...], list]]
    observed: list[str]
    prior_names: list[str]
    thetas: np.ndarray
    prior: np.ndarray
    is_tailored: bool

    @staticmethod
    def variables_of(graph: ModelGraph) -> list[tuple[str, tuple[int, ...], list]]:
        coords, dims = graph.model.coords, graph.model.named_vars_to_dims
        return [(x.name, x.shape, [coords[d] for d in dims.get(x.name, ())]) for x in graph.layout]


class Workers:
    """The partitions of a model, as one future each.

    Dask knows how each was made, so it rebuilds those that a lost worker held.
    """

    def __init__(
        self, source: Partitioned, graph: ModelGraph, prior_names: list[str], backend: str
    ) -> None:
        self._source, self._backend = source, backend
        jitter = np.random.default_rng(0).uniform(-0.1, 0.1, (2, graph.layout.size))
        thetas = graph.with_start_state(graph.origin + jitter)
        prior = prior_term(graph, prior_names, "numpy").total(thetas, gradient=False)[0]
        observed = [name for name in graph.scorable if name not in prior_names]
        variables = _Reference.variables_of(graph)
        reference = _Reference(variables, observed, prior_names, thetas, prior, graph.is_tailored)
        self._reference, dask, client = reference, import_extra("dask", "dask"), source.client
        recipe = dask.delayed(source.build), dask.delayed(reference, traverse=False)
        frames = source.frame.to_delayed()
        checks = [dask.delayed(_check)(x, *recipe) for x in frames]
        self._sizes, levels = zip(*client.gather(client.compute(checks)), strict=True)
        _check_levels([x for x, size in zip(levels, self._sizes, strict=True) if size])
        filled = [x for x, size in zip(frames, self._sizes, strict=True) if size]
        self._parts = client.compute([dask.delayed(_load)(x, *recipe, backend) for x in filled])

    def gathered(self, size: int) -> dict[str, Scored]:
        """Return the data under the log loss, with a sample of the rows here to stand for all."""
        source, total, rng = self._source, sum(self._sizes), np.random.default_rng(0)
        size = min(size, total, int(MAX_GATHERED // len(source.frame.columns)))
        chosen = zip(source.frame.to_delayed(), shared_out(self._sizes, size, rng), strict=True)
        parts = [frame.take(rows) for frame, rows in chosen]
        frame = source.client.compute(import_extra("dask", "dask").delayed(pd.concat)(parts))
        graph, data = _checked_graph(frame.result(), source.build, self._reference), {}
        for name in self._reference.observed:
            rows = graph.scorable[name]
            weights = replace(rows.weights, scale=rows.weights.scale * total / size)
            rows = replace(rows, weights=weights)
            data[name] = replace(Scored.of(rows, LogLoss(), self._backend), remote=self.total)
        return data

    def total(
        self, name: str, loss: Loss, anchor: Anchor | None, thetas: np.ndarray, gradient: Gradient
    ) -> Totals:
        client, call = self._source.client, partial(_total, name, loss, anchor, thetas, gradient)
        futures = [client.submit(call, part, pure=False) for part in self._parts]
        values, slopes = zip(*client.gather(futures), strict=True)
        return np.sum(values, axis=0), np.sum(slopes, axis=0)


def shared_out(sizes: Sequence[int], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Choose so many of all the rows, and return their places within each partition."""
    rows = np.sort(rng.choice(sum(sizes), count, replace=False))
    firsts = np.cumsum([0, *sizes[:-1]])
    parts = np.split(rows, np.searchsorted(rows, firsts[1:]))
    return [x - first for x, first in zip(parts, firsts, strict=True)]


@fit_settings()
def _total(
    name: str,
    loss: Loss,
    anchor: Anchor | None,
    thetas: np.ndarray,
    gradient: Gradient,
    part: Partition,
) -> Totals:
    if (scored := part.data[name]).loss != loss:
        scored = scored.under(loss).bounded()
    part.data[name] = scored = scored.held_at(anchor)
    return replace(scored, weight=1.0).total(thetas, gradient)


def _build(build: Build, frame: pd.DataFrame) -> pm.Model:
    model = build(frame.copy())  # arrays that came over the wire may be unaligned for PyTensor
    if not isinstance(model, pm.Model):
        raise GVIError(f"build must return a pm.Model, got {type(model).__name__}.")
    return model


@fit_settings()
def _load(frame: pd.DataFrame, build: Build, reference: _Reference, backend: str) -> Partition:
    return Partition(_log_losses(frame, build, reference, backend)[0])


@fit_settings()
def _check(frame: pd.DataFrame, build: Build, reference: _Reference) -> tuple[int, Levels]:
    """Refuse a partition that is not one term of a sum over rows. Return its size and levels."""
    if len(frame) > 1:
        rows = frame.iloc[:: -(-len(frame) // CHECKED_ROWS)]
        whole, first, second = (
            _log_losses(x, build, reference)[1]
            for x in (rows, rows.iloc[: len(rows) // 2], rows.iloc[len(rows) // 2 :])
        )
        differs = ~np.isclose(first + second, whole, rtol=1e-10, atol=1e-8).all(axis=1)
        if names := list(compress(reference.observed, differs)):
            raise GVIError(
                f"The loss of {quoted(names)} on a partition is not the sum over its halves, so "
                "build does not treat each row by itself. It may standardise or number the levels "
                "from the rows that it is given: compute those once, outside build."
            )
    columns = frame.select_dtypes("category").items()
    return len(frame), {name: list(x.cat.categories) for name, x in columns}


def _check_levels(levels: list[Levels]) -> None:
    if names := [name for name, x in levels[0].items() if any(y.get(name) != x for y in levels)]:
        raise GVIError(
            f"The partitions have different categories in {quoted(names)}, so their codes mean "
            "different things. Give the levels yourself, with "
            f"frame.astype({{{names[0]!r}: pd.CategoricalDtype(levels)}})."
        )


def _checked_graph(frame: pd.DataFrame, build: Build, reference: _Reference) -> ModelGraph:
    graph = ModelGraph(_build(build, frame))
    graph.is_tailored = reference.is_tailored
    if graph.imputed or not set(reference.observed) <= {*graph.observations, *graph.potentials}:
        raise GVIError(
            f"Some partition has missing values in {quoted(reference.observed)}, or a model with "
            "other observed variables. Drop the incomplete rows first, with frame.dropna()."
        )
    variables = _Reference.variables_of(graph)
    if variables != reference.variables:
        both = variables + reference.variables
        odd = {x[0] for x in both if both.count(x) == 1}
        raise GVIError(
            f"The free variables {quoted(sorted(odd))} differ between partitions, in shape or "
            "coords. Fix the levels and sizes outside build, so that any rows give the same ones."
        )
    prior, _ = prior_term(graph, reference.prior_names, "numpy").total(reference.thetas, False)
    if not np.allclose(prior, reference.prior, rtol=1e-10, atol=1e-10):
        raise GVIError(
            "The prior differs between partitions, so build takes it from the rows that it is "
            "given. Compute such numbers once, outside build, and label any Potential that scores "
            "rows with potentials={name: 'data'}."
        )
    return graph


def _log_losses(
    frame: pd.DataFrame, build: Build, reference: _Reference, backend: str = "numpy"
) -> tuple[dict[str, Scored], np.ndarray]:
    """Return some rows under the log loss, and each variable's total at the reference's draws."""
    observations = _checked_graph(frame, build, reference).scorable
    data = {x: Scored.of(observations[x], LogLoss(), backend) for x in reference.observed}
    totals = np.array([x.total(reference.thetas, False)[0] for x in data.values()])
    if names := list(compress(reference.observed, ~np.isfinite(totals).all(axis=-1))):
        raise GVIError(
            f"The log density of {quoted(names)} is not finite on a partition. Look for NaN or "
            "infinity in the predictors, and for data outside the likelihood's support."
        )
    return data, totals
