import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.linear_model import Ridge

from pymc_gvi import GVIError
from pymc_gvi.conjugate import GaussianLinear, NormalInverseGamma, maximum_likelihood

MEAN = np.array([0.5, -1.0, 2.0])
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
PRIORS = [GaussianLinear(MEAN, COV, 0.7), NormalInverseGamma(MEAN, COV, 2.5, 1.5)]
each_prior = pytest.mark.parametrize("prior", PRIORS, ids=["gaussian", "nig"])


def make_data(rows, width=3):
    rng = np.random.default_rng(0)
    X = rng.integers(-5, 6, (rows, width)).astype(float)
    return X, np.round(X @ rng.normal(size=width) + rng.normal(size=rows))


X, Y = make_data(20)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def dense_logpdf(prior, X, y):
    if isinstance(prior, GaussianLinear):
        cov = prior.sigma**2 * np.eye(len(y)) + X @ COV @ X.T
        return stats.multivariate_normal(X @ MEAN, cov).logpdf(y)
    shape = prior.b / prior.a * (np.eye(len(y)) + X @ COV @ X.T)
    return stats.multivariate_t(X @ MEAN, shape, df=2 * prior.a).logpdf(y)


def rational_ridge(X, y, penalty):
    """Solve the normal equations with no rounding at all."""
    X, y = np.vectorize(Fraction)(X), np.vectorize(Fraction)(y)
    system = np.column_stack([X.T @ X + Fraction(penalty) * np.eye(X.shape[1], dtype=int), X.T @ y])
    for i, row in enumerate(system):
        row /= row[i]
        others = np.arange(len(system)) != i
        system[others] -= np.outer(system[others, i], row)
    return system[:, -1].astype(float)


def assert_same(actual, expected):
    assert_allclose(actual.mean, expected.mean, rtol=1e-10)
    assert_allclose(actual.log_evidence, expected.log_evidence, rtol=1e-12)
    assert_allclose(actual.predict(X).std(), expected.predict(X).std(), rtol=1e-10)


@each_prior
@pytest.mark.parametrize("design", [X, X[:2], X[:, [0, 1, 1]]], ids=["tall", "wide", "repeated"])
def test_evidence_and_predictive_match_scipy(prior, design):
    y, new_rows, new_y = Y[: len(design)], np.array([[1.0, 2, 3], [-9, 0, 4]]), [0.3, -20]
    posterior = prior.update(design, y)
    joint = [
        dense_logpdf(prior, np.vstack([design, row]), np.append(y, value))
        for row, value in zip(new_rows, new_y, strict=True)
    ]
    evidence = dense_logpdf(prior, design, y)

    assert_allclose(posterior.log_evidence, evidence, rtol=0, atol=1e-8)
    assert_allclose(posterior.predict(new_rows).logpdf(new_y), joint - evidence, rtol=0, atol=1e-8)


@each_prior
def test_row_by_row_equals_one_batch_in_constant_memory(prior):
    X, y = make_data(1500)
    posterior = early = prior.update(X[:5], y[:5])
    for row, value in zip(X[5:], y[5:], strict=True):
        posterior = posterior.update(row, value)

    assert len(pickle.dumps(posterior)) <= len(pickle.dumps(early)) + 8
    assert_same(posterior, prior.update(X, y))
    assert_same(posterior.update(X[:0], y[:0]), posterior)


def test_a_posterior_can_be_rebuilt_from_its_attributes():
    one, two = (prior.update(X[:9], Y[:9]) for prior in PRIORS)
    rebuilt = [
        GaussianLinear(one.mean, one.cov, one.sigma),
        NormalInverseGamma(two.mean, two.unscaled_cov, two.a, two.b),
    ]
    for half, prior in zip((one, two), rebuilt, strict=True):
        assert prior.log_evidence == 0
        expected = half.update(X[9:], Y[9:]).log_evidence - half.log_evidence
        assert_allclose(prior.update(X[9:], Y[9:]).log_evidence, expected)


@pytest.mark.parametrize("shape", [(20, 3), (5, 12)])
def test_posterior_mean_matches_ridge(shape):
    X, y = make_data(*shape)
    posterior = GaussianLinear(0, 0.7**2 / 3.0, 0.7).update(X, y)
    assert_allclose(posterior.mean, Ridge(3.0, fit_intercept=False).fit(X, y).coef_, rtol=1e-10)


