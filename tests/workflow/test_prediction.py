from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.compat import to_arviz

DRAWS = ("chain", "draw")
RNG = np.random.default_rng(0)
X = pd.DataFrame({"dose": RNG.normal(size=40), "age": RNG.normal(size=40)})
Y = 2 * X.dose - X.age + RNG.normal(0, 0.5, 40)
INTERPRETED = {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}


@pytest.mark.parametrize("features", [None, lambda x: np.c_[x, np.sin(x)]], ids=["raw", "mapped"])
def test_a_factory_predicts_as_the_exact_posterior_does(sample, features):
    model = gvi.models.linear_regression(X, Y, sigma=0.5, mean=0, cov=4, features=features)
    idata, phi = sample(model), features or np.asarray
    new = pd.DataFrame({"age": [5.0, -1.0, 0.0], "dose": [1.0, 4.0, 0.0]}, index=["a", "b", "c"])
    exact = gvi.conjugate.GaussianLinear(0, 4, 0.5).update(phi(X), Y).predict(phi(new[X.columns]))

    y = gvi.predict(idata, model, {"X": new}, random_seed=0).predictions["y"]

    assert list(y["row"]) == ["a", "b", "c"]
    assert_allclose((y.mean(DRAWS) - exact.mean()) / exact.std(), 0, atol=0.06)
    assert_allclose(y.std(DRAWS), exact.std(), rtol=0.04)
    as_list = gvi.predict(idata, model, {"X": [[1, 5], [4, -1], [0, 0]]}, random_seed=0)
    assert_array_equal(as_list.predictions["y"], y)
    assert gvi.predict(idata, model, {"X": new.iloc[0]}).predictions["y"].shape == (4, 1000, 1)
    with pytest.raises(gvi.GVIError, match="lacks 'dose'"):
        gvi.predict(idata, model, {"X": new.rename(columns={"dose": "does"})})


@pytest.mark.parametrize("rows", [1, 3, 120])
def test_new_rows_leave_the_model_as_it_was(sites, robust, rows):
    before = {x.name: x.get_value().copy() for x in sites.data_vars}, dict(sites.coords)
    new = pd.DataFrame({"x": np.arange(rows), "site_index": np.full(rows, 2.0)})

    found = gvi.predict(robust, sites, new, var_names=["mu", "y"], random_seed=0).predictions

    draws = robust.posterior
    last = draws["level"].sel(site="east") + (rows - 1) * draws["slope"]
    assert_allclose(found["mu"][..., -1], last)
    noise = ((found["y"] - found["mu"]) / draws["sigma"]).values.ravel()[:4000]
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert list(found["row"]) == list(range(rows))
    assert dict(sites.coords) == before[1]
    for name, value in before[0].items():
        assert_array_equal(sites[name].get_value(), value)


