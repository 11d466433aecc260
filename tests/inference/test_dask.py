"""Dask's partitions, on two worker processes, must give what a table in memory gives."""

import os

import numpy as np
import pandas as pd
import pytest
from helpers import STREAMED, assert_same_fit, streamed_table

import bayesfound as bf

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    # Even without a dashboard the scheduler listens for one, by default on every interface.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs=quiet,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def table():
    return streamed_table()


@pytest.fixture
def frame(table):
    return dd.from_pandas(table, npartitions=5)


@pytest.mark.parametrize("name", STREAMED)
def test_the_mode_is_that_of_the_table_in_memory(client, table, frame, name):
    formula, options = STREAMED[name]
    model = bf.Model(formula, frame, **options)

    assert_same_fit(model.map(), bf.Model(formula, table, **options).map(), table)
    assert not model._rows.is_loaded


@pytest.mark.parametrize("name", ["groups", "binary"])
def test_the_draws_are_those_of_the_table_in_memory(client, table, frame, name):
    formula, options = STREAMED[name]
    model = bf.Model(formula, frame, **options)

    assert_same_fit(model.sample(seed=1), bf.Model(formula, table, **options).sample(seed=1), table)
    assert not model._rows.is_loaded


def test_a_fit_survives_the_loss_of_a_worker(client, table, frame, tmp_path):
    armed, (formula, options) = str(tmp_path / "armed"), STREAMED["binary"]

    def fragile(part):
        try:
            os.remove(armed)
        except FileNotFoundError:
            return part
        os._exit(1)

    model = bf.Model(formula, frame.map_partitions(fragile, meta=frame._meta), **options)
    before = set(client.run(os.getpid).values())
    open(armed, "w").close()

    fit = model.map()

    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1
    assert_same_fit(fit, bf.Model(formula, table, **options).map(), table)


def test_a_gaussian_posterior_takes_no_pass_after_the_model_is_made(table, frame):
    import dask

    seen = []
    counted = frame.map_partitions(lambda part: seen.append(len(part)) or part, meta=frame._meta)

    with dask.config.set(scheduler="synchronous"):
        model = bf.Model("y ~ x + s(z)", counted)
        passes = sum(seen) / len(table)
        repr(model.sample(seed=0))

    # Counting the rows, the knots, the response's check, and the factor.
    assert passes == sum(seen) / len(table) == 4


def test_empty_partitions_a_named_index_and_unknown_categories(table):
    rows = table.sort_values("f").set_index("z")
    frame = dd.from_pandas(rows, npartitions=12, sort=False)
    frame = frame[frame.f != "b"].astype({"f": "category"})

    fit = bf.Model("y ~ f + s(z)", frame).map()

    assert_same_fit(
        fit, bf.Model("y ~ f + s(z)", table[table.f != "b"]).map(), table.query("f != 'b'")
    )


def test_errors_on_a_worker_keep_their_message(client, table):
    frame = dd.from_pandas(table.assign(count=np.where(table.index == 2900, -1, 1)), npartitions=3)

    with pytest.raises(bf.BayesfoundError, match="count cannot be used in row 2900"):
        bf.Model("count ~ x", frame, family="poisson")
    with pytest.raises(bf.BayesfoundError, match="no rows"):
        bf.Model("y ~ x", frame[frame.x > 99])


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda data: bf.Model("y ~ gp(z)", data), r"gp\(z\)"),
        (lambda data: bf.Model("y ~ nn(z)", data), r"nn\(z\)"),
        (lambda data: bf.Model("y ~ x", data, family="laplace"), "laplace family"),
        (lambda data: bf.Model("y ~ lasso(x, z)", data).map(), "lasso"),
        (lambda data: bf.Model("y ~ x", data).sample(engine="nuts"), "NUTS"),
        (
            lambda data: bf.Model("count ~ horseshoe(x, z)", data, family="poisson").sample(),
            "horse",
        ),
    ],
)
def test_what_cannot_run_in_parts_says_so(frame, work, named):
    with pytest.raises(bf.BayesfoundError, match=f"{named}.* cannot run on Dask"):
        work(frame)


def test_predictions_for_a_dask_frame(table, frame):
    fit = bf.Model("y ~ x + f", table).map()

    pd.testing.assert_frame_equal(fit.predict(frame), fit.predict(table))
