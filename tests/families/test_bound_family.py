"""A family with a ``bind`` of its own, whose saved fits have to keep opening."""

import json
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pymc_gvi as gvi
from pymc_gvi.compat import from_arviz, to_arviz
from pymc_gvi.families.base import LOG_2PI, BoundFamily
from pymc_gvi.numerics.solvers.gaussian import Pattern

SIGMA = np.array([1.0, 1.1, 1.2])
Y = np.random.default_rng(0).normal([0, 1, 2], SIGMA, (20, 3))


@dataclass(frozen=True)
class Spherical(gvi.families.Family):
    def bind(self, context):
        return SphericalBoundFamily(context.layout.size)


@dataclass(frozen=True)
class SphericalBoundFamily(BoundFamily):
    size: int

    name = "spherical"
    is_diagonal = True

    @property
    def noise(self):
        return Pattern.diagonal(self.size)

    def from_gaussian(self, q):
        return {"mean": q.mean, "log_sd": np.log(q.sd).mean(keepdims=True)}

    def draw(self, params, noise):
        return params["mean"] + pt.exp(params["log_sd"][0]) * noise

    def logq(self, params, thetas):
        return pm.logp(pm.Normal.dist(params["mean"], pt.exp(params["log_sd"][0])), thetas).sum(1)

    def entropy(self, params, noise):
        return self.size * (params["log_sd"][0] + (1 + LOG_2PI) / 2)

    def move(self, params, step):
        return {
            "mean": params["mean"] + pt.exp(params["log_sd"][0]) * step["mean"],
            "log_sd": params["log_sd"] + step["log_sd"] / np.sqrt(2 * self.size),
        }

    def marginal(self, params, index):
        return params["mean"][index], pt.exp(2 * params["log_sd"][0]) * np.ones(len(index))


def means(columns=3):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 2, shape=columns)
        pm.Normal("y", mu, SIGMA[:columns], observed=Y[:, :columns])
    return model


def assert_is_optimal(approx, weight=1):
    """The best sphere has the posterior's mean, and the mean of its precisions."""
    precision = 1 / 4 + weight * 20 / SIGMA**2
    assert_allclose(approx.mean.eval(), weight * Y.sum(0) / SIGMA**2 / precision, atol=1e-3)
    assert_allclose(approx.std.eval(), precision.mean() ** -0.5, rtol=3e-3)


@pytest.fixture(scope="module")
def idata():
    return gvi.sample(family=Spherical(), model=means(), random_seed=0)


def test_it_is_fitted_restored_and_gone_on_from(idata):
    approx = gvi.restore(idata, means())
    assert_is_optimal(approx)
    assert_is_optimal(gvi.fit(family=approx, loss=gvi.LogLoss(3), random_seed=0), weight=3)
    with pytest.raises(gvi.GVIError, match="has 3 parameters, and this model has 2"):
        gvi.fit(family=approx, model=means(2))


def test_it_is_swept_across_divergences():
    model = means()
    fits = gvi.sweep("alpha", [0.5, 1], family=Spherical(), model=model, random_seed=0)
    assert_is_optimal(gvi.restore(fits[1], model))
    assert fits[0.5].posterior.attrs["family"] == "spherical"


def test_restoring_without_its_code_names_the_family(idata):
    groups = from_arviz(idata)
    settings = json.loads(groups["variational"].attrs["settings"]) | {"family": "cubical"}
    groups["variational"] = groups["variational"].assign_attrs(settings=json.dumps(settings))
    with pytest.raises(gvi.GVIError, match=r"'cubical'.*Import the module"):
        gvi.restore(to_arviz(groups), means())


@dataclass(frozen=True)
class StretchedBoundFamily(SphericalBoundFamily):
    stretch: float
    name = "stretched"

    def draw(self, params, noise):
        return super().draw(params, noise * self.stretch)

    def logq(self, params, thetas):
        return super().logq(params | {"log_sd": params["log_sd"] + np.log(self.stretch)}, thetas)


@dataclass(frozen=True)
class SkewedBoundFamily(SphericalBoundFamily):
    name = "skewed"

    def draw(self, params, noise):
        return super().draw(params, pt.sinh(pt.arcsinh(noise) + 0.5))


def family_of(form):
    return type("Wrapper", (gvi.families.Family,), {"bind": lambda self, context: form})()


def test_a_float_field_is_restored_as_it_was():
    idata = gvi.sample(
        family=family_of(StretchedBoundFamily(3, 1.75)), model=means(), random_seed=0
    )
    assert gvi.restore(idata, means()).family == StretchedBoundFamily(3, 1.75)


def test_a_marginal_that_only_matches_moments_is_refused():
    with pytest.raises(gvi.GVIError, match="skewed family is not Gaussian in 'mu'"):
        gvi.GVI(divergence=gvi.Renyi(0.5), family=family_of(SkewedBoundFamily(3)), model=means())
