"""The family contract: a NumPyro distribution gives the mean, distribution function and draws."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.families import FAMILIES
from bayesfound.families.base import Family, Parameter
from bayesfound.priors.scalar import correlation_prior

MEAN, CHANCE, WEIGHT = np.exp(0.4), special.expit(0.4), 3
SCIPY = {
    "gaussian": ([0.7], stats.norm(0.4, 0.7 / WEIGHT**0.5)),
    "student_t": ([0.7, 6], stats.t(6, 0.4, 0.7 / WEIGHT**0.5)),
    "laplace": ([0.7], stats.laplace(0.4, 0.7 / WEIGHT**0.5)),
    "quantile": ([0.7], stats.laplace_asymmetric(0.5, 0.4, 0.7 / 0.4 / WEIGHT**0.5)),
    "bernoulli": ([], stats.bernoulli(CHANCE)),
    "binomial": ([], stats.binom(WEIGHT, CHANCE)),
    "poisson": ([], stats.poisson(MEAN)),
    "negative_binomial": ([0.7], stats.nbinom(0.7, 0.7 / (0.7 + MEAN))),
    "gamma": ([0.7], stats.gamma(0.7 * WEIGHT, scale=MEAN / 0.7 / WEIGHT)),
    "lognormal": ([0.7], stats.lognorm(0.7 / WEIGHT**0.5, scale=MEAN)),
    "beta": ([2], stats.beta(2 * WEIGHT * CHANCE, 2 * WEIGHT * (1 - CHANCE))),
}


@pytest.mark.parametrize("name", SCIPY)
def test_densities_and_simulation_match_scipy(name):
    family = bf.Quantile(0.2) if name == "quantile" else FAMILIES[name]()
    (parameters, exact), count = SCIPY[name], 20_000
    predictors, parameters = np.full((1, count), 0.4), np.outer(parameters, np.ones(count))

    drawn = family.simulate(
        np.random.default_rng(0), *family.unpack(predictors, parameters), WEIGHT
    )
    with runtime.computing(0):
        distribution = family.at(predictors, parameters, float(WEIGHT))
        densities, mean = np.asarray(distribution.log_prob(1.0 * drawn)), distribution.mean[0]

    expected = exact.logpdf(drawn) if hasattr(exact, "logpdf") else exact.logpmf(drawn)
    np.testing.assert_allclose(densities, expected, atol=1e-9)
    assert float(mean) == pytest.approx(exact.mean())
    moments = family.moments(*family.unpack(predictors[:, 0], parameters[:, 0]), WEIGHT)
    np.testing.assert_allclose(moments, exact.stats())
    points = exact.ppf([0.05, 0.3, 0.6, 0.95])
    np.testing.assert_allclose(
        (drawn[:, None] <= points).mean(axis=0), exact.cdf(points), atol=0.015
    )
    ours = family.cdf(points, *family.unpack(predictors[:, :4], parameters[:, :4]), WEIGHT)
    np.testing.assert_allclose(ours, exact.cdf(points))


OTHERS = {
    "weibull": ([1.7], stats.weibull_min(1.7, scale=MEAN)),
    "loglogistic": ([5], stats.fisk(5, scale=MEAN)),
    "exponential": ([], stats.expon(scale=MEAN)),
    "gev": ([0.7, 0.15], stats.genextreme(-0.15, 0.4, 0.7)),
    "sinh_arcsinh": ([0.7, 0, 1], stats.norm(0.4, 0.7)),
    "beta_binomial": ([2], stats.betabinom(WEIGHT, 2 * CHANCE, 2 * (1 - CHANCE))),
}
# Their parameters. SciPy lacks these, so their draws are held to their own formulas.
UNMATCHED = {
    "tweedie": [0.8, 1.4],
    "sinh_arcsinh": [0.7, 0.5, 0.8],
    "zero_inflated_poisson": [0.3],
    "zero_inflated_negative_binomial": [0.7, 0.3],
    "zero_inflated_binomial": [0.3],
    "hurdle_poisson": [0.3],
    "hurdle_negative_binomial": [0.7, 0.3],
    "hurdle_gamma": [2, 0.3],
    "hurdle_lognormal": [0.5, 0.3],
    "hurdle_beta": [2, 0.3],
}


def arguments(family, parameters, count):
    predictors, parameters = np.full((1, count), 0.4), np.outer(parameters, np.ones(count))
    return predictors, parameters, WEIGHT if family.response == "successes" else 1.0


@pytest.mark.parametrize("name", OTHERS)
def test_other_densities_match_scipy(name):
    family, (parameters, exact) = FAMILIES[name](), OTHERS[name]
    y, (*given, weight) = exact.ppf([0.05, 0.3, 0.6, 0.95]), arguments(family, parameters, 4)

    with runtime.computing(0):
        densities = family.at(*given, float(weight)).log_prob(y)

    expected = exact.logpdf(y) if hasattr(exact, "logpdf") else exact.logpmf(y)
    np.testing.assert_allclose(densities, expected, atol=1e-8)
    np.testing.assert_allclose(family.cdf(y, *family.unpack(*given), weight), exact.cdf(y))
    moments = np.array(family.moments(*family.unpack(*given), weight))[:, 0]
    np.testing.assert_allclose(moments, exact.stats(), rtol=1e-6)


@pytest.mark.parametrize("name", UNMATCHED)
def test_draws_density_moments_and_distribution_function_agree(name):
    family, rng = FAMILIES[name](), np.random.default_rng(0)
    *given, weight = arguments(family, UNMATCHED[name], 100_000)
    drawn = family.simulate(rng, *family.unpack(*given), weight)
    y = np.quantile(drawn, [0.05, 0.5, 0.7, 0.95], method="lower").astype(float)
    *given, weight = arguments(family, UNMATCHED[name], 4)
    values = *family.unpack(*given), weight

    with runtime.computing(0):
        densities = np.exp(family.at(*given, float(weight)).log_prob(y))

    moments = np.array(family.moments(*values))[:, 0]
    np.testing.assert_allclose(moments, [drawn.mean(), drawn.var()], rtol=0.04)
    below = family.cdf(y, *values)
    np.testing.assert_allclose(below, (drawn[:, None] <= y).mean(axis=0), atol=0.006)
    step = np.where((y == 0) | (family.response != "number"), 1, 1e-6)
    np.testing.assert_allclose(
        (below - family.at_most(y - step, *values)) / step, densities, rtol=1e-3
    )


def test_every_family_of_numbers_is_compared():
    tested_apart = "categorical", "hinge", "ordinal", "cox"
    assert {*SCIPY, *OTHERS, *UNMATCHED, *tested_apart} == {*FAMILIES, "quantile"}


@pytest.mark.parametrize("name", sorted(SCIPY.keys() - {"laplace", "quantile", "student_t"}))
def test_the_working_weight_is_the_variance_of_the_score(name):
    family, (parameters, exact) = FAMILIES[name](), SCIPY[name]
    y = exact.ppf((np.arange(100_000) + 0.5) / 100_000)
    with runtime.computing(0):
        lower, upper = (
            family.at(np.full((1, len(y)), 0.4 + h), parameters, float(WEIGHT)).log_prob(y)
            for h in (-1e-5, 1e-5)
        )
        weight = family.information(*family.unpack(np.array([0.4]), parameters), float(WEIGHT))

    assert float(weight) == pytest.approx(
        np.var(np.asarray(upper) - np.asarray(lower)) / 4e-10, rel=2e-3
    )


@dataclass(frozen=True)
class Contaminated(Family):
    """It gives nothing but its distribution, and has a parameter that is a share."""

    name = "contaminated"
    links = ("log",)
    parameters = (Parameter("share", correlation_prior(False), 0.3, link="logit"),)
    response = "count"

    def distribution(self, eta, values, precision):
        gate, rate = values["share"] + 0 * eta, self.inverse_link(eta)
        return dist.ZeroInflatedPoisson(gate, rate, validate_args=False)

    def information(self, eta, values, precision):
        return (1 - values["share"]) * self.inverse_link(eta)


def test_a_family_needs_little_but_its_distribution():
    rng = np.random.default_rng(0)
    y = rng.poisson(4, 3000) * (rng.random(3000) > 0.25)
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - y[y > 0].mean(), 1, 9)
    model = bf.Model("y ~ 1", {"y": y}, family=Contaminated(), priors="flat")

    for fit in (model.map(), model.sample(seed=0)):
        expected = [np.log(rate), 1 - y.mean() / rate]
        np.testing.assert_allclose(fit.summary().estimate, expected, atol=0.002)
        np.testing.assert_allclose(fit.predict({"y": [0]}).estimate, y.mean(), rtol=0.002)
        draws = fit.predict_draws({"y": [0]}, kind="observation")
        assert (draws == 0).mean() == pytest.approx((y == 0).mean(), abs=0.025)
    modelled = bf.Model(
        ["y ~ 1", "share ~ 1"], {"y": y}, family=Contaminated(), priors="flat"
    ).map()
    share = modelled.predict({"y": [0]}, parameter="share").estimate
    np.testing.assert_allclose(share, expected[1], atol=0.002)
