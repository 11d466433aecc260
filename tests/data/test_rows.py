"""A file's rows are never lost, gained or retyped, and ordinary files are accepted."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from helpers import flat
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesfound as bf
from bayesfound.cli import main
from bayesfound.data import delimited, file_parts

X, Y = [0, 1, 2, 3, 4], [1.1, 2.9, 5.0, 7.1, 8.9]
LINE = "x,y\n0,1.1\n1,2.9\n2,5.0\n3,7.1\n4,8.9\n"
NAMED = "site,x,y\na,0,1.1\nb,1,2.9\nc,2,5.0\nd,3,7.1\ne,4,8.9\n"
FROM_R = '"x" "y" "g"\n' + "".join(f'"{x + 1}" {x} {y} "a b"\n' for x, y in zip(X, Y, strict=True))

TITLED = {
    "a title of two lines": '"Results of\nthe trial",,\n' + LINE,
    "with Windows line ends": ('"Results of\nthe trial",,\n' + LINE).replace("\n", "\r\n"),
    "a title that quotes the header": '"Columns:\nx,y\nas measured",\n\n' + LINE,
    "a title with a stray quote": '"Results, 5\n' + LINE,
    "old Mac line ends": LINE.replace("\n", "\r"),
    "a repeated header": LINE.replace("2,5.0", "\ufeffx,y\n2,5.0"),
    "a line of spaces": LINE.replace("2,5.0", "  \n2,5.0"),
    "inches": NAMED.replace("b,", '5" pipe,').replace("d,", '7" pipe,'),
    "an unclosed quote": NAMED.replace("b,", '"b,'),
    "two unclosed quotes": NAMED.replace("b,", '"b,').replace("d,", '"d,'),
    "an unclosed quote, then inches": NAMED.replace("b,", '"b,').replace("d,", '7",'),
    "ditto marks": NAMED.replace("b,", '",').replace("c,", '",'),
    "quotes inside quotes": NAMED.replace("b,", '"the "best" one",'),
    "a cell of two lines": NAMED.replace("b,", '"b\nand, more, text",'),
    "a space before a quote": LINE.replace("\n", ', "a, b"\n'),
    "short rows": LINE.replace("x,y", "x,y,remark"),
    "a row that is really called Total": NAMED.replace("e,4", "Total,4"),
    "a row called Sum": NAMED.replace("d,3", "Sum,3"),
    "a rating": NAMED.replace("c,", "Average,").replace("e,", "Average,"),
    "a name": NAMED.replace("e,4", "Max,4"),
    "write.table": FROM_R,
    "write.table with tabs": FROM_R.replace(" ", "\t"),
    "write.table without quotes": FROM_R.replace("a b", "a").replace('"', ""),
    "write.table with an empty last column": FROM_R.replace('"a b"', "").replace(" ", "\t"),
    "a label N that happens to count": NAMED.replace("e,4,8.9", "N,4,8.9"),
    "write.table with an escaped quote": FROM_R.replace("a b", '5\\" pipe'),
    "a header as a comment": "# " + LINE.replace(",", " "),
    "labels that look like comments": NAMED.replace("\n", "\n#", 5).replace("e,4", "e e,4"),
    "aligned columns": "  " + LINE.replace(",", "    ").replace("\n", " \n  "),
}
FOOTED = {
    "a total": NAMED + "Total,10,25\n",
    "a total of one column": NAMED + "Grand Total:,,25.0\n",
    "a total among numbers": LINE + "Total,25\n",
    "a total in the last column": LINE.replace("\n", ",a\n") + "10,25,TOTAL\n",
    "a total on top": NAMED.replace("a,0", "Total,10,25\na,0"),
    "a total with no label": NAMED + ",10,25\n",
    "a total beside a label Total": NAMED.replace("b,1", "Total,1") + "Total,10,25\n",
    "a total and a mean": NAMED + "Sum,10,25\nMean,2,5.00\n",
    "a total of means": NAMED + "Total,2.0,5.0\n",
    "statistics": NAMED + "Min,0,1.1\nMedian,2,5\nMax,4,8.9\nSD,1.58,3.13\n",
    "a mean and its error": NAMED + "Mean,2,5\nSE,0.71,1.40\n",
    "a count first": NAMED + "N,5,5\nMean,2,5\nVariance,2.5,9.81\n",
    "subtotals": NAMED.replace("d,", "North total,3,9\nd,") + "South total,7,16\nTotal,10,25\n",
    "a total, then a note": NAMED + "Total,10,25\n\nSource: the survey of 2024\n",
    "decimal commas": (NAMED + "Summe,10,25.0\n").replace(",", ";").replace(".", ","),
    "a source": LINE + "Source: the survey\n",
    "a note with commas": LINE + "\nNote: in kg, rounded, as in table 3\n",
    "a padded note": NAMED + ",,\n* provisional figures,,\n",
    "a sentence": NAMED + "Data are provisional\n",
    "footnotes": NAMED + "\n1) weighed twice\nn = 5\n",
    "a word": LINE + "Confidential\n",
    "a count": LINE + "(5 rows)\n",
    "a stamp": LINE + "\nGenerated on,2024-03-01\n",
    "a comment": LINE.replace("2,5.0", "# second batch\n2,5.0"),
}


def write(folder, text, name="rows.csv"):
    (path := folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def assert_is_the_line(data):
    rows = bf.Model("y ~ x", data)._rows
    assert (list(rows.columns["x"]), list(rows.columns["y"])) == (X, Y)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", TITLED)
def test_every_row_is_read(tmp_path, name, stream):
    assert_is_the_line(bf.File(write(tmp_path, TITLED[name]), stream=stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FOOTED)
def test_totals_and_notes_are_not_rows(tmp_path, name, stream):
    with pytest.warns(bf.BayesfoundWarning, match="as totals or notes"):
        assert_is_the_line(bf.File(write(tmp_path, FOOTED[name]), stream=stream))


@pytest.mark.parametrize("name", ["subtotals", "a total, then a note", "a total with no label"])
def test_totals_in_a_workbook(tmp_path, name):
    pd.read_csv(io.StringIO(FOOTED[name])).to_excel(path := tmp_path / "rows.xlsx", index=False)

    with pytest.warns(bf.BayesfoundWarning, match="as totals or notes"):
        assert_is_the_line(path)


def test_a_total_that_does_not_add_up_is_refused(tmp_path):
    block = "a,1,1.5\nb,2,2.5\nc,4,3.5\nTotal,7,7.5\n"
    path = write(tmp_path, "site,x,y\n" + 2 * block + block.replace("7,7.5", "9,9.9"))

    with pytest.raises(bf.BayesfoundError, match=r"Line 13 .* does not add up"):
        bf.Model("y ~ x", path)
    with pytest.raises(bf.BayesfoundError, match=r"Line 7 .* does not add up"):
        bf.Model("y ~ x", write(tmp_path, NAMED + "Total,15,36\n"))


def test_a_mean_above_a_summary_that_cannot_be_checked_is_refused(tmp_path):
    with pytest.raises(bf.BayesfoundError, match=r"Line 7 is the 'Mean'.*Delete every summary"):
        bf.Model("y ~ x", write(tmp_path, NAMED + "Mean,2,5\nSkewness,0,0.01\n"))


def test_times_of_day_on_a_twelve_hour_clock():
    times = ["12:00 AM", "6:00 am", "12:00 PM", "6:00PM", "11:15:00 p.m."]

    found = bf.Model("y ~ t", {"t": times, "y": Y}).design().t

    assert list(24 * found) == pytest.approx([0, 6, 12, 18, 23.25])


@pytest.mark.parametrize("stream", [False, True])
def test_cells_and_totals_that_span_blocks(tmp_path, monkeypatch, stream):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 1)
    x = np.arange(4000)
    rows = pd.DataFrame({"remark": "one\ntwo\nthree", "x": x, "y": x % 7})
    text = rows.to_csv(index=False) + f"Total,{x.sum()},{rows.y.sum()}\n"

    with pytest.warns(bf.BayesfoundWarning, match="line 12002,"):
        model = bf.Model("y ~ x", bf.File(write(tmp_path, text), stream=stream))

    np.testing.assert_array_equal(model._rows.columns["x"], x)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(st.text('ab ,;"\n\t', max_size=6), min_size=5, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.integers(0, 2),
)
def test_any_text_that_a_program_wrote_leaves_the_rows(tmp_path_factory, remarks, sep, quoting, at):
    rows = pd.DataFrame({"x": X, "y": Y})
    rows.insert(at, "remark", remarks)
    text = rows.to_csv(index=False, sep=sep, quoting=quoting)

    assert_is_the_line(write(tmp_path_factory.mktemp("any"), text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1\n\n3\n", [1, np.nan, 3]),
        ("x\r\n\r\n1\r\n3\r\n\r\n", [np.nan, 1, 3]),
        ('x\n1\n3\n""\n', [1, 3, np.nan]),
        ("x\r\r\n1\r\r\n3\r\r\n", [1, 3]),
        ("x\n1,5\n2,5\n", [1.5, 2.5]),
        ('"x"\n"1" 1\n"2" NA\n"3" 3\n', [1, np.nan, 3]),
        ("site,x\nRio de Janeiro,1\nSanta Cruz de Tenerife,\n", [1, np.nan]),
    ],
)
def test_a_missing_value_in_a_new_file_keeps_its_row(tmp_path, line, capsys, text, expected):
    (fit := flat("y ~ x", line)).save(saved := tmp_path / "fit.nc")
    path, expected = write(tmp_path, text), 1.04 + 1.98 * np.array(expected)

    np.testing.assert_allclose(fit.predict(path).estimate, expected)
    assert main(["predict", str(saved), str(path), "--stream"]) == 0
    np.testing.assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out)).estimate, expected)


def zipped(content, *others):
    with zipfile.ZipFile(target := io.BytesIO(), "w") as archive:
        for name in ("rows.csv", "__MACOSX/._rows.csv", *others):
            archive.writestr(name, content)
    return target.getvalue()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_text(tmp_path, suffix):
    modules = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}
    compress = zipped if suffix == "zip" else modules[suffix].compress
    path = write(tmp_path, compress(NAMED.replace("a,", "é,").encode("utf-16")), f"l.csv.{suffix}")

    assert flat("y ~ x", path).coef["x"] == pytest.approx(1.98)
    assert_is_the_line(bf.File(path, stream=True))


def test_an_archive_that_is_cut_short_or_holds_two_files_is_refused(tmp_path):
    with pytest.raises(bf.BayesfoundError, match=r"'more.csv'.*Zip one file"):
        bf.Model("y ~ x", write(tmp_path, zipped(LINE, "more.csv"), "rows.zip"))
    with pytest.raises(bf.BayesfoundError, match="Cannot read"):
        bf.Model("y ~ x", write(tmp_path, gzip.compress(LINE.encode())[:-12], "rows.csv.gz"))


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt", "sas7bdat", "feather"])
def test_files_of_other_programs(tmp_path, line, suffix):
    rows, path = line.assign(day=pd.date_range("2024-03-01", periods=5)), tmp_path / f"l.{suffix}"
    writers = {"xpt": pyreadstat.write_xport, "feather": pd.DataFrame.to_feather}
    (writers.get(suffix) or getattr(pyreadstat, f"write_{suffix}"))(rows, path)

    assert_is_the_line(path)
    assert flat("y ~ day", path).predict({"day": ["2024-03-11"]}).estimate[0] == pytest.approx(
        20.84
    )


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_make_a_factor_in_the_order_of_their_codes(tmp_path, line, suffix):
    labels = {"dose": {1: "low", 2: "high", 3: "unused"}, "x": {0: "none"}}
    path, rows = tmp_path / f"rows.{suffix}", line.assign(dose=[1, 2, 2, 1, 2])
    getattr(pyreadstat, f"write_{suffix}")(rows, path, variable_value_labels=labels)

    fit = flat("y ~ x + dose", path)

    assert list(fit.coef.index) == ["Intercept", "x", "dose[T.high]"]
    pd.testing.assert_frame_equal(fit.predict(path), fit.predict())
    pd.testing.assert_frame_equal(fit.predict(rows), fit.predict())
    assert flat("dose ~ 1", path).coef["Intercept"] == pytest.approx(1.6)
    assert flat("dose ~ 1", path, family="bernoulli").predict().estimate[0] == pytest.approx(0.6)


@pytest.mark.parametrize("stream", [False, True, None])
@pytest.mark.parametrize("name", ["export", "_v1.2", "run=7"])
def test_a_partitioned_folder_under_any_name(tmp_path, line, name, stream):
    rows = line.assign(g=["01", "1", "01", "a/b", "1"])
    pq.write_to_dataset(pa.table(rows.to_dict("list")), tmp_path / name, partition_cols=["x", "g"])
    write(tmp_path / name, "", "_SUCCESS")
    file = bf.File(tmp_path / name, stream=stream)

    assert_is_the_line(file)
    assert list(bf.Model("y ~ g", file)._rows.columns["g"]) == list(rows.g)


@pytest.mark.parametrize("stream", [False, True])
def test_files_whose_types_differ(tmp_path, monkeypatch, stream):
    monkeypatch.setattr(file_parts, "PART_ROWS", 2)
    ids = pa.array([2**60, 2**60 + 1])
    parts = {
        "part.2": {"x": pa.array([0, 1], pa.int8()), "y": Y[:2], "g": ids},
        "part.9": {"x": [2.0, 3.0], "y": Y[2:4], "g": ids.cast(pa.uint64())},
        "part.10": {"x": [4], "y": Y[4:], "g": pa.nulls(1)},
    }
    for name, columns in parts.items():
        pq.write_table(pa.table(columns), tmp_path / name)
    file = bf.File(tmp_path, stream=stream)

    assert_is_the_line(file)
    with pytest.warns(bf.BayesfoundWarning, match="1 row of 5"):
        assert bf.Model("y ~ C(g)", file).design().columns[1] == f"C(g)[T.{2**60 + 1}]"


def test_a_file_that_lacks_a_column_is_refused(tmp_path, line):
    line.to_parquet(tmp_path / "0.parquet")
    line[["y"]].to_parquet(tmp_path / "1.parquet")

    with pytest.raises(bf.BayesfoundError, match=r"1.parquet has no column 'x'"):
        bf.Model("y ~ x", bf.File(tmp_path, stream=False))


def reloaded(fit, folder):
    fit.save(folder / "fit.nc", data=False)
    return bf.load(folder / "fit.nc")


@pytest.mark.parametrize("source", ["frame", "objects", "parquet", "text"])
def test_a_time_without_a_zone_is_in_the_training_rows_zone(tmp_path, line, source):
    data = rows = line.assign(t=pd.date_range("2024-01-01", periods=5, tz="Asia/Tokyo"))
    if source == "objects":
        data = rows.astype({"t": object})
    elif source != "frame":
        data = bf.File(tmp_path / f"rows.{source}", stream=True)
        (rows.to_parquet if source == "parquet" else rows.to_csv)(data.path)
    fit = flat("y ~ t", data)
    loaded, new = reloaded(fit, tmp_path), pd.Timestamp("2024-01-11")

    for t in (new, new.date(), "2024-01-11 00:00", "2024-01-10T15:00Z"):
        assert loaded.predict({"t": [t]}).estimate[0] == pytest.approx(20.84)
    assert fit.effect("t", at=[new]).index[0] == new


def test_a_time_whose_zone_is_unclear_is_refused(line):
    times = pd.date_range("2024-03-29", periods=5, tz="Europe/Berlin")

    with pytest.raises(bf.BayesfoundError, match="skip or repeat"):
        flat("y ~ t", line.assign(t=times)).predict({"t": ["2024-10-27 02:30"]})
    with pytest.raises(bf.BayesfoundError, match="had several"):
        flat("y ~ t", line.assign(t=times.astype(str))).predict({"t": ["2024-06-01 12:00"]})
    with pytest.raises(bf.BayesfoundError, match="times without one"):
        bf.Model("y ~ t", line.assign(t=[*times.astype(str)[:4], "2024-04-02 00:00"]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("cells", "new", "expected"),
    [
        (["0,5", "1.000,5", "7"], "1.234", 1234),
        (["0,5", "1.000,5", "7"], "1,234", 1.234),
        (["0,5", "1.000,5", "7"], "2.5", 2.5),
        (["0.5", "1,000.5", "7"], "1,234", 1234),
        (["0.5", "1,000.5", "7"], "1.234", 1.234),
        (["13/01/1970", "01/02/1970", "01/03/1970"], "03/01/1970", 2),
        (["01/13/1970", "01/02/1970", "01/03/1970"], "03/01/1970", 59),
    ],
)
def test_new_rows_are_spelled_as_the_training_rows_were(tmp_path, cells, new, expected, stream):
    text = "y\tx\n" + "".join(f"{y}\t{x}\n" for y, x in zip([1, 4, 2], cells, strict=True))
    fit = reloaded(flat("y ~ x", bf.File(write(tmp_path, text), stream=stream)), tmp_path)

    for data in (write(tmp_path, f"x\n{new}\n", "new.csv"), {"x": [new]}):
        assert fit.predict(data).estimate[0] == pytest.approx(fit.coef @ [1, expected])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/Lima"])
def test_a_date_is_compared_with_a_literal_in_its_own_zone(line, zone):
    rows = line.assign(day=pd.date_range("2024-02-28", periods=5, tz=zone))
    terms = 'I(day >= "2024-03-01") + I("1 March 2024" == day) + maximum(day - "2024-03-01", 0)'

    design = bf.Model(f"y ~ {terms}", rows).design()

    np.testing.assert_allclose(design.T[1:], [[0, 0, 1, 1, 1], [0, 0, 1, 0, 0], [0, 0, 0, 1, 2]])
    with pytest.raises(bf.BayesfoundError, match="not one clear date"):
        bf.Model('y ~ I(day > "01/03/2024")', rows)


def test_a_date_that_also_names_groups_is_compared_with_a_literal(tmp_path, line):
    rows = line.assign(day=pd.date_range("2024-02-28", periods=3)[[0, 0, 1, 2, 2]])

    model = bf.Model('y ~ I(day >= "2024-03-01") + (1|day)', write(tmp_path, rows.to_csv()))

    assert list(model.design().iloc[:, 1]) == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_counts_and_trials_that_are_whole_but_for_rounding(dtype):
    rows = {"p": np.array([0.28, 0.68], dtype), "n": [25, 25 + 4e-15], "x": [0, 1]}

    fit = flat("I(p*n) ~ x", rows, family="binomial", trials="n")

    assert fit.coef["Intercept"] == pytest.approx(-0.9445, abs=1e-4)
    bf.Model("I(p*n) ~ x", rows, family="poisson")
    with pytest.raises(bf.BayesfoundError, match="cannot be used in row"):
        bf.Model("I(p*n + 0.001) ~ x", rows, family="poisson")


def test_outcomes_that_are_0_and_1_but_for_rounding_or_type():
    def intercept(y):
        return flat("y ~ 1", {"y": y}, family="bernoulli").coef["Intercept"]

    near = [sum([0.1] * 3) / 0.3, 1.0, 1.0, 0.1 + 0.2 - 0.3]

    assert [intercept(near), intercept([True, 1.0, 1, False])] == pytest.approx([np.log(3)] * 2)


def test_a_missing_variance_weight_is_not_taken_as_1(tmp_path, line):
    fit = flat("y ~ x", line.assign(w=[100, 200, 100, 300, 100]), var_weights="w")
    alike = reloaded(flat("y ~ x", line.assign(w=50), var_weights="w"), tmp_path)

    for ask in (lambda: fit.predict(line, kind="observation"), lambda: fit.log_density(line)):
        with pytest.raises(bf.BayesfoundError, match=r"no column 'w'.*Add the column"):
            ask()
    assert fit.predict(line).notna().all(axis=None)
    found = fit.predict({"x": 2, "w": [100, np.nan]}, kind="observation")
    assert list(found.sd.isna()) == [False, True]
    assert alike.check(line) is not None
    np.testing.assert_allclose(alike.log_density(line), flat("y ~ x", line).log_density(line))
