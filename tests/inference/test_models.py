"""One small model for each kind that trips up variational inference."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.variational.updates import adam
from pytensor.scan.op import Scan
from scipy import special, stats

import pymc_gvi as gvi

BETA = gvi.BetaLoss(1.2)
ORDERED = pm.distributions.transforms.ordered


def mixture(rng):
    y = rng.normal(rng.choice([-3, 3], 200, p=[0.3, 0.7]), 0.8)
    mu = pm.Normal("mu", 0, 5, shape=2, transform=ORDERED, initval=np.array([-1.0, 1.0]))
    pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), mu, pm.HalfNormal("sigma"), observed=y)
    return {"mu": [-3, 3], "w": [0.3, 0.7], "sigma": 0.8}


def censored(rng):
    base = pm.Normal.dist(pm.Normal("mu", 0, 5e4), pm.HalfNormal("sigma", 5e4))
    pm.Censored("y", base, None, 2e4, observed=np.minimum(rng.normal(1.5e4, 1e4, 150), 2e4))
    return {"mu": 1.5e4, "sigma": 1e4}


def lifetimes(rng):
    limit = rng.uniform(5, 40, 150)
    base = pm.Weibull.dist(pm.LogNormal("shape"), pm.LogNormal("scale", 2, 2))
    pm.Censored("y", base, None, limit, observed=np.minimum(20 * rng.weibull(1.5, 150), limit))
    return {"shape": 1.5, "scale": 20}


def truncated(rng):
    y = rng.lognormal(1, 0.5, 400)
    base = pm.LogNormal.dist(pm.Normal("mu", 0, 2), pm.HalfNormal("sigma"))
    pm.Truncated("y", base, 1.2, 12, observed=y[(y > 1.2) & (y < 12)])
    return {"mu": 1, "sigma": 0.5}


def zero_inflated(rng):
    exposure = np.geomspace(1, 1000, 150)
    y = rng.poisson(1.5 * exposure) * (rng.random(150) < 0.7)
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), exposure * pm.LogNormal("rate"), observed=y)
    return {"psi": 0.7, "rate": 1.5}


def hurdle(rng):
    y = rng.lognormal(3, 0.5, 200) * (rng.random(200) < 0.6)
    mu, sigma = pm.Normal("mu", 0, 5), pm.HalfNormal("sigma")
    pm.HurdleLogNormal("y", pm.Beta("psi", 2, 2), mu, sigma, observed=y)
    return {"psi": 0.6, "mu": 3, "sigma": 0.5}


def ordinal(rng):
    x = rng.normal(size=200)
    cuts = pm.Normal("cuts", 0, 3, shape=2, transform=ORDERED, initval=np.array([-1.0, 1.0]))
    y = np.digitize(x + rng.logistic(size=200), [-1, 1])
    pm.OrderedLogistic("y", pm.Normal("slope", 0, 3) * x, cuts, observed=y)
    return {"cuts": [-1, 1], "slope": 1}


def softmax(rng):
    x = rng.normal(size=(300, 1))
    y = np.argmax(x * [1, -1, 0] + rng.gumbel(size=(300, 3)), axis=1)
    pm.Categorical("y", logit_p=x * pm.ZeroSumNormal("slope", 2, shape=3), observed=y)
    return {"slope": [1, -1, 0]}


def multinomial(rng):
    y = rng.multinomial(20, [0.2, 0.3, 0.5], 60)
    pm.Multinomial("y", 20, pm.Dirichlet("p", np.ones(3)), observed=y)
    return {"p": [0.2, 0.3, 0.5]}


def multivariate(rng):
    y = rng.multivariate_normal([1, -1], [[1, 1], [1, 4]], 200)
    chol, _, _ = pm.LKJCholeskyCov("c", n=2, eta=1, sd_dist=pm.HalfNormal.dist(3))
    pm.MvNormal("y", pm.Normal("mu", 0, 5, shape=2), chol=chol, observed=y)
    return {"mu": [1, -1], "c_stds": [1, 2]}


def table(rng):
    mu = pm.Normal("mu", 0, 5, shape=3)
    pm.StudentT("y", 5, mu=mu, sigma=1, observed=np.arange(3) + rng.standard_t(5, (80, 3)))
    return {"mu": [0, 1, 2]}


def custom_regression(rng):
    x = rng.normal(size=100)
    mean, scale = pm.Normal("slope", 0, 50) * x, pm.HalfNormal("scale")

    def logp(y, mu, s):
        return -(y - mu) / s - 2 * pt.softplus(-(y - mu) / s) - pt.log(s)

    pm.CustomDist("y", mean, scale, logp=logp, observed=30 * x + rng.logistic(0, 0.5, 100))
    return {"slope": 30, "scale": 0.5}


def named_dimensions(rng):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import pymc.dims as pmd
    pm.modelcontext(None).add_coords({"row": range(100), "term": ["a", "b"]})
    X = rng.normal(size=(100, 2))
    mean = (pmd.Data("X", X, dims=("row", "term")) * pmd.Normal("b", 0, 5, dims="term")).sum("term")
    y = pmd.as_xtensor(X @ [1, -2] + rng.normal(size=100), dims=("row",))
    pmd.Normal("y", pmd.Deterministic("mean", mean), pmd.HalfNormal("sigma", 3), observed=y)
    return {"b": [1, -2], "sigma": 1}


def missing_counts(rng):
    x = rng.normal(size=120)
    y = np.ma.masked_where(x > 1, rng.poisson(np.exp(1 + 0.5 * x)))
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Poisson("y", pt.exp(pm.Normal("a") + pm.Normal("b") * x), observed=y)
    return {"a": 1, "b": 0.5}


KINDS = [
    mixture, censored, lifetimes, truncated, zero_inflated, hurdle, ordinal, softmax, multinomial,
    multivariate, table, custom_regression, named_dimensions, missing_counts,
]  # fmt: skip


@pytest.mark.parametrize("build", KINDS)
@pytest.mark.slow
def test_recovers_the_truth_and_clean_data_cost_a_robust_loss_little(build):
    with pm.Model():
        truth = build(np.random.default_rng(0))
        plain, robust = (
            gvi.sample(500, loss=loss, log_likelihood=True, random_seed=0).posterior
            for loss in (gvi.LogLoss(), BETA)
        )
    dims = ("chain", "draw")
    for name, value in truth.items():
        for fit in (plain, robust):
            assert np.all(abs(fit[name].mean(dims) - value) < 3.5 * fit[name].std(dims))
        ratio = robust[name].std(dims) / plain[name].std(dims)
        assert np.all((ratio > 0.7) & (ratio < 1.7))


def test_an_lkj_prior_is_fitted_without_compiling_its_sampler(monkeypatch):
    monkeypatch.setattr(Scan, "make_thunk", lambda *args, **kwargs: pytest.fail("compiled a scan"))
    with pm.Model():
        multivariate(np.random.default_rng(0))
        assert gvi.fit(random_seed=0).converged


def test_missing_responses_are_drawn_and_not_scored():
    y = np.array([1.0, np.nan, 2.0, 3.0, np.nan])
    with pm.Model(coords={"row": list("abcde")}), pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Flat("mu"), 1, observed=y, dims="row")
        idata = gvi.sample(5000, loss={"y": gvi.LogLoss()}, random_seed=0)
    draws = idata.posterior["y"].values.reshape(-1, 5)
    np.testing.assert_allclose(draws.mean(axis=0), [1, 2, 2, 3, 2], atol=0.03)
    np.testing.assert_allclose(draws.var(axis=0), [0, 4 / 3, 0, 0, 4 / 3], atol=0.05)
    weights = idata.observation_weights["y_observed"]
    assert list(weights[weights.dims[0]].values) == list("acd")


def minibatched(y, likelihood):
    with pm.Model() as model:
        likelihood(pm.Flat("mu"), observed=pm.Minibatch(y, batch_size=20), total_size=len(y))
    return model


@pytest.mark.parametrize("shape", [(1000,), (1000, 3)])
@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mu, **data: pm.Normal("y", mu, 1, **data),
        lambda mu, **data: pm.Censored("y", pm.Normal.dist(mu, 1), None, 50, **data),
        lambda mu, **data: pm.Truncated("y", pm.Normal.dist(mu, 1), -50, **data),
        lambda mu, **data: pm.NormalMixture("y", [0.5, 0.5], pt.stack([mu, mu]), 1, **data),
    ],
)
@pytest.mark.slow
def test_minibatch_is_unwrapped_to_all_its_rows(shape, likelihood):
    y = np.random.default_rng(0).normal(2, 1, shape)
    for loss, tolerance in ((gvi.LogLoss(), 0.03), (BETA, 0.1)):
        idata = gvi.sample(model=minibatched(y, likelihood), loss=loss, random_seed=0)
        assert idata.posterior["mu"].std() == pytest.approx(y.size**-0.5, rel=tolerance)
        assert abs(idata.posterior["mu"].mean() - y.mean()) < 0.5 * y.size**-0.5
        np.testing.assert_array_equal(idata.observed_data["y"], y)


@pytest.mark.slow
def test_pymc_optimiser_keeps_the_minibatches():
    y = np.random.default_rng(0).normal(2, 1, 400)
    model = minibatched(y, lambda mu, **data: pm.Normal("y", mu, 1, **data))
    inference = gvi.GVI(model=model, start={"mu": 2.0}, random_seed=0)
    approx = inference.fit(4000, obj_optimizer=adam(learning_rate=0.002), progressbar=False)
    assert approx.hist[-200:].std() > 10
    assert approx.sample(2000).posterior["mu"].std() == pytest.approx(0.05, rel=0.25)


def test_total_size_stays_outside_the_loss():
    y = np.random.default_rng(0).normal(size=50)
    fits = []
    for data, size in ((y, 200), (np.tile(y, 4), None)):
        with pm.Model():
            pm.Normal("y", pm.Normal("mu"), 1, observed=data, total_size=size)
            fits.append(gvi.sample(loss=gvi.BetaLoss(1.5, weight=1), random_seed=0).posterior["mu"])
    np.testing.assert_allclose(*fits, atol=2e-3)


def test_each_observed_variable_has_its_own_loss():
    y = np.append(stats.norm.ppf(np.linspace(0.02, 0.98, 45)), np.full(5, 30))
    with pm.Model():
        for name in "ab":
            pm.Normal(f"y_{name}", pm.Normal(name, 0, 20), 1, observed=y)
        posterior = gvi.sample(loss={"y_a": BETA}, random_seed=0).posterior
    assert [posterior[name].mean() for name in "ab"] == pytest.approx([0, 3], abs=0.03)


@pytest.mark.slow
def with_potential(potential):
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Potential("extra", potential(mu))
        pm.Normal("y", mu, 1, observed=np.zeros(4))
    return model


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({}, 15 / 10),
        ({"loss": gvi.LogLoss(0.5), "potentials": {"extra": "prior"}}, 15 / 8),
        ({"loss": gvi.LogLoss(0.5), "potentials": {"extra": "data"}}, 7.5 / 5.5),
        ({"divergence": gvi.KL(2), "potentials": {"extra": "prior"}}, 15 / 8),
        ({"divergence": gvi.Renyi(0.999), "potentials": {"extra": "prior"}}, 15 / 10),
    ],
)
def test_potential_counts_as_labelled(options, mean):
    model = with_potential(lambda mu: -2.5 * (mu - 3) ** 2)
    draws = gvi.sample(model=model, **options, random_seed=0).posterior["mu"]
    assert draws.mean() == pytest.approx(mean, abs=0.02)


@pytest.mark.parametrize("options", [{"loss": BETA}, {"divergence": gvi.Renyi(0.5)}])
def test_unlabelled_potential_is_refused_where_it_matters(options):
    with pytest.raises(gvi.GVIError, match="'extra' is prior or data"):
        gvi.GVI(model=with_potential(lambda mu: -(mu**2)), **options)


@pytest.mark.parametrize(
    "potential",
    [
        lambda mu: pt.switch(mu > -0.1, 0, -np.inf),
        lambda mu: pt.switch(mu < -0.1, -1e10, 0),
        lambda mu: pt.log(mu > -0.1),
        lambda mu: pt.switch(mu > -0.1, -(mu**2), -np.inf),
        lambda mu: pm.logp(pm.Uniform.dist(-0.1, 5), mu),
    ],
)
def test_hard_constraint_is_refused(potential):
    with pytest.raises(gvi.GVIError, match="'extra' is a hard constraint"):
        gvi.fit(model=with_potential(potential), random_seed=0)


def test_support_that_depends_on_a_parameter_warns():
    with pm.Model(), pytest.warns(gvi.ConvergenceWarning) as caught:
        pm.Uniform("y", 0, pm.HalfNormal("upper", 10), observed=np.linspace(0, 3, 30))
        gvi.fit(random_seed=0)
    assert any("'y' is not finite" in str(warning.message) for warning in caught)


def test_robust_loss_on_one_joint_row_is_refused_with_the_rewrite():
    with pm.Model(), pytest.raises(gvi.GVIError, match=r"'y' is one joint row.*gp\.Latent"):
        pm.MvNormal("y", pm.Normal("mu") * np.ones(3), np.eye(3), observed=[0.1, -0.3, 0.4])
        gvi.fit(loss=BETA, random_seed=0)


def test_step_in_a_continuous_parameter_takes_the_score_gradient():
    t = np.linspace(0, 10, 300)
    y = (t > 7) + np.random.default_rng(0).normal(size=300)
    with pm.Model():
        pm.Normal("y", pt.switch(t > pm.Normal("at", 5, 3), pm.Normal("up", 1, 0.3), 0), observed=y)
        posterior = gvi.sample(divergence=gvi.Renyi(0.9), random_seed=0).posterior
    assert posterior.attrs["gradient"] == "score"
    assert abs(posterior["at"].mean() - 7) < 0.5


@pytest.mark.slow
def test_improper_posterior_warns():
    x = np.linspace(-1, 1, 20)
    with pm.Model(), pytest.warns(gvi.ConvergenceWarning):
        pm.Bernoulli("y", logit_p=pm.Flat("slope") * x, observed=x > 0)
        assert not gvi.fit(random_seed=0).converged


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (lambda: pm.Normal("t", 0, 3), lambda t: pm.Normal("y", t**2, 1, observed=[4.0] * 20)),
        (lambda: pm.Normal("t", 0.5, 3), lambda t: pm.Normal("y", abs(t), 1, observed=[4.0] * 20)),
        (lambda: pm.Uniform("t", -4, 5), lambda t: pm.Normal("y", t**2, 1, observed=[4.0] * 20)),
        (lambda: pm.Normal("t", 0, 9), lambda t: pm.Cauchy("y", t, 1, observed=[1.0, 9.0] * 10)),
    ],
)
def test_two_modes_warn(prior, likelihood):
    for seed in range(3):
        with pm.Model(), pytest.warns(gvi.ConvergenceWarning, match="rival optimum.*'t'"):
            likelihood(prior())
            gvi.fit(random_seed=seed)


def test_resampling_corrects_a_skewed_posterior():
    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[1] * 3 + [0] * 30)
        plain, resampled = (
            special.logit(gvi.sample(5000, resample=flag, random_seed=0).posterior["p"].values)
            for flag in (False, True)
        )
    exact = stats.skew(special.logit(stats.beta(4, 31).ppf(np.linspace(0, 1, 10**5)[1:-1])))
    assert abs(stats.skew(plain, axis=None)) < 0.1
    assert stats.skew(resampled, axis=None) == pytest.approx(exact, abs=0.2)


@pytest.mark.slow
def test_scan():
    y = np.array([0.5, 0.3, 0.1, 0.1])
    with pm.Model():
        path = pytensor.scan(
            lambda level, rate: level * rate,
            outputs_info=[pt.constant(np.float64(1))],
            non_sequences=[pm.Beta("rate", 2, 2)],
            n_steps=4,
            return_updates=False,
        )
        pm.Normal("y", path, 0.1, observed=y)
        draws = gvi.sample(random_seed=0).posterior["rate"]
    grid = np.linspace(0, 1, 2001)
    mass = stats.beta(2, 2).pdf(grid) * stats.norm(grid[:, None] ** [1, 2, 3, 4], 0.1).pdf(y).prod(
        1
    )
    assert draws.mean() == pytest.approx(np.average(grid, weights=mass), abs=0.005)


@pytest.mark.parametrize("backend", ["numba", "c", "jax"])
@pytest.mark.slow
def test_backends_give_the_same_answer(backend):
    x = np.linspace(-1, 1, 30)
    with pm.Model():
        pm.Normal("y", pm.Normal("a") * x, pm.HalfNormal("sigma"), observed=x + np.sin(40 * x))
        fits = [gvi.sample(backend=x, random_seed=0).posterior for x in ("numpy", backend)]
    for name in ("a", "sigma"):
        np.testing.assert_allclose(fits[0][name], fits[1][name], atol=1e-6)


def test_many_rows_in_chunks_and_threads_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 4)) * [1, 1e3, 1e-3, 0]
    X[:3, 3] = 1  # a rare category, which a subsample misses
    y = X @ [1, 1e-3, 1e3, 5] + rng.normal(size=len(X))
    with pm.Model():
        pm.Normal("y", pt.dot(X, pm.Flat("b", shape=4)), 1, observed=y)
        draws = gvi.sample(random_seed=0).posterior["b"].values.reshape(-1, 4)
    sd = np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    assert np.all(abs(draws.mean(axis=0) - np.linalg.lstsq(X, y)[0]) < 0.06 * sd)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.04)
