import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_gvi as gvi

Y = np.random.default_rng(1).normal(size=30)


def test_weights_find_the_planted_rows(robust, foreign):
    weights = gvi.observation_weights(robust)["y"].to_series()
    assert list(weights.index[weights < 0.05]) == [f"r{i}" for i in range(0, 120, 20)]
    assert weights.median() > 0.9
    with pytest.raises(gvi.GVIError, match="NUTS"):
        gvi.observation_weights(foreign(posterior={"mu": np.zeros((1, 5))}))


def test_influence_under_the_log_loss_is_the_conjugate_update(normal_model, sample):
    model, values = normal_model(Y, 1.0), np.array([-3, 0, 10, 1000])
    idata, mean, sd = sample(model, 5000, log_likelihood=True), Y.sum() / 30.01, 30.01**-0.5

    curve = gvi.influence(idata, model, values=values.tolist())["y"]

    assert_allclose(curve, abs((Y.sum() + values) / 31.01 - mean) / sd, rtol=1e-3, atol=1e-3)
    assert_allclose(gvi.influence(idata)["y"], abs((Y.sum() - Y) / 29.01 - mean) / sd, atol=0.02)


def test_only_the_robust_curves_return_to_zero(normal_model, sample):
    values = [2, 10, 100, 1000]

    def curve(loss, sigma=None, **options):
        model = normal_model(Y, sigma)
        idata = sample(model, 10, loss=loss)
        found = gvi.influence(idata, model, values=values, **options)["y"].to_numpy()
        return found

    plain = curve(gvi.LogLoss())
    assert (np.diff(plain) > 0).all() and plain[-1] > 100
    for robust in (curve(gvi.GammaLoss(1.5)), curve(gvi.BetaLoss(1.5), sigma=1.0)):
        assert robust[-1] < 1e-3 and robust[0] > 0.1
    # The integral in the beta loss leaves a far point a constant pull on the scale.
    scale = curve(gvi.BetaLoss(1.5), var_names="sigma")
    assert_allclose(scale[-1], scale[-2], atol=1e-3)


def test_under_another_divergence_rows_are_taken_out_by_refits(normal_model):
    y = np.r_[Y[:7], 3.0]

    def fit(y):
        choices = {"loss": gvi.BetaLoss(1.25, weight=1.5), "divergence": gvi.Renyi(0.5)}
        return gvi.fit(model=normal_model(y, 1.0), random_seed=0, progressbar=False, **choices)

    def moments(approx):
        draws = approx.sample(100_000, random_seed=0).posterior["mu"]
        return float(draws.mean()), float(draws.std())

    whole = fit(y)
    mean, sd = moments(whole)
    found = gvi.influence(whole.sample(10), whole.model)["y"]
    for row in (0, 3, 7):
        assert_allclose(found[row], abs(moments(fit(np.delete(y, row)))[0] - mean) / sd, atol=0.03)


def test_ignored_rows_have_little_influence(robust):
    shifts = gvi.influence(robust, var_names=["slope", "level"])["y"]
    assert shifts.sel(row=["r0", "r20", "r40"]).max() < shifts.median()


def test_bad_values_are_refused(sample):
    with pm.Model() as model:
        pm.Poisson("y", pm.LogNormal("rate"), observed=[1, 4, 2, 3, 5])
    idata = sample(model, 10)
    for options, message in [
        ({"values": [1.5]}, "whole numbers"),
        ({"values": [-1]}, "cannot take the value -1"),
        ({"values": [1], "row": 5}, r"such as \[0, 1, 2\]"),
        ({"row": 1}, "needs values="),
        ({"values": [1], "row": "first"}, "label of one row of 'y'"),
        ({"values": [np.nan]}, "NaN"),
    ]:
        with pytest.raises(gvi.GVIError, match=message):
            gvi.influence(idata, model, **options)
    with pytest.raises(gvi.GVIError, match="model="):
        gvi.influence(idata, values=[1])
