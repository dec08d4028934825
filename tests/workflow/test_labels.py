"""Labels and times say which row is which, in whatever form they come."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_gvi as gvi
from pymc_gvi.times import as_dates

QUIET = {"random_seed": 0, "progressbar": False}
MONTHS = pd.date_range("2022-01-01 15:30", periods=30, freq="MS")
RISING = np.arange(24.0) + np.random.default_rng(0).normal(0, 0.2, 24)


def walk(labels):
    with pm.Model(coords={"t": labels}) as model:
        drift, first = pm.Normal("drift"), pm.Normal.dist(0, 30)
        pm.GaussianRandomWalk(
            "y", drift, pm.HalfNormal("s"), init_dist=first, observed=RISING, dims="t"
        )
    return model


@pytest.mark.parametrize(
    ("fitted", "new"),
    [([1, 2], [1, 2, 7.5]), ([1.0, 2.0], [1, 2, 7]), (np.float32([0.1, 0.2]), [0.1, 0.2, 0.7])],
)
def test_a_group_keeps_its_posterior_when_its_label_changes_type(fitted, new):
    with pm.Model(coords={"dose": fitted}) as model:
        pm.Normal("y", pm.Normal("m", 0, 100, dims="dose"), 0.1, observed=[-10, 10], dims="dose")
    idata = gvi.sample(model=model, **QUIET)
    found = gvi.predict(idata, model, coords={"dose": new}, var_names="m", random_seed=0)
    assert_allclose(found.predictions["m"].mean(("chain", "draw"))[:2], [-10, 10], atol=0.05)


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%m/%Y", "%b-%y", "%b-%Y", "%YM%m"]
)
def test_dates_are_read_with_a_clock_or_as_months(form):
    assert (as_dates(MONTHS.strftime(form)).normalize() == MONTHS.normalize()).all()


def test_weeks_and_quarters_are_read():
    assert list(as_dates(["2020-W53", "2021-W01"])) == list(
        pd.to_datetime(["2020-12-28", "2021-01-04"])
    )
    assert list(as_dates(["Q4 2016", "Q1 2017"])) == list(
        pd.to_datetime(["2016-10-01", "2017-01-01"])
    )


def test_a_forecast_in_durations_must_not_skip_steps():
    hours = pd.to_timedelta(range(30), "h")
    idata = gvi.sample(model=(model := walk(hours[:24])), **QUIET)
    found = gvi.predict(idata, model, coords={"t": hours[24:26]}, random_seed=0)
    assert_allclose(found.predictions["y"].mean(("chain", "draw")), [24, 25], atol=0.4)
    with pytest.raises(gvi.GVIError, match="equal steps"):
        gvi.predict(idata, model, coords={"t": hours[28:]})


def test_new_steps_are_placed_by_their_index_or_refused():
    idata = gvi.sample(model=(model := walk(MONTHS[:24])), **QUIET)
    table = gvi.anomalies(idata, model, {"y": pd.Series([24.0, 60.0], MONTHS[24:26])})
    assert_allclose(table["expected"], [24, 25], atol=0.4)
    assert list(table["tail_probability"] < 1e-3) == [False, True]
    with pytest.raises(gvi.GVIError, match="which steps"):
        gvi.anomalies(idata, model, {"y": [24.0, 60.0]})


def test_responses_in_another_order_meet_their_own_predictors():
    y = pd.Series(RISING, [f"p{i}" for i in range(24)])
    with pm.Model(coords={"row": y.index}) as model:
        mean = pm.Normal("b", 0, 9) * pm.Data("x", np.arange(24.0), dims="row")
        pm.Normal("y", mean, 0.2, observed=y, dims="row")
    table = gvi.anomalies(gvi.sample(model=model, **QUIET), model, {"y": y[::-1]})
    assert_allclose(table.loc[y.index, "expected"], np.arange(24), atol=0.2)


def test_weights_are_matched_to_a_bambi_models_rows_by_their_index():
    frame = pd.DataFrame({"y": RISING, "w": 1 * (np.arange(24) < 12)})
    model = pytest.importorskip("bambi").Model("y ~ 1", frame)
    idata = gvi.sample(model=model, sample_weight=frame["w"][::-1], **QUIET)
    assert idata.posterior["Intercept"].mean() == pytest.approx(RISING[:12].mean(), abs=0.2)
    with pytest.raises(gvi.GVIError, match="no rows"):
        gvi.anomalies(idata, model, frame[:0])
