"""`slopes`, against statsmodels and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import flat

import bayesfound as bf


def test_average_slopes_match_statsmodels(responses):
    fit = flat("event ~ x + z + f", responses, family="bernoulli")
    theirs = smf.logit("event ~ x + z + f", responses).fit(disp=0).get_margeff().summary_frame()

    for name in "xz":
        found = fit.slopes(name).summary().loc[name]
        np.testing.assert_allclose(found[:2], theirs.loc[name][:2], rtol=1e-4)


def test_a_slope_is_taken_at_each_rows_own_value(responses):
    fit = bf.Model("count ~ f * x + I(x ** 2)", responses, family="poisson").sample(seed=0)
    coef = pd.DataFrame(fit.samples()["coef"], columns=fit.coef.index)
    means = np.concatenate(fit.predict_draws(responses.assign(f="b")).to_numpy())
    rates = (
        np.outer(2 * coef["I(x ** 2)"], responses.x).T + (coef["x"] + coef["f[T.b]:x"]).to_numpy()
    )

    found = fit.slopes("x", "f").draws.sel(f="b").to_numpy().ravel()

    np.testing.assert_allclose(found, (means * rates.T).mean(axis=1), atol=1e-4)


def test_slopes_at_given_values_are_an_effects_derivative(responses):
    fit = bf.Model("event ~ s(z) + x", responses, family="bernoulli").map()

    found = fit.slopes("z", at={"z": [0.2, 0.6]}).summary()

    expected = fit.effect("z", at=[0.2, 0.6], derivative=1)
    np.testing.assert_allclose(found, expected[found.columns], rtol=1e-3)


def test_a_slope_over_groups_has_its_coefficients_interval(responses):
    fit = bf.Model("y ~ x + (1 + x|g)", responses).map()

    np.testing.assert_allclose(fit.slopes("x").summary().iloc[0, :4], fit.summary().loc["x"], 1e-6)
    own = fit.group_effects().estimate["x|g"].to_numpy() + fit.coef["x"]
    np.testing.assert_allclose(fit.slopes("x", within="g").summary().estimate, own)


def test_varying_slopes_are_integrated_under_a_link(responses):
    priors = {"Intercept": 0.5, "x": 0.3, "1|g": 0.4, "x|g": 0.6}
    fit = bf.Model("count ~ x + (1 + x||g)", responses, family="poisson", priors=priors).map()
    x = responses.x

    expected = np.exp(0.5 + 0.3 * x + (0.16 + 0.36 * x**2) / 2) * (0.3 + 0.36 * x)
    assert fit.slopes("x").summary().estimate["x"] == pytest.approx(expected.mean(), rel=1e-3)


@pytest.mark.parametrize("step", ["I(x >= 2)", "I(x > 2)", "I(x > 0)", "I(x < 4)", "floor(x / 2)"])
def test_a_jump_is_no_slope(line, step):
    fit = flat(f"y ~ x + {step}", line)

    assert fit.slopes("x").summary().estimate["x"] == pytest.approx(fit.coef["x"])


def test_a_slope_that_is_confounded_is_nan(responses):
    with pytest.warns(bf.BayesfoundWarning):
        fit = flat("y ~ x + twice + z", responses.assign(twice=2 * responses.x))

    with pytest.warns(bf.BayesfoundWarning, match="says nothing of"):
        assert fit.slopes("x").summary().isna().all(axis=None)
    assert fit.slopes("z").summary().estimate["z"] == pytest.approx(fit.coef["z"])


def test_a_dates_slope_is_per_day(line):
    fit = flat(
        "y ~ day", line.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(line.x, "D"))
    )

    assert fit.slopes("day").summary().estimate["day"] == pytest.approx(1.98)
