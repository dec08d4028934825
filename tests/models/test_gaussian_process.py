import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from sklearn.datasets import make_blobs
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.graph.structure.roles import find_structure
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.models import sparse_gp

NOISE = 0.2
rng = np.random.default_rng(0)
X = rng.uniform(-3, 3, (120, 2))
TRUTH = np.sin(2 * X[:, 0])
Y = rng.normal(TRUTH, NOISE)
NEW = rng.uniform(-4, 4, (15, 2))


def fit(model, **choices):
    return gvi.fit(model=model, random_seed=0, progressbar=False, **choices)


def likelihood(model, draws, rows):
    """Return the likelihood's parameters at these rows, with shape (parameter, draw, row)."""
    model.set_data("X", rows)
    node = model["y"].owner
    function = pm.compile(model.free_RVs, node.op.dist_params(node), mode="FAST_COMPILE")
    return np.stack([function(*draw) for draw in draws], axis=1)


def draws_of(model, approx):
    posterior = approx.sample(100, chains=1).posterior
    return list(zip(*(posterior[rv.name].values[0] for rv in model.free_RVs), strict=True))


@pytest.mark.parametrize(
    "kernel, oracle",
    [
        (4 * pm.gp.cov.ExpQuad(2, [0.8, 2.0]), 4 * RBF([0.8, 2.0])),
        (pm.gp.cov.Matern32(2, 1.5), Matern(1.5, nu=1.5)),
    ],
    ids=["ExpQuad", "Matern32"],
)
def test_with_inducing_points_at_the_data_it_is_the_exact_gp(kernel, oracle):
    rows, y = X[:30], 50 + Y[:30]
    exact = GaussianProcessRegressor(oracle, alpha=NOISE**2, optimizer=None).fit(rows, y - y.mean())
    mean, sd = exact.predict(NEW, return_std=True)
    model = sparse_gp(rows, y, inducing=rows, kernel=kernel, sigma=NOISE)

    approx = fit(model)

    # The mean is linear in v, so a step along each column of q's factor gives its variance.
    centre, cov = approx.mean.eval(mode="FAST_COMPILE"), approx.cov.eval(mode="FAST_COMPILE")
    points = [centre, *(centre + np.linalg.cholesky(cov).T)]
    means, sds = likelihood(model, [(v,) for v in points], NEW)
    variance = ((means[1:] - means[0]) ** 2).sum(axis=0) + sds[0] ** 2
    np.testing.assert_allclose(means[0], y.mean() + mean, atol=1e-3)
    np.testing.assert_allclose(variance, sd**2 + NOISE**2, rtol=1e-3)


def test_few_inducing_points_have_the_evidence_of_pymcs_fitc():
    kernel, points = 2 * pm.gp.cov.ExpQuad(2, 1.0), X[:6]
    with pm.Model() as oracle:
        gp = pm.gp.MarginalApprox(cov_func=kernel, approx="FITC")
        gp.marginal_likelihood("y", X, points, Y - Y.mean(), sigma=NOISE, jitter=0)

    approx = fit(sparse_gp(X, Y, inducing=points, kernel=kernel, sigma=NOISE))

    evidence = oracle.potentials[0].eval(mode="FAST_COMPILE")
    assert -approx.hist[-1] == pytest.approx(evidence, abs=1e-3)


def test_a_learnt_kernel_agrees_with_the_exact_gp_in_raw_units():
    rows, y = X * [1e4, 1e-4] + [1e7, 0], 1e6 + 1e3 * Y
    exact = GaussianProcessRegressor(1.0 * RBF([1, 100], (0.1, 1e9)) + WhiteKernel()).fit(X, Y)
    mean, sd = exact.predict(X, return_std=True)
    model = sparse_gp(rows, y, inducing=20)

    draws = draws_of(model, fit(model))

    means, sds = likelihood(model, draws, rows)
    assert np.sqrt(np.mean(((means.mean(axis=0) - 1e6) / 1e3 - mean) ** 2)) < NOISE / 4
    np.testing.assert_allclose(np.sqrt(means.var(0) + (sds**2).mean(0)) / 1e3, sd, rtol=0.25)
    relevant, irrelevant = np.mean([draw[0] for draw in draws], axis=0)
    assert irrelevant > 5 * relevant


