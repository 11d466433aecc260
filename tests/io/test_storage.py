"""`save` and `load`."""

import dataclasses
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import arviz_stats
import h5py
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from saved_fits import FOLDER, NAMES, answers, build
from scipy import linalg

import bayesfound as bf
from bayesfound.base.records import SCHEMAS
from bayesfound.io import netcdf


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, fits = tmp_path_factory.mktemp("saved"), {name: build(name) for name in NAMES}
    for name, fit in fits.items():
        fit.save(folder / f"{name}.nc")
    return folder, fits


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)


def test_a_new_process_predicts_the_same(saved):
    folder, fits = saved
    script = (
        "import json, sys, bayesfound as bf, saved_fits;"
        "print(json.dumps([saved_fits.answers(bf.load(path)) for path in sys.argv[1:]]))"
    )
    command = [sys.executable, "-c", script, *(folder / f"{name}.nc" for name in fits)]

    done = subprocess.run(command, capture_output=True, check=True, cwd=Path(__file__).parents[1])

    for found, fit in zip(json.loads(done.stdout), fits.values(), strict=True):
        assert_same(found, answers(fit), 1e-12)


@pytest.mark.filterwarnings("ignore::bayesfound.BayesfoundWarning")
@pytest.mark.parametrize("name", ["poisson", "scale", "classes"])
def test_a_loaded_fit_is_whole(saved, name):
    fit, loaded = saved[1][name], bf.load(saved[0] / f"{name}.nc")

    assert repr(loaded) == repr(fit)
    assert repr(loaded.check()) == repr(fit.check())
    pd.testing.assert_frame_equal(loaded.effect("x"), fit.effect("x"))
    xr.testing.assert_equal(*(f.predict_draws(kind="observation") for f in (loaded, fit)))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.nc")), ids=lambda path: path.stem)
def test_files_of_every_released_format_open(path, tmp_path):
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]

    bf.load(path).save(tmp_path / "again.nc")

    for each in (path, tmp_path / "again.nc"):
        assert_same(answers(bf.load(each)), expected, 1e-7)


def test_the_current_format_has_its_files():
    found = FOLDER.glob(f"format-{netcdf.FORMAT}/*.nc")

    assert sorted(path.stem for path in found) == sorted(NAMES)


def test_every_record_names_its_own_arguments():
    """A field that is left out of a record would be lost without a word."""
    assert callable(bf.load)
    for kind, schema in SCHEMAS.items():
        if dataclasses.is_dataclass(schema.make) and not hasattr(schema.make, "_stored"):
            arguments = inspect.signature(schema.make).parameters
            assert set(schema.fields.values()) == arguments.keys(), kind


def test_loading_factorises_nothing_that_could_flip_a_sign(wave, path, monkeypatch):
    fit = bf.Model("y ~ s(x)", wave, priors="flat").map()
    fit.save(path)
    expected = fit.predict({"x": [0.3, 0.95]})
    for module in (np.linalg, linalg):
        for name in ("eigh", "svd", "qr"):
            monkeypatch.setattr(module, name, None)

    np.testing.assert_allclose(bf.load(path).predict({"x": [0.3, 0.95]}), expected, 0, 1e-12)


def test_arviz_opens_the_file(mixed, path):
    fit = bf.Model("y ~ x + s(z) + (1|f)", mixed).sample(seed=0)
    fit.save(path)

    with xr.open_datatree(path) as tree:
        means = arviz_stats.summary(tree, var_names=["coef"], round_to="none")["mean"]
        np.testing.assert_array_equal(tree["observed_data"]["y"], mixed["y"])

    np.testing.assert_allclose(means, fit.coef)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(list("ab/éa"), name="who"),
        pd.date_range("2024-03-30", periods=5, tz="Europe/Paris")._with_freq(None),
        pd.MultiIndex.from_arrays([list("aabbc"), [1, 2, 1, 2, 1]], names=["p", "q"]),
        pd.Index([1, "a", 2.5, "b", 3], dtype=object),
    ],
)
def test_the_rows_keep_their_index(line, path, index):
    bf.Model("y ~ x", line.set_axis(index)).map().save(path)

    pd.testing.assert_index_equal(bf.load(path).predict().index, index)


def test_without_data_no_training_value_is_in_the_file(mixed, path):
    table = mixed.set_axis([f"patient {i}" for i in mixed.index])
    for fit in (m := bf.Model("y ~ x + a + s(z, k=5) + (1|f)", table)).map(), m.sample(seed=0):
        fit.save(path, data=False)
        content, loaded = path.read_bytes(), bf.load(path)

        assert b"patient" not in content
        assert not any(value.tobytes() in content for value in table[["x", "a", "y"]].values.flat)
        pd.testing.assert_frame_equal(loaded.predict(table), fit.predict(table))
        assert loaded.check(table).table.equals(fit.check(table).table)
        for method in (loaded.predict, loaded.loo, loaded.check):
            with pytest.raises(bf.BayesfoundError, match="saved without them"):
                method()


