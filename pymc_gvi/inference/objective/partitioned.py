"""Data that stay on Dask workers. Parameters go out, and sums and a sample of rows come back."""

import weakref
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gvi.errors import GVIError, import_extra, quoted
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.prior import prior_term
from pymc_gvi.graph.term import Gradient
from pymc_gvi.inference.objective.data import LocalData, Numbers, Subset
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
    return _build(source.build, source.client.compute(head).result())


@dataclass(frozen=True)
class _Reference:
    """What every partition's model has to agree with, at a few draws."""

    variables: list[tuple[str, tuple[int, ...], list]]
    observed: list[str]
    prior_names: list[str]
    thetas: np.ndarray
    prior: np.ndarray

    @staticmethod
    def variables_of(graph: ModelGraph) -> list[tuple[str, tuple[int, ...], list]]:
        model = graph.model
        return [
            (
                x.name,
                x.shape,
                [model.coords[dim] for dim in model.named_vars_to_dims.get(x.name, ())],
            )
            for x in graph.layout
        ]


class PartitionedData:
    """The :class:`Data` of a :class:`Partitioned` model, as one future for each partition.

    Dask knows how each was made, so it rebuilds those that a lost worker held.
    """

    anchored = False

    def __init__(
        self, source: Partitioned, head: LocalData, graph: ModelGraph, prior_names: list[str]
    ) -> None:
        self._source, self._head, self.anchor = source, head, head.anchor
        self.losses, self.rows = head.losses, dict.fromkeys(head.losses, 0)
        jitter = np.random.default_rng(0).uniform(-0.1, 0.1, (2, graph.layout.size))
        thetas = graph.with_start_state(graph.start[: graph.layout.size] + jitter)
        prior = prior_term(graph, prior_names, "numpy").total(thetas, gradient=False)[0]
        variables = _Reference.variables_of(graph)
        reference = _Reference(variables, list(head.losses), prior_names, thetas, prior)
        dask = import_extra("dask", "dask")
        self._recipe = dask.delayed(source.build), dask.delayed(reference, traverse=False)
        checks = [dask.delayed(_check)(x, *self._recipe) for x in source.frame.to_delayed()]
        self._sizes, levels = zip(*source.client.gather(source.client.compute(checks)), strict=True)
        _check_levels([x for x, size in zip(levels, self._sizes, strict=True) if size])
        self._parts: list | None = None

    def rebuilt(
        self, losses: Mapping[str, Loss], anchor: np.ndarray | None = None
    ) -> "PartitionedData":
        if losses == self.losses:
            return self
        other = copy(self)
        other._head = self._head.rebuilt(losses)
        other.losses, other._parts = other._head.losses, None
        if other._head.anchored:
            raise GVIError(
                "This loss takes its centre or its draws from the whole fit, which partitions "
                "cannot share. Use BetaLoss or GammaLoss on a likelihood of single numbers."
            )
        return other

    def sample(self, size: int, rng: np.random.Generator, insists: bool) -> LocalData | None:
        """Bring rows to the client to stand for all, if there are far more than ``size``.

        If it ``insists``, then fewer come whole.
        """
        total, dask = sum(self._sizes), import_extra("dask", "dask")
        is_few, size = total <= 3 * size, min(size, total)
        if (is_few and not insists) or size * len(self._source.frame.columns) > MAX_GATHERED:
            return None
        counts = rng.multivariate_hypergeometric(self._sizes, size, method="marginals")
        parts = [
            frame.take(np.sort(rng.choice(rows, count, replace=False)))
            for frame, rows, count in zip(
                self._source.frame.to_delayed(), self._sizes, counts, strict=True
            )
        ]
        client = self._source.client
        frame = client.compute(dask.delayed(pd.concat)(parts)).result()
        graph = ModelGraph(_build(self._source.build, frame))
        return LocalData(graph.scorable, self.losses, self._head.backend, scale=total / size)

    @property
    def without_gradient(self) -> list[str]:
        return self._head.without_gradient

    @property
    def calls(self) -> int:
        return self._head.calls * len(self._sizes)

    def variables_in_steps(self, name: str) -> list[str]:
        return self._head.variables_in_steps(name)

    def cost(self, subset: Subset) -> int:
        return self._head.cost({}) * sum(self._sizes) // min(sum(self._sizes), HEAD_ROWS)

    def total(
        self,
        thetas: np.ndarray,
        weights: Numbers,
        powers: Numbers,
        subset: Subset,
        gradient: Gradient,
    ) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = zip(
            *self._each("total", thetas, weights, powers, {}, gradient), strict=True
        )
        return np.sum(values, axis=0), np.sum(slopes, axis=0)

    def traces(
        self, centre: np.ndarray, deviations: np.ndarray, powers: Numbers
    ) -> dict[str, np.ndarray]:
        parts = self._each("traces", centre, deviations, powers)
        return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}

    def ignored(self, thetas: np.ndarray, subset: Subset) -> dict[str, np.ndarray]:
        parts, sizes = self._each("ignored", thetas, {}), [size for size in self._sizes if size]
        return {name: np.average([x[name] for x in parts], 0, sizes) for name in parts[0]}

    def mass_errors(self, theta: np.ndarray) -> dict[str, float]:
        parts = self._each("mass_errors", theta)
        return {name: float(np.max([part[name] for part in parts])) for name in parts[0]}

    def _each(self, method: str, *arguments: Any) -> list:
        client, dask = self._source.client, import_extra("dask", "dask")
        if self._parts is None:
            frames = zip(self._source.frame.to_delayed(), self._sizes, strict=True)
            options = dask.delayed((self.losses, self._head.backend), traverse=False)
            tasks = [dask.delayed(_load)(x, *self._recipe, options) for x, size in frames if size]
            self._parts = client.compute(tasks)
        call = _Call(method, arguments)
        return client.gather([client.submit(call, part, pure=False) for part in self._parts])


