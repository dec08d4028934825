import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymc_gvi.numerics.solvers.hamiltonian import Chains
from pymc_gvi.numerics.solvers.metric import Metric

COV = np.array([[100, 9.9, 0], [9.9, 1, 0], [0, 0, 0.01]])


def run(energy, slope, size, has_force=True, transitions=200, **options):
    rng = np.random.default_rng(0)

    def potential(x):
        return energy(x), slope(x), x

    points = rng.standard_normal((64, size))
    metric = Metric.fitted(points, slope(points))
    chains = Chains(potential, slope if has_force else None, points, metric, rng, **options)
    for window in (10, 20, 40):
        seen = np.vstack([chains.state.points for _ in chains.tune(window)])
        chains.metric = Metric.fitted(seen, slope(seen))
    list(chains.tune(10))
    draws = [(chains.transition(), chains.state.draws)[1] for _ in range(transitions)]
    return np.vstack(draws), chains


@pytest.mark.parametrize("step_size", [0.4, 1.0, np.pi / 2])
@pytest.mark.parametrize("force", [np.tanh, np.sin, None], ids=["right", "wrong", "none"])
def test_every_kind_of_path_leaves_a_known_distribution_as_it_is(force, step_size):
    """The draws begin exact, so any fault of a move shows as a change."""
    rng = np.random.default_rng(0)
    points = stats.hypsecant.rvs(size=(40_000, 2), random_state=rng)
    metric = Metric(np.array([0.3, 0]), np.array([1, 2]), np.array([[1, 0.3], [0.3, 1]]), None)
    chains = Chains(
        lambda x: (np.log(np.cosh(x)).sum(axis=1), np.tanh(x), x), force, points, metric, rng
    )
    chains.step_size = step_size
    assert np.mean([chains.transition()["accepted"] for _ in range(8)]) > 0.2
    assert min(stats.kstest(x, stats.hypsecant.cdf).pvalue for x in chains.state.draws.T) > 1e-3


def test_a_stretched_gaussian_is_learnt_and_then_crossed_in_a_few_steps():
    precision = np.linalg.inv(COV)
    draws, chains = run(lambda x: (x @ precision * x).sum(1) / 2, lambda x: x @ precision, 3)
    whitened = np.linalg.solve(np.linalg.cholesky(COV), draws.T)
    assert_allclose(np.cov(whitened), np.eye(3), atol=0.06)
    assert chains.transition()["n_steps"].max() < 8


@pytest.mark.parametrize("has_force", [True, False])
def test_a_skewed_distribution_gets_its_quantiles(has_force):
    draws, _ = run(lambda x: (np.exp(x) - x)[:, 0], lambda x: np.exp(x) - 1, 1, has_force, 600)
    levels = np.array([0.05, 0.5, 0.95])
    assert_allclose(stats.expon.cdf(np.exp(np.quantile(draws, levels))), levels, atol=0.012)


def test_the_chains_keep_to_the_allowed_region():
    draws, _ = run(
        lambda x: x[:, 0] ** 2 / 2, lambda x: x, 1, True, 2000, is_allowed=lambda x: x[:, 0] > 0
    )
    assert draws.min() > 0
    assert draws.mean() == pytest.approx(stats.halfnorm.mean(), abs=0.03)


def test_the_metric_whitens_though_the_draws_are_too_narrow():
    points = np.random.default_rng(0).multivariate_normal(np.zeros(3), COV / 9, 5000)
    root = Metric.fitted(points, points @ np.linalg.inv(COV)).pull(np.eye(3))
    # The covariance has a condition number of 10,000.
    assert np.linalg.cond(root.T @ np.linalg.inv(COV) @ root) < 2.5


def test_a_large_metric_finds_a_long_direction_that_lies_along_no_axis():
    rng = np.random.default_rng(0)
    axis = np.r_[np.zeros(100), np.ones(400)] / 20
    points = rng.normal(size=(2000, 500)) + 30 * rng.normal(size=(2000, 1)) * axis
    metric = Metric.fitted(points, points - 900 / 901 * np.outer(points @ axis, axis))
    assert np.linalg.svdvals(metric.units(points))[0] / np.sqrt(2000) < 3
