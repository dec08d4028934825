"""The plan: what it says, that it cannot change, and that ``solver`` overrules the graph."""

from dataclasses import FrozenInstanceError

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_gvi as gvi
from pymc_gvi.numerics.execute.interpreter import evaluate

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 2)), RNG.normal(size=40)


def regression():
    return gvi.models.linear_regression(X, Y, sigma=1, mean=0, cov=4)


def network():
    return gvi.models.neural_network(X, Y, hidden=5)


def groups():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("tau"), shape=300), observed=np.zeros(300))
    return model


@pytest.mark.parametrize(
    ("build", "choices", "family", "stages"),
    [
        (regression, {}, "fullrank", "start polish judge extend check"),
        (regression, {"family": "lowrank"}, "lowrank", "start polish judge check"),
        (
            regression,
            {"loss": gvi.BetaLoss(1.5)},
            "fullrank",
            "start weigh polish judge extend check doubt",
        ),
        (regression, {"gradient": "score"}, "fullrank", "start descend judge check"),
        (regression, {"solver": "stochastic"}, "fullrank", "start descend judge check"),
        (groups, {}, "conditional", "start anneal judge check"),
        (network, {}, "meanfield", "start train judge"),
        (network, {"solver": "deterministic"}, "fullrank", "start polish judge extend check"),
    ],
)
def test_the_plan_names_the_family_and_the_stages(build, choices, family, stages):
    plan = gvi.GVI(model=build(), **choices).plan
    assert (plan.family, [stage.name for stage in plan.stages]) == (family, stages.split())
    assert all(word in str(plan) for word in [family, plan.solver, "because", *stages.split()])


def test_the_plan_is_a_value_that_fitting_leaves_alone():
    inference = gvi.GVI(model=regression())
    plan = inference.plan
    inference.fit(callbacks=[lambda *_: None])
    assert inference.plan is plan and plan == gvi.GVI(model=regression()).plan
    with pytest.raises(FrozenInstanceError):
        plan.family = "meanfield"


def test_the_stochastic_solver_finds_the_exact_posterior():
    approx = gvi.fit(model=regression(), solver="stochastic", random_seed=0)
    cov = np.linalg.inv(X.T @ X + np.eye(2) / 4)
    assert_allclose(evaluate([approx.mean, approx.std]), [cov @ X.T @ Y, np.diag(cov) ** 0.5], 0.02)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"solver": "adam"}, "solver must be one of"),
        ({"solver": "deterministic", "gradient": "score"}, "cannot use the score gradient"),
    ],
)
def test_a_solver_that_cannot_serve_is_refused(choices, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.GVI(model=regression(), **choices)
