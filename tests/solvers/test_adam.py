from itertools import islice

import numpy as np

from pymc_gvi.numerics.solvers.adam import Schedule, adam

SCHEDULE = Schedule(rate=0.1, final_rate=0.01, epoch=100, gain=1e-3)


def run(estimate, measure, start, schedule=SCHEDULE):
    def move(params, step):
        return {"x": params["x"] + step}

    start = {"x": np.array(start, dtype=float)}
    epochs = adam(lambda p: estimate(p["x"]), move, lambda p: measure(p["x"]), start, schedule)
    history = list(islice(epochs, 100))
    params, _, is_done = history[-1]
    return params["x"], is_done, len(history)


def bowl(centre, width=1.0):
    def value(x):
        return np.sum(((x - centre) / width) ** 2) / 2

    return lambda x: (value(x), (x - centre) / width**2), value


def test_minibatches_reach_the_least_squares_solution():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    y = X @ [1.0, -2.0, 3.0] + rng.normal(size=500)

    def estimate(x):
        rows = rng.integers(500, size=50)
        residuals = X[rows] @ x - y[rows]
        return residuals @ residuals * 5, X[rows].T @ residuals * 10

    x, is_done, _ = run(estimate, lambda x: np.sum((X @ x - y) ** 2) / 2, [0, 0, 0])

    assert is_done
    np.testing.assert_allclose(x, np.linalg.lstsq(X, y)[0], atol=500**-0.5)


def test_an_accelerating_schedule_travels_far():
    schedule = Schedule(rate=0.2, final_rate=0.01, epoch=50, gain=0.05, accelerates=True)

    x, is_done, _ = run(*bowl(1e4), [0], schedule)

    assert is_done
    np.testing.assert_allclose(x, 1e4, atol=0.1)


def test_a_step_outside_the_support_is_taken_back():
    def value(x):
        return x[0] - 0.05 * np.log(x[0]) if x[0] > 0 else np.inf

    x, is_done, _ = run(lambda x: (value(x), 1 - 0.05 / x), value, [2])

    assert is_done
    np.testing.assert_allclose(x, 0.05, rtol=0.1)


def test_an_objective_with_no_minimum_is_never_done():
    _, is_done, epochs = run(lambda x: (x[0], np.ones(1)), lambda x: x[0], [0])

    assert not is_done and epochs == 100


def test_an_objective_that_is_never_finite_ends_without_converging():
    _, is_done, epochs = run(lambda x: (np.inf, np.zeros(1)), lambda x: np.inf, [0])

    assert not is_done and epochs < 100


def test_an_epoch_that_diverges_is_taken_back():
    def value(x):
        return 1e6 if abs(x[0]) > 0.05 else (x[0] - 0.01) ** 2 / 1e-6

    def estimate(x):
        return value(x), (x - 0.01) * (abs(x[0]) <= 0.05)

    x, is_done, _ = run(estimate, value, [0])

    assert is_done
    np.testing.assert_allclose(x, 0.01, atol=1e-3)
