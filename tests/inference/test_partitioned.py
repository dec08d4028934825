"""Fits on Dask, against the same fit in memory."""

import gc
import time
import weakref
from contextlib import contextmanager

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from distributed import Client, LocalCluster, get_worker, wait

import pymc_gvi as gvi
from pymc_gvi.graph.model import ModelGraph
from pymc_gvi.inference.objective import spilling
from pymc_gvi.inference.objective.scored import Scored
from pymc_gvi.inference.objective.spilling import Partition

SITES = ["north", "south", "east"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=3000), np.sort(rng.integers(0, 3, 3000))
    y = site + 2 * x + rng.normal(size=3000) + 30 * (rng.random(3000) < 0.05)
    return pd.DataFrame({"x": x, "site": site, "y": y})


@contextmanager
def make_client(**options):
    options |= {
        "processes": False,
        "dashboard_address": None,
        "host": "127.0.0.1",
        "protocol": "tcp",
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as x,
    ):
        yield x


@pytest.fixture
def client():
    with make_client() as x:
        yield x


@pytest.fixture
def cramped_client(memory_limit):
    """Workers that spill every partition. They share this process, whose size is not theirs."""
    shares = {"target": 1e-6, "spill": False, "pause": False}
    with (
        dask.config.set({f"distributed.worker.memory.{k}": x for k, x in shares.items()}),
        make_client(memory_limit=memory_limit) as x,
    ):
        yield x


def make_build(x=lambda rows: rows.x, sites=lambda rows: SITES, centre=lambda rows: 0):
    def build(rows):
        with pm.Model(coords={"site": sites(rows)}) as model:
            # A prior that is tight and off centre shows whether it counts once.
            level = pm.Normal("level", centre(rows), 0.1, dims="site")
            mean = level[rows.site.to_numpy()] + pm.Normal("slope", 0, 5) * x(rows).to_numpy()
            pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=rows.y.to_numpy())
        return model

    return build


def assert_same(first, second):
    for name in ("level", "slope", "sigma"):
        a, b = (x.posterior[name].values.reshape(4000, -1) for x in (first, second))
        np.testing.assert_allclose(b.mean(axis=0), a.mean(axis=0), atol=0.1 * a.std(axis=0).min())
        np.testing.assert_allclose(b.std(axis=0), a.std(axis=0), rtol=0.03)


@pytest.mark.slow
def test_parquet_on_the_default_cluster_equals_the_fit_in_memory(table, tmp_path):
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path)
    model = gvi.Partitioned(make_build(), dd.read_parquet(tmp_path))
    fits = [gvi.sample(model=x, random_seed=1) for x in (make_build()(table), model)]
    assert_same(*fits)
    assert list(fits[1].posterior["site"].values) == SITES
    model.client.close()


@pytest.mark.slow
def test_robust_fit_survives_the_loss_of_a_worker(table, client):
    def close_a_worker(approx, losses, step):
        worker = max(client.cluster.workers.values(), key=lambda x: len(x.data))
        if worker.data and len(client.nthreads()) == 2:
            client.sync(worker.close)

    frame = dd.from_pandas(table, npartitions=4)
    options = {"loss": gvi.BetaLoss(1.25), "starts": 1, "random_seed": 1}
    inference = gvi.GVI(model=gvi.Partitioned(make_build(), frame, client), **options)
    remote = inference.fit(callbacks=[close_a_worker]).sample(1000, chains=4)
    assert len(client.nthreads()) == 1
    assert_same(gvi.sample(model=make_build()(table), **options), remote)


def build_with_a_matrix(rows):
    X = np.column_stack([rows.x, np.eye(3)[rows.site]])
    with pm.Model() as model:
        b = pm.math.concatenate([pm.Normal("slope", shape=1), pm.Normal("level", shape=3)])
        pm.Normal("y", pm.math.dot(X, b), pm.HalfNormal("sigma", 5), observed=rows.y.to_numpy())
    return model


@pytest.mark.parametrize("memory_limit", ["1GB"])
@pytest.mark.slow
def test_partitions_that_spill_to_disk_give_the_same_fit(table, cramped_client):
    table = pd.concat([table] * 4, ignore_index=True)
    model = gvi.Partitioned(build_with_a_matrix, dd.from_pandas(table, 2), cramped_client)
    approx = gvi.fit(model=model, random_seed=1)
    assert any(worker.data.slow for worker in cramped_client.cluster.workers.values())
    local = gvi.sample(model=build_with_a_matrix(table), random_seed=1)
    assert_same(local, approx.sample(1000, chains=4))


