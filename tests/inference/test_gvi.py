"""GVI as a PyMC Inference: exact answers, PyMC's own drivers, draws and refusals."""

import json
import logging

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pymc.variational import ADVI, FullRankADVI, callbacks
from pymc.variational.inference import Inference
from pymc.variational.opvi import Approximation
from pymc.variational.updates import adam

import pymc_gvi as gvi
from pymc_gvi.compat import from_arviz
from pymc_gvi.inference import progress
from pymc_gvi.numerics.execute.interpreter import evaluate

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 3)) @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 1]]
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=50)
COV = np.linalg.inv(X.T @ X + np.eye(3) / 4)
MEAN, SD = COV @ X.T @ Y, np.sqrt(np.diag(COV))


def conjugate(y=Y):
    with pm.Model(coords={"term": ["a", "b[/b]", "$c$"], "row": range(100, 150)}) as model:
        theta = pm.Normal("theta", 0, 2, dims="term")
        mu = pm.Deterministic("mu", pm.Data("X", X, dims=("row", "term")) @ theta, dims="row")
        pm.Normal("y", mu, 1, observed=y, dims="row")
    return model


def moments(approx):
    return evaluate([approx.mean, approx.cov])


@pytest.mark.parametrize("family", ["auto", "fullrank", "lowrank", "conditional"])
def test_log_loss_with_kl_is_the_conjugate_posterior(family):
    approx = gvi.fit(model=conjugate(), family=family, random_seed=0)
    mean, cov = moments(approx)
    assert isinstance(approx, Approximation)
    np.testing.assert_allclose(mean, MEAN, atol=0.02 * SD.min())
    np.testing.assert_allclose(cov, COV, atol=0.03 * SD.min() ** 2)


def test_mean_field_has_the_conditional_variances_and_says_so():
    with pytest.warns(gvi.ConvergenceWarning, match="meanfield.*Pareto k.*fullrank"):
        mean, cov = moments(gvi.fit(model=conjugate(), family="meanfield", random_seed=0))
    np.testing.assert_allclose(mean, MEAN, atol=0.02 * SD.min())
    np.testing.assert_allclose(np.diag(cov), 1 / np.diag(np.linalg.inv(COV)), rtol=0.02)


def test_objective_is_minus_the_log_evidence_when_q_is_exact():
    evidence = gvi.conjugate.GaussianLinear(0, 4, 1).update(X, Y).log_evidence
    assert gvi.fit(model=conjugate()).hist[-1] == pytest.approx(-evidence, abs=1e-3)


def test_pm_fit_drives_the_default_solver_with_callbacks():
    with conjugate():
        inference = gvi.GVI(random_seed=0)
        assert isinstance(inference, Inference)
        tracker = callbacks.Tracker(mean=lambda: evaluate([inference.approx.mean])[0])
        approx = pm.fit(method=inference, callbacks=[tracker])
    assert approx is inference.approx
    assert len(tracker["mean"]) == len(approx.hist) > 1
    np.testing.assert_array_equal(tracker["mean"][0], 0)
    np.testing.assert_allclose(tracker["mean"][-1], MEAN, atol=0.01)


def test_cap_warns_and_refine_finishes():
    inference = gvi.GVI(gvi.BetaLoss(1.25), model=conjugate(), random_seed=0)
    with pytest.warns(gvi.ConvergenceWarning, match="cap of 2 steps.*refine"):
        approx = inference.fit(2)
    assert len(approx.hist) == 2
    assert approx.sample(5).posterior.attrs["converged"] == 0
    inference.refine(500)
    whole = gvi.fit(loss=gvi.BetaLoss(1.25), model=conjugate(), random_seed=0)
    assert approx.converged
    np.testing.assert_allclose(moments(approx)[0], moments(whole)[0], atol=0.01)


@pytest.mark.parametrize("signal", [KeyboardInterrupt, StopIteration])
def test_interrupted_fit_is_returned_and_marked(signal):
    def interrupt(approx, losses, step):
        raise signal

    with pytest.warns(gvi.ConvergenceWarning, match="before it converged"):
        approx = gvi.GVI(model=conjugate()).fit(callbacks=[interrupt])
    assert not approx.converged
    np.testing.assert_allclose(moments(gvi.fit(family=approx))[0], MEAN, atol=0.01)


