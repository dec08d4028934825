"""Bambi models at their defaults, against Bambi's own fit by NUTS."""

import bambi
import numpy as np
import pandas as pd
import pytest
from scipy import special

import pymc_gvi as gvi

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture(scope="module")
def frame():
    rng, site = np.random.default_rng(0), np.arange(240) % 12
    x = rng.uniform(3, 7, 240)
    eta = 0.8 * (x - 5) + rng.normal(0, 0.7, 12)[site]
    grade = np.digitize(eta + rng.logistic(size=240), [-1, 1])
    columns = {
        "y": 10 + eta + rng.normal(0, 0.1 * x),
        "hits": rng.binomial(10, special.expit(eta)),
        "count": rng.poisson(np.exp(1 + eta / 2)),
        "grade": pd.Categorical.from_codes(grade, ["low", "mid", "high"], ordered=True),
    }
    return pd.DataFrame(columns | {"x": x, "n": 10, "site": [f"s{i:02}" for i in site]})


MODELS = {
    "gaussian": ("y ~ x + (1 | site)", "gaussian"),
    "binomial": ("p(hits, n) ~ x", "binomial"),
    "count": ("count ~ x + site", "poisson"),
    "ordinal": ("grade ~ x", "cumulative"),
    "spline": ("y ~ bs(x, df=4)", "gaussian"),
    "distributional": (bambi.Formula("y ~ x", "sigma ~ x"), "gaussian"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize("kind", MODELS)
def test_the_draws_are_those_of_bambis_own_fit(frame, kind):
    model = bambi.Model(MODELS[kind][0], frame, family=MODELS[kind][1])
    ours = gvi.sample(3000, model=model, **QUIET)
    theirs = model.fit(3000, chains=2, cores=1, **QUIET)
    assert {n: x.dims for n, x in ours.posterior.items()} == {
        n: x.dims for n, x in theirs.posterior.items()
    }
    table = gvi.compare({"NUTS": theirs, "GVI": ours}, model, random_seed=0)
    assert table.loc[("distance", "mean_shift"), "GVI"] < 0.2
    assert table.loc[("distance", "sd_ratio"), "GVI"] == pytest.approx(1, abs=0.15)
    assert np.ptp(table.loc[("score", "elpd")].to_numpy()) < 1


def test_predictions_and_the_workflow_use_the_raw_intercept(frame):
    model = bambi.Model("y ~ x", frame)
    idata, new = gvi.sample(model=model, **QUIET), pd.DataFrame({"x": [0.0, 5.0]})
    line = np.polyval(np.polyfit(frame.x, frame.y, 1), new.x)
    for fit in (idata, gvi.restore(idata, model).sample(4000, random_seed=0)):
        found = model.predict(fit, data=new, inplace=False).posterior["mu"]
        np.testing.assert_allclose(found.mean(("chain", "draw")), line, atol=0.03)
    fitted = gvi.predict(idata, model, random_seed=0).predictions["y"]
    assert float(fitted.mean()) == pytest.approx(frame.y.mean(), abs=0.01)
    with pytest.warns(UserWarning, match="Pass the bambi.Model itself"):
        gvi.sample(model=model.backend.model, **QUIET)
    with pytest.raises(gvi.GVIError, match=r"Pass the bambi\.Model itself"):
        gvi.predict(idata, model.backend.model)


@pytest.mark.slow
def test_a_group_term_takes_a_robust_loss(frame):
    model = bambi.Model("y ~ x + (1 | site)", frame.assign(y=frame.y + 15 * (frame.site == "s03")))
    idata = gvi.sample(model=model, loss={"1|site": gvi.BetaLoss()}, **QUIET)
    assert idata.posterior["1|site_sigma"].median() < 1.2
    assert list(gvi.report(idata, model).discounted.query("weight < 0.01")["label"]) == ["s03"]
    assert np.isfinite(gvi.loo(idata, model).elpd)
    slopes = bambi.interpret.slopes(model, idata, "x", conditional={"site": ["s00"]})
    assert getattr(slopes, "summary", slopes)["estimate"].item() == pytest.approx(0.8, abs=0.1)


@pytest.mark.slow
def test_sparse_designs_and_tuning(frame, monkeypatch):
    dense = gvi.sample(model=bambi.Model("y ~ x + (1 | site)", frame), **QUIET)
    monkeypatch.setattr(bambi.config, "SPARSE_DOT", True)
    sparse = gvi.sample(model=bambi.Model("y ~ x + (1 | site)", frame), **QUIET)
    assert gvi.compare({"a": dense, "b": sparse}).loc[("distance", "mean_shift"), "b"] < 0.15
    model = bambi.Model("y ~ x", frame.assign(y=frame.y + 30 * (frame.index < 10)))
    assert gvi.tune([1, 1.25], model=model, **QUIET).beta > 1
