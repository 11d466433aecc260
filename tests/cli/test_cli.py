import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import bayesfound as bf
from bayesfound.cli import main


@pytest.fixture
def path(tmp_path, line):
    line.to_csv(tmp_path / "line.csv", index=False, sep=";", decimal=",")
    return str(tmp_path / "line.csv")


def test_the_command_prints_one_json_object(path, tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "bayesfound",
            "fit",
            path,
            "y ~ x",
            "--map",
            "--priors",
            "flat",
            "--json",
        ],
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)},
    )

    assert json.loads(done.stdout)["summary"]["x"]["estimate"] == pytest.approx(1.98)


def test_the_seed_repeats_the_summary(path, capsys):
    outputs = []
    for _ in range(2):
        assert main(["fit", path, "y ~ x", "--seed", "3"]) == 0
        outputs.append(capsys.readouterr().out)

    assert outputs[0] == outputs[1]
    assert "r_hat" in outputs[0]


def test_warnings_go_beside_valid_json(path, capsys):
    assert main(["fit", path, "y ~ x + I(2 * x)", "--json", "--seed", "0"]) == 0
    captured = capsys.readouterr()

    assert json.loads(captured.out)["summary"]["I(2 * x)"]["estimate"] is None
    assert "aliased" in captured.err


@pytest.mark.parametrize(
    "arguments",
    [
        ["y ~ q"],
        ["y ~ x +\n"],
        ["y ~ x", "--family", "odd"],
        ["y ~ x", "--seed", "-1"],
        ["y ~ x", "--odd"],
        [],
    ],
)
def test_bad_input_is_one_line_and_a_status(path, capsys, arguments):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["fit", path, *arguments]))
    captured = capsys.readouterr()

    assert stop.value.code == 2
    assert captured.out == ""
    assert captured.err.startswith("bayesfound: error: ")
    assert captured.err.count("\n") == 1


def test_a_missing_file_is_named(capsys):
    assert main(["fit", "absent.csv", "y ~ x"]) == 2
    assert "absent.csv" in capsys.readouterr().err


def test_help_shows_an_example(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    assert "example:" in capsys.readouterr().out


@pytest.fixture
def regions(tmp_path, monkeypatch, capsys):
    """A folder with a fit of two regions, `01` and `A1`, whose levels are 0 and 10."""
    monkeypatch.chdir(tmp_path)
    rows = [f"{('01', 'A1')[i % 2]},{i},{10 * (i % 2) + i + 0.1 * (i % 3)}" for i in range(30)]
    Path("train.csv").write_text("\n".join(["region,x,y", *rows]))
    options = ["--seed", "0", "--save", "fit.nc", "--report", "fit.html"]
    assert main(["fit", "train.csv", "y ~ x + (1|region)", *options]) == 0
    capsys.readouterr()


def predicted(text, capsys, *options):
    Path("new.csv").write_text(text, "utf-8")
    assert main(["predict", "fit.nc", "new.csv", *options]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_a_label_that_looks_like_a_number_is_the_known_group(regions, capsys):
    (row,) = predicted("region,x\n01,4\n", capsys, "--keep", "region")

    assert row["region"] == "01"
    assert float(row["estimate"]) == pytest.approx(4.1, abs=0.1)
    assert float(row["sd"]) < 0.1
    assert "Verdict" in Path("fit.html").read_text("utf-8")


def test_new_files_are_read_as_people_save_them(regions, capsys):
    clean = predicted("region,x\n01,4.5\nA1,2\n", capsys)

    assert predicted("\ufeffScores;\n\nRegion ;X\r\n01;4,5\r\n;\r\nA1;2\r\n", capsys) == clean


def test_kept_text_stays_text_and_rows_stay_in_line(regions, capsys):
    text = '=id,region,x\n=1+1,01,1\n007,01,\n-5,A1,2\n"@a,b",A1,3\n-2+3,A1,3\n'

    rows = predicted(text, capsys, "--keep", "=id")

    assert [row["'=id"] for row in rows] == ["'=1+1", "007", "-5", "'@a,b", "'-2+3"]
    assert [row["estimate"] == "" for row in rows] == [False, True, False, False, False]


def test_predictions_go_to_a_file_but_never_over_an_input(regions, capsys):
    before = Path("train.csv").read_text()

    assert main(["predict", "fit.nc", "train.csv", "--out", "train.csv"]) == 2
    assert main(["fit", "train.csv", "y ~ x", "--save", "./train.csv"]) == 2
    assert main(["predict", "fit.nc", "train.csv", "--out", "out.csv", "--prob", "0.5"]) == 0

    assert Path("train.csv").read_text() == before
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), bf.load("fit.nc").predict(prob=0.5))


