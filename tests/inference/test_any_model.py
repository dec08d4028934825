"""Models and inputs that are easy to misread, each with its right value."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor import sparse
from scipy import special, stats
from scipy.sparse import csr_matrix

import pymc_gvi as gvi
from pymc_gvi.compat import PYMC_6
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective.scored import Scored

BETA, QUIET = gvi.BetaLoss(), {"random_seed": 0, "progressbar": False}


def moments(idata, name):
    draws = idata.posterior[name]
    return draws.mean(("chain", "draw")).values, draws.std(("chain", "draw")).values


@pytest.mark.parametrize("code", [-9999, pytest.param(999999, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_factory", [False, True])
def test_a_code_in_a_predictor_has_no_say(code, is_factory):
    rng, found = np.random.default_rng(1), []
    x = rng.normal(size=100)
    y = 1 + 2 * x + rng.normal(0, 0.5, 100)
    for column, response in ((x[1:], y[1:]), (np.r_[code, x[1:]], y)):
        X = np.column_stack([np.ones(len(column)), column])
        if is_factory:
            model = gvi.models.hierarchical_regression(X, response, standardize=True)
        else:
            with pm.Model() as model:
                mean = X @ pm.Normal("theta", 0, 10, shape=2)
                pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=response)
        found.append(moments(gvi.sample(model=model, loss=BETA, **QUIET), "theta"))
    np.testing.assert_array_less(abs(found[1][0] - found[0][0]), 0.15 * found[0][1])
    np.testing.assert_allclose(found[1][1], found[0][1], rtol=0.07)


COUNTS = {
    "censored above": lambda a: pm.Censored.dist(pm.NegativeBinomial.dist(a, 3), None, 4),
    "point first": lambda a: pm.Mixture.dist(
        [0.3, 0.7], [pm.DiracDelta.dist(3), pm.Poisson.dist(a)]
    ),
    "two points": lambda a: pm.Mixture.dist(
        [0.2, 0.3, 0.1, 0.4],
        [
            pm.Poisson.dist(a),
            pm.DiracDelta.dist(0),
            pm.DiracDelta.dist(41),
            pm.Poisson.dist(20 * a),
        ],
    ),
}


@pytest.mark.parametrize("kind", COUNTS)
def test_every_count_is_summed_once(kind):
    with pm.Model() as model:
        model.register_rv(COUNTS[kind](pm.Normal("a", 2)), "y", observed=np.int64(3))
    term = Scored.of(ModelGraph(model).scorable["y"], BETA).term
    (found,) = term.pointwise(["log_integral"], np.array([[2.0]]), 1.5)
    logps = pm.logp(COUNTS[kind](2.0), np.arange(300)).eval(mode="FAST_COMPILE")
    assert found.item() == pytest.approx(special.logsumexp(1.5 * logps), abs=2e-3)


@pytest.mark.parametrize("likelihood", [pm.Poisson, pm.NegativeBinomial])
def test_huge_rates(likelihood):
    rng = np.random.default_rng(0)
    x, options = rng.normal(size=100), {} if likelihood is pm.Poisson else {"alpha": 1e7}
    with pm.Model():
        rate = pt.exp(pm.Normal("a", 0, 10) + pm.Normal("b", 0, 5) * x)
        likelihood("y", mu=rate, observed=rng.poisson(1e6 * np.exp(0.5 * x)), **options)
        assert moments(gvi.sample(loss=BETA, **QUIET), "b")[0] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("kind", ["dims", "observe"])
def test_likelihoods_behind_a_view(kind):
    y = np.random.default_rng(0).normal([[1.0], [2.0]], 0.5, (2, 40))
    with pm.Model(coords={"kind": range(2), "unit": range(40)}) as model:
        if kind == "dims":
            mean = pmd.Data("zero", np.zeros(40), dims=("unit",)) + pmd.Normal(
                "mu", 0, 5, dims=("kind",)
            )
            dims = ("kind", "unit")
            pmd.Normal("y", mean, 0.5, observed=pmd.Data("d", y, dims=dims), dims=dims)
        else:
            pm.Normal("y", pm.Normal("mu", 0, 5, shape=2)[:, None], 0.5, dims=("kind", "unit"))
    model = pm.observe(model, {"y": y}) if kind == "observe" else model
    found = moments(gvi.sample(model=model, loss=BETA, **QUIET), "mu")[0]
    np.testing.assert_allclose(found, y.mean(axis=1), atol=0.06)


def test_no_rows_give_the_prior_or_a_refusal():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 3), 1, observed=np.zeros(0))
        np.testing.assert_allclose(moments(gvi.sample(**QUIET), "mu"), [3, 1], atol=0.05)
        with pytest.raises(gvi.GVIError, match="'y' has no rows"):
            gvi.sample(loss=BETA)


@pytest.mark.parametrize("kind", ["structured_dot", "CAR", *["dot"] * PYMC_6])
def test_sparse_matrices(kind):
    index, ring = np.arange(60) % 6, np.roll(np.eye(6), 1, 0) + np.roll(np.eye(6), -1, 0)
    y, Z = np.random.default_rng(0).normal(index), np.eye(6)[index]
    prior = 2 * np.eye(6) - 0.5 * ring if kind == "CAR" else np.eye(6)
    with pm.Model():
        if kind == "CAR":
            mean = pm.CAR("b", np.zeros(6), sparse.as_sparse_variable(csr_matrix(ring)), 0.5, 1)[
                index
            ]
        else:
            b, matrix = pm.Normal("b", shape=6), sparse.as_sparse_variable(csr_matrix(Z))
            mean = (
                sparse.dot(matrix, b)
                if kind == "dot"
                else sparse.structured_dot(matrix, b[:, None])[:, 0]
            )
        pm.Normal("y", mean, 1, observed=y)
        found = moments(gvi.sample(**QUIET), "b")[0]
    np.testing.assert_allclose(found, np.linalg.solve(prior + Z.T @ Z, y @ Z), atol=0.02)


BATCHED = {
    "softmax": lambda x, b, **k: pm.Categorical("y", logit_p=x * pt.stack([0, b, -b]), **k),
    "logsumexp": lambda x, b, **k: pm.Poisson(
        "y", pt.logsumexp(x * b + [0.0, 5.0], axis=1) ** 2, **k
    ),
    "einsum": lambda x, b, **k: pm.Poisson("y", pt.exp(pt.einsum("ij,j->i", x, b[None])), **k),
    "zero-inflated": lambda x, b, **k: pm.ZeroInflatedPoisson("y", 0.8, pt.exp(x[:, 0] * b), **k),
    "custom": lambda x, b, **k: pm.CustomDist(
        "y", x[:, 0] * b, dist=lambda m, size: pm.Poisson.dist(pt.exp(m), size=size), **k
    ),
}


@pytest.mark.parametrize("kind", BATCHED)
def test_minibatches_through_inner_graphs_give_the_whole_data(kind):
    rng, found = np.random.default_rng(0), []
    X, y = rng.normal(0, 0.3, (300, 1)), rng.integers(3, size=300).astype("int32")
    for is_batched in (True, False):
        with pm.Model() as model:
            rows, values = pm.Minibatch(X, y, batch_size=16) if is_batched else (pt.as_tensor(X), y)
            BATCHED[kind](
                rows, pm.Normal("b"), observed=values, total_size=300 if is_batched else None
            )
        term = Scored.of(ModelGraph(model).scorable["y"], gvi.LogLoss()).term
        found.append(np.concatenate(term.total(np.array([[0.3]])), axis=None))
    np.testing.assert_allclose(*found)


def test_a_change_point_as_a_slice_and_a_truncated_count():
    y = np.random.default_rng(0).normal(np.r_[np.zeros(4), np.ones(6)])
    with pm.Model():
        t = pm.Truncated("t", pm.Geometric.dist(0.3), upper=9)
        pm.Normal("y", pt.zeros(10)[t.astype(int) :].set(1.0), 1, observed=y)
        draws = gvi.sample(**QUIET).posterior["t"].values.ravel()
    states = np.arange(1, 10)
    likelihood = stats.norm.pdf(y, np.arange(10) >= states[:, None]).prod(axis=1)
    exact = stats.geom.pmf(states, 0.3) * likelihood
    np.testing.assert_allclose(
        (draws[:, None] == states).mean(axis=0), exact / exact.sum(), atol=0.025
    )


def test_a_check_in_a_branch_that_is_not_taken():
    def logp(value, a):
        return pt.switch(
            a > 5, pm.logp(pm.Normal.dist(0, a - 5), value), pm.logp(pm.Normal.dist(a), value)
        )

    with pm.Model():
        pm.CustomDist("y", pm.Normal("a"), logp=logp, observed=[1.0, 1.0, 1.0])
        np.testing.assert_allclose(moments(gvi.sample(**QUIET), "a"), [0.75, 0.5], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "kappa"), [(30, 4), (2, 0.7)])
def test_a_direction_near_the_cut(count, kappa):
    y = np.angle(np.exp(1j * np.random.default_rng(0).vonmises(3.1, kappa, count)))
    with pm.Model():
        pm.VonMises("y", pm.VonMises("mu", 0, 0.1), kappa, observed=y)
        found = np.exp(1j * gvi.sample(4000, **QUIET).posterior["mu"].values).mean()
    pull = 0.1 + kappa * np.exp(1j * y).sum()
    assert abs(found - pull / abs(pull) * special.i1e(abs(pull)) / special.i0e(abs(pull))) < 0.04


@pytest.mark.filterwarnings("ignore:The fullrank family fits this posterior poorly")
def test_a_prior_that_a_transform_cuts_is_normalised():
    found = []
    for make in (pm.HalfNormal, pm.Normal):
        with pm.Model():
            scale = make(
                "t", sigma=1, default_transform=pm.distributions.transforms.log, initval=1.0
            )
            pm.Normal("y", scale, 1, observed=[1.1, 0.9, 1.6])
            idata = gvi.sample(divergence=gvi.divergences.AlphaDivergence(0.5), **QUIET)
            found.append(moments(idata, "t"))
    np.testing.assert_allclose(*found, rtol=0.02)


def one_mean(labels=("a", "b")):
    with pm.Model(coords={"site": labels}) as model:
        mu = pm.Normal("mu", 0, 10, dims="site")
        pm.Deterministic("scaled", mu * pm.Data("factor", 1.0), dims="site")
        pm.Normal("y", mu, 0.1, observed=[3.0, 5.0])
    return model


def test_pymcs_ways_to_use_an_approximation():
    model = one_mean()
    approx = gvi.fit(model=model, **QUIET)
    pm.set_data({"factor": 10.0}, model=model)
    seed = np.random.RandomState(0)
    for idata in (
        copy.deepcopy(approx).sample(),
        pm.sample_approx(approx),
        approx.sample(random_seed=seed),
    ):
        np.testing.assert_allclose(moments(idata, "scaled")[0], [3, 5], atol=0.05)
    with pytest.raises(gvi.GVIError, match="more_replacements"):
        gvi.GVI(model=model).fit(more_replacements={model["factor"]: pt.constant(2.0)})
    with pytest.raises(gvi.GVIError, match="other labels of 'site'"):
        gvi.restore(idata, one_mean(("b", "a")))


def test_tables_of_any_library_are_matched_by_name():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
    table = pl.DataFrame(X.to_dict("list"))
    model = gvi.models.linear_regression(table, 5 * table["a"], sigma=0.1, mean=0, cov=100)
    idata, new = gvi.sample(model=model, **QUIET), pd.DataFrame({"b": [0.0], "a": [1.0]})
    labelled = xr.DataArray(new, dims=("row", "column"))
    for rows in (labelled, labelled.T, pl.DataFrame(new.to_dict("list"))):
        assert gvi.predict(idata, model, {"X": rows}).predictions["y"].mean() == pytest.approx(
            5, abs=0.1
        )
    with pytest.raises(gvi.GVIError, match=r"columns 'b'.*date"):
        gvi.predict(idata, model, {"X": table.with_columns(pl.col("b").cast(int).cast(pl.Date))})
    with pytest.raises(gvi.GVIError, match="Predict the rows in parts"):
        gvi.predict(idata, model, {"X": np.zeros((300_000, 2))})


def test_many_columns_need_no_dense_covariance():
    X, y = np.random.default_rng(0).normal(size=(3, 40_000)), np.zeros(3)
    assert gvi.models.linear_regression(X, y, sigma=1, mean=0, cov=1)["theta"].ndim == 1
    with pytest.raises(gvi.GVIError, match="at most 10000"):
        gvi.conjugate.GaussianLinear(0, 1, 1).update(X, y)


@pytest.mark.slow
def test_jax_keeps_its_precision():
    import jax

    before = jax.config.jax_enable_x64
    found = moments(gvi.sample(model=one_mean(), backend="jax", **QUIET), "mu")[0]
    np.testing.assert_allclose(found, [3, 5], atol=0.01)
    assert jax.config.jax_enable_x64 == before


def test_a_series_with_a_gap():
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):
        pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=np.array([0, 1, np.nan, 5]))
        found = moments(gvi.sample(**QUIET), "y_unobserved")
    np.testing.assert_allclose(np.ravel(found), [3, 0.5**0.5], atol=0.04)