@pytest.mark.slow
def test_a_robust_loss_ignores_outliers_under_the_users_own_priors():
    def kernel():
        return pm.LogNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ls"))

    model = sparse_gp(X[:, 0], Y + 50 * (np.arange(120) % 10 == 0), inducing=15, kernel=kernel)

    draws = draws_of(model, fit(model, loss=gvi.BetaLoss(1.25), family="meanfield"))

    means, _ = likelihood(model, draws, X[:, :1])
    assert np.sqrt(np.mean((means.mean(axis=0) - TRUTH) ** 2)) < NOISE / 2


@pytest.mark.slow
def test_several_text_labels_are_classified_under_renyi():
    rows, codes = make_blobs(90, centers=[[0, 0], [8, 0], [0, 8]], random_state=0)
    model = sparse_gp(rows, np.array(list("abc"))[codes], inducing=6, task="classification")

    draws = draws_of(model, fit(model, divergence=gvi.Renyi(0.5)))

    (probabilities,) = likelihood(model, draws, np.vstack([rows, [1e3, 1e3]])).mean(axis=1)
    assert np.mean(probabilities[:-1].argmax(axis=1) == codes) > 0.95
    np.testing.assert_allclose(probabilities[-1], 1 / 3)


@pytest.mark.slow
def test_class_probabilities_integrate_over_the_variance_left_out():
    kernel = 9 * pm.gp.cov.ExpQuad(2, 3.0)
    model = sparse_gp(X, Y > 0, inducing=[[0, 0]], kernel=kernel, task="classification")
    exact = GaussianProcessRegressor(9 * RBF(3.0), optimizer=None).fit([[0, 0]], [4.5])
    latents = zip(*exact.predict(NEW, return_std=True), strict=True)

    actual = likelihood(model, [(np.array([1.5]),)], NEW)[0, 0]

    expected = [stats.norm(mean, sd).expect(special.expit) for mean, sd in latents]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_the_route_follows_the_kernel():
    learnt = find_structure(ModelGraph(sparse_gp(X, Y, inducing=5)))
    fixed = find_structure(ModelGraph(sparse_gp(X, Y, inducing=5, kernel=pm.gp.cov.ExpQuad(2, 1))))

    assert learnt.has_inducing_points and not learnt.network_inputs and not learnt.effects
    assert not fixed.is_network


def test_a_users_own_sparse_gp_is_recognised():
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(2, pm.LogNormal("ls"))
        weights = pt.linalg.solve(kernel(NEW), pm.Normal("u", shape=len(NEW)))
        pm.Normal("y", kernel(X, NEW) @ weights, NOISE, observed=Y)

    assert find_structure(ModelGraph(model)).has_inducing_points


def test_a_minibatch_costs_the_same_however_many_rows_there_are():
    def cost(rows):
        graph = ModelGraph(sparse_gp(X[:rows], Y[:rows], inducing=5))
        return Scored.of(graph.scorable["y"], gvi.LogLoss()).term.cost(10)

    assert cost(120) == cost(40)


def test_inducing_points_are_matched_by_name_and_repeats_are_dropped():
    def logp(rows, points):
        model = sparse_gp(rows, Y.tolist(), inducing=points)
        point = {"lengthscale_log__": np.zeros(2), "amplitude_log__": 0.0, "sigma_log__": 0.0}
        return model.compile_logp(mode="FAST_COMPILE")(point | {"v": np.arange(4.0)})

    frame = pd.DataFrame(X, columns=["a", "b"])

    assert logp(frame, frame.iloc[[0, 1, 2, 3, 3], ::-1]) == pytest.approx(logp(X, X[:4]))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"inducing": 0}, "inducing"),
        ({"inducing": np.zeros((4, 3))}, "inducing has 3 columns"),
        ({"inducing": np.zeros((0, 2))}, "inducing has no rows"),
        ({"sigma": -1}, "sigma must be"),
        ({"sigma": 1, "task": "classification"}, "Leave it out"),
        ({"kernel": "rbf"}, "kernel must be"),
        ({"kernel": pm.gp.cov.Periodic}, "lengthscale alone"),
        ({"kernel": pm.gp.cov.ExpQuad(3, 1)}, "input_dim=3"),
        ({"kernel": pm.gp.cov.ExpQuad(2, pm.LogNormal.dist())}, "outside this model"),
        ({"kernel": pm.gp.cov.Linear(2, X[0]), "inducing": X[:3]}, "not positive definite"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(gvi.GVIError, match=message):
        sparse_gp(X, Y > 0, **options)
