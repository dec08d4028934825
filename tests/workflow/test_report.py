"""Prior conflict against closed forms, the report, and the advice of compare and tune."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.mark.parametrize("divergence", [gvi.KL(), gvi.Renyi(0.5)])
def test_prior_conflict_is_the_gap_over_its_sd(divergence):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 0.5), 2.4, observed=7.7)
        pm.Normal("z", pm.Flat("flat"), 1, observed=1.0) if divergence == gvi.KL() else None
        pm.Normal("unseen")
        table = gvi.prior_conflict(gvi.sample(divergence=divergence, **QUIET), model)
    assert table.loc["mu", "data"] == pytest.approx(7.7, rel=0.02)
    assert table.loc["mu", "conflict"] == pytest.approx(7.7 / np.hypot(0.5, 2.4), rel=0.03)
    assert table["conflict"].drop("mu").isna().all()


def test_sensitivity_scales_the_fitted_loss():
    y = np.r_[np.random.default_rng(0).normal(2, 1, 30), 1000]

    def fit(sd, weight):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu", 0, sd), 1, observed=y)
            return model, gvi.sample(4000, loss=gvi.BetaLoss(1.25, weight), **QUIET)

    model, idata = fit(1, 2)
    table, draws = gvi.prior_conflict(idata, model), idata.posterior["mu"]
    for name, other in (("prior", fit(1.2**-0.5, 2)), ("loss", fit(1, 2.4))):
        moved = other[1].posterior["mu"]
        change = np.hypot(
            (moved.mean() - draws.mean()) / draws.std(), np.log(moved.std() / draws.std())
        )
        expected = float(change) * np.log(2) / np.log(1.2)
        assert table.loc["mu", f"{name}_sensitivity"] == pytest.approx(expected, rel=0.2)


def test_the_report_names_rows_as_text():
    y, labels = (
        np.r_[np.random.default_rng(0).normal(5, 1, 29), 50],
        [*map(str, range(29)), "<b>$x$"],
    )
    with pm.Model(coords={"row": labels}) as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), pm.HalfNormal("sigma", 5), observed=y, dims="row")
        idata = gvi.sample(loss=gvi.BetaLoss(), **QUIET)
    page = gvi.report(idata, model)
    row = page.discounted.iloc[0]
    assert (row["label"], row["observed"]) == ("<b>$x$", 50)
    assert row["expected"] == pytest.approx(page.estimates.loc["mu", "mean"], abs=0.1)
    assert "conflict for mu." in str(page)
    assert list(page.calibration.index) == ["mu", "sigma"]
    assert "&lt;b&gt;$x$" in page.to_html()
    assert "<b>" not in page.to_html()
    assert gvi.report(idata).discounted["observed"][0] == 50


@pytest.mark.parametrize("outliers", [pytest.param(0, marks=pytest.mark.slow), 10])
def test_the_rank_does_not_flatter_a_robust_fit(outliers):
    y = np.random.default_rng(0).standard_t(30, 1000) + 30 * (np.arange(1000) < outliers)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 10), observed=y)
        ranks = gvi.compare(gvi.sweep("beta", [1, 2], **QUIET)).loc["score"].loc["rank"]
    assert ranks.idxmin() == (2 if outliers else 1)


@pytest.mark.slow
def test_tune_sees_flipped_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = (rng.random(600) < special.expit(X @ [4, -3, 2])) ^ (rng.random(600) < 0.08)
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Normal("b", 0, 5, shape=3), observed=y)
        assert gvi.tune([1, 1.1, 1.5, 2], **QUIET).beta >= 1.5


def test_tune_says_when_the_data_cannot_decide():
    with pm.Model(), pytest.warns(UserWarning, match="cannot decide"):
        pm.Bernoulli("y", logit_p=pm.Normal("b"), observed=[0, 1, 1, 0, 1] * 4)
        gvi.tune([1, 1.5], **QUIET)


def test_conflict_follows_the_tails_and_the_ties_of_a_prior():
    with pm.Model():
        pm.Normal("y", pm.Cauchy("heavy", 0, 1), 0.1, observed=6.0)
        cuts = pm.Normal(
            "cuts", 0, 0.2, transform=pm.distributions.transforms.ordered, initval=[-1, 1], shape=2
        )
        pm.Normal("z", cuts, 0.2, observed=[-3.0, 3.0])
        conflict = gvi.prior_conflict(gvi.sample(**QUIET))["conflict"]
    assert conflict["heavy"] == pytest.approx(stats.norm.ppf(stats.cauchy.cdf(6)), abs=0.08)
    assert conflict["cuts[0]"] < -3


@pytest.mark.parametrize(
    "divergence",
    [gvi.KL(), pytest.param(gvi.Doubt(), marks=pytest.mark.slow), {"p": gvi.Renyi(0.5)}],
)
@pytest.mark.filterwarnings("ignore:The fullrank family fits")  # Twelve rows leave sigma skewed.
def test_the_data_alone_give_the_maximum_likelihood_estimate(divergence):
    y = np.random.default_rng(0).normal(3, 2, 12)
    with pm.Model():
        pm.Binomial("hits", 10, pm.Beta("p", 30, 10), observed=3)
        pm.Normal("y", pm.Normal("mu", 0, 1), pm.HalfNormal("sigma", 1000), observed=y)
        table = gvi.prior_conflict(gvi.sample(divergence=divergence, **QUIET))
    assert table["data"].tolist() == pytest.approx([0.3, y.mean(), y.std()], rel=0.01)
    assert abs(table.loc["sigma", "conflict"]) < 0.1


def test_a_uniform_prior_that_counts_twice_changes_nothing():
    with pm.Model():
        pm.Binomial("y", 10, pm.Uniform("p"), observed=0)
        assert gvi.prior_conflict(gvi.sample(**QUIET))["prior_sensitivity"].item() < 1e-6


def test_the_verdict_names_a_conflict_by_its_label_and_says_what_it_did_not_see():
    with pm.Model(coords={"day": ["Mon", "Tue", "Wed"]}) as model:
        week = pm.ZeroSumNormal("week", 0.2, dims="day")
        pm.Normal("y", week, 0.1, observed=[[-1, 2, -1]] * 5)
    idata = gvi.sample(model=model, **QUIET)
    page = gvi.report(idata, model)
    assert page.verdict[0].startswith("Do not trust") and "'week[Tue]'" in page.verdict[1]
    assert page.prior_conflict["data"].tolist() == pytest.approx([-1, 2, -1], abs=0.01)
    assert "does not tell whether the priors conflict" in gvi.report(idata).verdict[-1]


def test_the_page_stands_alone_and_shows_what_discounting_changed():
    y = np.r_[np.random.default_rng(0).normal(5, 1, 39), 500]
    with pm.Model(coords={"day": pd.date_range("2024-01-01", periods=40)}) as model:
        pm.Normal("y", pm.Normal("mu", 0, 100), pm.HalfNormal("s", 100), observed=y, dims="day")
    page = gvi.report(gvi.sample(model=model, loss=gvi.BetaLoss(), **QUIET), model)
    assert page.undiscounted.loc["mu", "mean"] == pytest.approx(y.mean(), abs=1.5)
    text = re.sub(r'src="data:[^"]*"', "", page.to_html())
    assert text.startswith("<!DOCTYPE html>") and text.count("<img") == 3
    assert ">2024-02-09<" in text and not re.search(r"\de-\d|src=|href=", text)
