"""The mode against closed forms, SciPy, scikit-learn and statsmodels."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import flat
from scipy import interpolate, optimize, stats
from sklearn.linear_model import Lasso, Ridge
from sklearn.preprocessing import StandardScaler

import bayesfound as bf


def test_least_squares_matches_statsmodels(mixed):
    fit, theirs = flat("y ~ f + x + a", mixed), smf.ols("y ~ f + x + a", mixed).fit()
    summary = fit.summary().loc[theirs.params.index]

    np.testing.assert_allclose(summary.estimate, theirs.params)
    np.testing.assert_allclose(summary.sd, theirs.bse)
    np.testing.assert_allclose(summary[["lower", "upper"]], theirs.conf_int())
    intervals = theirs.get_prediction().summary_frame()[["obs_ci_lower", "obs_ci_upper"]]
    np.testing.assert_allclose(fit.predict(kind="observation")[["lower", "upper"]], intervals)
    assert fit.edf.to_dict() == pytest.approx({"Intercept": 1, "f": 2, "x": 1, "a": 1})


def test_both_weights_match_statsmodels(mixed):
    summary = flat("y ~ x + offset(z)", mixed, freq_weights="count", var_weights="w").summary()
    theirs = sm.GLM(
        mixed.y,
        sm.add_constant(mixed.x),
        offset=mixed.z,
        freq_weights=mixed["count"],
        var_weights=mixed.w,
    ).fit()

    np.testing.assert_allclose(summary.estimate, [*theirs.params, theirs.scale**0.5])
    np.testing.assert_allclose(summary.sd[:2], theirs.bse)


@pytest.mark.parametrize("lam", [1e-6, 0.01, 30.0])
def test_smoothing_spline_matches_scipy(mixed, lam):
    rows = mixed.sort_values("x")
    fit = flat(f'y ~ s(x, k="all", lam={lam})', mixed, var_weights="w")
    theirs = interpolate.make_smoothing_spline(rows.x, rows.y, w=rows.w, lam=lam)
    x = np.linspace(rows.x.min(), rows.x.max(), 300)

    np.testing.assert_allclose(fit.predict({"x": x}).estimate, theirs(x), atol=1e-6)
    assert fit.lam["s(x)"] == lam


@pytest.mark.long
def test_two_thousand_knots():
    rng = np.random.default_rng(0)
    x = (np.arange(2000) + rng.uniform(0, 0.8, 2000)) / 20
    data = {"x": x, "y": np.sin(x / 5) + rng.normal(0, 0.3, 2000)}
    model = bf.Model('y ~ s(x, k="all")', data, priors="flat")
    fit = model.map()

    theirs = interpolate.make_smoothing_spline(x, data["y"], lam=fit.lam["s(x)"])
    np.testing.assert_allclose(fit.predict().estimate, theirs(x), atol=1e-6)
    assert model.sample(seed=0).edf.sum() == pytest.approx(fit.edf.sum(), abs=1)


@pytest.mark.parametrize("lam", ["1e14", "inf"])
def test_a_huge_penalty_leaves_a_line(wave, lam):
    fit = flat(f'y ~ s(x, k="all", lam={lam})', wave)

    np.testing.assert_allclose(fit.predict(), flat("y ~ x", wave).predict(), atol=1e-9)
    assert fit.edf["s(x)"] == pytest.approx(1)


def test_no_penalty_interpolates(mixed):
    rows = mixed.sort_values("x")
    fit = flat('y ~ s(x, k="all", lam=0)', mixed)
    x = np.linspace(rows.x.min(), rows.x.max(), 300)

    natural = interpolate.CubicSpline(rows.x, rows.y, bc_type="natural")
    np.testing.assert_allclose(fit.predict({"x": x}).estimate, natural(x), atol=1e-7)
    assert fit.predict().sd.isna().all()
    assert "passes through every row" in repr(fit)


def test_cyclic_spline_is_periodic_and_interpolates():
    x, y = np.array([0, 1, 2.5, 4, 5.5]), np.array([1.0, 3, 2, -1, 0])
    fit = flat('y ~ s(x, k="all", lam=0, period=(0, 2 * pi))', {"x": x, "y": y})
    theirs = interpolate.CubicSpline([*x, 2 * np.pi], [*y, y[0]], bc_type="periodic")

    grid = np.linspace(-10, 10, 50)
    np.testing.assert_allclose(fit.predict({"x": grid}).estimate, theirs(grid), atol=1e-10)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(("rows", "columns"), [(60, 5), (20, 45)])
def test_ridge_matches_scikit_learn(standardize, rows, columns):
    rng = np.random.default_rng(1)
    x = rng.normal(3, rng.uniform(0.1, 5, columns), (rows, columns))
    data = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] + rng.normal(size=rows))
    fit = flat(f'y ~ ridge("x*", lam=2.5, standardize={standardize})', data)

    scaler = StandardScaler(with_mean=False, with_std=standardize).fit(x)
    theirs = Ridge(alpha=2.5).fit(scaler.transform(x), data.y)
    slopes = theirs.coef_ / (scaler.scale_ if standardize else 1)
    np.testing.assert_allclose(fit.coef, [theirs.intercept_, *slopes], atol=1e-9)


def test_pooled_levels_are_reml(mixed):
    fit = flat("y ~ x + ridge(f, standardize=False)", mixed)
    theirs = smf.mixedlm("y ~ x", mixed, groups="f").fit(method="powell")

    assert fit.lam.item() == pytest.approx(theirs.scale / theirs.cov_re.iloc[0, 0], rel=1e-3)
    np.testing.assert_allclose(fit.coef[:2], theirs.fe_params, rtol=1e-5)


def test_learned_lam_passed_back_gives_the_same_fit(mixed):
    learned = flat("y ~ s(z, k=10) + ridge(a, b)", mixed)
    smooth, shrunken = learned.lam
    given = flat(f"y ~ s(z, k=10, lam={smooth}) + ridge(a, b, lam={shrunken})", mixed)

    columns = ["estimate", "sd"]
    np.testing.assert_allclose(given.predict()[columns], learned.predict()[columns], rtol=1e-6)


def test_a_scale_at_zero_is_a_normal_answer(wave):
    data = wave.assign(y=wave.x + 0.1 * (-1.0) ** np.arange(40))
    fit = flat("y ~ s(x, k=10)", data)

    assert fit.summary().loc["tau[s(x)]", "estimate"] == 0
    assert fit.lam["s(x)"] == np.inf
    np.testing.assert_allclose(fit.predict(), flat("y ~ x", data).predict(), atol=1e-8)


@pytest.mark.parametrize(
    "formula", ["y ~ z + s(z, k=10)", "y ~ s(z, k=10) + z", "y ~ 0 + s(z, k=10)"]
)
def test_a_smooth_has_just_the_directions_that_other_terms_lack(mixed, formula):
    fit = flat(formula, mixed)

    np.testing.assert_allclose(fit.predict(), flat("y ~ s(z, k=10)", mixed).predict(), rtol=1e-6)
    assert fit.coef.notna().all()


def test_curves_by_factor_are_separate_splines_centred_in_each_level(mixed):
    fit = flat("y ~ g + s(count, by=g, lam=0.5)", mixed)

    for _, rows in mixed.groupby("g"):
        alone = flat("y ~ s(count, lam=0.5)", rows).predict().estimate
        np.testing.assert_allclose(fit.predict(rows).estimate, alone)
    assert fit.coef["Intercept"] == pytest.approx(mixed.y[mixed.g == "no"].mean())
    assert list(fit.edf.index) == ["Intercept", "g", "s(count):g[no]", "s(count):g[yes]"]


def test_curves_by_factor_keep_each_levels_mean(mixed):
    fitted = flat("y ~ s(z, by=f, k=6)", mixed).predict().estimate

    np.testing.assert_allclose(*(each.groupby(mixed.f).mean() for each in (fitted, mixed.y)))


def test_a_numeric_by_is_a_varying_coefficient(mixed):
    data = mixed.assign(y=1 + mixed.a * (2 + mixed.z**2) + mixed.b / 100)
    fit, z = flat("y ~ s(z, by=a, k=10)", data), np.array([0.2, 0.5, 0.8])

    np.testing.assert_allclose(fit.predict({"z": z, "a": 1.0}).estimate, 3 + z**2, atol=0.005)


def test_normal_priors_match_the_conjugate_form(line):
    priors = {"Intercept": dist.Normal(3, 0.5), "x": dist.Normal(1, 0.2), "sigma": 0.7}
    summary = bf.Model("y ~ x", line, priors=priors).map().summary()

    x, precision = np.column_stack([np.ones(5), line.x]), np.array([0.5, 0.2]) ** -2
    covariance = np.linalg.inv(x.T @ x / 0.49 + np.diag(precision))
    mean = covariance @ (x.T @ line.y / 0.49 + precision * [3, 1])
    np.testing.assert_allclose(summary.estimate, [*mean, 0.7])
    np.testing.assert_allclose(
        summary.upper[:2], mean + stats.norm.ppf(0.975) * np.diag(covariance) ** 0.5
    )


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (dist.StudentT(3, 1, 0.3), stats.t(3, 1, 0.3)),
        (dist.Laplace(0, 0.5), stats.laplace(0, 0.5)),
        (dist.Laplace(1.9, 0.01), stats.laplace(1.9, 0.01)),
        (dist.Uniform(0, 1.5), stats.uniform(0, 1.5)),
    ],
)
def test_other_priors_give_the_penalised_optimum(line, prior, density):
    fit = bf.Model("y ~ x", line, priors={"x": prior, "sigma": 1.0, "*": "flat"}).map()

    def loss(slope):
        return 0.5 * 5 * np.var(line.y - slope * line.x) - density.logpdf(slope)

    bounds = np.clip(density.support(), 0, 3)
    best = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9}).x
    np.testing.assert_allclose(fit.coef, [5 - 2 * best, best], atol=1e-5)


def test_a_fixed_coefficient_is_an_offset(mixed):
    fixed = bf.Model("y ~ x + a", mixed, priors={"a": 0.25, "Intercept": 9, "*": "flat"}).map()
    offset = flat("y ~ 0 + x + offset(9 + a / 4)", mixed)

    np.testing.assert_allclose(fixed.coef, [9, offset.coef["x"], 0.25])
    np.testing.assert_allclose(fixed.predict(), offset.predict())


def test_leverage_loo_matches_refitting(mixed):
    rows = mixed.head(12)
    loo = flat("y ~ x", rows, var_weights="w").loo()

    refits = [
        flat("y ~ x", rows.drop(i), var_weights="w").log_density(rows.loc[[i]]) for i in rows.index
    ]
    np.testing.assert_allclose(loo.elpd_i, pd.concat(refits))
    assert "leverages" in repr(loo)


@pytest.mark.parametrize(
    ("prior", "corner"), [(dist.Uniform(5, 6), 5), (dist.TruncatedNormal(0, 9, high=-1), -1)]
)
def test_a_bound_holds_while_sigma_is_learned(line, prior, corner):
    summary = bf.Model("y ~ x", line, priors={"x": prior, "*": "flat"}).map().summary()

    expected = flat(f"y ~ 1 + offset({corner} * x)", line).summary()
    np.testing.assert_allclose(summary.drop("x"), expected, rtol=1e-4)
    assert summary.loc["x", "estimate"] == pytest.approx(corner)
    assert summary.loc["x"][1:].isna().all()


def test_laplace_priors_give_the_lasso():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 20)) + rng.normal(size=(60, 1))
    data = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] - x[:, 1] + rng.normal(size=60))
    fit = bf.Model(
        "y ~ .", data, priors={"*": dist.Laplace(0, 0.1), "Intercept": "flat", "sigma": "flat"}
    ).map()

    variance = fit.summary().loc["sigma", "estimate"] ** 2
    theirs = Lasso(variance / 0.1 / 60, tol=1e-12).fit(x, data.y)
    np.testing.assert_allclose(fit.coef[1:], theirs.coef_, atol=1e-4)
    assert fit.edf.sum() == pytest.approx(1 + np.count_nonzero(theirs.coef_), abs=0.01)


def test_a_tight_prior_on_sigma_narrows_the_intervals(line):
    tight, fixed = (
        bf.Model("y ~ x", line, priors={"sigma": prior}).map().summary()
        for prior in (dist.Normal(1, 0.001), 1.0)
    )

    np.testing.assert_allclose(tight, fixed, atol=0.003)


def test_aliased_columns_are_kept_when_their_own_priors_identify_them(line):
    priors = {"x": dist.Normal(0, 0.1), "z": dist.Normal(2, 0.1), "sigma": 0.1, "*": "flat"}
    coef = bf.Model("y ~ x + z", line.assign(z=line.x), priors=priors).map().coef

    shortfall = (2 - 1.98) * 0.02 / (0.02 + 0.001) / 2
    np.testing.assert_allclose(coef[1:], [-shortfall, 2 - shortfall])


def test_an_intercept_fixed_at_zero_is_no_intercept(mixed):
    data = mixed.assign(rest=1 - mixed.z)
    fixed = bf.Model("y ~ z + rest", data, priors={"Intercept": 0}).map()

    np.testing.assert_allclose(
        fixed.coef[1:], bf.Model("y ~ 0 + z + rest", data).map().coef, rtol=1e-4
    )


def test_tau_does_not_depend_on_how_the_level_is_modelled(mixed):
    data = mixed.assign(a=mixed.a + 2000)
    options = [
        ("y ~ f", None),
        ("y ~ f", {"Intercept": dist.Normal(0, 1e6)}),
        ("y ~ 0 + f", {"f": "flat"}),
    ]

    lam = [bf.Model(f"{f} + ridge(a, x, z)", data, priors=p).map().lam.item() for f, p in options]
    np.testing.assert_allclose(lam, lam[0], rtol=0.01)


@pytest.mark.parametrize("lam", ["", ", lam=1e-4"])
def test_a_level_with_two_values_is_uncertain_between_them(wave, lam):
    sparse = pd.DataFrame({"x": [0.1, 0.9] * 2, "y": [0.4, -0.7, 0.6, -0.8], "g": "b"})
    fit = bf.Model(
        f"y ~ g + s(x, by=g, k=10{lam})", pd.concat([wave.assign(g="a"), sparse])
    ).sample(seed=0)

    sd = fit.predict({"x": [0.1, 0.5], "g": "b"}).sd
    assert 3 * sd[0] < sd[1] < 100


def test_with_a_given_lam_the_intervals_are_the_exact_posteriors(wave):
    model = bf.Model(
        'y ~ s(x, k="all", lam=1e-10)', wave, priors={"sigma": "jeffreys", "*": "flat"}
    )
    mode, posterior = (
        fit.predict({"x": [0.5]}).iloc[0] for fit in (model.map(), model.sample(seed=0))
    )

    assert mode.upper - mode.lower == pytest.approx(posterior.upper - posterior.lower, rel=0.08)


@pytest.mark.parametrize("nearness", [1.0, 3e-2, 1e-3, 1e-6])
@pytest.mark.parametrize("noise", [1.0, 1e-7])
def test_tall_blocks_keep_their_digits(nearness, noise):
    """Cross-products may stand in for QR only where they lose nothing."""
    rng = np.random.default_rng(0)
    a, b, error = rng.normal(size=(3, 20_000))
    data = pd.DataFrame({"a": a, "b": a + nearness * b, "w": rng.uniform(0.5, 2, len(a))})
    data["y"] = 1 + data.a + data.b + noise * error
    expected = smf.wls("y ~ a + b", data, weights=data.w).fit(method="qr")

    fit = flat("y ~ a + b", data, var_weights="w").summary()

    assert (np.abs(fit.estimate[:3] - expected.params) < 1e-5 * expected.bse).all()
    assert fit.estimate["sigma"] == pytest.approx(expected.scale**0.5, rel=1e-8)
