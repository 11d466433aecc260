"""What a smooth does unasked: with a long-tailed column, and by a factor."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import special
from scipy.interpolate import make_smoothing_spline

import bayesfound as bf


def incomes(seed, rows=1000):
    rng = np.random.default_rng(seed)
    eta = rng.normal(0, 2, rows)
    events = rng.random(rows) < special.expit(eta)
    return pd.DataFrame({"x": np.exp(10 + eta), "eta": eta, "event": events, "y": rng.normal(eta)})


def coverage(fit, truth):
    band = fit.predict(kind="link")
    return np.mean((band.lower < truth) & (truth < band.upper))


@pytest.mark.parametrize("method", ["map", pytest.param("sample", marks=pytest.mark.long)])
def test_the_band_of_a_long_tailed_column_covers(method):
    covered = []
    for table in map(incomes, range(20)):
        model = bf.Model("event ~ s(x)", table, family="bernoulli")
        covered.append(
            coverage(model.map() if method == "map" else model.sample(seed=0), table.eta)
        )

    print(f"{method}: {np.mean(covered):.3f}")
    assert np.mean(covered) > 0.9


def rounded_incomes(seed):
    rng = np.random.default_rng(seed)
    x = np.exp(rng.normal(10, 2, 1000)).round(-4)
    eta = np.log(x + 3000) - 10
    return pd.DataFrame({"x": x, "eta": eta, "event": rng.random(1000) < special.expit(eta)})


def test_the_band_covers_though_the_column_is_rounded():
    covered = [
        coverage(bf.Model("event ~ s(x)", table, family="bernoulli").map(), table.eta)
        for table in map(rounded_incomes, range(10))
    ]

    assert np.mean(covered) > 0.9


def test_frequency_weights_show_a_long_tail_as_repeated_rows_do():
    table = rounded_incomes(0)
    cells = table.value_counts().reset_index()

    weighted = bf.Model("event ~ s(x)", cells, family="bernoulli", freq_weights="count").map()
    repeated = bf.Model("event ~ s(x)", table, family="bernoulli").map()

    np.testing.assert_allclose(weighted.predict(cells), repeated.predict(cells), atol=1e-4)


def test_a_spike_of_zeros_is_not_a_long_tail(wave):
    table = pd.concat([wave, wave.assign(x=0.0)])

    assert "long tail" not in str(bf.Model("y ~ s(x)", table))


@pytest.mark.parametrize(
    ("term", "change"),
    [
        ("s(x)", np.negative),
        ("s(x)", lambda x: 1e6 + x / 1000),
        ("te(x, u, k=(10, 3))", np.positive),
    ],
    ids=["left tail", "other units", "tensor"],
)
def test_the_bulk_of_a_long_tailed_column_is_fitted(term, change):
    table = incomes(0).assign(u=np.arange(1000) % 7)

    fit = bf.Model(f"y ~ {term}", table.assign(x=change(table.x))).map()

    assert np.median(np.abs(fit.predict().estimate - table.eta)) < 0.12
    assert fit.lam.isna().all()


def test_a_line_in_a_long_tailed_column_stays_a_line():
    table = incomes(1).eval("y = y - eta + x / 1e5")

    fit = bf.Model("y ~ s(x)", table).map()

    np.testing.assert_allclose(fit.predict().estimate, table.x / 1e5, atol=0.15, rtol=0.15)


def test_lam_and_flat_priors_keep_the_plain_penalty():
    table = incomes(0, 60).sort_values("x").eval("x = x / 1e5")
    chosen = flat("y ~ s(x, k='all')", table)
    lam = chosen.lam["s(x)"]

    expected = make_smoothing_spline(table.x, table.y, lam=lam)(table.x)
    for fit in (chosen, flat(f"y ~ s(x, k='all', lam={lam})", table)):
        np.testing.assert_allclose(fit.predict().estimate, expected, atol=1e-3)


@pytest.fixture(scope="module")
def levels():
    rng = np.random.default_rng(0)
    x, k = rng.random(300), np.arange(300) % 3
    curves = np.sin(6 * x) + (k == 1) * np.cos(9 * x) + (k == 2) * x**2
    table = {"x": x, "u": rng.normal(size=300), "k": k, "flag": k > 0, "truth": curves + 5 * k}
    return pd.DataFrame(table).assign(f=np.array(list("abc"))[k], y=rng.normal(table["truth"], 0.1))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("s(x, by=f)", "f + s(x, by=f)"),
        ("0 + s(x, by=f)", "0 + f + s(x, by=f)"),
        ("s(x, by=C(k)) + s(u, k=5, by=C(k))", "C(k) + s(x, by=C(k)) + s(u, k=5, by=C(k))"),
        ("s(x, by=flag)", "flag + s(x, by=flag)"),
        ("u:f + s(x, by=f)", "f + u:f + s(x, by=f)"),
        ("(0 + u|f) + s(x, by=f)", "f + (0 + u|f) + s(x, by=f)"),
    ],
)
def test_each_level_keeps_its_mean(levels, written, meant):
    found, expected = (bf.Model(f"y ~ {terms}", levels).design() for terms in (written, meant))

    pd.testing.assert_frame_equal(found, expected)


def test_both_truth_values_keep_their_means_without_an_intercept(levels):
    table = levels[levels.f != "c"].assign(b=lambda own: own.f == "b", y=lambda own: own.y + 10)

    fit = bf.Model("y ~ 0 + s(x, k=10, by=b)", table).map()

    assert np.abs(fit.predict().estimate - table.truth - 10).mean() < 0.05


@pytest.mark.parametrize("means", ["(1|f)", "C(f, contr.sum)", "ridge(f)"])
def test_means_that_another_term_carries_are_not_added(levels, means):
    fit = bf.Model(f"y ~ {means} + s(x, k=10, by=f)", levels).map()

    assert "f" not in fit.edf
    assert np.abs(fit.predict().estimate - levels.truth).mean() < 0.05


def test_an_ordered_factor_gives_differences_from_its_first_level(levels):
    table, x = (
        levels.astype({"f": pd.CategoricalDtype(list("abc"), True)}),
        np.linspace(0.1, 0.9, 9),
    )
    fit = bf.Model("y ~ f + s(x, k=10) + s(x, k=10, by=f)", table).map()

    common = fit.effect("s(x)", at=x).estimate
    differences = fit.effect("s(x):f", at=x).estimate

    assert np.ptp(common - fit.predict({"x": x, "f": "a"}).estimate.to_numpy()) < 1e-9
    assert np.ptp(common - np.sin(6 * x)) < 0.15
    assert np.ptp(differences["b"] - np.cos(9 * x)) < 0.25
    assert (differences["a"] == 0).all()
    assert "s(x):f[a]" in bf.Model("y ~ f + s(x, k=10, by=f)", table).map().edf
