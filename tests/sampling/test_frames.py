"""The chains' coordinates: each map is one to one, with the volume that it claims."""

import sys

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import fft, special, stats

import pymc_gvi as gvi
from pymc_gvi.api.preparation import prepare
from pymc_gvi.inference.draw import chains, compiled, frames
from pymc_gvi.inference.draw.mixing import end_to_end, nested_rhat, standard_error
from pymc_gvi.inference.run import solved

Y = np.random.default_rng(0).normal(size=(4, 2))
START = pm.Normal.dist(0, 3)
EFFECTS = {
    "centred": lambda s: pm.StudentT("a", 4, mu=pm.Normal("m"), sigma=s, shape=(4, 2)),
    "non-centred": lambda s: pm.Normal("m") + s * pm.Normal("a", shape=(4, 2)),
    "after an index": lambda s: s * pm.Normal("a", shape=3)[[0, 1, 2, 0], None],
    "nested": lambda s: pm.Normal("a", pm.Normal("b", 0, s, shape=2), s, shape=(4, 2)),
    "correlated": lambda s: pm.MvNormal("a", 0, s**2 * np.array([[2, 1], [1, 1]]), shape=(4, 2)),
    "times a root": lambda s: (s * np.tri(2) @ pm.Normal("a", shape=(2, 4))).T,
    "times a root, by rows": lambda s: pm.Normal("a", shape=(4, 2)) @ (s * np.tri(2)).T,
    "walk": lambda s: pm.GaussianRandomWalk("a", 0.1, s, init_dist=START, shape=(2, 4)).T,
    "zero sum": lambda s: pm.ZeroSumNormal("a", s, shape=4)[:, None],
    "beta": lambda s: pm.Beta("a", 1 + s, 2 / s, shape=2),
    "gamma": lambda s: pm.Gamma("a", 1 + s, s, shape=2),
}


def short_chains(kind):
    with pm.Model() as model:
        pm.Normal("y", EFFECTS[kind](pm.HalfNormal("s")), pm.HalfNormal("noise"), observed=Y)
    fit = solved(prepare(model, correct="auto"), 0)
    return fit, chains.ShortChains(fit, 100, 1, np.random.default_rng(0))


@pytest.mark.parametrize("kind", EFFECTS)
def test_the_potential_is_the_energy_less_the_log_volume(kind):
    fit, short = short_chains(kind)
    mapping, point = short.frame.map, short.chains.state.points[:1]
    assert mapping.evidence
    (value,), (slope,), theta = mapping.potential(point)
    up, down = (mapping.potential(point + x * np.eye(point.size)) for x in (1e-6, -1e-6))
    log_volume = np.linalg.slogdet((up[2] - down[2]) / 2e-6)[1]
    assert value == pytest.approx(fit.target.energy(theta)[0][0] - log_volume, abs=1e-5)
    assert_allclose(slope, (up[0] - down[0]) / 2e-6, atol=1e-4)
    assert_allclose(mapping.points(theta), point, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EFFECTS)
def test_jax_gives_the_same_path(kind):
    _, short = short_chains(kind)
    list(compiled.compiling(short.frame, short.chains))
    assert isinstance(short.chains.path, compiled._Path)


@pytest.mark.parametrize("has_jax", [True, False])
def test_a_funnel_is_right_with_and_without_a_compiler(monkeypatch, caplog, has_jax):
    monkeypatch.setattr(chains, "COMPILER_COST", 0)
    compiled._advise.cache_clear()
    if not has_jax:
        monkeypatch.setitem(sys.modules, "jax", None)
    with pm.Model(), caplog.at_level("INFO", "pymc.gvi"):
        pm.Normal("x", 0, pm.LogNormal("s", 0, 1.5), shape=9)
        logs = np.log(gvi.sample(correct=True, random_seed=0).posterior["s"])
    assert_allclose(np.quantile(logs, [0.1, 0.9]), stats.norm(0, 1.5).ppf([0.1, 0.9]), atol=0.2)
    assert caplog.text.count("With JAX") == (not has_jax)


def test_a_drift_that_all_the_chains_share_is_seen():
    draws = np.random.default_rng(0).normal(size=(64, 60, 1))
    assert standard_error(draws)[0] < chains.TOLERANCE and nested_rhat(draws) < 1.005
    draws += np.linspace(0, 3, 60)[:, None]
    assert standard_error(draws)[0] > chains.LIMIT and nested_rhat(draws) > 1.1
    first, second = np.split(end_to_end(draws, 4), 2, axis=1)
    assert second.mean() - first.mean() == pytest.approx(1.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_local_linear_trend_matches_its_marginal_likelihood(seed):
    rng, count = np.random.default_rng(seed), 60
    y = rng.normal(0, 0.3, count).cumsum() + rng.normal(0, 0.2, count)
    with pm.Model() as model:
        slope, level = (
            pm.GaussianRandomWalk(name, sigma=scale, init_dist=pm.Normal.dist(), shape=count)
            for name, scale in (("slope", pm.HalfNormal("bend", 0.05)), ("level", 0.3))
        )
        pm.Normal("y", level + slope.cumsum(), 0.2, observed=y)
        draws = gvi.sample(random_seed=seed).posterior["bend"]
    # In q's noise the chains miss the funnel's neck, but only on some runs.
    fit = solved(prepare(model, family="sparse", correct="auto"), seed)
    assert frames.frame_for(fit).map is not None
    sums, grid = np.tri(count), np.arange(0.5, 400) * 4e-4

    def walk(scale):
        return sums * np.r_[1, np.full(count - 1, scale**2)] @ sums.T

    covs = (walk(0.3) + sums @ walk(x) @ sums.T + 0.04 * np.eye(count) for x in grid)
    logp = [stats.multivariate_normal(cov=x).logpdf(y) for x in covs]
    mass, levels = special.softmax(logp + stats.halfnorm(0, 0.05).logpdf(grid)), [0.1, 0.5, 0.9]
    found = np.interp(np.quantile(draws, levels), grid, mass.cumsum() - mass / 2)
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf(levels), atol=0.2)


@pytest.mark.slow
def test_a_non_centred_field_is_sampled_in_its_own_coordinates():
    side, rng = 22, np.random.default_rng(0)
    y = np.sin(np.arange(side) / 3)[:, None] + rng.normal(0, 0.5, (side, side))
    with pm.Model() as model:
        field = pm.Normal("field", 0, 3, shape=(side, side))
        gaps = [field[1:] - field[:-1], field[:, 1:] - field[:, :-1]]
        pm.Potential("smooth", -sum((x**2).sum() for x in gaps) / 2)
        pm.Normal("y", pm.HalfNormal("scale") * field, 0.5, observed=y)
    fit = solved(prepare(model, family="sparse", correct="auto"), 0)
    assert frames.frame_for(fit).map is not None
    draws = gvi.sample(model=model, family="sparse", correct=True, random_seed=0).posterior["scale"]
    # Cosines along each side are independent, in the field and in the data.
    waves, grid = 2 - 2 * np.cos(np.pi * np.arange(side) / side), np.arange(0.5, 1000) * 1e-3
    sds = np.sqrt(grid[:, None, None] ** 2 / (waves[:, None] + waves + 1 / 9) + 0.25)
    logp = stats.norm(0, sds).logpdf(fft.dctn(y, norm="ortho")).sum(axis=(1, 2)) - grid**2 / 2
    found = np.interp(np.quantile(draws, [0.1, 0.5, 0.9]), grid, special.softmax(logp).cumsum())
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf([0.1, 0.5, 0.9]), atol=0.2)
