"""What was asked for is kept, so that a later fit is the one that would have been made afresh."""

import warnings

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.inference.objective.target import Target

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=160)
Y = RNG.normal(1 + 2 * X)
slow = pytest.mark.slow


def line(x, y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y)
    return model


def updated(old, new, **choices):
    return gvi.update(gvi.sample(model=old, **choices, **QUIET), new, **QUIET).posterior


def test_update_chooses_an_automatic_power_again():
    y = Y + 8 * (np.arange(160) >= 100)
    found = updated(line(X[:100], y[:100]), line(X, y), loss=gvi.BetaLoss("auto"))
    assert found["a"].mean() == pytest.approx(np.polyfit(X[:100], y[:100], 1)[1], abs=0.2)
    assert found.attrs["loss"] != repr(gvi.BetaLoss(1.25))


def test_update_corrects_a_named_family_again():
    x = X + 3
    found = updated(line(x[:80], Y[:80]), line(x, Y), family="meanfield", correct=True)
    assert found["b"].std() == pytest.approx(np.polyfit(x, Y, 1, cov=True)[1][0, 0] ** 0.5, rel=0.1)


@pytest.mark.filterwarnings("ignore:The fit left the mode")
def test_update_leaves_a_mode_that_has_lost_its_mass():
    y, grid = Y[:75] - 1 - 2 * X[:75] + 30 * (np.arange(75) >= 30), np.linspace(-10, 40, 5001)

    def build(y):
        with pm.Model() as model:
            pm.StudentT("y", nu=2, mu=pm.Normal("a", 0, 20), sigma=1, observed=y)
        return model

    exact = special.softmax(stats.t.logpdf(y[:, None] - grid, 2).sum(0) - grid**2 / 800) @ grid
    assert updated(build(y[:30]), build(y))["a"].mean() == pytest.approx(exact, abs=0.05)


def test_update_sets_no_filter_of_warnings(monkeypatch):
    idata = gvi.sample(model=line(X[:80], Y[:80]), loss=gvi.BetaLoss(), **QUIET)
    before, seen, energy = list(warnings.filters), [], Target.energy

    def watched(*arguments, **options):
        seen.append(warnings.filters == before)
        return energy(*arguments, **options)

    monkeypatch.setattr(Target, "energy", watched)
    gvi.update(idata, line(X, Y), **QUIET)
    assert seen and all(seen)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_restored_fit_is_calibrated_again(is_clustered):
    y = np.random.default_rng(0).negative_binomial(3, 3 / 7, 500).repeat(1 + is_clustered)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("mu", 2, 0.5), observed=y)
        idata = gvi.sample(calibrate=np.arange(1000) // 2 if is_clustered else True, **QUIET)
    approx = gvi.restore(idata, model)
    again, plain = (approx.sample(4000, calibrate=x, random_seed=0) for x in (None, False))
    assert again.posterior["mu"].std() == pytest.approx(y.std() / 500**0.5, rel=0.06)
    assert plain.posterior["mu"].std() == pytest.approx((y.mean() / len(y)) ** 0.5, rel=0.06)


def test_rows_that_are_held_out_do_not_set_the_weight_of_a_fold():
    scores = []
    for scale in (1, 10):
        with pm.Model() as model:
            y = X[:100] * np.where(np.arange(100) < 55, 1, scale)
            pm.Normal("y", pm.Normal("mu", 0, 10), 1, observed=y)
            idata = gvi.sample(loss=gvi.LogLoss("auto"), **QUIET)
        scores.append(gvi.loo(idata, model, future=True, random_seed=0).elpd_i.values[:5].sum())
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


@slow
def test_a_loss_that_holds_code_is_passed_again_wherever_a_fit_is_taken():
    loss, model = gvi.losses.CustomLoss(lambda y, parameters, logp: -logp, 1), line(X, Y)
    idata, plain = (gvi.sample(model=model, loss=x, **QUIET) for x in (loss, gvi.LogLoss()))
    with pytest.raises(gvi.GVIError, match=r"CustomLoss.*loss="):
        gvi.loo(idata, model)
    other = gvi.losses.CustomLoss(lambda y, parameters, logp: -2 * logp, 1)
    with pytest.raises(gvi.GVIError, match="other code"):
        gvi.loo(idata, model, loss=other)
    table = gvi.compare({"code": idata, "plain": plain}, model, loss=loss, random_seed=0)
    assert np.ptp(table.loc["score", "elpd"]) < 0.5
    assert gvi.loo(idata, model, loss=loss).elpd == pytest.approx(
        table.loc[("score", "elpd"), "plain"], abs=0.5
    )
    for function in (gvi.prior_conflict, lambda *x, **y: gvi.report(*x, **y).prior_conflict):
        ours, theirs = function(idata, model, loss=loss), function(plain, model)
        np.testing.assert_allclose(ours["data"], theirs["data"], atol=0.01)
    ours, theirs = gvi.influence(idata, model, loss=loss), gvi.influence(plain, model)
    np.testing.assert_allclose(ours["y"], theirs["y"], atol=0.05)
    assert gvi.update(idata, model, loss=loss).posterior.attrs["loss"] == repr(loss)
