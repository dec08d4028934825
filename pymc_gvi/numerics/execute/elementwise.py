"""NumPy functions for PyTensor's elementwise Ops."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy.special
from pytensor.graph import Apply

from pymc_gvi.compat import SCALAR_FUNCTIONS

Kernel = Callable[..., Any]


def _softplus(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    if x.size < 1000:
        return np.maximum(x, 0.0) + np.log1p(small)
    # log1p is slow. A log, plus what rounding took from its argument, is as exact.
    rounded = 1 + small
    small -= rounded - 1
    small += np.log(rounded, out=rounded)
    return np.maximum(x, 0.0) + small


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result = np.negative(x, out=np.empty(x.shape))
    np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def _log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # Where the bounds cross, PyTensor tests the lower one first and NumPy the upper one.
    clipped = np.minimum(np.maximum(x, low), high)
    return np.where(x < low, low, clipped) if np.any(low > high) else clipped


def _fill(model: np.ndarray, value: np.ndarray) -> np.ndarray:
    if model.shape == value.shape:
        return value
    return np.broadcast_to(value, np.broadcast(model, value).shape)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    # NumPy takes its short cuts for squares and roots only when the exponent is a scalar.
    if exponent.size == 1 and exponent.ndim <= base.ndim:
        if (power := exponent.item()) in (3, 4, -2):
            square = np.square(base)
            return 1 / square if power < 0 else square * (base if power == 3 else square)
        return base if power == 1 else base**power
    return np.power(base, exponent)


def _switch(condition: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    # Most switches guard a support, and go one way for every element.
    true = np.count_nonzero(condition)
    if true in (0, condition.size):
        chosen = yes if true else no
        if chosen.shape == np.broadcast(condition, yes, no).shape:
            return chosen
    return np.where(condition, yes, no)


def _smallest_first(ufunc: np.ufunc) -> Kernel:
    return lambda *terms: reduce(ufunc, sorted(terms, key=np.size))


_FUNCTIONS: dict[type, Kernel] = {
    ps.Add: _smallest_first(np.add),
    ps.Mul: _smallest_first(np.multiply),
    ps.Cast: lambda x: x,
    ps.Identity: lambda x: x,
    ps.Clip: _clip,
    ps.Log1mexp: _log1mexp,
    ps.Pow: _power,
    ps.Second: _fill,
    ps.Sigmoid: _sigmoid,
    ps.Softplus: _softplus,
    ps.Switch: _switch,
    ps.TriGamma: lambda x: scipy.special.zeta(2, x),
    **SCALAR_FUNCTIONS,
}


def _zero_times_anything(*factors: np.ndarray) -> np.ndarray:
    has_zero = reduce(np.logical_or, [factor == 0 for factor in factors])
    return np.where(has_zero, 0, reduce(np.multiply, factors))


#: For gradients in which a zero, from the unused branch of a switch, meets an infinite slope.
_ZERO_WINS: dict[type, Kernel] = {
    ps.Mul: _zero_times_anything,
    ps.TrueDiv: lambda x, y: np.where(x == 0, 0.0, x / y),
}


def working_dtype(dtype: str) -> np.dtype:
    """Every float is held in double precision, whatever the graph declares."""
    return np.dtype("float64" if dtype.startswith("float") else dtype)


def library_function(scalar_op: Any) -> Kernel | None:
    """Return the NumPy or SciPy function that PyTensor names for a scalar Op, if any."""
    spec = getattr(scalar_op, "nfunc_spec", None)
    if spec is None:
        return None
    module, _, name = spec[0].rpartition(".")
    return getattr(scipy.special if module == "scipy.special" else np, name, None)


def elementwise(node: Apply, zero_wins: bool = False) -> Kernel | None:
    """Return a function of whole arrays for an ``Elemwise`` node, or None if there is none."""
    kind = type(node.op.scalar_op)
    function = _FUNCTIONS.get(kind) or library_function(node.op.scalar_op)
    if function is None or len(node.outputs) > 1:
        return None
    if kind in (ps.Add, ps.Mul) and len(node.inputs) == 2:
        function = library_function(node.op.scalar_op)
        assert function is not None
    if zero_wins:
        function = _ZERO_WINS.get(kind, function)

    dtype = working_dtype(node.outputs[0].dtype)
    is_comparison = dtype.kind == "b" and kind is not ps.Cast
    needs_cast = [not is_comparison and working_dtype(x.dtype) != dtype for x in node.inputs]
    if any(x.dtype.startswith("complex") for x in node.inputs) and kind is not ps.Cast:
        # The functions of this file assume real numbers, and a modulus needs the complex one.
        return library_function(node.op.scalar_op) if len(node.inputs) < 3 else None
    if kind in (ps.Switch, ps.Second):
        needs_cast[0] = False
    if not any(needs_cast):
        return function
    return lambda *values: function(
        *(x.astype(dtype) if cast else x for x, cast in zip(values, needs_cast, strict=True))
    )
