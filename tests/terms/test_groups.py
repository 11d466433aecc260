"""Group effects: against dense algebra, and in prediction."""

import tracemalloc

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import flat
from scipy import optimize

import bayesfound as bf


@pytest.fixture(scope="module")
def slopes(responses):
    return bf.Model("y ~ x + (1 + x|g)", responses)


def reml(y, fixed, random):
    """Fit independent random effects on the n × n covariance. Returns the sds and fitted values."""

    def fit(sds):
        shared = sum(sd**2 * z @ z.T for sd, z in zip(sds[1:], random, strict=True))
        inverse = np.linalg.inv(shared + sds[0] ** 2 * np.eye(len(y)))
        information = fixed.T @ inverse @ fixed
        residual = y - fixed @ np.linalg.solve(information, fixed.T @ inverse @ y)
        volume = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        return volume + residual @ inverse @ residual, y - sds[0] ** 2 * inverse @ residual

    best = optimize.minimize(lambda sds: fit(sds)[0], np.full(len(random) + 1, 0.5), tol=1e-8).x
    return np.abs(best), fit(best)[1]


@pytest.mark.parametrize(
    ("terms", "parts"),
    [
        ("(1|g) + (1|h)", [("1", "g"), ("1", "h")]),
        ("(1|g/f)", [("1", "g"), ("1", "g", "f")]),
        ("(1 + x||g)", [("1", "g"), ("x", "g")]),
        ("(1|g) + (0 + x|g) + (1|h:f)", [("1", "g"), ("x", "g"), ("1", "h", "f")]),
    ],
)
def test_reml_matches_dense_algebra(responses, terms, parts):
    data = responses.assign(**{"1": 1.0})
    random = [
        pd.get_dummies(data.groupby(factors).ngroup()).to_numpy() * data[[effect]].to_numpy()
        for effect, *factors in parts
    ]
    sds, fitted = reml(data.y.to_numpy(), data[["1", "x"]].to_numpy(), random)

    fit = flat(f"y ~ x + {terms}", responses)

    np.testing.assert_allclose(fit.summary().estimate[2:], sds, atol=1e-4)
    np.testing.assert_allclose(fit.predict().estimate, fitted, atol=1e-4)


def test_correlated_slopes_match_dense_algebra(responses):
    data = responses.assign(x=responses.x + 2)
    y, fixed = data.y.to_numpy(), np.column_stack([np.ones(len(data)), data.x])
    same = np.equal.outer(data.g.to_numpy(), data.g.to_numpy())

    def fit(point):
        root = np.array([[point[1], 0], point[2:]])
        inverse = np.linalg.inv(
            same * (fixed @ root @ root.T @ fixed.T) + point[0] ** 2 * np.eye(len(y))
        )
        information = fixed.T @ inverse @ fixed
        residual = y - fixed @ np.linalg.solve(information, fixed.T @ inverse @ y)
        volume = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        effects = root @ root.T @ (fixed.T * (inverse @ residual)) @ np.eye(10)[data.g]
        return volume + residual @ inverse @ residual, root @ root.T, effects

    best = optimize.minimize(lambda point: fit(point)[0], [1, 0.5, 0, 0.5], tol=1e-8).x
    _, covariance, effects = fit(best)
    sds = np.sqrt(np.diag(covariance))

    mode = flat("y ~ x + (x|g)", data)

    expected = [abs(best[0]), *sds, covariance[0, 1] / sds.prod()]
    np.testing.assert_allclose(mode.summary().estimate[2:], expected, atol=1e-4)
    np.testing.assert_allclose(mode.group_effects().estimate, effects.ravel(), atol=1e-4)


def test_default_priors_do_not_depend_on_the_origin_or_units_of_a_slope(responses, slopes):
    moved = responses.assign(x=2000 + 10 * responses.x)
    model = bf.Model("y ~ x + (1 + x|g)", moved)

    np.testing.assert_allclose(model.map().predict(), slopes.map().predict(), atol=1e-5)
    summary = model.sample(seed=0).summary()
    assert summary.ess_bulk.min() > 1300
    expected = slopes.sample(seed=0).summary().estimate["tau[x|g]"] / 10
    assert summary.estimate["tau[x|g]"] == pytest.approx(expected, rel=0.05)


