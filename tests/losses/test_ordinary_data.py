"""A robust fit does no harm on clean data, and counts each row as the likelihood says."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pymc_gvi as gvi
from pymc_gvi.estimators import GVIClassifier
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.losses.integrals import density_and_integral

pytestmark = pytest.mark.filterwarnings("error::pymc_gvi.ConvergenceWarning", "error:overflow")
QUIET = {"random_seed": 0, "progressbar": False}
slow = pytest.mark.slow


def robust(loss=None, **choices):
    return gvi.sample(loss=loss or gvi.BetaLoss(), **choices, **QUIET).posterior


def moments(draws):
    return draws.values.mean((0, 1)), draws.values.std((0, 1))


@pytest.mark.parametrize("loss", [gvi.BetaLoss(), pytest.param(gvi.GammaLoss(1.5), marks=slow)])
def test_groups_of_unlike_noise_each_get_their_own_standard_error(loss):
    sds, group = np.array([0.01, 1, 100]), np.arange(150) % 3
    y = np.random.default_rng(0).normal(0, sds[group])
    with pm.Model():
        pm.Normal(
            "y", pm.Normal("m", 0, 10 * sds)[group], pm.HalfNormal("s", 5 * sds)[group], observed=y
        )
        found = moments(robust(loss, calibrate=False)["m"])[1]
    assert_allclose(found, 1.1 * stats.sem(y.reshape(-1, 3)), rtol=0.2)


def test_small_and_large_counts_each_get_their_own_standard_error():
    y = np.random.default_rng(0).poisson([5, 50_000], (40, 2))
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Normal("m", 5, 5, shape=2)), observed=y)
        assert_allclose(moments(robust(calibrate=False)["m"])[1], y.sum(axis=0) ** -0.5, rtol=0.2)


def test_a_level_with_one_row_does_not_wander_in_its_prior():
    level = 1 * (np.arange(60) == 0)
    y = np.random.default_rng(0).normal(8 * level)
    with pm.Model():
        pm.Normal("y", pm.Normal("m", 0, 100, shape=2)[level], 1, observed=y)
        ends = np.quantile(robust()["m"][..., 1], [0.025, 0.975])
    assert_allclose(ends, y[0] + np.array([-1.96, 1.96]), atol=0.5)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=slow) for x in (1, 2, 3))])
def test_one_outlier_does_not_take_a_level_in_which_it_is_outnumbered(seed):
    rng, level = np.random.default_rng(seed), np.repeat(np.arange(4), [40, 30, 12, 6])
    y = rng.normal(np.array([10, -10, 0, 5])[level], 0.5) + 50 * np.isin(np.arange(88), [75, 85])
    with pm.Model():
        pm.Normal("y", pm.Normal("m", 0, 50, shape=4)[level], pm.HalfNormal("s", 10), observed=y)
        assert_allclose(moments(robust()["m"])[0], [10, -10, 0, 5], atol=0.7)


def test_many_coefficients_for_the_labels_are_not_inflated():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200, 30))
    labels = X @ rng.normal(0, 0.4, 30) > rng.logistic(size=200)
    found, plain = (GVIClassifier(x, random_state=0).fit(X, labels).coef_ for x in (1.5, 1))
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(plain), rel=0.15)


def test_right_labels_of_a_rare_class_keep_their_weight():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(4000, 2))
    labels = rng.random(4000) < special.expit(-5 + X @ [1.5, 1])
    weights = GVIClassifier(random_state=0).fit(X, labels).row_weights_
    assert np.mean(weights[labels] < 0.3) < 0.1


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda s: pm.Gamma.dist(0.3, 1 / s), stats.gamma(0.3, scale=2)),
        (lambda s: pm.InverseGamma.dist(3, s), stats.invgamma(3, scale=2)),
        (lambda s: pm.Weibull.dist(0.6, s), stats.weibull_min(0.6, scale=2)),
        (lambda s: pm.Exponential.dist(1 / s), stats.expon(scale=2)),
        (lambda s: pm.LogNormal.dist(1, s), stats.lognorm(2, scale=np.e)),
        (lambda s: pm.HalfNormal.dist(s), stats.halfnorm(scale=2)),
        (lambda s: pm.HalfCauchy.dist(s), stats.halfcauchy(scale=2)),
        (lambda s: pm.Beta.dist(0.4, s), stats.beta(0.4, 2)),
    ],
)
def test_the_integral_on_the_log_or_logit_scale_matches_scipy(make, exact):
    y, is_share = np.array([0.2, 0.7]), exact.support()[1] == 1
    with pm.Model() as model:
        model.register_rv(make(pm.HalfFlat("s", initval=2.0) * np.ones(2)), "y", observed=y)
    observation = ModelGraph(model).observations["y"]
    logp, total = observation.evaluate(density_and_integral(observation, pt.constant(1.5), True))

    def density(x):
        return exact.pdf(x) * x * (1 - x * is_share)

    back = special.expit if is_share else np.exp
    expected = integrate.quad(lambda u: density(back(u)) ** 1.5, -80, 30, points=[-5, 0, 5])[0]
    assert_allclose(logp[0], np.log(density(y)), rtol=1e-5)
    assert_allclose(np.exp(total), expected, rtol=0.003)


def test_times_that_are_far_too_short_are_ignored():
    times = 10 * np.random.default_rng(0).weibull(1.5, 170)
    with pm.Model():
        shape, scale = pm.LogNormal("shape"), pm.LogNormal("scale", 2, 2)
        pm.Weibull("y", shape, scale, observed=np.r_[np.full(30, 1e-3), times])
        mean, sd = moments(robust()["shape"])
    assert mean == pytest.approx(stats.weibull_min.fit(times, floc=0)[0], abs=1.5 * sd)


def test_shares_that_were_nudged_off_zero_are_ignored():
    y = np.random.default_rng(0).beta(3, 7, 190)
    with pm.Model():
        a, b = pm.LogNormal("a", 1, 2), pm.LogNormal("b", 1, 2)
        pm.Beta("y", a, b, observed=np.r_[np.full(10, 1e-6), y])
        mean, sd = moments(robust()["a"])
    assert mean == pytest.approx(stats.beta.fit(y, floc=0, fscale=1)[0], abs=1.5 * sd)


def test_a_free_shape_does_not_absorb_unreported_zeros():
    y = np.random.default_rng(0).negative_binomial(10, 0.1, 90)
    is_lost = np.arange(90) % 7 == 6

    def shape(values, loss):
        with pm.Model():
            mean, size = pm.LogNormal("mu", 4, 2), pm.LogNormal("k", 2, 1.5)
            pm.NegativeBinomial("y", mu=mean, alpha=size, observed=values)
            return moments(robust(loss)["k"])

    mean, sd = shape(y[~is_lost], gvi.LogLoss())
    assert shape(y * ~is_lost, gvi.BetaLoss())[0] == pytest.approx(mean, abs=1.5 * sd)


def test_logs_of_rounded_values_are_no_cluster():
    y = np.log(np.random.default_rng(2).lognormal(0.7, 0.6, 300).round().clip(1))
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 20), pm.HalfNormal("s", 10), observed=y)
        assert moments(robust()["a"])[0] == pytest.approx(y.mean(), abs=0.1)


def test_censored_rows_written_as_latent_values_are_warned_of():
    y = np.random.default_rng(0).normal(size=60)
    lost, above = int((y > 1).sum()), pm.distributions.transforms.Interval(1, None)
    with pm.Model(), pytest.warns(gvi.ConvergenceWarning, match=r"'lost'.*pm.Censored"):
        centre = pm.Normal("centre", 0, 5)
        pm.Normal(
            "lost", centre, 1, default_transform=above, initval=np.full(lost, 2.0), shape=lost
        )
        pm.Normal("y", centre, 1, observed=y[y <= 1])
        robust()


def line(x, y):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("s", 5), observed=y)
    return model


def test_a_curve_under_a_line_is_lack_of_fit_and_keeps_the_mild_power():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 200)
    with pytest.warns(gvi.ConvergenceWarning, match="not plainly errors"):
        attrs = robust(model=line(x, np.exp(4 * x) + rng.normal(0, 0.3, 200))).attrs
    assert "lack_of_fit" in attrs["findings"]
    assert attrs["powers"] == '{"y": 1.25}'


@pytest.mark.parametrize(("count", "spread", "shift"), [(40, 12, 0), (20, 1, 10), (30, 1, 10)])
def test_many_plain_errors_are_no_lack_of_fit(count, spread, shift):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    noise[:count] = spread * noise[:count] + shift
    found = robust(model=line(x, 2 * x + noise))
    assert moments(found["b"])[0] == pytest.approx(2, abs=0.25)


def test_narrow_intervals_are_widened_unasked_and_can_still_be_scored():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 600) ** 3
    y = x + (0.3 + np.abs(x)) * rng.normal(size=600)
    model = line(x, y)
    with pytest.warns(gvi.ConvergenceWarning, match="too narrow"):
        narrow = gvi.sample(model=model, loss=gvi.BetaLoss(), calibrate=False, **QUIET)
    wide = gvi.sample(model=model, loss=gvi.BetaLoss(), log_likelihood=True, **QUIET)
    assert "widened" in wide.posterior.attrs["cautions"]
    for name, least in (("a", 0.97), ("b", 1.3)):
        assert wide.posterior[name].std() > least * narrow.posterior[name].std()
    assert gvi.loo(wide).elpd == pytest.approx(gvi.loo(narrow, model, random_seed=0).elpd, abs=1)


def test_calibrating_leaves_a_right_hierarchy_alone():
    rng, group = np.random.default_rng(3), np.arange(300) // 3
    y = rng.normal(size=100)[group] + rng.normal(size=300)
    with pm.Model():
        effects = pm.HalfNormal("t", 2) * pm.Normal("z", shape=100)
        pm.Normal("y", pm.Normal("a", 0, 5) + effects[group], pm.HalfNormal("s", 2), observed=y)
        mean, sd = moments(robust(calibrate=True)["s"])
    assert sd / mean == pytest.approx(1.1 / np.sqrt(2 * 200), rel=0.2)


@slow
def test_clean_normal_vectors_raise_no_alarm():
    with pm.Model():
        root = pm.LKJCholeskyCov("c", n=8, eta=2, sd_dist=pm.HalfNormal.dist(3))[0]
        y = np.random.default_rng(1).normal(size=(150, 8))
        pm.MvNormal("y", pm.Normal("mu", 0, 5, shape=8), chol=root, observed=y)
        assert "calibrated" not in robust().attrs


@slow
def test_nuts_on_the_gibbs_model_agrees_with_a_fit_that_is_suited_to_its_rows():
    """It has rows of unlike spread, a level of one row, a code, and errors on the low side."""
    rng, level = np.random.default_rng(0), np.r_[np.arange(119) % 2, 2]
    x, shapes = rng.normal(size=120), np.array([2, 40, 40])
    y = rng.gamma(shapes[level], np.exp(level + x / 2) / shapes[level])
    x[:4], y[4:10] = 9999, 1e-6
    with pm.Model() as model:
        mean = pm.math.exp(pm.Normal("m", 0, 10, shape=3)[level] + pm.Normal("b") * x)
        shape = pm.LogNormal("shape", 2, 2, shape=2)[level.clip(max=1)]
        pm.Gamma("y", shape, shape / mean, observed=y)
        fit = gvi.sample(loss=gvi.BetaLoss(), calibrate=False, **QUIET)
    with gvi.gibbs_model(gvi.BetaLoss(), model=model, fit=fit):
        exact = pm.sample(
            2000, chains=2, cores=1, init="adapt_diag", nuts_sampler="pymc", **QUIET
        ).posterior
    for name in ("m", "b", "shape"):
        (mean, sd), (own_mean, own_sd) = moments(exact[name]), moments(fit.posterior[name])
        assert_allclose((own_mean - mean) / sd, 0, atol=0.15)
        assert_allclose(own_sd, sd, rtol=0.12)
