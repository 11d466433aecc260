"""Files read a block at a time must give what a table in memory gives."""

import csv
import io
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import STREAMED, assert_same_fit, streamed_table

import bayesfound as bf
from bayesfound.cli import main
from bayesfound.data import distinct, file_parts, partitions, streamed
from bayesfound.model import training


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(file_parts, "PART_ROWS", 700)


@pytest.fixture(scope="module")
def table():
    return streamed_table()


def written(table, path, **options):
    if path.suffix == ".csv":
        table.to_csv(path, index=False, **options)
    else:
        table.to_parquet(path, **options)
    return bf.File(path, stream=True)


@pytest.mark.parametrize("name", STREAMED)
def test_the_mode_is_that_of_the_table_in_memory(table, tmp_path, name):
    formula, options = STREAMED[name]
    suffix = "csv" if list(STREAMED).index(name) % 2 else "parquet"
    model = bf.Model(formula, written(table, tmp_path / f"rows.{suffix}"), **options)

    assert_same_fit(model.map(), bf.Model(formula, table, **options).map(), table)
    assert not model._rows.is_loaded


@pytest.mark.parametrize("name", ["additive", "groups", "binary"])
def test_the_draws_are_those_of_the_table_in_memory(table, tmp_path, name):
    formula, options = STREAMED[name]
    model = bf.Model(formula, written(table, tmp_path / "rows.parquet"), **options)

    assert_same_fit(model.sample(seed=1), bf.Model(formula, table, **options).sample(seed=1), table)
    assert not model._rows.is_loaded


def test_rows_beyond_those_whose_columns_are_kept(monkeypatch):
    table, (formula, options) = streamed_table(40_000), STREAMED["binary"]
    expected = bf.Model(formula, table, **options).map()
    monkeypatch.setattr(training, "KEPT_VALUES", 200_000)

    model = bf.Model(formula, table, **options)

    assert_same_fit(model.map(), expected, table)
    assert 0 < len(model._model.blocks.rest) < len(table)


def test_a_search_that_starts_from_a_sample_takes_the_same_one(tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_ROWS", 9000)
    table, (formula, options) = streamed_table(40_000), STREAMED["counts"]
    model = bf.Model(formula, written(table, tmp_path / "rows.parquet"), **options)

    assert_same_fit(model.map(), bf.Model(formula, table, **options).map(), table)
    assert not model._rows.is_loaded


def test_many_rows_agree_with_statsmodels():
    """Their search starts from a sample, and takes short cuts that few rows do not."""
    import statsmodels.formula.api as smf

    table = streamed_table(60_000)
    expected = smf.logit("event ~ x + z + f", table).fit(disp=0, tol=1e-13)

    fit = bf.Model("event ~ x + z + f", table, family="bernoulli", priors="flat").map()

    np.testing.assert_allclose(fit.coef, expected.params[fit.coef.index], atol=1e-9)
    np.testing.assert_allclose(fit.summary().sd, expected.bse[fit.coef.index], rtol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 300])
def test_a_rare_level_that_separates_is_found_among_many_rows(count):
    table = streamed_table(60_000)
    table = table.assign(rare=table.index < count, event=table.event.mask(table.index < count, 1))

    with pytest.raises(bf.BayesfoundError, match=r"separation.*rare"):
        bf.Model("event ~ x + rare", table, family="bernoulli", priors="flat").map()


@pytest.mark.parametrize("seed", range(5))
def test_distinct_values_do_not_depend_on_order_or_blocks(monkeypatch, seed):
    monkeypatch.setattr(distinct, "MOST_VALUES", 256)
    rng = np.random.default_rng(seed)
    values = rng.normal(size=20_000).round(seed + 1)

    def gathered(blocks):
        parts = [
            distinct.Distinct.of(part) for part in np.array_split(rng.permutation(values), blocks)
        ]
        while len(parts) > 1:
            parts.append(parts.pop(rng.integers(len(parts))).merged(parts.pop(0)))
        return parts[0].values()

    found, exact = gathered(1), np.unique(values)

    np.testing.assert_array_equal(found, gathered(37))
    assert (found[0], found[-1]) == (exact[0], exact[-1])
    assert min(100, len(exact)) <= len(found) <= 258
    assert np.mean(exact <= np.median(found)) == pytest.approx(0.5, abs=0.12)


def late(first, last, count=2000):
    """Cells whose last hundred, in another block, are unlike the rest."""
    return [*np.resize(first, count - 100), *np.resize(last, 100)]


