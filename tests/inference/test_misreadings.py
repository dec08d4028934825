"""Graphs, times and labels that are easy to misread. Each has a closed form or is refused."""

import tracemalloc

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_gvi as gvi
from pymc_gvi.inputs import as_pandas

QUIET = {"random_seed": 0, "progressbar": False}
WALK = np.random.default_rng(0).normal(0.5, 1, 40).cumsum()
DAYS = pd.date_range("2024-03-01", periods=43)
TIMES = {
    "text": DAYS.strftime("%Y-%m-%d"),
    "day first": DAYS.strftime("%d/%m/%Y"),
    "zoned": DAYS.tz_localize("Europe/Berlin"),
    "zoned hours": pd.date_range("2024-03-30", periods=43, freq="h", tz="Europe/Berlin"),
    "periods": DAYS.to_period(),
    "dates": DAYS.date,
}


def walk(labels, y=WALK, steps=pm.Normal):
    with pm.Model(coords={"day": labels}) as model:
        step = steps.dist(mu=pm.HalfNormal("drift", 2), sigma=1)
        pm.RandomWalk(
            "y", init_dist=pm.Normal.dist(0, 9), innovation_dist=step, observed=y, dims="day"
        )
    return gvi.sample(model=model, **QUIET), model


def forecast(idata, model, days):
    found = gvi.predict(idata, model, coords={"day": days}, random_seed=0).predictions["y"]
    return found.mean(("chain", "draw")).to_numpy() - float(
        idata.posterior["drift"].mean()
    ) * np.arange(1, len(days) + 1)


@pytest.mark.parametrize("kind", TIMES)
def test_any_dates_are_saved_forecast_and_checked_for_gaps(kind, tmp_path):
    times = TIMES[kind]
    idata, model = walk(times[:40])
    idata.to_netcdf(tmp_path / "fit.nc")
    saved = az.from_netcdf(tmp_path / "fit.nc")
    assert forecast(saved, model, times[40:]) == pytest.approx(WALK[-1], abs=0.1)
    with pytest.raises(gvi.GVIError, match="equal steps"):
        forecast(idata, model, times[41:])


def test_a_series_stored_newest_first_is_not_forecast_from_its_oldest_row():
    with pytest.raises(gvi.GVIError, match="oldest first"):
        forecast(*walk(DAYS[:40][::-1]), DAYS[40:])


def test_a_walk_with_gamma_steps_goes_on_from_its_end():
    y = np.random.default_rng(0).gamma(4, 0.5, 40).cumsum()
    assert forecast(*walk(range(40), y, pm.Gamma), [40, 41]) == pytest.approx(y[-1], abs=0.1)


def test_a_walk_may_have_a_drift_for_each_step():
    x = np.cos(np.arange(39))
    with pm.Model():
        pm.GaussianRandomWalk("y", pm.Flat("b") * x, 1, init_dist=pm.Normal.dist(), observed=WALK)
        draws = gvi.sample(**QUIET).posterior["b"]
    assert draws.mean() == pytest.approx(x @ np.diff(WALK) / (x @ x), abs=0.02)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
@pytest.mark.filterwarnings("ignore:.*autocorrelated")
def test_no_variable_shows_the_future(order):
    step = 5.0 * (np.arange(40) >= 20)[order]
    with pm.Model(coords={"day": DAYS[:40][order]}) as model:
        level = pm.Flat("level")
        pm.Normal("y", level, 1, observed=step, dims="day")
        pm.Normal("z", level, 1, observed=step, dims="day")
    scores = gvi.loo(
        gvi.sample(model=model, **QUIET), model, future=True, folds=2, observed="y", random_seed=0
    )
    exact = -(25 / 1.025 + np.log(2 * np.pi * 1.025)) / 2
    assert scores.elpd_i.sel(day=DAYS[20]) == pytest.approx(exact, abs=0.1)


