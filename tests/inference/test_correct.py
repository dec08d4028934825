"""Short chains: the draws that they correct, and the error of q that they measure."""

import itertools
import json
import re

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.logprob.abstract import _logprob
from pytensor.tensor.random.op import RandomVariable
from scipy import integrate, special, stats

import pymc_gvi as gvi
from pymc_gvi.api.storage import record
from pymc_gvi.compat import from_arviz
from pymc_gvi.inference.objective.target import Target
from pymc_gvi.inference.runtime import TimeUp
from pymc_gvi.numerics.solvers.hamiltonian import Chains

Y = np.array([0.4, -1.2, 2.1, 0.3, -0.6, 1.0])
GRID = np.arange(0.5, 3000) * 0.005


def schools():
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 3)
        pm.Normal("y", tau * pm.Normal("z", shape=6), pm.Data("noise", 1.0), observed=Y)
    return model


def exact_tau():
    logp = stats.norm(0, np.hypot(1, GRID[:, None])).logpdf(Y).sum(axis=1)
    return special.softmax(logp + stats.halfnorm(0, 3).logpdf(GRID))


def correlated(rho):
    with pm.Model() as model:
        pm.MvNormal("x", 0, [[1, rho], [rho, 1]])
    return model


@pytest.fixture(scope="module")
def corrected():
    return gvi.sample(model=schools(), family="meanfield", correct=True, random_seed=0)


def test_a_poor_family_is_corrected_to_the_posterior_and_says_so(corrected):
    attrs, levels = corrected.posterior.attrs, np.array([0.1, 0.5, 0.9])
    found = np.interp(np.quantile(corrected.posterior["tau"], levels), GRID, exact_tau().cumsum())
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf(levels), atol=0.2)
    assert (attrs["corrected"], attrs["converged"], attrs["checked"]) == (1, 1, "chains")
    assert dict(corrected.sample_stats["diverging"].sizes) == {"chain": 4, "draw": 1000}
    assert 0.6 < corrected.sample_stats["acceptance_rate"].mean() < 0.98


@pytest.mark.filterwarnings("ignore:.*Pareto k")  # On six rows, its estimate lies near the limit.
def test_the_workflow_takes_corrected_draws(corrected, tmp_path):
    corrected.to_netcdf(tmp_path / "fit.nc")
    saved, model = az.from_netcdf(tmp_path / "fit.nc"), schools()
    logps = stats.norm((saved.posterior["tau"] * saved.posterior["z"]).values).logpdf(Y)
    scores = gvi.loo(saved, model)
    assert np.argmax(gvi.influence(saved, model)["y"].values) == 2
    seen = special.logsumexp(logps.reshape(-1, 6), axis=0, b=1 / 4000).sum()
    assert scores.elpd + scores.p == pytest.approx(seen)
    assert gvi.predict(saved, model, {"noise": 2.0}).predictions["y"].shape == (4, 1000, 6)


def test_a_restored_q_is_corrected_again_or_warns(corrected):
    approx = gvi.restore(corrected, schools())
    assert not approx.converged
    with pytest.warns(gvi.ConvergenceWarning, match="'tau'"):
        assert approx.sample(correct=False).posterior.attrs["corrected"] == 0
    tau = approx.sample(3000, random_seed=0).posterior["tau"]
    assert tau.shape == (1, 3000)
    assert tau.mean() == pytest.approx(exact_tau() @ GRID, abs=0.15 * float(tau.std()))


@pytest.mark.slow
def test_the_folds_of_a_corrected_fit_are_corrected(corrected):
    """With each row held out, its predictive density is a ratio of evidences."""
    logps = stats.norm(0, np.hypot(1, GRID[:, None])).logpdf(Y)
    exact = -np.log(exact_tau() @ np.exp(-logps))
    assert_allclose(gvi.loo(corrected, schools(), folds=6, random_seed=0).elpd_i, exact, atol=0.1)


@pytest.mark.slow
def test_arviz_tells_the_truth_about_the_error():
    fit = gvi.restore(gvi.sample(model=schools(), family="fullrank", correct=True), schools())
    runs = [fit.sample(1000, chains=4, correct=True, random_seed=x) for x in range(24)]
    taus = np.array([x.posterior["tau"].values for x in runs])
    errors = (taus.mean(axis=(1, 2)) - exact_tau() @ GRID) / taus.std()
    scores = errors * np.sqrt([az.ess(x, method="mean") for x in taus])
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.6
    assert max(az.rhat(x) for x in taus) < 1.03


