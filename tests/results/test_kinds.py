"""Quantiles, survival, back-transformed means, and the warning for extrapolation."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import special, stats

import bayesfound as bf

NODES, WEIGHTS = special.roots_hermitenorm(80)
WEIGHTS /= WEIGHTS.sum()
NEW = pd.DataFrame({"x": [-1.0, 0.5, 2.0], "trials": [3, 8, 40], "w": [1.0, 0.5, 2.0]})
# From η and the summary's estimates.
SCIPY = {
    "gaussian": ("y", lambda eta, p: stats.norm(eta, p.sigma / NEW.w**0.5)),
    "student_t": ("wild", lambda eta, p: stats.t(p.nu, eta, p.sigma / NEW.w**0.5)),
    "laplace": ("wild", lambda eta, p: stats.laplace(eta, p.sigma / NEW.w**0.5)),
    "lognormal": ("amount", lambda eta, p: stats.lognorm(p.sigma / NEW.w**0.5, scale=np.exp(eta))),
    "gamma": (
        "amount",
        lambda eta, p: stats.gamma(p["shape"] * NEW.w, scale=np.exp(eta) / p["shape"] / NEW.w),
    ),
    "beta": (
        "share",
        lambda eta, p: stats.beta(*(p.phi * NEW.w * special.expit(s * eta) for s in (1, -1))),
    ),
    "poisson": ("count", lambda eta, p: stats.poisson(np.exp(eta))),
    "negative_binomial": (
        "bursts",
        lambda eta, p: stats.nbinom(p.theta, p.theta / (p.theta + np.exp(eta))),
    ),
    "binomial": ("hits", lambda eta, p: stats.binom(NEW.trials, special.expit(eta))),
    "bernoulli": ("event", lambda eta, p: stats.bernoulli(special.expit(eta))),
}


@pytest.mark.parametrize("family", SCIPY)
def test_quantiles_and_survival_match_scipy(responses, family):
    response, distribution = SCIPY[family]
    options = {"trials": "trials"} if family == "binomial" else {"var_weights": "w"}
    fit = flat(f"{response} ~ x", responses, family=family, **options)
    expected = distribution(fit.predict(NEW, kind="link").estimate, fit.summary().estimate)

    quantiles = fit.predict(NEW, kind="quantile", q=[0.001, 0.5, 0.97])
    survival = fit.predict(NEW, kind="survival", time=[-1, 0, 0.7, 2, 50])

    for q, found in quantiles["estimate"].items():
        np.testing.assert_allclose(found, expected.ppf(q), rtol=1e-6)
    for time, found in survival["estimate"].items():
        np.testing.assert_allclose(found, expected.sf(time), atol=1e-9)
    averaged = fit.means(data=NEW.assign(trials=8), kind="survival", time=2).summary()
    assert averaged.estimate.item() == pytest.approx(
        fit.predict(NEW.assign(trials=8), kind="survival", time=2).estimate.mean()
    )
    for table in (quantiles, survival) if family != "laplace" else ():
        assert ((table["lower"] <= table["estimate"]) & (table["estimate"] <= table["upper"])).all(
            axis=None
        )
        assert (table["sd"] >= 0).all(axis=None)


def test_a_modes_quantile_allows_for_sigma(responses):
    fit, z = flat("y ~ 1", responses), stats.norm.ppf(0.975)
    mean, sigma = fit.summary().estimate
    exact = mean + sigma / 120**0.5 * stats.nct.ppf([0.025, 0.975], 119, z * 120**0.5)

    predicted = fit.predict(responses[:1], kind="quantile", q=0.975).iloc[0]
    averaged = fit.means(kind="quantile", q=0.975).summary().iloc[0]

    for found in (predicted, averaged):
        assert found.sd == pytest.approx(sigma * (1 / 120 + z**2 / 238) ** 0.5, rel=1e-3)
        np.testing.assert_allclose(found[2:4], exact, atol=0.25 * found.sd)


def test_a_modes_quantile_joins_the_errors_of_two_formulas(responses):
    fit = bf.Model(["fanned ~ x", "sigma ~ z"], responses).map()
    row = {"x": [1.0], "z": [0.8]}

    found = fit.predict(row, kind="quantile", q=0.9)

    np.testing.assert_allclose(
        found.iloc[:, :2], fit.means(data=row, kind="quantile", q=0.9).summary().iloc[:, :2], 1e-3
    )


def test_a_posteriors_kinds_are_taken_draw_by_draw(responses):
    fit = bf.Model("amount ~ x", responses, family="lognormal").sample(seed=0)
    draws = fit.samples()
    each = stats.lognorm(draws["sigma"], scale=np.exp(draws["coef"].sum(axis=1)))

    for options, values in [
        ({"kind": "quantile", "q": 0.9}, each.ppf(0.9)),
        ({"kind": "survival", "time": 3}, each.sf(3)),
    ]:
        expected = [values.mean(), values.std(ddof=1), *np.quantile(values, [0.025, 0.975])]
        np.testing.assert_allclose(fit.predict({"x": [1]}, **options).iloc[0], expected)
        np.testing.assert_allclose(fit.effect("x", at=[1], **options).iloc[0, :4], expected)
        np.testing.assert_allclose(
            fit.predict_draws({"x": [1]}, **options).to_numpy().ravel(), values
        )
        twice = bf.average({"a": fit, "b": fit}, weights="equal").predict({"x": [1]}, **options)
        np.testing.assert_allclose(twice.iloc[0], expected, rtol=0.01)
    curves = fit.means("x", kind="survival", time=[1, 3]).summary()
    assert curves.index.names == ["x", "time"]


@pytest.mark.parametrize(("tau", "sigma"), [(300, 1000), (3000, 200)])
def test_survival_is_integrated_over_groups_in_any_units(responses, tau, sigma):
    priors = {"Intercept": 0, "1|g": tau, "sigma": sigma}
    fit = bf.Model("I(1000 * y) ~ (1|g)", responses, priors=priors).map()

    found = fit.means(kind="survival", time=700).summary().estimate.item()

    assert found == pytest.approx(stats.norm.sf(700, 0, np.hypot(tau, sigma)), abs=1e-4)


def test_back_transforming_includes_the_noise():
    fit = flat("log(y) ~ a", {"a": list("uuvv"), "y": [1, 4, 4, 16]})

    means = fit.means("a", kind="response").summary()

    np.testing.assert_allclose(means.estimate, [3.2336, 12.9345], atol=1e-4)
    np.testing.assert_allclose(fit.predict(kind="response").iloc[1:3, :2], means.iloc[:, :2], 1e-3)


@pytest.mark.parametrize(
    ("response", "inverse"),
    [
        ("log10(amount)", lambda z: 10**z),
        ("log(amount, 3)", lambda z: 3**z),
        ("log1p(amount)", np.expm1),
        ("log(amount / 10 + 0.5)", lambda z: 10 * (np.exp(z) - 0.5)),
        ("I(100 * log(amount))", lambda z: np.exp(z / 100)),
        ("log(amount / w)", np.exp),
        ("sqrt(amount + 1)", lambda z: z**2 - 1),
        ("I(2 - amount)", lambda z: 2 - z),
        ("amount", lambda z: z),
    ],
)
def test_each_transform_is_undone_over_the_noise_and_the_groups(responses, response, inverse):
    fit = flat(f"{response} ~ x + (1|g)", responses)
    a, b, sigma, tau = fit.summary().estimate

    found = fit.means(at={"x": 1}, kind="response").summary().estimate.item()

    assert found == pytest.approx(inverse(a + b + np.hypot(sigma, tau) * NODES) @ WEIGHTS, rel=1e-5)


def test_a_mean_that_a_few_draws_would_carry_is_a_median():
    fit = bf.Model("log(y) ~ a", {"a": list("uuvv"), "y": [1, 4, 4, 16]}).sample(seed=0)

    means = fit.means("a", kind="response")

    np.testing.assert_allclose(means.summary().estimate, means.draws.median(["chain", "draw"]))


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("y ~ x", "gaussian", {"kind": "quantile"}, "go together"),
        ("y ~ x", "gaussian", {"time": 3}, "go together"),
        ("y ~ x", "gaussian", {"kind": "quantile", "q": 50}, "between 0 and 1"),
        ("y ~ x", "gaussian", {"kind": "survival", "time": "late"}, "a value of y"),
        ("kind ~ x", "categorical", {"kind": "quantile", "q": 0.5}, "no order"),
        ("logit(share) ~ x", "gaussian", {"kind": "response"}, "cannot undo"),
        ("log(amount) ~ x", "student_t", {"kind": "response"}, "need not have a mean"),
    ],
)
def test_a_kind_that_does_not_apply_is_refused(responses, formula, family, options, message):
    fit = flat(formula, responses, family=family)

    for ask in (fit.predict, fit.means):
        with pytest.raises(bf.BayesfoundError, match=message):
            ask(**options)


def test_predictions_beyond_a_smooths_range_say_so(responses):
    fit = bf.Model("y ~ x + s(z) + te(u, w, k=3) + s(v0, period=(0, 1))", responses).map()
    rows = responses[:4].assign(x=100, v0=100)
    fit.predict(rows)  # Lines and cycles have no range.

    beyond = rows.assign(z=[0.5, 1.2, np.nan, -1])
    for ask in (fit.predict, fit.predict_draws, lambda x: fit.decide(x, loss="squared")):
        with pytest.warns(bf.BayesfoundWarning, match=r"z lies outside .* s\(z\).* rows 1, 3\."):
            ask(beyond)
    fit.predict(beyond, exclude="s(z)")
    for ask in (
        lambda: fit.means(at={"w": 3}),
        lambda: fit.effect("te(u, w)", at={"w": 3}),
        lambda: fit.slopes("x", data=rows.assign(w=3)),
    ):
        with pytest.warns(bf.BayesfoundWarning, match=r"w lies outside .* te\(u, w\)"):
            ask()
