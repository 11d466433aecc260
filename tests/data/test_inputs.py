"""Small inputs of the kinds that break regression packages."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import flat

import bayesfound as bf


@pytest.mark.parametrize(
    "term", ["scale(x)", "center(x)", "poly(x, 1)", "I(2 * scale(x))", "standardize(x)"]
)
def test_a_transform_is_learned_once(line, term):
    fit = flat(f"y ~ {term}", line)

    assert fit.predict({"x": [10]}).estimate[0] == pytest.approx(20.84)
    assert fit.predict({"x": [3, 10, -50]}).estimate[1] == pytest.approx(20.84)


@pytest.mark.parametrize("term", ["I(x - mean(x))", "I(x - x.mean())", "np.cumsum(x)", "lag(x)"])
def test_a_transform_that_cannot_be_frozen_is_refused(line, term):
    with pytest.raises(bf.BayesfoundError, match="as a column of the data"):
        bf.Model(f"y ~ {term}", line)


def test_a_wide_frame_is_read_like_a_narrow_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 20))).add_prefix("x")
    data = data.assign(k=np.arange(60) % 3, y=rng.normal(size=60))
    model = bf.Model("y ~ .", data, priors="flat")
    expected = np.linalg.lstsq(np.column_stack([np.ones(60), data.iloc[:, :-1]]), data.y)[0]
    before = model.map().predict()

    data.loc[5, "x7"] = np.inf

    np.testing.assert_allclose(model.map().coef, expected, atol=1e-12)
    pd.testing.assert_frame_equal(model.map().predict(), before)
    with pytest.raises(bf.BayesfoundError, match="'x7' is infinite in row 5"):
        bf.Model("y ~ .", data)


def test_an_unseen_level_is_refused():
    fit = flat("y ~ g", {"g": ["lo", "lo", "mid", "mid", "hi", "hi"], "y": [0, 2, 4, 6, 8, 10]})

    with pytest.raises(bf.BayesfoundError, match=r"g has the level 'top'.*'hi', 'lo', 'mid'"):
        fit.predict({"g": ["top"]})


def test_a_missing_value_keeps_its_row(line):
    new = pd.DataFrame({"x": [1, np.nan, 3]}, index=[30, 10, 20])
    expected = pd.Series([3.02, np.nan, 6.98], new.index, name="estimate")

    pd.testing.assert_series_equal(flat("y ~ x", line).predict(new).estimate, expected)


def test_rows_are_dropped_by_position(line):
    data = pd.concat([line, pd.DataFrame({"x": [np.nan], "y": [50]})]).set_axis([0, 1, 2] * 2)

    with pytest.warns(
        bf.BayesfoundWarning, match=r"1 row of 6 for missing values \(x: 1\)"
    ) as caught:
        fit = flat("y ~ x", data)

    np.testing.assert_allclose(fit.coef, [1.04, 1.98])
    assert caught[0].filename.endswith("helpers.py")
    assert "1 row of 6" in repr(fit)
    with pytest.raises(bf.BayesfoundError, match="missing in row 2"):
        bf.Model("y ~ x", data, missing="error")


def test_large_offsets(line, wave):
    fit = flat("y ~ t", line.assign(t=1.7e12 + 1000 * line.x))
    assert fit.coef["t"] == pytest.approx(0.00198, rel=1e-12)
    assert fit.predict({"t": [1.7e12 + 10_000]}).estimate[0] == pytest.approx(20.84, rel=1e-12)

    moved = flat("y ~ s(x)", wave.assign(x=wave.x + 1e6, y=wave.y + 1e9)).predict().estimate
    np.testing.assert_allclose(moved - 1e9, flat("y ~ s(x)", wave).predict().estimate, atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.as_unit("s"),
        lambda d: d.as_unit("ns"),
        lambda d: d.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        lambda d: d.date,
        lambda d: d.strftime("%Y-%m-%d"),
    ],
)
def test_dates_count_in_days(line, convert):
    dates = pd.date_range("2024-01-01", periods=5)
    new = pd.DatetimeIndex(["2024-01-11"])

    assert flat("y ~ d", line.assign(d=dates)).predict({"d": convert(new)}).estimate[
        0
    ] == pytest.approx(20.84)
    fit = flat("y ~ d", line.assign(d=convert(dates)))
    assert fit.coef["d"] == pytest.approx(1.98)
    hours = 9 if getattr(convert(dates), "tz", None) else 0  # A day starts earlier in Tokyo.
    found = fit.predict(pl.DataFrame({"d": list(new.date)})).estimate[0]
    assert found == pytest.approx(20.84 - 1.98 * hours / 24)


def test_caret_is_a_power(line):
    data = line.assign(y=3 * line.x**2 + 1)

    np.testing.assert_allclose(flat("y ~ I(x^2)", data).coef, [1, 3])
    np.testing.assert_allclose(flat("y ~ 0 + I(1 + 3*x^2)", data).coef, [1])


@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_beyond_the_knots_is_linear_with_widening_intervals(wave):
    at = flat("y ~ s(x)", wave).predict({"x": [1 - 1e-6, 1, 1 + 1e-6, 1.5, 2]})
    slopes = np.diff(at.estimate) / [1e-6, 1e-6, 0.5 - 1e-6, 0.5]

    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-6)
    assert (np.diff(at.upper - at.lower) > 0).all()


@pytest.mark.parametrize(("kind", "reach"), [("observation", 0.382), ("mean", 0.156)])
def test_intervals_are_students(line, kind, reach):
    mode = flat("y ~ x", line).predict({"x": [2]}, kind=kind).iloc[0]
    posterior = bf.Model("y ~ x", line, priors={"sigma": "jeffreys", "*": "flat"}).sample(
        10_000, seed=0
    )
    sampled = posterior.predict({"x": [2]}, kind=kind).iloc[0]

    assert [mode.lower, mode.upper] == pytest.approx([5 - reach, 5 + reach], abs=5e-4)
    assert [sampled.lower, sampled.upper] == pytest.approx([5 - reach, 5 + reach], abs=0.04 * reach)


@pytest.mark.parametrize(
    "formula", ["y ~ x", "y ~ scale(x)", "y ~ poly(x, 2)", "y ~ ridge(x)", "y ~ s(x, k=3)"]
)
def test_frequency_weights_are_repeated_rows(formula):
    data = pd.DataFrame({"x": [0, 1, 2, 3], "y": [0, 1, 2, 9], "n": [5, 5, 5, 1]})
    repeated = data.loc[data.index.repeat(data.n)]
    weighted, plain = bf.Model(formula, data, freq_weights="n"), bf.Model(formula, repeated)

    assert flat("y ~ x", data, freq_weights="n").coef["x"] == pytest.approx(20 / 11)
    np.testing.assert_allclose(weighted.map().summary(), plain.map().summary(), rtol=1e-5)
    ours, theirs = weighted.sample(seed=0).summary(), plain.sample(seed=0).summary()
    assert (abs(ours.estimate - theirs.estimate) < 0.1 * theirs.sd).all()
    np.testing.assert_allclose(
        weighted.map().loo().elpd_i[:15], plain.map().loo().elpd_i[:15], rtol=1e-4
    )


def test_offsets_come_from_the_new_rows():
    e = np.array([1, 2, 3, 4])
    fit = flat("y ~ 1 + offset(log(e))", {"e": e, "y": np.log(2 * e) + 0.1 * (-1) ** e})

    np.testing.assert_allclose(
        np.exp(fit.predict({"e": [10, 100, 5, 1]}).estimate), [20, 200, 10, 2]
    )


def test_a_label_is_not_read_as_a_number(tmp_path):
    (tmp_path / "train.csv").write_text("region,y\n01,1\n01,2\nA1,7\nA1,8\n")
    (tmp_path / "new.csv").write_text("region\n01\n")

    assert flat("y ~ region", tmp_path / "train.csv").predict(tmp_path / "new.csv").estimate[
        0
    ] == pytest.approx(1.5)


def test_many_blocks_of_rows_reduce_to_least_squares():
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(size=(50_001, 3)), axis=0)
    data = pd.DataFrame(x, columns=list("abc")).assign(y=rng.normal(size=len(x)))

    exact = np.linalg.lstsq(np.column_stack([np.ones(len(x)), x]), data.y)[0]
    np.testing.assert_allclose(flat("y ~ .", data).coef, exact, rtol=1e-9)


@pytest.mark.parametrize("wrap", [pd.DataFrame, dict])
def test_changing_the_table_later_changes_nothing(wrap):
    data = wrap({"x": np.arange(5.0), "y": np.array([1.1, 2.9, 5.0, 7.1, 8.9])})
    model = bf.Model("y ~ x", data, priors="flat")

    if wrap is dict:
        data["x"][0] = 100
    else:
        data.loc[0, "x"] = 100

    assert model.map().predict().estimate[0] == pytest.approx(1.04)


def test_an_aliased_column_is_left_out_and_named(mixed):
    start = 1.7e9 + 1e4 * mixed.z
    data = mixed.assign(start=start, end=start + mixed.x, one=3.0)

    with pytest.warns(bf.BayesfoundWarning, match="'x', 'one' as aliased"):
        fit = flat("y ~ start + end + x + one + a", data)

    assert list(fit.coef.index[fit.coef.isna()]) == ["x", "one"]
    np.testing.assert_allclose(fit.predict(), flat("y ~ z + x + a", data).predict(), rtol=1e-6)
    with pytest.warns(bf.BayesfoundWarning, match="could not tell"):
        fit.predict(data.assign(one=4.0))


def test_rows_of_weight_zero_are_left_out(line):
    data = pd.concat([line.assign(w=1), pd.DataFrame({"x": [9], "y": [0], "w": [0]})])

    with pytest.warns(bf.BayesfoundWarning, match="weight of 0"):
        summary = flat("y ~ x", data, var_weights="w").summary()

    np.testing.assert_allclose(summary, flat("y ~ x", line).summary())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": [0, 1, np.inf, 3, 4]}, {}, "'x' is infinite in row 2"),
        ({"x": np.nan}, {}, "Every row has a missing value"),
        ({"x": ["0.5", "1.5", "oops", "3", "4"]}, {}, "'oops' in row 2"),
        ({"x": [1j, 2, 3, 4, 5]}, {}, "complex"),
        ({"x": [1e200, 1, 2, 3, 4]}, {}, "Change its units"),
        ({"y": list("abcde")}, {}, "y must hold numbers"),
        ({"w": [1, 1, -1, 1, 1]}, {"var_weights": "w"}, "negative in row 2"),
        ({}, {"freq_weights": [1] * 5}, "given by name"),
        ({}, {"family": "poison"}, "family='poison'"),
        ({}, {"trials": "x"}, "no trials"),
        ({}, {"missing": "keep"}, "missing='keep'"),
    ],
)
def test_unusable_data_is_refused(line, change, options, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", line.assign(**change), **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((3, 2)), "Pass a pandas"),
        ({"x": [1, 2], "y": [1]}, "equally long"),
        ({"x": [], "y": []}, "no rows"),
        ({"X": [1], "y": [1]}, "Did you mean 'X'"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "x", "y"]), "more than one column"),
        ({"x": [f"id{i}" for i in range(99)], "y": range(99)}, "another level in every row"),
        ({"x": [f"id{i // 2}" for i in range(20_000)], "y": range(20_000)}, "limit is 6,000"),
    ],
)
def test_unusable_tables_are_refused(data, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", data)


@pytest.mark.parametrize("library", ["arrow", "polars"])
def test_ordered_levels_keep_their_order(library):
    levels = pa.DictionaryArray.from_arrays([0, 1, 2] * 2, ["lo", "mid", "hi"], ordered=True)
    data = pa.table({"f": levels, "y": [0, 1, 2, 0, 1, 3]}).take([2, 1, 0, 3, 4, 5])
    if library == "polars":
        data = pl.DataFrame(data.to_pydict(), {"f": pl.Enum(["lo", "mid", "hi"]), "y": pl.Int64})
    coef = flat("y ~ f", data).coef

    assert coef.to_dict() == pytest.approx({"Intercept": 0, "f[T.mid]": 1, "f[T.hi]": 2.5})


def test_a_named_index_can_be_a_predictor(line, tmp_path):
    line.set_index("x").to_parquet(tmp_path / "line.parquet")

    for data in (line.set_index("x"), tmp_path / "line.parquet"):
        np.testing.assert_allclose(flat("y ~ x", data).coef, [1.04, 1.98])


def test_series_that_could_be_paired_in_two_ways_are_refused(line):
    with pytest.raises(bf.BayesfoundError, match="different orders"):
        bf.Model("y ~ x", {"x": line.x[::-1], "y": line.y})


def test_times_of_day_and_months_count_in_days(line):
    times = pd.date_range("2024-01-01 06:00", periods=5, freq="h")

    for column in (times.time, times.strftime("%H:%M")):
        assert flat("y ~ t", line.assign(t=column)).coef["t"] == pytest.approx(24 * 1.98)
    months = bf.Model("y ~ t", line.assign(t=[f"1970-0{m}" for m in range(1, 6)])).design().t
    assert list(months) == [0, 31, 59, 90, 120]


def test_a_combination_of_levels_that_training_lacked_has_no_prediction(mixed):
    seen = mixed[(mixed.f != "u") | (mixed.g != "no")]
    with pytest.warns(bf.BayesfoundWarning, match="aliased"):
        fit = flat("y ~ f * g", seen)
    means = seen.groupby(["f", "g"]).y.mean()

    with pytest.warns(bf.BayesfoundWarning, match="row 0 .* It is NaN"):
        found = fit.predict({"f": "u", "g": ["no", "yes"]})
    with pytest.warns(bf.BayesfoundWarning, match="The effect is NaN"):
        effect = fit.effect("f", by="g").estimate.swaplevel()

    np.testing.assert_allclose(found.estimate, [np.nan, means["u", "yes"]])
    np.testing.assert_allclose(effect, means.reindex(effect.index))


@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_a_mean_that_a_few_draws_carry_is_pointed_out(responses):
    posterior = bf.Model("count ~ s(z, k=8)", responses, family="poisson").sample(seed=0)

    with pytest.warns(bf.BayesfoundWarning, match="In row 1 a few extreme draws carry the mean"):
        posterior.predict({"z": [0.5, 8]})
