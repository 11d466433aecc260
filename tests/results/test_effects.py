"""`effect()` against predictions averaged by hand, closed forms and simulation."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import flat
from scipy import stats

import bayesfound as bf


@pytest.fixture(scope="module")
def curved(mixed):
    return bf.Model("y ~ x * f + s(z, by=g) + g + a", mixed).sample(seed=0)


@pytest.fixture(scope="module")
def counted(responses):
    formula = "count ~ x + f + s(z) + (1|g)"
    return bf.Model(formula, responses, family="poisson").sample(seed=0)


def averaged(fit, table, **values):
    return fit.predict_draws(table.assign(**values)).mean("row").to_numpy().ravel()


def summary(draws):
    ends = np.quantile(draws, [0.025, 0.975])
    return [draws.mean(), draws.std(ddof=1), *ends, (draws > 0).mean(), (draws < 0).mean()]


def test_a_column_gives_the_prediction_averaged_over_the_rows(curved, mixed, counted, responses):
    for fit, table in ((curved, mixed), (counted, responses)):
        expected = [summary(averaged(fit, table, z=z)) for z in (0.2, 0.7)]

        found = fit.effect("z", at=[0.2, 0.7], groups="fitted")

        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_levels_are_subtracted_draw_by_draw(curved, mixed, counted, responses):
    for fit, table, (base, other) in ((curved, mixed, "uv"), (counted, responses, "ab")):
        gaps = averaged(fit, table, x=1.0, f=other) - averaged(fit, table, x=1.0, f=base)

        found = fit.effect("x", at=[1.0], by="f", relative_to=base, groups="fitted")

        np.testing.assert_allclose(found.loc[(other, 1.0)], summary(gaps), rtol=1e-3)


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_of_a_polynomial_are_exact(order, mixed):
    fit, x = flat("y ~ x + I(x**2) + I(x**3) + a", mixed), np.array([0.7, 1.5, 2.9])
    polynomial = np.polynomial.Polynomial(fit.coef.iloc[:4])

    found = fit.effect("x", at=x, derivative=order)

    np.testing.assert_allclose(found["estimate"], polynomial.deriv(order)(x), rtol=1e-4)


def test_a_slope_has_its_coefficients_t_interval(mixed):
    fit = flat("y ~ x + b", mixed)
    row = fit.summary().loc["b"]

    found = fit.effect("b", at=[0.0], derivative=1).iloc[0]

    np.testing.assert_allclose(found[row.index], row, rtol=1e-6)
    assert found["p_positive"] == pytest.approx(stats.t.cdf(row.estimate / row.sd, 117))
    assert found["p_positive"] + found["p_negative"] == pytest.approx(1)


def test_a_terms_curve_is_what_excluding_it_removes(counted, responses):
    rows = responses.head(6)
    whole, rest = (counted.predict_draws(rows, kind="link", exclude=x) for x in ((), "s(z)"))
    expected = [summary(draws) for draws in (whole - rest).to_numpy().reshape(-1, 6).T]

    np.testing.assert_allclose(counted.effect("s(z)", at=rows["z"]), expected, rtol=1e-3, atol=1e-9)


def test_a_dates_derivative_is_per_day(line):
    table = line.assign(d=pd.Timestamp("2024-01-01") + pd.to_timedelta(line["x"], "D"))

    found = flat("y ~ d", table).effect("d", derivative=1)

    np.testing.assert_allclose(found["estimate"], 1.98, rtol=1e-6)
    assert found.index[0] == pd.Timestamp("2024-01-01")


def test_classes_have_effects_that_sum_to_one(responses):
    fit = bf.Model("kind ~ x + z", responses, family="categorical").map()

    found = fit.effect("x", at=[-1, 1])["estimate"]

    assert found.columns.tolist() == list("pqr")
    np.testing.assert_allclose(found.sum(axis=1), 1)
    by_hand = fit.predict(responses.assign(x=1.0))["estimate"].mean()
    np.testing.assert_allclose(found.loc[1], by_hand)


def test_smoothers_and_averages_have_effects(mixed):
    near, straight = bf.knn("y ~ x + z", mixed, k=7), flat("y ~ x + a", mixed)

    for fit in (near, bf.average({"near": near, "line": straight}, weights="equal")):
        expected = [fit.predict(mixed.assign(z=z))["estimate"].mean() for z in (0.2, 0.7)]
        np.testing.assert_allclose(fit.effect("z", at=[0.2, 0.7])["estimate"], expected, rtol=1e-3)


def test_many_rows_are_averaged_through_stand_ins():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(4000, 3)), columns=list("abc"))
    table["y"] = rng.random(4000) < stats.logistic.cdf(table.a + 2 * table.b + table.a * table.c)
    fit = bf.Model("y ~ a * c + b", table, family="bernoulli").sample(seed=0)

    found = fit.effect("a").iloc[[10, 60]]

    for a, row in found.iterrows():
        draws = averaged(fit, table, a=a)
        assert abs(row["estimate"] - draws.mean()) < 0.02 * draws.std()
        assert row["sd"] == pytest.approx(draws.std(), rel=0.05)


def test_a_lines_simultaneous_band_is_working_and_hotellings(line):
    fit, x = flat("y ~ x", line), 2 + np.tan(np.linspace(-1.55, 1.55, 200))

    band = fit.effect("x", at=x, simultaneous=True, prob=0.8)

    reach = (band["upper"] - band["lower"]) / 2 / band["sd"]
    np.testing.assert_allclose(reach, np.sqrt(2 * stats.f.ppf(0.8, 2, 3)), rtol=0.05)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_simultaneous_bands_hold_whole_curves_as_often_as_they_say(family):
    """With curves drawn from the prior, a right band covers at exactly its stated rate."""
    x, repeats, rng = np.linspace(0, 1, 60), 250, np.random.default_rng(1)
    priors = {"Intercept": dist.Normal(1, 0.3), "s(x)": 0.7}
    priors |= {"sigma": 0.5} if family == "gaussian" else {}

    def model(y):
        table = {"x": x, "y": y}
        return bf.Model("y ~ s(x, k=10, period=(0, 1))", table, family=family, priors=priors)

    prior = model(rng.poisson(3, 60)).sample_prior(repeats, 1, seed=0)
    grid, covered = np.linspace(0, 1, 50), []
    truths = prior.predict_draws({"x": grid})[0].to_numpy()
    for seed, y in enumerate(prior.predict_draws(kind="observation")[0].to_numpy()):
        fit = model(y).sample(500, seed=seed)
        bands = [fit.effect("x", at=grid, prob=0.9, simultaneous=s) for s in (True, False)]
        covered.append(
            [((b.lower <= truths[seed]) & (truths[seed] <= b.upper)).all() for b in bands]
        )

    whole, pointwise = np.mean(covered, axis=0)
    assert whole == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / repeats))
    assert pointwise < 0.6


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("zz", {}, "zz"),
        ("f", {"derivative": 1}, "relative_to"),
        ("x", {"derivative": 3}, "0, 1 or 2"),
        ("x", {"by": "x"}, "another column"),
        ("x", {"by": "f", "relative_to": "top"}, "top"),
        ("x", {"at": np.arange(6000)}, "5,000"),
        ("x", {"at": [np.nan]}, "at"),
        ("x", {"prob": 95}, "prob"),
        ("x", {"colour": "red"}, "colour"),
    ],
)
def test_bad_requests_are_named(curved, name, options, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        curved.effect(name, **options)


def test_rows_that_carry_the_mean_are_not_missed():
    rng, n = np.random.default_rng(1), 3000
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("xze")).assign(g=np.arange(n) % 60)
    log_mean = 2 * table.e + 0.3 * table.x + 0.5 * table.z + rng.normal(size=60)[table.g]
    table["y"] = rng.poisson(np.exp(log_mean))
    fit = bf.Model("y ~ x * z + (1|g) + offset(2 * e)", table, family="poisson").sample(seed=0)

    for x, row in fit.effect("x", groups="fitted").iloc[[10, 60]].iterrows():
        draws = averaged(fit, table, x=x)
        assert abs(row["estimate"] - draws.mean()) < 0.1 * draws.std()
        assert row["sd"] == pytest.approx(draws.std(), rel=0.05)


def test_given_rows_count_by_their_frequencies_whatever_the_column_held(mixed):
    fit = flat("y ~ x + a", mixed, freq_weights="count")
    listed = flat("y ~ x + a", mixed.loc[mixed.index.repeat(mixed["count"])])
    gappy = mixed.assign(x=mixed["x"].where(mixed["a"] > 5))

    pd.testing.assert_frame_equal(fit.effect("x", by="a"), listed.effect("x", by="a"))
    for each in (fit, bf.average({"only": fit, "twin": fit}, weights="equal")):
        found = each.effect("x", at=(x for x in [1.0]), data=gappy)
        np.testing.assert_allclose(found["estimate"], listed.effect("x", at=1.0)["estimate"])


def test_a_scales_formula_has_effects(responses):
    fit = bf.Model(["fanned ~ x", "sigma ~ s(z, k=5)"], responses).map()

    assert fit.effect("s(z)", parameter="sigma").equals(fit.effect("sigma_s(z)"))
    np.testing.assert_allclose(
        fit.effect("z", at=[0.5], parameter="sigma")["estimate"],
        fit.predict({"z": [0.5]}, parameter="sigma")["estimate"],
    )
    with pytest.raises(bf.BayesfoundError, match="parameter="):
        fit.effect("z")
