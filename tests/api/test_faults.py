"""Full disks, streams that cannot be written, and progress bars."""

import contextlib
import errno
import io
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Needs /dev/full and size limits.")

FIT = ["fit", "rows.csv", "y ~ x", "--map"]
PREDICT = ["predict", "fit.nc", "rows.csv"]
COMPARE = ["compare", "rows.csv", "y ~ x", "y ~ 1", "--map"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "work").mkdir()
    monkeypatch.chdir(path)
    x = np.linspace(0, 1, 200)
    pd.DataFrame({"x": x, "y": 2 * x + np.cos(40 * x)}).to_csv("rows.csv", index=False)
    bf.Model("y ~ x", "rows.csv").map().save("fit.nc")
    return path


def shell(line, *arguments, **settings):
    """Run a shell's line, in which "$@" is Python with these arguments."""
    settings = {"XDG_CACHE_HOME": os.path.abspath("../cache"), "PYTHONUNBUFFERED": "", **settings}
    return subprocess.run(
        ["bash", "-c", line, "bash", sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | settings,
    )


def assert_one_line(status, error):
    assert status == 2
    assert error.startswith("bayesfound: error: Cannot write")
    assert error.count("\n") == 1


FULL_DISK = """
import os, resource
import bayesfound as bf
from bayesfound.cli import main

fit, size = bf.load("fit.nc"), os.path.getsize("fit.nc")
expected, ample = fit.predict(), resource.getrlimit(resource.RLIMIT_FSIZE)
for write, limits in [(fit.save, [0, 3000, size // 2, size - 2000]), (fit.report, [3000])]:
    for limit in limits:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, ample[1]))
        for path in ["old", "new"][: 1 + (write == fit.save)]:
            try:
                write(path)
            except bf.BayesfoundError as error:
                assert f"{path}: File too large" in str(error)
            else:
                raise AssertionError("It wrote.")
assert main(["predict", "fit.nc", "rows.csv", "--out", "old"]) == 2
resource.setrlimit(resource.RLIMIT_FSIZE, ample)
fit.save("fit.nc")
assert bf.load("fit.nc").predict().equals(expected)
"""


def test_a_full_disk_raises_and_keeps_the_old_file_and_the_fit(folder):
    (folder / "old").write_text("Whole")

    done = shell('exec "$@"', "-c", FULL_DISK)

    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(os.listdir()) == ["fit.nc", "old", "rows.csv"]
    assert (folder / "old").read_text() == "Whole"


class Failing(io.StringIO):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def flush(self):
        raise OSError(self.number, os.strerror(self.number))


@pytest.mark.parametrize("arguments", [FIT, PREDICT, COMPARE, ["--help"], ["--version"]])
def test_every_command_notices_output_that_is_lost(folder, capsys, arguments):
    for stream in (Failing(errno.ENOSPC), None):
        with contextlib.redirect_stdout(stream):
            status = main(arguments)
        assert_one_line(status, capsys.readouterr().err)

    with contextlib.redirect_stdout(Failing(errno.EPIPE)):
        assert main(arguments) == 0
    assert capsys.readouterr().err == ""


def test_a_command_that_prints_nothing_needs_no_output(folder):
    with contextlib.redirect_stdout(None):
        assert main([*PREDICT, "--out", "out.csv"]) == 0


@pytest.mark.parametrize(
    ("line", "arguments", "unbuffered"),
    [
        ('ulimit -f 1; exec "$@" > out', PREDICT, "1"),
        ('exec "$@" > /dev/full', ["--version"], ""),
        pytest.param('ulimit -f 1; exec "$@" > out', PREDICT, "", marks=pytest.mark.long),
        pytest.param('exec "$@" > /dev/full', FIT, "1", marks=pytest.mark.long),
        pytest.param('exec "$@" >&-', COMPARE, "", marks=pytest.mark.long),
    ],
)
def test_the_process_fails_with_one_line(folder, line, arguments, unbuffered):
    done = shell(line, "-m", "bayesfound", *arguments, PYTHONUNBUFFERED=unbuffered)

    assert_one_line(done.returncode, done.stderr)


@pytest.mark.long
def test_a_reader_that_leaves_is_no_error(folder):
    done = shell('set -o pipefail; "$@" | true', "-m", "bayesfound", *PREDICT)

    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("errors", ["2> /dev/full", pytest.param("2>&-", marks=pytest.mark.long)])
def test_a_run_needs_neither_standard_error_nor_its_cache(folder, errors):
    arguments = "-m", "bayesfound", "fit", "rows.csv", "y ~ x + I(2 * x)", "--map", "--json"

    done = shell(f'exec "$@" {errors}', *arguments, XDG_CACHE_HOME=str(folder / "rows.csv"))

    assert done.returncode == 0
    assert done.stdout.rstrip().endswith("}")


class Terminal(io.StringIO):
    def isatty(self):
        return True


Notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(
    ("kind", "is_shown"), [(io.StringIO, False), (Terminal, True), (Notebook, True)]
)
def test_bars_go_only_where_somebody_watches(line, monkeypatch, kind, is_shown):
    monkeypatch.setattr(runtime, "PROGRESS_DELAY_SECONDS", 0)
    model = bf.Model("y ~ x", line)

    with contextlib.redirect_stderr(kind()) as stream:
        model.map(progress=False)
        assert stream.getvalue() == ""
        model.map()

    assert bool(stream.getvalue()) == is_shown
