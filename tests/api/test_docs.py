"""The code that users copy runs."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from bayesfound.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [p for p in PAGES if re.search("```python|^bayesfound ", p.read_text("utf-8"), re.M)]


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * (p != PAGES[0])) for p in WITH_CODE],
)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)

    names, text = {}, page.read_text("utf-8")

    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        for command in re.findall(r"^bayesfound (.*)", code, re.MULTILINE):
            assert "[options]" in command or main(shlex.split(command)) == 0

    assert re.search(r"estimate|sigma", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in slugs


def run_example(name, tmp_path, monkeypatch, suffix="png"):
    monkeypatch.setattr("sys.argv", [name, str(output := tmp_path / f"output.{suffix}")])
    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    start = {"png": b"\x89PNG", "nc": b"\x89HDF", "html": b"<!DOCTYPE"}[suffix]
    assert output.read_bytes().lstrip().startswith(start)
    return names


def test_the_first_example_comes_out_clean(tmp_path, monkeypatch, capsys):
    names = run_example("growth", tmp_path, monkeypatch)

    assert "The chains mixed well" in capsys.readouterr().out
    intervals = names["posterior"].predict(kind="observation").apply("exp")
    covered = names["data"].height.between(intervals.lower, intervals.upper)
    assert covered.mean() == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("name", ["counts", "classification"])
@pytest.mark.slow
def test_the_other_examples_come_out_clean(name, tmp_path, monkeypatch, capsys):
    names = run_example(name, tmp_path, monkeypatch)

    assert "The chains mixed well" in capsys.readouterr().out
    assert names["posterior"].engine == "whitened"


def test_every_flexible_fit_beats_the_line(tmp_path, monkeypatch):
    errors = run_example("three_ways", tmp_path, monkeypatch)["scores"].iloc[:, 0]

    assert errors.drop("line (MAP)").max() < 0.85 * errors["line (MAP)"]


@pytest.mark.long
def test_the_least_risk_lies_between_stiff_and_supple(tmp_path, monkeypatch):
    for table in run_example("overfitting", tmp_path, monkeypatch)["tables"].values():
        assert 0 < table["risk"].argmin() < len(table) - 1


@pytest.mark.long
def test_smooth_boundaries_make_the_fewest_mistakes(tmp_path, monkeypatch):
    errors = run_example("boundaries", tmp_path, monkeypatch)["errors"]

    assert errors["training"].idxmin() == "1 neighbour"
    assert set(errors["held out"].nsmallest(2).index) == {"Posterior", "Support vector machine"}


@pytest.mark.long
def test_only_the_plug_in_intervals_undercover(tmp_path, monkeypatch):
    coverage = run_example("undercoverage", tmp_path, monkeypatch)["coverage"].mean()

    assert coverage.tolist() == pytest.approx([0.85, 0.95], abs=0.015)


def test_the_draws_show_boys_overtaking_girls(tmp_path, monkeypatch):
    gap = run_example("posterior_sampling", tmp_path, monkeypatch, "nc")["gap"]

    assert gap.loc[("male", 8), "lower"] < 0 < gap.loc[("male", 16), "lower"]


def test_only_the_small_sample_needs_mcmc(tmp_path, monkeypatch):
    found = run_example("map_vs_mcmc", tmp_path, monkeypatch)["found"]

    assert (found[3000].enough, found[60].enough) == (True, False)


@pytest.mark.slow
def test_the_remedies_clear_the_checks(tmp_path, monkeypatch):
    names = run_example("diagnostic_report", tmp_path, monkeypatch, "html")

    assert not names["first"].table.loc[["linearity", "spread"], "passed"].any()
    assert names["second"]


@pytest.mark.long
def test_undiagnosed_cases_raise_the_prevalence(tmp_path, monkeypatch):
    names = run_example("custom_program", tmp_path, monkeypatch, "html")

    prevalence = names["posterior"].predict(site="prevalence")["estimate"]
    asked, said_yes = names["by_age"]["size"], names["by_age"]["sum"]
    assert prevalence @ asked == pytest.approx(said_yes.sum() / 0.75, rel=0.03)
