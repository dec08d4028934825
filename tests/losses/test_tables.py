"""Integrals that are read from a table, since their parameters differ by row, against SciPy."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph import ancestors
from scipy import integrate, special, stats

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.numerics.execute.tabulated import Lookup, Tables, untabulated

POWER, X, TRIALS = 1.4, np.array([-2.3, -0.4, 0.6, 3.1]), np.array([2, 45, 300, 5000])
LIMITS, COUNTS = np.array([1.5, 2, 40, np.inf]), np.arange(20_000)


def summed(oracle):
    return (oracle.pmf(COUNTS) ** POWER).sum()


def of_logs(oracle, upper):
    """The density of the log below the limit, and the mass at it."""
    low, high = np.log([oracle.ppf(1e-12), min(upper, oracle.isf(1e-12))])
    below = integrate.quad(lambda u: (oracle.pdf(np.exp(u)) * np.exp(u)) ** POWER, low, high)[0]
    return below + oracle.sf(upper) ** POWER


def on_the_line(oracle):
    return integrate.quad(lambda z: oracle.pdf(z) ** POWER, *oracle.ppf([1e-10, 1 - 1e-10]))[0]


def hurdle(oracle):
    return 0.3**POWER + ((0.7 * oracle.pmf(COUNTS[1:]) / oracle.sf(0)) ** POWER).sum()


def negative_binomial(m, s):
    return stats.nbinom(s, s / (s + np.exp(m)))


# Each has a likelihood of a predictor m and a shape s, and the integral of row i.
CASES = {
    "negative binomial": (
        lambda m, s, **y: pm.NegativeBinomial("y", mu=pt.exp(m), alpha=s, **y),
        lambda m, s, i: summed(negative_binomial(m, s)),
    ),
    "hurdle": (
        lambda m, s, **y: pm.HurdleNegativeBinomial("y", psi=0.7, mu=pt.exp(m), alpha=s, **y),
        lambda m, s, i: hurdle(negative_binomial(m, s)),
    ),
    "binomial": (
        lambda m, s, **y: pm.Binomial("y", TRIALS, logit_p=m, **y),
        lambda m, s, i: summed(stats.binom(TRIALS[i], special.expit(m))),
    ),
    "beta-binomial": (
        lambda m, s, **y: pm.BetaBinomial("y", n=TRIALS, alpha=2 + pt.exp(m), beta=s + 1, **y),
        lambda m, s, i: summed(stats.betabinom(TRIALS[i], 2 + np.exp(m), s + 1)),
    ),
    "censored Weibull": (
        lambda m, s, **y: pm.Censored("y", pm.Weibull.dist(s, pt.exp(m)), None, LIMITS[2], **y),
        lambda m, s, i: of_logs(stats.weibull_min(s, scale=np.exp(m)), LIMITS[2]),
    ),
    "censored Gamma": (
        lambda m, s, **y: pm.Censored("y", pm.Gamma.dist(s, pt.exp(-m)), None, 1.5, **y),
        lambda m, s, i: of_logs(stats.gamma(s, scale=np.exp(m)), 1.5),
    ),
    "truncated Normal": (
        lambda m, s, **y: pm.TruncatedNormal("y", m, s, lower=-1, upper=LIMITS, **y),
        lambda m, s, i: on_the_line(stats.truncnorm((-1 - m) / s, (LIMITS[i] - m) / s, m, s)),
    ),
    "three parameters": (
        lambda m, s, **y: pm.ExGaussian("y", m, s, nu=pt.exp(m / 4), **y),
        lambda m, s, i: on_the_line(stats.exponnorm(np.exp(m / 4) / s, m, s)),
    ),
}


def scored(case):
    with pm.Model() as model:
        CASES[case][0](pm.Normal("b") * X, pm.LogNormal("s"), observed=np.ones(4))
    return Scored.of(ModelGraph(model).observations["y"], gvi.BetaLoss(POWER))


@pytest.mark.parametrize("case", CASES)
def test_a_table_matches_scipy(case):
    own, thetas = scored(case), np.array([[1, 0.3], [0.77, -0.2], [-0.4, 1.1]])
    assert any(
        isinstance(x.owner.op, Lookup) for x in ancestors(own.term._graphs.values()) if x.owner
    )
    expected = [[CASES[case][1](b * x, np.exp(s), i) for i, x in enumerate(X)] for b, s in thetas]
    assert_allclose(own.pointwise(["log_integral"], thetas)[0], np.log(expected), atol=1e-3)
    steps = 1e-5 * np.eye(2)
    up, down = (own.total(thetas[1] + x, False)[0] for x in (steps, -steps))
    assert_allclose(own.total(thetas)[1][1], (up - down) / 2e-5, atol=2e-3)


def test_a_value_does_not_depend_on_what_was_asked_before():
    own, thetas = scored("negative binomial"), np.random.default_rng(0).normal(size=(200, 2))
    among_many = own.total(thetas)
    alone = cloudpickle.loads(cloudpickle.dumps(own)).total(thetas[:1])
    for found, expected in zip(alone, among_many, strict=True):
        assert_allclose(found[0], expected[0], rtol=1e-9)


def test_a_kink_and_a_far_point_get_the_function_itself():
    power, level, u = inputs = [pt.dscalar(), pt.lvector(), pt.dvector()]
    tables = Tables(inputs, power * abs(u - 0.1) + level, 2)
    points = np.array([-45.0, -3, 0.05, 0.2, 70])
    values, slopes = tables(np.array(2.0), np.array(1), points)
    assert_allclose(values, 2 * abs(points - 0.1) + 1)
    assert_allclose(slopes, 2 * np.sign(points - 0.1))
    x = pt.dvector()
    compiled = pytensor.function(
        [x],
        untabulated(
            Lookup(tables)(pt.constant(2.0, dtype="float64"), pt.constant(1, dtype="int64"), x)
        ),
        mode="FAST_COMPILE",
    )
    assert_allclose(compiled(points), [values, slopes])


@pytest.mark.slow
def test_the_gibbs_model_and_compiled_chains_agree_with_the_table(monkeypatch):
    monkeypatch.setattr("pymc_gvi.inference.draw.chains.COMPILER_COST", 0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    with pm.Model() as model:
        mean = pt.exp(pm.Normal("a") + pm.Normal("b") * x)
        y = rng.poisson(np.exp(1 + x / 2) * rng.gamma(3, 1 / 3, 40))
        pm.NegativeBinomial("y", mu=mean, alpha=pm.LogNormal("s"), observed=y)
    options = {"random_seed": 0, "progressbar": False}
    idata = gvi.sample(model=model, loss=gvi.BetaLoss(), correct=True, **options)
    gibbs = gvi.gibbs_model(gvi.BetaLoss(), model=model, fit=idata)
    nuts = pm.sample(2000, model=gibbs, chains=2, cores=1, **options).posterior
    for name in "abs":
        assert abs(idata.posterior[name].mean() - nuts[name].mean()) < 0.15 * nuts[name].std()


def test_a_signed_parameter_may_leave_the_sign_that_it_starts_with():
    with pm.Model() as model:
        pm.SkewNormal("y", mu=0, sigma=1, alpha=pm.Normal("a", 1) * abs(X), observed=np.ones(4))
    own = Scored.of(ModelGraph(model).observations["y"], gvi.BetaLoss(POWER))
    expected = np.log([on_the_line(stats.skewnorm(-abs(x))) for x in X])
    assert_allclose(own.pointwise(["log_integral"], -np.ones((1, 1)))[0][0], expected, atol=1e-3)


@pytest.mark.parametrize("gap", [50.0, 60.0])
def test_a_truncation_far_in_the_tail(gap):
    with pm.Model() as model:
        pm.TruncatedNormal("y", pm.Normal("m") * np.ones(2), 1, lower=0, observed=np.ones(2))
    own = Scored.of(ModelGraph(model).observations["y"], gvi.BetaLoss(POWER))
    expected = np.log(on_the_line(stats.truncnorm(gap, np.inf, -gap)))
    assert_allclose(own.pointwise(["log_integral"], np.array([[-gap]]))[0], expected, atol=0.01)


def test_counts_whose_mass_lies_far_below_their_mean():
    with pm.Model() as model:
        mean = pt.exp(pm.Normal("m") + np.zeros(2))
        pm.NegativeBinomial("y", mu=mean, alpha=pm.LogNormal("s"), observed=np.ones(2))
    own = Scored.of(ModelGraph(model).observations["y"], gvi.BetaLoss(POWER))
    expected = np.log((negative_binomial(9, np.exp(-3)).pmf(np.arange(2e6)) ** POWER).sum())
    assert_allclose(own.pointwise(["log_integral"], np.array([[9.0, -3]]))[0], expected, atol=1e-3)


@pytest.mark.parametrize("alpha", [0.05, 0.25, 3.0])
def test_a_small_dispersion_is_read_from_the_table(alpha, monkeypatch):
    x = np.linspace(-2, 2, 50)
    with pm.Model() as model:
        mean = pm.math.exp(1 + pm.Normal("b", 1, 1) * x)
        pm.NegativeBinomial("y", mean, pm.LogNormal("a", np.log(alpha), 0.1), observed=x > 0)
    graph = ModelGraph(model)
    scored = Scored.of(graph.observations["y"], gvi.BetaLoss(1.25))
    monkeypatch.delattr(Tables, "_by_differences")  # the slow way, for cells that are not smooth
    (found,) = scored.pointwise(["log_integral"], np.array([[1, np.log(alpha)]]))
    chances = stats.nbinom(alpha, alpha / (alpha + np.exp(1 + x))).pmf(np.arange(20_000)[:, None])
    np.testing.assert_allclose(found[0], np.log((chances**1.25).sum(axis=0)), atol=2e-3)
