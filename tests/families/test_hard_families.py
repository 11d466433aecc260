"""Posteriors that defeat a plain whitened sampler, with default settings."""

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    assert_agrees_with_nuts,
    assert_matches_quadrature,
    assert_same_distribution,
    ess,
    integrate,
    long_except,
)
from scipy import special, stats

import bayesfound as bf


def assert_matches_grid(draws, grid, weights):
    mean = weights @ grid
    for ours, exact in ((draws, grid), ((draws - mean) ** 2, (grid - mean) ** 2)):
        error = np.sqrt(weights @ (exact - weights @ exact) ** 2 / ess(ours))
        assert abs(ours.mean() - weights @ exact) < 4.5 * error


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_nested_groups_with_mostly_one_inner_to_an_outer(seed):
    rng = np.random.default_rng(seed)
    inner = np.repeat(np.arange(33), 3)
    outer = inner % 30
    y = rng.normal(size=30)[outer] + rng.normal(size=33)[inner] + rng.normal(0, 0.3, 99)
    blocks, taus = [np.eye(33)[codes] for codes in (outer, inner)], np.linspace(-9, 1.5, 90)

    posterior = bf.Model("y ~ (1|a/b)", {"a": outer, "b": inner, "y": y}).sample(seed=0)

    exact = integrate(np.ones((99, 1)), blocks, y, np.linspace(-1.8, -0.5, 30), taus, taus)
    assert_matches_quadrature(posterior, *exact)


@pytest.mark.long
def test_nested_groups_of_counts():
    rng, inner = np.random.default_rng(0), np.repeat(np.arange(33), 3)
    eta = 1 + rng.normal(0, 0.6, 30)[inner % 30] + rng.normal(0, 0.6, 33)[inner]
    data = {"a": inner % 30, "b": inner, "y": rng.poisson(np.exp(eta))}
    model = bf.Model("y ~ (1|a/b)", data, family="poisson")

    assert_agrees_with_nuts(model, model.sample(seed=0), 10_000)


@pytest.mark.parametrize("rows", [40, 45, 80])
def test_one_or_two_rows_a_group(rows):
    rng, level = np.random.default_rng(0), np.arange(rows) % 40
    y = rng.normal(size=40)[level] + rng.normal(size=rows)

    posterior = bf.Model("y ~ (1|g)", {"g": level, "y": y}).sample(seed=0)

    assert posterior.summary().ess_bulk.min() > 1500
    grids = np.linspace(-9, 1.5, 200), np.linspace(-9, 1.5, 200)
    assert_matches_quadrature(
        posterior, *integrate(np.ones((rows, 1)), [np.eye(40)[level]], y, *grids)
    )


@pytest.mark.long
def test_correlated_slopes_far_from_zero_under_priors_of_ones_own(responses):
    data = responses.assign(x=responses.x + 10)
    model = bf.Model("y ~ x + (1 + x|g)", data, priors={"1|g": dist.HalfNormal(10)})

    posterior = model.sample(seed=0)

    assert posterior.summary().ess_bulk.min() > 1300
    assert_agrees_with_nuts(model, posterior, 10_000, target_accept_prob=0.95)


def test_groups_with_noise_a_millionth_of_the_signal(responses):
    noise = responses.assign(y=responses.v1)
    data = responses.assign(y=responses.x + np.sin(responses.g) + 1e-6 * responses.v1)
    exact = bf.Model("y ~ x + C(g)", noise, priors="flat").map().summary().estimate["sigma"]

    model = bf.Model("y ~ x + (1|g)", data)

    assert model.map().summary().estimate["sigma"] == pytest.approx(1e-6 * exact, rel=1e-3)
    assert model.sample(seed=0).summary().estimate["sigma"] == pytest.approx(1e-6 * exact, rel=0.03)


@pytest.mark.parametrize("terms", ["x", "x + (1|g)", "0 + f + (1|g)"])
def test_counts_near_a_million(responses, terms):
    rng = np.random.default_rng(0)
    mean = 1e6 * np.exp(
        0.1 * responses.x * ("x" in terms) + 0.2 * np.sin(responses.g) * ("g" in terms)
    )
    model = bf.Model(f"y ~ {terms}", responses.assign(y=rng.poisson(mean)), family="poisson")

    for fit in (model.map(), model.sample(seed=0)):
        assert fit.coef.iloc[0] == pytest.approx(np.log(1e6), abs=0.06)
        np.testing.assert_allclose(fit.predict().estimate, mean, rtol=2e-3)


