import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesfound as bf


def test_default_priors_are_as_documented(mixed):
    prior = bf.Model("y ~ x + f + s(z, k=8)", mixed).sample_prior(2000, seed=0)
    draws, width = prior.samples(), 2.5 * mixed.y.std()

    for name in ("sigma", "tau[s(z)]"):
        assert stats.kstest(draws[name], lambda v: 2 * stats.t.cdf(v / width, 3) - 1).pvalue > 1e-3
    level = prior.predict_draws().mean("row").to_numpy().ravel()
    assert stats.kstest(level, stats.norm(mixed.y.mean(), width).cdf).pvalue > 1e-3
    linear = prior.predict_draws(exclude="s(z)").var("row").to_numpy().ravel()
    assert linear.mean() == pytest.approx(3 * width**2, rel=0.05)
    assert set(prior.to_arviz().children) == {"prior", "prior_predictive", "observed_data"}


@pytest.mark.long
def test_tau_is_the_prior_size_of_a_terms_contribution(mixed):
    model = bf.Model("y ~ s(z, k=8, period=(0, 1))", mixed, priors={"s(z)": 3.0})
    curves = model.sample_prior(seed=0).predict_draws(exclude="Intercept")

    assert float((curves**2).mean()) == pytest.approx(9, rel=0.08)


def test_given_priors_are_in_the_datas_units(mixed):
    priors = {
        "Intercept": dist.Normal(100, 1),
        "I(a^2)": dist.Normal(-3, 0.5),
        "f": dist.Laplace(2, 1),
    }
    priors["sigma"] = dist.Normal(1, 1)
    summary = bf.Model("y ~ x + I(a**2) + f", mixed, priors=priors).sample_prior(seed=0).summary()

    expected = {"Intercept": 100, "I(a ** 2)": -3, "f[T.v]": 2, "f[T.w]": 2}
    expected["sigma"] = stats.truncnorm.mean(-1, np.inf, 1, 1)
    assert summary.estimate[list(expected)].to_dict() == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"xx": "flat"}, "Did you mean 'x'"),
        ({"x": "normal"}, "NumPyro distribution"),
        ({"x": "jeffreys"}, "NumPyro distribution"),
        ({"x": dist.Poisson(1.0)}, "continuous"),
        ({"x": dist.Normal(np.zeros(2), 1)}, "one number"),
        ({"sigma": 0}, "positive"),
        ({"sigma": dist.Uniform(-1, 1)}, "negative values"),
        ({"s(z)": "jeffreys"}, "improper"),
        ({"s(a)": dist.HalfNormal(1)}, "both lam and a prior"),
        (["flat"], "a dict"),
    ],
)
def test_unusable_priors_are_refused(mixed, priors, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ x + s(z, k=5) + s(a, k=5, lam=1)", mixed, priors=priors)


@pytest.mark.parametrize("engine", ["auto", "nuts"])
@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        ("y ~ poly(x, 3)", "flat"),
        ("y ~ s(x, k=3)", "flat"),
        ("y ~ ridge(x)", "flat"),
        ('y ~ s(x, k="all")', {"sigma": "jeffreys"}),
        ("I(2 * x) ~ x", None),
        ("I(x**3) ~ poly(x, 3)", None),
        ("I(0 * y + 4) ~ 1", None),
    ],
)
def test_an_improper_posterior_is_refused(line, formula, priors, engine):
    with pytest.raises(bf.BayesfoundError, match="proper"):
        bf.Model(formula, line, priors=priors).sample(engine=engine)


def test_an_improper_prior_has_no_draws(line):
    with pytest.raises(bf.BayesfoundError, match="'x' is improper"):
        bf.Model("y ~ x", line, priors={"x": "flat"}).sample_prior()


def test_the_print_out_shows_terms_priors_and_rows(mixed):
    text = repr(bf.Model("y ~ x + s(z, k=8)", mixed, priors={"x": dist.Normal(0, 2)}))

    for expected in ("120 rows", "8 knots", "Normal(loc=0, scale=2)", "HalfStudentT(3, "):
        assert expected in text