@pytest.mark.parametrize(
    "choices", [{}, {"loss": gvi.BetaLoss(1.25), "divergence": gvi.Renyi(0.5)}]
)
@pytest.mark.slow
def test_pymc_optimiser_runs_exactly_n_steps_on_the_same_objective(choices):
    inference = gvi.GVI(**choices, model=conjugate(), random_seed=0)
    inference.fit(1000, obj_optimizer=adam(learning_rate=0.01), obj_n_mc=16, progressbar=False)
    inference.refine(220, progressbar=False)
    best = gvi.fit(**choices, model=conjugate(), random_seed=0)
    assert len(inference.hist) == 1220
    assert inference.hist[-200:].mean() == pytest.approx(best.hist[-1], abs=0.3, rel=0.01)
    np.testing.assert_allclose(moments(inference.approx)[0], moments(best)[0], atol=0.3 * SD.max())


def test_pymc_optimiser_settles_the_weight_when_it_goes_on_from_a_fit():
    robust = gvi.fit(model=conjugate(), loss=gvi.BetaLoss(1.5), random_seed=0)
    again = gvi.GVI(family=robust, random_seed=0).fit(5, obj_optimizer=adam, progressbar=False)
    assert again.weights["y"] == pytest.approx(robust.weights["y"], rel=0.03)


def test_pymc_optimiser_that_stops_short_warns():
    with pytest.warns(gvi.ConvergenceWarning, match="stopped short"):
        gvi.GVI(model=conjugate()).fit(20, obj_optimizer=adam, progressbar=False)


@pytest.mark.parametrize("method", [ADVI, FullRankADVI])
@pytest.mark.filterwarnings("ignore:The meanfield family fits this posterior poorly")
def test_goes_on_from_a_pymc_approximation(method):
    approx = gvi.fit(family=method(model=conjugate()).approx, random_seed=0)
    np.testing.assert_allclose(moments(approx)[0], MEAN, atol=0.01)
    assert approx.sample(2).posterior.attrs["family"] == (
        "meanfield" if method is ADVI else "fullrank"
    )


def test_going_on_keeps_the_loss_unless_another_is_given():
    model = conjugate(Y + 40 * (np.arange(50) < 3))
    robust = gvi.fit(model=model, loss=gvi.BetaLoss(1.25), random_seed=0)
    np.testing.assert_allclose(moments(gvi.fit(family=robust))[0], moments(robust)[0], atol=0.02)
    plain = gvi.fit(family=robust, loss=gvi.LogLoss())
    np.testing.assert_allclose(moments(plain)[0], moments(gvi.fit(model=model))[0], atol=0.01)


def test_draws_are_labelled_and_recorded():
    idata = gvi.sample(
        50, chains=3, model=conjugate(), loss=gvi.BetaLoss(1.25), log_likelihood=True
    )
    posterior, attrs = idata.posterior, idata.posterior.attrs
    assert dict(posterior["mu"].sizes) == {"chain": 3, "draw": 50, "row": 50}
    assert list(posterior["term"].values) == ["a", "b[/b]", "$c$"]
    np.testing.assert_allclose(posterior["mu"], posterior["theta"].values @ X.T)
    np.testing.assert_array_equal(idata.observed_data["y"], Y)
    expected = -((Y - posterior["mu"].values) ** 2 + np.log(2 * np.pi)) / 2
    np.testing.assert_allclose(idata.log_likelihood["y"], expected)
    assert (attrs["family"], attrs["converged"]) == ("fullrank", 1)
    assert "BetaLoss(beta=1.25" in attrs["loss"]
    # The closed form for a Normal mean.
    assert json.loads(attrs["weights"])["y"] == pytest.approx(
        (2 * np.pi) ** 0.125 * 1.2**1.5, rel=0.03
    )
    assert all(isinstance(value, str | int | float) for value in attrs.values())
    assert set(attrs) >= {
        *("inference_library", "inference_library_version", "loss", "divergence", "family"),
        *("gradient", "weights", "converged", "warnings", "pareto_k", "resampled"),
    }


def test_names_that_look_like_code():
    with pm.Model():
        pm.Binomial("p(cases, size)", 10, pm.Beta("a, b", 1, 1), observed=[4, 6])
        assert gvi.sample(random_seed=0).posterior["a, b"].mean() == pytest.approx(0.5, abs=0.01)


def test_var_names_limits_the_deterministics():
    assert list(gvi.sample(5, model=conjugate(), var_names=[]).posterior.data_vars) == ["theta"]


def test_same_seed_same_draws_and_the_model_is_untouched():
    model = conjugate()
    before = dict(model.named_vars), model.point_logps(round_vals=12)
    first, again, other = (
        from_arviz(gvi.sample(20, model=model, loss=gvi.GammaLoss(1.25), random_seed=seed))
        for seed in (1, 1, 2)
    )
    assert first["posterior"].attrs.pop("sampling_time") and again["posterior"].attrs.pop(
        "sampling_time"
    )
    assert first["posterior"].identical(again["posterior"])
    assert not first["posterior"].equals(other["posterior"])
    assert (dict(model.named_vars), model.point_logps(round_vals=12)) == before