@dataclass(frozen=True)
class _Call:
    method: str
    arguments: tuple

    def __call__(self, partition: Partition) -> Any:
        with fit_settings():
            return getattr(partition.data, self.method)(*self.arguments)


def _build(build: Build, frame: pd.DataFrame) -> pm.Model:
    model = build(frame.copy())  # arrays that came over the wire may be unaligned for PyTensor
    if not isinstance(model, pm.Model):
        raise GVIError(f"build must return a pm.Model, got {type(model).__name__}.")
    return model


@fit_settings()
def _load(
    frame: pd.DataFrame,
    build: Build,
    reference: _Reference,
    options: tuple[Mapping[str, Loss], str],
) -> Partition:
    data = LocalData(_checked_graph(frame, build, reference).scorable, *options)
    _log_losses(data, reference)
    return Partition(data)


@fit_settings()
def _check(frame: pd.DataFrame, build: Build, reference: _Reference) -> tuple[int, Levels]:
    """Refuse a partition that is not one term of a sum over rows. Return its size and levels."""
    if len(frame) > 1:
        rows = frame.iloc[:: -(-len(frame) // CHECKED_ROWS)]
        losses = dict.fromkeys(reference.observed, LogLoss())
        whole, first, second = (
            _log_losses(
                LocalData(_checked_graph(x, build, reference).scorable, losses, "numpy"), reference
            )
            for x in (rows, rows.iloc[: len(rows) // 2], rows.iloc[len(rows) // 2 :])
        )
        differs = ~np.isclose(first + second, whole, rtol=1e-10, atol=1e-8).all(axis=1)
        if names := [name for name, x in zip(reference.observed, differs, strict=True) if x]:
            raise GVIError(
                f"The loss of {quoted(names)} on a partition is not the sum over its halves, so "
                "build does not treat each row by itself. It may standardise or number the levels "
                "from the rows that it is given: compute those once, outside build."
            )
    return len(frame), {
        n: list(x.cat.categories) for n, x in frame.select_dtypes("category").items()
    }


def _check_levels(levels: list[Levels]) -> None:
    if names := [name for name, x in levels[0].items() if any(y.get(name) != x for y in levels)]:
        raise GVIError(
            f"The partitions have different categories in {quoted(names)}, so their codes mean "
            "different things. Give the levels yourself, with "
            f"frame.astype({{{names[0]!r}: pd.CategoricalDtype(levels)}})."
        )


def _checked_graph(frame: pd.DataFrame, build: Build, reference: _Reference) -> ModelGraph:
    graph = ModelGraph(_build(build, frame))
    if graph.imputed or not set(reference.observed) <= {*graph.observations, *graph.potentials}:
        raise GVIError(
            f"Some partition has missing values in {quoted(reference.observed)}, or a model with "
            "other observed variables. Drop the incomplete rows first, with frame.dropna()."
        )
    variables = _Reference.variables_of(graph)
    if variables != reference.variables:
        odd = {
            x[0]
            for x in variables + reference.variables
            if (x in variables) != (x in reference.variables)
        }
        raise GVIError(
            f"The free variables {quoted(sorted(odd))} differ between partitions, in shape or "
            "coords. Fix the levels and sizes outside build, so that any rows give the same ones."
        )
    prior = prior_term(graph, reference.prior_names, "numpy").total(
        reference.thetas, gradient=False
    )[0]
    if not np.allclose(prior, reference.prior, rtol=1e-10, atol=1e-10):
        raise GVIError(
            "The prior differs between partitions, so build takes it from the rows that it is "
            "given. Compute such numbers once, outside build, and label any Potential that scores "
            "rows with potentials={name: 'data'}."
        )
    return graph


def _log_losses(data: LocalData, reference: _Reference) -> np.ndarray:
    """Return each variable's log loss at the reference's draws, or refuse if it is not finite."""
    terms = [data.terms[name] for name in reference.observed]
    logps = [term.scale * term.pointwise(["logp"], reference.thetas)[0] for term in terms]
    totals = -np.array([x.reshape(len(x), -1).sum(axis=1) for x in logps])
    if names := [
        name for name, x in zip(reference.observed, totals, strict=True) if not np.isfinite(x).all()
    ]:
        raise GVIError(
            f"The log density of {quoted(names)} is not finite on a partition. Look for NaN or "
            "infinity in the predictors, and for data outside the likelihood's support."
        )
    return totals
