"""Labels from pandas are kept, and inputs whose labels disagree are never paired by position."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_gvi as gvi

RNG = np.random.default_rng(0)
INDEX = pd.Index(RNG.permutation(40))
X = pd.DataFrame({"dose": RNG.normal(size=40), "age": RNG.normal(size=40)}, INDEX)
Y = 2 * X.dose - X.age + RNG.normal(0, 0.5, 40)
PRIOR = {"sigma": 0.5, "mean": 0, "cov": 100}


@pytest.mark.parametrize(
    "index",
    [INDEX, INDEX.map("id {}".format), pd.date_range("2020-01-01", periods=40, tz="UTC")],
    ids=["integers", "text", "dates"],
)
def test_a_factory_reports_rows_by_the_index_of_its_frame(sample, index, tmp_path):
    y = (Y + 20 * (np.arange(40) == 5)).set_axis(index)
    model = gvi.models.linear_regression(X.set_axis(index), y, **PRIOR)
    sample(model, loss=gvi.BetaLoss(1.25)).to_netcdf(tmp_path / "fit.nc")
    idata = az.from_netcdf(tmp_path / "fit.nc")

    weights = gvi.observation_weights(idata)["y"].to_series()

    assert str(weights.idxmin()) == str(index[5])
    assert gvi.influence(idata, model)["y"].to_series().index.equals(weights.index)
    assert gvi.predict(idata, model).predictions["row"].to_index().equals(weights.index)
    assert gvi.loo(idata, model).elpd_i.to_series().index.equals(weights.index)


def test_the_row_plots_name_an_outlier_by_its_label(sample):
    model = gvi.models.linear_regression(X, Y + 4 * (INDEX == 7), **PRIOR)
    weights = gvi.observation_weights(sample(model, loss=gvi.BetaLoss(1.25)))
    shifts = gvi.influence(sample(model), model)
    for ax in (gvi.plots.observation_weights(weights), gvi.plots.influence(shifts)):
        assert ax.texts[0].get_text() == "7"


def test_other_rows_do_not_inherit_the_labels(sample):
    model = gvi.models.linear_regression(X, Y, **PRIOR)
    pm.set_data({"X": X.sort_index()}, model=model)
    assert list(gvi.observation_weights(sample(model, 10))["row"]) == list(range(40))


def test_an_added_point_takes_the_predictors_of_the_row_with_that_label(sample):
    model = gvi.models.linear_regression(X, Y, **PRIOR)
    before = gvi.conjugate.GaussianLinear(**PRIOR).update(X, Y)
    shift = (before.update(X.loc[7], 6.0).mean - before.mean) / np.sqrt(np.diag(before.cov))
    found = gvi.influence(sample(model), model, values=[6.0], row=7)["y"]
    assert_allclose(found, np.abs(shift).max(), rtol=0.02)


def test_features_of_a_frame_keep_names_and_index():
    phi = gvi.features.Identity().fit(X)
    mean = pd.Series({"age": -1.0, "dose": 2.0, "intercept": 0.0})
    posterior = gvi.conjugate.GaussianLinear(mean, 1e-12, 0.5).update(phi(X), Y)
    assert_allclose(posterior.predict(phi(X)).mean(), 2 * X.dose - X.age, atol=1e-6)
    assert phi(X.loc[7]).to_numpy().tolist() == [[1, *X.loc[7]]]
    for method in ("cross_validate", "empirical_bayes", "full_bayes", "maximum_likelihood"):
        assert getattr(gvi.conjugate, method)(phi(X), Y).names == ("intercept", "dose", "age")
    with pytest.raises(gvi.GVIError, match="X and y have the same row labels"):
        posterior.update(phi(X), Y.sort_index())
    with pytest.raises(gvi.GVIError, match="X and folds have the same row labels"):
        gvi.conjugate.cross_validate(X, Y, folds=(X.age > 0).sort_index())


def test_exact_draws_are_scored_and_other_labels_earn_a_warning():
    prior, model = (
        gvi.conjugate.GaussianLinear(**PRIOR),
        gvi.models.linear_regression(X, Y, **PRIOR),
    )
    exact = prior.update(X, Y).sample(random_seed=0)
    held_out = [prior.update(X.drop(i), Y.drop(i)).predict(X.loc[i]).logpdf(Y[i]) for i in INDEX]
    assert_allclose(gvi.loo(exact, model).elpd, np.sum(held_out), atol=0.2)
    unnamed = prior.update(X.to_numpy(), Y).sample(random_seed=0)
    with pytest.warns(UserWarning, match="'theta' have other labels in 'b' than in 'a'"):
        gvi.compare({"a": exact, "b": unnamed})


def test_new_data_in_another_order_are_refused(sample):
    with pm.Model(coords={"row": INDEX, "site": ["a", "b"]}) as model:
        dose, age = (pm.Data(name, X[name], dims="row") for name in X)
        level = pm.Normal("level", pm.Data("size", [1.0, 2.0], dims="site"), dims="site")
        pm.Normal("y", level[0] * dose + level[1] * age, observed=Y, dims="row")
    idata = sample(model, 10)
    for data, coords, message in [
        (X, {"row": INDEX[::-1]}, r"'dose' and coords\['row'\] have the same row labels"),
        ({"dose": X.dose.sort_index()}, {}, "'age' still follows the fitted labels of 'row'"),
        ({}, {"site": ["a", "c"]}, "'size' still follows the fitted labels of 'site'"),
    ]:
        with pytest.raises(gvi.GVIError, match=message):
            gvi.predict(idata, model, data, coords=coords)
    predicted = gvi.predict(idata, model, {"dose": X.dose.to_numpy()}, random_seed=0)
    assert stats.pearsonr(predicted.predictions["y"].mean(("chain", "draw")), Y)[0] > 0.9
    with pytest.raises(gvi.GVIError, match="x and the predictions have the same row labels"):
        gvi.plots.predictive(gvi.predict(idata, model, X), X.dose.sort_values())


def test_spare_columns_are_named_before_their_text():
    with pytest.raises(gvi.GVIError, match="has the unknown 'town'"):
        gvi.conjugate.maximum_likelihood(X, Y).predict(X.assign(town="Leeds"))


def test_inputs_that_were_filtered_apart_are_refused():
    with pytest.raises(gvi.GVIError, match=f"only some row labels: {INDEX[1]}, {INDEX[0]} are"):
        gvi.conjugate.maximum_likelihood(X.drop(INDEX[0]), Y.drop(INDEX[1]))
    kept = gvi.conjugate.maximum_likelihood(X.iloc[1:], Y.iloc[1:].reset_index(drop=True))
    assert_allclose(kept.theta, np.linalg.lstsq(X.iloc[1:], Y.iloc[1:])[0])


def test_a_repeated_label_names_no_row(sample):
    model = gvi.models.linear_regression(X.set_axis(INDEX // 2), Y.to_numpy(), **PRIOR)
    with pytest.raises(gvi.GVIError, match="2 rows of 'y' have the label 3"):
        gvi.influence(sample(model, 10), model, values=[0], row=3)