def test_priors_are_on_the_effects_in_the_datas_own_terms(responses):
    priors = {"1|g": dist.HalfNormal(3), "x|g": 0.25, "cor": dist.LKJ(3, 4.0)}
    model = bf.Model("y ~ (1 + x + z|g)", responses, priors=priors)

    prior = model.sample_prior(4000, seed=0).summary()

    assert prior.estimate["tau[1|g]"] == pytest.approx(3 * np.sqrt(2 / np.pi), rel=0.03)
    assert prior.estimate["tau[x|g]"] == pytest.approx(0.25)
    # Each correlation of LKJ(η) in d dimensions has variance 1/(2η + d − 1).
    np.testing.assert_allclose(prior.sd.filter(like="cor["), [10**-0.5] * 3, rtol=0.03)


@pytest.mark.parametrize("method", ["map", "sample"])
def test_fitted_typical_new_and_unseen_groups(slopes, method):
    fit = slopes.map() if method == "map" else slopes.sample(4000, seed=0)
    new = pd.DataFrame({"x": 1.0, "g": [3, 99]})
    fitted, typical, fresh = (fit.predict(new, groups=g) for g in ("fitted", "zero", "new"))

    np.testing.assert_allclose(typical.estimate, fit.coef.sum())
    own = fit.group_effects().estimate.xs("3", level="group").sum()
    assert fitted.estimate[0] == pytest.approx(fit.coef.sum() + own)
    draws = fit.to_arviz().posterior
    (a, b), correlation = draws["tau"].T, draws["cor"].T[0]
    between = float((a**2 + b**2 + 2 * a * b * correlation).mean())
    np.testing.assert_allclose(fresh.sd**2, typical.sd**2 + between, rtol=0.06)
    assert fitted.loc[1].equals(fresh.loc[1])
    for options in ({"groups": "zero"}, {"exclude": "(x|g)"}, {"exclude": "1 + x|g"}):
        np.testing.assert_allclose(fit.predict(new[["x"]], **options), typical)
    np.testing.assert_allclose(fit.predict(new[["x"]], groups="new").sd, fresh.sd, rtol=0.05)


def test_rows_of_one_unseen_group_share_their_draws():
    data = {"g": ["lo", "lo", "mid", "mid", "hi", "hi"], "y": [0, 2, 4, 6, 8, 10]}
    posterior, new = bf.Model("y ~ (1|g)", data).sample(seed=0), {"g": ["u", "u", "v"]}

    draws = posterior.predict_draws(new, seed=1)
    u, also_u, v = (draws - posterior.predict_draws(new, groups="zero")).stack(s=["chain", "draw"])

    np.testing.assert_array_equal(u, also_u)
    assert abs(np.corrcoef(np.sign(u), np.sign(v))[0, 1]) < 0.06
    assert draws.equals(posterior.predict_draws(new, seed=1))
    assert not draws.equals(posterior.predict_draws(new, seed=2))
    np.testing.assert_array_equal(
        posterior.predict_draws({"g": ["v"]}, seed=1)[..., 0], draws[..., 2]
    )


def test_a_new_inner_group_keeps_its_outer_groups_effect(responses):
    fit = bf.Model("y ~ (1|g/f)", responses).map()
    new = {"g": [3], "f": ["never"]}

    assert fit.predict(new).estimate[0] == pytest.approx(
        fit.predict(new, exclude="1|g:f").estimate[0]
    )
    assert fit.predict(new, exclude="(1|g/f)").estimate[0] == pytest.approx(fit.coef["Intercept"])


def test_a_groups_label_in_a_file_is_not_read_as_a_number(tmp_path):
    data = {"region": ["01", "A1", "B2"] * 4, "y": np.tile([0, 5, 9], 4) + np.sin(np.arange(12))}
    fit = bf.Model("y ~ (1|region)", data).map()
    (tmp_path / "new.csv").write_text("region\n01\n")

    assert fit.predict(tmp_path / "new.csv").equals(fit.predict({"region": ["01"]}))
    assert fit.predict(tmp_path / "new.csv").estimate[0] < 1


