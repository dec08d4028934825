"""Doubt and conflict for priors that follow the noise, for single entries, and on a log scale."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(30, 2)), columns=["age", "dose"])
Y = X @ [1, -1] + RNG.normal(size=30)
MEANS, SDS = np.array([1.0, 2.0]), np.array([0.5, 0.2])


def conjugate():
    return gvi.models.nig_regression(X, Y, mean=MEANS, unscaled_cov=SDS**2, a=3, b=2)


def by_quadrature(chances):
    """Return the means and sds of both coefficients and of the variance."""
    grid = np.array(
        np.meshgrid(np.linspace(-1, 3, 90), np.linspace(-3, 3, 150), np.linspace(0.2, 9, 140))
    )
    grid = grid.reshape(3, -1)
    theta, sigma = grid[:2].T, np.sqrt(grid[2:].T)
    prior = (1 - chances) * stats.norm.pdf(theta, MEANS, sigma * SDS)
    prior += chances * stats.cauchy.pdf(theta, MEANS, 5 * sigma * SDS)
    squares = (
        Y @ Y - 2 * theta @ (X.T @ Y).to_numpy() + (theta @ (X.T @ X).to_numpy() * theta).sum(1)
    )
    logp = np.log(prior + 1e-300).sum(1) + stats.invgamma(3, scale=2).logpdf(grid[2])
    mass = special.softmax(logp - 15 * np.log(grid[2]) - squares / grid[2] / 2)
    return grid @ mass, np.sqrt(grid**2 @ mass - (grid @ mass) ** 2)


@pytest.mark.parametrize(
    ("key", "chances"), [("theta", [0.1, 0.1]), ("theta[dose]", [0, 0.1]), ("theta[age]", [0.1, 0])]
)
def test_doubt_on_a_conjugate_regression_matches_quadrature(key, chances):
    idata = gvi.sample(model=(model := conjugate()), divergence={key: gvi.Doubt()}, **QUIET)
    draws = np.c_[
        idata.posterior["theta"].to_numpy().reshape(-1, 2), np.ravel(idata.posterior["sigma2"])
    ]
    means, sds = by_quadrature(np.array(chances))
    assert_allclose((draws.mean(axis=0) - means) / sds, 0, atol=0.1)
    assert_allclose(draws.std(axis=0), sds, rtol=0.1)
    wrong = gvi.prior_conflict(idata, model)["chance_wrong"]
    assert wrong[["theta[age]", "theta[dose]"]].notna().tolist() == [x > 0 for x in chances]


def test_a_sweep_of_one_entry_begins_at_kl():
    with pm.Model(coords={"k": ["a", "b"]}):
        pm.Normal("y", pm.Normal("b", dims="k"), observed=[1.0, 2], dims="k")
        fits = gvi.sweep("chance", [0, 0.1], divergence={"b[a]": gvi.Doubt()}, **QUIET)
    assert_allclose(fits[0].posterior["b"].mean(("chain", "draw")), [0.5, 1], atol=0.05)


def test_a_coefficient_whose_prior_follows_the_noise_is_examined():
    page = gvi.report(gvi.sample(model=(model := conjugate()), **QUIET), model)
    estimates, squares = np.linalg.lstsq(X, Y)[:2]
    errors = np.sqrt(squares / 30 * (SDS**2 + np.diag(np.linalg.inv(X.T @ X))))
    found = page.prior_conflict["conflict"][["theta[age]", "theta[dose]"]]
    assert_allclose(found, (estimates - MEANS) / errors, atol=0.15, rtol=0.1)
    assert "Do not trust" in page.verdict[0]


@pytest.mark.parametrize(
    ("divergence", "message"),
    [
        ({"theta[weight]": gvi.Doubt()}, "theta.weight"),
        ({"theta": gvi.Doubt(), "theta[age]": gvi.Doubt()}, "twice"),
        ({"theta[age]": gvi.Renyi(0.5)}, "Doubt also takes"),
    ],
)
def test_a_wrong_entry_is_refused(divergence, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.GVI(model=conjugate(), divergence=divergence)


@pytest.mark.parametrize("gap", [-3.2, 3.2])
def test_a_lognormal_prior_conflicts_on_either_side(gap):
    with pm.Model():
        pm.Normal("y", pt.log(pm.LogNormal("scale", 0, 1.5)), 0.1, observed=1.5 * gap)
        table = gvi.prior_conflict(gvi.sample(**QUIET))
    assert table["conflict"].item() == pytest.approx(gap, abs=0.15)


def test_the_sensitivity_and_a_sweep_under_doubt():
    x = np.linspace(-10, 10, 20001)
    with pm.Model():
        pm.Normal("y", pm.Normal("effect", 0, 0.5), 0.55, observed=2.4)
        fits = gvi.sweep("chance", [0, 0.02, 0.2], **QUIET)
        found = gvi.prior_conflict(fits[0.2])["prior_sensitivity"].item()
    for chance, idata in fits.items():
        prior = (1 - chance) * stats.norm.pdf(x, 0, 0.5) + chance * stats.cauchy.pdf(x, 0, 2.5)
        mean = np.average(x, weights=(mass := prior * stats.norm.pdf(2.4, x, 0.55)))
        assert idata.posterior["effect"].mean() == pytest.approx(mean, abs=0.06)
    # The figure is the slope of the mean and of the log sd, in doublings of the prior's power.
    masses = [mass * prior ** (2**step - 1) for step in (0, 1e-4)]
    means = [np.average(x, weights=each) for each in masses]
    sds = [np.sqrt(np.cov(x, aweights=each, ddof=0)) for each in masses]
    slope = np.hypot(np.diff(means) / sds[0], np.diff(np.log(sds))) / 1e-4
    assert found == pytest.approx(slope.item(), rel=0.1)