def test_a_new_group_is_drawn_from_the_population(sites, robust):
    data, coords = {"x": [0, 0, 0], "site_index": [0, 0, 1]}, {"site": ["moon", "hills"]}
    mu = gvi.predict(robust, sites, data, coords=coords, var_names="mu", random_seed=0).predictions[
        "mu"
    ]
    draws = robust.posterior
    assert_array_equal(mu[..., 0], mu[..., 1])
    assert_allclose(mu[..., 2], draws["level"].sel(site="hills"))
    standard = (mu[..., 0] - draws["grand"]) / draws["tau"]
    assert stats.kstest(standard.values.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [0], "site_index": [-1]}, r"'site_index'.*unseen groups \[-1\]"),
        ({"x": [0], "site_index": [6]}, r"'site_index'.*unseen groups \[6\]"),
        ({"x": [0], "site_index": [1.5]}, "whole numbers"),
        ({"x": [0], "site_index": ["north"]}, "site_index holds text"),
        ({"x": [np.nan], "site_index": [1]}, "x is NaN"),
        ({"x": [0]}, "site_index"),
        ({"x": [0, 1], "site_index": [1]}, "same length"),
        ({"z": [0]}, "containers are 'x'"),
        ({"x": pd.Series([0, 1]), "site_index": pd.Series([0, 1], [1, 0])}, "different orders"),
        (np.zeros(3), "dict by pm.Data name"),
    ],
)
def test_bad_data_are_refused(sites, robust, data, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.predict(robust, sites, data)


@pytest.mark.parametrize("contained", [False, True])
def test_a_minibatch_fit_predicts_every_row(sample, contained):
    with pm.Model() as model:
        dose = pm.Data("dose", X.dose.to_numpy()) if contained else X.dose.to_numpy()
        x, y = pm.Minibatch(dose, Y.to_numpy(), batch_size=5)
        pm.Normal("y", pm.Normal("b") * x, 1, observed=y, total_size=40)
    idata = sample(model)
    slope = float(idata.posterior["b"].mean())
    y = gvi.predict(idata, model, random_seed=0).predictions["y"]
    assert_allclose(y.mean(DRAWS), slope * X.dose, atol=0.08)
    if contained:
        y = gvi.predict(idata, model, {"dose": [1, 2]}, random_seed=0).predictions["y"]
        assert_allclose(y.mean(DRAWS), [slope, 2 * slope], atol=0.08)


def test_a_model_with_no_dims_and_draws_from_another_sampler(foreign):
    with pm.Model() as model:
        x, group = pm.Data("x", np.zeros(5)), pm.Data("group", np.zeros(5, dtype=int))
        b = pm.Normal("b", shape=(2, 3))
        latent = pm.Normal.dist(b[1, group] * x, 1e-6)
        first = pm.Censored("first", latent, lower=None, upper=10, observed=np.zeros(5))
        pm.Normal("second", first + 1, 1e-6, observed=np.zeros(5))
    idata = foreign(posterior={"b": np.tile(np.arange(6.0).reshape(2, 3), (1, 4, 1, 1))})

    found = gvi.predict(idata, model, {"x": [1, 5], "group": [2, 0]}).predictions

    assert_allclose(found["first"][0, 0], [5, 10], atol=1e-4)
    assert_allclose(found["second"][0, 0], [6, 11], atol=1e-4)
    for data, message in [({"x": [1], "group": [3]}, "0 to 2"), ({"x": [1]}, "numbers of rows")]:
        with pytest.raises(gvi.GVIError, match=message):
            gvi.predict(idata, model, data)


def test_effects_of_rows_are_drawn_afresh_and_tied_effects_are_refused(foreign):
    with pm.Model(coords={"day": ["Mon", "Tue"], "row": range(3)}) as model:
        day = pm.Data("index", [0, 1, 1], dims="row")
        mu = pm.ZeroSumNormal("effect", dims="day")[day] + pm.Normal("own", 0, 2, dims="row")
        pm.Normal("y", mu, 1e-6, observed=np.zeros(3), dims="row")
    idata = foreign(posterior={"effect": np.zeros((1, 2000, 2)), "own": np.ones((1, 2000, 3))})

    assert_allclose(gvi.predict(idata, model).predictions["y"], 1, atol=1e-4)
    fresh = gvi.predict(idata, model, {"index": [0, 0, 0]}, random_seed=0).predictions["y"]
    assert stats.kstest(fresh.values.ravel(), stats.norm(0, 2).cdf).pvalue > 1e-3
    with pytest.raises(gvi.GVIError, match=r"'effect' along 'day' are tied"):
        gvi.predict(idata, model, {"index": [2]}, coords={"day": ["Mon", "Tue", "Wed"]})


def test_a_predictor_outside_pm_data_is_named_as_the_cause(foreign):
    with pm.Model() as model:
        mu = pm.Normal("b") * pm.Data("x", np.ones(4)) + np.arange(4)
        pm.Normal("y", mu, observed=np.zeros(4))
    for rows in (1, 2):
        with pytest.raises(gvi.GVIError, match=r"in pm\.Data"):
            gvi.predict(foreign(posterior={"b": np.ones((1, 3))}), model, {"x": np.ones(rows)})


def test_pymc_s_own_functions_work_on_a_fit(normal_model, sample):
    model = normal_model(Y)
    idata = sample(model, 50, chains=2, loss=gvi.BetaLoss(1.25), divergence=gvi.Renyi(0.5))
    mu, sigma = (idata.posterior[name].values[..., None] for name in ("mu", "sigma"))
    pm.compute_log_likelihood(idata, model=model, **INTERPRETED)
    assert_allclose(idata.log_likelihood["y"], stats.norm(mu, sigma).logpdf(Y))
    again = pm.sample_posterior_predictive(idata, model, random_seed=0, **INTERPRETED)
    noise = (again.posterior_predictive["y"].values - mu) / sigma
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "factory",
    [
        partial(gvi.models.hierarchical_regression, features=gvi.features.Polynomial(2)),
        partial(gvi.models.neural_network, hidden=2),
        partial(gvi.models.sparse_gp, inducing=3),
    ],
)
def test_a_factory_that_learnt_its_scaling_from_other_rows_is_refused(factory):
    model = factory(X, Y)
    idata = gvi.GVI(model=model, random_seed=0).approx.sample(20, random_seed=0)
    expected = gvi.predict(idata, model, {"X": X + 5}, random_seed=0).predictions["y"]

    for other, name in [(factory(X + 5, Y), "X"), (factory(X, 0.1 * Y), "y")]:
        with pytest.raises(gvi.GVIError, match=f"built on another '{name}'"):
            gvi.predict(idata, other)
    again = factory(X, Y)
    pm.set_data({"X": X + 5}, again)
    assert_allclose(gvi.predict(idata, again, random_seed=0).predictions["y"], expected)


