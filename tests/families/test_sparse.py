"""Series and maps, against their exact posteriors with the sites integrated out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_gvi as gvi
from pymc_gvi.api.opvi import read_fit

N, SIDE, NOISE = 64, 8, 0.5
TIMES, PLACES = np.arange(N), np.indices((SIDE, SIDE)).reshape(2, -1).T
NEIGHBOURS = (np.abs(PLACES[:, None] - PLACES).sum(axis=-1) == 1).astype(int)
LAPLACIAN, (LEFT, RIGHT) = np.diag(NEIGHBOURS.sum(1)) - NEIGHBOURS, np.nonzero(np.triu(NEIGHBOURS))
SUMS, GAPS = np.tri(N), 1 + TIMES % 3


def as_potential(scale):
    x = pm.Flat("x", shape=N)
    pm.Potential("walk", pm.logp(pm.Normal.dist(0, scale), pt.diff(x)).sum() - x[0] ** 2 / 8)
    return x


def icar(scale):
    x = pm.Flat("x", shape=N)
    pm.Potential("map", -((x[LEFT] - x[RIGHT]) ** 2).sum() / 2 - (x.sum() / 0.1) ** 2 / 2)
    return scale * x


def walk_cov(scale):
    return 4 + scale**2 * np.minimum.outer(TIMES, TIMES)


#: Each way to write the sites, and their prior covariance, given a scale.
CASES = {
    "walk": (
        lambda s: pm.GaussianRandomWalk("x", sigma=s, init_dist=pm.Normal.dist(0, 2), shape=N),
        walk_cov,
    ),
    "potential": (as_potential, walk_cov),
    "sum": (
        lambda s: pt.cumsum(pt.concatenate([[2.0], s * np.ones(N - 1)]) * pm.Normal("x", shape=N)),
        walk_cov,
    ),
    "uneven sum": (
        lambda s: pt.cumsum(np.sqrt(GAPS) * pm.Normal("x", 0, s, shape=N)),
        lambda s: s**2 * SUMS * GAPS @ SUMS.T,
    ),
    "double sum": (
        lambda s: s / 10 * pm.Normal("x", shape=N).cumsum().cumsum(),
        lambda s: s**2 / 100 * SUMS @ SUMS @ SUMS.T @ SUMS.T,
    ),
    "AR": (
        lambda s: pm.AR("x", [0.8], sigma=s, init_dist=pm.Normal.dist(0, s / 0.6), shape=N),
        lambda s: s**2 / 0.36 * 0.8 ** np.abs(TIMES[:, None] - TIMES),
    ),
    "CAR": (
        lambda s: pm.CAR("x", np.zeros(N), NEIGHBOURS, alpha=0.9, tau=s**-2, shape=N),
        lambda s: s**2 * np.linalg.inv(LAPLACIAN + 0.1 * NEIGHBOURS),
    ),
    "ICAR": (icar, lambda s: s**2 * np.linalg.inv(LAPLACIAN + 100)),
}


def build(case, scale=0.4, outliers=0):
    sites, cov = CASES[case]
    y = stats.multivariate_normal(cov=cov(scale) + NOISE**2 * np.eye(N)).rvs(random_state=0)
    y[5 : 5 + 10 * outliers : 10] += 30
    with pm.Model() as model:
        level = pm.Deterministic("level", sites(pm.HalfNormal("scale", 1)))
        pm.Normal("y", pm.Normal("mu", 0, 1) + level, NOISE, observed=y)
    return model, y


def exact(case, y, rows=TIMES):
    """Return the grid of the scale, its masses, and the mean and covariance of the level."""
    grid = np.arange(0.5, 400) * 0.005
    priors = np.array([CASES[case][1](x) for x in grid])
    covs = priors[:, rows][:, :, rows] + 1 + NOISE**2 * np.eye(len(rows))
    logp = [stats.multivariate_normal(cov=x).logpdf(y[rows]) for x in covs]
    mass = special.softmax(logp + stats.halfnorm.logpdf(grid))
    gains = priors[:, :, rows] @ np.linalg.inv(covs)
    means, given = gains @ y[rows], priors - gains @ priors[:, rows]
    return (
        grid,
        mass,
        mass @ means,
        np.tensordot(mass, given, 1) + np.cov(means.T, aweights=mass, ddof=0),
    )


def assert_exact(posterior, case, y):
    grid, mass, mean, cov = exact(case, y)
    draws, sd = posterior["level"].values.reshape(-1, N), np.diag(cov) ** 0.5
    assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.15)
    assert_allclose(draws.std(axis=0), sd, rtol=0.12)
    assert_allclose(np.diag(np.corrcoef(draws.T), 1), np.diag(cov / np.outer(sd, sd), 1), atol=0.1)
    levels = np.array([0.1, 0.5, 0.9])
    found = np.interp(np.quantile(posterior["scale"], levels), grid, mass.cumsum() - mass / 2)
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf(levels), atol=0.25)


@pytest.mark.parametrize(
    "case", [x if x in ("sum", "ICAR") else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_every_way_to_write_it_gets_the_exact_posterior(case):
    model, y = build(case)
    posterior = gvi.sample(model=model, random_seed=0).posterior
    assert posterior.attrs["family"] == "sparse"
    assert_exact(posterior, case, y)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["walk", "sum"])
@pytest.mark.parametrize("scale", [0.001, 0.05])
def test_a_walk_that_barely_moves(case, scale):
    model, y = build(case, scale)
    assert_exact(gvi.sample(model=model, random_seed=0).posterior, case, y)


@pytest.mark.parametrize("case", ["walk", "double sum", "ICAR"])
@pytest.mark.filterwarnings("ignore:The sparse family fits this posterior poorly")
def test_the_density_is_that_of_the_draws_and_the_fit_restores(case):
    model, _ = build(case)
    approx = gvi.fit(model=model, random_seed=0)
    fit = read_fit(gvi.restore(approx.sample(5), model))
    noise = np.random.default_rng(0).normal(size=(1, N + 2))
    jacobian = optimize.approx_fprime(noise[0], lambda z: fit.draw(z[None])[0], 1e-6)
    expected = stats.norm.logpdf(noise).sum() - np.linalg.slogdet(jacobian)[1]
    assert fit.problem.q.logq(fit.params, fit.draw(noise)) == pytest.approx(expected, abs=1e-3)
    assert_allclose(fit.draw(noise), read_fit(approx).draw(noise))


@pytest.mark.slow
def test_a_robust_loss_finds_the_walk_beneath_outliers():
    model, y = build("walk", outliers=5)
    idata = gvi.sample(model=model, loss=gvi.BetaLoss(1.25), random_seed=0)
    _, _, mean, cov = exact("walk", y, np.setdiff1d(TIMES, range(5, 55, 10)))
    assert_allclose(
        (idata.posterior["level"].mean(("chain", "draw")) - mean) / np.diag(cov) ** 0.5, 0, atol=0.5
    )
    assert np.array_equal(np.flatnonzero(idata.observation_weights["y"] < 0.01), range(5, 55, 10))


def test_parameters_grow_linearly_with_the_steps():
    def count(steps):
        with pm.Model():
            x = pm.HalfNormal("scale") * pm.Normal("z", shape=steps).cumsum()
            pm.Poisson("y", pt.exp(x), observed=np.ones(steps))
            return sum(x.get_value().size for x in gvi.GVI().approx.params)

    small, middle, large = map(count, (1000, 2000, 3000))
    assert large - middle == middle - small < 30 * 1000


def test_where_it_cannot_serve_it_is_not_picked_and_is_refused_by_name():
    model, _ = build("walk")
    assert gvi.GVI(model=model, divergence=gvi.Renyi(0.5)).plan.family == "conditional"
    with pytest.raises(gvi.GVIError, match=r"sparse family.*needs KL"):
        gvi.GVI(model=model, divergence=gvi.Renyi(0.5), family="sparse")
    with pm.Model(), pytest.raises(gvi.GVIError, match="tied in a series or a map"):
        pm.Normal("x", shape=100)
        gvi.GVI(family="sparse")
