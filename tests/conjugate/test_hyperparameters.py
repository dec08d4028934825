import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import differentiate, integrate, stats
from sklearn.linear_model import BayesianRidge, LinearRegression, Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from pymc_gvi import ConvergenceWarning, GVIError
from pymc_gvi.conjugate import (
    GaussianLinear,
    cross_validate,
    empirical_bayes,
    full_bayes,
    maximum_likelihood,
)


def make_data(rows, width, noise=2.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, width)) * np.geomspace(1, 0.05, width)
    return X, X @ rng.normal(size=width) * 3 + noise * rng.normal(size=rows)


X, Y = make_data(30, 8)
DESIGNS = {"tall": (X, Y), "wide": make_data(25, 30), "repeated": (X[:, [0, 1, 1, 2, 3]], Y)}
each_design = pytest.mark.parametrize(("X", "y"), DESIGNS.values(), ids=DESIGNS)
each_method = pytest.mark.parametrize("method", [empirical_bayes, cross_validate, full_bayes])


def dense_evidence(X, y, sigma2, rho2):
    return stats.multivariate_normal(cov=sigma2 * np.eye(len(y)) + rho2 * X @ X.T).logpdf(y)


@each_design
def test_empirical_bayes_matches_bayesian_ridge(X, y):
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0.0)
    oracle = BayesianRidge(fit_intercept=False, tol=1e-13, max_iter=10_000, **flat).fit(X, y)
    fit = empirical_bayes(X, y)

    assert_allclose([fit.sigma2, fit.rho2], [1 / oracle.alpha_, 1 / oracle.lambda_], rtol=1e-8)
    assert_allclose(fit.mean, oracle.coef_, rtol=1e-8)
    assert_allclose(fit.predict(X).std(), oracle.predict(X, return_std=True)[1], rtol=1e-8)
    assert_allclose(fit.log_evidence, dense_evidence(X, y, fit.sigma2, fit.rho2), rtol=1e-10)


@each_design
def test_evidence_surface_matches_scipy_in_value_and_gradient(X, y):
    point = np.array([1.5, 4.0])
    oracle = np.vectorize(lambda sigma2, rho2: dense_evidence(X, y, sigma2, rho2))
    value, gradient = empirical_bayes(X, y).evidence_surface(*point)

    assert_allclose(value, oracle(*point), rtol=1e-10)
    assert_allclose(gradient, differentiate.jacobian(lambda p: oracle(*p), point).df, rtol=1e-6)


def test_empirical_bayes_finds_the_higher_of_two_peaks():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2)) * [1, 1e-3]
    y = X @ [1, 1e3] + rng.normal(size=60)
    grid = [(s, r) for s in np.geomspace(0.5, 4, 12) for r in np.geomspace(0.1, 1e7, 30)]
    assert empirical_bayes(X, y).log_evidence >= max(dense_evidence(X, y, *p) for p in grid)


@pytest.mark.parametrize("method", [empirical_bayes, cross_validate])
def test_an_optimum_on_a_boundary_warns(method):
    unrelated = Y - LinearRegression(fit_intercept=False).fit(X, Y).predict(X)
    with pytest.warns(ConvergenceWarning, match="rho2"):
        method(X, unrelated)
    with pytest.warns(ConvergenceWarning, match="fit y exactly"):
        method(X, X.sum(axis=1))


def test_a_best_penalty_at_the_end_of_those_given_warns():
    with pytest.warns(ConvergenceWarning, match="smallest tried, 100.* beyond the range"):
        cross_validate(X, Y, penalties=[100, 1000])


@each_design
def test_leave_one_out_matches_ridge_cv(X, y):
    penalties = np.geomspace(1e-6, 1e3, 28)
    oracle = RidgeCV(penalties, fit_intercept=False, store_cv_results=True).fit(X, y)
    fit = cross_validate(X, y, penalties=penalties, score="squared_error")

    assert_allclose(fit.scores["squared_error"], oracle.cv_results_.mean(axis=0), rtol=1e-6)
    assert_allclose(fit.sigma2 / fit.rho2, oracle.alpha_)
    assert_allclose(fit.mean, oracle.coef_)
    refined = cross_validate(X, y, score="squared_error")
    assert refined.scores["squared_error"].min() <= -oracle.best_score_


