"""``ar1``: against nlme, and against kriging with the whole covariance matrix."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import flat
from numpyro.infer import Predictive
from scipy import optimize, signal, special, stats

import bayesfound as bf


def series(rho=0.7, count=3, length=40, seed=0):
    """Rows in no order, with gaps and ties."""
    rng = np.random.default_rng(seed)
    u = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=(count, length + 50)))
    g, t = rng.integers([count, length], size=(count * length, 2)).T
    x, noise = rng.normal(size=(2, len(t)))
    return pd.DataFrame({"t": t, "g": g, "x": x, "y": 1 + x + 1.5 * u[g, 50 + t] + 0.5 * noise})


def kernel(left, right, tau, rho):
    lags = abs(np.subtract.outer(left.t.to_numpy(), right.t.to_numpy()))
    return tau**2 * rho**lags * np.equal.outer(left.g.to_numpy(), right.g.to_numpy())


def kriging(table, new, sigma, tau, rho):
    """Return the mean and covariance of the new rows' predictor, under flat coefficient priors."""
    x, x_new = (np.column_stack([np.ones(len(own)), own.x]) for own in (table, new))
    inverse = np.linalg.inv(kernel(table, table, tau, rho) + sigma**2 * np.eye(len(table)))
    gain, spread = kernel(new, table, tau, rho) @ inverse, np.linalg.inv(x.T @ inverse @ x)
    coef, left = spread @ x.T @ inverse @ table.y, x_new - gain @ x
    covariance = kernel(new, new, tau, rho) - gain @ kernel(table, new, tau, rho)
    return left @ coef + gain @ table.y, covariance + left @ spread @ left.T


def fixed(sigma, tau, rho):
    return {"*": "flat", "sigma": sigma, "ar1(t):g": tau, "rho[ar1(t):g]": rho}


NEW = pd.DataFrame({"t": [41, 40, 45, -3, 40, 5, 6, 6], "g": [0, 0, 0, 1, 2, 7, 7, 8], "x": 0.5})


def test_ovary_matches_nlme(reference):
    expected, path = reference("structure/reference.json", "ovary")
    summary = flat(expected["formula"], path).summary()

    for name, (estimate, error) in expected["coef"].items():
        np.testing.assert_allclose(summary.loc[name, ["estimate", "sd"]], [estimate, error], 1e-4)
    for name, value in expected["parameters"].items():
        assert summary.estimate[name] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("rho", [0.7, -0.6])
def test_the_mode_maximises_the_restricted_likelihood(rho):
    table = series(rho)
    x = np.column_stack([np.ones(len(table)), table.x])

    def deviance(values):
        covariance = kernel(table, table, *values[1:]) + values[0] ** 2 * np.eye(len(table))
        inverse = np.linalg.inv(covariance)
        information = x.T @ inverse @ x
        residual = table.y - x @ np.linalg.solve(information, x.T @ inverse @ table.y)
        volume = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]
        return residual @ inverse @ residual + volume

    best = optimize.minimize(deviance, [0.5, 1.5, rho], method="Nelder-Mead", tol=1e-8).x
    found = flat("y ~ x + ar1(t, by=g)", table).summary().estimate

    assert list(found.index[2:]) == ["sigma", "tau[ar1(t):g]", "rho[ar1(t):g]"]
    np.testing.assert_allclose(found[2:], best, rtol=1e-5)


@pytest.mark.parametrize("rho", [0.7, -0.6])
def test_predictions_at_any_time_are_kriging(rho):
    table = series(rho)
    new = pd.concat([NEW, pd.DataFrame({"t": range(40), "g": 1, "x": 0.0})], ignore_index=True)
    model = bf.Model("y ~ x + ar1(t, by=g)", table, priors=fixed(0.5, 1.5, rho))
    mean, covariance = kriging(table, new, 0.5, 1.5, rho)

    found = model.map().predict(new)
    np.testing.assert_allclose(found.estimate, mean)
    np.testing.assert_allclose(found.sd, np.sqrt(np.diag(covariance)))

    posterior = model.sample(5000, seed=0)
    generated = Predictive(model.program, posterior.samples())(jax.random.key(0), new)["mean"]
    for draws in (np.concatenate(posterior.predict_draws(new).to_numpy()), np.asarray(generated)):
        np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.05)
        np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.1)


def test_an_effects_band_widens_beyond_the_data():
    table = series()
    model = bf.Model("y ~ x + ar1(t, by=g)", table, priors=fixed(0.5, 1.5, 0.7))
    new = pd.DataFrame({"t": [20, 40, 41, 60], "g": 0, "x": table.x.mean()})
    mean, covariance = kriging(table, new, 0.5, 1.5, 0.7)

    for fit, slack in ((model.map(), 1e-9), (model.sample(seed=0), 0.08)):
        found = fit.effect("t", at={"t": new.t, "g": [0]})
        np.testing.assert_allclose(found.estimate, mean, atol=slack)
        np.testing.assert_allclose(found.sd, np.sqrt(np.diag(covariance)), rtol=0.05)


@pytest.mark.parametrize("unit", [1e-3, 0.25, 86_400])
def test_the_unit_of_time_changes_only_rho(unit):
    table = series().eval("t = t + 0.5")
    first, second = (
        bf.Model("y ~ x + ar1(t, by=g)", own).map()
        for own in (table, table.assign(t=table.t * unit))
    )

    np.testing.assert_allclose(second.predict(), first.predict(), rtol=1e-6)
    rho = first.summary().estimate.iloc[-1]
    assert second.summary().estimate.iloc[-1] == pytest.approx(rho ** (1 / unit), rel=1e-3)


