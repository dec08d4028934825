from itertools import islice

import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize

from pymc_gvi.numerics.solvers.lbfgs import lbfgs


def solve(evaluate, start, move=np.add, **options):
    return list(islice(lbfgs(evaluate, move, np.array(start, float), 1e-6, **options), 500))


def test_rosenbrocks_valley_is_followed_to_its_end():
    iterates = solve(lambda x: (1e4 * optimize.rosen(x), 1e4 * optimize.rosen_der(x)), [-1.2, 1])
    assert_allclose(iterates[-1][0], 1, atol=1e-5)
    assert len(iterates) < 100


def test_steps_grow_to_reach_a_far_optimum():
    iterates = solve(lambda x: ((x - 1e8) @ (x - 1e8) / 2, x - 1e8), [0, 0])
    assert_allclose(iterates[-1][0], 1e8, atol=1e-4)
    assert len(iterates) < 30


def test_steps_go_through_move():
    """x - 3 log(x) is least at 3. Steps multiply x, so none leaves its domain."""
    iterates = solve(lambda x: (x[0] - 3 * np.log(x[0]), x - 3), [1e-3], lambda x, s: x * np.exp(s))
    assert_allclose(iterates[-1][0], 3, rtol=1e-5)


def test_a_step_into_an_infinite_region_is_shortened():
    def barrier(x):
        return (20 * x[0] - np.log(x[0]) if x[0] > 0 else np.inf), 20 - 1 / x

    assert_allclose(solve(barrier, [0.9])[-1][0], 0.05, rtol=1e-4)


def test_a_gradient_that_is_not_exact_is_trusted_over_the_values():
    iterates = solve(lambda x: ((x[0] - 0.1) ** 2 / 2, x), [3], is_exact=False)
    assert_allclose(iterates[-1][0], 0, atol=1e-5)


def test_an_infinite_start_is_reported():
    assert [x[1:] for x in solve(lambda x: (np.inf, x), [1])] == [(np.inf, np.inf)]