@each_design
@pytest.mark.parametrize("folds", [None, 5, "labels"])
def test_scores_equal_those_of_refitting(X, y, folds):
    index = np.arange(len(y))
    numbers = {None: index, 5: index % 5, "labels": index // 4}[folds]
    given = [f"group {k}" for k in numbers] if folds == "labels" else folds
    fit = cross_validate(X, y, folds=given, penalties=0.3)

    def refit(factor):
        prior = GaussianLinear(0, factor * fit.rho2, np.sqrt(factor * fit.sigma2))
        tests = [numbers == k for k in set(numbers)]
        return sum(prior.update(X[~t], y[~t]).predict(X[t]).logpdf(y[t]).sum() for t in tests)

    guess = cross_val_predict(Ridge(0.3, fit_intercept=False), X, y, cv=PredefinedSplit(numbers))
    assert_allclose(fit.scores["squared_error"], np.mean((guess - y) ** 2))
    assert_allclose(fit.scores["log_score"], refit(1) / len(y))
    assert refit(0.99) < refit(1) > refit(1.01)


@pytest.mark.parametrize(
    ("sigma2_prior", "rho2_prior"),
    [(None, None), (stats.halfcauchy(), stats.uniform(1, 9)), ((3, 2), stats.lognorm(1))],
    ids=["default", "bounded", "pair"],
)
def test_full_bayes_matches_adaptive_cubature(sigma2_prior, rho2_prior):
    # Two columns are equal in the training rows only, so the new row meets an unseen direction.
    design, y, row = X[:10, [0, 1, 1]], Y[:10], np.array([1.0, -2.0, 3.0])
    fit = full_bayes(design, y, sigma2_prior=sigma2_prior, rho2_prior=rho2_prior)

    def integrands(points):
        sigma2, rho2 = np.exp(points.T)
        cov = sigma2[:, None, None] * np.eye(10) + rho2[:, None, None] * (design @ design.T)
        solved = np.linalg.solve(cov, np.column_stack([y, design @ row]))
        density = np.exp(-solved[..., 0] @ y / 2) / np.sqrt(np.linalg.det(2 * np.pi * cov))
        density *= fit.sigma2_prior.pdf(sigma2) * fit.rho2_prior.pdf(rho2) * sigma2 * rho2
        mean = rho2 * (solved[..., 0] @ design @ row)
        variance = rho2 * (row @ row) - rho2**2 * (solved[..., 1] @ design @ row)
        new = stats.norm(mean, np.sqrt(variance + sigma2))
        terms = [np.ones_like(mean), sigma2, rho2, mean, mean**2 + variance, new.pdf(2), new.cdf(2)]
        return (density * terms).T

    low, high = np.log(np.clip(fit.rho2_prior.support(), 1e-3, 1e5))
    total, *rest = integrate.cubature(integrands, [-4, low], [10, high], rtol=1e-7).estimate
    new, mean = fit.predict(row), fit.mean @ row
    actual = [fit.sigma2, fit.rho2, mean, mean**2 + row @ fit.cov @ row, *new.pdf(2), *new.cdf(2)]

    assert_allclose(fit.log_evidence, np.log(total), atol=1e-6)
    assert_allclose(actual, rest / total, rtol=1e-5)
    assert_allclose([*new.mean(), *new.var()], [mean, row @ fit.cov @ row + fit.sigma2])


def test_full_bayes_quantiles_and_draws_follow_its_predictive():
    fit, rows = full_bayes(X[:12, [0, 1, 1]], Y[:12]), np.array([[0.1, 0, 0], [1, -2, 3]])
    new, q = pickle.loads(pickle.dumps(fit.predict(rows))), np.array([[1e-6], [0.4]])
    draws = fit.sample(500, random_seed=0).posterior
    theta, sigma2 = draws["theta"].values, draws["sigma2"].values
    from_draws = np.random.default_rng(1).normal(theta @ rows.T, np.sqrt(sigma2)[..., None])

    assert_allclose([new.cdf(new.ppf(q)), new.sf(new.isf(q))], np.broadcast_to(q, (2, 2, 2)))
    for sample in from_draws.reshape(-1, 2), new.rvs((2000, 2), random_state=0):
        assert (stats.kstest(new.cdf(sample), "uniform").pvalue > 1e-3).all()


@pytest.mark.parametrize(
    "design",
    [
        np.vander(np.arange(1950.0, 2021), 2),
        np.vander(np.linspace(-1, 1, 71), 3) * [1e-6, 1, 1e6],
        np.linspace(1, 2, 71)[:, None],
    ],
    ids=["years", "mixed-units", "one-column"],
)
@pytest.mark.parametrize("noise", [0.03, 1e-7])
def test_default_hyperpriors_leave_informative_data_alone(design, noise):
    rng = np.random.default_rng(0)
    y = np.linalg.qr(design)[0].sum(axis=1) * np.sqrt(71) + noise * rng.normal(size=71)
    theta, (rss,), *_ = np.linalg.lstsq(design, y, rcond=1e-300)
    fit = full_bayes(design, y)

    assert (np.abs(fit.mean - theta) < 0.1 * np.sqrt(np.diag(fit.cov))).all()
    assert_allclose(fit.sigma2, rss / (71 - len(theta)), rtol=0.05)
    assert (fit.weights * (fit.weights["rho2"] / fit.rho2 - 1) ** 2).sum() < 0.5**2


def test_full_bayes_resolves_a_narrow_peak_and_a_vague_prior():
    X, y = make_data(100_000, 8)
    fit = full_bayes(X, y, sigma2_prior=(0.001, 0.001), rho2_prior=(0.001, 0.001))
    theta, (rss,), *_ = np.linalg.lstsq(X, y)
    # The coefficients are as good as known, so each variance has its textbook posterior.
    assert_allclose(fit.sigma2, stats.invgamma.mean((100_000 - 8) / 2, scale=rss / 2), rtol=1e-5)
    assert_allclose(fit.rho2, stats.invgamma.mean(8 / 2, scale=theta @ theta / 2), rtol=0.01)


def test_full_bayes_warns_of_what_it_cannot_integrate():
    with pytest.warns(ConvergenceWarning, match="rho2 has too heavy a tail"):
        assert full_bayes(X[:, 0], Y, rho2_prior=(0.1, 0.1)).rho2 == np.inf
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        full_bayes(X, Y, rho2_prior=stats.rv_histogram(([1, 50], [0, 5, 30]), density=False)())


@each_method
def test_answers_follow_the_units_and_the_column_names(method):
    frame = pd.DataFrame(X * 1e-7, columns=list("abcdefgh"))
    fit, scaled = method(X, Y), method(frame, (Y * 1e9).tolist())

    assert_allclose([scaled.sigma2, scaled.rho2], [fit.sigma2 * 1e18, fit.rho2 * 1e32], rtol=1e-4)
    assert_allclose(scaled.predict(frame.iloc[:, ::-1]).std(), fit.predict(X).std() * 1e9, 1e-4)
    assert list(scaled.sample(2).posterior["feature"]) == list(frame)


def test_maximum_likelihood_matches_scikit_learn():
    oracle, fit = LinearRegression(fit_intercept=False).fit(X, Y), maximum_likelihood(X, Y)
    assert_allclose(fit.theta, oracle.coef_)
    assert_allclose(fit.predict(X).mean(), oracle.predict(X))
    assert_allclose(fit.predict(X).std(), stats.norm.fit(Y - oracle.predict(X), floc=0)[1])


@pytest.mark.parametrize("name", ["wide", "repeated"])
def test_maximum_likelihood_warns_when_it_is_not_unique(name):
    X, y = DESIGNS[name]
    with pytest.warns(ConvergenceWarning, match="columns but rank"):
        fit = maximum_likelihood(X, y)
    assert_allclose(fit.theta, np.linalg.lstsq(X, y)[0])
    assert_allclose(fit.predict(X).mean(), X @ fit.theta)


@each_method
def test_data_with_no_scale_is_refused(method):
    with pytest.raises(GVIError, match="y is 0 in every row"):
        method(X, 0 * Y)
    with pytest.raises(GVIError, match="X is 0 in every row"):
        method(0 * X, Y)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (cross_validate, {"folds": 1}, "folds must be an integer from 2 to 30"),
        (cross_validate, {"folds": [0, 1]}, r"folds must .* got shape \(2,\)"),
        (cross_validate, {"folds": [0] * 30}, "at least two"),
        (cross_validate, {"penalties": [0, 1]}, "penalties must be"),
        (cross_validate, {"score": "r2"}, "score must be"),
        (full_bayes, {"rho2_prior": 1.0}, r"rho2_prior must be the \(a, b\)"),
        (full_bayes, {"rho2_prior": (1, -1)}, "The b of rho2_prior"),
        (full_bayes, {"sigma2_prior": stats.norm()}, "sigma2_prior must .* positive values"),
    ],
)
def test_bad_options_are_refused(method, options, message):
    with pytest.raises(GVIError, match=message):
        method(X, Y, **options)
