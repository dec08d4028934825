import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymc_gvi.solvers.hamiltonian import Chains
from pymc_gvi.solvers.metric import Metric

COV = np.array([[100, 9.9, 0], [9.9, 1, 0], [0, 0, 0.01]])


def run(energy, slope, size, has_force=True, transitions=200, **options):
    rng = np.random.default_rng(0)

    def potential(x):
        return energy(x), slope(x) if has_force else x, x

    force = slope if has_force else None
    chains = Chains(potential, force, rng.standard_normal((64, size)), rng, **options)
    for window in (10, 20, 40):
        list(chains.tune(window))
    list(chains.tune(10, learns_metric=False))
    draws = [(chains.transition(), chains.state.draws)[1] for _ in range(transitions)]
    return np.vstack(draws), chains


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
    draws, _ = run(lambda x: x[:, 0] ** 2 / 2, lambda x: x, 1, is_allowed=lambda x: x[:, 0] > 0)
    assert draws.min() > 0
    assert draws.mean() == pytest.approx(stats.halfnorm.mean(), abs=0.03)


def test_the_metric_whitens_though_the_draws_are_too_narrow():
    points = np.random.default_rng(0).multivariate_normal(np.zeros(3), COV / 9, 5000)
    root = Metric.fitted(points, points @ np.linalg.inv(COV)).push(np.eye(3))
    # The covariance has a condition number of 10,000.
    assert np.linalg.cond(root @ np.linalg.inv(COV) @ root.T) < 2.5
