"""Posteriors that are slow or misleading unless they are met in the right way."""

import gc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.inference.draw import tails

QUIET = {"random_seed": 0, "progressbar": False}


def test_two_humps_do_not_pass_as_one_gaussian():
    with pm.Model():
        pm.NormalMixture("x", w=[0.6, 0.4], mu=[0.0, 2.0], sigma=0.5)
        draws = gvi.sample(**QUIET).posterior["x"]
    exact = np.diff(stats.norm.cdf([[0.75], [1.25]], [0, 2], 0.5) @ [0.6, 0.4])[0]
    assert (abs(draws - 1) < 0.25).mean() == pytest.approx(exact, abs=0.02)


def test_a_bend_makes_the_log_of_a_vague_gamma_normal():
    oracle, scores = stats.loggamma(0.02), np.linspace(-2, 2, 9)
    bend = tails.fitted_bend(oracle.rvs((4000, 1), random_state=0))
    assert_allclose(
        tails.unbent(oracle.ppf(special.ndtr(scores))[:, None], bend)[:, 0], scores, atol=0.1
    )


@pytest.mark.slow
def test_vague_gamma_rates_match_their_conjugate_posterior():
    counts = np.array([0, 0, 3, 0, 1, 0, 0, 2])
    with pm.Model():
        pm.Poisson("y", 10 * pm.Gamma("rate", 0.02, 0.01, shape=8), observed=counts)
        draws = gvi.sample(**QUIET).posterior["rate"].to_numpy()
    levels = stats.gamma(counts + 0.02, scale=1 / 10.01).cdf(
        np.quantile(draws, [0.1, 0.5, 0.9], (0, 1))
    )
    assert_allclose(levels.T, np.tile([0.1, 0.5, 0.9], (8, 1)), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("reparameterize", [True, False])
def test_a_latent_gp_matches_its_marginal_likelihood(reparameterize):
    x, grid = np.linspace(0, 6, 20), np.linspace(0.2, 4, 400)
    y = 2 * np.sin(x) + np.random.default_rng(0).normal(0, 0.2, 20)
    with pm.Model():
        kernel = 4 * pm.gp.cov.ExpQuad(1, pm.LogNormal("length", 0, 0.5))
        curve = pm.gp.Latent(cov_func=kernel).prior(
            "f", X=x[:, None], reparameterize=reparameterize
        )
        pm.Normal("y", curve, 0.2, observed=y)
        idata = gvi.sample(**QUIET)
    covs = (4 * np.exp(-((x - x[:, None]) ** 2) / (2 * s**2)) + 0.04 * np.eye(20) for s in grid)
    logp = [stats.multivariate_normal(cov=cov).logpdf(y) for cov in covs]
    mass = special.softmax(logp + stats.lognorm(0.5).logpdf(grid))
    found = np.interp(np.quantile(idata.posterior["length"], [0.1, 0.5, 0.9]), grid, mass.cumsum())
    assert_allclose(found, [0.1, 0.5, 0.9], atol=0.05)
    assert idata.sample_stats["n_steps"].mean() < 4


@pytest.mark.parametrize("loss", [gvi.LogLoss(), gvi.BetaLoss(1.1)])
def test_a_simulator_with_no_gradient_is_called_sparingly(loss):
    rng, calls = np.random.default_rng(0), []
    X = rng.normal(size=(80, 4)) + rng.normal(size=(80, 1))
    y = X.sum(axis=1) + rng.normal(size=80)

    @wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def simulate(settings):
        calls.append(1)
        return X @ settings

    with pm.Model():
        pm.Normal("y", simulate(pm.Normal("b", 0, 2, shape=4)), 1, observed=y)
        draws = gvi.sample(loss=loss, **QUIET).posterior["b"]
    cov = np.linalg.inv(X.T @ X + np.eye(4) / 4)
    assert_allclose(draws.mean(("chain", "draw")), cov @ X.T @ y, atol=0.05)
    assert_allclose(draws.std(("chain", "draw")), np.diag(cov) ** 0.5, rtol=0.1)
    assert len(calls) < 30_000


@pytest.mark.slow
def test_a_very_wide_prior_on_a_scale_behind_a_link():
    rng = np.random.default_rng(0)
    y = rng.random((600, 5)) < special.expit(rng.normal(size=(600, 1)))
    with pm.Model():
        ability = pm.HalfNormal("scale", 100) * pm.Normal("z", shape=(600, 1))
        pm.Bernoulli("y", logit_p=ability + np.zeros(5), observed=y)
        draws = gvi.sample(**QUIET).posterior["scale"]
    grid, (z, weights) = np.linspace(0.5, 1.6, 200), np.polynomial.hermite_e.hermegauss(40)
    chances = (
        stats.binom.pmf(np.arange(6)[:, None, None], 5, special.expit(np.outer(grid, z))) @ weights
    )
    mass = special.softmax(np.bincount(y.sum(axis=1)) @ np.log(chances))
    assert draws.mean() == pytest.approx(mass @ grid, abs=0.015)


def test_a_time_limit_covers_reading_the_model(monkeypatch):
    clock = iter(np.arange(1000.0))
    monkeypatch.setattr("pymc_gvi.inference.runtime.monotonic", lambda: next(clock))
    before = gc.get_threshold()
    with pm.Model(), pytest.raises(gvi.GVIError, match="being read"):
        mu = pm.Normal("mu")
        for i in range(8):
            pm.Normal(f"y{i}", mu, observed=[0.0, 1])
        gvi.sample(time_limit=3, **QUIET)
    assert gc.get_threshold() == before


@pytest.mark.parametrize("seed", [3, 13, 25])
def test_spikes_that_the_log_loss_already_shows_do_not_collapse_a_series(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(0, 0.5, 80).cumsum() + rng.normal(size=80) + 12 * (rng.permutation(80) < 4)
    with pm.Model():
        step, first = pm.HalfNormal("step"), pm.Normal.dist(0, 5)
        level = pm.GaussianRandomWalk("level", 0, step, init_dist=first, shape=80)
        pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)
        idata = gvi.sample(loss=gvi.BetaLoss(), random_seed=seed, progressbar=False)
    assert abs(idata.posterior["sigma"].mean() - 1) < 0.3
