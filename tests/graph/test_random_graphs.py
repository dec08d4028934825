"""Random graphs: the interpreter, its gradient and its row slices, against PyTensor's own."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.scan.utils import until

from pymc_gvi.graph.rows import RowSlicer
from pymc_gvi.numerics.execute.interpreter import CALLS_TO_SPECIALISE, Program

ROWS = 5
DATA = np.random.default_rng(0).normal(size=(ROWS, 3))


def indices(draw, length, size=None):
    entries = st.integers(-length, length - 1)
    return np.array(draw(st.lists(entries, min_size=size or 1, max_size=size or ROWS)))


def along(axis, index):
    return (slice(None),) * axis + (index,)


def a_slice(draw, length):
    return draw(st.slices(length).filter(lambda x: len(range(length)[x])))


def factor(x):
    return pt.linalg.cholesky(x @ x.T + pt.eye(x.shape[0]))


# Each takes a drawer, a matrix, its shape and an axis, and returns another matrix.
STEPS = {
    "gather": lambda d, x, n, a: x[along(a, indices(d, n[a]))],
    "rows by group": lambda d, x, n, a: x[indices(d, n[0], ROWS)],
    "pairs": lambda d, x, n, a: x[indices(d, n[0], ROWS)[:, None], indices(d, n[1])],
    "by value": lambda d, x, n, a: pt.take_along_axis(x, pt.argmax(x, a, keepdims=True), a),
    "slice": lambda d, x, n, a: x[along(a, a_slice(d, n[a]))],
    "entry": lambda d, x, n, a: x - pt.expand_dims(x[along(a, int(indices(d, n[a])[0]))], a),
    "mask": lambda d, x, n, a: x[along(a, np.arange(n[a]) % 2 == 0)],
    "mask by value": lambda d, x, n, a: x + x[x > 0.1].sum(),
    "slice by value": lambda d, x, n, a: x + x[pt.argmax(x[:, 0]) :].sum(axis=0),
    "add at": lambda d, x, n, a: x[along(a, indices(d, n[a]))].inc(x.mean()),
    "separated indices": lambda d, x, n, a: (x[:, :, None] * pt.cos(x)[:, None])[
        indices(d, n[0], ROWS), :, indices(d, n[1], ROWS)
    ],
    "infinite rows by group": lambda d, x, n, a: pt.exp(
        pt.zeros((2, n[1]))[indices(d, 2, n[0])].inc(
            pt.tanh(x) + np.where(np.eye(*n, k=a), -np.inf, 0)
        )
    ),
    "set": lambda d, x, n, a: x[along(a, a_slice(d, n[a]))].set(x[0, 0]),
    "broadcast": lambda d, x, n, a: pt.broadcast_to(x.sum(a, keepdims=True), n) * x,
    "outer": lambda d, x, n, a: (x[:, None] * pt.tanh(x)[None]).sum(axis=d(st.integers(0, 2))),
    "reduce": lambda d, x, n, a: (
        x - d(st.sampled_from([pt.mean, pt.logsumexp, pt.var]))(x, a, keepdims=True)
    ),
    "softmax": lambda d, x, n, a: pt.special.softmax(x, axis=a),
    "cumulative": lambda d, x, n, a: x.cumsum(a),
    "transpose": lambda d, x, n, a: x.T,
    "reshape": lambda d, x, n, a: x.reshape(n[::-1]),
    "repeat": lambda d, x, n, a: pt.repeat(x, 2, a),
    "join": lambda d, x, n, a: pt.concatenate([x, pt.sin(x)], a),
    "switch": lambda d, x, n, a: pt.switch(x > 0.1, pt.sigmoid(x), pt.softplus(-x)),
    "clip with crossed bounds": lambda d, x, n, a: pt.clip(x, pt.cos(3 * x), pt.sin(x)),
    "scan": lambda d, x, n, a: pytensor.scan(
        lambda row, last: pt.tanh(row + last), [x], [pt.zeros_like(x[0])], return_updates=False
    ),
    "scan that stops": lambda d, x, n, a: (
        x
        + pytensor.scan(
            lambda last: (last / 2, until(abs(last) < 0.1)),
            None,
            [pt.cos(x).sum()],
            n_steps=9,
            return_updates=False,
        )[-1]
    ),
    "data": lambda d, x, n, a: np.resize(DATA, (ROWS, n[0])) @ x,
    "product": lambda d, x, n, a: pt.tanh(x @ x.T if a else x.T @ x),
    "einsum": lambda d, x, n, a: pt.einsum("ij,kj->ik", x, np.resize(DATA, (2, n[1]))),
    "triangle": lambda d, x, n, a: pt.linalg.solve_triangular(factor(x), x, lower=True),
    "solve": lambda d, x, n, a: pt.linalg.solve(x @ x.T + pt.eye(n[0]), x),
    "diagonal": lambda d, x, n, a: pt.diag(pt.diagonal(factor(x))) @ x,
}


def reference(w, outputs):
    return pytensor.function([w], outputs, mode=pytensor.Mode("py", None), on_unused_input="ignore")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_values_gradients_and_row_slices(data):
    w = x = pt.tensor(shape=(3, 2), dtype="float64")
    # A batch may have as many draws as some axis has entries.
    count = data.draw(st.sampled_from([1, 2, 3, ROWS])) * (CALLS_TO_SPECIALISE + 2)
    draws, shape = np.random.default_rng(1).normal(size=(count, 3, 2)), (3, 2)
    for name in data.draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4)):
        x = STEPS[name](data.draw, x, shape, data.draw(st.integers(0, 1)))
        shape = reference(w, x)(draws[0]).shape
    outputs = [x, pt.grad(pt.sin(x).sum(), w, disconnected_inputs="ignore")]
    exact, program = reference(w, outputs), Program([w], outputs, [w])
    # The later calls run a simplified program, which must not have kept anything of the earlier.
    for batch in np.split(draws, CALLS_TO_SPECIALISE + 2):
        for found, expected in zip(
            program(batch), zip(*map(exact, batch), strict=True), strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)

    slicer = RowSlicer([x], {w: draws[0]})
    slicer.rows, rows = shape[0], indices(data.draw, shape[0]) % shape[0]
    sliced = slicer.slice(x)
    (found,) = Program([w, *slicer.columns], [sliced], [w])(draws[:2], *slicer.table().select(rows))
    expected = np.array([exact(draw)[0][rows] for draw in draws[:2]])
    np.testing.assert_allclose(np.broadcast_to(found, expected.shape), expected, atol=1e-10)