def test_a_fit_that_is_right_is_left_alone():
    idata = gvi.sample(model=correlated(0.9), random_seed=0)
    attrs = idata.posterior.attrs
    assert (attrs["corrected"], attrs["checked"]) == (0, "importance sampling")
    assert not from_arviz(idata)["sample_stats"]["diverging"].any()


def test_a_named_family_gives_its_own_draws_and_the_size_of_their_error():
    """A mean field has the conditional sd, which here is 0.6 of the marginal one."""
    with pytest.warns(gvi.ConvergenceWarning, match="sd of 'x' is at least") as caught:
        posterior = gvi.sample(model=correlated(0.8), family="meanfield", random_seed=0).posterior
    assert 25 < int(re.search(r"(\d+)% too small", str(caught[0].message))[1]) <= 40
    assert posterior["x"].std() == pytest.approx(0.6, rel=0.05)
    assert posterior.attrs["corrected"] == 0
    assert gvi.fit(model=correlated(0.3), family="meanfield", random_seed=0).converged


def test_under_another_divergence_only_the_family_is_checked():
    options = {"divergence": gvi.Renyi(0.5), "model": correlated(0.9), "random_seed": 0}
    assert gvi.sample(**options).posterior.attrs["checked"].startswith("none: another divergence")
    with pytest.warns(gvi.ConvergenceWarning, match=r"under KL.*sd of 'x'"):
        gvi.fit(family="meanfield", **options)
    with pytest.raises(gvi.GVIError, match=r"correct=True.*KL only"):
        gvi.sample(correct=True, **options)


@pytest.mark.parametrize(("after", "is_corrected"), [(3, 0), (40, 1)])
def test_ctrl_c_returns_what_there_is(monkeypatch, after, is_corrected):
    transition, calls = Chains.transition, iter(range(1000))

    def interrupted(chains, *options):
        if next(calls) == after:
            raise KeyboardInterrupt
        return transition(chains, *options)

    monkeypatch.setattr(Chains, "transition", interrupted)
    with pytest.warns(gvi.ConvergenceWarning, match="chains.*interrupted"):
        idata = gvi.sample(model=correlated(0.95), family="meanfield", correct=True, random_seed=0)
    assert (idata.posterior.attrs["corrected"], idata.posterior.attrs["converged"]) == (
        is_corrected,
        0,
    )
    assert np.isfinite(idata.posterior["x"]).all() and idata.posterior.sizes["draw"] > 100


def test_a_variable_that_needs_its_own_sampler_is_refused():
    class Trees(RandomVariable):
        """Like pymc-bart's, its log density is zero and a step method does the work."""

        name, signature, dtype = "trees", "()->()", "floatX"

    _logprob.register(Trees)(lambda op, values, *_, **__: pt.zeros_like(values[0]))
    with pm.Model() as model, pytest.raises(gvi.GVIError, match=r"'forest'.*its own sampler"):
        forest = model.register_rv(Trees()(0.0, size=6), "forest", initval=np.zeros(6))
        pm.Normal("y", forest, 1, observed=Y)
        gvi.sample()


def beta_loss(y, mu, sigma):
    integral = integrate.quad(lambda z: stats.norm.pdf(z) ** 1.25, -np.inf, np.inf)[0]
    return integral * sigma**-0.25 / 1.25 - stats.norm(mu, sigma).pdf(y) ** 0.25 / 0.25