def test_complex_numbers_and_whole_numbers_below_zero():
    with pm.Model():
        pm.Deterministic("size", pt.abs(pm.Normal("a", 3, 0.01) + 4j))
        k = pm.Truncated("k", pm.DiscreteUniform.dist(-3, 3), upper=1)
        pm.Normal("y", k, 0.1, observed=-2)
        posterior = gvi.sample(**QUIET).posterior
    assert posterior["size"].mean() == pytest.approx(5, abs=0.01) and (posterior["k"] == -2).all()


@pytest.mark.parametrize("backend", ["numpy", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_scan_whose_shapes_change_with_its_step(backend):
    with pm.Model():
        sums = pytensor.scan(
            lambda t, a: a * pt.arange(5.0)[:t].sum(),
            [pt.arange(1, 6)],
            non_sequences=[pm.Flat("a")],
            return_updates=False,
        )
        pm.Normal("y", sums, 1, observed=2 * np.arange(5).cumsum())
        draws = gvi.sample(200, backend=backend, **QUIET).posterior["a"]
    assert draws.mean() == pytest.approx(2, abs=0.02)


def means(y, labels=None, centre=0):
    with pm.Model(coords={"row": range(len(y)) if labels is None else labels}) as model:
        pm.Normal("y", pm.Normal("mu", centre, 1), 1, observed=y, dims="row")
    return model


def test_a_report_refuses_rows_in_another_order():
    with pytest.raises(gvi.GVIError, match="another order"):
        gvi.report(gvi.sample(model=means(WALK), **QUIET), means(WALK[::-1]))


def test_a_series_of_clusters_is_matched_by_label():
    clusters = pd.Series(np.arange(40) // 4, [f"row {i}" for i in range(40)])
    one, other = (
        gvi.sample(model=means(WALK, clusters.index), calibrate=x, **QUIET).posterior["mu"]
        for x in (clusters.to_numpy(), clusters.sample(frac=1, random_state=0))
    )
    assert one.equals(other)


def test_lazy_frames_and_arrow_keep_their_names_and_their_gaps():
    import dask.dataframe as dd
    import polars as pl
    import pyarrow as pa

    frame = pd.DataFrame({"b": [1.0, 2], "a": [3.0, 4]})
    for other in (dd.from_pandas(frame, 1), pa.record_batch(frame), pl.from_pandas(frame).lazy()):
        assert as_pandas(other).equals(frame)
    assert as_pandas(pa.chunked_array([pa.array([None, "a"]).dictionary_encode()])).isna()[0]


def test_arviz_takes_the_error_of_scores_by_group_over_the_groups():
    models, group = [means(WALK / 4, centre=x) for x in (0, 9)], np.arange(40) // 8
    a, b = (gvi.loo(gvi.sample(model=x, **QUIET), x, folds=group, random_seed=0) for x in models)
    gaps = np.bincount(group, a.row_elpd - b.row_elpd)
    assert az.compare({"a": a, "b": b})["dse"].max() == pytest.approx(
        np.sqrt(5 * gaps.var()), rel=0.15
    )


def test_mixed_labels_do_not_make_pymc_predict_from_the_prior():
    with pm.Model(coords={"kind": [1, 2, "other"]}):
        pm.Normal("y", pm.Normal("mu", 0, 100, dims="kind"), 1, observed=[1, 2, 3], dims="kind")
        found = pm.sample_posterior_predictive(gvi.sample(50, **QUIET), **QUIET)
    assert found.posterior_predictive["y"].std() < 3


def test_a_fit_under_renyi_pickles():
    approx = gvi.fit(model=means(WALK), divergence=gvi.Renyi(0.5), **QUIET)
    one, other = (
        x.sample(random_seed=0) for x in (approx, cloudpickle.loads(cloudpickle.dumps(approx)))
    )
    assert one.posterior["mu"].equals(other.posterior["mu"])


def test_loo_holds_little_more_than_its_limit_counts():
    model = means(np.random.default_rng(0).normal(size=1000))
    idata = gvi.sample(model=model, loss=gvi.BetaLoss(), **QUIET)
    tracemalloc.start()
    gvi.loo(idata, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / (8 * 1000 * 4000) < 4
