"""`loo(group=)` against closed forms and refits."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesfound as bf


@pytest.fixture(scope="module")
def table():
    rng, g = np.random.default_rng(3), np.arange(180) % 30
    x, (level, slope) = rng.normal(size=180), rng.normal(0, [1.0, 0.5], (30, 2))[g].T
    y = 1 + level + (0.5 + slope) * x + rng.normal(0, 0.4, 180)
    counts = rng.poisson(np.exp(1 + 0.7 * level + 0.3 * x))
    return pd.DataFrame({"x": x, "g": g, "block": g % 15, "y": y, "count": counts})


def exact(table, covariance, codes):
    """Each group's density given the others, under flat coefficients and a known covariance."""
    x = np.column_stack([np.ones(len(table)), table["x"]])
    precision = np.linalg.inv(covariance + 1e6 * x @ x.T)
    pull, scores = precision @ table["y"], []
    for code in np.unique(codes):
        own = np.flatnonzero(codes == code)
        spread = np.linalg.inv(precision[np.ix_(own, own)])
        scores.append(stats.multivariate_normal.logpdf(spread @ pull[own], cov=spread))
    return np.array(scores)


@pytest.mark.parametrize("method", ["map", "sample"])
@pytest.mark.parametrize("column", ["g", "block"])
def test_gaussian_groups_match_the_closed_form(table, method, column):
    model = bf.Model("y ~ x + (1|g)", table, priors={"*": "flat", "sigma": 0.7, "1|g": 1.0})
    fit = model.map() if method == "map" else model.sample(seed=0)
    same = np.equal.outer(*[table["g"].to_numpy()] * 2)

    found = fit.loo(group="g" if column == "g" else table[column])

    expected = exact(table, 0.49 * np.eye(180) + same, table[column].to_numpy())
    np.testing.assert_allclose(found.elpd_i, expected, atol=0.1)
    assert found.elpd == pytest.approx(expected.sum(), abs=0.4)


@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + (1 + x|g)", "gaussian"), ("count ~ x + (1|g)", "poisson")]
)
@pytest.mark.long
def test_learned_scales_match_refits(table, formula, family):
    found = bf.Model(formula, table, family=family).sample(seed=0).loo(group="g")

    for g in (0, 7, 19):
        own = table[table["g"] == g]
        refit = bf.Model(formula, table[table["g"] != g], family=family).sample(seed=1)
        means = np.concatenate([refit.predict_draws(own, seed=seed) for seed in range(25)])
        if family == "poisson":
            densities = stats.poisson.logpmf(own["count"], means)
        else:
            sigma = np.tile(refit.samples(group_by_chain=True)["sigma"], (25, 1))
            densities = stats.norm.logpdf(own["y"], means, sigma[..., None])
        expected = special.logsumexp(densities.sum(axis=2), b=1 / 100_000)
        assert float(found.elpd_i.sel(group=g)) == pytest.approx(expected, abs=0.2)


def test_neighbours_are_refitted_without_each_group(table):
    found = bf.knn("y ~ x", table, k=20).loo(group=table["block"])

    refit = bf.knn("y ~ x", table[table["block"] != 4], k=20)
    expected = refit.log_density(table[table["block"] == 4]).sum()
    assert float(found.elpd_i.sel(group=4)) == pytest.approx(expected, rel=0.03)


def test_compare_ranks_by_groups(table):
    fits = {f: bf.Model(f, table).sample(seed=0) for f in ("y ~ x + (1|g)", "y ~ x + (1 + x|g)")}

    ranked = bf.compare(fits, group="g")

    assert ranked.index[0] == "y ~ x + (1 + x|g)"
    assert ranked["elpd"].iloc[1] == pytest.approx(fits["y ~ x + (1|g)"].loo("g").elpd)


@pytest.mark.parametrize(
    ("group", "message"),
    [("block", "labels themselves"), ([1, 2], "each of the 180"), ([0] * 180, "one group")],
)
def test_bad_groups_are_named(table, group, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x", table).map().loo(group=group)


def test_labels_may_include_the_rows_that_were_dropped(table):
    gappy = table.assign(x=table["x"].mask(table.index < 3)).set_axis([0] * 180)
    with pytest.warns(bf.BayesfoundWarning, match="3 "):
        fit = bf.Model("y ~ x + (1|g)", gappy).map()

    np.testing.assert_allclose(fit.loo(gappy["g"]).elpd_i, fit.loo("g").elpd_i)
