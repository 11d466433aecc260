import json
import os
import subprocess
import sys

import pytest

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
