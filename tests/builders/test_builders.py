"""Models of pymc-extras and pymc-marketing. These run where the ``builders`` extra is installed."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi

extras = pytest.importorskip("pymc_extras")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
QUIET = {"random_seed": 0, "progressbar": False}


@pytest.mark.parametrize("loss", [gvi.LogLoss(), gvi.BetaLoss()])
def test_a_label_for_each_row_is_summed_out(loss):
    rng = np.random.default_rng(0)
    y = rng.normal(4 * (rng.random(200) < 0.4))
    with pm.Model() as model:
        label = pm.Bernoulli("label", 0.4, shape=200)
        data = y + 50 * (np.arange(200) < 10) * loss.redescends
        pm.Normal("y", pm.Normal("gap", 3, 2) * label, 1, observed=data)
    draws = gvi.sample(model=extras.marginalize(model, ["label"]), loss=loss, **QUIET).posterior[
        "gap"
    ]
    grid, kept = np.linspace(2, 6, 801), y[10 * loss.redescends :]
    densities = 0.6 * stats.norm.pdf(kept) + 0.4 * stats.norm.pdf(kept, grid[:, None])
    mass = special.softmax(np.log(densities).sum(axis=1) + stats.norm(3, 2).logpdf(grid))
    assert draws.mean() == pytest.approx(mass @ grid, abs=0.06 if loss.redescends else 0.02)


def test_a_chain_of_labels_is_summed_out_under_the_log_loss_only():
    moves, y = (
        np.array([[0.9, 0.1], [0.2, 0.8]]),
        np.array([0.1, -0.3, 2.5, 3.2, 2.9, 0.4, 3.5, 2.2]),
    )
    with pm.Model() as model:
        first = pm.Categorical.dist([0.5, 0.5])
        state = extras.DiscreteMarkovChain("state", P=moves, init_dist=first, shape=len(y))
        pm.Normal("y", pm.Normal("gap", 3, 1) * state, 1, observed=y)
    summed, grid = extras.marginalize(model, ["state"]), np.linspace(0, 6, 601)
    forward = np.full((601, 2), 0.5)
    for value in y:
        forward = forward * stats.norm.pdf(value, np.outer(grid, [0, 1])) @ moves
    mass = forward.sum(axis=1) * stats.norm(3, 1).pdf(grid)
    draws = gvi.sample(model=summed, **QUIET).posterior["gap"]
    assert draws.mean() == pytest.approx(mass @ grid / mass.sum(), abs=0.05)
    with pytest.raises(gvi.GVIError, match="summed out"):
        gvi.sample(model=summed, loss=gvi.BetaLoss(), **QUIET)


def test_a_builder_of_pymc_extras_predicts_saves_and_loads(tmp_path):
    from pymc_extras.linearmodel import LinearModel

    X, builder = pd.DataFrame({"input": np.linspace(0, 1, 60)}), LinearModel()
    y = 1 + 2 * X["input"] + np.random.default_rng(0).normal(0, 0.1, 60) + 9 * (X.index < 3)
    with pytest.raises(gvi.GVIError, match="build_model"):
        gvi.sample(model=builder)
    builder._generate_and_preprocess_model_data(X, y)
    builder.build_model(X, y)
    gvi.sample(250, model=builder, loss=gvi.BetaLoss(), **QUIET)
    builder.save(tmp_path / "fit.nc")
    found = LinearModel.load(tmp_path / "fit.nc").predict(pd.DataFrame({"input": [0.0, 1.0]}))
    assert np.asarray(found) == pytest.approx([1, 3], abs=0.1)


def test_a_media_mix_discounts_odd_weeks_and_keeps_its_own_methods(tmp_path):
    mmm, rng = pytest.importorskip("pymc_marketing.mmm"), np.random.default_rng(0)
    X = pd.DataFrame({"week": pd.date_range("2023-01-02", periods=104, freq="W-MON")})
    X["tv"], X["web"] = rng.gamma(2, size=(2, 104))
    clean = 5 + 3 * np.tanh(X["tv"] / 3) + np.tanh(X["web"] / 3)
    y = (clean + rng.normal(0, 0.2, 104) + 6 * X.index.isin([20, 50, 51])).rename("y")
    builder = mmm.MMM(
        date_column="week",
        channel_columns=["tv", "web"],
        target_column="y",
        adstock=mmm.GeometricAdstock(l_max=4),
        saturation=mmm.LogisticSaturation(),
    )
    builder.build_model(X, y)
    idata = gvi.sample(250, model=builder, loss=gvi.BetaLoss("auto"), **QUIET)
    assert np.flatnonzero(gvi.observation_weights(idata)["y"] < 0.1).tolist() == [20, 50, 51]
    builder.plot.contributions_over_time(var=["channel_contribution"])
    builder.save(str(tmp_path / "fit.nc"))
    found = mmm.MMM.load(str(tmp_path / "fit.nc")).predict(X, progressbar=False)
    assert np.abs(np.ravel(found) * y.max() - clean).mean() < 0.1


def test_a_customer_model_matches_its_own_point_estimate(tmp_path):
    clv, rng = pytest.importorskip("pymc_marketing.clv"), np.random.default_rng(0)
    rates, counts = rng.gamma(4, 1 / 15, 600), rng.integers(1, 9, 600)
    table = pd.DataFrame({"customer_id": range(600), "frequency": counts})
    table["monetary_value"] = rng.gamma(6 * counts, 1 / rates) / counts
    ours, theirs = clv.GammaGammaModel(), clv.GammaGammaModel()
    ours.build_model(table)
    gvi.sample(250, model=ours, **QUIET)
    theirs.fit(table, method="map", progressbar=False)
    ours.save(str(tmp_path / "fit.nc"))
    fits = clv.GammaGammaModel.load(str(tmp_path / "fit.nc")), theirs
    spends = [x.expected_customer_spend(table).mean(("chain", "draw")).values for x in fits]
    assert spends[0] == pytest.approx(spends[1], rel=0.05)


def two_regions():
    rng = np.random.default_rng(0)
    weeks = pd.date_range("2023-01-02", periods=40, freq="W-MON")
    X = pd.DataFrame(
        {"week": [*weeks, *weeks], "geo": np.repeat(["b", "a"], 40), "tv": rng.gamma(2, size=80)}
    )
    clean = (5 + 3 * np.tanh(X["tv"] / 3)) * np.repeat([1, 10], 40)
    return X, (clean * (1 + rng.normal(0, 0.01, 80))).rename("y")


@pytest.mark.parametrize("is_in_block", [True, False])
def test_a_media_mix_of_two_regions_is_saved_with_its_own_sales(is_in_block, tmp_path):
    mmm, (X, y) = pytest.importorskip("pymc_marketing.mmm"), two_regions()
    builder = mmm.MMM(
        date_column="week",
        channel_columns=["tv"],
        target_column="y",
        dims=("geo",),
        adstock=mmm.GeometricAdstock(l_max=2),
        saturation=mmm.LogisticSaturation(),
        scaling={name: {"method": "max", "dims": ()} for name in ("target", "channel")},
    )
    if is_in_block:
        with gvi.as_sampler(loss=gvi.BetaLoss()):
            idata = builder.fit(X, y, draws=250, **QUIET)
    else:
        builder.build_model(X, y)
        idata = gvi.sample(250, model=builder, loss=gvi.BetaLoss(), **QUIET)
    assert gvi.report(idata, builder).discounted.empty
    builder.save(str(tmp_path / "fit.nc"))
    loaded = mmm.MMM.load(str(tmp_path / "fit.nc"))
    scales = loaded.scalers["_target"].to_series()
    assert scales.to_dict() == pytest.approx(y.groupby(X["geo"]).max().to_dict())
    found = loaded.sample_posterior_predictive(X, progressbar=False)["y"].mean("sample").to_series()
    expected = (y / X["geo"].map(scales)).set_axis(pd.MultiIndex.from_frame(X[["week", "geo"]]))
    assert np.abs(found.to_numpy() - expected[found.index].to_numpy()).mean() < 0.02


def test_a_linear_model_fits_predicts_and_loads_inside_the_block(tmp_path):
    from pymc_extras.linearmodel import LinearModel

    X, builder = pd.DataFrame({"input": np.linspace(0, 1, 60)}), LinearModel()
    y = 1 + 2 * X["input"] + np.random.default_rng(0).normal(0, 0.1, 60) + 9 * (X.index < 3)
    with gvi.as_sampler(loss=gvi.BetaLoss()):
        builder.fit(X, y, **QUIET)
    builder.save(tmp_path / "fit.nc")
    found = LinearModel.load(tmp_path / "fit.nc").predict(pd.DataFrame({"input": [0.0, 1.0]}))
    assert np.asarray(found) == pytest.approx([1, 3], abs=0.1)
    builder = LinearModel()
    builder.build_model(X, y)
    with pytest.warns(UserWarning, match="kept none of its data"):
        idata = gvi.sample(model=builder, loss=gvi.BetaLoss(), **QUIET)
    assert idata.posterior["slope"].mean() == pytest.approx(2, abs=0.1)
