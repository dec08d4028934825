"""A code in a predictor has no say in a robust fit, and a skewed column keeps its rows."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special

import pymc_gvi as gvi
from pymc_gvi.estimators import GVIRegressor
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.predictors import far_rows
from pymc_gvi.spreads import are_far

QUIET = {"random_seed": 0, "progressbar": False}
ROBUST = {"loss": gvi.BetaLoss(), **QUIET}
rng = np.random.default_rng(0)
CLEAN = pd.DataFrame({"heat": rng.normal(15, 6, 150), "wind": rng.normal(size=150)})
CLEAN["y"] = 1 + 0.1 * CLEAN["heat"] + CLEAN["wind"] + rng.normal(size=150)
CLEAN["site"] = (np.arange(150) % 10).astype(str)
CLEAN["rain"] = 1 * (rng.random(150) < special.expit((CLEAN["heat"] - 15) / 5))


def coded(code, column="heat"):
    return CLEAN.assign(**{column: CLEAN[column].mask(CLEAN.index < 6, code)})


def build(frame):
    with pm.Model(coords={"term": ["heat", "wind"]}) as model:
        slopes = pm.Normal("b", 0, 5, dims="term")
        mean = pm.Normal("a", 0, 5) + frame[["heat", "wind"]].to_numpy() @ slopes
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=frame["y"])
    return model


def assert_same(one, other, names):
    for name in names:
        a, b = (x.posterior[name].values for x in (one, other))
        assert_allclose((a.mean((0, 1)) - b.mean((0, 1))) / b.std((0, 1)), 0, atol=0.3)
        assert_allclose(a.std((0, 1)), b.std((0, 1)), rtol=0.15)


@pytest.mark.parametrize("code", [-99, 9999, 1e37])
def test_rows_with_a_code_are_left_out_and_the_column_is_named(code):
    idata = gvi.sample(model=(model := build(coded(code))), **ROBUST)
    assert_same(idata, gvi.sample(model=build(CLEAN[6:]), **ROBUST), "abs")
    weights = gvi.observation_weights(idata)["y"].values
    assert (weights[:6] == 0).all()
    assert (weights[6:] > 0).all()
    assert "'b[heat]'" in " ".join(gvi.report(idata, model).findings["message"])


def test_a_code_that_overflows_at_the_start_is_left_out():
    counts = np.random.default_rng(0).poisson(np.exp(0.1 * CLEAN["heat"]))
    with pm.Model():
        rate = pm.math.exp(pm.HalfNormal("b", 0.2) * pm.Data("heat", coded(1e37)["heat"]))
        pm.Poisson("y", rate, observed=counts)
        posterior = gvi.sample(**ROBUST).posterior
    assert float(posterior["b"].mean()) == pytest.approx(0.1, abs=0.01)
    assert "the column of 'heat'" in posterior.attrs["cautions"]


def test_a_number_as_the_weight_keeps_every_row():
    idata = gvi.sample(model=build(coded(-99)), loss=gvi.BetaLoss(1.5, weight=1), **QUIET)
    assert "far beyond" not in idata.posterior.attrs["cautions"]


@pytest.mark.parametrize("code", [9999, 1e12, 1e37])
def test_a_code_in_the_response_has_no_say(code):
    idata = gvi.sample(model=build(coded(code, "y")), **ROBUST)
    assert idata.posterior.attrs["converged"]
    assert_same(idata, gvi.sample(model=build(CLEAN[6:]), **ROBUST), "ab")


def test_the_rows_that_were_left_out_are_saved_and_scored(tmp_path):
    model = build(coded(-99))
    (idata := gvi.sample(model=model, **ROBUST)).to_netcdf(tmp_path / "fit.nc")
    more = gvi.restore(az.from_netcdf(tmp_path / "fit.nc"), model).sample(4000, random_seed=1)
    assert_same(more, idata, "abs")
    assert (gvi.observation_weights(more)["y"][:6] == 0).all()
    for folds in (None, 3):
        assert gvi.loo(idata, model, folds=folds, random_seed=0).n_data_points == 150


def test_a_column_that_was_standardised_with_its_codes_is_warned_of():
    frame = coded(-9999)
    frame["heat"] = (frame["heat"] - frame["heat"].mean()) / frame["heat"].std()
    with pytest.warns(gvi.ConvergenceWarning, match=r"prior of 'b\[heat\]' holds it"):
        gvi.sample(model=build(frame), **ROBUST)


@pytest.mark.parametrize(
    ("formula", "family", "code"),
    [
        ("y ~ heat + wind", "gaussian", 1e37),
        pytest.param("rain ~ heat", "bernoulli", 9999, marks=pytest.mark.slow),
        pytest.param("y ~ heat + (heat | site)", "gaussian", -999, marks=pytest.mark.slow),
    ],
)
def test_a_code_has_no_say_in_bambis_default_priors(formula, family, code):
    bambi = pytest.importorskip("bambi")
    model, clean = (bambi.Model(formula, x, family=family) for x in (coded(code), CLEAN[6:]))
    before, idata = str(model), gvi.sample(model=model, **ROBUST)
    assert str(model) == before
    assert_same(idata, gvi.sample(model=clean, **ROBUST), ["heat", "Intercept"])
    assert_same(gvi.restore(idata, model).sample(4000, random_seed=1), idata, ["heat", "Intercept"])
    assert "the column 'heat'" in " ".join(gvi.report(idata, model).findings["message"])
    assert gvi.loo(idata, model, random_seed=0).n_data_points == 150


def test_tuning_sees_what_a_code_does_to_the_log_loss():
    model = pytest.importorskip("bambi").Model("y ~ heat + wind", coded(9999))
    assert gvi.tune([1, 1.25], model=model, **QUIET).loss == gvi.BetaLoss(1.25)


def test_a_prior_that_the_user_gave_bambi_stays():
    bambi = pytest.importorskip("bambi")
    priors = {"wind": bambi.Prior("Normal", mu=3, sigma=0.001)}
    idata = gvi.sample(model=bambi.Model("y ~ heat + wind", coded(9999), priors=priors), **ROBUST)
    assert float(idata.posterior["wind"].mean()) == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("code", [-99, 1e37])
def test_a_code_has_no_say_in_the_regressor(code):
    found, clean = (
        GVIRegressor(random_state=0).fit(x[["heat", "wind"]], x["y"])
        for x in (coded(code), CLEAN[6:])
    )
    assert_allclose([found.intercept_, *found.coef_], [clean.intercept_, *clean.coef_], rtol=0.04)


def test_exposures_offsets_trials_errors_and_indices_are_no_predictors():
    large = np.where(np.arange(60) < 3, 10_000, np.arange(60) % 7 + 1)
    with pm.Model() as model:
        level = pm.Normal("level", shape=10_001)
        rate = pm.math.exp(level[0])
        pm.Poisson("exposed", large * rate, observed=large)
        pm.NegativeBinomial("spread", mu=large * rate, alpha=3, observed=large)
        pm.Poisson("offset", pm.math.exp(level[0] + large / 1e3), observed=large)
        pm.Binomial("trials", large, logit_p=level[0], observed=large // 2)
        pm.Normal("known", level[large], rate * large, observed=large)
        pm.Poisson("linked", pm.math.exp(level[0] * large), observed=large)
    found = {name: far_rows(x) for name, x in ModelGraph(model).observations.items()}
    assert {name: list(x.index) for name, x in found.items() if x} == {"linked": [0, 1, 2]}


@pytest.mark.parametrize("rows", [30, 300, 3000])
def test_columns_that_are_only_skewed_rare_or_spaced_keep_their_rows(rows):
    rng = np.random.default_rng(rows)
    skewed = np.hstack([rng.lognormal(0, 1.5, (rows, 100)), rng.exponential(size=(rows, 100))])
    assert are_far(skewed).any(axis=0).mean() < 0.02
    steps = np.arange(rows)
    designed = [steps < 2, 10.0 ** (steps % 5), (steps % 4 == 0) * rng.exponential(size=rows)]
    designed += [(steps % 5 == 0) + 1e-16 * rng.normal(size=rows)]
    designed += [np.exp(-((steps * 12 / rows) ** 2))]
    assert not are_far(np.column_stack(designed)).any()