def test_a_predictor_with_a_long_tail_widens_the_default_prior():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 3, 1000)
    data = {"x": x, "y": rng.random(1000) < special.expit(x - 1)}
    likeliest = bf.Model("y ~ x", data, family="bernoulli", priors="flat").map().summary().loc["x"]

    with pytest.warns(bf.BayesfoundWarning, match="'x' is too large for the default prior"):
        model = bf.Model("y ~ x", data, family="bernoulli")

    posterior = model.sample(seed=0)
    for fit in (model.map(), posterior):
        assert fit.coef["x"] == pytest.approx(likeliest.estimate, abs=likeliest.sd)
    assert posterior.engine == "whitened"
    assert "tau[default]" in posterior.summary().index


@pytest.mark.long
def test_binary_data_in_three_hundred_groups_of_four():
    rng, g = np.random.default_rng(0), np.arange(1200) % 300
    y = rng.random(1200) < special.expit(rng.normal(0.3, 1.5, 300)[g])
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    intercept, log_tau = np.meshgrid(np.linspace(-0.5, 1, 60), np.linspace(-0.5, 1.2, 60))
    chances = special.expit(intercept[..., None] + np.exp(log_tau)[..., None] * nodes)
    height = stats.norm.logpdf(intercept, special.logit(y.mean()), 2.5) + log_tau
    height += stats.t.logpdf(np.exp(log_tau), 3, scale=2.5)
    for hits, groups in enumerate(np.bincount(np.bincount(g, y).astype(int))):
        height += groups * np.log(stats.binom.pmf(hits, 4, chances) @ weights)

    posterior = bf.Model("y ~ (1|g)", {"g": g, "y": y}, family="bernoulli").sample(seed=0)

    assert posterior.engine == "whitened"
    assert posterior.summary().ess_bulk.min() > 800
    draws, exact = posterior.samples(True), special.softmax(height).ravel()
    assert_matches_grid(np.log(draws["tau[1|g]"]), log_tau.ravel(), exact)
    assert_matches_grid(draws["coef"][..., 0], intercept.ravel(), exact)


@pytest.mark.long
@pytest.mark.parametrize("case", ["outliers", "tiny groups", "separated"])
def test_posteriors_far_from_their_surrogate(case):
    rng, g = np.random.default_rng(0), np.arange(100) % 50
    x = rng.random(100)
    mean = np.exp(rng.normal(0, 1, 50)[g]) * rng.gamma(2, 0.5, 100)
    formula, y, family = {
        "outliers": ("y ~ s(x, k=10)", np.sin(6 * x) + 0.1 * rng.standard_cauchy(100), "student_t"),
        "tiny groups": ("y ~ x + (1|g)", rng.poisson(mean), "negative_binomial"),
        "separated": ("y ~ s(x, k=10)", np.sin(6 * x + 1) > 0, "bernoulli"),
    }[case]
    model = bf.Model(formula, {"x": x, "g": g, "y": y}, family=family)

    posterior = model.sample(seed=0)

    assert posterior.engine == "whitened"
    assert_agrees_with_nuts(model, posterior, 10_000, target_accept_prob=0.97)


@pytest.mark.parametrize("seed", long_except([0], range(4)))
@pytest.mark.parametrize("family", ["poisson", "gamma", "student_t"])
def test_a_wiggly_truth_is_found_by_other_families(family, seed):
    rng = np.random.default_rng(seed)
    x = rng.random(90)
    eta = 3 + np.sin(40 * x)
    y = {
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": np.exp(eta) * rng.gamma(20, 1 / 20, 90),
        "student_t": eta + 0.2 * rng.standard_t(8, 90),
    }[family]
    model = bf.Model("y ~ s(x)", {"x": x, "y": y}, family=family)

    for fit in (model.map(), model.sample(seed=0)):
        assert np.std(fit.predict(kind="link").estimate - eta) < 0.25


def test_the_skewed_posterior_of_a_few_counts_is_exact():
    model = bf.Model("y ~ 1", {"y": [0, 1, 0, 1]}, family="poisson", priors="flat")

    ours = model.sample(5000, seed=0).samples(True)["coef"][..., 0]

    assert_same_distribution(ours, np.log(np.random.default_rng(0).gamma(2, 1 / 4, (1, 100_000))))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
def test_a_formula_for_sigma_beside_groups_that_explain_nearly_everything(seed):
    rng, g = np.random.default_rng(seed), np.arange(100) % 25
    x, z = rng.normal(size=100), rng.random(100)
    data = {"x": x, "z": z, "g": g, "y": rng.normal(size=25)[g] + rng.normal(0, 0.02, 100)}
    model = bf.Model(["y ~ x + (1 + x|g)", "sigma ~ s(z, k=8)"], data)

    for fit in (model.map(), model.sample(seed=0)):
        np.testing.assert_allclose(
            np.log(fit.predict(parameter="sigma").estimate / 0.02), 0, atol=0.8
        )
