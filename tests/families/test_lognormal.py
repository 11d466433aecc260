"""The lognormal is least squares on log y, whose predictions are of y itself."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import flat
from scipy import stats

import bayesfound as bf


def test_lung_without_its_censored_rows_is_least_squares_on_log_time(reference):
    table = pd.read_csv(reference("families/reference.json", "lung_lognormal")[1].with_stem("lung"))
    table = table.query("dead == 1").dropna()
    fit = flat("time ~ age + sex + ecog", table, family="lognormal")
    expected = smf.ols("np.log(time) ~ age + sex + ecog", table).fit()

    summary = fit.summary().loc[expected.params.index]
    np.testing.assert_allclose(summary, np.c_[expected.params, expected.bse, expected.conf_int()])
    means = np.exp(expected.fittedvalues + expected.scale / 2)
    np.testing.assert_allclose(fit.predict().estimate, means, rtol=1e-6)


def test_the_mean_is_not_the_median():
    priors = {"Intercept": 1.0, "sigma": np.sqrt(2)}
    fit = bf.Model("y ~ 1", {"y": [1.0, 4.0, 9.0]}, family="lognormal", priors=priors).map()

    np.testing.assert_allclose(fit.predict().estimate, 7.3891, rtol=1e-5)
    np.testing.assert_allclose(fit.predict(kind="observation").estimate, 7.3891, rtol=1e-5)
    expected = stats.lognorm.logpdf([1, 4, 9], np.sqrt(2), scale=np.e)
    np.testing.assert_allclose(fit.log_density(), expected)


def test_a_heavy_tail_does_not_carry_a_summary(responses):
    model = bf.Model("amount ~ x", responses.head(5), family="lognormal")
    fit = model.map()
    sigma, median = fit.summary().estimate["sigma"], np.exp(fit.predict(kind="link").estimate)

    noise = stats.lognorm.std(sigma, scale=median)
    np.testing.assert_allclose(fit.predict(kind="observation").sd / noise, 1.5, atol=0.5)
    with pytest.warns(bf.BayesfoundWarning, match="is the median"):
        assert np.isfinite(model.sample_prior(seed=0).predict()).all(axis=None)


@pytest.mark.parametrize("method", ["map", "sample"])
def test_scores_are_those_of_log_y_less_the_jacobian(responses, method):
    options = {"seed": 0} if method == "sample" else {}
    ours, logged = (
        getattr(bf.Model(f"{y} ~ x + s(z, k=5) + (1|g)", responses, family=family), method)(
            **options
        )
        for y, family in (("amount", "lognormal"), ("log(amount)", "gaussian"))
    )
    jacobian = np.log(responses.amount)

    np.testing.assert_allclose(ours.summary(), logged.summary(), rtol=1e-6)
    np.testing.assert_allclose(ours.loo().elpd_i, logged.loo().elpd_i - jacobian, rtol=1e-6)
    if method == "sample":
        assert ours.log_evidence() == pytest.approx(logged.log_evidence() - jacobian.sum())


@pytest.mark.parametrize("options", [{}, {"var_weights": "w"}])
@pytest.mark.parametrize("sigma", [[], ["sigma ~ z"]])
def test_means_and_effects_include_each_rows_noise(responses, sigma, options):
    model = bf.Model(["amount ~ x", *sigma], responses, family="lognormal", **options)
    fit, new = model.sample(seed=0), responses.assign(x=1.0)
    sd = (
        fit.samples(True)["sigma"][..., None] if not sigma else fit.predict_draws(parameter="sigma")
    )
    variance = sd**2 / (responses.w.to_numpy() if options else 1)
    means = np.exp(fit.predict_draws(new, kind="link") + variance / 2)

    np.testing.assert_allclose(fit.predict_draws(new), means)
    np.testing.assert_allclose(fit.effect("x", at=[1.0]).estimate, means.mean())
    medians = np.median(means, axis=(0, 1))
    np.testing.assert_allclose(model.map().predict(new).estimate, medians, rtol=0.1)


def test_a_time_of_zero_is_refused():
    with pytest.raises(bf.BayesfoundError, match=r"row 1.*numbers above 0"):
        bf.Model("y ~ 1", {"y": [1.0, 0.0, 9.0]}, family="lognormal")