CELLS = {
    "a level that comes late": late(["b", "c"], ["a"]),
    "whole numbers, then not": late(["1", "2", "4"], ["2.5"]),
    "numbers, then codes": late(["10", "20"], ["01", "1"]),
    "nothing, then numbers": late([""], ["1", "2", "4"]),
    "nothing, then labels": late(["NA"], ["left", "right"]),
    "dates that only the end settles": late(["01/02/2024", "03/02/2024"], ["25/02/2024"]),
    "versions, until the end shows dates": late(["3.9.10", "3.10.11"], ["25.2.24"]),
    "a decimal comma that comes late": late(["1.234", "2.345"], ['"1.234,5"']),
    "NA among codes": late(["NA"], ["EU", "US"]),
    "padded cells": late(["1", "2"], [" 3", " 5.5 "]),
    "truth values": late(["TRUE"], ["false"]),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_column_is_read_as_the_whole_file_would_have_it(tmp_path, name):
    noise = np.random.default_rng(0).normal(size=2000)
    lines = [f"{y:.4f},{cell}" for y, cell in zip(noise, CELLS[name], strict=True)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["A title", "", "Y,x", *lines, ""]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bf.BayesfoundWarning)
        whole, parts = (bf.Model("y ~ x", bf.File(path, stream=s)) for s in (False, True))

    assert repr(parts) == repr(whole)
    assert parts._rows.types == whole._rows.types
    pd.testing.assert_frame_equal(parts.map().predict(), whole.map().predict(), rtol=1e-9)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (late(["1", "2", "3"], ["oops"]), "'oops' in line 1902"),
        (late(["Male"], ["male"]), "both 'Male' and 'male'"),
        (late(["1", "2"], ["3,4"]), "Line 1902 .* more cells"),
        (late(["1", "2"], ["inf"]), "infinite in line"),
        (late(["01/02/2024"], ["03/02/2024"]), "day first or month first"),
        (late(["3.9.10", "3.10.11"], ["3.13.12"]), "a date or a version number"),
        ([*late(["1", "2"], ["3"]), '"4', "5"], "'\"4' in line 2002"),
    ],
)
def test_faults_far_into_a_file_are_named(tmp_path, cells, message):
    (path := tmp_path / "rows.csv").write_text("\n".join(["y,x", *(f"1,{x}" for x in cells)]))

    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", bf.File(path, stream=True))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_spreadsheets_text_file(table, tmp_path, encoding):
    table = table[["y", "x", "f"]].replace({"f": {"c": "Zürich"}})
    file = written(table, tmp_path / "rows.csv", sep=";", decimal=",", encoding=encoding)

    assert_same_fit(bf.Model("y ~ x + f", file).map(), bf.Model("y ~ x + f", table).map(), table)


def test_parquets_own_types_and_index(table, tmp_path):
    rows = table.assign(
        f=pd.Categorical(table.f, ["unused", "c", "a", "b"]),
        k=table.trials.astype("Int64").mask(table.index == 2500),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(table.g, "D"),
    ).set_index("day")
    file, formula = (
        written(rows, tmp_path / "rows.parquet", row_group_size=999),
        "y ~ f + C(k) + day",
    )

    with pytest.warns(bf.BayesfoundWarning, match=r"1 row of 3,000 .*\(k: 1\)"):
        parts, whole = (bf.Model(formula, data).map() for data in (file, rows))

    pd.testing.assert_series_equal(parts.coef, whole.coef, rtol=1e-8)
    pd.testing.assert_frame_equal(parts.predict(), whole.predict(), rtol=1e-8)


def test_a_stored_range_index_and_a_block_of_nulls(table, tmp_path):
    rows = table.assign(k=table.trials.astype("Int64").mask(table.index < 800))
    rows = rows.set_axis(pd.RangeIndex(10, 6010, 2, name="time"))
    file = written(rows, tmp_path / "rows.parquet")

    with pytest.warns(bf.BayesfoundWarning, match="800 rows"):
        parts, whole = (bf.Model("y ~ time + C(k)", data).map() for data in (file, rows))

    pd.testing.assert_frame_equal(parts.predict(), whole.predict(), rtol=1e-8)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"x": "a"}, "numbers in some files .* labels in others"),
        ({"x": pd.Timestamp("2024-01-01")}, "dates in others"),
        ({}, "1.parquet has no column 'x'"),
    ],
)
def test_files_that_disagree_are_refused(table, tmp_path, later, message):
    (folder := tmp_path / "rows.parquet").mkdir()
    written(table[["y", "x"]], folder / "0.parquet")
    written(table[["y"]].assign(**later), folder / "1.parquet")

    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", bf.File(folder, stream=True))


def test_a_column_of_lists_is_refused(table, tmp_path):
    file = written(table.assign(x=[[1]] * len(table)), tmp_path / "rows.parquet")

    for data in (file, file.path):
        with pytest.raises(bf.BayesfoundError, match="holds lists"):
            bf.Model("y ~ x", data)


def test_the_command_writes_a_header_for_no_rows(table, tmp_path, capsys):
    bf.Model("y ~ x", table).map().save(fit := tmp_path / "fit.nc")

    assert (
        main(["predict", str(fit), str(written(table[:0], tmp_path / "new.csv").path), "--stream"])
        == 0
    )
    assert capsys.readouterr().out == "estimate,sd,lower,upper\n"


def test_a_folder_of_parquet_files(table, tmp_path):
    file = written(table, tmp_path / "rows.parquet", partition_cols=["f"])

    assert_same_fit(bf.Model("y ~ x + f", file).map(), bf.Model("y ~ x + f", table).map(), table)


