"""The code that users copy runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)

    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})

    assert "sigma" in capsys.readouterr().out


def test_the_first_example_comes_out_clean(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["growth.py", str(tmp_path / "growth.png")])

    names = runpy.run_path(str(ROOT / "examples" / "growth.py"))

    assert "The chains mixed well" in capsys.readouterr().out
    assert (tmp_path / "growth.png").read_bytes().startswith(b"\x89PNG")
    intervals = names["posterior"].predict(kind="observation").apply("exp")
    covered = names["data"].height.between(intervals.lower, intervals.upper)
    assert covered.mean() == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("name", ["counts", "classification"])
def test_the_other_examples_come_out_clean(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, str(tmp_path / "terms.png")])

    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))

    assert "The chains mixed well" in capsys.readouterr().out
    assert names["posterior"].engine == "whitened"
    assert (tmp_path / "terms.png").read_bytes().startswith(b"\x89PNG")
