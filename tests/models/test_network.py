import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.structure.roles import find_structure
from pymc_gvi.models import neural_network

NOISE = 0.1
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (200, 2))
TRUTH = np.abs(X[:, 0]) + np.tanh(2 * X[:, 1])
Y = rng.normal(TRUTH, NOISE)
CORRUPTED = Y + 8 * (np.arange(len(Y)) % 10 == 0)


def fit(model, **choices):
    return gvi.sample(100, chains=1, model=model, random_seed=0, progressbar=False, **choices)


def first_parameter(model, idata):
    """Return the posterior mean of the likelihood's mean, or of its probabilities."""
    node = model["y"].owner
    graph = node.op.dist_params(node)[0]
    function = pm.compile(model.free_RVs, graph, mode="FAST_COMPILE", on_unused_input="ignore")
    draws = zip(*(idata.posterior[rv.name].values[0] for rv in model.free_RVs), strict=True)
    return np.mean([function(*draw) for draw in draws], axis=0)


def error(model, idata, truth=TRUTH):
    return np.sqrt(np.mean((first_parameter(model, idata) - truth) ** 2))


def test_the_graph_is_scikit_learns_network_on_standardised_data():
    rows, y = X * [1e3, 1e-3] + [5e4, 0], 1e4 + 50 * Y
    oracle = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(5, 4)))
    oracle[1].partial_fit(oracle[0].fit_transform(rows), Y)
    model = neural_network(rows, y, hidden=(5, 4))
    point = {}
    for i, (w, b) in enumerate(zip(oracle[1].coefs_, oracle[1].intercepts_, strict=True), 1):
        point |= {model[f"w{i}"]: w.squeeze(), model[f"b{i}"]: b.squeeze()}

    new = rows[:7] * 1.01
    model.set_data("X", new)
    mean = model["y"].owner.inputs[-2].eval(point, mode="FAST_COMPILE")

    scaler = StandardScaler().fit(y[:, None])
    np.testing.assert_allclose(mean, scaler.inverse_transform(oracle.predict(new)[:, None])[:, 0])
    assert pm.draw(model["y"], mode="FAST_COMPILE").shape == (7,)


@pytest.mark.slow
def test_a_default_fit_finds_the_curve_and_the_noise_in_raw_units():
    model = neural_network(X * [1e6, 1e-6], 1e3 * Y + 1e7)
    idata = fit(model)

    assert idata.posterior.attrs["family"] == "meanfield"
    assert error(model, idata, 1e3 * TRUTH + 1e7) < 1e3 * NOISE
    assert 0.8 < idata.posterior["sigma"].mean() / (1e3 * NOISE) < 2


@pytest.mark.parametrize(
    "y, choices",
    [
        (CORRUPTED, {"loss": gvi.BetaLoss(1.25), "family": "fullrank"}),
        (np.where(CORRUPTED > Y, 1e9, Y), {"loss": gvi.GammaLoss(1.25)}),
    ],
    ids=["beta, full rank", "gamma, huge outliers"],
)
@pytest.mark.slow
def test_robust_losses_ignore_outliers(y, choices):
    model = neural_network(X, y, hidden=10)

    assert error(model, fit(model, **choices)) < NOISE


@pytest.mark.slow
def test_text_labels_are_classified_under_renyi():
    rows, codes = make_moons(200, noise=0.1, random_state=0)
    model = neural_network(rows, np.array(["yes", "no"])[codes], hidden=10, task="classification")

    idata = fit(model, divergence=gvi.Renyi(2.0))

    predicted = np.array(model.coords["label"])[(first_parameter(model, idata) > 0.5) * 1]
    assert np.mean(predicted == np.array(["yes", "no"])[codes]) > 0.95


