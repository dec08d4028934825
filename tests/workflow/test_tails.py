"""Tail probabilities and predictions that follow the likelihood."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.workflow.folds import split

RNG = np.random.default_rng(0)
LIKELIHOODS = {
    "Student t": (lambda a, **y: pm.StudentT("y", nu=3, mu=a, sigma=1, **y), stats.t(3), [-30, 20]),
    "LogNormal": (lambda a, **y: pm.LogNormal("y", a, 1, **y), stats.lognorm(1), [1e-4, 300]),
    "Poisson": (
        lambda a, **y: pm.Poisson("y", 200 * pt.exp(a), **y),
        stats.poisson(200),
        [130, 280],
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_tails_are_uniform_on_clean_rows_and_right_far_out(sample, name):
    likelihood, oracle, far = LIKELIHOODS[name]
    old, new = oracle.rvs((2, 2000), random_state=0)
    with pm.Model() as model:
        likelihood(pm.Normal("a"), observed=old)
    found = gvi.anomalies(sample(model, 100), model, {"y": np.r_[far, new]})["tail_probability"]
    assert stats.kstest(found[2:], "uniform").statistic < 0.05
    assert_allclose(
        np.log(found[:2]), np.log([2 * oracle.cdf(far[0]), 2 * oracle.sf(far[1])]), atol=0.4
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_binomial_of_bambi_takes_the_trials_of_its_new_rows(sample):
    model = bambi.Model(
        "p(y, n) ~ 1", pd.DataFrame({"y": [3000, 3000], "n": 10_000}), family="binomial"
    )
    found = gvi.anomalies(sample(model), model, pd.DataFrame({"y": [9, 2], "n": [10, 20]}))
    expected = (
        2 * stats.binom.sf(9, 10, 0.3) + stats.binom.pmf(9, 10, 0.3),
        stats.binom.cdf([1, 2], 20, 0.3).sum(),
    )
    assert_allclose(found["tail_probability"], expected, rtol=0.05)


def test_columns_of_new_responses_are_matched_by_name(sample):
    Y = pd.DataFrame(RNG.normal([10, 50], 1, (30, 2)), columns=["north", "east"])
    with pm.Model(coords={"day": Y.index, "shop": Y.columns}) as model:
        pm.Normal("y", pm.Normal("level", 0, 99, dims="shop"), 1, observed=Y, dims=("day", "shop"))
    new = pd.DataFrame({"east": [50.0], "north": [10.0]}, [30])
    found = gvi.anomalies(sample(model), model, {"y": new}, {"day": [30]})
    assert found["observed"].tolist() == [10, 50] and found["tail_probability"].min() > 0.5


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_series_with_a_missing_week_is_forecast(sample):
    y = pd.Series(RNG.normal(size=12).cumsum()).where(np.arange(12) != 5)
    with pm.Model(coords={"week": y.index}) as model:
        level = pm.GaussianRandomWalk("level", 0, 1, init_dist=pm.Normal.dist(0, 5), dims="week")
        pm.Normal("y", level, 0.5, observed=y.to_numpy(), dims="week")
    found = gvi.predict(sample(model), model, coords={"week": [12, 13]}, random_seed=0).predictions[
        "y"
    ]
    cov, seen = 25 + np.minimum.outer(*[np.arange(14)] * 2) + 0.25 * np.eye(14), y.dropna().index
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, 12:])
    assert_allclose(found.mean(("chain", "draw")), y.dropna() @ gain, atol=0.1)
    assert_allclose(
        found.var(("chain", "draw")), np.diag(cov[12:, 12:] - cov[12:, seen] @ gain), rtol=0.1
    )


def test_outliers_that_are_put_back_stay_within_the_new_trials(sample):
    with pm.Model() as model:
        n = pm.Data("n", np.full(20, 150))
        y = np.r_[RNG.binomial(150, 0.2, 18), 120, 120]
        pm.Binomial("y", n, pm.Beta("p", 1, 1), observed=y, shape=n.shape)
    idata = sample(model, loss=gvi.BetaLoss(1.25))
    new = gvi.predict(idata, model, {"n": [20]}, include_outliers=True, random_seed=0).predictions[
        "y"
    ]
    assert new.max() == 16 and (new == 16).mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("likelihood", [pm.Poisson, pm.Bernoulli])
def test_a_parameter_out_of_range_gives_no_prediction(sample, likelihood):
    with pm.Model() as model:
        x = pm.Data("x", np.ones(20), dims="row")
        likelihood("y", pm.Beta("p", 2, 2) * x, observed=np.arange(20) % 2, dims="row")
    with pytest.raises(gvi.GVIError, match="'y' are out of range"):
        gvi.predict(sample(model), model, {"x": [-1.0]})


def test_a_factory_gives_a_band_for_its_mean(sample):
    x = RNG.normal(size=30)
    y, prior = x + RNG.normal(size=30), {"sigma": 1, "mean": 0, "cov": 4}
    model = gvi.models.linear_regression(x, y, **prior)
    idata = sample(model)
    assert "mu" not in idata.posterior
    mu = gvi.predict(idata, model, {"X": [[2.0]]}, var_names="mu").predictions["mu"]
    variance = 1 / (x @ x + 1 / 4)
    assert [mu.mean(), mu.std()] == pytest.approx(
        [2 * variance * x @ y, 2 * variance**0.5], rel=0.05
    )


def test_the_furthest_rows_of_a_mixture_have_a_tail(sample):
    with pm.Model() as model:
        y = stats.poisson(5).rvs(150, random_state=0) * (np.arange(150) % 3 > 0)
        pm.ZeroInflatedPoisson("y", pm.Beta("p", 1, 1), pm.HalfNormal("m", 9), observed=y)
    found = gvi.anomalies(sample(model), model, {"y": [50, 1000]})
    assert (found["tail_probability"] < 1e-12).all()


def test_bambi_rows_of_a_new_group_are_scored_and_a_scaled_response_is_refused(sample):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"y": rng.normal(size=60), "g": list("abcdef") * 10})
    new = pd.DataFrame({"y": [0.0, 20], "g": "z"})
    model, scaled = bambi.Model("y ~ (1|g)", rows), bambi.Model("scale(y) ~ 1", rows)
    usual, odd = gvi.anomalies(sample(model), model, new)["tail_probability"]
    assert usual > 0.5 and odd < 1e-6
    with pytest.raises(gvi.GVIError, match="combines its rows"):
        gvi.anomalies(sample(scaled), scaled, new)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_an_observed_series_goes_on_from_its_imputed_end(sample):
    y = np.where(np.arange(10) % 5 == 4, np.nan, np.arange(10.0))
    with pm.Model(coords={"t": range(10)}) as model:
        pm.GaussianRandomWalk("y", 1, 0.1, init_dist=pm.Normal.dist(), observed=y, dims="t")
    found = gvi.predict(sample(model), model, coords={"t": [10, 11]}, random_seed=0).predictions
    assert_allclose(found["y"].mean(("chain", "draw")), [10, 11], atol=0.03)
    assert_allclose(found["y"].std(("chain", "draw")), 0.1 * np.sqrt([2, 3]), rtol=0.1)


@pytest.mark.parametrize("form", ["%d-%m-%Y", "%d/%m/%y", "%b %d, %Y"])
def test_the_future_is_read_from_dates_in_text(form):
    order = np.random.default_rng(0).permutation(24)
    text = pd.date_range("2020-01-15", periods=24, freq="30D").strftime(form)[order]
    with pm.Model(coords={"t": text}) as model:
        pm.Normal("y", pm.Normal("m"), observed=np.zeros(24), dims="t")
    for folds in (None, text):
        found = split(ModelGraph(model), ["y"], folds, True, None).pieces["y"].folds
        assert ((found < 0) == (order < 12)).all()


def scored(likelihood, fitted, new):
    """Score new values under a likelihood whose parameters are all but known."""
    with pm.Model() as model:
        likelihood(pm.Normal("shift", 0, 1e-4), np.array(fitted))
    idata = gvi.sample(model=model, random_seed=0, progressbar=False)
    return gvi.anomalies(idata, model, {"y": new})


def test_a_class_is_as_odd_as_it_is_rare():
    def classes(shift, y):
        pm.Categorical("y", logit_p=np.log([0.6, 0.01, 0.39]) + shift, observed=y)

    table = scored(classes, [0, 2], [0, 1, 2])
    np.testing.assert_allclose(table["tail_probability"], [1, 0.01, 0.4], rtol=1e-3)


def test_an_angle_is_odd_by_its_way_round_the_circle():
    table = scored(lambda x, y: pm.VonMises("y", 3.1 + x, 20, observed=y), [3, 3], [-3.0, 0.0])
    expected = 2 * stats.vonmises(20).sf(2 * np.pi - 6.1)
    assert table["tail_probability"].iloc[0] == pytest.approx(expected, abs=0.03)
    assert table["tail_probability"].iloc[1] < 1e-9
    np.testing.assert_allclose(table["expected"], 3.1, atol=0.02)


def test_a_heavy_tail_with_no_distribution_function_comes_from_the_density():
    def student(shift, y):
        pm.CustomDist(
            "y",
            shift,
            logp=lambda y, mu: pm.logp(pm.StudentT.dist(2, mu=mu), y),
            random=lambda mu, rng, size: mu + rng.standard_t(2, size),
            observed=y,
        )

    values = np.array([-300.0, 30.0, 1e4])
    found = scored(student, [0.0, 1.0], values)["tail_probability"]
    np.testing.assert_allclose(found, 2 * stats.t(2).sf(np.abs(values)), rtol=1e-3)
