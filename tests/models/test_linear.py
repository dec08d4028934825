import warnings
from functools import cache

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import SplineTransformer, StandardScaler

import pymc_gvi as gvi
from pymc_gvi import conjugate, features, models

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
Y = (1 + 2 * X.a - X.b + rng.normal(0, 0.7, 40)).to_numpy()
NEW = np.array([[3.0, -4.0], [0.0, 1.0], [2.0, 2.0]])
DESIGN = np.column_stack([np.ones(40), X])
MEAN = np.array([0.5, 1.0, 0.0])
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]]) / 10

CASES = {
    "linear_regression": (
        {"mean": MEAN, "cov": COV, "sigma": 0.7},
        conjugate.GaussianLinear(MEAN, COV, 0.7).update,
    ),
    "nig_regression": (
        {"mean": MEAN, "unscaled_cov": COV, "a": 3, "b": 2},
        conjugate.NormalInverseGamma(MEAN, COV, 3, 2).update,
    ),
    "hierarchical_regression": ({}, conjugate.full_bayes),
}


@pytest.fixture
def interpreted():
    """Skip compilation for graphs that run once."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def build(name, X=X, y=Y, **options):
    return getattr(models, name)(
        X, y, **CASES[name][0] | {"features": features.Identity()} | options
    )


@cache
def exact_draws(name):
    return CASES[name][1](DESIGN, Y).sample(25_000, random_seed=0).posterior


def assert_agrees(idata, name, tolerance, logged=()):
    exact = exact_draws(name)
    assert set(idata.posterior.data_vars) - {"mu"} == set(exact.data_vars)
    for variable in exact.data_vars:
        actual, expected = idata.posterior[variable].values, exact[variable].values
        if variable in logged:
            actual, expected = np.log(actual), np.log(expected)
        sd = expected.std(axis=(0, 1))
        shift = (actual.mean(axis=(0, 1)) - expected.mean(axis=(0, 1))) / sd
        assert_allclose(shift, 0, atol=tolerance, err_msg=variable)
        assert_allclose(np.log(actual.std(axis=(0, 1)) / sd), 0, atol=tolerance, err_msg=variable)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_nuts_agrees_with_the_exact_answer(name):
    idata = pm.sample(
        6000,
        tune=500,
        chains=1,
        model=build(name),
        nuts_sampler="pymc",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )
    assert_agrees(idata, name, tolerance=0.1)


@pytest.mark.parametrize("name", CASES)
def test_gvi_agrees_with_the_exact_answer(name):
    idata = gvi.sample(model=build(name), random_seed=0, progressbar=False)
    # One far draw can set the sd of an inverse-gamma variable, but not that of its log.
    assert_agrees(idata, name, 0.1, logged=("sigma2", "rho2"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_no_chain_lingers_in_a_heavy_tail(seed):
    name = "hierarchical_regression"
    draws = gvi.sample(model=build(name), random_seed=seed, progressbar=False).posterior
    assert float(draws["rho2"].std() / exact_draws(name)["rho2"].std()) == pytest.approx(
        1, abs=0.25
    )


def logp(model, **point):
    values = {
        value.name: np.log(point[rv.name]) if model.rvs_to_transforms[rv] else point[rv.name]
        for rv, value in ((rv, model.rvs_to_values[rv]) for rv in model.free_RVs)
    }
    return model.compile_logp(jacobian=False)(values)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("given", "cov"), [(2, 2 * np.eye(3)), ([1, 2, 3], np.diag([1, 2, 3])), (COV.tolist(), COV)]
)
def test_densities_match_scipy(given, cov):
    theta, labelled = np.array([0.3, 1.0, -2.0]), pd.Series({"b": 0, "intercept": 0.5, "a": 1})
    known = build("linear_regression", X.to_numpy().tolist(), Y[:, None], cov=given)
    nig = build("nig_regression", mean=labelled, unscaled_cov=given)
    likelihood = stats.norm(DESIGN @ theta, 0.7).logpdf(Y).sum()
    nig_prior = stats.multivariate_normal(MEAN, 0.49 * cov).logpdf(theta)

    expected = likelihood + stats.multivariate_normal(MEAN, cov).logpdf(theta)
    assert_allclose(logp(known, theta=theta), expected)
    expected = likelihood + nig_prior + stats.invgamma(3, scale=2).logpdf(0.49)
    assert_allclose(logp(nig, theta=theta, sigma2=0.49), expected)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("kind", ["default", "pair", "distribution"])
def test_hyperpriors_match_those_of_full_bayes(kind):
    given, same = {
        "default": (None, None),
        "pair": ((3, 2), stats.invgamma(3, scale=2)),
        "distribution": (pm.HalfNormal.dist(2.0), stats.halfnorm(scale=2)),
    }[kind]
    model = build("hierarchical_regression", sigma2_prior=given, rho2_prior=given)
    exact = conjugate.full_bayes(DESIGN, Y, sigma2_prior=same, rho2_prior=same)
    expected = (
        exact.sigma2_prior.logpdf(0.49)
        + exact.rho2_prior.logpdf(4.0)
        + stats.norm(0, 2).logpdf(MEAN).sum()
        + stats.norm(DESIGN @ MEAN, 0.7).logpdf(Y).sum()
    )
    assert_allclose(logp(model, theta=MEAN, sigma2=0.49, rho2=4.0), expected)


def cubic(rows):
    rows **= 3  # In place, which must not reach the model's data.
    return rows


BY_NAME = make_column_transformer((StandardScaler(), ["b"]), (SplineTransformer(), ["a"]))
BASES = [
    features.Polynomial(0),
    features.Polynomial(2),
    features.GaussianBasis(4),
    features.Fourier(2),
]
FITTED = features.Polynomial(2).fit(X[["b", "a"]][:9])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, NEW),
        (cubic, NEW**3),
        (BY_NAME, clone(BY_NAME).fit(X).transform(pd.DataFrame(NEW, columns=X.columns))),
        (FITTED, FITTED(NEW[:, ::-1])),
        *[(basis, basis.fit(X)(NEW)) for basis in BASES],
    ],
)
def test_new_rows_go_through_the_same_features(given, expected):
    built = models.linear_regression(X, Y, sigma=1e-9, mean=0, cov=1, features=given)
    model = cloudpickle.loads(cloudpickle.dumps(built))
    assert_allclose(model["X"].get_value(), X)
    assert pm.draw(model["y"]).shape == (40,)

    pm.set_data({"X": NEW}, model=model)
    theta, y = pm.draw([model["theta"], model["y"]], random_seed=0)
    assert_allclose(y, expected @ theta, atol=1e-7)
    assert not hasattr(BY_NAME, "transformers_")


@pytest.mark.usefixtures("interpreted")
def test_gradients_pass_a_function_of_the_features():
    model = models.linear_regression(X, Y, sigma=1, mean=0, cov=1, features=cubic)
    mode = conjugate.GaussianLinear(0, 1, 1).update(X**3, Y).mean
    assert_allclose(model.compile_dlogp()({"theta": mode}), 0, atol=1e-9)


def test_coords_come_from_column_names():
    with pm.Model() as outer:
        model = build("linear_regression")
    scaled = models.hierarchical_regression(X, Y, features=StandardScaler())

    assert not outer.named_vars
    assert model.coords == {"row": None, "column": ("a", "b"), "feature": ("intercept", "a", "b")}
    assert scaled.coords["feature"] == ("a", "b")
    assert models.hierarchical_regression(X.b, Y).coords["feature"] == ("b",)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("linear_regression", {"X": X.assign(b="red")}, "X holds text .* columns 'b'"),
        ("linear_regression", {"y": [np.nan, *Y[1:]]}, "y is NaN or infinite in rows 0 "),
        ("linear_regression", {"mean": [0, 0]}, "mean has 2 entries for 3 .*'intercept'"),
        ("linear_regression", {"cov": [1, -1, 1]}, "cov is not positive definite.* rows 'a'"),
        ("linear_regression", {"sigma": -1}, "sigma must be"),
        ("linear_regression", {"features": "cubic"}, "features must be a map"),
        ("linear_regression", {"features": features.Identity}, "features is a class"),
        ("linear_regression", {"features": np.transpose}, r"features returned shape \(2, 40\)"),
        ("linear_regression", {"features": stats.zscore}, "when the rest of X changes"),
        ("linear_regression", {"features": lambda X: X * np.nan}, r"features\(X\) is NaN"),
        ("nig_regression", {"y": Y[1:]}, "X has 40 rows but y has 39"),
        ("nig_regression", {"a": 0}, "a must be"),
        ("hierarchical_regression", {"rho2_prior": pm.Normal.dist()}, "rho2_prior .* negative"),
        ("hierarchical_regression", {"rho2_prior": pm.Uniform.dist(-1, 1)}, "negative"),
        ("hierarchical_regression", {"rho2_prior": pm.Exponential.dist([1, 2])}, "scalar"),
        ("hierarchical_regression", {"sigma2_prior": stats.expon()}, "a PyMC distribution"),
    ],
)
def test_bad_input_is_refused(name, options, message):
    with pytest.raises(gvi.GVIError, match=message):
        build(name, **options)


@pytest.mark.parametrize("noise", [0.7, 1e-3])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.slow
def test_a_missing_value_code_does_not_reach_a_robust_fit_through_the_prior(noise, count):
    y = 2 * X.a - X.b + np.random.default_rng(1).normal(0, noise, 40)
    (rss,) = np.linalg.lstsq(X[count:], y[count:])[1]
    model = models.hierarchical_regression(X, y.mask(y.index < count, 99999))
    idata = gvi.sample(model=model, loss=gvi.BetaLoss(1.25), random_seed=0)
    expected = np.sqrt(rss / (38 - count))
    assert np.sqrt(idata.posterior["sigma2"].median()) == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_tied_scores_keep_a_code_out_of_the_prior_and_their_noise():
    groups = np.eye(4)[np.arange(100) % 4]
    y = np.round(groups @ [1, 2, 3, 4] + np.random.default_rng(0).normal(0, 0.45, 100))
    model = models.hierarchical_regression(groups, y)
    posterior = gvi.sample(model=model, loss=gvi.BetaLoss(1.25), random_seed=0).posterior
    noise = np.sqrt(np.linalg.lstsq(groups, y)[1][0] / 96)
    assert np.sqrt(posterior["sigma2"].median()) == pytest.approx(noise, rel=0.15)
    y[:3] = 9999
    assert gvi.conjugate.full_bayes(groups, y).sigma2_prior.median() < 10


@pytest.mark.parametrize("rows", [1, 5])
def test_a_fit_after_setting_other_rows_is_refused(rows):
    model = models.linear_regression(X, Y, sigma=1, mean=0, cov=1)
    pm.set_data({"X": X[:rows]}, model)
    with pytest.raises(gvi.GVIError, match=r"'y' does not fit its data.*set_data"):
        gvi.GVI(model=model)


def test_a_crushed_intercept_is_warned_of_and_standardising_gives_least_squares():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(40), rng.normal([3, 150, 18], [1, 70, 2], (40, 3))])
    y = X @ [27, -4, -0.02, 0.5] + rng.normal(0, 2.5, 40)
    with pytest.warns(UserWarning, match="crushes 'x0'.*standardize=True"):
        gvi.models.linear_regression(X, y, sigma=2.5, mean=0, cov=4)
    with warnings.catch_warnings(action="error"):
        model = gvi.models.hierarchical_regression(X, y, standardize=True)
    idata = gvi.sample(model=model, random_seed=0)
    theta, exact = idata.posterior["theta"], np.linalg.lstsq(X, y)[0]
    assert (abs(theta.mean(("chain", "draw")) - exact) < 0.3 * theta.std(("chain", "draw"))).all()
    predicted = gvi.predict(idata, model, {"X": X[:2]}, random_seed=0).predictions["y"]
    np.testing.assert_allclose(predicted.mean(("chain", "draw")), X[:2] @ exact, atol=0.3)
