import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy import stats

import pymc_gvi as gvi
from pymc_gvi import plots
from pymc_gvi.compat import to_arviz

# Matplotlib would fail to draw these as mathematics, and would hide the last from a legend.
NAME, OBSERVED, LABEL, KEY = "a$_^$", "y$^_$", "$__$ [x]", "_fit $^^$"
X = pd.Series(np.linspace(1, 2, 40), name="x$^^$")


@pytest.fixture(scope="module")
def model():
    y = np.random.default_rng(0).normal(2 * X, 0.2)
    y[7] += 5
    with pm.Model(coords={"term": [LABEL], "row": [f"{LABEL}{i}" for i in range(40)]}) as model:
        mu = pm.Normal(NAME, 0, 5, dims="term")[0] * pm.Data("x", X, dims="row")
        pm.Normal(OBSERVED, mu, 0.2, observed=y, dims="row")
    return model


@pytest.fixture(scope="module")
def fits(model):
    options = {"model": model, "random_seed": 0, "progressbar": False}
    return {
        KEY: gvi.sample(loss=gvi.BetaLoss(1.25), **options),
        "VI": gvi.sample(300, chains=1, **options),
    }


PLOTS = {
    "posterior": lambda fits, model: (fits, f"{NAME}[{LABEL}]"),
    "forest": lambda fits, model: (fits,),
    "predictive": lambda fits, model: ({KEY: gvi.predict(fits[KEY], model)}, X),
    "observation_weights": lambda fits, model: (fits[KEY],),
    "influence": lambda fits, model: ({KEY: gvi.influence(fits[KEY], model)},),
    "convergence": lambda fits, model: (fits,),
    "sweep": lambda fits, model: (gvi.sweep("beta", [1, 1.25], model=model, random_seed=0),),
    "tuning": lambda fits, model: (gvi.tune([1, 1.25], model=model, random_seed=0),),
}


@pytest.mark.parametrize("name", plots.__all__)
def test_each_plot_draws_on_the_given_axes_with_plain_labels(fits, model, name):
    arguments, ax = PLOTS[name](fits, model), plt.subplots()[1]

    assert getattr(plots, name)(*arguments, ax=ax) is ax

    ax.figure.canvas.draw()
    # A forest's rows carry their own names, and a sweep's one line is named on its axis.
    assert ax.get_xlabel() and (ax.get_ylabel() or name == "forest") and len(plt.get_fignums()) == 1
    if name == "sweep":
        assert ax.get_ylabel().replace("\\$", "$").strip() == NAME
        return
    legend = [x.get_text().replace("\\$", "$").strip() for x in ax.get_legend().get_texts()]
    assert legend and (KEY in legend or name in ("observation_weights", "tuning"))


def test_the_forest_shows_fits_with_different_chains_and_draws(fits):
    ax = plots.forest(fits, prob=0.5)
    for idata, bars in zip(fits.values(), ax.collections, strict=True):
        assert_allclose(bars.get_segments()[0][:, 0], idata.posterior[NAME].quantile([0.25, 0.75]))


def test_the_density_is_that_of_the_draws(fits):
    grid, density = plots.posterior(fits[KEY], f"{NAME}[{LABEL}]").lines[0].get_data()
    exact = stats.norm(*stats.norm.fit(fits[KEY].posterior[NAME].values)).pdf(grid)
    assert_allclose(density, exact, atol=0.08 * exact.max())


def test_the_band_follows_unsorted_rows(fits, model):
    x = [3.0, 1.0, 2.0]
    ax = plots.predictive(gvi.predict(fits[KEY], model, {"x": x}, random_seed=0), x)
    assert_allclose(ax.lines[0].get_data(), [[1, 2, 3], [2, 4, 6]], atol=0.15)


def test_the_ignored_row_is_named(fits):
    texts = [x.get_text() for x in plots.observation_weights(fits[KEY]).findobj(Text)]
    assert LABEL.replace("$", "\\$") + "7" in texts


def test_a_curve_is_drawn_against_its_values(fits, model):
    curve = gvi.influence(fits[KEY], model, values=[3, 1, 2])
    assert_allclose(plots.influence(curve).lines[0].get_xdata(), [1, 2, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fits: plots.posterior(fits, NAME), "one entry"),
        (lambda fits: plots.posterior(fits, "b"), "Choose from"),
        (lambda fits: plots.forest(fits, prob=90), "prob"),
        (lambda fits: plots.predictive(fits, X), "gvi.predict"),
        (lambda fits: plots.influence(fits), "gvi.influence"),
        (lambda fits: plots.sweep(fits), "gvi.sweep"),
    ],
)
def test_bad_input_is_refused(fits, call, message):
    with pytest.raises(gvi.GVIError, match=message):
        call(fits)


@pytest.mark.slow
def test_the_package_imports_without_matplotlib():
    # ArviZ 0.x itself needs Matplotlib, so it is blocked only once PyMC is in.
    script = (
        "import sys, pymc; sys.modules['matplotlib'] = sys.modules['matplotlib.pyplot'] = None;"
        "import pymc_gvi; pymc_gvi.plots.forest"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_convergence_names_a_fit_that_has_no_history():
    idata = gvi.conjugate.GaussianLinear([0], 1, 1).sample(5)
    with pytest.raises(gvi.GVIError, match="'exact' has no history"):
        gvi.plots.convergence({"exact": idata})


def test_a_named_column_labels_the_predictive_axis():
    group = xr.Dataset({"y": (("chain", "draw", "row"), np.zeros((1, 5, 2)))})
    ax = gvi.plots.predictive(to_arviz({"predictions": group}), pd.DataFrame({"dose": [1, 2]}))
    assert ax.get_xlabel() == "dose"
