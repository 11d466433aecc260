"""The HTML report, as a browser shows it, and the plots."""

import re
import shutil
import tracemalloc

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from saved_fits import FOLDER

import bayesfound as bf

HOSTILE = "<img src=x onerror=alert(1)>$a^$"
POSTERIOR = [
    *("Model and priors", "Summary", "Effects", "Contrasts", "Checks", "Convergence"),
    *("Posterior predictive check", "Leave-one-out", "Prior sensitivity", "MAP against MCMC"),
]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Open a fit's report, which must load nothing else and fit the window."""
    page, requests = browser.new_page(viewport={"width": 1000, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))

    def opened(fit, data=None):
        address = fit.report(tmp_path / "report.html", data).as_uri()
        page.goto(address)
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 1000
        return page

    yield opened
    page.close()


def headings(path):
    return re.findall(r"<h2>(.*?)</h2>", path.read_text("utf-8"))


def test_a_good_fit_has_every_section_under_its_verdict(show, mixed):
    figures = plt.get_fignums()
    fit = bf.Model("y ~ x + a + f + s(z)", mixed).sample(seed=0)

    page = show(fit)

    assert page.locator("h2").all_inner_texts() == ["Verdict: no problem was found", *POSTERIOR]
    assert page.locator("#verdict").bounding_box()["y"] < 200
    assert "Not available" not in page.inner_text("body")
    cells = page.locator("#section-2 tr", has_text="sigma").first.locator("td").all_inner_texts()
    assert float(cells[0]) == pytest.approx(fit.summary().loc["sigma", "estimate"], rel=0.01)
    assert plt.get_fignums() == figures


def test_a_bad_fit_lists_each_problem_with_a_remedy(show):
    rng = np.random.default_rng(0)
    x = rng.random(400)
    y = rng.poisson(np.exp(2 + np.sin(30 * x)) * rng.gamma(3, 1 / 3, 400))
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted"):
        fit = bf.Model("y ~ s(x, k=5)", {"x": x, "y": y}, family="poisson").sample(50, seed=0)

    problems = show(fit).locator("#verdict.bad li").all_inner_texts()

    assert all("Remedy:" in problem for problem in problems)
    for words in ("effective draws", "basis of s(x) is too small", "negative_binomial"):
        assert any(words in problem for problem in problems)


def test_sensitivity_is_arvizs(mixed):
    fit = bf.Model("y ~ x", mixed, priors={"x": dist.Normal(0, 0.1)}).sample(seed=0)

    table = fit._diagnostics().sensitivity(["x", "sigma"])

    for part in ("prior", "likelihood"):
        theirs = az.psense(fit.to_arviz(), group=part)
        expected = [theirs["coef"].values[1], theirs["sigma"].item()]
        np.testing.assert_allclose(table[part], expected, rtol=0.01)
    assert table.loc["x", "reading"] == "possible conflict"


@pytest.mark.slow
def test_a_thousand_groups_stay_readable(show):
    rng, g = np.random.default_rng(0), np.arange(4000) % 1000
    table = {"g": g, "y": rng.normal(size=1000)[g] + rng.normal(size=4000)}

    page = show(bf.Model("y ~ (1|g)", table).sample(seed=0))

    assert page.locator("tr:visible").count() < 80
    assert page.evaluate("document.documentElement.scrollHeight") < 7000
    assert len(page.content()) < 2e6


def test_names_from_the_data_stay_text(show, mixed):
    table = mixed.assign(f=mixed["f"].replace("v", f"v{HOSTILE}")).rename(columns={"z": HOSTILE})
    table = table.assign(h=table["f"] + table["g"])

    page = show(bf.Model(f"y ~ f + s(`{HOSTILE}`) + (1|h)", table).sample(seed=0))

    assert HOSTILE in page.inner_text("h1")
    assert f"f[T.v{HOSTILE}]" in page.inner_text("#section-2")
    assert page.locator("script, [onerror]").count() == 0


@pytest.mark.parametrize("path", sorted(FOLDER.glob("format-1/*.nc")), ids=lambda path: path.stem)
def test_every_kind_of_fit_gets_the_parts_that_apply(path, tmp_path):
    fit = bf.load(path)

    found = headings(fit.report(tmp_path / "report.html"))

    assert found[0].startswith("Verdict")
    assert found[1:4] == POSTERIOR[:3]
    assert ("Convergence" in found) == isinstance(fit, bf.Posterior)


def test_held_out_rows_get_their_own_checks(mixed, tmp_path):
    fit, new = bf.Model("y ~ x + a + f + s(z)", mixed).map(), mixed.assign(y=mixed["y"] + 2)

    path = fit.report(tmp_path / "report.html", new)

    assert "On the held-out rows: The 80% intervals hold" in path.read_text("utf-8")


@pytest.mark.slow
def test_a_program_has_a_report(line, tmp_path):
    def program(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 0.3)), 1), obs=y)

    path = bf.Program(program, line["y"].to_numpy()).sample(seed=0).report(tmp_path / "r.html")

    assert headings(path)[1:] == [each for each in POSTERIOR if each != "Contrasts"]
    assert "depends on the priors. <span" in path.read_text("utf-8")


def test_plots_show_curves_with_their_data_surfaces_groups_and_boundaries(responses):
    fit = bf.Model("y ~ s(z) + te(x, u, k=4) + (1|g)", responses).map()
    classifier = bf.Model("event ~ x + v0", responses, family="bernoulli").map()

    curve, surface, groups = (axes for axes in fit.plot().axes if axes.get_title())
    boundary = classifier.plot(kind="boundary").axes[0]

    drawn = max((line.get_ydata() for line in curve.lines), key=len)
    np.testing.assert_allclose(drawn, fit.effect("s(z)")["estimate"])
    assert len(responses) in [len(dots.get_offsets()) for dots in curve.collections]
    assert (surface.get_xlabel(), surface.get_ylabel()) == ("x", "u")
    assert len(groups.get_yticklabels()) == 10
    edge = next(each for each in boundary.collections if len(getattr(each, "levels", ())) == 1)
    points = pd.DataFrame(edge.get_paths()[0].vertices, columns=["x", "v0"])
    np.testing.assert_allclose(classifier.predict(points)["estimate"], 0.5, atol=0.01)
    plt.close("all")


@pytest.mark.long
def test_no_result_holds_a_draws_by_rows_array(tmp_path):
    rng, rows = np.random.default_rng(0), 40_000
    table = pd.DataFrame({"x": rng.random(rows), "z": rng.random(rows), "g": np.arange(rows) % 6})
    table["y"] = rng.poisson(np.exp(table["x"] + table["z"]))
    model = bf.Model("y ~ s(x, k=5) + z", table, family="poisson")
    mode, fit = model.map(), model.sample(seed=0)

    tracemalloc.start()
    fit.report(tmp_path / "report.html")
    fit.effect("x", simultaneous=True)
    fit.loo(group=table["g"])
    bf.map_vs_mcmc(mode, fit)
    fit.save(tmp_path / "fit.nc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 0.2 * 8 * 4000 * rows


def test_each_factor_has_its_means_and_contrasts(responses, tmp_path):
    fit = bf.Model("y ~ x + f + C(g) + (1|h)", responses).map()

    page = fit.report(tmp_path / "fit.html").read_text("utf-8")

    assert re.findall(r"Differences in (\w+)", page) == ["f", "g"]
    assert f"{fit.coef['f[T.c]'] - fit.coef['f[T.b]']:#.4g}" in page.partition("c - b")[2][:100]
    assert "9 - 0" in page
    assert "9 - 1" not in page
