"""Averages are over the population, and an estimate is a median where the mean need not exist."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import special, stats

import bayesfound as bf

NODES, WEIGHTS = special.roots_hermitenorm(80)
WEIGHTS /= WEIGHTS.sum()


def middle(draws):
    low, median, high = np.quantile(draws, stats.norm.cdf([-1, 0, 1]))
    return [median, (high - low) / 2]


@pytest.fixture(scope="module")
def split_plot():
    rng, plot = np.random.default_rng(0), np.arange(96) // 6
    y = plot % 2 + rng.normal(size=8)[plot // 2] + rng.normal(0, 2, 16)[plot]
    table = {"block": plot // 2, "t": np.array(["A", "B"])[plot % 2], "y": rng.normal(y, 0.5)}
    return bf.Model("y ~ t + (1|block/t)", table)


@pytest.fixture(scope="module")
def few_groups(responses):
    return bf.Model("count ~ x + (1|f)", responses, family="poisson").sample(seed=0)


@pytest.mark.parametrize("method", ["map", "sample"])
def test_a_treatment_in_a_split_plot_has_its_coefficients_sd(split_plot, method):
    fit = split_plot.map() if method == "map" else split_plot.sample(seed=0)
    columns = ["estimate", "sd", "lower", "upper"]

    effect = fit.effect("t", relative_to="A").loc["B"]

    np.testing.assert_allclose(effect[columns], fit.summary().loc["t[T.B]", columns].astype(float))
    assert fit.effect("t", relative_to="A", groups="fitted").sd["B"] < effect.sd / 4


def test_groups_that_are_named_keep_their_effects(split_plot):
    fit = split_plot.map()
    cells = fit.effect("t", by="block")

    expected = fit.predict(cells.index.to_frame(index=False))
    np.testing.assert_allclose(cells[expected.columns], expected)


def test_an_average_slope_has_its_coefficients_sd(responses):
    fit = bf.Model("y ~ x + (1 + x|g)", responses).map()

    slope = fit.effect("x", at=[0], derivative=1, data=responses[["x"]])

    np.testing.assert_allclose(slope.iloc[0, :4], fit.summary().loc["x"], rtol=1e-6)


def test_a_row_counts_for_its_trials():
    table = {"t": list("ABAB"), "z": list("uuvv"), "k": [1, 2, 45, 72], "n": [10, 10, 90, 90]}
    fit = flat("k ~ t * z", table, family="binomial", trials="n")
    variance = np.sum(np.array([0.09, 0.16, 0.25, 0.16]) * table["n"]) / 100**2

    for data in (None, table):
        effect = fit.effect("t", relative_to="A", data=data).loc["B"]
        assert [effect.estimate, effect.sd] == pytest.approx([0.28, variance**0.5], rel=1e-3)


@pytest.mark.parametrize(
    ("link", "inverse"),
    [("logit", special.expit), ("cloglog", lambda eta: -np.expm1(-np.exp(eta)))],
)
def test_a_population_is_not_its_typical_group(responses, link, inverse):
    priors = {"Intercept": -2, "x": 0, "1|g": 2}
    fit = bf.Model(
        "event ~ x + (1|g)", responses, family="bernoulli", link=link, priors=priors
    ).map()

    population, typical = (fit.effect("x", at=[0], groups=g) for g in ("population", "zero"))

    assert population.estimate[0] == pytest.approx(inverse(2 * NODES - 2) @ WEIGHTS, abs=1e-4)
    assert typical.estimate[0] == pytest.approx(inverse(-2))


@pytest.mark.long
def test_each_draw_is_integrated_over_its_own_population(responses):
    posterior = bf.Model("event ~ x + z + (1 + x||g)", responses, family="bernoulli").sample(seed=0)
    draws = posterior.samples()
    intercept, x, z = draws["coef"].T

    found = posterior.effect("x")

    for at, row in found.iloc[[0, 60]].iterrows():
        eta = intercept + at * x + np.outer(responses.z, z)
        sd = np.hypot(draws["tau[1|g]"], at * draws["tau[x|g]"])
        exact = sum(
            w * special.expit(eta + node * sd) for node, w in zip(NODES, WEIGHTS, strict=True)
        )
        exact = exact.mean(axis=0)
        expected = [exact.mean(), exact.std(), *np.quantile(exact, [0.025, 0.975])]
        np.testing.assert_allclose(row[:4], expected, atol=0.03 * exact.std())


def test_classes_are_integrated_over_each_ones_groups(responses):
    priors = {"1|g": 1.5}
    fit = bf.Model("kind ~ x + (1|g)", responses, family="categorical", priors=priors).map()
    eta = fit.predict({"x": [1]}, kind="link", groups="zero")["estimate"].iloc[0].to_numpy()
    shifts = np.stack(np.meshgrid([0], 1.5 * NODES, 1.5 * NODES)).reshape(3, -1)

    expected = special.softmax(eta[:, None] + shifts, axis=0) @ np.outer(WEIGHTS, WEIGHTS).ravel()
    np.testing.assert_allclose(fit.effect("x", at=[1])["estimate"].iloc[0], expected, atol=1e-3)


def test_averaged_groups_under_a_log_link_have_a_median(few_groups):
    draws = few_groups.samples()
    means = np.exp(draws["coef"].sum(axis=1) + draws["tau[1|f]"] ** 2 / 2)

    np.testing.assert_allclose(few_groups.effect("x", at=[1]).iloc[0, :2], middle(means))


def test_a_new_group_under_a_log_link_has_a_median(few_groups):
    new = pd.DataFrame({"x": 0.5, "f": ["a", "never seen"]})
    known, unseen = np.concatenate(few_groups.predict_draws(new).to_numpy()).T
    counts = few_groups.predict_draws(new, kind="observation")[..., 1]

    found = few_groups.predict(new)

    np.testing.assert_allclose(found.iloc[0, :2], [known.mean(), known.std(ddof=1)])
    np.testing.assert_allclose(found.iloc[1, :2], middle(unseen))
    np.testing.assert_allclose(
        few_groups.predict(new, kind="observation").iloc[1, :2], middle(counts), atol=1
    )


def test_an_average_of_fits_has_the_mixtures_median(few_groups, responses):
    other = bf.Model("count ~ z + (1|f)", responses, family="poisson").sample(seed=0)
    new = {"x": [1.5], "z": [0.5], "f": ["never seen"]}
    draws = [fit.predict_draws(new) for fit in (few_groups, other)]

    found = bf.average({"x": few_groups, "z": other}, weights="equal").predict(new)

    np.testing.assert_allclose(found.iloc[0, :2], middle(draws), rtol=0.01)


def test_a_mode_has_an_sd_by_the_delta_method(responses):
    fit = bf.Model("count ~ x + (1|g)", responses, family="poisson").map()
    new = {"x": [3.0], "g": [2]}

    effect = fit.effect("x", at=new)

    np.testing.assert_allclose(effect.iloc[:, :2], fit.predict(new).iloc[:, :2], rtol=1e-3)
