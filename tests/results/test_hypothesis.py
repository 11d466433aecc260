"""`hypothesis` and `summary(exp=True)`."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import flat
from scipy import stats

import bayesfound as bf


@pytest.fixture(scope="module")
def posterior(responses):
    return bf.Model("y ~ f * x + log(w) + (1|g)", responses).sample(seed=0)


@pytest.fixture(scope="module")
def draws(posterior):
    samples = posterior.samples()
    table = pd.DataFrame(samples["coef"], columns=posterior.coef.index)
    return table.assign(sigma=samples["sigma"], tau=samples["tau[1|g]"])


@pytest.mark.parametrize(
    "text", ["`f[T.c]` > 2 * `f[T.b]:x`", "f[T.c]>2*f[T.b]:x", "`f[T.c]` >= (`f[T.b] : x` * 2)"]
)
def test_a_comparison_is_left_minus_right(posterior, draws, text):
    gap = draws["f[T.c]"] - 2 * draws["f[T.b]:x"]

    found = posterior.hypothesis(text)

    expected = [gap.mean(), gap.std(), *gap.quantile([0.025, 0.975]), (gap > 0).mean()]
    np.testing.assert_allclose(found.summary().loc[text], expected)
    assert found.probability == pytest.approx(expected[-1])


def test_the_probability_is_that_of_the_statement(posterior, draws):
    below, both = posterior.hypothesis("x < 0.6"), posterior.hypothesis("(x < 0.6) & (log(w) > 0)")

    assert below.probability == pytest.approx((draws.x < 0.6).mean())
    assert f"{below.probability:.3f}" in repr(below)
    assert both.probability == pytest.approx(((draws.x < 0.6) & (draws["log(w)"] > 0)).mean())
    assert posterior.hypothesis("x = 0.6").probability is None


def test_a_ratio_of_scales_has_a_median(posterior, draws):
    found = posterior.hypothesis("tau[1|g]^2 / (tau[1|g]^2 + sigma^2)").summary()

    assert found.estimate.item() == pytest.approx(
        (1 / (1 + (draws.sigma / draws.tau) ** 2)).median()
    )


def test_a_modes_linear_hypothesis_is_the_t_test(responses):
    test = smf.ols("y ~ x + z", responses).fit().t_test("x - 2 * z = 1")

    found = flat("y ~ x + z", responses).hypothesis("x - 2 * z > 1")

    expected = [test.effect[0] - 1, test.sd.item(), *(test.conf_int()[0] - 1)]
    np.testing.assert_allclose(found.summary().iloc[0, :4], expected)
    assert found.probability == pytest.approx(stats.t.cdf(test.tvalue.item(), 117))


def test_a_modes_other_hypotheses_are_by_the_delta_method(responses):
    theirs, fit = smf.ols("y ~ x + v0", responses).fit(), flat("y ~ x + v0", responses)
    _, x, v = theirs.params
    slopes = np.array([0, 1 / v, -x / v**2])

    found = fit.hypothesis("x / v0").summary().iloc[0]

    np.testing.assert_allclose(
        found[:2], [x / v, (slopes @ theirs.cov_params() @ slopes) ** 0.5], 1e-6
    )
    np.testing.assert_allclose(
        fit.hypothesis("sigma").summary().iloc[0, :4], fit.summary().loc["sigma"], 0.01
    )


def test_a_modes_scales_are_correlated(tmp_path):
    """In pairs, the total variance is known far better than the sum of its parts' errors allows."""
    rng, g = np.random.default_rng(0), np.arange(4000) // 2
    fit = flat("y ~ (1|g)", {"g": g, "y": rng.normal(0, 0.5, 2000)[g] + rng.normal(size=4000)})
    fit.save(tmp_path / "fit.nc")
    sigma, tau = fit.summary().estimate[1:]

    found = bf.load(tmp_path / "fit.nc").hypothesis("sigma^2 + tau[1|g]^2").summary()

    variance = ((sigma**2 + 2 * tau**2) ** 2 + sigma**4) / 4000
    assert found.sd.item() == pytest.approx(variance**0.5, rel=0.02)


def test_averages_and_programs_have_hypotheses(posterior, responses):
    other = flat("y ~ x + z", responses)
    average = bf.average({"a": posterior, "b": other}, weights="equal")

    def program(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1).expand([2]))), obs=y)

    assert average.hypothesis("2 * x").summary().estimate.item() == pytest.approx(
        posterior.coef.x + other.coef.x, rel=0.01
    )
    found = bf.Program(program, y=np.array([0.0, 2.0])).map().hypothesis("mu[1] > mu[0]")
    assert found.probability == pytest.approx(stats.norm.cdf(1), abs=0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xx > 0", "Did you mean 'x'"),
        ("1 > 0", "no parameter"),
        ("x >", "Cannot read"),
        ("__import__('os')", "Cannot read"),
        (3, "is text"),
    ],
)
def test_bad_hypotheses(posterior, text, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        posterior.hypothesis(text)


def test_an_undefined_value_says_why(posterior):
    with pytest.warns(bf.BayesfoundWarning, match="undefined in some draws"):
        assert posterior.hypothesis("sqrt(log(w))").summary().isna().all(axis=None)


def test_coefficients_become_ratios_and_scales_stay(posterior, draws):
    for fit in (posterior, posterior._refit_mode()):
        plain, ratios = fit.summary(), fit.summary(exp=True)

        np.testing.assert_allclose(ratios.iloc[:-2, 2:4], np.exp(plain.iloc[:-2, 2:4]))
        pd.testing.assert_frame_equal(ratios[-2:], plain[-2:])
        assert ratios.sd["x"] == pytest.approx(ratios.estimate["x"] * plain.sd["x"], rel=0.05)
    assert ratios.estimate["x"] == pytest.approx(np.exp(plain.estimate["x"]))
    assert posterior.summary(exp=True).estimate["x"] == pytest.approx(np.exp(draws.x).median())
