"""Weights against repeated rows, and survival data that record no limit for the events."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X, COUNTS = RNG.normal(size=80), RNG.integers(0, 6, 80)
Y = 1 + 2 * X + RNG.normal(size=80)
slow = pytest.mark.slow


def line(x, y, labels=None):
    with pm.Model(coords={"row": range(len(y)) if labels is None else labels}) as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y, dims="row")
    return model


def assert_alike(one, other):
    gaps = gvi.compare({"one": one, "other": other}).loc["distance", "other"]
    assert gaps["mean_shift"] < 0.12 and gaps["sd_ratio"] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    "loss",
    [gvi.LogLoss(), gvi.BetaLoss(), gvi.GammaLoss(), gvi.losses.HuberLoss()],
    ids=repr,
)
def test_weights_equal_repeated_rows(loss):
    y = Y + 15 * (np.arange(80) < 6) * loss.redescends
    weighted = gvi.sample(model=line(X, y), loss=loss, sample_weight=COUNTS, **QUIET)
    repeated = gvi.sample(model=line(X.repeat(COUNTS), y.repeat(COUNTS)), loss=loss, **QUIET)
    assert_alike(repeated, weighted)


def test_a_table_of_counts_is_fitted_as_its_rows_are():
    values = np.r_[np.arange(9), 60]
    counts = np.r_[np.round(500 * stats.poisson(2).pmf(values[:-1])), 20].astype(int)
    fits = []
    for data, weights in ((values.repeat(counts), None), (values, counts)):
        with pm.Model():
            pm.Poisson("y", pm.LogNormal("rate", 0, 2), observed=data)
            fits.append(gvi.sample(loss=gvi.BetaLoss(), sample_weight=weights, **QUIET))
    assert_alike(*fits)


def test_survey_weights_get_the_spread_of_weighted_least_squares():
    rng = np.random.default_rng(1)  # With this many rows, the allowance for few of them is nil.
    weights, x = rng.uniform(200, 2000, 800), rng.normal(size=800)
    design, y = np.c_[np.ones(800), x], rng.normal(1 + 2 * x)
    idata = gvi.sample(model=line(x, y), sample_weight=weights, calibrate=True, **QUIET)
    projection = np.linalg.solve(design.T * weights @ design, design.T * weights)
    residuals = (y - design @ projection @ y) / np.sqrt(1 - np.diag(design @ projection))
    assert idata.posterior["b"].std() == pytest.approx(
        np.linalg.norm(projection[1] * residuals), rel=0.05
    )


def test_weights_are_matched_by_label_and_saved(tmp_path):
    labels = [f"case {i}" for i in range(80)]
    model, shuffled = line(X, Y, labels), pd.Series(COUNTS, labels).sample(frac=1, random_state=0)
    gvi.sample(model=model, sample_weight={"y": shuffled}, **QUIET).to_netcdf(tmp_path / "fit.nc")
    again = gvi.restore(az.from_netcdf(tmp_path / "fit.nc"), model).sample(
        4000, correct=True, random_seed=0
    )
    assert_alike(gvi.sample(model=model, sample_weight=COUNTS, **QUIET), again)


@pytest.mark.parametrize("weights", [-COUNTS, COUNTS[1:], COUNTS * np.nan, {"z": COUNTS}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(gvi.GVIError, match="sample_weight"):
        gvi.sample(model=line(X, Y), sample_weight=weights)


@slow
def test_bambis_weighted_response_equals_repeated_rows():
    bambi = pytest.importorskip("bambi")
    frame = pd.DataFrame({"x": X, "y": Y + 15 * (np.arange(80) < 6), "w": COUNTS + 1})
    models = [bambi.Model("y ~ x", frame.loc[frame.index.repeat(frame.w)])]
    models.append(bambi.Model("weighted(y, w) ~ x", frame))
    assert_alike(*(gvi.sample(model=x, loss=gvi.BetaLoss(), **QUIET) for x in models))


@pytest.mark.parametrize("stand_in", [np.inf, pytest.param(1e6, marks=slow)])
def test_events_with_no_limit_give_the_fit_that_their_true_limits_do(stand_in):
    rng = np.random.default_rng(0)
    life, limit = 3 * rng.weibull(1.5, 300), rng.uniform(0.5, 8, 300)
    fits = []
    for upper in (limit, np.where(life < limit, stand_in, limit)):
        with pm.Model():
            base = pm.Weibull.dist(pm.LogNormal("shape"), pm.LogNormal("scale", 1, 2))
            pm.Censored("t", base, None, upper, observed=np.minimum(life, limit))
            fits.append(gvi.sample(loss=gvi.BetaLoss(), **QUIET))
    assert_alike(*fits)
    assert "censoring is independent" in fits[1].posterior.attrs["cautions"]


@slow
def test_a_censored_variable_with_dims_is_one_without():
    dims = pytest.importorskip("pymc.dims")
    if not hasattr(dims, "Censored"):
        pytest.skip("This PyMC has no pymc.dims.Censored.")
    y = np.maximum(Y, 0) + 30 * (np.arange(80) < 3)
    with pm.Model():
        pm.Censored("y", pm.Normal.dist(pm.Normal("mu", 0, 3), 2), 0, None, observed=y)
        plain = gvi.sample(loss=gvi.BetaLoss(), **QUIET)
    with pm.Model(coords={"row": range(80)}):
        base, data = dims.Normal.dist(dims.Normal("mu", 0, 3), 2), dims.as_xtensor(y, dims=("row",))
        dims.Censored("y", base, lower=0.0, upper=None, observed=data, dims="row")
        labelled = gvi.sample(loss=gvi.BetaLoss(), **QUIET)
    assert_alike(plain, labelled)


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_a_row_whose_response_is_missing_has_a_weight_too():
    y, is_present = np.where(np.arange(80) < 5, np.nan, Y), np.arange(80) >= 5
    idata = gvi.sample(model=line(X, y), sample_weight=COUNTS, **QUIET)
    slope = np.polyfit(X[is_present], Y[is_present], 1, w=COUNTS[is_present] ** 0.5)[0]
    assert idata.posterior["b"].mean() == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("is_fitted_first", [False, pytest.param(True, marks=slow)])
def test_survey_weights_leave_group_effects_their_spread(is_fitted_first):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(20), 8)
    y, weights = rng.normal(50, 5, 20)[group] + rng.normal(0, 8, 160), np.full(160, 500)
    with pm.Model():
        effect = pm.Normal("effect", pm.Normal("mu", 50, 20), 5, shape=20)
        pm.Normal("y", effect[group], 8, observed=y)
        if is_fitted_first:
            idata = gvi.fit(sample_weight=weights, **QUIET).sample(4000, calibrate=True)
        else:
            idata = gvi.sample(sample_weight=weights, calibrate=True, **QUIET)
    sds = idata.posterior["effect"].std(("chain", "draw"))
    assert sds.median() == pytest.approx((1 / 25 + 8 / 64) ** -0.5, rel=0.1)


@slow
def test_a_life_table_is_fitted_as_its_rows_are():
    rng = np.random.default_rng(0)
    times, ends = (
        np.ceil(rng.weibull(1.5, 3000) * 20),
        rng.choice([12, 24, 40], 3000, p=[0.7, 0.2, 0.1]),
    )
    rows = pd.DataFrame(
        {"y": np.minimum(times, ends), "upper": np.where(times < ends, np.inf, ends)}
    )
    table, scales = rows.value_counts().reset_index(), []
    for frame in (rows, table):
        with pm.Model():
            base = pm.Weibull.dist(pm.HalfNormal("shape", 3), pm.HalfNormal("scale", 50))
            pm.Censored("y", base, None, frame["upper"].to_numpy(), observed=frame["y"].to_numpy())
            idata = gvi.sample(loss=gvi.BetaLoss(), sample_weight=frame.get("count"), **QUIET)
        scales.append(idata.posterior["scale"])
    assert float(scales[1].mean()) == pytest.approx(
        float(scales[0].mean()), abs=float(scales[0].std())
    )


@slow
def test_a_few_rows_that_count_among_very_many_hold_against_their_outliers():
    rng = np.random.default_rng(0)
    x, place = rng.normal(size=70_000), np.arange(70_000)
    y = rng.normal(1 + 2 * x) + 10 * ((place < 100) | (place >= 400))
    idata = gvi.sample(model=line(x, y), loss=gvi.BetaLoss(), sample_weight=place < 400, **QUIET)
    assert idata.posterior["a"].mean() == pytest.approx(
        np.polyfit(x[100:400], y[100:400], 1)[1], abs=0.1
    )
