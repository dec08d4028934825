"""Saving and restoring. Run this file as a script to write the saved fits of a new format."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pymc_gvi as gvi
from pymc_gvi.api.storage import record
from pymc_gvi.compat import from_arviz, to_arviz

SAVED = Path(__file__).with_name("saved")
CHOICES = {
    "meanfield": {"family": "meanfield", "divergence": {"mu": gvi.Renyi(0.5)}},
    "fullrank": {"family": "fullrank", "loss": {"y": gvi.GammaLoss(1.25)}},
    "lowrank": {"family": gvi.families.LowRank(2), "divergence": gvi.KL(2)},
    "conditional": {"family": "conditional", "loss": gvi.BetaLoss(1.25)},
    "weighted": {"loss": gvi.BetaLoss("auto"), "sample_weight": np.arange(40) % 3},
    "coded": {"loss": gvi.BetaLoss()},
}


def build(shift=0.0, prior_sd=5.0):
    """A hierarchy whose data involve no random generator, so that they never change."""
    group = np.arange(40) % 4
    y = group + np.sin(np.arange(40.0) ** 2) + shift
    with pm.Model(coords={"site": ["a", "b", "c", "d"]}) as model:
        mu, tau = pm.Normal("mu", 0, prior_sd), pm.LogNormal("tau", 0, 0.3)
        effect = pm.Normal("effect", mu, tau, dims="site")
        pm.Normal("y", effect[group], pm.LogNormal("sigma", 0, 0.5), observed=y)
    return model


def build_slopes():
    """Blocks of two correlated effects, which use the parameters that ``build`` leaves empty."""
    group, x = np.arange(48) % 6, np.cos(np.arange(48.0))
    y = group / 3 + (1 + group % 2) * x + np.sin(np.arange(48.0) ** 2)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5, shape=2), pm.LogNormal("tau", 0, 0.3, shape=2)
        effect = pm.Deterministic("effect", mu + tau * pm.Normal("z", shape=(6, 2)))
        mean = effect[group, 0] + effect[group, 1] * x
        pm.Normal("y", mean, pm.LogNormal("sigma", 0, 0.5), observed=y)
    return model


def build_walk():
    y = np.sin(np.arange(60.0) / 5) + np.sin(np.arange(60.0) ** 2) / 2
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.LogNormal("tau", -1, 0.3)
        effect = pm.Deterministic("effect", mu + tau * pm.Normal("z", shape=60).cumsum())
        pm.Normal("y", effect, pm.LogNormal("sigma", 0, 0.5), observed=y)
    return model


def build_coded():
    """Positive data of two spreads, with a code in a predictor."""
    group, x = np.arange(40) % 2, np.cos(np.arange(40.0))
    y = np.exp(x + (0.2 + group) * np.sin(np.arange(40.0) ** 2))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.LogNormal("tau", -1, 1, shape=2)
        mean = mu + pm.Normal("effect") * np.where(np.arange(40) < 2, 9999, x)
        pm.LogNormal("y", mean, tau[group] * pm.LogNormal("sigma", 0, 0.1), observed=y)
    return model


MODELS = dict.fromkeys(CHOICES, build)
MODELS |= {"slopes": build_slopes, "sparse": build_walk, "coded": build_coded}


def fit(model=None, **choices):
    return gvi.sample(
        50, chains=2, model=model or build(), random_seed=0, progressbar=False, **choices
    )


@pytest.fixture(scope="module")
def idata():
    return fit(**CHOICES["conditional"])


def assert_same_distribution(approx, idata):
    """The stored draws are a sample from the restored q: each mean and sd is within 4 errors."""
    again = approx.sample(20_000, random_seed=1).posterior
    for name in ("mu", "tau", "effect", "sigma"):
        stored, dims = idata.posterior[name], ("chain", "draw")
        sd = again[name].std(dims)
        assert (abs(stored.mean(dims) - again[name].mean(dims)) < 4 * sd / np.sqrt(100)).all()
        assert_allclose(stored.std(dims), sd, rtol=4 / np.sqrt(200))


@pytest.mark.filterwarnings(
    "ignore:The (lowrank|meanfield|fullrank) family fits this posterior poorly"
)
@pytest.mark.parametrize("path", sorted(SAVED.iterdir()), ids=lambda path: path.stem)
def test_a_file_written_under_pymc_5_restores(path):
    saved, name = az.from_netcdf(path), path.stem.split("_")[-1]
    assert saved.posterior.attrs["pymc_version"].startswith("5.28")

    approx = gvi.restore(saved, MODELS[name]())

    assert_same_distribution(approx, saved)
    attrs = approx.sample(1).posterior.attrs
    for key in ("family", "loss", "divergence", "weights", "converged"):
        assert attrs[key] == saved.posterior.attrs[key]
    assert_array_equal(approx.hist, saved["variational"]["history"])
    further = gvi.fit(family=approx, random_seed=0, progressbar=False)
    assert_same_distribution(further, saved)


@pytest.mark.slow
def test_a_new_process_restores_the_very_same_draws(tmp_path):
    approx = gvi.fit(model=build(), random_seed=0, progressbar=False, **CHOICES["conditional"])
    first = approx.sample(20, random_seed=3, log_likelihood=True)
    first.to_netcdf(tmp_path / "fit.nc")
    script = (
        "import runpy, sys, arviz, pymc_gvi;"
        "model = runpy.run_path(sys.argv[1])['build']();"
        "approx = pymc_gvi.restore(arviz.from_netcdf(sys.argv[2]), model);"
        "print(approx.sample(20, random_seed=3).posterior['tau'].values.tolist())"
    )
    command = [sys.executable, "-c", script, __file__, tmp_path / "fit.nc"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_allclose(json.loads(printed), first.posterior["tau"], rtol=1e-12)


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda: build(shift=0.1), "'y' differs"), (lambda: build(prior_sd=4), "'the prior' differs")],
)
def test_other_data_or_priors_are_refused(idata, model, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.restore(idata, model())


def test_other_variables_are_refused(idata):
    with build():
        pm.Normal("extra")
        with pytest.raises(gvi.GVIError, match=r"another model.*extra"):
            gvi.restore(idata)


def test_a_newer_format_or_no_record_is_refused(idata):
    groups = from_arviz(idata)
    newer = groups | {"variational": groups["variational"].assign_attrs(format_version=99)}
    with pytest.raises(gvi.GVIError, match=r"format 99.*Upgrade"):
        gvi.restore(to_arviz(newer), build())
    with pytest.raises(gvi.GVIError, match="no 'variational' group"):
        gvi.restore(to_arviz({"posterior": groups["posterior"]}), build())
    with pytest.raises(gvi.GVIError, match="from_netcdf"):
        gvi.restore("fit.nc", build())


def test_another_loss_does_not_get_the_saved_weights(idata):
    with pytest.raises(gvi.GVIError, match="not the one that was fitted"):
        gvi.restore(idata, build(), loss=gvi.BetaLoss(1.5))


def test_a_loss_that_holds_code_is_passed_again():
    loss = gvi.losses.CustomLoss(lambda y, parameters, logp: -logp, weight=1)
    idata = fit(loss=loss)
    with pytest.raises(gvi.GVIError, match=r"CustomLoss.*loss="):
        gvi.restore(idata, build())
    assert_same_distribution(gvi.restore(idata, build(), loss=loss), idata)


def test_a_fit_that_needed_a_start_restores():
    with pm.Model() as model:
        scale = pm.Normal("scale", 0, 5)
        pm.Normal("y", 0, pt.abs(scale), observed=np.sin(np.arange(200.0)))
    idata = fit(model, start={"scale": 1.0}, starts=1)
    assert gvi.restore(idata, model).converged


def test_an_earlier_format_is_read_as_the_request_that_it_meant():
    old, new = (az.from_netcdf(SAVED / f"format_{x}_weighted.nc") for x in (2, 3))
    requests = [record.read(x).request() for x in (old, new)]
    assert [x.loss for x in requests] == [gvi.BetaLoss(1.25), gvi.BetaLoss("auto")]
    for request in requests:
        assert (request.family, request.draws, request.chains) == ("auto", 50, 2)
        assert_array_equal(request.sample_weight["y"], CHOICES["weighted"]["sample_weight"])
    scores = [gvi.loo(x, build(), folds=2, random_seed=0) for x in (old, new)]
    assert scores[0].n_data_points == scores[1].n_data_points == 39


if __name__ == "__main__":
    SAVED.mkdir(exist_ok=True)
    for name, make in MODELS.items():
        groups = from_arviz(fit(make(), correct=False, **CHOICES.get(name, {})))
        groups["posterior"].attrs["pymc_version"] = pm.__version__
        path = SAVED / f"format_{record.FORMAT_VERSION}_{name}.nc"
        to_arviz(groups).to_netcdf(path)
