"""``family="auto"`` goes on in the conditional family where a Gaussian falls short."""

import numpy as np
import pymc as pm
import pytest
from pymc.variational import callbacks
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.inference.fit import Fit
from pymc_gvi.numerics.execute.interpreter import evaluate

Y = np.array([1.3, -0.4, 2.9, 0.8])


def few_rows():
    """Conjugate: the mean has a Student t posterior, and the other two have Gammas."""
    with pm.Model() as model:
        precision = pm.Gamma("precision", 1.5, 1.0)
        pm.Normal("y", pm.Flat("mu"), tau=precision, observed=Y)
        pm.Poisson("count", pm.Gamma("rate", 0.7, 1.0), observed=[0])
    return model


def test_a_skewed_posterior_gets_its_exact_moments():
    posterior = gvi.sample(10_000, model=few_rows(), correct=False, random_seed=0).posterior
    assert posterior.attrs["family"] == "conditional"
    a, b = 1.5 + (len(Y) - 1) / 2, 1 + len(Y) * Y.var() / 2
    exact = {
        "precision": stats.gamma(a, scale=1 / b),
        "mu": stats.t(2 * a, Y.mean(), np.sqrt(b / a / len(Y))),
        "rate": stats.gamma(0.7, scale=1 / 2),
    }
    for name, marginal in exact.items():
        assert abs(posterior[name].mean() - marginal.mean()) < 0.1 * marginal.std()
        assert abs(np.log(posterior[name].std() / marginal.std())) < 0.1


@pytest.mark.filterwarnings("ignore::pymc_gvi.ConvergenceWarning")
def test_a_named_family_keeps_the_gaussian():
    assert gvi.fit(model=few_rows(), family="fullrank", random_seed=0).family.name == "fullrank"


def test_callbacks_change_nothing_and_follow_the_fit_into_the_second_family():
    inference = gvi.GVI(model=few_rows(), random_seed=0)
    mean = inference.approx.params[1]
    tracker = callbacks.Tracker(mean=mean.get_value)
    never = callbacks.CheckParametersConvergence(every=3, tolerance=0)
    watched, alone = (
        inference.fit(callbacks=[tracker, never]),
        gvi.fit(model=few_rows(), random_seed=0),
    )

    assert watched is inference.approx and watched.family.name == "conditional"
    np.testing.assert_array_equal(watched.hist, alone.hist)
    for a, b in zip(watched.params, alone.params, strict=True):
        np.testing.assert_array_equal(a.get_value(), b.get_value())
    np.testing.assert_allclose(tracker["mean"][-1], evaluate([alone.mean])[0], atol=0.05)


def test_ctrl_c_in_the_second_family_is_reported(monkeypatch):
    stepped = Fit.stepped

    def interrupted(fit, *arguments):
        if fit.problem.family.name == "conditional":
            raise KeyboardInterrupt
        return stepped(fit, *arguments)

    monkeypatch.setattr(Fit, "stepped", interrupted)
    with pytest.warns(gvi.ConvergenceWarning, match="interrupted"):
        assert not gvi.fit(model=few_rows(), random_seed=0).converged


def test_the_second_family_restores():
    idata = gvi.sample(model=few_rows(), correct=False, random_seed=0)
    assert gvi.restore(idata, few_rows()).family.name == "conditional"
