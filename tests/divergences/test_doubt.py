"""Doubt, against quadrature and against NUTS with the mixture prior written out."""

import json

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.mark.parametrize(
    ("centre", "sd", "estimate", "error"),
    [
        (0, 0.5, 7.7, 0.24),
        (0, 0.5, 7.7, 2.4),
        (0, 0.5, 0.3, 0.24),
        (0, 0.5, 0.3, 2.4),
        (0.5, 0.15, -0.75, 0.25),
        (0, 0.1, 1.1, 0.3),
    ],
)
def test_one_estimate_matches_quadrature(centre, sd, estimate, error):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", centre, sd), error, observed=estimate)
        idata = gvi.sample(5000, divergence=gvi.Doubt(0.1), **QUIET)
    grid, posterior = np.linspace(-20, 25, 45_001), idata.posterior
    priors = [0.9 * stats.norm.pdf(grid, centre, sd), 0.1 * stats.cauchy.pdf(grid, centre, 5 * sd)]
    parts = priors * stats.norm.pdf(estimate, grid, error)
    mass = parts.sum(axis=0) / parts.sum()
    spread = np.sqrt(np.cov(grid, aweights=mass, ddof=0))
    assert posterior["effect"].mean() == pytest.approx(mass @ grid, abs=0.15 * spread)
    assert posterior["effect"].std() == pytest.approx(spread, rel=0.15)
    chance = json.loads(posterior.attrs["chance_wrong"])["effect"]
    assert chance == pytest.approx(parts[1].sum() / parts.sum(), abs=0.05)
    assert gvi.report(idata, model).prior_conflict["chance_wrong"].item() == chance


@pytest.mark.slow
@pytest.mark.parametrize("has_groups", [False, True])
def test_a_regression_and_a_hierarchy_match_nuts(has_groups):
    rng, site = np.random.default_rng(1), np.arange(120) % 12
    X = np.c_[np.ones(120), rng.normal(size=(120, 2))]
    y = X @ [2, 0.1, 1] + has_groups * rng.normal(size=12)[site] + rng.normal(size=120)
    parts = [pm.Normal.dist(0, 0.3), pm.Cauchy.dist(0, 1.5)]

    def build(prior):
        with pm.Model() as model:
            mean = X @ prior()
            if has_groups:
                mean += pm.Normal("a", 0, pm.HalfNormal("tau", 2), shape=12)[site]
            pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
        return model

    doubted = build(lambda: pm.Normal("b", 0, 0.3, shape=3))
    written_out = build(lambda: pm.Mixture("b", [0.9, 0.1], parts, shape=3))
    fits = {"NUTS": pm.sample(3000, model=written_out, chains=2, cores=1, **QUIET)}
    fits["GVI"] = gvi.sample(model=doubted, divergence={"b": gvi.Doubt()}, **QUIET)
    gaps = gvi.compare(fits).loc["distance", "GVI"]
    assert gaps["mean_shift"] < 0.15 and gaps["sd_ratio"] == pytest.approx(1, abs=0.15)


def test_a_wrong_prior_on_a_scale_or_on_shares_gives_way():
    y, counts = np.random.default_rng(0).normal(0, 20, 100), np.array([5, 5, 190])
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.LogNormal("sigma", 0, 0.02), observed=y)
        pm.Multinomial("n", 200, pm.Dirichlet("p", np.full(3, 200.0)), observed=counts)
        posterior = gvi.sample(divergence=gvi.Doubt(), **QUIET).posterior
    assert posterior["sigma"].mean() == pytest.approx(y.std(), rel=0.04)
    assert posterior["p"][..., 2].mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize(("name", "reason"), [("a", "learnt from other"), ("m", "is flat")])
def test_a_prior_that_cannot_be_doubted_is_refused(name, reason):
    with pm.Model(), pytest.raises(gvi.GVIError, match=reason):
        pm.Normal("y", pm.Normal("a", pm.Flat("m"), 1, shape=2), 1, observed=[1, 2])
        gvi.sample(divergence={name: gvi.Doubt()})


@pytest.mark.parametrize("divergence", [gvi.KL(0.25), {"mu": gvi.KL(0.25)}])
def test_a_divergence_that_is_surer_than_data_and_prior_warns(divergence):
    with pm.Model(), pytest.warns(gvi.ConvergenceWarning, match="'mu' surer.* 50%"):
        pm.Normal("y", pm.Normal("mu", 0, 100), 1, observed=1.0)
        gvi.fit(divergence=divergence, **QUIET)
