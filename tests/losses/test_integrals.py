"""Every rule for the integral of a density's power, against SciPy."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.losses.integrals import density_and_integral
from pymc_gvi.numerics.execute.rewrites import substitute

POWERS = [1.01, 1.5, 2.0]


def integrals(build, observed, powers=POWERS):
    """Return the first row's integral at each power."""
    with pm.Model() as model:
        pm.Normal("unused")
        build(observed=observed)
    observation = ModelGraph(model).observations["y"]
    power = pt.dscalar()
    graph = density_and_integral(observation, power, False)[1]
    graphs = [substitute([graph], {power: pt.constant(np.float64(c))})[0] for c in powers]
    return np.exp([x.ravel()[0] for x in observation.evaluate(graphs)])


def quadrature(pdf, edges, power):
    pieces = itertools.pairwise(edges)
    return sum(integrate.quad(lambda z: pdf(z) ** power, a, b, epsabs=0)[0] for a, b in pieces)


def quantiles(oracle):
    return oracle.ppf(special.expit(np.linspace(-24, 24, 25)))


def named(distribution, *args, **kwargs):
    return lambda observed: distribution("y", *args, **kwargs, observed=observed)


CLOSED_FORMS = [
    *[(named(pm.Normal, 2, s), stats.norm(2, s)) for s in (1e-3, 300)],
    (named(pm.HalfNormal, 7), stats.halfnorm(0, 7)),
    *[(named(pm.LogNormal, 3, s), stats.lognorm(s, scale=np.e**3)) for s in (0.05, 1.5)],
    *[(named(pm.StudentT, nu, mu=1, sigma=4), stats.t(nu, 1, 4)) for nu in (1.5, 80)],
    (named(pm.Cauchy, 1, 0.2), stats.cauchy(1, 0.2)),
    (named(pm.HalfCauchy, 5), stats.halfcauchy(0, 5)),
    (named(pm.Laplace, 1, 3), stats.laplace(1, 3)),
    (named(pm.AsymmetricLaplace, kappa=2, mu=1, b=4), stats.laplace_asymmetric(2, 1, 0.25)),
    (named(pm.Logistic, 1, 3), stats.logistic(1, 3)),
    (named(pm.Gumbel, 1, 3), stats.gumbel_r(1, 3)),
    (named(pm.Uniform, -1, 4), stats.uniform(-1, 5)),
    (named(pm.Exponential, 20), stats.expon(0, 0.05)),
    *[(named(pm.Gamma, a, 3), stats.gamma(a, scale=1 / 3)) for a in (0.9, 200)],
    (named(pm.InverseGamma, 2.5, 3), stats.invgamma(2.5, scale=3)),
    *[(named(pm.Weibull, a, 30), stats.weibull_min(a, scale=30)) for a in (0.9, 8)],
    (named(pm.Pareto, 3, 2), stats.pareto(3, scale=2)),
    *[(named(pm.Beta, a, 4), stats.beta(a, 4)) for a in (0.9, 60)],
]


def gumbel_logp(value, location, scale):
    z = (value - location) / scale
    return -z - pt.exp(-z) - pt.log(scale)


NUMERICAL = [
    (named(pm.SkewNormal, mu=100, sigma=0.01, alpha=3), stats.skewnorm(3, 100, 0.01)),
    (named(pm.Moyal, 1, 50), stats.moyal(1, 50)),
    (named(pm.Wald, mu=2, lam=5), stats.invgauss(2 / 5, scale=5)),
    (named(pm.ExGaussian, 500.0, 20.0, nu=60.0), stats.exponnorm(3, 500, 20)),
    (named(pm.VonMises, 0, 4), stats.vonmises_line(4)),
    (named(pm.TruncatedNormal, 0, 1, lower=-1, upper=2), stats.truncnorm(-1, 2)),
    (named(pm.TruncatedNormal, 0, 1, lower=6), stats.truncnorm(6, np.inf)),
    (named(pm.Truncated, pm.Exponential.dist(0.5), upper=3), stats.truncexpon(1.5, scale=2)),
    *[
        (named(pm.CustomDist, 40.0, s, logp=gumbel_logp), stats.gumbel_r(40, s))
        for s in (0.02, 90.0)
    ],
    (named(pm.CustomDist, 3.0, logp=lambda y, k: pt.log(k) - k * y), stats.expon(0, 1 / 3)),
    (
        named(
            pm.CustomDist, 2.0, dist=lambda s, size: pt.exp(pm.Logistic.dist(0, 1 / s, size=size))
        ),
        stats.fisk(2),
    ),
]


