"""Scales that may be zero, whose small values the chains have to reach and then leave."""

import re

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.api.preparation import prepare
from pymc_gvi.inference.draw.chains import ShortChains
from pymc_gvi.inference.draw.frames import frame_for
from pymc_gvi.inference.run import solved

COUNT, GRID, LEVELS = 100, np.arange(0.5, 500) * 0.001, np.array([0.1, 0.5, 0.9])


def hidden_series(seed):
    """Return a model of noise with nothing behind it, and its scale's exact distribution."""
    y = np.random.default_rng(seed).normal(size=COUNT)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale", 0.5)
        x = pm.AR("x", [0.8], sigma=scale, init_dist=pm.Normal.dist(), shape=COUNT)
        pm.Normal("y", x, 1, observed=y)
    root = np.linalg.inv(np.eye(COUNT) - 0.8 * np.eye(COUNT, k=-1))
    covs = (root * np.r_[1, np.full(COUNT - 1, x**2)] @ root.T + np.eye(COUNT) for x in GRID)
    logp = [stats.multivariate_normal(cov=x).logpdf(y) for x in covs]
    mass = special.softmax(logp + stats.halfnorm(0, 0.5).logpdf(GRID))
    return model, mass.cumsum() - mass / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_tail_that_is_reached_earns_no_warning(seed):
    model, exact = hidden_series(seed)
    draws = gvi.sample(model=model, random_seed=seed).posterior["scale"]
    found = np.interp(np.quantile(draws, LEVELS), GRID, exact)
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf(LEVELS), atol=0.2)


@pytest.mark.parametrize(
    ("seed", "share"), [(0, 0.07), *(pytest.param(x, 0.15, marks=pytest.mark.slow) for x in (1, 2))]
)
def test_a_tail_that_is_walled_off_is_measured(monkeypatch, seed, share):
    model, exact = hidden_series(seed)
    wall = np.log(np.interp(share, exact, GRID))
    monkeypatch.setattr(ShortChains, "_is_allowed", lambda _, thetas: thetas[:, 0] > wall)
    said = []
    for run in range(3):  # One run's figure varies by a quarter.
        with pytest.warns(gvi.ConvergenceWarning, match="smallest values of 'scale'") as caught:
            gvi.sample(model=model, random_seed=seed + run)
        said += re.findall(r"about (\d+)%", str(caught.pop(gvi.ConvergenceWarning).message))
    assert np.mean(list(map(int, said))) / 100 == pytest.approx(share, rel=0.4)


def test_effects_that_are_rounded_to_their_mean_are_no_mode():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        x = pm.Normal("x", pm.Normal("mu", 3), scale, shape=300)
        pm.Normal("y", x, 1, observed=rng.normal(3, 1, 300))
    frame = frame_for(solved(prepare(model, correct="auto"), 0))
    thetas = frame.draws(frame.start(1, rng)[0])
    thetas[:, 0], thetas[:, 2:] = -10, thetas[:, 1] + np.exp(-10) * rng.normal(size=300)
    points = np.repeat(frame.map.points(thetas), 3, axis=0)
    for row, log_scale in enumerate([-20, -45], 1):
        thetas[:, 0] = log_scale
        points[row, 0] = frame.map.points(thetas)[0, 0]
    # So near zero the density of the log scale is proportional to the scale.
    assert np.all(np.diff(frame.potential(points)[0]) > 0)
