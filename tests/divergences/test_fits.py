"""Fits under each divergence, against known optima and direct minimisation on a grid."""

import re

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pymc_gvi as gvi
from pymc_gvi import divergences


def moments(**options):
    approx = gvi.fit(random_seed=0, **options)
    return approx.mean.eval(mode="FAST_COMPILE"), approx.std.eval(mode="FAST_COMPILE")


def fifty_means(prior, **options):
    with pm.Model():
        pm.Normal("y", prior("mu", shape=50), 1, observed=np.full((5, 50), 8.0))
        return moments(**options)


def normal_by_logp(name, shape):
    return pm.CustomDist(name, logp=lambda x: -(x**2 + np.log(2 * np.pi)) / 2, shape=shape)


@pytest.mark.parametrize(
    ("prior", "divergence", "mean", "sd"),
    [
        (pm.Normal, gvi.KL(), 6.67, 0.41),
        (pm.Normal, gvi.Renyi(0.5), 7.35, 1.87),
        (pm.Normal, gvi.Renyi(2), 7.26, 0.163),
        (normal_by_logp, gvi.Renyi(0.5), 7.35, 1.87),
    ],
)
@pytest.mark.filterwarnings("ignore:.*surer than its data")
def test_fifty_means_in_conflict_with_their_prior(prior, divergence, mean, sd):
    means, sds = fifty_means(prior, divergence=divergence, family="meanfield")
    np.testing.assert_allclose(means, mean, atol=0.1 * sd)
    np.testing.assert_allclose(sds, sd, rtol=0.02)


@pytest.mark.parametrize("alpha", [0.5, 2.0])
@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (lambda name, shape: pm.StudentT(name, 3, shape=shape), stats.t(3)),
        (lambda name, shape: pm.Laplace(name, 0, 1, shape=shape), stats.laplace()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*surer than its data")
def test_renyi_to_priors_that_are_not_gaussian(prior, oracle, alpha):
    grid = np.arange(-20, 30, 0.005)

    def objective(x):
        logq = stats.norm(x[0], np.exp(x[1])).logpdf(grid)
        overlap = special.logsumexp(alpha * logq + (1 - alpha) * oracle.logpdf(grid), b=0.005)
        return 2.5 * ((x[0] - 8) ** 2 + np.exp(2 * x[1])) + overlap / (alpha * (alpha - 1))

    mean, log_sd = optimize.minimize(objective, [8, -1], method="Nelder-Mead").x
    means, sds = fifty_means(prior, divergence=gvi.Renyi(alpha), family="meanfield")
    np.testing.assert_allclose(means, mean, atol=0.05 * np.exp(log_sd))
    np.testing.assert_allclose(sds, np.exp(log_sd), rtol=0.02)


@pytest.mark.filterwarnings("ignore:The meanfield family fits this posterior poorly")
@pytest.mark.parametrize(
    ("divergence", "distance", "shift", "sd"),
    [
        (gvi.KL(), 0, 0, 0.196),
        (gvi.Renyi(0.5), 0, 0, 0.264),
        (gvi.KL(), 100, 2.06, 0.196),
        (gvi.Renyi(0.5), 100, 0.15, 5.22),
    ],
)
def test_two_correlated_coefficients(divergence, distance, shift, sd):
    X = np.linalg.cholesky(25 * np.array([[1, 0.9], [0.9, 1]])).T
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("theta", distance, 1, shape=2), 1, observed=np.zeros(2))
        means, sds = moments(divergence=divergence, family="meanfield")
    np.testing.assert_allclose(means, shift, atol=0.01)
    np.testing.assert_allclose(sds, sd, rtol=0.01)


def test_weight_on_kl_is_a_tempered_likelihood_by_itself_or_in_a_dict():
    for divergence in (gvi.KL(4), {"mu": gvi.KL(4)}):
        with pm.Model():
            pm.Normal("y", pm.Normal("mu"), 1, observed=np.full(12, 2.0))
            mean, sd = moments(divergence=divergence)
        np.testing.assert_allclose([*mean, *sd], [1.5, 0.5], atol=0.01)


def regression(scale=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 2 * scale), pm.Logistic("b", 0, scale)
        pm.Normal("y", a + b * x, 4 * scale, observed=scale * (1 + x + rng.normal(0, 4, 40)))
    return model


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "conditional"])
@pytest.mark.parametrize(
    "divergence",
    [
        gvi.Renyi(2),
        divergences.AlphaDivergence(0.5),
        divergences.BetaDivergence(1.5),
        divergences.GammaDivergence(1.5),
        divergences.Jeffreys(),
        divergences.FisherDivergence(),
    ],
    ids=repr,
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*surer than its data")
def test_every_family_takes_every_divergence_in_any_units(divergence, family):
    mean, sd = moments(model=regression(), divergence=divergence, family="fullrank")
    other_mean, other_sd = moments(model=regression(1e4), divergence=divergence, family=family)
    np.testing.assert_allclose(other_mean / 1e4, mean, atol=0.05 * sd.min())
    np.testing.assert_allclose(other_sd / 1e4, sd, rtol=0.05)


def test_a_dict_distrusts_one_prior_and_keeps_the_rest():
    with pm.Model():
        for name in "ab":
            pm.Normal(f"y_{name}", pm.Normal(name), 1, observed=np.full(5, 8.0))
        means, sds = moments(divergence={"a": gvi.Renyi(0.5)})
    np.testing.assert_allclose([*means, *sds], [7.35, 6.67, 1.87, 0.41], atol=0.02)


@pytest.mark.parametrize(
    ("prior", "divergence", "cause"),
    [
        (lambda: pm.HalfNormal("s"), gvi.Renyi(2), "faster than any Gaussian"),
        (lambda: pm.Gamma("s", 50, 1), divergences.AlphaDivergence(1.2), "faster than any"),
        (lambda: pm.HalfFlat("s"), gvi.Renyi(0.5), "improper"),
        (lambda: pm.Cauchy("s", 1, 1), divergences.ReverseKL(), "too heavy"),
    ],
)
def test_undefined_divergence_is_refused_with_a_dict_that_works(prior, divergence, cause):
    with pm.Model():
        pm.Normal("y", pm.Normal("mu") + prior(), 1, observed=[1.0, 2.0, 1.5])
        with pytest.raises(gvi.GVIError, match=f"'s'.*{cause}") as refusal:
            gvi.GVI(divergence=divergence)
        advice = re.search(r"divergence=(\{.*\})", str(refusal.value))[1]
        assert eval(advice, vars(divergences)) == {"mu": divergence}


def test_block_must_hold_its_parents():
    with pm.Model():
        pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=3)
        with pytest.raises(gvi.GVIError, match=r"'effect' involves 'tau'"):
            gvi.GVI(divergence={"effect": gvi.Renyi(0.5)})


def test_bounded_alpha_divergence_warns_when_q_collapses():
    with pm.Model(), pytest.warns(gvi.ConvergenceWarning) as caught:
        pm.Normal("y", pm.Normal("mu"), 1, observed=np.full(5, 8.0))
        gvi.fit(divergence=divergences.AlphaDivergence(0.5), random_seed=0)
    assert any("'mu' is near its upper bound" in str(x.message) for x in caught)


def test_divergences_that_degenerate_in_many_dimensions_are_refused():
    with pytest.raises(gvi.GVIError, match=r"'mu' have 50.*Renyi"):
        fifty_means(pm.Normal, divergence=divergences.BetaDivergence(1.5))
