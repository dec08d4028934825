"""What a reader who did not make the fit sees of it."""

import tracemalloc

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_gvi as gvi
from pymc_gvi.compat import from_arviz, to_arviz
from pymc_gvi.workflow.comparison import _ranks
from pymc_gvi.workflow.scores import Tally


def test_a_report_opens_with_the_model_and_names_rows_with_their_group(robust, sites):
    page = gvi.report(robust, sites, var_names=["slope", "level"], title="<Sites>", prob=0.5)
    opening = str(page).split("Verdict")[0]
    assert (
        opening.startswith("<Sites>")
        and "120 rows of y" in opening
        and "grand ~ Normal(0, 5)" in opening
    )
    assert "<h1>&lt;Sites&gt;</h1>" in page.to_html()
    assert set(page.estimates.index.str[:5]) == {"slope", "level"}
    assert_allclose(
        page.estimates.loc["slope", ["25%", "75%"]],
        np.quantile(robust.posterior["slope"], [0.25, 0.75]),
    )
    row = page.discounted.set_index("label").loc["r20"]
    assert (row["site"], row["x"]) == ("east", sites["x"].get_value()[20])


def test_the_largest_change_comes_first_and_rounding_follows_the_sd(sample):
    y = 100.4 + 0.01 * (np.random.default_rng(0).normal(size=400) + 9 * (np.arange(400) == 399))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("level", 100, 1, shape=40).repeat(10), 0.01, observed=y)
    page = gvi.report(sample(model, loss=gvi.BetaLoss(1.25)), model)
    first = str(page).split("shift in sds")[1].split()
    assert first[:2] == ["level[39]", f"{page.estimates['mean'].iloc[39]:.4f}"]


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_report_reads_the_draws_of_another_method(foreign, is_stuck):
    rng = np.random.default_rng(0)
    y = rng.normal(3, 1, 50)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 0.5), 1, observed=y)
    draws = rng.normal(y.sum() / 54, 54**-0.5, (4, 1000)) + is_stuck * np.arange(4)[:, None] / 10
    idata = foreign(posterior={"mu": draws}, sample_stats={"diverging": np.zeros((4, 1000), bool)})
    idata = to_arviz(from_arviz(idata) | {"observed_data": xr.Dataset({"y": ("y_dim_0", y)})})
    page = gvi.report(idata, model)
    assert ("not_mixed" in page.findings["kind"].tolist()) == is_stuck
    assert page.prior_conflict["conflict"].item() == pytest.approx(y.mean() / 0.27**0.5, rel=0.06)
    assert gvi.prior_conflict(idata, model).equals(page.prior_conflict)


@pytest.mark.slow
@pytest.mark.parametrize("door", [gvi.loo, gvi.report])
def test_a_deterministic_of_each_row_is_not_copied(sample, door):
    x, noise = np.random.default_rng(0).normal(size=(2, 12_000))
    with pm.Model() as model:
        mean = pm.Deterministic("mean", pm.Normal("b") * x)
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=x + noise + 15 * (np.arange(12_000) < 50))
    idata = sample(model, loss=gvi.BetaLoss(1.25))
    tracemalloc.start()
    door(idata, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * idata.posterior["mean"].nbytes


def test_a_robust_fit_needs_its_margin_over_every_plain_one():
    noise = np.tile([1.0, -1], 50)
    rows = {0: 0 * noise, 1: noise + 0.01, 2: 0 * noise + 5}
    assert _ranks(rows, [0, 2], Tally(np.ones(100))).tolist() == [1, 2, 0]


def test_model_probabilities_leave_a_robust_fit_empty(sample):
    y, models = np.array([0.5, 1.1, 0.2, 0.9]), {}
    for name, sd in {"robust": 1, "narrow": 0.3, "wide": 5}.items():
        with pm.Model() as models[name]:
            pm.Normal("y", pm.Normal("mu", 0, sd), 1, observed=y)
    fits = {
        k: sample(m, loss=gvi.BetaLoss(1.1) if k == "robust" else gvi.LogLoss())
        for k, m in models.items()
    }
    found = (
        gvi.compare(fits, models, evidence=True, random_seed=0).loc["evidence"].loc["probability"]
    )
    logs = [stats.multivariate_normal(cov=np.eye(4) + sd**2).logpdf(y) for sd in (0.3, 5)]
    assert_allclose(found, [np.nan, *special.softmax(logs)], atol=0.01)


@pytest.mark.slow
def test_the_intercept_and_the_slope_of_a_balanced_design_share_a_weight(sample):
    rng, time, who = np.random.default_rng(0), np.tile([-3, -1, 1, 3], 20), np.arange(80) // 4
    y = rng.normal(size=20)[who] + (rng.normal(0, 0.3, 20) + 4 * (np.arange(20) == 7))[who] * time
    rows = pd.DataFrame({"y": y + rng.normal(0, 0.5, 80), "time": time, "who": who})
    model = bambi.Model("y ~ time + (time | who)", rows)
    idata = sample(model, loss=dict.fromkeys(["1|who", "time|who"], gvi.BetaLoss(1.25)))
    weights = gvi.observation_weights(idata)
    assert_allclose(weights["1|who"], weights["time|who"])
    assert weights["1|who"][7] < 0.05


def test_each_variable_has_axes_of_its_own(robust):
    top = gvi.plots.forest(robust, ["slope", "level"])
    labels = [[x.get_text() for x in ax.get_yticklabels()] for ax in top.figure.axes]
    assert labels[0] == ["slope"] and labels[1][:2] == ["level[north]", "level[south]"]


def test_a_poor_and_noisy_fit_does_not_drag_a_clear_winner_down():
    noise = np.tile([-25.0, 25], 50)
    rows = {0: np.full(100, -1.0), 1: np.full(100, -1.5), 2: noise - 4}
    assert _ranks(rows, [1, 2], Tally(np.ones(100))).tolist() == [0, 1, 2]
