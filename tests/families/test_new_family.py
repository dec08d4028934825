"""A family from outside the package, in one class."""

from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.numerics.execute.interpreter import evaluate


@dataclass(frozen=True)
class Skewed(gvi.families.Family):
    tail: float = 1.0

    def parameters(self, size):
        return {name: np.zeros(size) for name in ("loc", "log_scale", "skew")}

    def draw(self, params, noise):
        shaped = pt.sinh(self.tail * (pt.arcsinh(noise) + params["skew"]))
        return params["loc"] + pt.exp(params["log_scale"]) * shaped

    def logq(self, params, thetas):
        x = (thetas - params["loc"]) * pt.exp(-params["log_scale"])
        z = pt.sinh(pt.arcsinh(x) / self.tail - params["skew"])
        stretch = pt.log((1 + z**2) / (1 + x**2)) / 2 - np.log(self.tail) - params["log_scale"]
        return (pm.logp(pm.Normal.dist(), z) + stretch).sum(axis=1)


@dataclass(frozen=True)
class Independent(gvi.families.Family):
    def parameters(self, size):
        return {"mean": np.zeros(size), "log_sd": np.zeros(size)}

    def draw(self, params, noise):
        return params["mean"] + pt.exp(params["log_sd"]) * noise

    def logq(self, params, thetas):
        return pm.logp(pm.Normal.dist(params["mean"], pt.exp(params["log_sd"])), thetas).sum(1)


def counts():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 1, shape=2), observed=[[0, 40], [1, 38]])
    return model


def one_mean(centre=0.0, unit=1.0):
    with pm.Model() as model:
        mu = pm.Normal("mu", centre, unit)
        pm.Normal("y", mu, unit, observed=centre + unit * np.array([2.0, 3.0, 4.0]))
    return model


def test_a_skewed_family_finds_a_skewed_posterior_and_is_restored(tmp_path):
    idata = gvi.sample(10_000, model=counts(), family=Skewed(1.05), random_seed=0)
    levels = np.array([0.05, 0.5, 0.95])[:, None]
    exact = stats.gamma([2, 79], scale=1 / 3)
    found = np.quantile(idata.posterior["rate"], levels[:, 0], axis=(0, 1))
    assert_allclose(stats.norm.ppf(exact.cdf(found)) - stats.norm.ppf(levels), 0, atol=0.15)

    idata.to_netcdf(tmp_path / "fit.nc")
    approx = gvi.restore(az.from_netcdf(tmp_path / "fit.nc"), counts())
    assert approx.family.family == Skewed(1.05)
    again = gvi.sample(family=approx, random_seed=0).posterior
    assert again.attrs["family"] == "Skewed"
    assert_allclose(again["rate"].mean(("chain", "draw")), exact.mean(), rtol=0.05)


@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (1e6, 1e-2), (-3, 1e5)])
def test_the_general_steps_work_in_any_units(centre, unit):
    approx = gvi.fit(model=one_mean(centre, unit), family=Independent(), random_seed=0)
    mean, sd = evaluate([approx.mean, approx.std])
    assert_allclose([(mean - centre) / unit, sd / unit], [[2.25], [0.5]], atol=0.01)


def test_another_divergence_is_exact_for_a_gaussian_and_refused_otherwise():
    options = {"model": one_mean(), "divergence": gvi.Renyi(0.5), "random_seed": 0}
    ours, theirs = (gvi.fit(family=x, **options) for x in ("meanfield", Independent()))
    assert_allclose(*(evaluate([x.mean, x.std]) for x in (ours, theirs)), atol=0.01)
    with pytest.raises(gvi.GVIError, match=r"Skewed family is not Gaussian in 'mu'.*KL"):
        gvi.GVI(family=Skewed(), **options)


@dataclass(frozen=True)
class NoJacobian(Independent):
    def logq(self, params, thetas):
        return super().logq(params, thetas) + params["log_sd"].sum()


@dataclass(frozen=True)
class HoldsCode(Independent):
    function: object = print


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (NoJacobian(), "logq is not the density of draw"),
        (gvi.families.Family(), "does not define 'parameters', 'draw', 'logq'"),
    ],
)
def test_a_faulty_family_is_refused(family, message):
    with pytest.raises(gvi.GVIError, match=message):
        gvi.GVI(family=family, model=counts())


def test_a_family_that_holds_code_is_passed_again():
    model = one_mean()
    idata = gvi.sample(model=model, family=HoldsCode(), random_seed=0)
    with pytest.raises(gvi.GVIError, match=r"HoldsCode.*family="):
        gvi.restore(idata, model)
    approx = gvi.restore(idata, model, family=HoldsCode())
    assert_allclose(evaluate([approx.mean, approx.std]), [[2.25], [0.5]], atol=0.01)
    assert gvi.update(idata, model, family=HoldsCode()).posterior.attrs["family"] == "HoldsCode"
