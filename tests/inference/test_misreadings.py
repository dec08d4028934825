"""Graphs, times and labels that are easy to misread. Each has a closed form or is refused."""

import subprocess
import sys
import tracemalloc

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.inference.objective.partitioned import shared_out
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


def test_months_with_the_day_first_are_read_by_their_even_steps():
    months = pd.date_range("2021-01-01", periods=46, freq="MS").strftime("%d/%m/%Y")
    idata, model = walk(months[:40])
    assert forecast(idata, model, months[40:42]) == pytest.approx(WALK[-1], abs=0.1)
    with pytest.raises(gvi.GVIError, match="equal steps"):
        forecast(idata, model, months[45:])


def test_dates_that_can_be_read_both_ways_are_refused_where_that_matters():
    idata, model = walk([f"01/{x:02}/2021" for x in range(1, 13)], WALK[:12])
    with pytest.raises(gvi.GVIError, match="day or the month first"):
        forecast(idata, model, ["01/01/2022"])


@pytest.mark.parametrize("kind", ["periods", "zoned"])
def test_labels_are_saved_from_any_group_and_still_equal_the_models(kind, tmp_path):
    with pm.Model(coords={"day": TIMES[kind][:3]}):
        pm.Normal("y", pm.Normal("a", 0, 100, dims="day"), 1, observed=[50, 60, 70], dims="day")
        idata = gvi.sample(100, **QUIET)
        again = pm.sample_posterior_predictive(idata, **QUIET).posterior_predictive["y"]
    assert again.mean(("chain", "draw")).values == pytest.approx([50, 60, 70], abs=0.3)
    assert type(idata).__module__.startswith(("xarray", "arviz"))
    idata.posterior.to_netcdf(tmp_path / "draws.nc")
    with xr.open_datatree(tmp_path / "draws.nc") as saved:
        assert [x["a"].shape for x in saved.subtree if "a" in x.data_vars] == [(4, 100, 3)]


def test_ordered_categories_keep_their_order_in_any_library():
    import polars as pl

    seasons = ["spring", "summer", "autumn", "winter"]
    with pm.Model() as model:
        level = pm.Normal("level")
        for name, count in (("y", 8), ("z", 6)):
            pm.Normal(name, level, observed=WALK[:count] / 10)
    times = {
        "y": pl.Series(np.repeat(seasons, 2), dtype=pl.Enum(seasons)),
        "z": pd.Categorical(np.repeat(seasons[:3], 2), seasons[:3], ordered=True),
    }
    scores = gvi.loo(
        gvi.sample(model=model, **QUIET), model, folds=times, future=True, random_seed=0
    )
    assert scores.elpd_i["observation"].values.tolist() == [
        "y[4]",
        "y[5]",
        "y[6]",
        "y[7]",
        "z[4]",
        "z[5]",
    ]
    assert scores.kind == "lfo_cv"


def test_a_distribution_is_not_known_by_its_name():
    with pm.Model():
        pm.CustomDist(
            "y",
            pm.Normal("mu", 0, 100),
            dist=lambda mu, size: pm.Normal.dist(mu, 1, size=size),
            class_name="WeightedNormal",
            observed=WALK,
        )
        mu = gvi.sample(**QUIET).posterior["mu"]
    assert [mu.mean(), mu.std()] == pytest.approx([WALK.mean(), 40**-0.5], rel=0.04)


def test_a_series_that_is_drawn_in_a_scan_is_refused_under_a_robust_loss():
    def decaying(keep, size):
        def advance(last, keep):
            new = pm.Normal.dist(keep * last)
            return new, pm.pytensorf.collect_default_updates([new])

        return pytensor.scan(advance, None, [pt.zeros(())], [keep], n_steps=40)[0]

    with pm.Model(), pytest.raises(gvi.GVIError, match=r"'y'.*pm\.AR"):
        pm.CustomDist("y", pm.Normal("keep"), dist=decaying, observed=WALK)
        gvi.sample(loss=gvi.BetaLoss(), **QUIET)


def test_indicators_under_a_conjugate_prior_match_enumeration():
    rng = np.random.default_rng(0)
    X, states = rng.normal(size=(30, 2)), np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    y = X @ [1, 0.3] + rng.normal(size=30)
    logs = [
        stats.multivariate_t(shape=(np.eye(30) + (X * s) @ X.T) / 2, df=4).logpdf(y) for s in states
    ]
    with pm.Model():
        sigma = pm.InverseGamma("sigma2", 2, 1) ** 0.5
        theta = pm.Bernoulli("used", 0.5, shape=2) * pm.Normal("slope", 0, sigma, shape=2)
        pm.Normal("y", X @ theta, sigma, observed=y)
        found = gvi.sample(correct=True, **QUIET).posterior["used"].mean(("chain", "draw"))
    assert found.values == pytest.approx(special.softmax(logs) @ states, abs=0.05)


@pytest.mark.parametrize("angles", [1, 3])
def test_the_evidence_counts_one_turn_of_an_angle(angles):
    with pm.Model():
        pm.VonMises("angle", 0, 1.5, shape=angles)
        pm.Normal("y", pm.Normal("m"), 1, observed=0.7)
        found = gvi.evidence(gvi.sample(200, **QUIET))
    assert found.log == pytest.approx(stats.norm.logpdf(0.7, 0, 2**0.5), abs=0.05)


def test_rows_are_shared_among_partitions_beyond_a_billion():
    parts = shared_out([3 * 10**9, 0, 10**9], 4000, np.random.default_rng(0))
    assert list(map(len, parts)) == pytest.approx([3000, 0, 1000], abs=100)
    assert parts[2].min() >= 0 and parts[2].max() < 10**9


def test_the_sparse_family_takes_its_stated_number_of_coefficients():
    rng = np.random.default_rng(0)
    with pm.Model():
        level = pm.GaussianRandomWalk(
            "level", 0, pm.HalfNormal("step"), init_dist=pm.Normal.dist(), shape=300
        )
        mean = level + rng.normal(size=(300, 200)) @ pm.Normal("b", shape=200)
        pm.Normal("y", mean, 1, observed=rng.normal(size=300))
        assert gvi.GVI(family="sparse").plan.family == "sparse"


@pytest.mark.slow
def test_a_fit_leaves_the_precision_of_jax_to_its_users():
    program = """
import jax, pymc as pm, pytensor, pytensor.tensor as pt, pymc_gvi as gvi
from pymc_gvi.inference.draw import chains
chains.COMPILER_COST = 0
for backend in ("auto", "jax"):
    with pm.Model() as model:
        pm.Normal("x", 0, pm.HalfNormal("s"), shape=3)
        gvi.sample(backend=backend, correct=True, random_seed=0)
assert not jax.config.jax_enable_x64
x = pt.dscalar()
assert pytensor.function([x], x - 1e9, mode="JAX")(1e9 + 0.25) == 0.25
assert model.compile_logp(mode="JAX")(model.initial_point()) < 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