def test_a_factory_that_learns_nothing_from_its_rows_may_be_built_on_new_ones(sample):
    factory = partial(gvi.models.linear_regression, sigma=0.5, mean=0, cov=4)
    exact = gvi.conjugate.GaussianLinear(0, 4, 0.5).update(X, Y).predict(X + 5)
    y = gvi.predict(sample(factory(X, Y)), factory(X + 5, 0 * Y), random_seed=0).predictions["y"]
    assert_allclose((y.mean(DRAWS) - exact.mean()) / exact.std(), 0, atol=0.06)


def test_a_model_that_lacks_a_fitted_variable_warns(normal_model, sample):
    with pytest.warns(UserWarning, match="'sigma', which the model lacks"):
        gvi.predict(sample(normal_model(Y), 10), normal_model(Y, 1.0))


@pytest.mark.parametrize("contain", [pm.Data, lambda name, x: x], ids=["container", "constant"])
def test_an_old_index_is_refused_once_the_groups_have_moved(foreign, contain):
    with pm.Model(coords={"site": ["b", "c"]}) as model:
        effect = pm.Deterministic("effect", 2 * pm.Normal("z", dims="site"), dims="site")
        pm.Normal("y", effect[contain("index", np.array([0, 1, 1]))], 1e-6, observed=np.zeros(3))
    posterior = xr.Dataset({"z": (("chain", "draw", "site"), [[[1.0, 2.0]]])}, {"site": ["b", "c"]})
    predict = partial(gvi.predict, to_arviz({"posterior": posterior}), model)

    y = predict(coords={"site": ["b", "c", "a"]}).predictions["y"]
    assert_allclose(y[0, 0], [2, 4, 4], atol=1e-4)
    effects = predict(coords={"site": ["a", "b", "c"]}, var_names="effect").predictions["effect"]
    assert_allclose(effects[0, 0, 1:], [2, 4])
    with pytest.raises(gvi.GVIError, match="moves fitted labels of 'site'"):
        predict(coords={"site": ["a", "b", "c"]})
