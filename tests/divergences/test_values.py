"""Each divergence against a grid integral of its definition, with SciPy's densities."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.divergences import (
    KL,
    AlphaDivergence,
    BetaDivergence,
    FisherDivergence,
    GammaDivergence,
    Jeffreys,
    Renyi,
    ReverseKL,
)
from pymc_gvi.divergences.marginal import Marginal

ALL = [
    KL(2.0),
    Renyi(0.5),
    Renyi(1.5),
    AlphaDivergence(0.4),
    AlphaDivergence(1.5),
    BetaDivergence(1.5),
    GammaDivergence(1.5),
    ReverseKL(),
    Jeffreys(),
    FisherDivergence(),
]
PRIORS = {
    "normal": (lambda size: pm.Normal("x", 1, 2, shape=size), stats.norm(1, 2)),
    "logistic": (lambda size: pm.Logistic("x", 1, 2, shape=size), stats.logistic(1, 2)),
}
MARGINALS = {
    "one": Marginal(np.array([2.5]), np.array([0.7])),
    "diagonal": Marginal(np.array([2.5, -1.0]), np.array([0.7, 1.1])),
    "dense": Marginal(np.array([2.5, -1.0]), np.array([[0.7, 0.0], [-0.6, 0.9]])),
}


def block_prior(build, size):
    with pm.Model():
        build(size)
        return gvi.GVI(divergence=Renyi(0.5)).approx._fit.problem.blocks[0].prior


def by_grid(divergence, q, prior):
    step = 0.1
    axes = np.meshgrid(*[np.arange(-50, 50, step)] * len(q.mean), indexing="ij")
    points, cell = np.stack(axes, axis=-1), step ** len(axes)
    factor = np.diag(q.factor) if q.is_diagonal else q.factor
    logq = stats.multivariate_normal(q.mean, factor @ factor.T).logpdf(points)
    logp = prior.logpdf(points).sum(axis=-1)

    def integral(a, b, times=1.0):
        return np.sum(np.exp(a * logq + b * logp) * times) * cell

    line = prior.pdf(axes[0].ravel()) ** 2
    scale = np.sqrt(2 * np.cov(axes[0].ravel(), aweights=line, ddof=0))
    forward, reverse = integral(1, 0, logq - logp), integral(0, 1, logp - logq)
    match divergence:
        case KL(weight):
            return weight * forward
        case Jeffreys():
            return forward + reverse
        case ReverseKL():
            return reverse
        case Renyi(a):
            return np.log(integral(a, 1 - a)) / (a * (a - 1))
        case AlphaDivergence(a):
            return (1 - integral(a, 1 - a)) / (a * (1 - a))
        case BetaDivergence(b):
            raw = integral(b, 0) / (b * (b - 1)) + integral(0, b) / b - integral(1, b - 1) / (b - 1)
            return raw * scale ** (len(axes) * (b - 1))
        case GammaDivergence(g):
            ratio = integral(g, 0) * integral(0, g) ** (g - 1) / integral(1, g - 1) ** g
            return np.log(ratio) / (g * (g - 1))
        case FisherDivergence():
            slopes = [np.gradient(logq - logp, step, axis=i) for i in range(len(axes))]
            return scale**2 * integral(1, 0, sum(slope**2 for slope in slopes))


@pytest.fixture(scope="module", params=[(p, q) for p in PRIORS for q in MARGINALS], ids=str)
def case(request):
    (build, oracle), q = PRIORS[request.param[0]], MARGINALS[request.param[1]]
    return q, block_prior(build, len(q.mean)), oracle


@pytest.mark.parametrize("divergence", ALL, ids=repr)
@pytest.mark.slow
def test_value_matches_grid(case, divergence):
    q, prior, oracle = case
    expected = by_grid(divergence, q, oracle)
    assert divergence.penalty(q, prior).value == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("divergence", ALL, ids=repr)
def test_gradient_matches_differences(case, divergence):
    q, prior, _ = case
    mean_slope, cov_slope = q.gradient(divergence.penalty(q, prior))
    rng = np.random.default_rng(0)
    shift, turn = rng.normal(size=q.mean.shape), rng.normal(size=q.factor.shape)
    cov, turn = (q.factor**2 if q.is_diagonal else q.factor @ q.factor.T), turn + turn.T
    root = np.sqrt if q.is_diagonal else np.linalg.cholesky
    up, down = (
        divergence.penalty(Marginal(q.mean + h * shift, root(cov + h * turn)), prior).value
        for h in (1e-3, -1e-3)
    )
    slope = mean_slope @ shift + np.sum(cov_slope * turn)
    assert slope == pytest.approx((up - down) / 2e-3, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("divergence", ALL, ids=repr)
def test_zero_at_the_prior_and_never_negative(divergence):
    cov = np.array([[2.0, 0.8], [0.8, 1.0]])
    prior = block_prior(lambda size: pm.MvNormal("x", [1.0, -2.0], cov), 2)
    same = Marginal(np.array([1.0, -2.0]), np.linalg.cholesky(cov))
    assert divergence.penalty(same, prior).value == pytest.approx(0, abs=1e-8)
    rng = np.random.default_rng(1)
    for _ in range(20):
        factor = np.tril(rng.normal(0, 0.3, (2, 2)), -1) + np.diag(rng.uniform(0.1, 1.5, 2))
        assert divergence.penalty(Marginal(rng.normal(0, 2, 2), factor), prior).value > 0


@pytest.mark.parametrize("kind", [Renyi, AlphaDivergence, BetaDivergence, GammaDivergence])
@pytest.mark.parametrize("order", [0.999, 1.001])
def test_tends_to_kl(case, kind, order):
    q, prior, oracle = case
    assert kind(order).penalty(q, prior).value == pytest.approx(by_grid(KL(), q, oracle), rel=0.02)


def test_bridge_holds_in_fifty_dimensions_when_the_prior_conflicts():
    q = Marginal(np.array([9.0]), np.array([0.5]))
    expected = 50 * by_grid(Renyi(0.5), q, stats.t(4))
    prior = block_prior(lambda size: pm.StudentT("x", 4, shape=size), 50)
    dense = Marginal(np.full(50, 9.0), 0.5 * np.eye(50))
    assert Renyi(0.5).penalty(dense, prior).value == pytest.approx(expected, rel=1e-3)