def test_several_classes_have_scikit_learns_probabilities():
    labels = np.array([25, 5, 15])[np.arange(200) % 3]
    rows = StandardScaler().fit_transform(X)
    oracle = MLPClassifier(hidden_layer_sizes=4).partial_fit(rows, labels, classes=[5, 15, 25])
    model = neural_network(X, labels, hidden=4, task="classification")
    point = dict(zip(["w1", "w2", "b1", "b2"], oracle.coefs_ + oracle.intercepts_, strict=True))

    logp = model.compile_logp([model["y"]], mode="FAST_COMPILE")(point)

    assert model.coords["label"] == (5, 15, 25)
    assert logp == pytest.approx(-log_loss(labels, oracle.predict_proba(rows), normalize=False))


def test_lists_integers_frames_and_constant_columns_give_the_same_model():
    rows, y = (10 * X).astype(int), (10 * Y).astype(int)
    point = {"w1": rng.normal(size=(2, 3)), "b1": np.ones(3), "w2": np.ones(3), "b2": 0.0}

    def logp(rows, y, w1=point["w1"]):
        model = neural_network(rows, y, hidden=3)
        values = point | {"w1": w1, "sigma_log__": 2.0}
        return model.compile_logp([model["y"]], mode="FAST_COMPILE")(values)

    expected = logp(rows.astype(float), y.astype(float))
    frame = pd.DataFrame(rows, columns=["a", "b"])
    assert logp(rows.tolist(), y.tolist()) == pytest.approx(expected)
    assert logp(frame, pd.Series(y)) == pytest.approx(expected)
    assert logp(frame.assign(c=0.1), y, np.vstack([point["w1"], np.ones(3)])) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    "y, options, message",
    [
        (Y, {"hidden": ()}, "hidden is empty"),
        (Y, {"hidden": (5, 2.5)}, "width in hidden"),
        (Y, {"task": "ranking"}, "task must be"),
        (Y, {"task": "classification"}, "task='regression'"),
        (Y[1:], {}, "200 rows but y has 199"),
        (np.ones(200), {}, "same value in every row"),
        (["a"] * 200, {"task": "classification"}, "same value in every row"),
        (["a", "b"] * 100, {}, "task='classification'"),
        (["a", None] * 100, {"task": "classification"}, "no label in rows"),
        (np.eye(2)[[0, 1] * 100], {"task": "classification"}, "one-hot"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(gvi.GVIError, match=message):
        neural_network(X, y, **options)


def normal(name, *shape, sigma=1.0):
    return pm.Normal(name, 0, sigma, shape=shape)


def positive(name, *shape):
    return pm.HalfNormal(name, shape=shape)


def deep():
    first = pt.maximum(X @ normal("w1", 2, 10) + normal("b1", 10), 0)
    return pt.tanh(first @ normal("w2", 10, 5) + normal("b2", 5)) @ normal("w3", 5) + normal("b3")


def centred():
    hidden = pt.tanh(X @ normal("w1", 2, 10, sigma=positive("t1")) + normal("b1", 10))
    return hidden @ normal("w2", 10, sigma=positive("t2")) + normal("b2")


def non_centred():
    tau = positive("tau")
    hidden = pt.tanh(X @ (tau * normal("w1", 2, 10)) + normal("b1", 10))
    return hidden @ (tau * normal("w2", 10)) + normal("b2")


def leaky():
    z = X @ normal("w1", 2, 5)
    return pt.switch(z > 0, z, 0.1 * z) @ normal("w2", 5)


def correlated_effects():
    chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    return ((normal("z", 8, 2) @ chol.T)[np.arange(200) % 8] * X).sum(axis=1)


def latent_gp():
    cov = positive("eta") ** 2 * pm.gp.cov.ExpQuad(2, positive("ls", 2))
    return pm.gp.Latent(cov_func=cov).prior("f", X)


def hilbert_gp():
    cov = positive("eta") ** 2 * pm.gp.cov.ExpQuad(2, positive("ls"))
    return pm.gp.HSGP([4, 4], c=1.5, cov_func=cov).prior("f", X)


WIDE = np.hstack([X, X**2, X**3])
NETWORKS = {
    "deep": deep,
    "centred": centred,
    "non-centred": non_centred,
    "leaky": leaky,
    "one input": lambda: (pt.sigmoid(X[:, :1] * normal("w1", 5)) * normal("w2", 5)).sum(axis=1),
    "transposed": lambda: normal("w2", 5) @ pt.softplus(normal("w1", 5, 2) @ X.T),
    "einsum": lambda: pt.einsum("nh,h->n", pt.tanh(X @ normal("w1", 2, 5)), normal("w2", 5)),
    "bounded": lambda: pt.tanh(X @ pm.Uniform("w1", -3, 3, shape=(2, 5))) @ normal("w2", 5),
}
OTHERS = {
    "linear": lambda: WIDE @ normal("b", 6),
    "single index": lambda: normal("a") * pt.sigmoid(WIDE @ normal("b", 6)),
    "horseshoe": lambda: WIDE @ (normal("z", 6) * positive("local", 6) * positive("tau")),
    "correlated effects": correlated_effects,
    "reduced rank": lambda: WIDE @ normal("a", 6, 4) @ normal("b", 4),
    "decays": lambda: pt.exp(-X[:, :1] * normal("rate", 4)) @ normal("a", 4),
    "saturation": lambda: pt.tanh(WIDE * normal("k", 6)) @ normal("b", 6),
    "two logistic curves": lambda: pt.sigmoid(X[:, :1] * normal("k", 2)) @ normal("a", 2),
    "four channels": lambda: (
        pt.tanh(positive("k", 4) * WIDE[:, :4] + X[:, :1] * normal("g", 4)) @ normal("b", 4)
    ),
    "latent classes": lambda: pt.sigmoid(X @ normal("b", 2, 5)) @ pm.Dirichlet("w", np.ones(5)),
    "classes by softmax": lambda: (
        pt.sigmoid(X @ normal("b", 2, 4)) * pt.special.softmax(normal("w", 4), axis=0)
    ).sum(axis=1),
    "experts": lambda: (pt.sigmoid(X @ normal("g", 2, 4)) * (X @ normal("b", 2, 4))).sum(axis=1),
    "latent GP": latent_gp,
    "Hilbert-space GP": hilbert_gp,
}


def regression(mean, y=Y):
    with pm.Model() as model:
        pm.Normal("y", mean(), positive("sigma"), observed=y)
    return model


@pytest.mark.parametrize("name", NETWORKS | OTHERS)
def test_only_networks_are_taken_for_networks(name):
    structure = find_structure(ModelGraph(regression((NETWORKS | OTHERS)[name])))

    assert structure.is_network == (name in NETWORKS)


@pytest.mark.parametrize("mean", [deep, centred])
@pytest.mark.slow
def test_a_users_network_is_fitted_without_help(mean):
    model = regression(mean)

    # A straight line is off by over six times the noise.
    assert error(model, fit(model)) < 1.5 * NOISE


@pytest.mark.parametrize(
    "rows, y, cause",
    [(X, 100 + Y, "'b2' had to move"), (1000 * X, Y, "inputs are about")],
    ids=["target", "inputs"],
)
@pytest.mark.slow
def test_a_users_network_in_large_units_earns_a_warning(rows, y, cause):
    def mean():
        return pt.tanh(rows[:30] @ normal("w1", 2, 4)) @ normal("w2", 4) + normal("b2", sigma=1e3)

    with pytest.warns(gvi.ConvergenceWarning, match=cause):
        fit(regression(mean, y[:30]))


@pytest.mark.slow
def test_a_custom_loss_gets_the_weight_that_the_noise_calls_for():
    """An absolute error is calibrated by twice the density of the noise at zero."""
    model = neural_network(X, CORRUPTED, hidden=10)
    loss = gvi.losses.CustomLoss(lambda y, parameters, logp: abs(y - parameters[0]))
    idata = fit(model, loss=loss)
    ratio = gvi.restore(idata, model, loss=loss).weights["y"] / (1.8 * stats.norm(0, NOISE).pdf(0))
    assert 1 / 1.5 < ratio < 1.5
    assert error(model, idata) < NOISE
