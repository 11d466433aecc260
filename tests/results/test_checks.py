"""Each check fires on data made to break it, and stays quiet on sound fits."""

import numpy as np
import pandas as pd
import pytest
from helpers import long_except
from scipy import signal, special, stats

import bayesfound as bf


def simulated(seed, rows=600):
    rng = np.random.default_rng(seed)
    x, z, g = rng.random(rows), rng.normal(size=rows), np.arange(rows) % 20
    eta, noise = np.sin(6 * x) + 0.5 * z, rng.normal(size=rows)
    mean, chance = np.exp(1 + 0.6 * eta), special.expit(1.5 * eta)
    grouped = eta + rng.normal(0, 0.5, 20)[g]
    columns = {
        "y": eta + 0.5 * noise,
        "wiggly": np.sin(40 * x) + 0.3 * noise,
        "fanned": eta + np.exp(2 * x - 1) * noise,
        "wild": eta + 0.5 * rng.standard_t(2.5, rows),
        "drifting": eta + signal.lfilter([0.5], [1, -0.6], noise),
        "grouped": grouped + 0.5 * noise,
        "count": rng.poisson(mean),
        "grouped_count": rng.poisson(np.exp(0.6 * grouped)),
        "bursts": rng.poisson(mean * rng.gamma(2, 0.5, rows)),
        "gappy": rng.poisson(2 * mean) * (rng.random(rows) > 0.2),
        "steady": rng.binomial(8, 0.8, rows),
        "event": rng.random(rows) < chance,
        "mislabelled": rng.random(rows) < np.where(z > 0.8, 0.15, special.expit(3 * z + 2)),
        "hits": rng.binomial(10, chance),
        "clumped": rng.binomial(10, rng.beta(3 * chance, 3 - 3 * chance)),
        "amount": mean * rng.gamma(3, 1 / 3, rows),
        "share": rng.beta(20 * chance + 1e-9, 20 - 20 * chance),
        "kind": (np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(rows, 3))).argmax(axis=1),
    }
    return pd.DataFrame({"x": x, "z": z, "g": g, "n": 10, **columns})


def model(formula, table, family):
    return bf.Model(formula, table, family=family, trials="n" if family == "binomial" else None)


@pytest.mark.parametrize(
    ("formula", "family", "check", "remedy"),
    [
        ("wiggly ~ s(x, k=6)", "gaussian", "basis of s(x)", "Raise k"),
        ("y ~ x + z", "gaussian", "linearity", "s(x)"),
        ("event ~ x + z", "bernoulli", "linearity", "s(x)"),
        ("fanned ~ s(x) + z", "gaussian", "spread", "sigma ~"),
        ("wild ~ s(x) + z", "gaussian", "shape", "student_t"),
        ("drifting ~ s(x) + z", "gaussian", "dependence", "smooth of time"),
        ("bursts ~ s(x) + z", "poisson", "dispersion", "negative_binomial"),
        ("clumped ~ s(x) + z", "binomial", "dispersion", "overdispersion"),
        ("steady ~ z", "poisson", "dispersion", "underdispersed"),
        ("gappy ~ s(x) + z", "poisson", "zeros", "excess zeros"),
        ("mislabelled ~ z", "bernoulli", "calibration", "miscalibrated"),
    ],
)
@pytest.mark.parametrize("method", ["map", "sample"])
def test_a_broken_assumption_is_found_and_has_a_remedy(formula, family, check, remedy, method):
    built = model(formula, simulated(0), family)

    checks = (built.map() if method == "map" else built.sample(seed=0)).check()

    assert not checks
    assert not checks.table.loc[check, "passed"]
    assert remedy in " ".join(checks.problems)
    assert f"FAILED  {check}" in repr(checks)


