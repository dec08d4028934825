"""Several modes, each with its share of the draws. The shares come from quadrature."""

import json

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi


def two_roots():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", 1, 2) ** 2, 1, observed=[4.0] * 20)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_each_mode_gets_its_share_also_after_restoring(seed):
    grid = np.linspace(-4, 4, 8001)
    mass = special.softmax(stats.norm(1, 2).logpdf(grid) + 20 * stats.norm(grid**2).logpdf(4))
    idata, exact = gvi.sample(model=two_roots(), random_seed=seed), mass @ (grid > 0)
    assert json.loads(idata.posterior.attrs["mode_shares"])[0] == pytest.approx(exact, abs=0.01)
    assert "several modes" in idata.posterior.attrs["cautions"]
    for each in (idata, gvi.restore(idata, two_roots()).sample(2000, random_seed=0)):
        assert (each.posterior["t"] > 0).mean() == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_wave_of_unknown_period(seed):
    rng, t = np.random.default_rng(seed), np.arange(80.0)
    y = np.sin(t * 2 * np.pi / 7) + np.cos(t * 2 * np.pi / 11) + rng.normal(0, 0.3, 80)
    with pm.Model():
        angle = 2 * np.pi * t / pm.Uniform("period", 5, 14)
        waves = pm.math.stack([pm.math.sin(angle), pm.math.cos(angle)], axis=1)
        pm.Normal("y", waves @ pm.Normal("b", shape=2), 1.2, observed=y)
        draws = gvi.sample(random_seed=seed).posterior["period"]
    grid = np.linspace(5, 14, 901)
    covs = (1.44 * np.eye(80) + np.cos(2 * np.pi * (t - t[:, None]) / x) for x in grid)
    mass = special.softmax([stats.multivariate_normal(cov=x).logpdf(y) for x in covs])
    assert (draws < 9).mean() == pytest.approx(mass @ (grid < 9), abs=0.03)


def test_switched_labels_are_one_mode():
    y = np.random.default_rng(0).normal([-3, 3] * 40)
    with pm.Model():
        mu = pm.Normal("mu", 0, 5, shape=2)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), mu, 1, observed=y)
        posterior = gvi.sample(random_seed=0).posterior
    assert posterior["mu"].std(("chain", "draw")).max() < 0.25
    assert "labels switched" in posterior.attrs["cautions"]