@pytest.mark.parametrize(("family", "response"), [("gaussian", "y"), ("poisson", "count")])
def test_a_flat_prior_needs_three_groups(responses, family, response):
    def model(groups):
        data = responses[responses.g < groups]
        return bf.Model(f"{response} ~ x + (1|g)", data, family=family, priors="flat")

    with pytest.raises(bf.BayesfoundError, match=r"scale of '1\|g' the posterior is improper"):
        model(2).sample(seed=0)
    assert not model(5).sample(seed=0).problems


def test_groups_that_each_have_one_outcome_leave_a_flat_scale_unbounded(responses):
    model = bf.Model("I(g > 4) ~ (1|g)", responses, family="bernoulli", priors="flat")

    with pytest.raises(bf.BayesfoundError, match="improper"):
        model.sample(seed=0)


def test_many_groups_are_never_made_into_columns():
    rng, groups = np.random.default_rng(0), 20_000
    g, x = np.arange(3 * groups) % groups, rng.normal(size=3 * groups)
    data = {"g": g, "x": x, "y": x + rng.normal(0, 2, groups)[g] + rng.normal(size=len(g))}

    tracemalloc.start()
    fit = bf.Model("y ~ x + (1|g)", data).map()
    fit.predict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 60e6
    np.testing.assert_allclose(fit.summary().estimate, [0, 1, 1, 2], atol=0.04)


def test_outputs_name_the_groups(responses, slopes):
    posterior = slopes.sample(seed=0)
    tree, effects = posterior.to_arviz(), posterior.group_effects()

    assert list(posterior.edf.index) == ["Intercept", "x", "(1 + x|g)"]
    assert posterior.edf.sum() == pytest.approx(slopes.map().edf.sum(), abs=2)
    exported = tree.posterior["group"].sel(effect="x|g[7]")
    assert float(exported.mean()) == pytest.approx(effects.estimate["x|g", "7"])
    assert [axes.get_title() for axes in posterior.plot().axes] == ["x", "1|g", "x|g"]
    assert "2 correlated effects for each of 10 groups" in repr(slopes)


def test_slopes_a_thousand_times_the_noise():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 8)
    x = rng.uniform(1, 10, 160)
    data = {"g": g, "x": x, "y": 1000 * rng.normal(size=20)[g] * x + rng.normal(size=160)}

    full, nested = (flat(f"y ~ x + ({a} + x|g)", data).summary().estimate for a in (1, 0))

    assert full["tau[x|g]"] == pytest.approx(nested["tau[x|g]"], rel=0.05)
    assert full["tau[1|g]"] < 1


def test_one_row_a_group_has_no_mode(responses):
    with pytest.raises(bf.BayesfoundError, match="one row in each group"):
        bf.Model("y ~ (1|u)", responses).map()


def test_labels_as_users_have_them(responses):
    data = responses[["y", "x", "h"]].assign(
        day=pd.Timestamp("2024-03-01") + pd.to_timedelta(responses.g, "D")
    )
    fit = bf.Model("y ~ . + (1|h) + (1|day)", data).map()

    assert list(fit.coef.index) == ["Intercept", "x"]
    assert fit.group_effects().loc["1|day"].index[0] == "2024-03-01"
    with pytest.raises(bf.BayesfoundError, match="'K', which differs from the known group 'k'"):
        fit.predict(data.head(2).assign(h=["K", "other"]))
    respelled = fit.predict(data.head(2).assign(h=[" k", "other"]))
    assert respelled.equals(fit.predict(data.head(2).assign(h=["k", "other"])))
    with pytest.raises(bf.BayesfoundError, match=r"no column 'h'.*groups='zero'"):
        fit.predict(data.drop(columns="h"))


@pytest.mark.parametrize("groups", ["fitted", "new"])
def test_a_word_can_name_a_new_group_among_numbered_ones(responses, groups):
    fit = bf.Model("y ~ x + (1|g)", responses).map()

    worded = fit.predict({"x": 0, "g": ["3", "new", "other"]}, groups=groups)
    draws = fit.predict_draws({"x": 0, "g": ["new", "new", "other"]}, groups=groups)

    np.testing.assert_allclose(worded, fit.predict({"x": 0, "g": [3, 98, 99]}, groups=groups))
    assert (draws[..., 0] == draws[..., 1]).all()
    assert (draws[..., 0] != draws[..., 2]).all()