SOUND = [
    ("y ~ s(x) + z", "gaussian"),
    ("wiggly ~ s(x)", "gaussian"),
    ("grouped ~ s(x) + z + (1|g)", "gaussian"),
    (["fanned ~ s(x, k=10) + z", "sigma ~ x"], "gaussian"),
    ("wild ~ s(x, k=10) + z", "student_t"),
    ("count ~ s(x, k=10) + z", "poisson"),
    ("grouped_count ~ s(x, k=10) + z + (1|g)", "poisson"),
    ("bursts ~ s(x, k=10) + z", "negative_binomial"),
    ("event ~ s(x, k=10) + z", "bernoulli"),
    ("hits ~ s(x, k=10) + z", "binomial"),
    ("amount ~ s(x, k=10) + z", "gamma"),
    ("share ~ s(x, k=10) + z", "beta"),
    ("kind ~ s(x, k=10) + z", "categorical"),
]


@pytest.mark.parametrize("case", long_except(SOUND[2:9:3], SOUND), ids=str)
def test_sound_fits_pass(case):
    formula, family = case
    fits = [model(formula, simulated(seed), family).map() for seed in range(1, 6)]
    fits.append(model(formula, simulated(6), family).sample(seed=0))

    assert [problem for fit in fits for problem in fit.check().problems] == []
    assert stats.kstest(fits[-1].check().residuals["residual"], "norm").pvalue > 0.01


@pytest.mark.long
def test_chains_that_have_not_mixed_are_found():
    built = bf.Model("grouped ~ s(x) + (1|g)", simulated(0, 100))
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted"):
        fit = built.sample(30, seed=0, engine="nuts", warmup=3)

    checks = fit.check()

    assert not checks.table.loc[["R-hat", "ESS"], "passed"].any()
    assert "have not mixed" in checks.problems[0]


def test_new_rows_pass_until_they_differ():
    fit, new = bf.Model("y ~ s(x) + z", simulated(0)).sample(seed=0), simulated(1)

    assert fit.check(new)
    shifted = fit.check(new.assign(y=new["y"] + 0.7))
    assert shifted.table.query("not passed").index.tolist() == ["level", "coverage"]
    assert "too low" in shifted.problems[0]


def test_a_table_sorted_by_its_response_is_not_called_dependent():
    assert bf.Model("y ~ s(x) + z", simulated(0).sort_values("y")).map().check()


def test_least_squares_has_the_usual_residuals_and_the_rows_index(mixed):
    table = mixed.set_axis(mixed.index[::-1])
    fit = bf.Model("y ~ x + a", table, priors="flat").map()
    plain = table["y"] - fit.predict()["estimate"]

    found = fit.check().residuals

    pd.testing.assert_index_equal(found.index, table.index)
    np.testing.assert_allclose(found["residual"], plain / plain.std(ddof=0), atol=1e-6)


def test_smoothers_and_averages_are_checked_too():
    table = simulated(0)
    good, stiff = (bf.local("wiggly ~ x", table, bandwidth=width) for width in (0.008, 0.2))

    assert good.check()
    assert not stiff.check()
    assert bf.average({"good": good, "stiff": stiff}).check()


def test_a_noisy_level_is_found():
    table = simulated(0).assign(f=lambda rows: np.where(rows["g"] < 5, "loud", "quiet"))
    table["y"] += (table["f"] == "loud") * np.random.default_rng(0).normal(0, 2, len(table))

    assert "along f" in bf.Model("y ~ s(x) + z + f", table).map().check().problems[0]


def test_tallied_rows_are_checked_as_the_observations_they_stand_for():
    rows = simulated(0, 5000).assign(z=lambda table: table["z"].round())
    tally = rows.groupby(["z", "event"]).size().reset_index(name="n")
    fit = bf.Model("event ~ C(z)", tally, family="bernoulli", freq_weights="n").map()

    for each in (fit, bf.average({"one": fit, "twin": fit}, weights="equal")):
        assert each.check(tally)
        assert len(each.check(tally).residuals) == 5000


@pytest.mark.filterwarnings("ignore::bayesfound.BayesfoundWarning")
def test_a_fit_through_every_row_does_not_pass(line):
    assert "every row" in bf.Model("y ~ x", line.head(2), priors="flat").map().check().problems[0]
