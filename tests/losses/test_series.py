"""Observed time series, scored step by step."""

import numpy as np
import pymc as pm
import pytest

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph

START = pm.Normal.dist(0, 10)
SERIES = {
    "AR": lambda a, y: pm.AR("y", [0.1, a, -0.2], a, constant=True, init_dist=START, observed=y),
    "AR panel": lambda a, y: pm.AR("y", [a], a, init_dist=START, observed=y.reshape(2, -1)),
    "walk": lambda a, y: pm.GaussianRandomWalk("y", a, a, init_dist=START, observed=y),
    "t walk": lambda a, y: pm.RandomWalk(
        "y",
        init_dist=START,
        innovation_dist=pm.StudentT.dist(4, sigma=a),
        observed=y.reshape(2, -1),
    ),
    "joint walk": lambda a, y: pm.MvGaussianRandomWalk(
        "y",
        np.zeros(2),
        cov=a * np.array([[1, 0.3], [0.3, 1]]),
        init_dist=pm.MvNormal.dist(np.zeros(2), np.eye(2)),
        observed=y.reshape(-1, 2),
    ),
    "GARCH": lambda a, y: pm.GARCH11("y", a, 0.2, 0.3, 1.0, observed=y),
    "SDE": lambda a, y: pm.EulerMaruyama(
        "y", 0.5, lambda x, s: (-s * x, s), (a,), init_dist=START, observed=y
    ),
}


@pytest.mark.parametrize("kind", SERIES)
def test_the_steps_add_up_to_pymcs_density_and_an_outlier_is_discounted(kind):
    y = np.random.default_rng(0).normal(0, 0.5, 60)
    y[20] = 15
    with pm.Model() as model:
        SERIES[kind](pm.Uniform("a", 0.2, 2), y)
        weights = gvi.observation_weights(gvi.sample(loss=gvi.BetaLoss(1.5, 1), random_seed=0))["y"]
    steps = ModelGraph(model).observations["y"]
    exact = model.compile_fn(model.observedlogp, mode="FAST_COMPILE")(model.initial_point())
    assert steps.evaluate([steps.logp])[0].sum() == pytest.approx(exact)
    assert weights.values.ravel()[10 if kind == "joint walk" else 20] < 0.1
    assert weights.median() > 0.8


def test_autoregression_with_outliers_is_the_regression_on_its_lags():
    rng, y = np.random.default_rng(0), np.zeros(200)
    for t in range(2, 200):
        y[t] = 0.5 * y[t - 1] + 0.3 * y[t - 2] + rng.normal() + 15 * (t % 40 == 0)
    fits = []
    for is_series in (True, False):
        with pm.Model():
            rho, sigma = pm.Normal("rho", shape=2), pm.HalfNormal("sigma", 5)
            if is_series:
                pm.AR("y", rho, sigma, init_dist=START, observed=y)
            else:
                pm.Normal("y", rho[0] * y[1:-1] + rho[1] * y[:-2], sigma, observed=y[2:])
            fits.append(gvi.sample(loss=gvi.BetaLoss(), random_seed=0))
    for name in ("rho", "sigma"):
        a, b = (x.posterior[name].values.reshape(4000, -1) for x in fits)
        np.testing.assert_array_less(abs(a.mean(axis=0) - b.mean(axis=0)), 0.1 * b.std(axis=0))
        np.testing.assert_allclose(a.std(axis=0), b.std(axis=0), rtol=0.07)
    weights = gvi.observation_weights(fits[0])["y"]
    assert list(np.flatnonzero(weights < 0.01)) == [40, 80, 120, 160]
