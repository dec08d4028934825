"""GVI in the place of ``pm.sample``."""

import warnings

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
Y = np.random.default_rng(0).normal(size=(40, 2))


def two_levels(y=Y):
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        pm.Normal("y", pm.Normal("level", 0, 100, shape=2), 1, observed=y)
    return model


def test_the_keywords_of_pm_sample():
    asked = {"log_likelihood": True, "dims": {"level": ["side"]}}
    idata = gvi.sample(
        model=(model := two_levels()),
        tune=5,
        cores=2,
        chains=None,
        initvals={"level": [1, 1]},
        idata_kwargs=asked,
        **QUIET,
    )
    assert idata.posterior["level"].sel(side="right").mean() == pytest.approx(
        Y[:, 1].mean(), abs=0.02
    )
    assert idata.log_likelihood["y"].shape == (4, 1000, 40, 2)
    assert not idata.sample_stats["diverging"].any() and idata.posterior.attrs["sampling_time"] > 0
    assert gvi.restore(idata, model).converged and not model.named_vars_to_dims


@pytest.mark.parametrize(
    "options", [{"step": 1}, {"return_inferencedata": False}, {"idata_kwargs": {"log_prior": True}}]
)
def test_a_keyword_that_cannot_be_honoured_is_named(options):
    with pytest.raises(gvi.GVIError, match=next(iter(options))):
        gvi.sample(model=two_levels(), **options)


def test_the_block_fits_by_gvi_and_undoes_itself():
    original = pm.sample
    with (
        pytest.raises(KeyError),
        gvi.as_sampler(loss=gvi.BetaLoss()),
        two_levels(np.r_[Y, [[99, 99]]]),
    ):
        idata = pm.sample(200, tune=1000, chains=2, **QUIET)
        raise KeyError
    assert pm.sample is original
    assert_allclose(idata.posterior["level"].mean(("chain", "draw")), Y.mean(axis=0), atol=0.1)
    with pytest.raises(gvi.GVIError, match="'los'"), gvi.as_sampler(los=1):
        pass


def test_a_warning_that_the_caller_hides_is_given_on_leaving():
    with (
        pytest.warns(gvi.ConvergenceWarning, match="time limit"),
        gvi.as_sampler(time_limit=1e-9),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        pm.sample(model=two_levels(), **QUIET)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_bambi_fits_predicts_and_reports_inside_the_block(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(5, 1, 90), "g": list("abcdef") * 15}, 100 + np.arange(90))
    rows["y"] = 1 + 2 * rows.x + rng.normal(0, 0.3, 90) + 30 * (rows.index == 150)
    clean = np.polyfit(*rows.drop([103, 107, 150])[["x", "y"]].to_numpy().T, 1)
    rows.loc[103, "x"], rows.loc[107, "x"] = np.nan, 9999
    model = bambi.Model("y ~ x + (1|g)", rows, dropna=True)
    with gvi.as_sampler(loss=gvi.BetaLoss()):
        model.fit(draws=500, chains=4, **QUIET).to_netcdf(tmp_path / "fit.nc")
    idata = az.from_netcdf(tmp_path / "fit.nc")
    new = pd.DataFrame({"x": [4.0, 6], "g": "a", "y": [9.0, 0]}, ["usual", "odd"])
    found = model.predict(idata, data=new, inplace=False).posterior["mu"].mean(("chain", "draw"))
    assert_allclose(found, np.polyval(clean, [4, 6]), atol=0.15)
    listed = gvi.report(idata, model).discounted.set_index("label")
    assert listed.loc["150", ["x", "g"]].tolist() == rows.loc[150, ["x", "g"]].tolist()
    assert set(listed.index) == {"107", "150"}
    tails = gvi.anomalies(idata, model, new)["tail_probability"]
    assert tails["usual"] > 0.5 and tails["odd"] < 1e-30


def test_a_copy_that_lists_its_variables_in_another_order_is_restored():
    def build(order):
        with pm.Model() as model:
            found = {name: pm.Normal(name, 0, 5) for name in order}
            pm.Normal("y", found["a"], pt.exp(found["b"]), observed=Y[:, 0] + 3)
        return model

    idata = gvi.sample(model=build("ab"), **QUIET)
    again = gvi.restore(idata, build("ba")).sample(2000, random_seed=0).posterior
    assert again["a"].mean() == pytest.approx(Y[:, 0].mean() + 3, abs=0.03)


def test_a_later_fit_by_another_method_is_not_read_as_ours():
    idata = gvi.sample(model=two_levels(), loss=gvi.BetaLoss(), **QUIET)
    idata["posterior"].attrs = {"created_at": "later", "inference_library": "pymc"}
    with pytest.raises(gvi.GVIError, match="no 'observation_weights'"):
        gvi.observation_weights(idata)
