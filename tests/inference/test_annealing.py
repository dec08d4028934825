"""Hierarchies of many groups: where the last stage is right, and where it has to say so."""

import itertools
import re

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.api.preparation import prepare
from pymc_gvi.inference.draw import importance
from pymc_gvi.inference.refine import anneal
from pymc_gvi.inference.run import solved


def groups(scale, centred=True):
    y = np.random.default_rng(0).normal(0, np.hypot(1, scale), 300)
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 2)
        a = pm.Normal("a", 0, tau, shape=300) if centred else tau * pm.Normal("z", shape=300)
        pm.Normal("y", a, 1, observed=y)
    return model, y


def assert_exact(idata, y, kl_weight=1.0):
    """Under a KL weight, the noise has that variance."""
    grid = np.arange(0.5, 1500) * 0.002
    logp = stats.norm(0, np.sqrt(kl_weight + grid[:, None] ** 2)).logpdf(y).sum(axis=1)
    mass = special.softmax(logp + stats.halfnorm(0, 2).logpdf(grid))
    sd = np.sqrt(np.cov(grid, aweights=mass, ddof=0))
    assert abs(idata.posterior["tau"].mean() - mass @ grid) < 0.2 * sd
    assert abs(np.log(idata.posterior["tau"].std() / sd)) < 0.2


@pytest.mark.slow
def test_centred_effects_in_the_neck_warn_and_the_remedy_works():
    with pytest.warns(gvi.ConvergenceWarning) as caught:
        gvi.fit(model=groups(0)[0], random_seed=0)
    assert any("of 'tau' is at least" in str(x.message) for x in caught)
    model, y = groups(0, centred=False)
    assert_exact(gvi.sample(model=model, random_seed=0), y)


@pytest.mark.filterwarnings("ignore:.*surer than its data")
def test_a_fit_that_goes_on_from_the_neck_gets_out_of_it():
    model, y = groups(1)
    with pytest.warns(gvi.ConvergenceWarning, match="cap"):
        neck = gvi.GVI(divergence=gvi.KL(4), model=model, random_seed=0).fit(80)
    assert_exact(gvi.sample(family=neck, divergence=gvi.KL(0.1), random_seed=0), y, 0.1)


@pytest.mark.slow
def test_a_long_slow_drift_warns_though_each_epoch_moves_little(monkeypatch):
    drifts = itertools.chain(itertools.repeat(0.05, 20), itertools.repeat(0.0))
    monkeypatch.setattr(anneal, "shifts", lambda *_: np.full((2, 301), next(drifts)))
    # What chains or importance sampling measure would replace this warning.
    monkeypatch.setattr(importance, "MIN_EFFICIENCY", 2)
    fit = solved(prepare(groups(2)[0]), 0)
    assert re.search(r"still changes.*'tau'", fit.verdict.warnings[0])
