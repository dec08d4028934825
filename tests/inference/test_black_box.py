"""The score gradient, and discrete variables."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pymc_gvi as gvi
from pymc_gvi.families.functions import flatten
from pymc_gvi.losses import CustomLoss


def regression(scale=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = 1 + 2 * x + rng.normal(size=60) + 15 * (np.arange(60) < 4)
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 5 * scale), pm.Normal("b", 0, 5 * scale)
        pm.Normal("y", a + b * x, pm.HalfNormal("sigma", 5 * scale), observed=y * scale)
    return model


def assert_same_fit(first, second, names=("a", "b", "sigma")):
    for name in names:
        a, b = first.posterior[name].values, second.posterior[name].values
        assert abs(a.mean() - b.mean()) < 0.15 * a.std()
        assert b.std() == pytest.approx(a.std(), rel=0.1)


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "conditional"])
@pytest.mark.slow
def test_score_and_pathwise_gradients_agree_in_expectation(family):
    options = {"model": regression(), "divergence": gvi.Renyi(0.5), "family": family}
    rng = np.random.default_rng(1)
    params = gvi.fit(**options, random_seed=0)._fit.params
    gradients = []
    for gradient in ("reparameterization", "score"):
        problem = gvi.GVI(**options, gradient=gradient).approx._fit.problem
        size = len(flatten(list(params.values())))
        point = problem.q.move(params, np.random.default_rng(2).normal(0, 0.3, size))
        noise = problem.family.noise.noise(rng, 60_000)
        gradients.append(problem.objective(problem.target).whitened(point, noise)[1])
    assert np.abs(gradients[0]).max() > 0.3
    np.testing.assert_allclose(*gradients, atol=0.04)


@pytest.mark.parametrize(
    ("scale", "options"),
    [(1.0, {"divergence": gvi.Renyi(0.5)}), (1e4, {"loss": gvi.BetaLoss(1.25)})],
)
@pytest.mark.slow
def test_score_gradient_reaches_the_same_optimum(scale, options):
    fits = [
        gvi.sample(model=regression(scale), gradient=gradient, random_seed=0, **options)
        for gradient in ("reparameterization", "score")
    ]
    assert fits[1].posterior.attrs["gradient"] == "score"
    assert_same_fit(*fits)


def test_numpy_loss_takes_the_score_gradient_and_matches_its_symbolic_twin():
    def pseudo_huber(y, parameters, logp):
        return (1 + (y - parameters[0]) ** 2) ** 0.5

    symbolic = gvi.sample(model=regression(), loss=CustomLoss(pseudo_huber), random_seed=0)
    black_box = CustomLoss(lambda *arguments: np.asarray(pseudo_huber(*arguments)), numpy=True)
    numeric = gvi.sample(model=regression(), loss=black_box, random_seed=0)
    assert numeric.posterior.attrs["gradient"] == "score"
    assert_same_fit(symbolic, numeric, "ab")
    with pytest.raises(gvi.GVIError, match="no gradient for 'y'"):
        gvi.GVI(black_box, gradient="reparameterization", model=regression())


# Its Gibbs posterior is jagged, which the verdict rightly reports. The oracle is the best Gaussian.
@pytest.mark.filterwarnings("ignore:The fullrank family fits this posterior poorly")
def test_step_loss_takes_the_score_gradient():
    y = np.random.default_rng(0).normal(3, 1, 200)
    miss = CustomLoss(lambda y, parameters, logp: 1.0 * (abs(y - parameters[0]) > 1), weight=0.3)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 10), 1, observed=y)
        draws = gvi.sample(loss=miss, correct=False, random_seed=0).posterior["mu"]

    def objective(x):
        q = stats.norm(x[0], np.exp(x[1]))
        misses = 1 - q.cdf(y + 1) + q.cdf(y - 1)
        return 0.3 * misses.sum() + q.moment(2) / 200 - q.entropy()

    mean, log_sd = optimize.minimize(objective, [3, -1], method="Nelder-Mead").x
    assert abs(draws.mean() - mean) < 0.1 * np.exp(log_sd)
    assert draws.std() == pytest.approx(np.exp(log_sd), rel=0.1)


def test_changepoint_matches_enumeration():
    t = np.arange(30)
    y = np.random.default_rng(0).poisson(np.where(t < 12, 5.0, 2.5))
    with pm.Model():
        switch = pm.DiscreteUniform("switch", 1, 29)
        early, late = pm.Exponential("early", 0.2), pm.Exponential("late", 0.2)
        pm.Poisson("y", pm.math.switch(t < switch, early, late), observed=y)
        draws = gvi.sample(10_000, random_seed=0).posterior["switch"].values

    def log_evidence(part):
        return special.gammaln(1 + part.sum()) - (1 + part.sum()) * np.log(0.2 + len(part))

    exact = special.softmax([log_evidence(y[:k]) + log_evidence(y[k:]) for k in range(1, 30)])
    assert draws.dtype.kind == "i"
    found = np.bincount(draws.ravel(), minlength=30)[1:] / draws.size
    assert np.abs(found - exact).sum() / 2 < 0.04


def discrete_only():
    with pm.Model() as model:
        k, flags = pm.Categorical("k", [0.5, 0.3, 0.2]), pm.Bernoulli("flags", 0.4, shape=2)
        pm.Normal("y", k + flags.sum(), 1.5, observed=[1.0, 3.0, 2.5])
    return model


def test_model_with_only_discrete_variables():
    posterior = gvi.sample(5000, model=discrete_only(), random_seed=0).posterior
    k, total = np.arange(3)[:, None], np.arange(3)
    likelihood = stats.norm((k + total)[..., None], 1.5).pdf([1.0, 3.0, 2.5]).prod(axis=-1)
    exact = (np.array([[0.5], [0.3], [0.2]]) * stats.binom(2, 0.4).pmf(total) * likelihood).sum(1)
    found = np.bincount(posterior["k"].values.ravel()) / 20_000
    assert posterior["flags"].dtype.kind == "i"
    assert np.abs(found - exact / exact.sum()).sum() / 2 < 0.02


def test_mild_robust_loss_on_only_discrete_variables_is_near_the_log_loss():
    plain, robust = (
        gvi.sample(model=discrete_only(), loss=loss, random_seed=0).posterior["k"].mean()
        for loss in (gvi.LogLoss(), gvi.BetaLoss(1.02))
    )
    assert abs(plain - robust) < 0.05


@pytest.mark.parametrize(
    "build", [lambda: pm.Poisson("k", 3), lambda: pm.Bernoulli("k", 0.5, shape=40)]
)
def test_large_discrete_support_is_refused_with_advice(build):
    with pm.Model(), pytest.raises(gvi.GVIError, match=r"'k'.*Marginalise"):
        pm.Normal("y", build().sum(), 1, observed=[1.0])
        gvi.GVI()


@pytest.mark.slow
def test_an_ode_takes_few_solves_and_matches_its_closed_form(monkeypatch):
    times, solves = np.arange(1, 21) / 2, []
    y = 3 * np.exp(-0.4 * times) + np.random.default_rng(0).normal(0, 0.1, 20)
    perform = pm.ode.DifferentialEquation.perform
    monkeypatch.setattr(
        pm.ode.DifferentialEquation, "perform", lambda *x: solves.append(perform(*x))
    )
    with pm.Model():
        ode = pm.ode.DifferentialEquation(
            lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1
        )
        path = ode(y0=[pm.LogNormal("first", 1, 1)], theta=[pm.LogNormal("rate", -1, 1)])
        pm.Normal("y", path[:, 0], 0.1, observed=y)
        posterior = gvi.sample(random_seed=0).posterior
    rate, first = np.meshgrid(np.linspace(0.25, 0.55, 200), np.linspace(2, 4, 200))
    logp = stats.norm(first[..., None] * np.exp(-rate[..., None] * times), 0.1).logpdf(y).sum(-1)
    logp += stats.lognorm(1, 0, np.exp(-1)).logpdf(rate) + stats.lognorm(1, 0, np.e).logpdf(first)
    for name, grid in (("rate", rate), ("first", first)):
        mean = np.average(grid, weights=special.softmax(logp))
        sd = np.average((grid - mean) ** 2, weights=special.softmax(logp)) ** 0.5
        assert posterior[name].mean() == pytest.approx(mean, abs=0.15 * sd)
        assert posterior[name].std() == pytest.approx(sd, rel=0.1)
    assert 0 < len(solves) < 4000  # fewer than the draws
