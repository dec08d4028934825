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
    ("build", "choices", "family", "method"),
    [
        (regression, {}, "fullrank", "L-BFGS"),
        (regression, {"family": "lowrank"}, "lowrank", "L-BFGS"),
        (regression, {"loss": gvi.BetaLoss(1.5)}, "fullrank", "L-BFGS"),
        (regression, {"gradient": "score"}, "fullrank", "Adam on fresh draws"),
        (regression, {"solver": "stochastic"}, "fullrank", "Adam on fresh draws"),
        (groups, {}, "conditional", "natural steps"),
        (network, {}, "meanfield", "Adam on minibatches"),
        (network, {"solver": "deterministic"}, "fullrank", "L-BFGS"),
    ],
)
def test_the_plan_names_the_family_and_the_stages(build, choices, family, method):
    plan = gvi.GVI(model=build(), **choices).plan
    assert (plan.family, [x.name for x in plan.stages]) == (family, ["locate", "refine", "judge"])
    assert all(word in str(plan) for word in [family, plan.solver, "because", method])


def test_sample_does_not_refine_a_family_that_chains_will_correct():
    stages = gvi.GVI(model=groups()).plan.sample_stages
    assert [x.name for x in stages] == ["locate", "judge", "draw", "judge"]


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