def assert_sd(draws, values, mass):
    assert draws.std() == pytest.approx(
        np.cov(values.ravel(), aweights=mass.ravel(), ddof=0) ** 0.5, rel=0.15
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_robust_meta_analysis_matches_quadrature(seed):
    rng, errors = np.random.default_rng(seed), np.linspace(0.1, 0.4, 10)
    y = rng.normal(0.2, np.hypot(0.15, errors)) + 2.5 * (np.arange(10) == 4)
    with pm.Model():
        spread = pt.sqrt(pm.HalfNormal("tau", 1) ** 2 + errors**2)
        pm.Normal("y", pm.Normal("mu", 0, 2), spread, observed=y)
        idata = gvi.sample(loss=gvi.BetaLoss(1.25), random_seed=seed)
    posterior, (log_tau, centre) = (
        idata.posterior,
        record.read(idata).settings["row_anchors"]["y"][0],
    )
    mu, tau = np.meshgrid(np.linspace(-2, 2.5, 300), np.arange(0.5, 300) * 0.012)
    # The automatic target, as the manual states it.
    at_fit = stats.norm(centre, np.hypot(np.exp(log_tau), errors))
    rows = stats.norm(mu[..., None], np.hypot(tau[..., None], errors))
    standard = integrate.quad(lambda z: stats.norm.pdf(z) ** 1.25, -9, 9)[0]
    u = rows.logpdf(y)
    v = u.clip(at_fit.logpdf(y) - 3, at_fit.logpdf(y) + 3)
    scales = at_fit.std() ** 0.25 / np.median(at_fit.std() ** 0.25)
    weights = at_fit.pdf(y) ** 0.25 / (standard * at_fit.std() ** -0.25)
    scales *= np.minimum(weights / 0.1, 1) ** 2
    loss = (standard * rows.std() ** -0.25 / 1.25 - np.exp(v / 4) * (4 + u - v)) @ scales
    logp = stats.norm(0, 2).logpdf(mu) + stats.halfnorm.logpdf(tau)
    mass = special.softmax(logp - json.loads(posterior.attrs["weights"])["y"] * loss)
    assert_sd(posterior["mu"], mu, mass)
    assert_sd(posterior["tau"], tau, mass)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("case", ["five alike groups", "a doubtful outlier"])
def test_a_robust_hierarchy_matches_quadrature(case, centred, seed):
    rng = np.random.default_rng(seed)
    if case == "five alike groups":
        y, prior = rng.normal(rng.normal(0, 0.1, (5, 1)), 1, (5, 10)), 5
    else:
        y, prior = rng.normal(rng.normal(0, 2.5, (12, 1)), 1, (12, 3)), 3
        y[0] = -0.3, 0.3, 5.5
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", prior)
        if centred:
            a = pm.Normal("a", mu, tau, shape=len(y))
        else:
            a = pm.Deterministic("a", mu + tau * pm.Normal("z", shape=len(y)))
        pm.Normal("y", a[:, None], 1, observed=y)
        posterior = gvi.sample(loss=gvi.BetaLoss(1.25), random_seed=seed).posterior

    # Each effect is integrated out over cells, which stay exact as the scale goes to zero.
    edges, width = np.linspace(-20, 20, 1001), 1.0 if prior == 3 else 0.5
    cells, taus = (edges[1:] + edges[:-1]) / 2, np.arange(0.5, 200) * 0.04 * width
    mus, weight = np.linspace(-6, 6, 121) * width, json.loads(posterior.attrs["weights"])["y"]
    losses = weight * beta_loss(y[..., None], cells, 1).sum(axis=1)
    fits = np.exp(losses.min(axis=1, keepdims=True) - losses)
    given = np.diff(special.ndtr((edges - mus[:, None, None]) / taus[:, None]))
    evidence = given @ fits.T + 1e-300
    logp = stats.norm(0, 5).logpdf(mus)[:, None] + stats.halfnorm(0, prior).logpdf(taus)
    mass = special.softmax(logp + np.log(evidence).sum(axis=-1))
    assert_sd(posterior["mu"], mus, mass.sum(axis=1))
    assert_sd(posterior["tau"], taus, mass.sum(axis=0))
    first = fits[0] * np.tensordot(mass / evidence[..., 0], given, 2)
    assert_sd(posterior["a"][..., 0], cells, first)


def test_the_chains_stay_off_the_plateau_of_a_bounded_loss():
    """Nearly all of the Gibbs posterior's mass is on the plateau, as wide as the prior."""
    y = np.array([-0.5, 0.0, 0.5])
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 1e4), 1, observed=y)
        idata = gvi.sample(loss=gvi.BetaLoss(1.5, weight=2), correct=True, random_seed=0)
    assert abs(idata.posterior["mu"]).max() < 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The (\\w+ family fits this|chains that check the fit did not)")
@pytest.mark.parametrize("priors", ["hierarchical", "wide", "flat"])
def test_item_response_models_land(priors):
    """It is q that has to land, since chains cannot rescue one that is far off."""
    rng = np.random.default_rng(0)
    slopes, levels, abilities = rng.lognormal(0, 0.3, 12), rng.normal(size=12), rng.normal(size=150)
    y = rng.binomial(1, special.expit(slopes[:, None] * (abilities - levels[:, None])))
    with pm.Model():
        if priors == "flat":
            ability, slope = (
                pm.Normal("ability", shape=150),
                pm.LogNormal("slope", 0, 0.7, shape=12),
            )
            level = pm.Flat("level", shape=12)
        else:
            scale = pm.HalfCauchy if priors == "hierarchical" else pm.HalfNormal
            spreads = [scale(f"s{i}", 2 if priors == "hierarchical" else 100) for i in range(3)]
            ability = pm.Normal("ability", 0, spreads[0], shape=150)
            slope = pm.LogNormal("slope", 0, spreads[1], shape=12)
            level = pm.Normal("level", pm.Normal("mu", 0, 100), spreads[2], shape=12)
        pm.Bernoulli("y", logit_p=slope[:, None] * (ability - level[:, None]), observed=y)
        posterior = gvi.sample(correct=False, random_seed=0).posterior
    for name, truth in (("slope", slopes), ("level", levels)):
        low, high = np.quantile(posterior[name], [0.001, 0.999], axis=(0, 1))
        assert np.all((low < truth) & (truth < high))
    assert 0.6 < posterior["ability"].std() < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_chains_enter_the_neck_of_centred_effects(seed):
    """Rubin's (1981) eight schools, where a tenth of the mass has a scale under 0.5."""
    y, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    with pm.Model():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, errors, observed=y)
        draws = gvi.sample(random_seed=seed).posterior["tau"]
    grid, levels = np.arange(0.5, 2000) * 0.02, np.array([0.1, 0.5, 0.9])
    logp = [stats.multivariate_normal(cov=25 + np.diag(x**2 + errors**2)).logpdf(y) for x in grid]
    mass = special.softmax(logp + stats.halfcauchy(0, 5).logpdf(grid))
    found = np.interp(np.quantile(draws, levels), grid, mass.cumsum() - mass / 2)
    assert_allclose(stats.norm.ppf(found), stats.norm.ppf(levels), atol=0.2)


