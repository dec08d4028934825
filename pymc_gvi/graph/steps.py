"""PyMC's time series as one distribution for each step, given the steps before it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import timeseries
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph import Op, Variable

#: The innovations of a random walk that can be moved, with the place of their location.
_LOCATIONS = {
    pm.Normal.rv_type: 0,
    pm.StudentT.rv_type: 1,
    pm.Cauchy.rv_type: 0,
    pm.Laplace.rv_type: 0,
    pm.Logistic.rv_type: 0,
    pm.MvNormal.rv_type: 0,
    pm.MvStudentT.rv_type: 1,
}


class Series(ABC):
    """A time series, from the Op and the inputs of its random variable.

    Attributes
    ----------
    start, order
        The distribution of the first steps, and how many it covers.
    axis
        The axis of time, counted from the end.
    """

    start: Variable
    order, axis = 1, -1
    #: Whether a step given its past is a distribution that PyMC has.
    has_steps = True

    def __init__(self, op: Op, inputs: Sequence[Variable]) -> None:
        self.op, self.inputs = op, list(inputs)

    @abstractmethod
    def given_past(self, data: np.ndarray) -> Variable:
        """Return every step given the ``data`` before it. The first ``order`` are placeholders."""

    @abstractmethod
    def after(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        """Return random steps that follow ``past``, whose leading axes have the shape ``batch``."""

    def stepwise(self, value: Variable, data: np.ndarray) -> tuple[Variable, Variable, np.ndarray]:
        """Return the steps, their log densities, and which of them come from ``start``."""
        steps = self.given_past(data)
        is_first = np.arange(data.shape[self.axis]) < self.order
        is_first = np.broadcast_to(is_first, data.shape[: data.ndim + self.axis + 1])
        return steps, pt.switch(is_first, self._start_logp(data), pm.logp(steps, value)), is_first

    def fresh(self, batch: tuple[int, ...], length: int) -> Variable:
        """Return a whole random series."""
        return self.extended(self._first(batch), batch, length - self.order)

    def extended(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        return pt.concatenate([past, self.after(past, batch, steps)], self.axis) if steps else past

    def _first(self, batch: tuple[int, ...]) -> Variable:
        return pt.expand_dims(change_dist_size(self.start, batch), self.axis)

    def _start_logp(self, data: np.ndarray) -> Variable:
        """Return an equal share of the first steps' log density, for each of them."""
        return pm.logp(self.start, data.take(0, self.axis))[..., None]


