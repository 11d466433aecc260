"""`poststratify`, and averages over more rows than can be taken in every draw."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import streamed_table
from scipy import special

import bayesfound as bf
from bayesfound.results.fits import averages


def survey(rng, size=600):
    """Return a sample that over-represents the old and misses two areas, and the census."""
    census = pd.DataFrame(product(range(12), "abcde"), columns=["area", "age"])
    age = census.index % 5
    census["income"] = rng.normal(size=12)[census.area]
    eta = rng.normal(0, 0.6, 12)[census.area] + 0.4 * (age - 2) + 0.3 * census.income
    census = census.assign(people=rng.integers(100, 5000, 60), chance=special.expit(eta))
    rows = census.sample(
        size, replace=True, weights=(1 + age) * (census.area < 10), random_state=rng
    )
    return rows.assign(y=1 * (rng.random(size) < rows.chance)), census


@pytest.fixture(scope="module")
def fitted():
    rows, census = survey(np.random.default_rng(0))
    return bf.Model("y ~ age + income + (1|area)", rows, family="bernoulli"), census


@pytest.fixture(scope="module")
def posterior(fitted):
    return fitted[0].sample(seed=0)


def test_it_is_the_weighted_average_of_the_predictions(fitted, posterior):
    census = fitted[1].sample(frac=1, random_state=0)
    draws = posterior.predict_draws(census).to_numpy()

    areas = posterior.poststratify(census, weights="people", within="area")
    whole = posterior.poststratify(census, weights="people")

    assert areas.summary().index.tolist() == list(range(12))
    for area in range(12):
        expected = np.average(draws, 2, census.people * (census.area == area))
        np.testing.assert_allclose(areas.draws.sel(area=area), expected)
    np.testing.assert_allclose(whole.draws[..., 0], np.average(draws, 2, census.people))
    assert areas.summary().sd[10:].min() > 1.5 * areas.summary().sd[:10].mean()


def test_a_mode_allows_for_an_area_never_seen(fitted):
    fit, census = fitted[0].map(), fitted[1]

    found = fit.poststratify(census, weights="people", within="area", kind="link").summary()

    means = fit.predict(census, kind="link").estimate * census.people
    np.testing.assert_allclose(
        found.estimate, means.groupby(census.area).sum() / census.groupby("area").people.sum()
    )
    assert found.sd[11] > fit.summary().estimate["tau[1|area]"]


def test_a_census_in_a_file_may_be_split_by_a_column_that_the_model_lacks(
    fitted, posterior, tmp_path
):
    census = fitted[1].assign(district=fitted[1].area * 2, coast=fitted[1].area > 8)
    census.to_csv(tmp_path / "census.csv", sep=";", decimal=",", index=False)

    found = posterior.poststratify(
        tmp_path / "census.csv", weights="people", within=["coast", "district"]
    )

    assert found.summary().index.tolist() == [(area > 8, 2 * area) for area in range(12)]
    np.testing.assert_allclose(
        found.summary(), posterior.poststratify(census, weights="people", within="area").summary()
    )


def test_groups_that_the_census_lacks_are_averaged_only_if_asked(fitted, posterior):
    census = fitted[1].drop(columns="area")
    with pytest.raises(bf.BayesfoundError, match=r"no column 'area'.*groups='population'"):
        posterior.poststratify(census, weights="people")

    found = posterior.poststratify(census.assign(people=3), weights="people", groups="population")

    np.testing.assert_allclose(found.summary(), posterior.means(data=census).summary())


def test_no_cell_is_lost_unsaid(fitted, posterior):
    census = fitted[1]
    gap = census.assign(income=census.income.mask(census.area == 3))
    with pytest.raises(bf.BayesfoundError, match="missing in rows 15, 16"):
        posterior.poststratify(gap, weights="people")
    with pytest.raises(bf.BayesfoundError, match="negative"):
        posterior.poststratify(census.assign(people=-1), weights="people")

    empty = census.assign(people=census.people * (census.area != 3))
    with pytest.warns(bf.BayesfoundWarning, match="all weigh 0"):
        found = posterior.poststratify(empty, weights="people", within="area").summary()

    expected = posterior.poststratify(census, weights="people", within="area").summary()
    assert found.loc[3].isna().all()
    pd.testing.assert_frame_equal(found.drop(3), expected.drop(3))


def test_a_series_is_forecast_as_one_path_however_many_the_rows():
    rng = np.random.default_rng(0)
    table = {"t": np.arange(60), "y": np.exp(0.2 * rng.normal(size=60).cumsum())}
    fit = bf.Model("y ~ ar1(t)", table, family="lognormal").sample(seed=0)
    future = pd.DataFrame({"t": np.arange(60, 700), "w": 1})

    found = fit.poststratify(future, weights="w", kind="quantile", q=0.5)

    expected = fit.predict_draws(future, kind="quantile", q=0.5).mean("row")
    np.testing.assert_allclose(found.draws[..., 0], expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.means("f").contrast(),
        lambda fit: fit.means("f", groups="fitted").contrast(scale="ratio"),
        lambda fit: fit.means(within="f", groups="zero"),
        lambda fit: fit.slopes("z", groups="zero"),
    ],
)
def test_some_rows_stand_for_all_within_the_tolerance(many_rows, monkeypatch, ask):
    exact = ask(many_rows).draws
    monkeypatch.setattr(averages, "_EXACT_VALUES", 0)

    errors = (ask(many_rows).draws - exact) / exact.std(["chain", "draw"])

    assert np.sqrt((errors**2).mean(["chain", "draw"])).max() < 0.06


@pytest.fixture(scope="module")
def many_rows():
    model = bf.Model("event ~ f * x + s(z, k=6) + (1|g)", streamed_table(4000), family="bernoulli")
    return model.map()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::bayesfound.BayesfoundWarning")
def test_a_poststratified_mean_covers():
    rng, whole, areas = np.random.default_rng(1), [], []
    for seed in range(400):
        rows, census = survey(rng)
        fit = bf.Model("y ~ age + income + (1|area)", rows, family="bernoulli").sample(seed=seed)
        totals = (
            census.assign(yes=census.people * census.chance)
            .groupby("area")[["yes", "people"]]
            .sum()
        )
        for hits, within, own in ((whole, None, totals.sum()), (areas, "area", totals)):
            table, truth = (
                fit.poststratify(census, weights="people", within=within).summary(),
                own.yes / own.people,
            )
            hits.append((table.lower < truth) & (truth < table.upper))

    print(np.mean(whole), np.mean(areas, axis=0)[:10].mean(), np.mean(areas, axis=0)[10:].mean())
    assert 0.92 <= np.mean(whole) <= 0.98
    assert 0.92 <= np.mean(areas) <= 0.98