def test_a_chain_that_finds_a_far_higher_mode_restarts_the_fit(monkeypatch):
    transition = Chains.transition

    def with_a_late_jump(chains):
        if chains.transitions == 20 and chains.state.draws.max() < 20:
            chains.place(chains.state.points + 21 * np.eye(len(chains.state.points), 1))
        return transition(chains)

    monkeypatch.setattr(Chains, "transition", with_a_late_jump)
    with pm.Model():
        x = pm.Normal("x")
        pm.Potential("peak", 2000 * pm.math.exp(-((x - 21) ** 2) / 2))
        draws = gvi.sample(correct=True, starts=1, family="fullrank", random_seed=0).posterior["x"]
    grid = np.linspace(20, 22, 2001)
    mass = special.softmax(2000 * np.exp(-((grid - 21) ** 2) / 2) - grid**2 / 2)
    assert draws.mean() == pytest.approx(mass @ grid, abs=0.003)
    assert_sd(draws, grid, mass)


def test_the_draws_have_the_number_asked_for_and_an_energy():
    idata = gvi.sample(777, chains=3, model=schools(), random_seed=0)
    assert dict(idata.sample_stats["energy"].sizes) == {"chain": 3, "draw": 777}
    assert idata.posterior.attrs["nested_rhat"] < 1.02


def test_a_restored_fit_that_was_corrected_unasked_is_corrected_again():
    approx = gvi.restore(gvi.sample(model=schools(), random_seed=0), schools())
    tau = approx.sample(4000, random_seed=0).posterior["tau"]
    assert tau.mean() == pytest.approx(exact_tau() @ GRID, abs=0.15 * float(tau.std()))


@pytest.mark.parametrize("call", [gvi.sample, gvi.fit])
def test_a_time_limit_returns_what_there_is(call):
    with pytest.warns(gvi.ConvergenceWarning, match="time limit"):
        found = call(model=schools(), time_limit=1e-6, random_seed=0)
    posterior = (found if call is gvi.sample else found.sample()).posterior
    assert posterior.attrs["findings"] == "time_limit"
    assert np.isfinite(posterior["tau"]).all()


def test_chains_that_are_stopped_are_not_said_never_to_have_run(monkeypatch):
    transition = Chains.transition

    def until_late(chains):
        if chains.transitions == 32:
            raise TimeUp
        return transition(chains)

    monkeypatch.setattr(Chains, "transition", until_late)
    with pytest.warns(gvi.ConvergenceWarning, match="may not have mixed"):
        attrs = gvi.sample(model=schools(), random_seed=0).posterior.attrs
    assert attrs["corrected"] == 1
    assert attrs["checked"] == "none: the chains were stopped at the time limit"


@pytest.mark.parametrize("name", ["sweep", "tune", "loo"])
def test_one_ctrl_c_ends_a_call_of_many_fits(monkeypatch, corrected, name):
    energy, calls = Target.energy, itertools.count()

    def interrupted_once(target, *arguments, **options):
        if next(calls) == 15:
            raise KeyboardInterrupt
        return energy(target, *arguments, **options)

    monkeypatch.setattr(Target, "energy", interrupted_once)
    arguments = {"sweep": ("beta", [1, 1.5]), "tune": ([1, 1.5],), "loo": (corrected,)}[name]
    with pytest.raises(KeyboardInterrupt):
        getattr(gvi, name)(*arguments, model=schools(), **{"folds": 3} if name == "loo" else {})
