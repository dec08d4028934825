"""Losses on whole groups, against fits without the odd groups and models marginalised by hand."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.inference.objective.group_loss import _standardised

BETA, SITES, ODD = gvi.BetaLoss(), 24, [3, 17]
QUIET = {"random_seed": 0, "progressbar": False}


def make_sites(kind, shift=12, seed=0):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(SITES), 8)
    z, x = rng.normal(size=(SITES, 2)), rng.normal(0.5, 1, len(site))
    z[ODD, 0] += shift
    if kind == "binomial":
        return site, x, rng.binomial(20, special.expit(-1 + 0.4 * z[site, 0]))
    slopes = 2 + 0.7 * z[site, 1] * (kind in ("slopes", "apart"))
    return site, x, 1 + z[site, 0] + slopes * x + rng.normal(size=len(site))


def build(kind, is_centred, site, x, y):
    labels, site = np.unique(site, return_inverse=True)
    with pm.Model(coords={"site": [f"s{i}" for i in labels], "term": ["a", "b"]}) as model:

        def effect(name, mu, tau):
            if is_centred:
                return pm.Normal(name, mu, tau, dims="site")
            return mu + tau * pm.Normal(name, dims="site")

        if kind == "slopes":
            mu, spread = pm.Normal("mu", 0, 5, dims="term"), pm.HalfNormal.dist(5)
            root, _, sds = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=spread)
            pm.Deterministic("tau", sds)
            if is_centred:
                both = pm.MvNormal("effect", mu, chol=root, dims=("site", "term"))
            else:
                both = mu + pt.dot(root, pm.Normal("effect", dims=("term", "site"))).T
            mean = both[site, 0] + both[site, 1] * x
        else:
            mean = effect("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5))[site]
        if kind == "binomial":
            pm.Binomial("y", 20, logit_p=mean, observed=y)
            return model
        if kind == "apart":
            mean += effect("slope", pm.Normal("b", 0, 5), pm.HalfNormal("tau_b", 5))[site] * x
        elif kind == "normal":
            mean += pm.Normal("b", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    return model


def moments(idata, names=("mu", "tau")):
    draws = np.hstack([idata.posterior[x].values.reshape(4000, -1) for x in names])
    return draws.mean(axis=0), draws.std(axis=0)


@pytest.mark.parametrize(
    "kind", ["normal", *(pytest.param(x, marks=pytest.mark.slow) for x in ("binomial", "slopes"))]
)
def test_odd_sites_stop_moving_the_population_in_both_forms(kind):
    data = make_sites(kind)
    kept = ~np.isin(data[0], ODD)
    without = build(kind, False, *(x[kept] for x in data))
    mean, sd = moments(gvi.sample(model=without, loss={"effect": BETA}, **QUIET))
    found = []
    for is_centred in (True, False):
        idata = gvi.sample(model=build(kind, is_centred, *data), loss={"effect": BETA}, **QUIET)
        weights = gvi.observation_weights(idata)["effect"]
        assert list(weights["site"][weights < 0.1]) == ["s3", "s17"]
        found.append(moments(idata))
        np.testing.assert_array_less(abs(found[-1][0] - mean), 0.5 * sd)
    np.testing.assert_array_less(abs(found[0][0] - found[1][0]), 0.2 * sd)
    np.testing.assert_allclose(found[0][1], found[1][1], rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "binomial", "slopes"])
def test_clean_sites_cost_little(kind):
    model = build(kind, True, *make_sites(kind, shift=0))
    plain, robust = (gvi.sample(model=model, loss=x, **QUIET) for x in ({}, {"effect": BETA}))
    np.testing.assert_array_less(moments(robust)[1], 1.25 * moments(plain)[1])


@pytest.mark.slow
def test_an_odd_site_keeps_its_own_estimate_beside_odd_rows():
    site, x, y = make_sites("normal")
    y[[0, 50, 100]] += 30
    with pm.Model():
        mean = pm.Normal("effect", 0, 100, shape=SITES)[site] + pm.Normal("b", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
        own = moments(gvi.sample(loss=BETA, **QUIET), ["effect"])[0][ODD]
    model = build("normal", True, site, x, y)
    idata = gvi.sample(model=model, loss={"effect": BETA, "y": BETA}, **QUIET)
    weights = gvi.observation_weights(idata)
    assert list(np.flatnonzero(weights["y"] < 0.1)) == [0, 50, 100]
    assert list(np.flatnonzero(weights["effect"] < 0.1)) == ODD
    np.testing.assert_allclose(moments(idata, ["effect"])[0][ODD], own, atol=0.15)
    again = gvi.restore(idata, model).sample(1000, chains=4, random_seed=0, correct=True)
    np.testing.assert_allclose(moments(again)[0], moments(idata)[0], atol=0.05)


@pytest.mark.slow
def test_separate_effects_of_the_same_sites_share_one_weight():
    model = build("apart", False, *make_sites("apart"))
    idata = gvi.sample(model=model, loss={"effect": BETA, "slope": BETA}, **QUIET)
    weights = gvi.observation_weights(idata)
    assert list(np.flatnonzero(weights["slope"] < 0.1)) == ODD
    np.testing.assert_array_equal(weights["effect"], weights["slope"])


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["auto", 2])
def test_one_row_to_a_group_is_the_model_marginalised_by_hand(weight):
    rng, loss = np.random.default_rng(0), gvi.BetaLoss(1.25, weight)
    se = rng.uniform(0.2, 1, 20)
    y = rng.normal(1, np.hypot(se, 0.8)) + 10 * (np.arange(20) < 2)
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2)
        pm.Normal("y", mu, pt.sqrt(tau**2 + se**2), observed=y)
        exact = gvi.sample(loss=loss, correct=True, **QUIET)
    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2)
        pm.Normal(
            "y", pm.Deterministic("study", mu + tau * pm.Normal("z", shape=20)), se, observed=y
        )
        idata = gvi.sample(loss={"study": loss}, **QUIET)
    (mean, sd), found = moments(exact), moments(idata)
    np.testing.assert_array_less(abs(found[0] - mean), 0.15 * sd)
    np.testing.assert_allclose(found[1], sd, rtol=0.1)
    weights = gvi.observation_weights(idata)["study"]
    np.testing.assert_allclose(weights, gvi.observation_weights(exact)["y"], atol=0.03)
    # Given mu and tau the studies are Normal, the odd ones too, so no funnel is left to cross.
    assert idata.sample_stats["n_steps"].mean() < 4


@pytest.mark.parametrize("k", [1, 2, 5])
def test_eliminating_a_groups_terms_gives_its_normal_density(k):
    rng = np.random.default_rng(k)
    roots, gaps = rng.normal(size=(5, k, k + 1)), rng.normal(size=(5, k))
    covs = roots @ roots.mT
    found = pt.add(*_standardised(pt.constant(covs.T), pt.constant(gaps.T), k))
    logps = [stats.multivariate_normal(cov=x).logpdf(y) for x, y in zip(covs, gaps, strict=True)]
    np.testing.assert_allclose(
        -(found.eval(mode="FAST_COMPILE") + k * np.log(2 * np.pi)) / 2, logps
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("tau", "is learnt"), ("b", "share rows"), ("rate", "not a Normal"), ("pair", "it has 2")],
)
def test_what_has_no_groups_is_refused(name, message):
    rng, site = np.random.default_rng(0), np.arange(20) % 4
    with pm.Model(), pytest.raises(gvi.GVIError, match=f"'{name}'.*no groups.*{message}"):
        tau = pm.HalfNormal("tau")
        mean = rng.normal(size=(20, 5)) @ pm.Normal("b", 0, tau, shape=5)
        mean += (
            pm.Gamma("rate", 2, tau, shape=4)[site] + pm.Normal("pair", 0, tau, shape=2)[site % 2]
        )
        pm.Normal("y", mean, 1, observed=rng.normal(size=20))
        gvi.fit(loss={name: BETA})


@pytest.mark.slow
def test_a_group_of_one_odd_row_under_heavy_tails():
    site, x, y = make_sites("normal", shift=0)
    site, x, y = np.r_[site, SITES], np.r_[x, 0], np.r_[y, 7]
    with pm.Model():
        level = pm.Normal("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), shape=SITES + 1)
        mean = level[site] + pm.Normal("b", 0, 5) * x
        pm.StudentT("y", 4, mu=mean, sigma=pm.HalfNormal("sigma"), observed=y)
        plain, robust = (
            moments(gvi.sample(loss=z, **QUIET), ["b", "mu"]) for z in ({}, {"effect": BETA})
        )
    np.testing.assert_array_less(abs(robust[0] - plain[0]), 0.5 * plain[1])


@pytest.mark.slow
def test_nuts_on_the_gibbs_model_agrees_with_a_loss_on_groups():
    rng, site = np.random.default_rng(0), np.repeat(np.arange(16), 6)
    y = rng.normal((rng.normal(size=16) + 12 * (np.arange(16) < 2))[site])
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 5), shape=16)
        pm.Normal("y", level[site], pm.HalfNormal("sigma", 5), observed=y)
    loss = {"level": gvi.BetaLoss()}
    idata = gvi.sample(model=model, loss=loss, random_seed=0)
    with gvi.gibbs_model(loss, model=model, fit=idata):
        nuts = pm.sample(4000, tune=700, chains=1, random_seed=0, progressbar=False)
    gaps = gvi.compare({"NUTS": nuts, "GVI": idata}).loc["distance", "GVI"]
    assert gaps["mean_shift"] < 0.15 and gaps["sd_ratio"] == pytest.approx(1, abs=0.12)
