"""The sandwich, against the formulas for least squares, and the warnings of a wrong model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import linalg, signal, stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}


def regression(X, y, prior=100):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("b", 0, prior, shape=X.shape[1]), 1, observed=y)
    return model


def sds(idata, name="b"):
    return idata.posterior[name].std(("chain", "draw")).values


@pytest.mark.parametrize("size", [1, 10])
def test_least_squares_gets_the_sandwich_of_white_and_of_liang_and_zeger(size):
    rng, cluster = np.random.default_rng(0), np.arange(2000) // size
    X = np.column_stack([np.ones(2000), rng.normal(0, 100, 2000)[cluster]])
    y = X @ [1, 0.02] + rng.normal(size=2000)[cluster] * (0.2 + abs(X[:, 1]) / 50)
    residuals = y - X @ np.linalg.lstsq(X, y)[0]
    pulls = pd.DataFrame(X * residuals[:, None]).groupby(cluster).sum() @ np.linalg.inv(X.T @ X)
    labels = True if size == 1 else [f"school {i}" for i in cluster]
    idata = gvi.sample(model=regression(X, y), calibrate=labels, **QUIET)
    np.testing.assert_allclose(sds(idata), np.linalg.norm(pulls, axis=0), rtol=0.08)


def test_a_tight_prior_keeps_its_share_and_few_draws_serve():
    y = np.random.default_rng(0).normal(0, 3, 400)
    model = regression(np.ones((400, 1)), y, prior=0.025)
    idata = gvi.sample(400, chains=2, model=model, calibrate=True, **QUIET)
    assert idata.posterior["b"].shape == (2, 400, 1)
    assert sds(idata) == pytest.approx(np.sqrt(1600 + 400 * y.var()) / 2000, rel=0.08)


@pytest.mark.slow
def test_a_right_hierarchy_is_left_as_it_was():
    rng, site = np.random.default_rng(0), np.arange(600) // 4
    x = rng.normal(size=600)
    y = rng.normal(size=150)[site] + x + rng.normal(size=600)
    with pm.Model():
        level = pm.Normal("level", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=150)
        pm.Normal("y", level[site] + pm.Normal("b") * x, pm.HalfNormal("sigma"), observed=y)
        approx = gvi.fit(**QUIET)
    plain, *others = (approx.sample(4000, calibrate=x) for x in (False, True, site))
    for idata in others:
        for name in ("mu", "b", "tau"):
            assert sds(idata, name) == pytest.approx(sds(plain, name), rel=0.15)


@pytest.mark.parametrize("calibrate", ["auto", True])
def test_overdispersed_counts_are_widened_and_their_miss_is_not_hidden(calibrate):
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.gamma(2, 5, 200))
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("level", 0, 5)), observed=y)
        with pytest.warns(gvi.ConvergenceWarning, match=r"too narrow.*'level'.*calibrate=True"):
            plain = gvi.sample(loss=gvi.BetaLoss(1.25), calibrate=False, **QUIET)
        with pytest.warns(gvi.ConvergenceWarning, match=r"moves 'level'.*negative binomial"):
            idata = gvi.sample(loss=gvi.BetaLoss(1.25), calibrate=calibrate, **QUIET)
    assert idata.posterior.attrs["findings"] == "off_centre"
    assert sds(idata, "level") > 1.5 * sds(plain, "level")
    scores = [gvi.loo(x, model, random_seed=0).elpd for x in (plain, idata)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": np.arange(40) % 4}, "10 clusters or more, and there are 4"),
        ({"calibrate": [1, 2]}, "'y' has 40 rows"),
        ({"calibrate": "site"}, "a label for each row"),
        ({"calibrate": True, "divergence": gvi.Renyi(0.5)}, "another divergence"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(options, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.sample(model=regression(np.ones((40, 1)), np.arange(40.0)), **options)


def test_a_category_of_three_rows_is_warned_of():
    X = np.column_stack([np.ones(100), np.arange(100) < 3])
    model = regression(X, np.random.default_rng(0).normal(size=100))
    with pytest.warns(gvi.ConvergenceWarning, match=r"'b\[1\]' is unreliable"):
        gvi.sample(model=model, calibrate=True, **QUIET)


@pytest.mark.parametrize("is_together", [True, False])
def test_discounted_neighbours_are_a_note_and_no_warning(is_together, recwarn):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), rng.normal(size=200)])
    odd = np.argsort(abs(X[:, 1] - 1))[:12] if is_together else np.arange(12)
    y = rng.normal(X[:, 1]) + 10 * np.isin(np.arange(200), odd)
    idata = gvi.sample(model=regression(X, y), loss=gvi.BetaLoss(), **QUIET)
    assert not [x for x in recwarn if issubclass(x.category, UserWarning)]
    assert idata.posterior.attrs["findings"] == ""
    page = gvi.report(idata)
    assert list(page.findings["kind"]) == ["neighbours"] * is_together
    assert ("neighbours in the predictors" in " ".join(page.verdict)) == is_together


def test_coefficients_with_a_learnt_prior_are_calibrated_by_cluster():
    rng, cluster = np.random.default_rng(0), np.arange(600) // 25
    X = rng.normal(size=(24, 5))[cluster]
    y = X.sum(axis=1) + rng.normal(size=24)[cluster]
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("b", 0, pm.HalfNormal("tau", 5), shape=5), 1, observed=y)
        learnt = gvi.sample(calibrate=cluster, **QUIET)
    fixed = gvi.sample(model=regression(X, y), calibrate=cluster, **QUIET)
    np.testing.assert_allclose(sds(learnt), sds(fixed), rtol=0.1)


def test_orthogonal_coefficients_are_not_taken_for_group_effects():
    x = np.random.default_rng(0).normal(size=(2, 100))
    model = gvi.models.hierarchical_regression(
        *x, features=gvi.features.Identity(), standardize=True
    )
    idata = gvi.sample(model=model, calibrate=True, **QUIET)
    assert "standard_theta[x0]" in idata.posterior.attrs["sandwich_ratios"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_is_not_taken_for_a_wrong_likelihood(seed):
    y = np.random.default_rng(seed).normal(size=(5, 10))
    with pm.Model():
        level = pm.Normal("mu", 0, 5) + pm.HalfNormal("tau", 5) * pm.Normal("z", shape=5)
        pm.Normal("y", level[:, None], 1, observed=y)
        plain, calibrated = (
            gvi.sample(loss=gvi.BetaLoss(), calibrate=x, **QUIET) for x in (False, True)
        )
    assert sds(calibrated, "mu") == pytest.approx(sds(plain, "mu"), rel=0.25)


@pytest.mark.parametrize("form", ["dates", "shuffled text", "years"])
def test_autocorrelated_errors_warn_and_are_allowed_for(form):
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, 600)
    y = signal.lfilter([1], [1, -0.6], rng.normal(size=600))
    days, order = pd.date_range("2024-01-01", periods=600), np.arange(600)
    if form == "shuffled text":
        days, order = days.strftime("%Y-%m-%d"), rng.permutation(600)
    dim, labels = ("year", order) if form == "years" else ("when", days[order])
    with pm.Model(coords={dim: labels}):
        mean = pm.Normal("a", 0, 10) + pm.Normal("trend", 0, 10) * x[order]
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y[order], dims=dim)
        with pytest.warns(gvi.ConvergenceWarning, match="autocorrelated"):
            gvi.sample(random_seed=0)
        draws = gvi.sample(calibrate=True, random_seed=0).posterior["trend"]
    exact = np.sqrt(x @ linalg.toeplitz(0.6 ** np.arange(600) / 0.64) @ x) / (x @ x)
    assert draws.std() == pytest.approx(exact, rel=0.35)


@pytest.mark.parametrize("centred", [True, False])
def test_clusters_above_the_group_effects_widen_the_population_mean(centred):
    rng, site = np.random.default_rng(2), np.repeat(np.arange(90), 4)
    y = rng.normal(0, 2, 18)[site // 5] + rng.normal(0, 0.5, 90)[site] + rng.normal(size=360)
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 3)
        z = pm.Normal("z", *((mu, tau) if centred else (0, 1)), shape=90)
        pm.Normal("y", (z if centred else mu + tau * z)[site], pm.HalfNormal("s"), observed=y)
        draws = gvi.sample(calibrate=site // 5, random_seed=0).posterior["mu"]
    assert draws.std() == pytest.approx(stats.sem(y.reshape(18, -1).mean(axis=1)), rel=0.3)


def test_a_potential_that_is_data_is_calibrated():
    y = np.random.default_rng(0).normal(0, 3, 200)
    with pm.Model():
        pm.Potential("rows", pm.logp(pm.Normal.dist(pm.Normal("mu", 0, 10)), y))
        idata = gvi.sample(potentials={"rows": "data"}, calibrate=True, random_seed=0)
    assert idata.posterior["mu"].std() == pytest.approx(stats.sem(y), rel=0.1)
