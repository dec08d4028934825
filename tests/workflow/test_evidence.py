"""The marginal likelihood, against closed forms and quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 3))
Y = X @ [1, 0, -0.5] + RNG.normal(size=30)


def assert_evidence(model, exact):
    found = gvi.evidence(gvi.sample(model=model, **QUIET), model)
    assert found.log == pytest.approx(exact, abs=0.1)
    assert abs(found.log - exact) < 5 * found.se + 0.002


def test_a_gaussian_regression():
    exact = stats.multivariate_normal(cov=np.eye(30) + 4 * X @ X.T).logpdf(Y)
    assert_evidence(gvi.models.linear_regression(X, Y, sigma=1, mean=0, cov=4), exact)


def test_a_normal_inverse_gamma_regression():
    exact = stats.multivariate_t(shape=1.5 * (np.eye(30) + 4 * X @ X.T), df=4).logpdf(Y)
    assert_evidence(gvi.models.nig_regression(X, Y, mean=0, unscaled_cov=4, a=2, b=3), exact)


def test_a_hierarchical_regression():
    exact = gvi.conjugate.full_bayes(X, Y).log_evidence
    assert_evidence(gvi.models.hierarchical_regression(X, Y), exact)


@pytest.mark.parametrize("groups", [8, pytest.param(500, marks=pytest.mark.slow)])
def test_a_centred_hierarchy(groups):
    y, grid = np.random.default_rng(1).normal(0, 1.5, groups), np.arange(0.5, 3000) * 0.005
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("tau", 3), shape=groups), 1, observed=y)
    logp = stats.norm(0, np.hypot(1, grid[:, None])).logpdf(y).sum(axis=1)
    assert_evidence(model, special.logsumexp(logp + stats.halfnorm(0, 3).logpdf(grid), b=0.005))


@pytest.mark.slow
def test_a_long_series():
    y = np.random.default_rng(2).normal(0, 1, 450).cumsum()
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("x", sigma=1, init_dist=pm.Normal.dist(), shape=450)
        pm.Normal("y", walk, 0.5, observed=y)
    cov = np.tri(450) @ np.tri(450).T + np.eye(450) / 4
    assert_evidence(model, stats.multivariate_normal(cov=cov).logpdf(y))


def test_both_of_two_modes_count():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", 0.3, 2) ** 2, 0.3, observed=4.0)
    grid = np.linspace(-4, 4, 8001)
    logp = stats.norm(0.3, 2).logpdf(grid) + stats.norm(grid**2, 0.3).logpdf(4)
    assert_evidence(model, special.logsumexp(logp, b=0.001))


def test_an_ordered_prior_is_normalised():
    with pm.Model() as model:
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
        pm.Normal("y", pm.Normal("cuts", shape=2, **ordered), 0.1, observed=[-1, 1])
    assert_evidence(model, np.log(2) + 2 * stats.norm(0, np.hypot(1, 0.1)).logpdf(1))


def test_compare_gives_bayes_factors():
    models = {x: gvi.models.linear_regression(X, Y, sigma=1, mean=0, cov=x) for x in (1, 100)}
    fits = {key: gvi.sample(model=x, **QUIET) for key, x in models.items()}
    table = gvi.compare(fits, models, evidence=True, random_seed=0)
    exact = [stats.multivariate_normal(cov=np.eye(30) + x * X @ X.T).logpdf(Y) for x in models]
    assert table.loc[("evidence", "log_bayes_factor"), 100] == pytest.approx(
        np.diff(exact), abs=0.05
    )
    assert table.loc[("score", "dse")].max() > 0


@pytest.mark.parametrize(
    ("prior", "loss", "reason"),
    [(pm.Flat, gvi.LogLoss(), "'mu' does not integrate"), (pm.Normal, gvi.BetaLoss(), "BetaLoss")],
)
def test_what_has_no_evidence_is_refused_by_name(prior, loss, reason):
    with pm.Model(), pytest.raises(gvi.GVIError, match=reason):
        pm.Normal("y", prior("mu"), 1.5, observed=Y)
        gvi.evidence(gvi.sample(loss=loss, **QUIET))


def evidence_under(prior):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=[0.3, 1.2, -0.4])
    return gvi.evidence(gvi.sample(model=model, random_seed=0, progressbar=False), model)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.GaussianRandomWalk("m", init_dist=pm.Flat.dist(), shape=3),
        lambda: pm.CustomDist("m", logp=lambda x: 0 * x),
        lambda: pm.CustomDist("m", logp=lambda x: -pm.math.log(1 + x**2) / 4),
    ],
)
def test_a_prior_that_is_improper_in_another_way_than_flat_has_no_evidence(prior):
    with pytest.raises(gvi.GVIError, match="prior of 'm' does not integrate"):
        evidence_under(prior)


def test_a_written_prior_need_not_have_its_constant():
    found = evidence_under(lambda: pm.CustomDist("m", logp=lambda x: -(x**2) / 2))
    exact = stats.multivariate_normal(cov=np.eye(3) + 1).logpdf([0.3, 1.2, -0.4])
    assert found.log == pytest.approx(exact, abs=0.01)
