import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_gvi.numerics.solvers.gaussian import Gaussian, Pattern
from pymc_gvi.numerics.solvers.newton import newton

ARROW = Pattern.of([4], [np.array([0, 2]), np.array([1]), np.array([3])])


def solve(energy, pattern, draws=64, sd=1.0):
    start = Gaussian.independent(pattern, np.zeros(len(pattern.places)), sd)
    return list(newton(energy, start, pattern.noise(np.random.default_rng(0), draws), 1e-6))


@pytest.mark.parametrize("pattern", [Pattern.dense(5), ARROW], ids=["dense", "arrowhead"])
@pytest.mark.parametrize("units", [np.ones(5), np.geomspace(1e-3, 1e3, 5)], ids=["plain", "odd"])
def test_a_gaussian_is_found_exactly_in_a_few_steps(pattern, units):
    precision = 3 * np.eye(5)
    precision[4, :4] = precision[:4, 4] = precision[0, 2] = precision[2, 0] = 1
    precision, mean = precision / np.outer(units, units), 10 * units

    def energy(x):
        return ((x - mean) @ precision * (x - mean)).sum(axis=1) / 2, (x - mean) @ precision

    iterates = solve(energy, pattern)
    root = iterates[-1].q.scale(np.eye(len(pattern.order)))
    assert len(iterates) < 10
    assert_allclose(iterates[-1].q.mean, mean, rtol=1e-6)
    assert_allclose(root.T @ root, np.linalg.inv(precision), rtol=1e-5)


def test_the_best_gaussian_for_a_log_gamma_has_its_closed_form():
    """For the energy exp(x) - a x, the variance is 1 / a and the mean log(a) - 1 / 2a."""
    iterates = solve(lambda x: ((np.exp(x) - 4 * x)[:, 0], np.exp(x) - 4), Pattern.dense(1), 4096)
    assert_allclose([iterates[-1].q.mean, iterates[-1].q.sd], [[np.log(4) - 1 / 8], [0.5]], 1e-3)
    assert np.all(np.diff([x.value for x in iterates]) < 1e-3)


def test_a_start_outside_the_support_is_reported_and_not_moved():
    (only,) = solve(lambda x: (np.full(len(x), np.inf), x), Pattern.dense(2))
    assert only.value == only.error == np.inf