@pytest.mark.parametrize(
    ("x", "degree"),
    [(np.arange(1950.0, 2021), 2), (np.arange(1950.0, 2021), 3), (np.linspace(0, 1, 40), 10)],
    ids=["years-squared", "years-cubed", "degree-10"],
)
def test_ill_conditioned_designs_lose_no_more_digits_than_lstsq(x, degree):
    X, rng = np.vander(x, degree + 1), np.random.default_rng(0)
    errors = []
    for _ in range(5):
        y = np.sin(3 * (x - x[0]) / np.ptp(x)) + rng.normal(0, 0.1, len(x))
        exact = rational_ridge(X, y, 1e-40)
        answers = [
            np.linalg.lstsq(X, y, rcond=1e-300)[0],
            GaussianLinear(0, 1e40, 1).update(X, y).mean,
            NormalInverseGamma(0, 1e40, 1, 1).update(X, y).mean,
            maximum_likelihood(X, y).theta,
        ]
        errors.append(np.linalg.norm(answers - exact, axis=1))
    digits_lost = np.log10(errors).mean(axis=0)
    # Rounding is erratic, so the counts are compared to the nearest digit.
    assert (digits_lost[1:] < digits_lost[0] + 0.5).all()


@pytest.mark.parametrize("cov", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(
    "design", [X[:, [0, 1, 1, 2]], make_data(4, 9)[0], X * [1, 0, 1]], ids=["twin", "wide", "zero"]
)
def test_singular_designs_are_exact_under_any_prior_width(design, cov):
    y = Y[: len(design)]
    exact = rational_ridge(design, y, 1 / cov)
    actual = GaussianLinear(0, cov, 1).update(design, y).mean
    assert_allclose(actual, exact, rtol=0, atol=1e-12 * np.abs(exact).max())


def test_noise_is_recovered_beside_a_huge_offset():
    noise = np.random.default_rng(0).normal(size=50)
    posterior = NormalInverseGamma(0, 1e40, 1, 1e-9).update(np.ones(50), 1e9 + noise)
    assert_allclose(posterior.b, 50 * noise.var() / 2, rtol=1e-6)


@each_prior
def test_draws_follow_the_predictive(prior):
    posterior, row = prior.update(FRAME[:4], Y[:4]), np.array([3.0, -8, 5])
    draws = posterior.sample(2000, chains=3, random_seed=0).posterior
    sigma = np.sqrt(draws["sigma2"].values) if "sigma2" in draws else prior.sigma
    new_y = np.random.default_rng(1).normal(draws["theta"].values @ row, sigma)

    assert draws["theta"].shape == (3, 2000, 3)
    assert list(draws["feature"]) == ["a", "b", "c"]
    assert stats.kstest(new_y.ravel(), posterior.predict(row).cdf).pvalue > 1e-3


@each_prior
def test_values_are_immutable(prior):
    with pytest.raises(AttributeError):
        prior.mean = 0
    with pytest.raises(ValueError, match="read-only"):
        prior.update(X, Y).mean[0] = 0
    assert_allclose(prior.mean, MEAN)


@pytest.mark.parametrize(
    ("design", "y"),
    [
        (X.tolist(), Y.tolist()),
        (X.astype(np.int8), Y.astype(int)),
        (X.astype(object), Y[:, None]),
        (FRAME, pd.Series(Y)),
        (FRAME.astype("Int64"), pd.DataFrame({"y": Y})),
        (sparse.csr_array(X), np.ma.array(Y)),
    ],
)
def test_other_containers_give_the_same_result(design, y):
    assert_same(PRIORS[0].update(design, y), PRIORS[0].update(X, Y))


@pytest.mark.parametrize("mean", [1, [1, 1, 1], np.ones((3, 1)), pd.Series([1, 1, 1])])
@pytest.mark.parametrize("cov", [2, [2, 2, 2], pd.DataFrame(2 * np.eye(3))])
def test_scalars_and_vectors_stand_for_full_priors(mean, cov):
    prior, full = GaussianLinear(mean, cov, 1), GaussianLinear(np.ones(3), 2 * np.eye(3), 1)
    assert_allclose(prior.predict(X).std(), full.predict(X).std())
    assert_same(prior.update(FRAME, Y), full.update(X, Y))


def test_a_flat_array_is_a_column_unless_y_is_one_value():
    prior = GaussianLinear(0, 2, 1)
    assert_allclose(prior.update(X[:, 0], Y).mean, prior.update(X[:, :1], Y).mean)
    assert_allclose(prior.update(X[0], Y[0]).mean, prior.update(X[:1], Y[:1]).mean)
    assert_allclose(prior.update(2, 3).mean, prior.update([[2]], [3]).mean)


def test_columns_are_matched_by_name():
    expected, turned = PRIORS[0].update(X, Y), FRAME[["c", "a", "b"]]
    posterior = PRIORS[0].update(FRAME[:9], Y[:9]).update(turned.iloc[9], Y[9])
    assert_same(posterior.update(turned[10:], Y[10:]), expected)
    assert_allclose(posterior.predict(turned).mean(), posterior.predict(X).mean())

    cov = pd.DataFrame(COV, FRAME.columns, FRAME.columns).loc[["b", "c", "a"], ["c", "b", "a"]]
    labelled = GaussianLinear(pd.Series(MEAN, FRAME.columns), cov, 0.7)
    assert_same(labelled.update(turned, Y), expected)
    assert labelled.update(turned, Y).names == ("a", "b", "c")


def test_repeated_names_get_distinct_coords():
    assert GaussianLinear(0, 1, 1).update(FRAME[["a", "a"]], Y).names == ("a", "a.1")


@pytest.mark.parametrize(
    ("design", "y", "message"),
    [
        (FRAME.assign(b=FRAME.b.drop(7)), Y, r"X is NaN .* rows 7 .* columns 'b'"),
        (X, np.where(np.arange(20) == 3, np.inf, Y), "y is NaN or infinite in rows 3 "),
        (X, np.ma.array(Y, mask=np.arange(20) == 4), "y is NaN or infinite in rows 4 "),
        ([[1, None, 3]], [1], "X is NaN .* columns 1"),
        (FRAME.assign(c="red"), Y, "X holds text .* columns 'c'"),
        (FRAME.assign(c=pd.Timestamp(0)), Y, "X holds text .* columns 'c'"),
        (FRAME.astype({"a": "category"}), Y, "X holds text .* columns 'a'"),
        ([[1, "2", 3]], [1], "X holds text .* columns 1"),
        (X, Y * 1j, "y holds text or other values that are not real"),
        ([[1, 2, 3], [1, 2]], [1, 2], "X has rows of unequal length"),
        (X, Y[:-1], "X has 20 rows but y has 19"),
        (X, X, "y must hold one value per row"),
        (X[None], Y, r"X must have shape \(rows, columns\)"),
        (X[:, :2], Y, "X has 2 columns, but 3 are expected"),
        (FRAME.rename(columns={"b": "z"}), Y, "X lacks 'b' and has the unknown 'z'"),
        (FRAME[["a", "b", "c", "a"]], Y, "names repeat"),
        (FRAME, pd.Series(Y)[::-1], "same row labels in different orders"),
    ],
)
def test_bad_data_is_refused(design, y, message):
    with pytest.raises(GVIError, match=message):
        PRIORS[0].update(FRAME, Y).update(design, y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianLinear(0, [[1, 2], [2, 1]], 1), "cov is not positive def.* column 1"),
        (lambda: GaussianLinear(0, np.full((2, 2), 0.7), 1), "cov is not positive definite"),
        (lambda: GaussianLinear(0, [1, 0, -1], 1), "cov is not positive definite.* rows 1, 2"),
        (lambda: GaussianLinear(0, [[1, 0], [0.5, 1]], 1), "cov is not symmetric in rows 0, 1"),
        (lambda: GaussianLinear(0, np.ones((2, 3)), 1), r"cov has shape \(2, 3\)"),
        (lambda: GaussianLinear(0, np.inf, 1), "cov is NaN or infinite"),
        (lambda: GaussianLinear([0, np.nan], 1, 1), "mean is NaN or infinite in rows 1"),
        (lambda: GaussianLinear([0, 0], COV, 1), "mean describes 2 .* cov describes 3"),
        (lambda: GaussianLinear(0, 1, 0), "sigma must be"),
        (lambda: GaussianLinear(0, 1, 1).sample(), "how many coefficients"),
        (lambda: PRIORS[0].sample(0), "draws must be"),
        (lambda: NormalInverseGamma(0, -1, 1, 1), "unscaled_cov is not positive definite"),
        (lambda: NormalInverseGamma(0, 1, 1, -1), "b must be"),
    ],
)
def test_bad_priors_are_refused(build, message):
    with pytest.raises(GVIError, match=message):
        build()
