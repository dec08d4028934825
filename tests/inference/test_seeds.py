"""The main kinds of fit, on several seeds for both the data and the solver."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", range(1, 6))]


def assert_matches(draws, grid, log_density):
    mass = special.softmax(log_density)
    sd = np.sqrt(np.cov(grid, aweights=mass, ddof=0))
    assert abs(draws.mean() - mass @ grid) < 0.2 * sd
    assert abs(np.log(draws.std() / sd)) < 0.2


def test_regression(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(5, [1, 10, 100], (30, 3)), rng.normal(size=30)
    model = gvi.models.linear_regression(X, y, sigma=1, mean=0, cov=4)
    draws = gvi.sample(model=model, random_seed=seed).posterior["theta"].values.reshape(-1, 3)
    cov = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    np.testing.assert_allclose((draws.mean(0) - cov @ X.T @ y) / draws.std(0), 0, atol=0.07)
    np.testing.assert_allclose(draws.std(0), np.diag(cov) ** 0.5, rtol=0.05)


def test_robust_mean(seed):
    y = np.random.default_rng(seed).normal(size=40) + 20 * (np.arange(40) < 5)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 10), 1, observed=y)
        idata = gvi.sample(loss=gvi.BetaLoss(1.5, weight=2), random_seed=seed)
    grid = np.linspace(-3, 3, 2000)
    gain = 2 * (stats.norm(grid[:, None]).pdf(y) ** 0.5 / 0.5).sum(axis=1)
    assert_matches(idata.posterior["mu"], grid, gain + stats.norm(0, 10).logpdf(grid))


@pytest.mark.parametrize("centred", [True, False])
def test_hierarchy(seed, centred):
    y = np.random.default_rng(seed).normal(0, 1.5, 12)
    with pm.Model():
        tau = pm.HalfNormal("tau", 2)
        a = pm.Normal("a", 0, tau, shape=12) if centred else tau * pm.Normal("z", shape=12)
        pm.Normal("y", a, 1, observed=y)
        idata = gvi.sample(random_seed=seed)
    grid = np.arange(0.5, 1000) * 0.008
    logp = stats.norm(0, np.hypot(1, grid[:, None])).logpdf(y).sum(axis=1)
    assert_matches(idata.posterior["tau"], grid, logp + stats.halfnorm(0, 2).logpdf(grid))


def test_counts(seed):
    y = np.random.default_rng(seed).poisson(0.7, 4)
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=y)
        idata = gvi.sample(random_seed=seed)
    grid = np.arange(0.5, 2000) * 0.005
    assert_matches(idata.posterior["rate"], grid, stats.gamma(1 + y.sum(), scale=0.2).logpdf(grid))
