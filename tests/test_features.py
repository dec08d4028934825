import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler, add_dummy_feature

from pymc_gvi import GVIError
from pymc_gvi.features import Fourier, GaussianBasis, Identity, Polynomial

TRAIN = pd.DataFrame(np.random.default_rng(0).normal(3, 2, (30, 2)), columns=["a", "b"])
NEW = pd.DataFrame([[9.0, -4.0], [0.0, 1.0], [2.0, 2.0]], columns=["a", "b"])


def test_identity_adds_an_intercept():
    phi = Identity().fit(TRAIN)
    assert_allclose(phi(NEW), add_dummy_feature(NEW))
    assert phi.names == ("intercept", "a", "b")


@pytest.mark.parametrize("degree", [0, 1, 3])
@pytest.mark.parametrize("standardize", [True, False])
def test_polynomial_matches_scikit_learn(degree, standardize):
    scaler = StandardScaler(with_mean=standardize, with_std=standardize)
    oracle = make_pipeline(scaler, PolynomialFeatures(degree)).fit(TRAIN)
    phi = Polynomial(degree, standardize=standardize).fit(TRAIN)

    assert_allclose(phi(NEW), oracle.transform(NEW))
    assert phi.names[1:] == tuple(oracle.get_feature_names_out()[1:])


def test_gaussian_basis_matches_the_rbf_kernel():
    phi = GaussianBasis(TRAIN[["b", "a"]][:4], width=2).fit(TRAIN)
    assert_allclose(phi(NEW), add_dummy_feature(rbf_kernel(NEW, TRAIN[:4], gamma=1 / 8)))

    evenly = GaussianBasis(3).fit([10, 11, 14])
    assert_allclose(evenly([7])[:, 1:], rbf_kernel([[7]], [[10], [12], [14]], gamma=1 / 8))


def test_fourier_features_give_the_discrete_fourier_transform():
    y = np.random.default_rng(0).normal(size=12)
    phi = Fourier(3, period=12).fit(np.arange(12))
    sums, spectrum = dict(zip(phi.names, y @ phi(np.arange(24, 36)), strict=True)), np.fft.rfft(y)
    assert_allclose([sums[f"cos{k}(x0)"] - 1j * sums[f"sin{k}(x0)"] for k in "123"], spectrum[1:4])


@pytest.mark.parametrize("basis", [Polynomial(3), GaussianBasis(6), Fourier(2)])
def test_maps_keep_what_they_learned_whatever_the_units(basis):
    expected = basis.fit(TRAIN)(NEW)
    phi = pickle.loads(pickle.dumps(basis.fit(TRAIN * [1e-6, 1e6] + [0, 2e7])))
    moved = NEW * [1e-6, 1e6] + [0, 2e7]

    assert_allclose(phi(moved[["b", "a"]]), expected, atol=1e-10)
    assert_allclose(phi(moved.to_numpy()[0].tolist()), expected[:1], atol=1e-10)


@pytest.mark.parametrize("basis", [Polynomial(2), GaussianBasis(4)])
def test_a_constant_column_gives_finite_features(basis):
    assert np.abs(basis.fit(TRAIN.assign(b=0.1))(NEW).to_numpy()).max() < 100


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Polynomial(-1), "degree must be"),
        (lambda: Polynomial(2.5), "degree must be"),
        (lambda: Fourier(0), "harmonics must be"),
        (lambda: Fourier(1).fit(TRAIN.assign(b=1)), "Column 'b' of X is constant"),
        (lambda: Fourier(1, period=0).fit(TRAIN), "period must be a number above 0"),
        (lambda: GaussianBasis(2.5), "centers must be"),
        (lambda: GaussianBasis(31).fit(TRAIN), "only 30 distinct rows"),
        (lambda: GaussianBasis(np.ones((4, 3))).fit(TRAIN), "centers has 3 columns"),
        (lambda: GaussianBasis(3, width=[1, 2]).fit(TRAIN.a), "width must be"),
        (lambda: Identity().fit(TRAIN[:0]), "X has no rows"),
        (lambda: Identity().fit(TRAIN)(NEW[["a"]]), "X lacks 'b'"),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(GVIError, match=message):
        build()


def test_a_map_that_was_not_fitted_says_how_to_fit_it():
    with pytest.raises(GVIError, match=r"\.fit\(X\)"):
        Polynomial(2)([1, 2, 3])
