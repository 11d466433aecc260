"""A likelihood that is not log-concave has its modes found and weighed."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesfound as bf


def misrecorded(seed, rows=100, wrong=5, factor=10):
    """y = 2x + noise, with some x recorded in other units."""
    rng = np.random.default_rng(seed)
    x = rng.normal(10, 2, rows)
    y, x[:wrong] = rng.normal(2 * x), factor * x[:wrong]
    return pd.DataFrame({"x": x, "y": y, "u": rng.normal(size=rows)})


MODELS = {
    "student t": ("y ~ x", {"family": "student_t"}),
    "flat": ("y ~ x", {"family": "student_t", "priors": "flat"}),
    "sigma": (["y ~ x", "sigma ~ x"], {}),
    "ridge": ("y ~ ridge(x, u)", {"family": "student_t"}),
    "lasso": ("y ~ lasso(x, u)", {"family": "student_t"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_mode_is_the_one_that_fits_most_rows(name):
    formula, options = MODELS[name]

    for seed in range(3):
        fit = bf.Model(formula, misrecorded(seed), **options).map()
        assert fit.coef["x"] == pytest.approx(2, abs=0.2)


def test_outliers_far_out_in_x_lend_no_precision():
    table = misrecorded(0)
    clean = stats.linregress(table.x[5:], table.y[5:])

    sd = bf.Model("y ~ x", table, family="student_t").map().summary().sd["x"]

    assert sd == pytest.approx(clean.stderr, rel=0.3)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("student t", "auto"),
        ("sigma", "auto"),
        pytest.param("student t", "nuts", marks=pytest.mark.long),
    ],
)
def test_the_draws_are_from_the_mode_with_the_mass(name, engine):
    formula, options = MODELS[name]

    slope = (
        bf.Model(formula, misrecorded(0), **options)
        .sample(seed=0, engine=engine)
        .summary()
        .loc["x"]
    )

    assert 1.8 < slope.lower < 2 < slope.upper < 2.2


@pytest.mark.parametrize(("rows", "wrong", "factor"), [(100, 5, 1000), (5000, 50, 100)])
def test_outliers_do_not_make_the_default_prior_rule_out_the_slope(rows, wrong, factor):
    with pytest.warns(bf.BayesfoundWarning, match="too large for the default prior"):
        model = bf.Model("y ~ x", misrecorded(0, rows, wrong, factor), family="student_t")

    assert model.map().coef["x"] == pytest.approx(2, abs=0.1)


@pytest.mark.filterwarnings("ignore:.*R-hat")
@pytest.mark.parametrize("engine", ["auto", pytest.param("nuts", marks=pytest.mark.long)])
@pytest.mark.parametrize(("gap", "sizes"), [(12, (20, 19)), (6, (4, 4))], ids=["walled", "open"])
def test_modes_of_like_mass_are_weighed_as_quadrature_weighs_them(gap, sizes, engine):
    y, grid = np.random.default_rng(0).normal(np.repeat([0, gap], sizes)), np.linspace(-9, 21, 3001)
    weights = special.softmax(stats.cauchy.logpdf(y[:, None] - grid).sum(axis=0))
    priors = {"*": "flat", "sigma": 1, "nu": 1}
    model = bf.Model("y ~ 1", {"y": y}, family="student_t", priors=priors)

    with pytest.warns(bf.BayesfoundWarning, match="has 2 modes"):
        draws = model.sample(seed=0, engine=engine).samples()["coef"]
    with pytest.warns(bf.BayesfoundWarning, match="Another mode"):
        mode = model.map().coef["Intercept"]

    assert np.mean(draws < gap / 2) == pytest.approx(weights[grid < gap / 2].sum(), abs=0.02)
    assert mode == pytest.approx(grid[weights.argmax()], abs=0.01)


@pytest.mark.parametrize("seed", [0, 4])
def test_no_groups_own_slope_bends_to_an_outlier(seed):
    rng, g = np.random.default_rng(seed), np.arange(300) % 10
    x, slopes = rng.normal(10, 2, 300), rng.normal(2, 1, 10)
    y, x[:5] = rng.normal(slopes[g] * x), 10 * x[:5]

    fit = bf.Model("y ~ x + (1 + x|g)", {"x": x, "y": y, "g": g}, family="student_t").map()

    low, high = (fit.predict({"x": at, "g": np.arange(10)}).estimate for at in (9, 10))
    np.testing.assert_allclose(high - low, slopes, atol=0.4)
