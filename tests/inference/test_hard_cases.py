"""Posteriors that defeat a plain collapsed sampler, against quadrature."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    assert_matches_quadrature,
    assert_same_distribution,
    flat,
    integrate,
    long_except,
    quadrature,
)
from scipy import special

import bayesfound as bf


def wiggly(frequency, rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.random(rows)
    return pd.DataFrame({"x": x, "y": np.sin(frequency * x) + rng.normal(0, 0.3, rows)})


@pytest.mark.parametrize("seed", long_except([0, 1], range(8)))
@pytest.mark.parametrize(("frequency", "rows"), [(40, 60), (80, 100), (40, 45)])
def test_a_wiggly_truth_has_two_modes(frequency, rows, seed):
    data = wiggly(frequency, rows, seed)
    model = bf.Model("y ~ s(x)", data)
    posterior = model.sample(seed=seed)
    grid = np.linspace(-9, 0.6, 400), np.linspace(-12, 7, 150)
    points, weights = quadrature(model, data.y, *grid)

    assert posterior.engine == "collapsed"
    assert_matches_quadrature(posterior, points, weights)
    # The mode is of the density on the scales themselves, without the Jacobian.
    height = np.log(weights + 1e-300) - points.sum(axis=1)
    mode = np.log(np.maximum(model.map().summary().estimate[1:], 1e-9)).to_numpy()
    nearest = np.abs(points - mode).sum(axis=1).argmin()
    assert height[nearest] > height.max() - 0.2


@pytest.mark.long
@pytest.mark.parametrize("gap", [0.1, 0.02, 1e-4])
@pytest.mark.parametrize("frequency", [5, 15])
def test_two_smooths_of_nearly_the_same_column(gap, frequency):
    data = wiggly(frequency, 80, seed=3)
    data["z"] = data.x + np.random.default_rng(0).normal(0, gap, 80)
    model = bf.Model("y ~ s(x, k=12) + s(z, k=12)", data)
    posterior = model.sample(seed=0)
    taus = np.linspace(-10, 4.5, 48)

    assert posterior.summary().ess_bulk.min() > 1000
    assert_matches_quadrature(
        posterior, *quadrature(model, data.y, np.linspace(-1.8, -0.3, 40), taus, taus)
    )


@pytest.mark.long
@pytest.mark.parametrize("rows", [45, 80])
def test_one_or_two_rows_a_level(rows):
    rng = np.random.default_rng(0)
    level = np.arange(rows) % 40
    data = {"g": level, "y": rng.normal(size=40)[level] + rng.normal(size=rows)}
    model = bf.Model("y ~ ridge(C(g), standardize=False)", data)

    posterior = model.sample(seed=0)

    assert posterior.summary().ess_bulk.min() > 1500
    theirs = model.sample(3000, seed=0, engine="nuts", target_accept=0.97).samples(True)
    for name in ("sigma", "tau[ridge(C(g))]"):
        assert_same_distribution(posterior.samples(True)[name], theirs[name])


def test_noise_a_hundred_millionth_of_the_signal(mixed):
    noise = np.random.default_rng(0).normal(size=len(mixed))
    data = mixed.assign(y=mixed.x + mixed.a + 1e-8 * noise, noise=noise)
    exact = 1e-8 * flat("noise ~ x + a", data).summary().loc["sigma"]

    assert flat("y ~ x + a", data).summary().loc["sigma"].to_numpy() == pytest.approx(
        exact, rel=1e-6
    )
    sampled = bf.Model("y ~ x + a", data, priors={"sigma": "jeffreys"}).sample(seed=0).summary()
    assert sampled.loc["sigma", ["lower", "upper"]].to_numpy() == pytest.approx(
        exact[2:], rel=0.015
    )
    smooth = bf.Model("y ~ s(x, k=10) + a", data).sample(seed=0).summary()
    assert smooth.loc["sigma", "estimate"] == pytest.approx(exact.estimate, rel=0.03)


def test_the_default_prior_does_not_flatten_a_quadratic_in_years():
    year = np.arange(1990, 2021)
    data = {
        "year": year,
        "y": (year - 2005) ** 2 / 50 + np.random.default_rng(0).normal(0, 0.2, 31),
    }
    formula = "y ~ year + I(year**2)"

    np.testing.assert_allclose(
        bf.Model(formula, data).map().coef, flat(formula, data).coef, rtol=1e-3
    )


def test_the_default_prior_does_not_pull_cell_means_to_zero(mixed):
    data = mixed.assign(y=mixed.y + 1e6)
    means = bf.Model("y ~ 0 + f", data).map().coef

    np.testing.assert_allclose(means, data.groupby("f").y.mean(), rtol=0, atol=0.005)


def test_twenty_smooths_mix():
    rng = np.random.default_rng(0)
    x = rng.random((1000, 20))
    data = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(y=np.sin(x * np.arange(20) / 2).sum(1) + rng.normal(size=1000))
    )

    posterior = bf.Model("y ~ " + " + ".join(f"s(x{j}, k=8)" for j in range(20)), data).sample(
        seed=0
    )

    assert posterior.engine == "collapsed"
    assert posterior.summary().ess_bulk.min() > 800


@pytest.mark.parametrize(("slope", "prior"), [(25, dist.Normal(0, 1)), (60, dist.Normal(0, 1))])
def test_a_prior_in_conflict_with_the_data_gives_sigma_two_modes(slope, prior):
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    y = slope * x + 0.25 * noise
    priors = {"x": prior, "sigma": "jeffreys", "Intercept": "flat"}
    grid = np.linspace(-10, 70, 80_001)
    squares = np.var(y) - 2 * grid * np.cov(x, y, ddof=0)[0, 1] + grid**2 * np.var(x)
    exact = grid @ special.softmax(-99 / 2 * np.log(squares) - grid**2 / 2)

    model = bf.Model("y ~ x", {"x": x, "y": y}, priors=priors)

    assert model.sample(seed=0).coef["x"] == pytest.approx(exact, abs=0.1)
    assert model.map().coef["x"] == pytest.approx(exact, abs=0.3)


def test_nuts_starts_where_a_heavy_tailed_prior_overrules_the_data():
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    priors = {"x": dist.StudentT(10, 0, 0.005), "sigma": 1.0, "Intercept": "flat"}
    model = bf.Model("y ~ x", {"x": x, "y": 2.2 * x + noise}, priors=priors)

    assert abs(model.map().coef["x"]) < 0.01
    assert abs(model.sample(seed=0).coef["x"]) < 0.01


@pytest.mark.parametrize("prior", ["flat", dist.Normal(0, 1e6)])
def test_one_vague_prior_does_not_flatten_the_other_terms(mixed, prior):
    data = mixed.assign(year=2000 + 30 * mixed.z, y=(30 * mixed.z - 15) ** 2 / 20 + mixed.b)
    formula = "y ~ year + I(year**2) + f"

    found = bf.Model(formula, data, priors={"year": prior}).map().coef
    np.testing.assert_allclose(found[:3], flat(formula, data).coef[:3], rtol=2e-3)


def test_dependent_ridge_columns_with_almost_no_noise_or_penalty():
    rng, effects = np.random.default_rng(0), np.array([1, -1, 2, -2, 0.3])
    data = {
        "f": np.repeat(list("abcde"), 20),
        "y": np.repeat(effects, 20) + rng.normal(0, 1e-8, 100),
    }
    expected = [effects.mean(), *(effects - effects.mean())]

    np.testing.assert_allclose(bf.Model("y ~ ridge(f)", data).map().coef, expected, atol=1e-6)
    np.testing.assert_allclose(flat("y ~ ridge(f, lam=1e-20)", data).coef, expected, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_nested_levels_with_mostly_one_inner_to_an_outer(seed):
    rng = np.random.default_rng(seed)
    inner = np.repeat(np.arange(33), 3)
    outer = rng.permutation(30)[inner % 30]
    y = rng.normal(size=30)[outer] + rng.normal(size=33)[inner] + rng.normal(0, 0.3, 99)
    formula = "y ~ ridge(C(a), standardize=False) + ridge(C(b), standardize=False)"
    model = bf.Model(formula, {"a": outer, "b": inner, "y": y})
    indicators = [np.eye(33)[codes] - np.eye(33)[codes].mean(axis=0) for codes in (outer, inner)]
    blocks = [block / np.sqrt(np.square(block).sum() / 99) for block in indicators]
    taus = np.linspace(-9, 1.5, 90)

    exact = integrate(np.ones((99, 1)), blocks, y, np.linspace(-1.8, -0.5, 30), taus, taus)
    assert_matches_quadrature(model.sample(seed=0), *exact)