@pytest.mark.parametrize("memory_limit", ["1MB"])
@pytest.mark.slow
def test_a_spilled_partition_frees_its_rows_without_automatic_collection(table, cramped_client):
    def load(rows):
        data = {"y": Scored.of(ModelGraph(build_with_a_matrix(rows)).scorable["y"], gvi.LogLoss())}
        get_worker().watched = weakref.ref(data["y"].observation.logp)
        return Partition(data)

    gc.disable()
    try:
        worker = cramped_client.cluster.workers[0]
        future = cramped_client.submit(load, table, workers=[worker.address])
        wait(future)
        assert future.key in worker.data.slow
        for _ in range(300):  # the worker lets go on a thread of its own
            if worker.watched() is None:
                break
            time.sleep(0.1)
        assert worker.watched() is None
        assert worker.data[future.key].data["y"].term.data.flags.aligned
    finally:
        gc.enable()


def test_a_partition_that_is_being_freed_cannot_be_reached(table, monkeypatch):
    seen = []
    monkeypatch.setattr(spilling, "_share_of_worker", lambda nbytes: 1.0)
    data = {"y": Scored.of(ModelGraph(make_build()(table)).scorable["y"], gvi.LogLoss())}
    partition = Partition(data)
    cached = weakref.ref(partition)
    monkeypatch.setattr(spilling, "release", lambda share: seen.append(cached()))
    del partition
    assert seen == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": lambda rows: rows.x - rows.x.mean()}, "'y'.*sum over its halves"),
        ({"sites": lambda rows: [f"{x} {len(rows)}" for x in SITES]}, "'level' differ"),
        ({"centre": lambda rows: rows.y.mean()}, "prior differs"),
    ],
)
@pytest.mark.slow
def test_build_that_looks_across_rows_is_refused(table, client, options, message):
    frame = dd.from_pandas(table, npartitions=2)
    with pytest.raises(gvi.GVIError, match=message):
        gvi.GVI(model=gvi.Partitioned(make_build(**options), frame, client))


@pytest.mark.slow
def test_workers_that_share_the_process_leave_it_its_compiler(table, client):
    def build(rows):
        with pytensor.config.change_flags(cxx=""):  # as PyTensor does, but for long enough to meet
            time.sleep(0.05)
        return make_build()(rows)

    before = pytensor.config.cxx
    model = gvi.Partitioned(build, dd.from_pandas(table, npartitions=4), client)
    with pytest.raises(gvi.GVIError, match="model of a subsample"):
        gvi.gibbs_model(gvi.LogLoss(), model=model)
    assert pytensor.config.cxx == before


def test_pandas_frame_is_refused(table):
    with pytest.raises(gvi.GVIError, match="from_pandas"):
        gvi.Partitioned(make_build(), table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign(kind=x.site.astype("category")), "different categories in 'kind'"),
        (lambda x: x.assign(y=x.y.where(x.index != 2998)), "missing values in 'y'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_partitions_that_would_be_misread_are_refused(table, client, change, message):
    frame = dd.from_pandas(table, 3).map_partitions(change, enforce_metadata=False)
    with pytest.raises(gvi.GVIError, match=message):
        gvi.sample(model=gvi.Partitioned(make_build(), frame, client))


@pytest.mark.slow
def test_a_sample_of_many_rows_gives_the_exact_posterior(client):
    x = np.random.default_rng(0).normal(size=(2, 200_000))
    table = pd.DataFrame({"x": x[0], "y": 2 * x[0] + x[1]}).sort_values("y", ignore_index=True)

    def build(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.Flat("slope") * rows.x.to_numpy(), 1, observed=rows.y.to_numpy())
        return model

    model = gvi.Partitioned(build, dd.from_pandas(table, 3), client)
    slope, sd = gvi.sample(model=model, random_seed=0).posterior["slope"], (x[0] @ x[0]) ** -0.5
    assert abs(slope.mean() - table.x @ table.y * sd**2) < 0.06 * sd
    assert slope.std() == pytest.approx(sd, rel=0.05)


@pytest.mark.slow
def test_update_gives_the_fresh_fit(table, client):
    old, new = (
        gvi.Partitioned(make_build(), dd.from_pandas(x, 2), client) for x in (table[::2], table)
    )
    options = {"loss": gvi.BetaLoss("auto"), "random_seed": 1}
    found = gvi.update(gvi.sample(model=old, **options), new, random_seed=1)
    assert_same(gvi.sample(model=make_build()(table), **options), found)