def test_dates_count_in_days_and_rounding_makes_no_new_time():
    table = series(count=1)
    expected = flat("y ~ x + ar1(t)", table).summary()
    dated = table.assign(t=pd.Timestamp("2024-01-01") + pd.to_timedelta(table.t, "D"))
    blurred = table.assign(t=table.t * (1 + 2e-16 * (table.x > 0)))

    np.testing.assert_allclose(flat("y ~ x + ar1(t)", dated).summary(), expected)
    found = flat("y ~ x + ar1(t)", blurred).summary()
    np.testing.assert_allclose(found.estimate, expected.estimate, rtol=1e-5)


@pytest.mark.parametrize("rho", [0.0, 0.8, 0.999])
def test_a_series_without_noise_is_fitted(rho):
    y = signal.lfilter([1], [1, -rho], np.random.default_rng(1).normal(size=300))
    model = bf.Model("y ~ ar1(t)", {"t": np.arange(300), "y": y})

    for fit in (model.map(), model.sample(seed=0)):
        ahead = fit.predict({"t": [300]}, kind="observation").iloc[0]
        assert ahead.estimate == pytest.approx(rho * y[-1], abs=0.4)
        assert ahead.sd == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("seed", range(6))
def test_a_modes_intervals_and_scores_are_those_of_generalised_least_squares(seed):
    """In about half of these, the series takes up all the noise."""
    x, steps = np.random.default_rng(seed).normal(size=(2, 100))
    y = x + signal.lfilter([1], [1, -0.7], steps)
    table = pd.DataFrame({"t": np.arange(100), "g": 0, "x": x, "y": y})
    fit = flat("y ~ x + ar1(t)", table)
    summary, values = fit.summary(), fit.summary().estimate[2:]

    slope = summary.loc["x"]
    assert (slope.upper - slope.estimate) / slope.sd == pytest.approx(stats.t.ppf(0.975, 98))
    for i in (0, 50):
        mean, covariance = kriging(table.drop(i), table.loc[[i]], *values)
        sd = np.sqrt(covariance[0, 0] + values["sigma"] ** 2)
        assert fit.held_out()[0, i] == pytest.approx(mean[0], abs=1e-4)
        assert fit.loo().elpd_i[i] == pytest.approx(stats.norm.logpdf(y[i], mean[0], sd), abs=0.15)


def test_leaving_out_a_series_integrates_its_effects_exactly():
    table = series(count=8, length=12).drop_duplicates(["t", "g"])
    fit = bf.Model("y ~ x + ar1(t, by=g)", table).sample(seed=0)
    draws = fit.samples()
    values = np.c_[draws["coef"], draws["sigma"], draws["tau[ar1(t):g]"], draws["rho[ar1(t):g]"]]

    def density(own, intercept, slope, sigma, tau, rho):
        covariance = kernel(own, own, tau, rho) + sigma**2 * np.eye(len(own))
        return stats.multivariate_normal.logpdf(own.y, intercept + slope * own.x, covariance)

    own = table.query("g == 0")
    expected = -special.logsumexp([-density(own, *each) for each in values], b=1 / len(values))
    assert fit.loo(group="g").elpd_i[0] == pytest.approx(expected, abs=0.02)


def test_rhos_interval_follows_the_unit_of_time():
    table = series().eval("t = t + 0.5")
    hourly, daily = (
        bf.Model("y ~ x + ar1(t, by=g)", own).map().summary().iloc[-1].drop("sd")
        for own in (table, table.eval("t = t / 24"))
    )

    np.testing.assert_allclose(daily, hourly**24, rtol=1e-3)


@pytest.mark.parametrize("name", ["t", "ar1(t):g"])
def test_a_series_has_no_derivative(name):
    with pytest.raises(bf.BayesfoundError, match="no derivative in t"):
        flat("y ~ x + ar1(t, by=g)", series()).effect(name, derivative=1)


def test_a_prior_on_rho_is_for_one_unit_of_time():
    table = series().eval("t = 3 * t")
    priors = {"rho[ar1(t):g]": dist.Normal(0.5, 0.001)}
    summary = bf.Model("y ~ x + ar1(t, by=g)", table, priors=priors).sample(seed=0).summary()

    assert summary.estimate["rho[ar1(t):g]"] == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize(
    ("formula", "priors", "message"),
    [
        ("y ~ ar1(t, g)", None, "one column of times"),
        ("y ~ ar1(t|g)", None, "by=g"),
        ("y ~ ar1(t, by='g')", None, "without quotes"),
        ("y ~ ar1(t, by=t)", None, "two different times"),
        ("y ~ ar1(t, order=2)", None, "no option 'order'"),
        ("y ~ ar1(t) + ar1(t, by=None)", None, "two terms named"),
        ("y ~ ar1(t)", {"rho[ar1(t)]": 1.0}, "between -1 and 1"),
        ("y ~ ar1(t / 7)", {"rho[ar1(t / 7)]": -0.5}, "between 0 and 1"),
        ("y ~ ar1(t)", {"rho[ar1(t)]": dist.Gamma(1.0)}, "within those bounds"),
    ],
)
def test_a_mistake_is_named(formula, priors, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model(formula, series(), priors=priors)
