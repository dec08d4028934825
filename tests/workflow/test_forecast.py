"""Forecasts against a Kalman filter and closed forms, and scores that respect structure."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi

DAYS = pd.date_range("2020-01-01", periods=35)
Y = 10 + np.random.default_rng(0).normal(0, 0.5, 30).cumsum()
QUIET = {"random_seed": 0, "progressbar": False}


def kalman(rho, ahead):
    """Return the mean and sd of a state with steps of sd 0.5, seen through noise of sd 0.3."""
    mean, variance, found = 0.0, 100.0, []
    for y in Y:
        gain = variance / (variance + 0.09)
        mean, variance = rho * (mean + gain * (y - mean)), rho**2 * (1 - gain) * variance + 0.25
    for _ in range(ahead):
        found.append((mean, variance**0.5))
        mean, variance = rho * mean, rho**2 * variance + 0.25
    return np.transpose(found)


def assert_forecast(draws, mean, sd):
    draws = np.asarray(draws).reshape(4000, -1)[:, -len(mean) :]
    np.testing.assert_array_less(abs(draws.mean(axis=0) - mean), 0.1 * sd)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.06)


def latent(kind):
    start = pm.Normal.dist(0, 10)
    with pm.Model(coords={"day": DAYS[:30]}) as model:
        if kind == "walk":
            level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=start, dims="day")
        elif kind == "AR":
            level = pm.AR("level", [0.95], 0.5, init_dist=start, dims="day")
        else:
            steps = pm.Normal("z", 0, 0.5, dims="day").cumsum()
            level = pm.Deterministic("level", pm.Normal("first", 0, 10) + steps, dims="day")
        pm.Normal("y", level, 0.3, observed=Y, dims="day")
    return model, gvi.sample(model=model, **QUIET)


@pytest.mark.parametrize("kind", ["walk", "AR", "sum"])
def test_a_latent_series_goes_on_as_a_kalman_filter_does(kind):
    (model, idata), expected = latent(kind), kalman(0.95 if kind == "AR" else 1, 5)

    def predict(days):
        return gvi.predict(idata, model, coords={"day": days}, var_names="level", random_seed=0)

    whole = predict(DAYS).predictions["level"]
    assert_forecast(whole, *expected)
    np.testing.assert_allclose(whole[..., :30], idata.posterior["level"])
    if kind == "sum":
        with pytest.raises(gvi.GVIError, match=r"'z' carries over.*fitted_labels"):
            predict(DAYS[30:])
        return
    assert_forecast(predict(DAYS[30:]).predictions["level"], *expected)
    with pytest.raises(gvi.GVIError, match="do not go on from the last fitted one"):
        predict(["2020-06-01"])
    np.testing.assert_array_equal(
        predict(DAYS[:3].astype(str)).predictions["level"], whole[..., :3]
    )


def test_a_new_autoregression_starts_from_the_fitted_one():
    model, idata = latent("AR")
    with model:
        model.add_coord("ahead", range(6))
        start = pm.DiracDelta.dist(model["level"][-1])
        pm.AR("future", [0.95], 0.5, init_dist=start, dims="ahead")
    found = gvi.predict(idata, model, var_names="future", random_seed=0).predictions["future"]
    assert_forecast(found, *kalman(0.95, 5))


@pytest.mark.parametrize("kind", ["AR", "SDE", "GARCH"])
def test_an_observed_series_goes_on_from_its_data(kind):
    ahead, options = np.arange(1, 6), {"observed": Y, "dims": "day"}
    mean, variance = Y[-1] * 0.9**ahead, 0.25 * np.cumsum(0.81 ** (ahead - 1))
    with pm.Model(coords={"day": DAYS[:30]}) as model:
        a, start = pm.Normal("a", 0.9, 1e-6), pm.Normal.dist(0, 10)
        if kind == "AR":
            pm.AR("y", [a], 0.5, init_dist=start, **options)
        elif kind == "SDE":
            pm.EulerMaruyama(
                "y", 1.0, lambda x, r: ((r - 1) * x, 0.5), (a,), init_dist=start, **options
            )
        else:
            pm.GARCH11("y", a, 0.1, 0.0, 1.0, **options)
            mean, variance = 0 * mean, 1 + (0.9 + 0.1 * Y[-1] ** 2 - 1) * 0.1 ** (ahead - 1.0)
        idata = gvi.sample(**QUIET)
    found = gvi.predict(idata, model, coords={"day": DAYS}, random_seed=0).predictions["y"]
    assert_forecast(found, mean, variance**0.5)
    np.testing.assert_array_equal(found[0, 0, :30], Y)
    last = gvi.predict(idata, model, coords={"day": DAYS[27:30]}).predictions["y"]
    np.testing.assert_array_equal(last[0, 0], Y[27:])


@pytest.mark.parametrize(
    ("combine", "message"),
    [(lambda x: x.cumsum(), "running sum"), (lambda x: x - x.mean(), "mean")],
)
def test_data_whose_rows_are_combined_are_warned_of(combine, message):
    with pm.Model() as model:
        x = pm.Data("x", np.sin(Y))
        pm.Normal("y", pm.Normal("b") * combine(x), 1, observed=Y, shape=x.shape)
        idata = gvi.sample(**QUIET)
    with pytest.warns(UserWarning, match=f"different rows of 'x', as a {message}"):
        gvi.predict(idata, model, {"x": [1.0, 2.0]})


def test_groups_are_left_out_whole():
    rng, site = np.random.default_rng(0), np.arange(24) % 4
    y = rng.normal(rng.normal(0, 2, 4)[site])
    with pm.Model() as model:
        level = pm.Normal("mu", 0, 3) + pm.Normal("level", 0, 2, shape=4)
        pm.Normal("y", level[site], 1, observed=y)
        idata = gvi.sample(**QUIET)
    scores = gvi.loo(idata, model, folds=np.array(list("dcba"))[site], random_seed=0)
    cov, exact = 9 + 4 * (site[:, None] == site) + np.eye(24), np.zeros(24)
    for row, own in enumerate(site[:, None] == site):
        pull = np.linalg.solve(cov[np.ix_(~own, ~own)], cov[row, ~own])
        exact[row] = stats.norm.logpdf(y[row], pull @ y[~own], np.sqrt(14 - pull @ cov[row, ~own]))
    np.testing.assert_allclose(scores.row_elpd, exact, atol=0.12)
    assert scores.se == pytest.approx(2 * np.bincount(site, scores.row_elpd).std(ddof=1))
    assert sorted(scores.elpd_i.values) == pytest.approx(sorted(np.bincount(site, scores.row_elpd)))


def test_the_future_is_scored_from_the_past_alone():
    with pm.Model() as model:
        drift = pm.Normal("drift")
        pm.GaussianRandomWalk("y", drift, 0.5, init_dist=pm.Normal.dist(0, 10), observed=Y)
        idata = gvi.sample(**QUIET)
    scores, steps = gvi.loo(idata, model, future=True, folds=3, random_seed=0), np.diff(Y)
    seen = 14 + np.arange(15) // 5 * 5
    variance = 1 / (1 + 4 * seen)
    exact = stats.norm.logpdf(steps[14:], 4 * (Y[seen] - Y[0]) * variance, np.sqrt(0.25 + variance))
    np.testing.assert_allclose(scores.elpd_i, exact, atol=0.02)
    with pytest.raises(gvi.GVIError, match="no order in time"):
        gvi.loo(idata, model, future=True, folds=list(map(str, range(30))))


def test_a_forecast_starts_from_the_last_step_that_the_fit_believed():
    with pm.Model(coords={"day": DAYS[:30]}) as model:
        y, start = Y + 10 * (np.arange(30) == 29), pm.Normal.dist(0, 10)
        pm.GaussianRandomWalk("y", pm.Normal("drift"), 0.5, init_dist=start, observed=y, dims="day")
        idata = gvi.sample(loss=gvi.BetaLoss(), **QUIET)
    found = gvi.predict(idata, model, coords={"day": DAYS[29:31]}).predictions["y"].values
    drift = idata.posterior["drift"].values
    assert (found[..., 0] == y[29]).all()
    assert found[..., 1].mean() == pytest.approx(Y[28] + 2 * drift.mean(), abs=0.05)
    assert found[..., 1].var() == pytest.approx(2 * 0.25 + 4 * drift.var(), rel=0.1)
