"""Codes in a predictor, beside the other things that users do to a model or with a fit."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.predictors import far_rows
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.spreads import are_far

ROBUST = {"loss": gvi.BetaLoss(), "random_seed": 0, "progressbar": False}
rng = np.random.default_rng(0)
ROWS, X = np.arange(120), rng.normal(size=120)
CODED = np.where(ROWS < 4, 9999, X)
COUNTS, Y = rng.poisson(np.exp(1 + 0.6 * X)), 1 + 2 * X + rng.normal(size=120)

pytestmark = pytest.mark.filterwarnings("ignore:Data in y contains", "ignore:invalid value.*cast")


def rate(x):
    return pm.math.exp(pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x)


def poisson(x, y, pick=slice(None)):
    with pm.Model() as model:
        pm.Poisson("y", rate(x)[pick], observed=y)
    return model


def line(x, y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", x, dims="row")
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y, dims="row")
    return model


def assert_same_slope(one, other):
    a, b = (gvi.sample(model=x, **ROBUST).posterior["b"].values for x in (one, other))
    assert abs(a.mean() - b.mean()) < 0.2 * b.std()
    assert a.std() == pytest.approx(b.std(), rel=0.1)


@pytest.mark.parametrize(
    "pick", [ROWS % 7 != 2, slice(90), slice(None, None, -1), ROWS.repeat(2), slice(4, None)]
)
def test_codes_are_found_however_the_rows_are_picked_from_the_mean(pick):
    observation = ModelGraph(poisson(CODED, COUNTS[pick], pick)).observations["y"]
    assert_array_equal(far_rows(observation).index, np.flatnonzero(ROWS[pick] < 4))


def test_codes_are_found_in_a_panel_with_a_missing_cell():
    y = np.where(ROWS == 2, np.nan, COUNTS).reshape(40, 3)
    observation = ModelGraph(poisson(CODED.reshape(40, 3), y)).observations["y_observed"]
    assert_array_equal(far_rows(observation).index, [0, 1, 2])


def test_a_value_that_a_scan_carries_on_costs_no_rows():
    with pm.Model() as model:
        doses = pm.Normal("b") * CODED
        level = pytensor.scan(
            lambda x, last: x + last / 2, [doses], [np.zeros(())], return_updates=False
        )
        pm.Normal("y", level, 1, observed=Y)
    assert far_rows(ModelGraph(model).observations["y"]).index.size <= 4


def test_a_missing_response_does_not_hide_the_codes():
    kept = (ROWS >= 4) & (ROWS != 50)
    with_gap = poisson(CODED, np.where(ROWS == 50, np.nan, COUNTS))
    assert_same_slope(with_gap, poisson(X[kept], COUNTS[kept]))


def test_a_code_that_overflows_a_hurdles_scale_has_no_say():
    rng = np.random.default_rng(1)
    y = rng.gamma(4, np.exp(1 + 0.6 * X) / 4) * (rng.random(120) < 0.7)

    def hurdle(x, y):
        with pm.Model() as model:
            shape = pm.Gamma("shape", 2, 0.2)
            pm.HurdleGamma("y", pm.Beta("psi", 2, 2), shape, shape / rate(x), observed=y)
        return model

    assert_same_slope(hurdle(CODED, y), hurdle(X[4:], y[4:]))


@pytest.mark.parametrize("folds", [None, 3])
def test_a_coded_row_scores_as_if_even_over_the_range_of_the_data(folds):
    idata = gvi.sample(model=(model := poisson(CODED, COUNTS)), **ROBUST)
    scores = gvi.loo(idata, model, folds=folds, random_seed=0)
    assert_allclose(scores.elpd_i[:4], -np.log(np.ptp(COUNTS) + 1))
    assert np.isfinite([scores.elpd, scores.se, scores.p]).all()


def test_codes_are_not_put_back_into_predictions_as_outliers():
    idata = gvi.sample(model=(model := line(CODED, Y)), **ROBUST)
    found = gvi.predict(idata, model, {"x": [0.0]}, include_outliers=True, random_seed=0)
    assert found.predictions["y"].std() == pytest.approx(1, abs=0.3)
    assert gvi.report(idata, model).discounted["expected"][:4].isna().all()


def test_bambis_codes_are_reported_and_scored_as_those_of_any_model():
    bambi = pytest.importorskip("bambi").Model("y ~ x", pd.DataFrame({"x": CODED, "y": Y}))
    models = {"bambi": bambi, "pymc": line(CODED, Y)}
    fits = {name: gvi.sample(model=x, **ROBUST) for name, x in models.items()}
    ordinary = gvi.report(fits["bambi"], bambi).undiscounted.loc["x"]
    assert abs(ordinary["mean"] - np.polyfit(CODED, Y, 1)[0]) < 0.3 * ordinary["sd"]
    assert np.ptp(gvi.compare(fits, models).loc["score"].loc["elpd"].to_numpy()) < 1


def test_a_report_lists_missing_responses_and_not_the_data():
    model = line(X, np.where(ROWS == 50, np.nan, Y))
    estimates = gvi.report(gvi.sample(model=model, **ROBUST), model).estimates
    assert set(estimates.index) == {"a", "b", "s", "y_unobserved[0]"}


def test_missing_responses_that_cannot_be_drawn_afterwards_are_named():
    with pm.Model():
        pm.ZeroInflatedPoisson("y", 0.7, rate(X), observed=np.where(ROWS == 50, np.nan, COUNTS))
        with pytest.raises(gvi.GVIError, match=r"'y' has missing values.*Drop those rows"):
            gvi.sample()


def test_a_forecast_does_not_start_from_a_step_that_has_no_weight():
    y, noise = np.full(100, 10.0), np.random.default_rng(2).normal(size=100)
    for t in range(1, 100):
        y[t] = 2 + 0.8 * y[t - 1] + noise[t]

    def forecast(y, **options):
        with pm.Model(coords={"t": range(len(y))}) as model:
            rho, first = pm.Normal("rho", 0, 3, shape=2), pm.Normal.dist(0, 10)
            pm.AR(
                "y",
                rho,
                sigma=pm.HalfNormal("s", 3),
                constant=True,
                init_dist=first,
                observed=y,
                dims="t",
            )
        idata = gvi.sample(model=model, random_seed=0, **options)
        found = gvi.predict(idata, model, coords={"t": range(len(y), 103)}, random_seed=0)
        return found.predictions["y"].mean(("chain", "draw"))[-3:]

    wrong = np.r_[y[:-1], 40]
    assert_allclose(forecast(wrong, sample_weight=wrong < 40), forecast(y[:-1]), atol=0.15)


@pytest.mark.parametrize(
    "levels",
    [
        [0, 1, 10, 100],
        [0.25, 0.5, 1, 2, 4, 24],
        [0, 1, 7, 30, 365],
        [-30, 0, 1, 2, 3],
        [0, 1, 2, 64],
    ],
)
def test_the_top_level_of_a_balanced_design_is_no_code(levels):
    column = np.tile(levels, 40).astype(float)
    assert not are_far(column[:, None]).any()
    column[:6] = 99999
    assert_array_equal(np.flatnonzero(are_far(column[:, None])), range(6))


@pytest.mark.parametrize("code", [9, -9])
@pytest.mark.parametrize("share", [0.3, 0.7])
def test_a_rare_nine_among_zeros_and_ones_is_a_code(code, share):
    column = np.where(ROWS < 4, code, 120 * share > ROWS)
    assert_array_equal(np.flatnonzero(are_far(column[:, None])), range(4))


def test_the_ordinary_fit_of_a_report_counts_the_coded_rows():
    idata = gvi.sample(model=(model := line(CODED, Y)), **ROBUST)
    ordinary = gvi.report(idata, model).undiscounted.loc["b"]
    assert abs(ordinary["mean"] - np.polyfit(CODED, Y, 1)[0]) < 0.3 * ordinary["sd"]


def test_a_code_in_the_location_of_a_centred_effect_leaves_out_its_group():
    def hierarchy(w, group, y):
        with pm.Model() as model:
            location = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * w
            effect = pm.Normal("effect", location, pm.HalfNormal("between", 1))
            pm.Normal("y", effect[group], pm.HalfNormal("s", 2), observed=y)
        return model

    rng, group, w = np.random.default_rng(3), ROWS % 30, X[:30]
    y = (2 * w + rng.normal(0, 0.7, 30))[group] + rng.normal(size=120)
    without = hierarchy(w[1:], group[group > 0] - 1, y[group > 0])
    assert_same_slope(hierarchy(np.r_[9999, w[1:]], group, y), without)


def test_a_column_that_was_centred_with_its_codes_is_warned_of():
    with pytest.warns(gvi.ConvergenceWarning, match="prior of 'a' holds it"):
        gvi.sample(model=line(CODED - CODED.mean(), Y), **ROBUST)


def survival(x, times, is_censored):
    with pm.Model() as model:
        event = pm.Weibull.dist(pm.HalfNormal("shape", 3), rate(x))
        pm.Censored("y", event, None, np.where(is_censored, times, np.inf), observed=times)
    return model


def test_a_time_that_is_censored_far_out_keeps_its_log_density():
    model = survival(np.zeros(2), np.array([1.0, 9999.0]), [False, True])
    term = Scored.of(ModelGraph(model).observations["y"], gvi.LogLoss())
    theta = np.log([[1.5, 2.0, 1.0]])
    expected = stats.weibull_min(1.5, scale=2).logsf(9999)
    assert term.pointwise(["logp"], theta)[0][0, 1] == pytest.approx(expected)


@pytest.mark.parametrize("code", [999, pytest.param(1e7, marks=pytest.mark.slow)])
def test_codes_among_censored_times_have_no_say(code):
    rng = np.random.default_rng(0)
    x, limits = rng.normal(size=300), rng.uniform(0, 3, 300)
    events = rng.weibull(1.5, 300) * np.exp(1 + 0.5 * x)
    times, is_censored = np.minimum(events, limits), limits < events
    without = survival(x[18:], times[18:], is_censored[18:])
    times[:18] = code
    assert_same_slope(survival(x, times, is_censored), without)


@pytest.mark.parametrize("code", [99, -999, 98, 1e30])
def test_a_code_that_is_as_common_as_an_answer_is_still_one(code):
    column = np.tile([1, 2, 3, 4, 5, code], 20)
    assert_array_equal(are_far(column[:, None].astype(float))[:, 0], column == code)


@pytest.mark.parametrize(
    ("likelihood", "code"),
    [(pm.Gumbel, -9999), pytest.param(pm.Wald, 1e-6, marks=pytest.mark.slow)],
)
def test_responses_far_out_in_a_light_tail_have_no_say(likelihood, code):
    def build(x, y):
        with pm.Model() as model:
            likelihood("y", rate(x), pm.HalfNormal("s", 20), observed=y)
        return model

    y = pm.draw(likelihood.dist(np.exp(1 + 0.5 * X), 2), random_seed=0)
    assert_same_slope(build(X, np.where(ROWS < 10, code, y)), build(X[10:], y[10:]))


def test_a_fit_that_follows_values_far_too_small_is_not_ranked_first():
    y = np.random.default_rng(4).gamma(4, np.exp(1 + 0.5 * X) / 4)
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 10)
        pm.Gamma("y", shape, shape / rate(X), observed=np.where(ROWS < 10, 1e-6, y))
    fits = {
        "plain": gvi.sample(model=model, random_seed=0),
        "robust": gvi.sample(model=model, **ROBUST),
    }
    assert gvi.compare(fits, model).loc[("score", "rank"), "robust"] == 0
