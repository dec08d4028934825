"""New rows: scored against a fit, taken into it, and predicted with their share of outliers."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=1400)
CLEAN = 1 + 2 * X + RNG.normal(size=1400)
Y = CLEAN + 12 * (np.arange(1400) % 8 == 0)
DAYS = pd.date_range("2024-01-01", periods=130)


def line(rows, y=Y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", X[:rows])
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y[:rows])
    return model


def daily(y):
    with pm.Model(coords={"day": DAYS[: len(y)]}) as model:
        step, first = pm.HalfNormal("step"), pm.Normal.dist(0, 10)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, dims="day")
        pm.Normal("y", level, pm.InverseGamma("noise", 5, 3), observed=y, dims="day")
    return model


@pytest.fixture(scope="module")
def robust():
    return gvi.sample(model=line(400), loss=gvi.BetaLoss(), **QUIET)


def assert_as_fresh(updated, model, **choices):
    fits = {"fresh": gvi.sample(model=model, **choices, **QUIET), "updated": updated}
    gaps = gvi.compare(fits).loc["distance", "updated"]
    assert gaps["mean_shift"] < 0.2 and gaps["sd_ratio"] == pytest.approx(1, abs=0.17)


def test_clean_new_rows_have_uniform_tails_and_odd_ones_no_weight():
    idata = gvi.sample(model=line(1000, CLEAN), loss=gvi.BetaLoss(), **QUIET)
    new = pd.DataFrame({"x": X[1000:], "y": Y[1000:]}, [f"case {i}" for i in range(400)])
    table, is_odd = gvi.anomalies(idata, line(1000, CLEAN), new), (Y != CLEAN)[1000:]
    assert table.index.equals(new.index)
    assert stats.kstest(table["tail_probability"][~is_odd], "uniform").pvalue > 0.01
    assert table["tail_probability"][is_odd].max() < 1e-8 and table["weight"][is_odd].max() < 0.01
    least_squares = np.polyval(np.polyfit(X[:1000], CLEAN[:1000], 1), X[1000:])
    assert table["expected"].to_numpy() == pytest.approx(least_squares, abs=0.1)


def test_rows_with_no_predictors_are_scored_and_missing_responses_refused():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 0.1), observed=[4, 6] * 100)
    idata = gvi.sample(model=model, **QUIET)
    found = gvi.anomalies(idata, model, {"y": [5, 9, 40]})["tail_probability"]
    assert (
        found[1] == pytest.approx(stats.poisson(5).sf([8, 9]).sum(), abs=0.02) and found[2] < 1e-6
    )
    with pytest.raises(gvi.GVIError, match=r"no responses.*'y'"):
        gvi.anomalies(idata, model, {})


def test_more_rows_give_a_fresh_fit_under_the_earlier_loss(robust):
    assert_as_fresh(gvi.update(robust, line(500), **QUIET), line(500), loss=gvi.BetaLoss())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jump", "loss"), [(0, gvi.BetaLoss()), (2, gvi.BetaLoss()), (6, gvi.LogLoss())]
)
def test_more_days_give_a_fresh_fit_also_after_a_jump(jump, loss):
    rng = np.random.default_rng(1)
    y = rng.normal(0, 0.3, 130).cumsum() + rng.normal(0, 0.5, 130) + jump * (np.arange(130) > 110)
    before = gvi.sample(model=daily(y[:100]), loss=loss, **QUIET)
    scores = gvi.anomalies(before, daily(y[:100]), {"y": y[100:103]}, {"day": DAYS[100:103]})
    assert scores.index.equals(DAYS[100:103])
    assert_as_fresh(gvi.update(before, daily(y), **QUIET), daily(y), loss=loss)


@pytest.mark.slow
def test_more_groups_give_a_fresh_fit():
    def sites(labels):
        with pm.Model(coords={"site": labels}) as model:
            level = pm.Normal("level", 0, pm.HalfNormal("tau", 3), dims="site")
            pm.Normal("y", level, 1, observed=CLEAN[labels])
        return model

    more = sites([30, *range(20), 25])
    assert_as_fresh(
        gvi.update(gvi.sample(model=sites(list(range(20))), **QUIET), more, **QUIET), more
    )


@pytest.mark.parametrize(("include", "share"), [(False, 0.9 * 7 / 8), (True, 0.9)])
def test_predictions_cover_odd_rows_on_request(robust, include, share):
    found = gvi.predict(robust, line(400), {"x": X[400:]}, include_outliers=include, random_seed=0)
    low, high = np.quantile(found.predictions["y"], [0.05, 0.95], axis=(0, 1))
    assert np.mean((low < Y[400:]) & (Y[400:] < high)) == pytest.approx(share, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 7))
def test_a_robust_level_keeps_its_noise_or_says_that_it_cannot(seed):
    def level(y):
        with pm.Model() as model:
            step, first = pm.HalfNormal("step"), pm.Normal.dist(0, 10)
            mean = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, shape=len(y))
            pm.Normal("y", mean, pm.HalfNormal("noise"), observed=y)
        return model

    rng = np.random.default_rng(seed)
    walk, noise, odd = rng.normal(size=100).cumsum(), rng.normal(size=100), rng.random(100) < 0.03
    robust = gvi.sample(
        model=level(0.2 * walk + 0.5 * noise + 8 * odd), loss=gvi.BetaLoss(), **QUIET
    )
    clean = gvi.sample(model=level(0.2 * walk + 0.5 * noise), **QUIET).posterior["noise"]
    assert abs(robust.posterior["noise"].mean() - clean.mean()) < clean.std()
    with pytest.warns(gvi.ConvergenceWarning) as said:
        gvi.sample(model=level(0.5 * walk + 0.1 * noise + 8 * odd), loss=gvi.BetaLoss(), **QUIET)
    assert any("InverseGamma" in str(x.message) for x in said), [str(x.message) for x in said]
