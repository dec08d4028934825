"""One search finds modes, clusters and the mode that a doubted prior hides, under any choices."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}
slow = pytest.mark.slow


def squared(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0.5, 2) ** 2, 1, observed=y)
    return model


@pytest.mark.parametrize("outliers", [0, 8])
@pytest.mark.parametrize(
    "loss", [gvi.BetaLoss(), pytest.param(gvi.losses.HuberLoss(), marks=slow)], ids=repr
)
def test_a_robust_loss_gives_each_mode_its_share(loss, outliers):
    y = np.random.default_rng(0).normal(4, 1, 50) + 20 * (np.arange(50) < outliers)
    mu = gvi.sample(model=squared(y), loss=loss, **QUIET).posterior["mu"]
    # The loss is the same at both signs, so the prior alone sets the shares.
    prior = stats.norm(0.5, 2).pdf(np.array([-1, 1]) * float(abs(mu).mean()))
    assert (mu < 0).mean() == pytest.approx(prior[0] / prior.sum(), abs=0.03)


@slow
def test_a_series_gets_its_modes_too():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    with pm.Model():
        level = pm.GaussianRandomWalk("level", sigma=0.2, init_dist=pm.Normal.dist(), shape=60)
        mean = level + pm.Normal("mu", 0.5, 2) ** 2 * x
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(4 * x, 0.5))
        posterior = gvi.sample(**QUIET).posterior
    prior = stats.norm(0.5, 2).pdf([-2, 2])
    assert posterior.attrs["family"] == "sparse"
    assert (posterior["mu"] < 0).mean() == pytest.approx(prior[0] / prior.sum(), abs=0.04)


@dataclass(frozen=True)
class SoftenedLogLoss(gvi.losses.Loss):
    floor: float = 5.0
    weight: float | str = "auto"

    redescends = True

    def rows(self, observation, power):
        return {"loss": -pt.softplus(observation.logp + self.floor)}


def test_a_users_bounded_loss_holds_against_a_cluster_and_is_restored():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=80), rng.normal(6, 0.3, 20)]
    y = np.r_[rng.normal(2 * x[:80]), rng.normal(-6, 0.3, 20)]
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y)
        idata = gvi.sample(loss=SoftenedLogLoss(), **QUIET)
    slope = np.polyfit(x[:80], y[:80], 1)[0]
    assert idata.posterior["b"].mean() == pytest.approx(slope, abs=0.15)
    assert gvi.prior_conflict(idata, model).loc["b", "data"] == pytest.approx(slope, abs=0.15)


@pytest.mark.filterwarnings("ignore:The fit left the mode")
@pytest.mark.parametrize("errors", [10, pytest.param(5, marks=slow), pytest.param(4.6, marks=slow)])
def test_doubt_finds_the_mode_of_the_data(errors):
    with pm.Model():
        pm.Normal("y", pm.Normal("effect", 0, 0.5), 100, observed=100.0 * errors)
        effect = gvi.sample(divergence=gvi.Doubt(), **QUIET).posterior["effect"]
    grid = np.unique(np.r_[np.linspace(-5, 5, 2001), np.linspace(-1000, 3000, 400_001)])
    prior = 0.9 * stats.norm.pdf(grid, 0, 0.5) + 0.1 * stats.cauchy.pdf(grid, 0, 2.5)
    mass = prior * stats.norm.pdf(100 * errors, grid, 100) * np.gradient(grid)
    assert (effect > 100).mean() == pytest.approx(mass[grid > 100].sum() / mass.sum(), abs=0.04)


def test_leaving_the_mode_at_the_start_is_said_with_the_way_to_stay():
    y = np.r_[np.zeros(10), np.full(25, 30.0)] + np.random.default_rng(0).normal(size=35)
    grid = np.linspace(-10, 40, 5001)
    logp = stats.t.logpdf(y[:, None] - grid, 2).sum(axis=0) + stats.norm.logpdf(grid, 0, 20)
    near, far = (special.softmax(logp[x]) @ grid[x] for x in (grid < 10, grid > 10))
    with pm.Model():
        pm.StudentT("y", nu=2, mu=pm.Normal("a", 0, 20), sigma=1, observed=y)
        with pytest.warns(UserWarning, match=r"left the mode.*'a' from .* to (29|30).*starts=1"):
            moved = gvi.sample(**QUIET).posterior
        stayed = gvi.sample(starts=1, **QUIET).posterior
    assert moved.attrs["converged"] and moved["a"].mean() == pytest.approx(far, abs=0.05)
    assert stayed["a"].mean() == pytest.approx(near, abs=0.1)
