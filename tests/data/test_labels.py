"""A label keeps its exact identity through every reader, library, join and prediction."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import flat
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesfound as bf
from bayesfound.cli import main
from bayesfound.data import file_parts

IDS = [*(2**60 + k for k in (0, 0, 1, 1, 2, 2, 3, 3)), None]
Y = [0.1, -0.1, 10.1, 9.9, 20.1, 19.9, 30.1, 29.9, 5]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(file_parts, "PART_ROWS", 2)


def labels_of(data, term="C(g)", **options):
    return list(bf.Model(f"y ~ {term}", data, **options)._rows.columns["g"])


def in_file(folder, labels, stream=False):
    rows = "".join(f"{i % 5}.5,{label}\n" for i, label in enumerate(labels))
    (path := folder / "rows.csv").write_text("y,g\n" + rows, "utf-8")
    return bf.File(path, stream=stream)


def parquet(folder, column, stream):
    pq.write_table(pa.table({"g": column, "y": Y}), folder / "rows.parquet")
    return bf.File(folder / "rows.parquet", stream=stream)


def workbook(folder, labels):
    pd.DataFrame({"g": labels, "y": Y[: len(labels)]}).to_excel(folder / "rows.xlsx", index=False)
    return folder / "rows.xlsx"


def on_dask(frame):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)


DECIMALS = pa.array([x and Decimal(x) for x in IDS], pa.decimal128(30, 0))
HOLDERS = {
    "polars": lambda _: pl.DataFrame({"g": IDS, "y": Y}),
    "polars of 128 bits": lambda _: pl.DataFrame({"g": pl.Series(IDS, dtype=pl.Int128), "y": Y}),
    "arrow": lambda _: pa.table({"g": pa.array(IDS, pa.uint64()), "y": Y}),
    "arrow dictionary": lambda _: pa.table({"g": pa.array(IDS).dictionary_encode(), "y": Y}),
    "decimals": lambda _: pa.table({"g": DECIMALS, "y": Y}),
    "nullable": lambda _: pd.DataFrame({"g": pd.array(IDS, "UInt64"), "y": Y}),
    "arrow in pandas": lambda _: pd.DataFrame({"g": pd.array(IDS, "int64[pyarrow]"), "y": Y}),
    "list": lambda _: {"g": IDS, "y": Y},
    "list with NaN": lambda _: {"g": [*IDS[:-1], np.nan], "y": Y},
    "masked": lambda _: {"g": np.ma.masked_equal([*IDS[:-1], 0], 0), "y": Y},
    "polars series": lambda _: {"g": pl.Series(IDS), "y": Y},
    "arrow array": lambda _: {"g": pa.array(IDS), "y": Y},
    "dask": lambda _: on_dask(pd.DataFrame({"g": pd.array(IDS, "Int64"), "y": Y})),
    "parquet": lambda folder: parquet(folder, IDS, False),
    "streamed parquet": lambda folder: parquet(folder, IDS, True),
    "streamed decimals": lambda folder: parquet(folder, DECIMALS, True),
    "text": lambda folder: in_file(folder, IDS),
    "streamed text": lambda folder: in_file(folder, IDS, True),
    "workbook": lambda folder: workbook(folder, [x and str(x) for x in IDS]),
}


@pytest.fixture(scope="module")
def by_id():
    return bf.Model("y ~ (1|g)", {"g": IDS[:-1], "y": Y[:-1]}).map()


@pytest.mark.parametrize("holder", HOLDERS)
def test_long_ids_never_pass_through_a_float(tmp_path, by_id, holder):
    data = HOLDERS[holder](tmp_path)

    with pytest.warns(bf.BayesfoundWarning, match="1 row of 9"):
        assert labels_of(data, "(1|g)") == list(map(str, IDS[:-1]))
    np.testing.assert_allclose(by_id.predict(data).estimate, [*Y[:-1], np.nan], atol=0.2)


def test_long_ids_in_results_and_saved_fits(tmp_path, by_id, capsys):
    by_id.save(saved := tmp_path / "fit.nc")
    new = parquet(tmp_path, IDS, None).path

    assert list(bf.load(saved).group_effects().loc["1|g"].index) == list(map(str, IDS[:-1:2]))
    assert list(by_id.loo(group="g").elpd_i.group) == IDS[:-1:2]
    assert main(["predict", str(saved), str(new), "--keep", "g"]) == 0
    kept = [row.split(",")[0] for row in capsys.readouterr().out.split()[1:]]
    assert kept == [str(x or "") for x in IDS]
    classes = bf.Model("g ~ 1", {"g": IDS[:-1]}, family="categorical").map()
    assert list(classes._labels) == IDS[:-1:2]


def test_ids_that_are_already_floats_are_refused(by_id):
    rounded = pd.DataFrame({"g": IDS, "y": Y})

    for work in (lambda: bf.Model("y ~ (1|g)", rounded), lambda: by_id.predict(rounded)):
        with pytest.raises(bf.BayesfoundError, match="labels as floats"):
            work()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("term", "labels"),
    [
        ("C(g)", ["1.1", "1.2", "1.10"]),
        ("(1|g)", ["1.9", "1.10", "1.11"]),
        ("C(g)", ["100000", "7", "1e5"]),
        ("C(g)", ["1", "2", "1.0"]),
        ("C(g)", ["12E3", "12E4", "13E3"]),
        ("C(g)", ["7", "8", "007"]),
        ("C(g)", ["-1", "2", "-01"]),
        ("C(g)", ["1", "2", "Inf"]),
        ("C(g)", ["0.12345678901234567891", "0.12345678901234567892"]),
        ("g", ["0", "0.2cwt", "0.4cwt"]),
        ("g", ["<5", "5-10", ">10"]),
        ("g", ["Na", "K", "Ca"]),
        ("g", ["Nan", "Nat", "Null", "None"]),
        ("g", ["Ann", "Nan", "Nat", "Null"]),
        ("g", ["NA", "ZA", "BW"]),
        ("g", ["NA", "EU", "Asia"]),
        ("g", ["na", "za", "bw"]),
        ("g", ["null", "het", "wt"]),
    ],
)
def test_labels_in_a_file_stay_as_written(tmp_path, term, labels, stream):
    file = in_file(tmp_path, rows := np.repeat(labels, 2).tolist(), stream)

    assert labels_of(file, term) == rows


def test_a_workbooks_text_stays_as_written(tmp_path):
    assert labels_of(workbook(tmp_path, labels := ["1.1", "1.10", "007", "7"] * 2)) == labels


@pytest.mark.parametrize("gap", ["NA", "N/A", "NaN", "NULL", "null", ""])
def test_a_gap_among_words_is_missing(tmp_path, gap):
    with pytest.warns(bf.BayesfoundWarning, match="1 row"):
        assert labels_of(in_file(tmp_path, ["low", gap, "high", "low"])) == ["low", "high", "low"]


@pytest.mark.parametrize("stream", [False, True])
def test_r_quotes_the_label_na_and_not_the_gap(tmp_path, stream):
    (path := tmp_path / "r.csv").write_text('"y","g"\n1,"NA"\n2,NA\n3,"Asia"\n4,"NA"\n')

    with pytest.warns(bf.BayesfoundWarning, match="1 row"):
        assert labels_of(bf.File(path, stream=stream), "g") == ["NA", "Asia", "NA"]


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.lists(st.text("019.e", min_size=1, max_size=4), min_size=3, max_size=4, unique=True))
def test_cells_that_differ_are_levels_that_differ(tmp_path_factory, labels):
    labels = [f"1{label}" if label.strip(".") == "" else label for label in labels] * 2
    folder = tmp_path_factory.mktemp("labels")

    whole, parts = (labels_of(in_file(folder, labels, stream)) for stream in (False, True))

    assert whole == parts
    assert list(pd.factorize(pd.Series(whole))[0]) == list(pd.factorize(pd.Series(labels))[0])


def dictionary(index, value, ordered=False):
    def chunk(codes, values):
        parts = pa.array(codes, index), pa.array(values, value)
        return pa.DictionaryArray.from_arrays(*parts, ordered=ordered)

    return pa.chunked_array([chunk([1, 0], ["lo", "hi"]), chunk([0, 2], ["hi", None, "lo"])])


WORDS = ["hi", "lo", "hi", "lo"]
ARROW = [
    *(pa.array(WORDS, kind) for kind in (pa.string_view(), pa.large_string(), pa.binary(2))),
    dictionary(pa.uint64(), pa.string_view()),
    dictionary(pa.int8(), pa.large_string(), ordered=True),
    dictionary(pa.uint16(), pa.string()),
]


@pytest.mark.parametrize("column", ARROW, ids=lambda column: str(column.type))
def test_every_arrow_string_and_dictionary(column):
    table, is_ordered = pa.table({"g": column, "y": Y[:4]}), getattr(column.type, "ordered", False)
    held = pd.DataFrame({"g": pd.arrays.ArrowExtensionArray(column), "y": Y[:4]})

    for data in (table, held, {"g": column, "y": Y[:4]}):
        rows = bf.Model("y ~ g", data)._rows
        assert (list(rows.columns["g"]), rows.types["g"].is_ordered) == (WORDS, is_ordered)
        assert rows.types["g"].labels == (("lo", "hi") if is_ordered else ("hi", "lo"))


@pytest.mark.parametrize("levels", [["lo", "mid", "hi"], [1, 2, 3]])
def test_ordered_levels_stay_ordered(tmp_path, levels):
    rows = pd.DataFrame({"g": pd.Categorical(levels[::-1] * 3, levels, ordered=True), "y": Y})
    rows.to_parquet(path := tmp_path / "rows.parquet", row_group_size=2)
    rows.to_feather(tmp_path / "rows.feather")
    enum = pl.Series(rows.g.astype(str).tolist(), dtype=pl.Enum(list(map(str, levels))))
    files = path, bf.File(path, stream=True), tmp_path / "rows.feather"

    for data in (rows, pa.table(rows), pl.DataFrame({"g": enum, "y": Y}), on_dask(rows), *files):
        own = bf.Model("y ~ g", data)._rows.types["g"]
        assert (own.is_ordered, own.labels) == (True, tuple(map(str, levels)))


def test_crossed_labels_that_hold_colons_stay_apart():
    rows = {"a": ["p:q", "p", "r"] * 3, "b": ["r", "q:r", "s"] * 3, "y": Y}

    groups = bf.Model("y ~ (1|a:b)", rows).map().group_effects().loc["1|a:b"].index

    assert list(groups) == ['p:"q:r"', '"p:q":r', "r:s"]


def grouped(known):
    return bf.Model("y ~ (1|g)", {"g": np.repeat(known, 2), "y": Y[:6]}).map()


@pytest.mark.parametrize(
    ("known", "new"),
    [
        ([1, 2, 3], "2"),
        ([1, 2, 3], "2.0"),
        (["1", "2", "3"], 2),
        (["1", "2", "3"], 2.0),
        (["1", "2", "x"], "2.0"),
        (["01", "02", "03"], 2),
        (np.float32([0.1, 0.3, 0.5]), 0.3),
        ([0.1, 0.3, 0.5], np.float32(0.3)),
        ([0.1, 0.3, 0.5], 0.1 + 0.2),
        (["a1", "b2", "c3"], "b2 "),
        (["Boston", "New York", "Köln"], "NEW  YORK"),
        (["2024-03-01", "2024-03-02", "x"], pd.Timestamp("2024-03-02")),
    ],
)
def test_a_known_group_is_found_as_number_or_text(known, new):
    assert grouped(known).predict({"g": [new]}).estimate[0] == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["1.1", "1.10", "1.2"], "1.20"),
        (["ab", "AB", "cd"], "CD"),
        (["aXb9", "Qz7K", "m3Pp"], "axb9"),
        (["7", "007", "8"], "008"),
        ([1, 2**53 - 1, 3], 2**53 + 1),
        ([1, 2**24, 3], 2**24 + 1),
    ],
)
def test_another_id_is_a_new_group(known, new):
    assert grouped(known).predict({"g": [new]}).sd[0] > 5


@pytest.mark.parametrize(
    ("known", "new"), [(["ab", "cd", "ef"], "AB"), (["007", "008", "x"], "7"), ([6, 7, 8], "007")]
)
def test_a_label_that_may_or_may_not_be_a_known_id_is_refused(tmp_path, known, new):
    fit = grouped(known)

    for data in ({"g": [new]}, in_file(tmp_path, [new])):
        with pytest.raises(bf.BayesfoundError, match=f"'{new}', which differs from the known"):
            fit.predict(data)
        assert fit.predict(data, groups="new").sd[0] > 5


def test_new_long_ids_among_short_ones_have_their_own_draws():
    draws = grouped([1, 2, 3]).predict_draws({"g": [2**60, 2**60, 2**60 + 1, 2]}).to_numpy()

    assert (draws[..., 0] == draws[..., 1]).all()
    assert (draws[..., 0] != draws[..., 2]).all()
    assert draws[..., 3].mean() == pytest.approx(10, abs=0.05)


def test_a_level_that_is_an_id_is_not_matched_loosely(tmp_path):
    fit = flat("y ~ g", {"g": ["ab", "cd"] * 2, "y": Y[:4]})

    with pytest.raises(bf.BayesfoundError, match="level 'AB'"):
        fit.predict(in_file(tmp_path, ["AB"]))


def test_dates_as_levels_are_named_as_dates():
    rows = {"g": pd.date_range("2024-03-01", periods=2, tz="Asia/Tokyo").repeat(2), "y": Y[:4]}
    term = "C(g, levels=['2024-03-02', '2024-03-01'])"

    assert flat(f"y ~ {term}", rows).coef[f"{term}[T.2024-03-01]"] == pytest.approx(-10)


def test_near_matches_among_many_groups():
    known = np.repeat([f"{i:05}" for i in range(1, 1201)], 2)
    fit = bf.Model("y ~ (1|g)", {"g": known, "y": known.astype(int) + np.tile(Y[:2], 1200)}).map()

    for new in ([70.0, 99999], [" 00070", "new"]):
        assert list(fit.predict({"g": new}).estimate) == pytest.approx([70, 600.5], abs=0.1)
    with pytest.raises(bf.BayesfoundError, match="known group '00070'"):
        fit.predict({"g": ["70"]})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["10.5", "2.25", "0.10"], [10.5, 2.25, 0.1]), (["1970-01-03", "1970-01-09"], [2, 8])],
)
def test_a_column_that_names_groups_is_still_a_number_outside_them(tmp_path, cells, expected):
    file = in_file(tmp_path, cells * 2)
    model = bf.Model("y ~ g + (1|g)", file)

    assert list(model.design().g) == list(model.design(file).g) == pytest.approx(expected * 2)
    assert list(model.map().effect("g").index) == sorted(
        cells, key=dict(zip(cells, expected, strict=True)).get
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "labels",
    [["2008-09", "2009-10", "2010-11"], ["1:10", "1:20", "1:40"], ["0", "1", "2", "3", "4", "5+"]],
    ids=["seasons", "dilutions", "top-coded"],
)
def test_labels_that_look_like_times_or_numbers(tmp_path, labels, stream):
    labels = sorted(labels * 2)

    assert labels_of(in_file(tmp_path, labels, stream), "g") == labels


def test_times_a_nanosecond_apart_are_two_groups():
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.repeat(range(4), 2), "ns")
    table = pd.DataFrame({"g": times, "y": Y[:8]})

    found = flat("y ~ (1|g)", table).predict(table).estimate

    assert list(found[::2]) == pytest.approx([0, 10, 20, 30], abs=0.01)
