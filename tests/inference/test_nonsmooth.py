"""Modes with corners: the lasso, absolute loss and quantiles."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import optimize
from sklearn.linear_model import Lasso, LassoCV, QuantileRegressor

import bayesfound as bf


def sparse_problem(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))) * rng.uniform(1, 3, columns)
    y = 5 + x[:, :3] @ [2, -1.5, 1] + rng.normal(size=rows)
    return x, pd.DataFrame(x).add_prefix("x").assign(y=y)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("alpha", [0.01, 0.3, 100])
@pytest.mark.parametrize("shape", [(100, 10), (40, 200)])
def test_the_lasso_matches_scikit_learn(shape, alpha, standardize):
    x, data = sparse_problem(*shape)
    spread = x.std(axis=0) if standardize else 1
    expected = Lasso(alpha, tol=1e-13, max_iter=10**6).fit(x / spread, data.y)

    fit = flat(f"y ~ lasso('x*', lam={2 * len(x) * alpha}, standardize={standardize})", data)

    np.testing.assert_allclose(fit.coef, [expected.intercept_, *expected.coef_ / spread], atol=1e-6)
    np.testing.assert_array_equal(fit.coef[1:] == 0, expected.coef_ == 0)
    assert fit.edf.sum() == 1 + np.count_nonzero(expected.coef_)
    assert fit.summary()[["sd", "lower", "upper"]].isna().all(axis=None)


@pytest.mark.parametrize("alpha", [0, 0.05])
@pytest.mark.parametrize("q", [0.1, 0.5, 0.93])
def test_quantiles_match_scikit_learn(q, alpha):
    x, data = sparse_problem(151, 6)
    expected = QuantileRegressor(quantile=q, alpha=alpha).fit(x, data.y)
    formula = f"y ~ lasso('x*', lam={2 * len(x) * alpha}, standardize=False)"

    fit = flat(formula, data, family=bf.Quantile(q))

    np.testing.assert_allclose(fit.coef, [expected.intercept_, *expected.coef_], atol=1e-6)
    np.testing.assert_allclose(fit.predict().estimate, expected.predict(x), atol=1e-5)


def test_absolute_loss_with_weights_huge_offsets_and_ties():
    x, data = sparse_problem(101, 3)
    data["n"] = np.arange(101) % 3 + 1
    expected = QuantileRegressor(alpha=0).fit(x, data.y, sample_weight=data.n)

    fit = flat("I(1e6 * y + 1e12) ~ x0 + x1 + x2", data, family="laplace", freq_weights="n")

    np.testing.assert_allclose(fit.coef[1:] / 1e6, expected.coef_, atol=1e-6)
    assert 2 <= flat("y ~ 1", {"y": [1, 2, 3, 10]}, family="laplace").coef["Intercept"] <= 3
    assert flat("y ~ 1", {"y": [1, 2, 2, 2, 9]}, family="laplace").coef.iloc[0] == pytest.approx(2)


def test_absolute_loss_with_a_ridge_minimises_the_stated_sum():
    x, data = sparse_problem(40, 3)
    coef = flat(
        "y ~ ridge('x*', lam=30, standardize=False)", data, family="laplace"
    ).coef.to_numpy()

    def objective(b):
        return 2 * np.abs(data.y - b[0] - x @ b[1:]).sum() + 30 * b[1:] @ b[1:]

    nearby = optimize.minimize(objective, coef, method="Nelder-Mead", tol=1e-12)
    assert nearby.fun > objective(coef) - 1e-8


@pytest.mark.parametrize(
    ("family", "response", "lam"), [("bernoulli", "event", 10), ("poisson", "count", 100)]
)
def test_a_penalised_likelihood_meets_its_optimality_conditions(responses, family, response, lam):
    fit = flat(
        f"{response} ~ x + lasso('v*', lam={lam}, standardize=False)", responses, family=family
    )

    columns = responses.assign(Intercept=1)[fit.coef.index]
    pull = 2 * (responses[response] - fit.predict().estimate) @ columns / lam

    np.testing.assert_allclose(pull[:2], 0, atol=1e-6)
    is_zero = fit.coef[2:] == 0
    assert 0 < is_zero.sum() < 6
    np.testing.assert_allclose(pull[2:][~is_zero], np.sign(fit.coef[2:][~is_zero]), atol=1e-6)
    assert (pull[2:][is_zero].abs() < 1).all()


@pytest.mark.parametrize("shape", [(200, 20), (60, 150)])
def test_cross_validation_chooses_a_lam_that_repeats_the_fit(shape):
    x, data = sparse_problem(*shape)
    fit = flat("y ~ lasso('x*', standardize=False)", data)
    lam = fit.lam["lasso('x*')"]

    assert 1 / 3 < lam / (2 * len(x) * LassoCV().fit(x, data.y).alpha_) < 3
    again = flat(f"y ~ lasso('x*', lam={lam}, standardize=False)", data)
    np.testing.assert_allclose(again.coef, fit.coef, atol=1e-7)
    shuffled = flat("y ~ lasso('x*', standardize=False)", data.sample(frac=1, random_state=0))
    np.testing.assert_allclose(shuffled.coef, fit.coef, atol=1e-7)
    assert fit.summary().estimate["sigma"] == pytest.approx(1, abs=0.3)


def test_a_quantile_curve_with_groups_learns_its_smoothing():
    rng = np.random.default_rng(0)
    x, g = rng.random(1500), np.arange(1500) % 30
    truth = np.sin(8 * x) + rng.normal(0, 0.5, 30)[g]
    data = {"x": x, "g": g, "y": truth + rng.normal(0, 0.3, 1500)}

    fit = bf.Model("y ~ s(x) + (1|g)", data, family=bf.Quantile(0.9)).map()

    fitted = fit.predict().estimate
    assert (data["y"] < fitted).mean() == pytest.approx(0.9, abs=0.02)
    assert np.sqrt(np.mean((fitted - truth - 0.3 * 1.2816) ** 2)) < 0.11


def test_what_has_no_mode_or_leverages_says_so(responses):
    with pytest.raises(bf.BayesfoundError, match=r"horseshoe.*no mode.*sample"):
        bf.Model("y ~ horseshoe('v*')", responses).map()
    with pytest.raises(bf.BayesfoundError, match="not smooth"):
        bf.Model("y ~ x", responses, family="laplace").map().loo()
    with pytest.raises(bf.BayesfoundError, match="between 0 and 1"):
        bf.Quantile(90)


@pytest.mark.parametrize("outlier", [1e3, 1e8])
def test_an_outlier_does_not_flatten_a_median_curve(wave, outlier):
    wild = wave.assign(y=wave.y + outlier * (wave.index == 20))

    clean, fit = (bf.Model("y ~ s(x, k=10)", d, family="laplace").map() for d in (wave, wild))

    np.testing.assert_allclose(fit.predict().estimate, clean.predict().estimate, atol=0.2)
    assert fit.edf.sum() == pytest.approx(clean.edf.sum(), abs=1.5)


def test_the_lasso_keeps_small_effects_beside_huge_ones():
    _, data = sparse_problem(100, 6)
    shifted = data.assign(y=data.y + 1e5 * data.x0)

    for formula, error in (("y ~ x0 + lasso('x*')", 0.05), ("y ~ lasso('x*', lam=20)", 1e-6)):
        np.testing.assert_allclose(
            flat(formula, shifted).coef[2:], flat(formula, data).coef[2:], atol=error
        )
    large = data.assign(y=1e8 * data.y)
    np.testing.assert_allclose(
        flat("y ~ lasso('x*', lam=1)", large).coef, flat("y ~ .", large).coef, 1e-6
    )