def test_classes_get_a_column_each(responses, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    responses.to_parquet("train.parquet")
    options = ["--family", "categorical", "--map", "--save", "fit.nc", "--no-data"]
    assert main(["fit", "train.parquet", "kind ~ x", *options]) == 0
    capsys.readouterr()

    (row,) = predicted("x\n0.5\n", capsys)

    assert sum(float(row[f"estimate[{label}]"]) for label in "pqr") == pytest.approx(1)


def test_compare_scores_every_formula_on_the_same_rows(mixed, tmp_path, capsys):
    table = mixed.assign(z=mixed["z"].mask(mixed.index < 5))
    table.to_csv(path := str(tmp_path / "mixed.csv"), index=False)

    assert main(["compare", path, "y ~ x", "y ~ x + s(z)", "--seed", "0", "--json"]) == 0

    found = json.loads(capsys.readouterr().out)
    assert list(found["comparison"]) == ["y ~ x + s(z)", "y ~ x"]
    expected = bf.Model("y ~ x", mixed[5:]).sample(seed=0).loo().elpd
    assert found["comparison"]["y ~ x"]["elpd"] == pytest.approx(expected)
    assert "5 rows" in " ".join(found["warnings"])
    assert main(["compare", path, "y ~ x", "y ~ a", "--map", "--group", "f"]) == 0
    assert "elpd_diff" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "train.csv", "y ~ x", "y ~ xx"], "no column 'xx'"),
        (["predict", "fit.nc", "train.csv", "--out", "out.xlsx"], "writes CSV"),
        (["predict", "train.csv", "train.csv"], "not a saved fit"),
        (["predict", "fit.nc", "lost_zeros.csv"], "leading zeros"),
    ],
)
def test_slips_are_named(regions, capsys, arguments, message):
    Path("lost_zeros.csv").write_text("region,x\n1,4\n")

    main(arguments)

    assert message in capsys.readouterr().err


def test_output_is_utf8_whatever_the_locale(regions, tmp_path):
    Path("new.csv").write_text("name,region,x\nZoë 蓝,01,4\n", "utf-8")
    command = [sys.executable, "-m", "bayesfound", "predict", "fit.nc", "new.csv", "--keep", "name"]
    settings = {"PYTHONIOENCODING": "ascii", "XDG_CACHE_HOME": str(tmp_path)}

    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | settings)

    assert "Zoë 蓝" in done.stdout.decode()


@pytest.mark.parametrize(
    "costs", [",treat,wait\nyes,0,10\nno,3,0\n", "t;treat;wait\r\nno;3,0;0\r\nyes;0;10\r\n"]
)
def test_predict_decides_under_a_file_of_costs(mixed, tmp_path, monkeypatch, capsys, costs):
    monkeypatch.chdir(tmp_path)
    data = mixed.assign(ill=(mixed.y > 13).map({True: "yes", False: "no"}))
    bf.Model("ill ~ x", data, family="bernoulli").map().save("fit.nc")
    Path("costs.csv").write_text(costs, "utf-8-sig")

    rows = predicted("x\n-5\n2.5\n", capsys, "--loss", "costs.csv")

    assert [row["decision"] for row in rows] == ["wait", "treat"]
    assert float(rows[0]["expected_loss"]) == pytest.approx(10 * float(rows[0]["estimate"]))


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_predict_takes_a_word_for_a_new_group(responses, tmp_path, monkeypatch, capsys, stream):
    monkeypatch.chdir(tmp_path)
    (fit := bf.Model("y ~ (1|g)", responses).map()).save("fit.nc")

    found = [float(row["sd"]) for row in predicted("g\n3\nnew\n", capsys, stream)]

    assert found == pytest.approx(fit.predict({"g": [3, 99]}).sd.tolist())
