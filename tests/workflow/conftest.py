import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_gvi as gvi
from pymc_gvi.compat import to_arviz


@pytest.fixture(scope="session")
def normal_model():
    """Build a Normal model of y, in the given units, with its sd free unless one is given."""

    def build(y, sigma=None, unit=1.0):
        with pm.Model() as model:
            mu = pm.Normal("mu", 0, 10 * unit)
            sd = pm.HalfNormal("sigma", 10 * unit) if sigma is None else sigma
            pm.Normal("y", mu, sd, observed=np.asarray(y) * unit)
        return model

    return build


@pytest.fixture(scope="session")
def sample():
    def run(model, draws=1000, **options):
        return gvi.sample(draws, model=model, random_seed=0, progressbar=False, **options)

    return run


@pytest.fixture(scope="session")
def foreign():
    """Wrap arrays of chains by draws as the ArviZ data of some other sampler."""

    def group(arrays):
        return xr.Dataset(
            {
                name: (["chain", "draw", *(f"{name}_dim_{i}" for i in range(x.ndim - 2))], x)
                for name, x in arrays.items()
            }
        )

    return lambda **groups: to_arviz({name: group(x) for name, x in groups.items()})


@pytest.fixture(scope="session")
def sites():
    """A hierarchy on pm.Data, in which every 20th row is shifted by 20 sds."""
    rng = np.random.default_rng(115)
    names = ["north", "south", "east", "west", "coast", "hills"]
    site, x = np.arange(120) % 6, rng.normal(size=120)
    y = rng.normal(1.0, 1.5, 6)[site] + 2.0 * x + rng.normal(0, 0.5, 120)
    y[::20] += 10.0
    with pm.Model(coords={"site": names, "row": [f"r{i}" for i in range(120)]}) as model:
        x, site = pm.Data("x", x, dims="row"), pm.Data("site_index", site, dims="row")
        grand, tau = pm.Normal("grand", 0, 5, initval=1.0), pm.LogNormal("tau", 0, 0.5)
        level = pm.Normal("level", grand, tau, dims="site")
        mu = pm.Deterministic("mu", level[site] + pm.Normal("slope", 0, 5) * x, dims="row")
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("y", mu, sigma, observed=pm.Data("y_data", y, dims="row"), dims="row")
    return model


@pytest.fixture(scope="session")
def robust(sites, sample):
    return sample(sites, loss=gvi.BetaLoss(1.25), log_likelihood=True)


@pytest.fixture
def client():
    distributed = pytest.importorskip("distributed")
    options = {
        "processes": False,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