def test_later_changes_to_the_data_do_not_reach_a_fit():
    with conjugate():
        approx = gvi.fit()
        pm.set_data({"X": 2 * X})
    posterior = approx.sample(3).posterior
    np.testing.assert_allclose(posterior["mu"], posterior["theta"].values @ X.T)


@pytest.mark.parametrize("convert", [list, pd.Series, lambda y: np.array(y, dtype="int16")])
def test_data_as_users_hold_it(convert):
    fits = [
        gvi.fit(model=conjugate(y), loss=gvi.BetaLoss(1.25), random_seed=0)
        for y in (Y.round(), convert(Y.round().astype(int).tolist()))
    ]
    np.testing.assert_allclose(*(moments(fit)[0] for fit in fits))


def test_approximation_pickles_and_samples_nodes():
    approx = cloudpickle.loads(cloudpickle.dumps(gvi.fit(model=conjugate(), random_seed=0)))
    assert abs(approx.sample(4000).posterior["theta"].mean() - MEAN.mean()) < 0.02
    node = approx.sample_node(approx.model["theta"].sum(), deterministic=True)
    assert node.eval(mode="FAST_COMPILE") == pytest.approx(MEAN.sum(), abs=0.01)


def test_progress_bar_and_log(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with caplog.at_level(logging.INFO, "pymc.gvi"):
        gvi.fit(model=conjugate(), divergence=gvi.Renyi(0.5))
    assert "Fitting" in capsys.readouterr().out
    assert "Renyi(alpha=0.5): [theta]" in caplog.text
    gvi.fit(model=conjugate(), progressbar=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gvi.BetaLoss(0.25), "Basu's alpha"),
        (lambda: gvi.GammaLoss(1), "must exceed 1"),
        (lambda: gvi.BetaLoss(float("nan")), "beta must be"),
        (lambda: gvi.LogLoss(weight=0), "weight"),
        (lambda: gvi.Renyi(1), r"KL\(\)"),
        (lambda: gvi.fit(loss=gvi.KL()), "is a divergence, not a loss"),
        (lambda: gvi.fit(divergence=gvi.LogLoss()), "is a loss, not a divergence"),
        (lambda: gvi.fit(loss=gvi.BetaLoss), "such as gvi.BetaLoss"),
        (lambda: gvi.fit(loss={"theta": gvi.LogLoss()}), "'theta', which is not observed"),
        (lambda: gvi.fit(divergence={"y": gvi.KL()}), "names 'y'"),
        (lambda: gvi.fit(family="flow"), "family must be"),
        (lambda: gvi.fit(family=gvi.sample(5)), r"pass gvi.restore\(idata, model\)"),
        (lambda: gvi.fit(backend="gpu"), "backend must be"),
        (lambda: gvi.fit(starts=0), "starts"),
        (lambda: gvi.fit(start={"beta": 0}), "'beta'"),
        (lambda: gvi.fit(start={"theta": [0, np.inf, 0]}), "'theta'.*not finite"),
        (lambda: gvi.sample(0), "draws"),
        (lambda: gvi.sample(tunes=500), "no argument 'tunes'"),
        (lambda: gvi.sample(var_names=["nu"]), "'nu'"),
        (lambda: gvi.sample(10**8), "GB, mostly for 'mu'"),
        (lambda: gvi.sample(divergence=gvi.Renyi(0.5), resample=True), "KL only"),
        (lambda: gvi.GVI().fit(obj_n_mc=5), "no use for 'obj_n_mc'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with conjugate(), pytest.raises(gvi.GVIError, match=message):
        call()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.Normal("y", observed=[1.0]), "no free variable"),
        (lambda: pm.Normal("y", pm.Normal("a"), observed=[1, np.inf]), r"'y'.*rows \[1\]"),
        (lambda: pm.Poisson("y", pm.HalfNormal("a"), observed=[-1]), "'y' is not finite"),
        (lambda: pm.Normal("y", pm.Normal("a") * [np.nan], observed=[1]), "'y' is not finite"),
        (lambda: pm.HalfNormal("a", initval=-1), "'a' is not finite"),
    ],
)
def test_bad_models_are_refused_before_fitting(build, message):
    with pm.Model(), pytest.raises(gvi.GVIError, match=message):
        build()
        gvi.GVI()


def test_full_rank_has_a_size_limit():
    with pm.Model(), pytest.raises(gvi.GVIError, match=r"at most 2000.*lowrank"):
        pm.Normal("x", shape=2001)
        gvi.GVI(family="fullrank")
