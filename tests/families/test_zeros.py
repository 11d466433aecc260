"""Zero-inflation, hurdles and the Tweedie family."""

import numpy as np
import pytest
from helpers import flat

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.families import FAMILIES

Y = np.array([0, 0, 0, 0, 1, 1, 1, 2, 2, 5])


@pytest.mark.parametrize(
    ("family", "share", "value"), [("hurdle", "hu", 0.4), ("zero_inflated", "zi", 0.2470)]
)
def test_the_mean_includes_the_zeros(family, share, value):
    fit = flat("y ~ 1", {"y": Y}, family=f"{family}_poisson")
    estimates = fit.summary().estimate

    assert np.exp(estimates["Intercept"]) == pytest.approx(1.5936, abs=1e-3)
    assert estimates[share] == pytest.approx(value, abs=1e-3)
    assert fit.predict().estimate[0] == pytest.approx(1.2, abs=1e-3)


def test_an_offset_stays_out_of_the_zeros():
    data = {"y": Y, "days": [1, 2, 1, 4, 1, 2, 1, 2, 4, 4]}
    fit = flat(["y ~ offset(log(days))", "zi ~ 1"], data, family="zero_inflated_poisson")

    np.testing.assert_allclose(fit.predict({"days": [1, 10]}).estimate, [0.563, 5.6302], rtol=1e-3)


def test_data_with_no_zeros_have_no_inflation():
    with pytest.warns(bf.BayesfoundWarning, match="no zeros"):
        estimates = flat("y ~ 1", {"y": Y[4:]}, family="zero_inflated_poisson").summary().estimate

    np.testing.assert_allclose([np.exp(estimates["Intercept"]), estimates["zi"]], [2, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("y", "mean", "power", "phi", "expected"),
    [
        (0, 2, 1.5, 1, -2.8284),
        (3, 2, 1.5, 1, -1.9444),
        (1e4, 1e4, 1.5, 0.1, -6.6755),
        (6, 6, 1.999, 1, -2.7908),
    ],
)
def test_the_tweedie_series(y, mean, power, phi, expected):
    with runtime.computing(0):
        found = FAMILIES["tweedie"]().at(np.log([[mean]]), np.array([[phi], [power]]), 1.0)
        assert float(found.log_prob(np.array([1.0 * y]))[0]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_check_names_the_family_to_try():
    rng = np.random.default_rng(0)
    counts = rng.poisson(1.5, 2000)
    inflated = counts * (rng.random(2000) > 0.3)
    deflated = np.where((counts == 0) & (rng.random(2000) > 0.3), 1, counts)

    for y, family in [(inflated, "zero_inflated_poisson"), (deflated, "hurdle_poisson")]:
        assert family in str(bf.Model("y ~ 1", {"y": y}, family="poisson").map().check())
    assert bf.Model("y ~ 1", {"y": inflated}, family="zero_inflated_poisson").map().check()


@pytest.mark.slow
def test_a_density_at_zero_is_not_ranked_against_a_probability():
    rng = np.random.default_rng(0)
    data = {"y": rng.gamma(2, size=100) * (rng.random(100) > 0.3)}
    fits = {name: bf.Model("y ~ 1", data, family=name).map() for name in ("gaussian", "tweedie")}

    with pytest.raises(bf.BayesfoundError, match="cannot be compared"):
        bf.compare(fits)