def test_rows_left_out_are_counted_over_all_the_blocks(table, tmp_path):
    rows = table.assign(x=table.x.mask(table.index % 400 == 7), n=1 * (table.index >= 800))
    file = written(rows, tmp_path / "rows.parquet")

    with pytest.warns(bf.BayesfoundWarning, match="Left out") as caught:
        parts, whole = (bf.Model("y ~ s(z) + x", data, freq_weights="n") for data in (file, rows))

    assert [str(w.message) for w in caught[:2]] == [str(w.message) for w in caught[2:]]
    assert_same_fit(parts.map(), whole.map(), table)
    np.testing.assert_array_equal(parts._rows.used, whole._rows.used)
    with pytest.raises(bf.BayesfoundError, match=r"rows 7, 407, 807, 1207, 1607 and 3 more \(x: 8"):
        bf.Model("y ~ x", file, missing="error")


def test_a_file_that_changes_is_refused(table, tmp_path):
    model = bf.Model("event ~ x", written(table, tmp_path / "rows.parquet"), family="bernoulli")
    written(table.head(2000), tmp_path / "rows.parquet")

    with pytest.raises(bf.BayesfoundError, match="has changed since"):
        model.map()


def test_a_large_file_streams_unless_the_model_needs_it_whole(table, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "FEW_VALUES", 5000)
    file = written(table, tmp_path / "rows.parquet")

    assert bf.Model("y ~ 1", file.path)._rows.is_loaded
    assert not bf.Model("y ~ s(z)", file.path)._rows.is_loaded
    for formula in ("y ~ rbf(z, k=8, width=0.2)", "y ~ lasso(x, z)", "y ~ bs(z, df=5)"):
        assert_same_fit(bf.Model(formula, file.path).map(), bf.Model(formula, table).map(), table)
        with pytest.raises(bf.BayesfoundError, match="needs all the rows in memory"):
            bf.Model(formula, file).map()


@pytest.mark.parametrize("name", ["additive", "binary"])
def test_a_fit_is_shown_and_checked_without_loading_its_rows(table, tmp_path, monkeypatch, name):
    for module in (streamed, bf.results.fits.base):
        monkeypatch.setattr(module, "SAMPLED_ROWS", 500)
    monkeypatch.setattr(bf.results.prediction.forecaster, "_SAVED_VALUES", 1000)
    formula, options = STREAMED[name]
    model = bf.Model(formula, written(table, tmp_path / "rows.parquet"), **options)
    fit, whole = model.sample(seed=0), bf.Model(formula, table, **options).sample(seed=0)

    found, expected = (each.effect("z", at=[0.2, 0.7]) for each in (fit, whole))
    assert (found - expected).abs().to_numpy()[:, :4].max() < 0.1 * expected.sd.min()
    page = fit.report(tmp_path / "fit.html").read_text()
    assert "a random 500 of the 3,000 rows" in page
    assert "Not available" not in page
    assert len(fit.check().examined.table) == 500
    with pytest.warns(bf.BayesfoundWarning, match="left out of the saved fit"):
        fit.save(tmp_path / "fit.nc")
    assert_same_fit(bf.load(tmp_path / "fit.nc"), fit, table)
    assert not model._rows.is_loaded


def test_what_has_a_value_for_each_row_loads_them(table, tmp_path):
    file = written(table, tmp_path / "rows.csv")
    fits, wholes = ({f: bf.Model(f, d).map() for f in ("y ~ x", "y ~ s(z)")} for d in (file, table))

    pd.testing.assert_frame_equal(bf.compare(fits), bf.compare(wholes))
    pd.testing.assert_frame_equal(bf.average(fits).predict(), bf.average(wholes).predict())
    fits["y ~ x"].save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bf.load(tmp_path / "fit.nc").predict(), wholes["y ~ x"].predict())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_predicts_in_blocks(table, tmp_path, capsys, suffix):
    bf.Model("y ~ s(z) + f + (1|g)", table).map().save(fit := tmp_path / "fit.nc")
    new = table.assign(z=table.z.mask(table.index % 900 == 1), id=[f"={i}" for i in table.index])
    path, outputs = written(new, tmp_path / f"new.{suffix}").path, []

    for flag in ("--stream", "--no-stream"):
        assert main(["predict", str(fit), str(path), "--keep", "id", flag]) == 0
        printed = capsys.readouterr()
        assert "no prediction for 4 rows" in printed.err
        outputs.append(pd.read_csv(io.StringIO(printed.out), quoting=csv.QUOTE_MINIMAL))

    pd.testing.assert_frame_equal(*outputs, rtol=1e-12)
    assert outputs[0].id.tolist() == [f"'={i}" for i in table.index]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_ROWS", 2**13)

    def peak(rows):
        rng = np.random.default_rng(0)
        table = pd.DataFrame({"z": rng.integers(100, size=rows), "y": rng.normal(size=rows)})
        file = written(table, tmp_path / f"{rows}.parquet")
        tracemalloc.start()
        bf.Model("y ~ C(z)", file).map()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(20_000)  # Compiles.
    assert peak(800_000) < peak(80_000) + 8 * 720_000
