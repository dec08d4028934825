"""Large data, fitted on a sample of the rows, against exact answers on them all."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi.api.opvi import read_fit

ROWS = 100_000


@pytest.mark.parametrize("kind", ["even", "rare category", "high leverage"])
def test_the_sample_stands_in_only_where_it_has_the_curvature_of_all_rows(kind):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2))])
    if kind == "rare category":
        X[:, 2] = np.arange(ROWS) < 3
    if kind == "high leverage":
        X[:2, 2] = 500
    y = X @ [1, 2, -1] + rng.normal(size=ROWS)
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("b", 0, 10, shape=3), 1, observed=y)
        approx = gvi.fit(random_seed=0)
    assert read_fit(approx).target.is_sampled == (kind == "even")
    evidence = stats.norm.logpdf(y - X @ np.linalg.lstsq(X, y)[0]).sum()
    assert approx.hist[-1] == pytest.approx(-evidence, abs=40)
    cov = np.linalg.inv(X.T @ X + np.eye(3) / 100)
    sd, draws = np.sqrt(np.diag(cov)), approx.sample(40_000).posterior["b"].values[0]
    np.testing.assert_array_less(abs(draws.mean(axis=0) - cov @ X.T @ y), 0.03 * sd)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.03)