def test_without_data_no_cross_product_is_in_the_file(mixed, path):
    columns = mixed[["x", "a", "y"]].to_numpy()
    factor = np.linalg.qr(columns - columns.mean(axis=0), mode="r")
    products = np.abs([(factor.T @ factor)[np.triu_indices(3, 1)], factor[np.triu_indices(3, 1)]])

    def found(data):
        fit.save(path, data=data)
        with xr.open_datatree(path) as tree:
            stored = np.abs(tree["bayesfound"]["float64"].to_numpy())
        return np.isclose(stored[:, None], products.ravel()[None], rtol=1e-9, atol=0).any()

    for fit in (m := bf.Model("y ~ x + a", mixed)).map(), m.sample(seed=0):  # noqa: B007
        assert found(data=True)
        assert not found(data=False)
    for needs_them in (bf.load(path).log_evidence, bf.load(path)._refit_mode):
        with pytest.raises(bf.BayesfoundError, match="saved without them"):
            needs_them()


@pytest.mark.parametrize(
    ("formula", "posterior_gives_it_away"),
    [
        ("y ~ x + rare", True),
        ("y ~ x + ridge(rare)", True),
        ("y ~ x + (1|rare)", False),
        ("y ~ s(x, k='all')", False),
    ],
)
def test_a_fit_that_singles_out_a_row_is_not_saved_without_data(
    mixed, path, formula, posterior_gives_it_away
):
    model = bf.Model(formula, mixed.head(30).assign(rare=["only", *"abc" * 9, "a", "b"]))
    mode, posterior = model.map(), model.sample(seed=0)

    for fit in [mode, posterior] if posterior_gives_it_away else [mode]:
        with pytest.raises(bf.BayesfoundError, match=r"(row 0|rows 0, 1|1 group).*read back"):
            fit.save(path, data=False)
    assert not path.exists()
    if not posterior_gives_it_away:
        posterior.save(path, data=False)


def test_a_frequency_weight_does_not_hide_a_row(mixed, path):
    table = mixed.head(30).assign(rare=["only", *["usual"] * 29], n=2)

    for formula in ("y ~ x + rare", "y ~ x + (1|rare)"):
        with pytest.raises(bf.BayesfoundError, match=r"(row 0|1 group).*read back"):
            bf.Model(formula, table, freq_weights="n").map().save(path, data=False)


def test_a_small_network_is_saved_without_data(mixed, path):
    fit = bf.Model("y ~ nn(x, z, hidden=2, lam=1)", mixed).map()

    fit.save(path, data=False)

    pd.testing.assert_frame_equal(bf.load(path).predict(mixed), fit.predict(mixed))


def test_fits_that_are_made_of_rows_refuse_to_leave_them_out(saved, mixed, path):
    fits = [saved[1]["machine"], saved[1]["average"], bf.knn("y ~ x", mixed)]
    fits += [bf.local("y ~ x", mixed), bf.Model("y ~ gp(x, width=1)", mixed).map()]
    fits += [bf.Model("y ~ rbf(x, z, width=1)", mixed).map()]  # Some clusters are single rows.

    for fit in fits:
        with pytest.raises(bf.BayesfoundError, match="rows"):
            fit.save(path, data=False)
    assert not path.exists()


def test_a_failed_write_leaves_the_old_file_whole(saved, path, monkeypatch):
    saved[1]["event"].save(path)
    before = path.read_bytes()

    def fail(file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(netcdf, "_digest", fail)
    with pytest.raises(bf.BayesfoundError, match="No space left"):
        saved[1]["gamma"].save(path)

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_damage_is_refused_or_harmless(saved, path):
    content, rng = (saved[0] / "event.nc").read_bytes(), np.random.default_rng(0)
    expected, refusals = answers(saved[1]["event"]), 0
    for size in (0, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(bf.BayesfoundError, match="damaged"):
            bf.load(path)
    for place in rng.integers(len(content), size=40):
        path.write_bytes(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        try:
            assert_same(answers(bf.load(path)), expected, 0)
        except bf.BayesfoundError:
            refusals += 1
    assert refusals > 20


def test_other_files_are_named_for_what_they_are(saved, path):
    with pytest.raises(bf.BayesfoundError, match="Cannot read"):
        bf.load(path)
    path.write_bytes(pickle.dumps([1]))
    with pytest.raises(bf.BayesfoundError, match="not a saved fit"):
        bf.load(path)
    xr.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(bf.BayesfoundError, match="holds no bayesfound fit"):
        bf.load(path)
    saved[1]["event"].save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["bayesfound_format"] = netcdf.FORMAT + 1
    with pytest.raises(bf.BayesfoundError, match="newer bayesfound"):
        bf.load(path)


@pytest.mark.parametrize("name", ["print", "builtins.print"])
def test_a_file_can_name_only_a_listed_record(path, name, monkeypatch, capsys):
    objects = [{"record": name, "fields": {"end": "ran"}}]
    monkeypatch.setattr(netcdf, "encode", lambda *_: (objects, {}))
    netcdf.write(None, {}, path, True)

    with pytest.raises(bf.BayesfoundError, match="not a saved fit"):
        bf.load(path)
    assert capsys.readouterr().out == ""


def test_a_prior_of_the_users_own_class_is_left_out(line, path):
    class Mine(dist.HalfNormal):
        pass

    fit = bf.Model("y ~ x", line, priors={"sigma": Mine(1.0)}).sample(seed=0)
    fit.save(path)

    pd.testing.assert_frame_equal(bf.load(path).predict(), fit.predict())
    with pytest.raises(bf.BayesfoundError, match="holds no code"):
        bf.load(path).log_evidence()
