"""Two laws, in every function that takes a fit.

A frequency table equals its rows written out, and a weight of 0 equals dropping the row.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.estimators import GVIClassifier, GVIRegressor

QUIET = {"random_seed": 0, "progressbar": False}
slow = pytest.mark.slow


def normal(x, y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", x, dims="row")
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y, dims="row")
    return model


def counts(x, y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 2) * pm.Data("x", x, dims="row")
        pm.Poisson("y", pm.math.exp(mean), observed=y, dims="row")
    return model


def table(build, seed, law):
    """Return lines with weights, of which a few are outliers. Those of weight 0 are nonsense."""
    rng = np.random.default_rng(seed)
    size = 60 if law == "repeats" else 150
    x = rng.normal(size=size)
    y = rng.normal(1 + 2 * x) if build is normal else rng.poisson(np.exp(2 + 0.5 * x))
    y[:4] += 60
    weights = rng.integers(0, 5 if law == "repeats" else 2, size)
    weights[:2] = 1
    x[weights == 0], y[weights == 0] = -99, 9999
    return x, y, weights


class Pair:
    """A weighted fit, and the same rows written out."""

    def __init__(self, build, seed, law):
        x, y, self.weights = table(build, seed, law)
        self.rows = np.arange(len(y)).repeat(self.weights)
        self.models = build(x, y), build(x[self.rows], y[self.rows])
        self.choices = {"sample_weight": self.weights}, {}
        self.fits = [
            gvi.sample(model=model, loss=gvi.BetaLoss(), **choices, **QUIET)
            for model, choices in zip(self.models, self.choices, strict=True)
        ]

    def both(self, function, **options):
        return [function(*x, **options) for x in zip(self.fits, self.models, strict=True)]


CASES = [pytest.param((normal, 0, "repeats"), id="normal-0-repeats")]
CASES += [
    pytest.param((build, seed, law), id=f"{build.__name__}-{seed}-{law}", marks=slow)
    for build, seed, law in [(normal, 1, "zeros"), (counts, 2, "repeats"), (counts, 3, "zeros")]
]
pytestmark = pytest.mark.filterwarnings("ignore:The intervals are too narrow")


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    return Pair(*request.param)


def assert_alike(one, other):
    gaps = gvi.compare({"one": one, "other": other}).loc["distance", "other"]
    assert gaps["mean_shift"] < 0.12 and gaps["sd_ratio"] == pytest.approx(1, abs=0.08)


def test_the_draws_and_findings_are_the_same(pair):
    assert_alike(*pair.fits)
    assert len({x.posterior.attrs["findings"] for x in pair.fits}) == 1
    ours, theirs = (gvi.observation_weights(x)["y"].to_numpy() for x in pair.fits)
    assert_allclose(ours[pair.rows], theirs, atol=0.03)
    assert np.isnan(ours[pair.weights == 0]).all()


def test_the_scores_are_the_same(pair):
    ours, theirs = pair.both(gvi.loo, random_seed=0)
    assert ours.n_data_points == theirs.n_data_points == len(pair.rows)
    for name in ("elpd", "se", "robust_elpd", "robust_se", "proper_elpd", "proper_se"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=0.02)
    assert float(ours.elpd_i.sum()) == pytest.approx(ours.elpd)


@slow
@pytest.mark.parametrize("kind", ["random", "groups", "future"])
def test_the_folds_are_the_same(pair, kind):
    labels = np.arange(len(pair.weights)) // 10
    found = []
    for fit, model, rows in zip(pair.fits, pair.models, (slice(None), pair.rows), strict=True):
        folds = 5 if kind == "random" else labels[rows]
        found.append(gvi.loo(fit, model, folds=folds, future=kind == "future", random_seed=0))
    # Random folds differ between the two, by about a nat for each parameter.
    assert found[0].proper_elpd == pytest.approx(
        found[1].proper_elpd, abs=3 if kind == "random" else 1
    )
    assert found[0].proper_se == pytest.approx(found[1].proper_se, rel=0.1)


def test_one_draw_of_a_line_has_the_influence_of_its_row(pair):
    ours, theirs = (x["y"].to_numpy() for x in pair.both(gvi.influence, random_seed=0))
    assert_allclose(ours[pair.rows], theirs, atol=0.04)


def test_the_report_is_the_same(pair):
    ours, theirs = pair.both(gvi.report)
    listed = ours.discounted["label"].astype(int)
    assert pair.weights[listed].sum() == len(theirs.discounted) > 0 and pair.weights[listed].all()
    assert_allclose(ours.calibration, theirs.calibration, rtol=0.1)
    assert_allclose(ours.prior_conflict["conflict"], theirs.prior_conflict["conflict"], atol=0.1)


def test_outliers_come_back_as_often(pair):
    options = {"data": {"x": np.zeros(50)}, "include_outliers": True, "random_seed": 0}
    shares = [float((x.predictions["y"] > 30).mean()) for x in pair.both(gvi.predict, **options)]
    assert shares[0] == pytest.approx(shares[1], abs=0.005) and shares[0] > 0.01


@slow
def test_tuning_is_the_same(pair):
    ours, theirs = (
        gvi.tune([1.1, 1.25, 1.5], model=model, **choices, **QUIET).table
        for model, choices in zip(pair.models, pair.choices, strict=True)
    )
    assert_allclose(ours["variance"], theirs["variance"], rtol=0.1)
    assert_allclose(ours["score"], theirs["score"], atol=1)


@slow
def test_the_evidence_and_the_gibbs_model_are_the_same(pair):
    fits = [
        gvi.sample(model=m, **x, **QUIET) for m, x in zip(pair.models, pair.choices, strict=True)
    ]
    logs = [gvi.evidence(*x).log for x in zip(fits, pair.models, strict=True)]
    assert logs[0] == pytest.approx(logs[1], abs=0.1)
    gibbs = [
        gvi.gibbs_model(gvi.LogLoss(), model=m, fit=x)
        for x, m in zip(fits, pair.models, strict=True)
    ]
    point = gibbs[0].initial_point()
    assert_allclose(*(x.compile_logp(mode="FAST_COMPILE")(point) for x in gibbs))


@pytest.mark.parametrize("kind", [GVIRegressor, pytest.param(GVIClassifier, marks=slow)])
def test_the_estimators_are_the_same(kind):
    x, y, weights = table(normal, 4, "repeats")
    frame = pd.DataFrame({"x": x, "kind": np.where(weights == 0, "unseen", "usual")})
    y = y if kind is GVIRegressor else np.where(weights == 0, 2, y > 1)
    rows = np.arange(len(y)).repeat(weights)
    ours = kind(random_state=0).fit(frame, y, sample_weight=weights)
    theirs = kind(random_state=0).fit(frame.iloc[rows].reset_index(drop=True), y[rows])
    assert_alike(ours.idata_, theirs.idata_)
    assert_allclose(ours.row_weights_[rows], theirs.row_weights_, atol=0.03)


def test_compare_ranks_a_frequency_table_by_its_rows():
    values, weights = np.unique(np.random.default_rng(0).poisson(4, 1000), return_counts=True)
    models = {}
    for name, shape in (("right", 1e4), ("too wide", 2)):
        with pm.Model() as models[name]:
            pm.NegativeBinomial("y", pm.Gamma("mu", 2, 0.5), shape, observed=values)
    fits = {n: gvi.sample(model=x, sample_weight=weights, **QUIET) for n, x in models.items()}
    scores = gvi.compare(fits, models, random_seed=0).loc["score"]
    assert scores.loc["rank", "right"] == 0
    assert scores.loc["elpd", "right"] == pytest.approx(
        weights @ stats.poisson.logpmf(values, 4), abs=3
    )


def test_fits_with_other_weights_are_not_ranked():
    x, y, weights = table(normal, 0, "zeros")
    model = normal(x, y)
    fits = {n: gvi.sample(model=model, sample_weight=n * weights, **QUIET) for n in (1, 2)}
    with pytest.warns(UserWarning, match="not ranked"):
        assert gvi.compare(fits, model).loc["score"].loc["rank"].isna().all()
