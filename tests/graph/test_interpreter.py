"""The batched interpreter and the row slicer, against PyTensor's own Python mode."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_gvi.graph.rows import RowSlicer
from pymc_gvi.numerics.execute.interpreter import CALLS_TO_SPECIALISE, Program
from pymc_gvi.numerics.execute.rewrites import stabilise

RNG = np.random.default_rng(0)
X, INDEX = RNG.normal(size=(7, 4)), np.array([0, 2, 2, 1, 0, 2, 1])


def covariance(w):
    return w.T @ w + np.eye(4)


scan = partial(pytensor.scan, return_updates=False)

# Each maps a (3, 4) matrix to something with seven rows.
GRAPHS = {
    "products": lambda w: pt.tanh(X @ w.T) @ w[:, 0] + pt.dot(X, w[1]),
    "batched product": lambda w: (X[:, None, :] @ w[INDEX][:, :, None])[:, 0, 0],
    "gather": lambda w: (w[INDEX] * X).sum(axis=1) + w[INDEX, 1] + w[INDEX, INDEX],
    "gather columns": lambda w: w[:, INDEX].T,
    "gather by value": lambda w: w[pt.argmax(X @ w.T, axis=1), 0],
    "along an axis": lambda w: pt.take_along_axis(X @ w.T, pt.constant(INDEX[:, None]), axis=1),
    "mask": lambda w: X[:, 0] * w[np.array([True, False, True])].sum(),
    "scatter": lambda w: pt.inc_subtensor(pt.zeros((7, 4))[INDEX[:3]], w),
    "set": lambda w: pt.set_subtensor((X * w[0])[:, 1:3], w[1, 0]),
    "softmax": lambda w: pt.special.softmax(X @ w.T, axis=-1),
    "softmax over rows": lambda w: pt.special.log_softmax(X @ w.T, axis=0),
    "logsumexp": lambda w: pt.logsumexp(X @ w.T, axis=1),
    "sum over rows": lambda w: X @ w[0] - (X @ w[1]).mean(),
    "cumulative": lambda w: pt.cumsum(X * w[0], axis=1) + pt.cumsum(X * w[1], axis=0),
    "join": lambda w: pt.concatenate([X * w[0], X, pt.ones((7, 1)) * w[2, 2]], axis=1),
    "join rows": lambda w: pt.concatenate([w[0], w[:, 0]]),
    "lag": lambda w: pt.roll(X @ w[0], 1) + (X @ w[1])[::-1],
    "reshape": lambda w: (X * w[0]).reshape((7, 2, 2)) + (X * w[1]).T.reshape((7, 2, 2)),
    "solve": lambda w: (
        pt.linalg.solve_triangular(pt.linalg.cholesky(covariance(w)), X.T, lower=True).T
    ),
    "no kernel": lambda w: pt.linalg.solve(covariance(w), X.T).T * pt.linalg.det(covariance(w)),
    "diagonal": lambda w: X @ pt.diag(pt.diagonal(covariance(w))),
    "special": lambda w: (
        pt.softplus(X @ w[0]) + pt.log1mexp(-pt.exp(X @ w[1])) + pt.gammaln(INDEX + w[0, 0] ** 2)
    ),
    "switch": lambda w: pt.switch(X @ w[0] > 0, INDEX, pt.clip(X @ w[1], -1, 1)) ** 2,
    "scan": lambda w: scan(lambda x, last, w: pt.tanh(w.T @ (w @ last)) + x, [X], [w[0]], [w]),
    "scan with lags": lambda w: scan(
        lambda x, second, first, a: (a * first - 0.3 * second + pt.exp(a) * x.sum(), first * x),
        [X * w[1]],
        [{"initial": w[0, :2], "taps": [-2, -1]}, None],
        [w[2, 0]],
    )[1],
    "scan of data": lambda w: scan(lambda x, row: x * row.sum() + row.shape[0], [X], None, [w[0]]),
    "sort": lambda w: pt.sort(X @ w.T, axis=1).max(axis=1),
}


@pytest.fixture(params=GRAPHS)
def case(request):
    w = pt.tensor("w", shape=(3, 4), dtype="float64")
    out = GRAPHS[request.param](w)
    gradient = pt.grad(pt.sin(out).sum(), w)
    oracle = pytensor.function([w], [out, gradient], mode=pytensor.Mode("py", "fast_compile"))
    draws = np.random.default_rng(1).normal(size=(5, 3, 4))
    return w, [out, gradient], draws, [np.array(x) for x in zip(*map(oracle, draws), strict=True)]


def test_batched_values_and_gradients(case):
    w, outputs, draws, expected = case
    program = Program([w], outputs, [w])
    # The program is simplified after some calls, which must not tie it to the values that it saw.
    for earlier in np.random.default_rng(2).normal(size=(CALLS_TO_SPECIALISE + 1, *draws.shape)):
        program(earlier)
    for results in (Program([w], outputs, [w])(draws), program(draws)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("rows", [slice(2, 5), np.array([6, 0, 0]), slice(3, 4)], ids=str)
def test_any_rows_equal_those_of_the_whole(case, rows):
    w, outputs, draws, expected = case
    (out,) = stabilise(outputs[:1])
    slicer = RowSlicer([out], {w: draws[0]})
    slicer.rows = 7
    sliced = slicer.slice(out)
    (actual,) = Program([w, *slicer.columns], [sliced], [w])(draws, *slicer.table().select(rows))
    np.testing.assert_allclose(actual, expected[0][:, rows], rtol=1e-6, atol=1e-9)
