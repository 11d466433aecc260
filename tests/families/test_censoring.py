"""Surv(), interval() and truncated()."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import special, stats
from statsmodels.duration.hazard_regression import PHReg

import bayesfound as bf
from bayesfound.families.tails import NORMAL, log_between

TIMES = pd.DataFrame(
    {"start": [0, 1, 2, 4, 4, 6], "t": [2, 3, 5, 7, 8, 11], "event": [1, 1, 0, 1, 0, 1]}
)


@pytest.mark.parametrize(("call", "mean"), [("t, event", 9), ("start, t, event", 4.75)])
def test_an_exponential_mean_is_the_time_at_risk_for_each_event(call, mean):
    fit = flat(f"Surv({call}) ~ 1", TIMES, family="exponential")

    assert fit.predict().estimate[0] == pytest.approx(mean, rel=1e-4)


def test_times_with_no_event_warn():
    with pytest.warns(bf.BayesfoundWarning, match="Every row"):
        bf.Model("Surv(t, event) ~ 1", TIMES.assign(event=0), family="weibull")


def test_a_status_of_one_and_two_is_refused():
    with pytest.raises(bf.BayesfoundError, match="event == 2"):
        bf.Model("Surv(t, event) ~ 1", TIMES.assign(event=TIMES.event + 1), family="weibull")


@pytest.mark.slow
def test_intervals_may_start_at_zero_or_be_open():
    data = {"lo": [0, 1, 2, 2, 4, 6], "hi": [2, 3, 4, 5, np.inf, np.nan]}
    priors = {"*": "flat", "sigma": 0.7658}
    fit = bf.Model("interval(lo, hi) ~ 1", data, family="lognormal", priors=priors).map()

    assert fit.coef["Intercept"] == pytest.approx(1.2118, abs=1e-4)


def test_an_exact_time_of_zero_names_its_row():
    with pytest.raises(bf.BayesfoundError, match="row 1"):
        bf.Model("interval(lo, hi) ~ 1", {"lo": [1, 0, 2], "hi": [2, 0, 3]}, family="lognormal")


def test_a_far_interval_keeps_its_digits():
    tails = [NORMAL.log_tails(np.array(z)) for z in (40.0, 41.0)]

    assert float(log_between(*tails)) == pytest.approx(-804.6084, abs=1e-4)


def test_a_bound_is_inclusive():
    data = {"y": [1, 1, 1, 2, 2, 5]}
    fit = flat("truncated(y, lower=1) ~ 1", data, family="poisson")

    assert np.exp(fit.coef["Intercept"]) == pytest.approx(1.5936, abs=1e-4)
    assert fit.predict().estimate[0] == pytest.approx(2, abs=1e-4)
    assert fit.predict_draws(kind="observation").min() == 1
    priors = {"Intercept": np.log(1.5936)}
    fixed = bf.Model("truncated(y, lower=1) ~ 1", data, family="poisson", priors=priors).map()
    assert fixed.log_density(data).sum() == pytest.approx(-8.7806, abs=1e-4)


@pytest.mark.parametrize("rate", [1e-20, 0.01, 3, 100, 1000])
def test_a_truncated_mean_holds_far_from_its_bounds(rate):
    counts, priors = np.arange(1, 5), {"Intercept": np.log(rate)}
    formula = "truncated(y, lower=1, upper=4) ~ x"
    data = {"y": counts, "x": [-1, 1, 1, -1]}
    fit = bf.Model(formula, data, family="poisson", priors=priors | {"x": 0}).map()

    exact = counts @ special.softmax(stats.poisson.logpmf(counts, rate))
    assert fit.predict().estimate[0] == pytest.approx(exact, rel=2e-3)


def survival_table(rows, shape_slope=0.0):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, rows)
    life = np.exp(0.5 * x) * rng.weibull(1.5 * np.exp(shape_slope * x))
    end = rng.uniform(0.3, 4, rows)
    return pd.DataFrame({"x": x, "t": np.minimum(life, end), "dead": life <= end})


def test_a_censored_weibull_matches_scipy():
    data = survival_table(3000)
    shape, _, scale = stats.weibull_min.fit(
        stats.CensoredData.right_censored(data.t, ~data.dead), floc=0
    )

    ours = flat("Surv(t, dead) ~ 1", data, family="weibull").summary().estimate

    np.testing.assert_allclose(ours[["Intercept", "shape"]], [np.log(scale), shape], atol=2e-3)


@pytest.mark.slow
def test_cox_matches_the_partial_likelihood():
    data = survival_table(1000)
    theirs = PHReg(data.t, data[["x"]], data.dead).fit()

    ours = flat("Surv(t, dead) ~ x", data, family="cox").summary().loc["x"]

    assert ours.estimate == pytest.approx(theirs.params[0], abs=0.1 * theirs.bse[0])
    assert ours.sd == pytest.approx(theirs.bse[0], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("shape_slope", [0, 0.7])
def test_the_check_finds_hazards_that_are_not_proportional(shape_slope):
    fit = bf.Model("Surv(t, dead) ~ x", survival_table(1500, shape_slope), family="cox").map()
    check = fit.check()

    assert ("not proportional" in str(check)) == bool(shape_slope)
    assert any(axes.lines for axes in check.plot().axes)


def test_fits_with_other_censoring_are_not_ranked():
    data = survival_table(100)
    tables = {"a": data, "b": data.assign(dead=~data.dead)}
    fits = {k: bf.Model("Surv(t, dead) ~ x", v, family="weibull").map() for k, v in tables.items()}

    with pytest.raises(bf.BayesfoundError, match="censoring"):
        bf.compare(fits)


@pytest.mark.slow
def test_a_streamed_and_saved_fit_is_the_same(tmp_path):
    data, formula = survival_table(1000), "Surv(t, dead) ~ s(x, k=5)"
    data.to_parquet(tmp_path / "times.parquet")
    held = bf.Model(formula, data, family="cox").map()

    bf.Model(formula, bf.File(tmp_path / "times.parquet", stream=True), family="cox").map().save(
        tmp_path / "f.nc"
    )

    new = data.head()
    np.testing.assert_allclose(
        bf.load(tmp_path / "f.nc").predict(new).estimate, held.predict(new).estimate, rtol=1e-5
    )
