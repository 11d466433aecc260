"""Files as people save them."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat

import bayesfound as bf

TABLE = pd.DataFrame(
    {
        "y": [1.5, 2.25, 1200.5, 4.0, -3.75, 6.5, 2.0, 9.25],
        "body mass": [3, 1, 4, 1, 5, 9, 2, 6],
        "site": ["Köln", "Zürich"] * 4,
        "day": pd.to_datetime([f"2024-03-{day}" for day in (1, 5, 9, 13, 20, 21, 28, 30)]),
    }
)
FORMULA = "y ~ `body mass` + site + day"
CLEAN = TABLE.to_csv(index=False)


def dated(spelling):
    return TABLE.to_csv(index=False, date_format=spelling)


VARIANTS = {
    "clean": CLEAN,
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "bars": TABLE.to_csv(index=False, sep="|"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "grouped digits": CLEAN.replace("1200.5", '"1,200.5"'),
    "grouped with points": TABLE.to_csv(index=False, sep=";", decimal=",").replace("1200", "1.200"),
    "minus sign": CLEAN.replace("-3.75", "−3.75"),
    "saved index": TABLE.to_csv(),
    "all quoted": TABLE.to_csv(index=False, quoting=1),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "title": "Report of y by site,,,\n\n" + CLEAN,
    "separator hint": "sep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("y,body mass,site,day", "Y,Body_Mass,SITE,Day"),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "dotted": dated("%d.%m.%Y"),
    "named month": dated("%d-%b-%Y"),
    "long date": dated("%B %d, %Y"),
    "with time": dated("%Y/%m/%d %H:%M:%S"),
}


def write(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_files(tmp_path, variant):
    fit = flat(FORMULA, write(tmp_path, VARIANTS[variant]))

    pd.testing.assert_series_equal(fit.coef, flat(FORMULA, TABLE).coef)


def test_parquet_and_workbooks(tmp_path):
    expected = flat(FORMULA, TABLE).coef
    TABLE.to_parquet(tmp_path / "data.parquet")
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"Notes": ["y is in kg"]}).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)

    pd.testing.assert_series_equal(flat(FORMULA, tmp_path / "data.parquet").coef, expected)
    pd.testing.assert_series_equal(flat(FORMULA, str(tmp_path / "data.xlsx")).coef, expected)


def test_two_fitting_sheets_need_a_choice(tmp_path, line):
    path = tmp_path / "data.xlsx"
    with pd.ExcelWriter(path) as book:
        line.assign(y=-line.y).to_excel(book, sheet_name="old")
        line.to_excel(book, sheet_name="new")

    with pytest.raises(bf.BayesfoundError, match=r"'old', 'new'.*sheet="):
        bf.Model("y ~ x", path)
    assert flat("y ~ x", bf.File(path, sheet="new")).coef["x"] == pytest.approx(1.98)


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NULL", "#N/A", ".", "-", "NaN"])
def test_spellings_of_a_missing_number(tmp_path, line, gap):
    path = write(tmp_path, line.to_csv(index=False) + f"{gap},50\n")

    with pytest.warns(bf.BayesfoundWarning, match="1 row"):
        np.testing.assert_allclose(flat("y ~ x", path).coef, [1.04, 1.98])


def test_labels_that_look_like_something_else(tmp_path):
    rows = "y,region,dose,zip\n1,NA,None,01234\n2,EU,low,10001\n"
    rows += "4,NA,low,10001\n3,EU,None,10001\n7,EU,low,01234\n"

    names = flat("y ~ region + dose + zip", write(tmp_path, rows)).coef.index
    assert list(names) == ["Intercept", "region[T.NA]", "dose[T.low]", "zip[T.10001]"]


def test_padded_numbers_and_truth_values_are_numbers(tmp_path):
    path = write(tmp_path, "y,month,ok\n1,01,TRUE\n2,02,FALSE\n4,10,true\n3,11,False\n")
    design = bf.Model("y ~ I(month + 0) + ok", path).design()

    np.testing.assert_array_equal(design.iloc[:, 1:], [[1, 1], [2, 0], [10, 1], [11, 0]])


@pytest.mark.parametrize(
    ("content", "message", "option", "first"),
    [
        ("y;x\n1,5;1.234\n2,5;2.345\n3;4.100\n", "1.234 or 1234", {"decimal": ","}, 1234),
        ('y,x\n1,"1,234"\n2,"2,345"\n3,17\n', "1234 or 1.234", {"decimal": "."}, 1234),
        ("y,x\n1,03/01/1970\n2,04/02/1970\n4,05/03/1970\n", "day first", {"dayfirst": True}, 2),
        ("y,x\n1,03/01/1970\n2,04/02/1970\n4,05/03/1970\n", "day first", {"dayfirst": False}, 59),
        ("y,x\n1,3.1.70\n2,4.2.70\n4,5.3.70\n", "version number", {"dayfirst": True}, 2),
    ],
)
def test_an_ambiguous_file_needs_an_option(tmp_path, content, message, option, first):
    path = write(tmp_path, content)

    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", path)
    assert bf.Model("y ~ x", bf.File(path, **option)).design().x[0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,x\n1,1\n2,2\n3,see note\n4,4\n", "'see note' in line 4"),
        ("y,x\n1,12%\n2,14%\n3,15%\n", "'12%' in line 2"),
        ("y,x\n1,$5\n2,$7\n3,$9\n", r"'\$5' in line 2"),
        ("y,x\n1,2024-01-01\n2,2024-02-30\n3,2024-03-01\n", "'2024-02-30' in line 3"),
        ("y,x\n1,1\n2,5,2\n3,3\n", "Line 3.*more cells"),
        ("y,x\n1,5,1\n2,5,2\n", "Line 2.*more cells"),
        ("y,x\n1,1\n2,2,2,2,2,2\n", "Line 3.*more cells"),
        ("y,x\n1,male\n2,Male\n3,female\n", r"both 'Male' and 'male'.*C\(x\)"),
        ("y,x\n1,3/31/65\n2,3/31/71\n", "century"),
        ("y,x\n1,31-Mar-65\n2,31-Mar-71\n", "century"),
        ("y;x\n1;950\n3;1.200\n5;2.500\n", "1.2 or 1200"),
        ("y,z\n1,1\n", "no column 'x'"),
        ("y,x\n", "no rows"),
        ("", "is empty"),
        (bytes(range(256)) * 4, "not text"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", write(tmp_path, content))


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.xls"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    with pytest.raises(bf.BayesfoundError, match=name):
        bf.Model(FORMULA, write(tmp_path, CLEAN, name))


def test_levels_in_a_new_file_may_differ_in_case_and_accent_encoding(tmp_path):
    fit = flat("y ~ site", TABLE)

    found = fit.predict(write(tmp_path, "Site\nKÖLN\nZu\u0308rich \n"))
    np.testing.assert_allclose(found, fit.predict(TABLE.head(2)))


def test_a_row_of_totals_is_not_data(tmp_path, line):
    path = write(tmp_path, line.to_csv(index_label="id") + "Total,10,25\n")

    with pytest.warns(bf.BayesfoundWarning, match=r"line 7.*Total"):
        np.testing.assert_allclose(flat("y ~ x", path).coef, [1.04, 1.98])


@pytest.mark.parametrize("start", [17 * 10**14, 17 * 10**17])
def test_long_whole_numbers_are_numbers_unless_made_a_factor(tmp_path, line, start):
    data = line.assign(t=start + 10**9 * line.x, id=start + line.x % 2)
    path = write(tmp_path, data.to_csv(index=False))

    assert flat("y ~ t", path).coef["t"] == pytest.approx(1.98e-9)
    assert flat("y ~ C(id)", path).coef.index[1] == f"C(id)[T.{start + 1}]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_few_words_among_many_numbers_do_not_make_a_factor(tmp_path, stream):
    doses = [*"12" * 20, "n.d.", "low", "see note"]
    path = write(tmp_path, "y,x\n" + "".join(f"{i},{x}\n" for i, x in enumerate(doses)))

    with pytest.raises(bf.BayesfoundError, match=r"'n.d.' in line 42"):
        bf.Model("y ~ x", bf.File(path, stream=stream))


def test_na_beside_words_in_capitals_is_missing(tmp_path):
    path = write(tmp_path, "y,x\n1,YES\n2,NO\n9,NA\n3,YES\n4,NO\n")

    with pytest.warns(bf.BayesfoundWarning, match="1 row"):
        assert flat("y ~ x", path).coef.to_dict() == pytest.approx({"Intercept": 3, "x[T.YES]": -1})