@pytest.mark.parametrize(
    ("build", "oracle", "tolerance"),
    [(*case, 1e-6) for case in CLOSED_FORMS] + [(*case, 1e-3) for case in NUMERICAL],
    ids=lambda x: x.dist.name if hasattr(x, "dist") else "",
)
def test_density_matches_quadrature(build, oracle, tolerance):
    expected = [quadrature(oracle.pdf, quantiles(oracle), c) for c in POWERS]
    observed = oracle.ppf([0.2, 0.5, 0.9])
    np.testing.assert_allclose(integrals(build, observed), expected, rtol=tolerance)


def test_half_student_t():
    edges = [0, 3, 30, 3000, np.inf]
    expected = [quadrature(lambda z: 2 * stats.t(4, 0, 3).pdf(z), edges, c) for c in POWERS]
    np.testing.assert_allclose(integrals(named(pm.HalfStudentT, 4, 3), [1.0]), expected, rtol=1e-6)


def inflated(oracle, psi):
    return lambda k: psi * oracle.pmf(k) + (1 - psi) * (k == 0)


def hurdle(oracle, psi):
    return lambda k: np.where(k == 0, 1 - psi, psi * oracle.pmf(k) / oracle.sf(0))


def negative_binomial(mu, alpha):
    return stats.nbinom(alpha, alpha / (alpha + mu))


COUNTS = [
    (named(pm.Bernoulli, 0.03), stats.bernoulli(0.03).pmf, 1e-9),
    (named(pm.Bernoulli, logit_p=3.0), stats.bernoulli(special.expit(3)).pmf, 1e-9),
    (named(pm.Categorical, [0.2, 0.8, 0]), stats.bernoulli(0.8).pmf, 1e-7),
    (named(pm.Geometric, 0.02), stats.geom(0.02).pmf, 1e-7),
    *[(named(pm.Poisson, m), stats.poisson(m).pmf, 1e-6) for m in (1e-4, 0.7, 9, 27, 380, 5e4)],
    (named(pm.Binomial, 12, 0.1), stats.binom(12, 0.1).pmf, 1e-7),
    *[(named(pm.Binomial, 900, p), stats.binom(900, p).pmf, 1e-4) for p in (1e-3, 0.4, 0.995)],
    (named(pm.BetaBinomial, n=200, alpha=2, beta=5), stats.betabinom(200, 2, 5).pmf, 1e-3),
    *[
        (named(pm.NegativeBinomial, mu=m, alpha=a), negative_binomial(m, a).pmf, 2e-3)
        for m, a in [(0.3, 2), (8, 0.5), (2000, 0.4), (2000, 50), (30, 1e4)]
    ],
    (named(pm.ZeroInflatedPoisson, 0.7, 250), inflated(stats.poisson(250), 0.7), 1e-6),
    (named(pm.ZeroInflatedPoisson, 0.7, 1.5), inflated(stats.poisson(1.5), 0.7), 1e-6),
    (
        named(pm.ZeroInflatedNegativeBinomial, 0.6, mu=20, alpha=3),
        inflated(negative_binomial(20, 3), 0.6),
        1e-3,
    ),
    *[(named(pm.HurdlePoisson, 0.4, m), hurdle(stats.poisson(m), 0.4), 1e-4) for m in (0.2, 70)],
    (
        named(pm.Mixture, [0.3, 0.7], pm.Poisson.dist([2, 300])),
        lambda k: 0.3 * stats.poisson(2).pmf(k) + 0.7 * stats.poisson(300).pmf(k),
        1e-4,
    ),
    (
        named(pm.Censored, pm.Poisson.dist(6), lower=None, upper=8),
        lambda k: np.where(k < 8, stats.poisson(6).pmf(k), stats.poisson(6).sf(7) * (k == 8)),
        1e-4,
    ),
    (
        named(pm.OrderedLogistic, 0.5, np.array([-1.0, 2.0])),
        lambda k: np.diff(special.expit([-np.inf, -1.5, 1.5, np.inf])),
        1e-7,
    ),
]


