"""A code for a missing value in a predictor is left out of its scale, or is warned of."""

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


@pytest.mark.parametrize(
    "build",
    [
        lambda X: models.neural_network(X, Y),
        lambda X: models.sparse_gp(X, Y, inducing=5),
        features.Polynomial(2, standardize=True).fit,
        features.GaussianBasis(4).fit,
    ],
)
def test_a_code_that_sets_a_scale_is_warned_of(build, recwarn):
    build(CLEAN)
    assert not [x for x in recwarn if "of X has" in str(x.message)]
    with pytest.warns(UserWarning, match="'dose' of X has values such as -9999"):
        build(CODED)


def test_a_feature_map_keeps_the_scale_that_saved_fits_were_made_with():
    with pytest.warns(UserWarning, match="-9999"):
        found = features.Polynomial(1, standardize=True).fit(CODED)(CODED)
    assert found["dose"].std(ddof=0) == pytest.approx(1)


def test_a_code_does_not_reach_the_prior_of_a_logistic_regression():
    labels = np.random.default_rng(1).random(300) < expit(2 * CLEAN["dose"])
    pair = [models.logistic_regression(X, y) for X, y in ((CODED, labels), (CLEAN[2:], labels[2:]))]
    coded, clean = (pm.draw(x["theta"], 5, random_seed=0, mode="FAST_COMPILE") for x in pair)
    np.testing.assert_allclose(coded, clean, rtol=0.01)