class _Walk(Series):
    def __init__(self, op: Op, inputs: Sequence[Variable]) -> None:
        super().__init__(op, inputs)
        self.start, self._innovation = inputs[:2]
        self.axis = -1 - self._innovation.owner.op.ndim_supp
        self.has_steps = type(self._innovation.owner.op) in _LOCATIONS

    def given_past(self, data: np.ndarray) -> Variable:
        node = self._innovation.owner
        op, time = node.op, data.ndim + self.axis
        values, before = [], np.arange(data.shape[self.axis]) - 1
        for given, own in zip(op.dist_params(node), op.ndims_params, strict=True):
            x = pt.atleast_Nd(given, n=time + 1 + own)
            # A parameter may differ by step, and no step leads to the first value.
            x = x if x.type.broadcastable[0] else x[pt.clip(before, 0, x.shape[0] - 1)]
            values.append(pt.moveaxis(x, 0, time))
        values[_LOCATIONS[type(op)]] += _lagged(data, 1, self.axis)
        if isinstance(op, pm.SymbolicRandomVariable):
            return op.rv_op(*values)
        return op.make_node(node.inputs[0], None, *values).default_output()

    def after(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        moves = pt.moveaxis(change_dist_size(self._innovation, (steps, *batch)), 0, self.axis)
        return pt.take(past, [-1], self.axis) + moves.cumsum(self.axis)

    def _first(self, batch: tuple[int, ...]) -> Variable:
        return pt.moveaxis(change_dist_size(self.start, (1, *batch)), 0, self.axis)

    def _start_logp(self, data: np.ndarray) -> Variable:
        return pm.logp(self.start, data.take(0, self.axis)[None])[0][..., None]


class _Autoregression(Series):
    def __init__(self, op: Op, inputs: Sequence[Variable]) -> None:
        super().__init__(op, inputs)
        self.start, self.order = inputs[2], op.ar_order

    def given_past(self, data: np.ndarray) -> Variable:
        rho, sigma = self.inputs[:2]
        lags = [_lagged(data, lag) for lag in range(1, self.order + 1)]
        design = np.stack([np.ones(data.shape)] * self.op.constant_term + lags, axis=-1)
        mean = pt.dot(design, rho) if rho.ndim == 1 else (design * rho[..., None, :]).sum(axis=-1)
        return pm.Normal.dist(mean, sigma[..., None])

    def after(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        rho, sigma = self.inputs[:2]
        shocks = _noise(steps, batch) * sigma + (rho[..., 0] if self.op.constant_term else 0)

        def advance(shock: Variable, latest: Variable, slopes: Variable) -> Variable:
            new = (latest * slopes).sum(axis=-1) + shock
            return pt.concatenate([new[..., None], latest[..., :-1]], axis=-1)

        latest = _shaped(past[..., ::-1][..., : self.order], (*batch, self.order))
        windows = _scan(advance, shocks, latest, [rho[..., -self.order :]])
        return pt.moveaxis(windows[..., 0], 0, -1)

    def _first(self, batch: tuple[int, ...]) -> Variable:
        return change_dist_size(self.start, batch + (self.order,) * self._is_elementwise)

    def _start_logp(self, data: np.ndarray) -> Variable:
        logp = pm.logp(self.start, data[..., : self.order])
        return (logp.sum(axis=-1) if self._is_elementwise else logp)[..., None] / self.order

    @property
    def _is_elementwise(self) -> bool:
        return not self.start.owner.op.ndim_supp


class _Garch(Series):
    def __init__(self, op: Op, inputs: Sequence[Variable]) -> None:
        super().__init__(op, inputs)
        self.start = inputs[4]

    def given_past(self, data: np.ndarray) -> Variable:
        first, later = self._variances(pt.as_tensor(data[..., :-1]), data.shape[:-1])
        return pm.Normal.dist(0.0, pt.moveaxis(pt.concatenate([first[None], later]), 0, -1) ** 0.5)

    def stepwise(self, value: Variable, data: np.ndarray) -> tuple[Variable, Variable, np.ndarray]:
        steps = self.given_past(data)
        return steps, pm.logp(steps, value), np.zeros(data.shape, dtype=bool)

    def after(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        noise, first = _noise(steps, batch), _shaped(self._variances(past, batch)[1][-1], batch)
        omega, alpha, beta = self.inputs[:3]
        later = _scan(lambda x, v, w: w + x * v, alpha * noise**2 + beta, first, [omega])
        return pt.moveaxis(noise * pt.concatenate([first[None], later[:-1]]) ** 0.5, 0, -1)

    def _variances(self, past: Variable, batch: tuple[int, ...]) -> tuple[Variable, Variable]:
        """Return the variance of the first step, and of the step after each of ``past``."""
        omega, alpha, beta, volatility = self.inputs[:4]
        first, shocks = _shaped(volatility**2, batch), omega + alpha * pt.moveaxis(past, -1, 0) ** 2
        return first, _scan(lambda shock, v, b: shock + b * v, shocks, first, [beta])


class _EulerMaruyama(Series):
    def __init__(self, op: Op, inputs: Sequence[Variable]) -> None:
        super().__init__(op, inputs)
        self.start, self._parameters = inputs[0], list(inputs[2:-1])

    def given_past(self, data: np.ndarray) -> Variable:
        before = pt.as_tensor(_lagged(data, 1))
        return pm.Normal.dist(*self._moments(before, *(x[..., None] for x in self._parameters)))

    def after(self, past: Variable, batch: tuple[int, ...], steps: int) -> Variable:
        def advance(noise: Variable, before: Variable, *values: Variable) -> Variable:
            mean, sd = self._moments(before, *values)
            return mean + sd * noise

        first = _shaped(past[..., -1], batch)
        return pt.moveaxis(_scan(advance, _noise(steps, batch), first, self._parameters), 0, -1)

    def _moments(self, before: Variable, *values: Variable) -> tuple[Variable, Variable]:
        drift, diffusion = self.op.sde_fn(before, *values)
        return before + self.op.dt * drift, pt.sqrt(self.op.dt) * diffusion


_KINDS: dict[type, type[Series]] = {
    timeseries.RandomWalkRV: _Walk,
    timeseries.AutoRegressiveRV: _Autoregression,
    timeseries.GARCH11RV: _Garch,
    timeseries.EulerMaruyamaRV: _EulerMaruyama,
}


def as_series(rv: Variable, inputs: Sequence[Variable] | None = None) -> Series | None:
    """Return the series that a random variable is, on other ``inputs`` if they are given."""
    kind = _KINDS.get(type(rv.owner.op))
    return kind(rv.owner.op, inputs or rv.owner.inputs) if kind else None


def _lagged(data: np.ndarray, lag: int, axis: int = -1) -> np.ndarray:
    return data.take(np.maximum(np.arange(data.shape[axis]) - lag, 0), axis)


def _noise(steps: int, batch: tuple[int, ...]) -> Variable:
    return pm.Normal.dist(shape=(steps, *batch))


def _shaped(x: Variable, shape: tuple[int, ...]) -> Variable:
    return pt.specify_shape(x + np.zeros(shape), shape)


def _scan(advance: object, sequence: Variable, first: Variable, fixed: list[Variable]) -> Variable:
    return pytensor.scan(advance, [sequence], [first], fixed, return_updates=False)