@pytest.mark.parametrize(("build", "pmf", "tolerance"), COUNTS)
def test_mass_matches_summation(build, pmf, tolerance):
    expected = [np.sum(pmf(np.arange(200_000)) ** c) for c in POWERS]
    np.testing.assert_allclose(integrals(build, [1, 1]), expected, rtol=tolerance)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(("mu", "sigma"), [([-4, 4], [1, 0.5]), ([0, 1], [10, 0.02])])
def test_normal_mixture(mu, sigma, stacked):
    parts = [stats.norm(m, s) for m, s in zip(mu, sigma, strict=True)]
    edges = np.sort(np.concatenate([quantiles(part) for part in parts]))
    expected = [
        quadrature(lambda z: 0.3 * parts[0].pdf(z) + 0.7 * parts[1].pdf(z), edges, c)
        for c in POWERS
    ]
    dists = pm.Normal.dist(mu, sigma) if stacked else list(map(pm.Normal.dist, mu, sigma))
    actual = integrals(named(pm.Mixture, [0.3, 0.7], dists), [0.0, 1.0, 2.0])
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("base", "oracle", "lower", "upper"),
    [
        (pm.Normal.dist(1.5, 2), stats.norm(1.5, 2), -1.0, 2.0),
        (pm.Weibull.dist(1.5, 20), stats.weibull_min(1.5, scale=20), None, 15.0),
    ],
)
def test_censoring_adds_the_masses_at_the_bounds(base, oracle, lower, upper):
    expected = [
        quadrature(oracle.pdf, [lower or 0, upper], c)
        + oracle.cdf(lower or 0) ** c
        + oracle.sf(upper) ** c
        for c in POWERS
    ]
    actual = integrals(named(pm.Censored, base, lower=lower, upper=upper), [1.0, upper])
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_continuous_hurdle():
    oracle = stats.gamma(3, scale=0.5)
    expected = [0.4**c + 0.6**c * quadrature(oracle.pdf, quantiles(oracle), c) for c in POWERS]
    actual = integrals(named(pm.HurdleGamma, 0.6, alpha=3, beta=2), [0.0, 1.0])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


COV = np.array([[2.0, 0.9], [0.9, 0.6]])


@pytest.mark.parametrize(
    ("build", "oracle"),
    [
        (named(pm.MvNormal, np.zeros(2), COV), stats.multivariate_normal(cov=COV)),
        (named(pm.MvStudentT, 9, mu=np.zeros(2), scale=COV), stats.multivariate_t(shape=COV, df=9)),
    ],
)
def test_multivariate_density(build, oracle):
    axis = np.arange(-40, 40, 0.1)
    density = oracle.pdf(np.stack(np.meshgrid(axis, axis), axis=-1))
    expected = [np.sum(density**c) * 0.01 for c in POWERS]
    np.testing.assert_allclose(integrals(build, np.zeros((3, 2))), expected, rtol=1e-6)


def test_dirichlet_of_two_is_a_beta():
    expected = [quadrature(stats.beta(2, 5).pdf, [0, 1], c) for c in POWERS]
    actual = integrals(named(pm.Dirichlet, [2.0, 5.0]), [[0.3, 0.7]])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_multinomial_by_fixed_draws():
    p = [0.2, 0.3, 0.5]
    outcomes = [(a, b, 10 - a - b) for a in range(11) for b in range(11 - a)]
    expected = [np.sum(stats.multinomial(10, p).pmf(outcomes) ** c) for c in POWERS]
    actual = integrals(named(pm.Multinomial, 10, p), [[2, 3, 5]])
    np.testing.assert_allclose(actual, expected, rtol=0.04)  # three standard errors of 2000 draws


def test_registered_rule_replaces_quadrature():
    def build(observed):
        y = pm.CustomDist("y", 3.0, logp=lambda y, k: pt.log(k) - k * y, observed=observed)
        gvi.losses.register_power_integral(type(y.owner.op))(lambda op, rv, c: pt.log(c))

    np.testing.assert_allclose(integrals(build, [1.0]), POWERS)


def test_density_that_is_not_normalised_is_refused():
    with pytest.raises(gvi.GVIError, match=r"'y'.*ScoreMatchingLoss"):
        integrals(named(pm.CustomDist, 0.0, logp=lambda y, mu: -((y - mu) ** 4)), [-1.0, 1.0])
