"""A code for a missing value in a predictor is left out of its scale."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.special import expit

from pymc_gvi import features, models

rng = np.random.default_rng(0)
CLEAN = pd.DataFrame(rng.normal(size=(300, 2)), columns=["age", "dose"])
CODED = CLEAN.assign(dose=CLEAN["dose"].mask(CLEAN.index < 2, -9999))
Y = CLEAN["dose"] + rng.normal(size=300)


@pytest.mark.parametrize("code", [-9999, -15, 1e37])
@pytest.mark.parametrize(
    "basis", [features.Polynomial(2), features.GaussianBasis(4), features.Fourier(2)], ids=repr
)
def test_a_code_has_no_say_in_a_feature_map(basis, code):
    coded, clean = basis.fit(CODED.replace(-9999, code)), basis.fit(CLEAN[2:])
    np.testing.assert_allclose(coded(CLEAN), clean(CLEAN), rtol=0.03, atol=0.02)


@pytest.mark.parametrize(
    "build", [models.neural_network, partial(models.sparse_gp, inducing=np.eye(2))]
)
def test_a_code_has_no_say_in_the_scales_of_a_network_or_a_gp(build):
    def means(X, y):
        with build(X, y) as model:
            pm.set_data({"X": CLEAN.to_numpy()})
        mean = model["y"].owner.op.dist_params(model["y"].owner)[0]
        return pm.draw(mean, 3, random_seed=0, mode="FAST_COMPILE")

    clean = means(CLEAN[2:], Y[2:])
    np.testing.assert_allclose(means(CODED, Y), clean, atol=0.05 * clean.std())


def test_the_scale_that_earlier_fits_were_made_with_can_be_asked_for():
    found = features.Polynomial(1).fit(CODED, skip_codes=False)(CODED)
    assert found["dose"].std(ddof=0) == pytest.approx(1)


def test_a_rare_category_gets_no_vast_prior():
    X = CLEAN.assign(dose=CLEAN.index < 3)
    draws = pm.draw(
        models.logistic_regression(X, Y > 0)["theta"], 2000, random_seed=0, mode="FAST_COMPILE"
    )
    assert draws[:, 1].std() == pytest.approx(2.5, rel=0.1)


def test_a_code_does_not_reach_the_prior_of_a_logistic_regression():
    labels = np.random.default_rng(1).random(300) < expit(2 * CLEAN["dose"])
    pair = [models.logistic_regression(X, y) for X, y in ((CODED, labels), (CLEAN[2:], labels[2:]))]
    coded, clean = (pm.draw(x["theta"], 5, random_seed=0, mode="FAST_COMPILE") for x in pair)
    np.testing.assert_allclose(coded, clean, rtol=0.01)
