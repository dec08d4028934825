"""Random variables drawn at many draws of their parameters, against SciPy's distributions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_gvi.numerics.execute.interpreter import simulate

ROWS, DRAWS = np.array([1.0, 2.0, 3.0]), np.linspace(0.5, 2, 1500)

CASES = {
    "normal": (lambda s, **k: pm.Normal.dist(1, s, **k), lambda s: stats.norm(1, s)),
    "lognormal": (lambda s, **k: pm.LogNormal.dist(0, s, **k), stats.lognorm),
    "halfnormal": (pm.HalfNormal.dist, lambda s: stats.halfnorm(0, s)),
    "cauchy": (lambda s, **k: pm.Cauchy.dist(1, s, **k), lambda s: stats.cauchy(1, s)),
    "exponential": (pm.Exponential.dist, lambda s: stats.expon(0, 1 / s)),
    "gumbel": (lambda s, **k: pm.Gumbel.dist(1, s, **k), lambda s: stats.gumbel_r(1, s)),
    "laplace": (lambda s, **k: pm.Laplace.dist(1, s, **k), lambda s: stats.laplace(1, s)),
    "logistic": (lambda s, **k: pm.Logistic.dist(1, s, **k), lambda s: stats.logistic(1, s)),
    "uniform": (lambda s, **k: pm.Uniform.dist(0, s, **k), lambda s: stats.uniform(0, s)),
    "weibull": (lambda s, **k: pm.Weibull.dist(s, 2, **k), lambda s: stats.weibull_min(s, 0, 2)),
    "gamma": (lambda s, **k: pm.Gamma.dist(s, 1, **k), stats.gamma),
    "truncated": (
        lambda s, **k: pm.Truncated.dist(pm.Exponential.dist(s), upper=1, **k),
        lambda s: stats.truncexpon(s, scale=1 / s),
    ),
}


def draw(build):
    scale = pt.dscalar()
    return simulate(build(scale), {scale: DRAWS}, np.random.default_rng(0))


@pytest.mark.parametrize("size", [None, (2, 3)])
@pytest.mark.parametrize("name", CASES)
def test_each_draw_and_row_follows_its_own_distribution(name, size):
    dist, oracle = CASES[name]
    (values,) = draw(lambda scale: [dist(scale * ROWS, size=size)])
    assert values.shape == (len(DRAWS), *(size or (3,)))
    uniform = oracle(DRAWS[:, None, None] * ROWS).cdf(values.reshape(len(DRAWS), -1, 3))
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-4
    columns = uniform.reshape(len(DRAWS), -1).T
    assert np.abs(np.tril(np.corrcoef([*columns[:, 1:], *columns[:, :-1]]), -1)).max() < 0.12


def test_a_shared_parent_is_drawn_once_and_its_children_apart():
    def build(scale):
        parent = pm.Normal.dist(0, 2)
        return [pm.Normal.dist(parent), pm.Normal.dist(parent), pm.Bernoulli.dist(scale / 2)]

    one, other, coin = draw(build)
    np.testing.assert_allclose(np.cov(one, other), [[5, 4], [4, 5]], atol=0.6)
    assert coin.dtype.kind == "i" and coin.mean() == pytest.approx(0.625, abs=0.04)
