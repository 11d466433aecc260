"""`means` and its contrasts, against closed forms, emmeans and averages made by hand."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import stats

import bayesfound as bf

COLUMNS = ["estimate", "sd", "lower", "upper"]


def by_hand(fit, rows, weights=None, **options):
    draws = np.concatenate(fit.predict_draws(rows, **options).to_numpy())
    return np.average(draws, axis=1, weights=weights)


def flattened(estimates):
    return np.concatenate(estimates.draws.to_numpy())


@pytest.fixture(scope="module")
def unbalanced():
    table = {"a": list("uuuuuvvvv"), "b": list("ppppqpqqq"), "y": [1, 2, 3, 2, 6, 3, 9, 10, 11]}
    return flat("y ~ a * b", table)


@pytest.fixture(scope="module")
def logistic(responses):
    return bf.Model("event ~ f * x + h", responses, family="bernoulli").sample(seed=0)


@pytest.mark.parametrize("name", ["oats", "pigs", "warpbreaks"])
def test_means_and_differences_match_emmeans(reference, name):
    entry, path = reference("estimands/reference.json", name)
    means = flat(entry["formula"], path, family=entry["family"]).means(
        entry["column"], balanced=True
    )

    for found, key in ((means, "means"), (means.contrast(), "differences")):
        table, (estimate, sd) = found.summary(), np.transpose(list(entry[key].values()))
        assert table.index.tolist() == list(entry[key])
        np.testing.assert_allclose((table.estimate - estimate) / sd, 0, atol=1e-3)
        np.testing.assert_allclose(table.sd, sd, rtol=1e-3)


def test_three_weightings(unbalanced):
    found = [
        unbalanced.means("a"),
        unbalanced.means("a", balanced=True),
        unbalanced.means(within="a"),
    ]

    expected = [[3.7778, 6.1111], [4, 6.5], [2.8, 8.25]]
    np.testing.assert_allclose([x.summary().estimate for x in found], expected, atol=1e-4)
    assert unbalanced.means().summary().estimate["overall"] == pytest.approx(47 / 9)
    balanced = unbalanced.means(within="a", balanced=True).summary()
    np.testing.assert_allclose(balanced.estimate, [4, 6.5])


def test_an_offset_is_averaged_as_an_exposure():
    table = {"t": list("AABB"), "e": [1, 3, 2, 10], "y": [3, 5, 7, 29]}
    fit = flat("y ~ t + offset(log(e))", table, family="poisson")

    for options in ({}, {"balanced": True}):
        np.testing.assert_allclose(fit.means("t", **options).summary().estimate, [8, 12], 1e-6)
    rates = fit.means("t", at={"e": 1}).summary().estimate
    assert rates.to_dict() == pytest.approx({"A": 2, "B": 3})
    ratio = fit.means("t").contrast(scale="ratio").summary().loc["B / A"]
    assert [ratio.estimate, ratio.sd] == pytest.approx([1.5, 1.5 * (1 / 8 + 1 / 36) ** 0.5], 1e-3)


def test_a_population_is_not_its_typical_group(responses):
    priors = {"Intercept": -2, "1|g": 2}
    fit = bf.Model("event ~ (1|g)", responses, family="bernoulli", priors=priors).map()

    found = [fit.means(groups=x).summary().estimate.item() for x in ("population", "zero")]

    assert found == pytest.approx([0.2248, 0.1192], abs=1e-4)


def test_draws_are_those_of_an_average_by_hand(logistic, responses):
    means = logistic.means("f", "x", at={"x": [1, -1]})

    assert means.draws.dims == ("chain", "draw", "f", "x")
    assert means.summary().index.tolist() == list(product("abc", [1, -1]))
    for f, x in product("abc", [1, -1]):
        expected = by_hand(logistic, responses.assign(f=f, x=x))
        np.testing.assert_allclose(means.draws.sel(f=f, x=x).to_numpy().ravel(), expected)
        assert means.summary().estimate[f, x] == pytest.approx(expected.mean())


def test_within_splits_the_rows_by_any_column(logistic, responses):
    means = logistic.means("f", within="g", data=responses.drop(columns="f"))

    assert means.summary().index.tolist() == list(product("abc", range(10)))
    expected = by_hand(logistic, responses[responses.g == 7].assign(f="b"))
    np.testing.assert_allclose(means.draws.sel(f="b", g=7).to_numpy().ravel(), expected)


def test_a_subset_of_rows_is_still_given_every_level(logistic, responses):
    means = logistic.means("f", data=responses[responses.f == "c"])

    assert means.summary().index.tolist() == list("abc")


def test_a_number_takes_its_quartiles(logistic, responses):
    expected = np.quantile(responses.x, [0.25, 0.5, 0.75], method="inverted_cdf")

    np.testing.assert_array_equal(logistic.means("x").summary().index, expected)


def test_an_effect_is_the_same_average(logistic):
    effect = logistic.effect("f", relative_to="a")

    contrasts = logistic.means("f").contrast("reference").summary()

    np.testing.assert_allclose(contrasts, effect.loc[["b", "c"], contrasts.columns])


def test_frequency_weights_are_repeated_rows(responses):
    repeated = responses.loc[responses.index.repeat(responses.trials)]
    fits = (
        flat("count ~ f * x", responses, family="poisson", freq_weights="trials"),
        flat("count ~ f * x", repeated, family="poisson"),
    )

    for ask in (
        lambda x: x.means("f", balanced=True),
        lambda x: x.means("x", within="f"),
        lambda x: x.slopes("x"),
    ):
        pd.testing.assert_frame_equal(*(ask(fit).summary()[COLUMNS[:2]] for fit in fits), rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ((), {}, {"b - a": [-1, 1, 0], "c - a": [-1, 0, 1], "c - b": [0, -1, 1]}),
        (("consecutive",), {}, {"b - a": [-1, 1, 0], "c - b": [0, -1, 1]}),
        (("reference",), {"reference": "b"}, {"a - b": [1, -1, 0], "c - b": [0, -1, 1]}),
        (({"a": -1, "b": 0.5, "c": 0.5},), {}, {"0.5 b + 0.5 c - a": [-1, 0.5, 0.5]}),
        (({"line": [-1, 0, 1], "b": {"b": 2}},), {}, {"line": [-1, 0, 1], "b": [0, 2, 0]}),
    ],
)
def test_each_method_of_contrast(logistic, arguments, options, expected):
    means = logistic.means("f")

    found = means.contrast(*arguments, **options)

    assert found.summary().index.tolist() == list(expected)
    np.testing.assert_allclose(
        flattened(found), flattened(means) @ np.transpose([*expected.values()])
    )


@pytest.mark.parametrize("scale", ["ratio", "odds_ratio"])
def test_a_ratio_has_a_median_and_is_judged_against_1(logistic, scale):
    means = logistic.means("f")
    a, b, _ = (flattened(means) if scale == "ratio" else 1 / (1 / flattened(means) - 1)).T
    low, median, high = np.quantile(b / a, stats.norm.cdf([-1, 0, 1]))

    found = means.contrast(scale=scale).summary().loc["b / a"]

    expected = [median, (high - low) / 2, *np.quantile(b / a, [0.025, 0.975]), np.mean(b > a)]
    np.testing.assert_allclose(found, expected)


def test_a_contrast_of_contrasts_is_the_interaction(unbalanced):
    found = unbalanced.means("a", "b").contrast().contrast(over="b").summary()

    assert found.index.tolist() == [("v - u", "q - p")]
    np.testing.assert_allclose(found[COLUMNS].iloc[0], unbalanced.summary().loc["a[T.v]:b[T.q]"])
    pd.testing.assert_frame_equal(unbalanced.means("a", "b").contrast().contrast().summary(), found)


def test_a_ratio_of_ratios_is_the_interactions_exp(responses):
    fit = flat("count ~ f * h", responses, family="poisson")

    ratios = fit.means("f", "h").contrast(scale="ratio").contrast(over="h", scale="ratio")

    expected = fit.summary(exp=True).loc["f[T.b]:h[T.l]"]
    np.testing.assert_allclose(ratios.summary().loc[("b / a", "l / k")][:2], expected[:2], 1e-3)


def test_simultaneous_intervals_are_tukeys():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(5, 8))
    fit = flat("y ~ g", {"g": np.repeat(list("abcde"), 8), "y": samples.ravel()})
    tukey = stats.tukey_hsd(*samples).confidence_interval()

    found = fit.means("g").contrast().summary(simultaneous=True)

    np.testing.assert_allclose(found.upper - found.lower, tukey.high[1, 0] - tukey.low[1, 0], 0.03)


def test_strata_that_lack_a_level_have_no_contrast_of_it(responses):
    rows = responses[(responses.f != "a") | (responses.h != "k")]

    found = flat("y ~ x + f + h", rows).means(within=["f", "h"]).contrast()

    assert ("c - b", "k") in found.summary().index
    assert len(found) == 10
    assert found.draws.sel(f="b - a", h="k").isnull().all()


def test_classes_have_a_row_each(responses):
    fit = bf.Model("kind ~ f + x", responses, family="categorical").sample(seed=0)
    means = fit.means("f")

    assert means.summary().index.names == ["f", "class"]
    np.testing.assert_allclose(
        flattened(means)[:, 1],
        np.concatenate(fit.predict_draws(responses.assign(f="b")).mean("row").to_numpy()),
    )
    np.testing.assert_allclose(means.contrast().draws.sum("class"), 0, atol=1e-12)
    np.testing.assert_allclose(fit.slopes("x").draws.sum("class"), 0, atol=1e-9)


def test_a_parameter_with_a_formula(responses):
    fit = bf.Model(["fanned ~ x", "sigma ~ f + z"], responses).map()

    ratio = fit.means("f", parameter="sigma").contrast(scale="ratio").summary()

    assert ratio.estimate["b / a"] == pytest.approx(np.exp(fit.coef["sigma_f[T.b]"]))
    with pytest.raises(bf.BayesfoundError, match=r"does not depend on f.*parameter="):
        fit.means("f")


def test_an_empty_cell_is_nan_and_says_why(responses):
    with pytest.warns(bf.BayesfoundWarning):
        fit = flat("y ~ f * h + x + (1|g)", responses[(responses.f != "c") | (responses.h != "k")])

    for options in ({}, {"balanced": True}, {"groups": "zero"}):
        with pytest.warns(bf.BayesfoundWarning, match="says nothing of"):
            means = fit.means("f", **options)
        assert means.summary().isna().all(axis=1).tolist() == [False, False, True]
        for scale in ("difference", "ratio"):
            found = means.contrast(scale=scale).summary(simultaneous=True)
            assert found.isna().sum(axis=1).tolist() == [0, 5, 5]
    assert "says nothing of" in repr(means.contrast())
    assert fit.means(within="f").summary().notna().all(axis=None)
    assert fit.slopes("x", "f").summary().notna().all(axis=None)


def test_an_average_of_fits_mixes_their_answers(logistic, responses):
    other = bf.Model("event ~ z", responses, family="bernoulli", event=0).sample(seed=0)
    average = bf.average(
        {"full": logistic, "without": other}, weights={"full": 0.75, "without": 0.25}
    )

    for ask in (lambda x: x.means("f").contrast(), lambda x: x.slopes("x")):
        np.testing.assert_allclose(
            ask(average).summary().estimate, 0.75 * ask(logistic).summary().estimate, atol=1e-12
        )
    np.testing.assert_allclose(
        average.slopes("z").summary().estimate, -0.25 * other.slopes("z").summary().estimate
    )
    assert (average.means("f").contrast(scale="ratio").draws == 1).mean() == pytest.approx(0.25)


def test_fits_without_draws_give_estimates_alone(responses):
    for fit in (
        bf.knn("y ~ x + f", responses, k=7),
        bf.Model("y ~ x + f", responses, family="laplace").map(),
    ):
        means = [fit.predict(responses.assign(f=x)).estimate.mean() for x in "ab"]

        found = fit.means("f").contrast(scale="ratio").summary().loc["b / a"]

        assert found.estimate == pytest.approx(means[1] / means[0])
        assert found[1:].isna().all()


def test_a_fit_saved_without_rows_takes_them_as_data(logistic, responses, tmp_path):
    logistic.save(tmp_path / "fit.nc", data=False)
    loaded = bf.load(tmp_path / "fit.nc")

    for ask in (
        lambda x: x.means("f", "x", data=responses),
        lambda x: x.slopes("x", data=responses, balanced=True),
    ):
        pd.testing.assert_frame_equal(ask(loaded).summary(), ask(logistic).summary())
    with pytest.raises(bf.BayesfoundError, match="data="):
        loaded.means("f")


def test_rows_with_missing_values_are_left_out_aloud(logistic, responses):
    with pytest.warns(bf.BayesfoundWarning, match=r"leaves out 10 rows .*x: 10"):
        found = logistic.means("f", data=responses.assign(x=responses.x[10:], f=None))

    pd.testing.assert_frame_equal(
        found.summary(), logistic.means("f", data=responses[10:]).summary()
    )


def test_plots(logistic):
    means = logistic.means("f", "h")

    (lines,), (forest,) = means.plot().axes, means.contrast(scale="ratio").plot().axes
    curves = logistic.means("x", "f", "h", at={"x": np.linspace(-1, 1, 20)}).plot().axes

    np.testing.assert_allclose(lines.lines[1].get_ydata(), means.summary().estimate[:, "l"])
    assert forest.get_xscale() == "log"
    assert forest.get_yticklabels()[0].get_text() == "b / a, k"
    assert [len(axes.lines) for axes in curves] == [3] * 4


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.means("ff"), "Did you mean 'f'"),
        (lambda fit: fit.means("f", within="f"), "named twice"),
        (lambda fit: fit.means("f", at={"f": "z"}), "has not seen"),
        (lambda fit: fit.means("x", at=[1, 2]), "dict of values"),
        (lambda fit: fit.means(within="g"), "as data="),
        (lambda fit: fit.means("f", data={"x": [1]}), "no column 'h'"),
        (lambda fit: fit.means("f", kind="observation"), "not available"),
        (lambda fit: fit.means("x", at={"x": range(6000)}), "limit is 5,000"),
        (lambda fit: fit.means("x", at={"x": range(600)}).contrast(), "one reference"),
        (lambda fit: fit.means().contrast(), "only one value"),
        (lambda fit: fit.means("f").contrast("dunnett"), "'reference'"),
        (lambda fit: fit.means("f").contrast(over="h"), "not available"),
        (lambda fit: fit.means("f").contrast(reference="d"), "not one of the levels"),
        (lambda fit: fit.means("f").contrast({"line": [1, 2]}), "one for each"),
        (lambda fit: fit.means("f", kind="link").contrast(scale="ratio"), "link's scale"),
        (lambda fit: fit.means("f").contrast().contrast(scale="odds_ratio"), "probabilities"),
        (lambda fit: fit.slopes("f"), "has levels"),
    ],
)
def test_bad_questions_name_their_remedy(logistic, ask, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        ask(logistic)


def split_plot(rng):
    plot = np.arange(96) // 6
    y = plot % 2 + rng.normal(size=8)[plot // 2] + rng.normal(0, 2, 16)[plot]
    return {"block": plot // 2, "t": np.array(["A", "B"])[plot % 2], "y": rng.normal(y, 0.5)}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::bayesfound.BayesfoundWarning")
def test_a_split_plots_contrast_covers():
    rng, hits = np.random.default_rng(0), []
    for seed in range(400):
        fit = bf.Model("y ~ t + (1|block/t)", split_plot(rng)).sample(seed=seed)
        (row,) = fit.means("t").contrast().summary().itertuples()
        hits.append(row.lower < 1 < row.upper)

    print(np.mean(hits))
    assert 0.92 <= np.mean(hits) <= 0.98


@pytest.mark.parametrize("kind", [int, bool])
def test_the_treated_alone_are_given_both_treatments(responses, kind):
    table = responses.assign(t=(responses.z > 0.5).astype(kind))

    found = flat("y ~ t + x", table).means("t", data=table[table.z > 0.5])

    assert found.summary().index.tolist() == [0, 1]


def test_a_ratio_of_logs_is_refused(responses):
    fit = flat("log(amount) ~ f", responses)

    with pytest.raises(bf.BayesfoundError, match="kind='response'"):
        fit.means("f").contrast(scale="ratio")
    found = fit.means("f", kind="response").contrast(scale="ratio").summary()
    assert found.estimate["b / a"] == pytest.approx(np.exp(fit.coef["f[T.b]"]))


def test_a_mean_that_a_link_cannot_give_says_why(responses):
    fit = flat("amount ~ x", responses, family="gamma", link="inverse")

    with pytest.warns(bf.BayesfoundWarning, match="inverse link"):
        assert fit.means(at={"x": 100}).summary().isna().all(axis=None)
