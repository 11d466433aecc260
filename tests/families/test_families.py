"""Families: modes against other libraries, densities against SciPy, and what responses may hold."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from helpers import flat
from numpyro import handlers
from scipy import special, stats
from statsmodels.othermod.betareg import BetaModel

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.families import FAMILIES

links = sm.families.links
GLMS = [
    ("event", "bernoulli", None, sm.families.Binomial()),
    ("event", "bernoulli", "probit", sm.families.Binomial(links.Probit())),
    ("event", "binomial", "cloglog", sm.families.Binomial(links.CLogLog())),
    ("count", "poisson", None, sm.families.Poisson()),
    ("amount", "gamma", None, sm.families.Gamma(links.Log())),
    ("amount", "gamma", "inverse", sm.families.Gamma()),
    ("amount", "gaussian", "log", sm.families.Gaussian(links.Log())),
]


@pytest.mark.filterwarnings("ignore:The InversePower link")
@pytest.mark.parametrize("weights", [{}, {"freq_weights": "trials"}, {"var_weights": "w"}])
@pytest.mark.parametrize(("response", "family", "link", "theirs"), GLMS)
def test_glms_match_statsmodels(responses, response, family, link, theirs, weights):
    formula = f"{response} ~ f + z + offset(u / 50)"
    fit = flat(formula, responses, family=family, link=link, **weights)
    columns = {name: responses[column] for name, column in weights.items()}
    expected = smf.glm(
        f"{response} ~ f + z", responses, family=theirs, offset=responses.u / 50, **columns
    ).fit(0.9 * fit.coef.to_numpy(), tol=1e-14)  # From afar, its inverse link leaves the domain.

    np.testing.assert_allclose(fit.coef, expected.params, atol=1e-6)
    np.testing.assert_allclose(fit.predict().estimate, expected.fittedvalues, rtol=1e-5)
    estimates = fit.summary().estimate
    dispersion = estimates.get("sigma", 1) ** 2 / estimates.get("shape", 1)
    errors = expected.bse * np.sqrt(dispersion / expected.scale)
    np.testing.assert_allclose(fit.summary().sd[:4], errors, rtol=1e-5)


def test_binomial_counts_are_their_bernoulli_rows(responses):
    rows = responses.loc[responses.index.repeat(responses.trials)]
    rows = rows.assign(event=rows.groupby(level=0).cumcount() < rows.hits)

    counted = bf.Model("hits ~ x + s(z, k=6)", responses, family="binomial", trials="trials").map()
    listed = bf.Model("event ~ x + s(z, k=6)", rows, family="bernoulli").map()

    np.testing.assert_allclose(counted.summary(), listed.summary(), rtol=1e-3)
    new = pd.DataFrame({"x": 0.0, "z": 0.5, "trials": [1, 200]})
    observation = counted.predict(new, kind="observation")
    np.testing.assert_allclose(observation.estimate, counted.predict(new).estimate * [1, 200])
    assert (observation.loc[0, ["lower", "upper"]] == [0, 1]).all()
    with pytest.raises(bf.BayesfoundError, match="no column 'trials'"):
        counted.predict(new[["x", "z"]], kind="observation")


def test_categorical_matches_statsmodels(responses):
    fit = flat("kind ~ x + z", responses, family="categorical")
    expected = sm.MNLogit(responses.kind, sm.add_constant(responses[["x", "z"]])).fit(disp=0)

    assert list(fit.coef.index[:4]) == ["Intercept[q]", "x[q]", "z[q]", "Intercept[r]"]
    np.testing.assert_allclose(fit.coef, np.ravel(expected.params, "F"), atol=1e-7)
    np.testing.assert_allclose(fit.summary().sd, np.ravel(expected.bse, "F"), rtol=1e-6)
    assert list(fit.predict().estimate.columns) == ["p", "q", "r"]
    np.testing.assert_allclose(fit.predict().estimate, expected.predict(), atol=1e-7)


def test_categorical_predictions(responses):
    posterior = bf.Model("kind ~ x", responses, family="categorical").sample(seed=0)
    new = responses.head(3).assign(x=[-1, np.nan, 2])
    mean, draws = posterior.predict(new), posterior.predict_draws(new)

    assert draws.dims == ("chain", "draw", "row", "class")
    np.testing.assert_allclose(draws.mean(["chain", "draw"], skipna=False), mean.estimate)
    np.testing.assert_allclose(mean.estimate.sum(axis=1, skipna=False), [1, np.nan, 1])
    assert posterior.predict(new, kind="link").estimate.p[0] == 0
    np.testing.assert_allclose(posterior.predict(new, kind="observation").estimate, mean.estimate)
    labels = posterior.predict_draws(new, kind="observation")
    assert (labels[..., 2] == "q").mean() == pytest.approx(mean.estimate.q[2], abs=0.03)
    assert posterior.log_density(new)[0] == pytest.approx(np.log(mean.estimate[new.kind[0]][0]))


@pytest.mark.long
def test_shape_parameters_approach_maximum_likelihood(responses):
    """With many rows, integrating the coefficients out hardly matters."""
    many = pd.concat([responses] * 200)
    design = sm.add_constant(responses[["x"]])

    counts = flat("bursts ~ x", many, family="negative_binomial").summary().estimate
    *coef, alpha = sm.NegativeBinomial(responses.bursts, design).fit(disp=0, gtol=1e-9).params
    np.testing.assert_allclose(counts, [*coef, 1 / alpha], rtol=1e-3)

    shares = flat("share ~ x", many, family="beta").summary().estimate
    *coef, log_phi = BetaModel(responses.share, design).fit(disp=0).params
    np.testing.assert_allclose(shares, [*coef, np.exp(log_phi)], rtol=1e-3)

    nu, location, scale = stats.t.fit(responses.wild)
    outliers = flat("wild ~ 1", many, family="student_t").summary().estimate
    np.testing.assert_allclose(outliers, [location, scale, nu], rtol=5e-3)


def test_a_formula_for_sigma_gives_each_level_its_own_spread(responses):
    fit = flat(["y ~ 0 + f", "sigma ~ 0 + f"], responses)
    by_level, new = responses.groupby("f").y, {"f": ["a", "b", "c"]}

    np.testing.assert_allclose(fit.predict(new).estimate, by_level.mean(), atol=1e-7)
    np.testing.assert_allclose(fit.predict(new, parameter="sigma").estimate, by_level.std(ddof=0))
    assert list(fit.coef.index[2:4]) == ["f[c]", "sigma_f[a]"]


def test_each_formula_needs_only_its_own_columns(responses):
    model = bf.Model(["fanned ~ x", "sigma ~ z"], responses, priors={"sigma_z": 1.5})
    fit = model.map()

    assert fit.coef["sigma_z"] == 1.5
    assert len(fit.predict({"x": [0, 1]})) == len(fit.predict({"z": [0, 1]}, parameter="sigma"))
    assert list(model.design(parameter="sigma")) == ["sigma_Intercept", "sigma_z"]
    with pytest.raises(bf.BayesfoundError, match="no column 'z'"):
        fit.predict({"x": [0]}, kind="observation")
    with pytest.raises(bf.BayesfoundError, match="other parameters are 'sigma'"):
        bf.Model(["y ~ x", "nu ~ x"], responses)


def test_the_negative_binomial_becomes_the_poisson_without_losing_digits():
    counts, eta = np.array([0.0, 3, 1e6]), np.log([[2, 2, 1e6]])
    with runtime.computing(0):
        densities = FAMILIES["negative_binomial"]().at(eta, [1e22], 1.0).log_prob(counts)

    np.testing.assert_allclose(densities, stats.poisson.logpmf(counts, np.exp(eta[0])), atol=1e-7)


@pytest.mark.parametrize("theta", [1e-3, 0.7, 30.0, 1e4])
def test_the_negative_binomials_derivatives_in_theta_are_the_closed_forms(theta):
    y, mean = np.array([0.0, 1, 7, 900]), 3.0

    def density(value):
        return FAMILIES["negative_binomial"]().at(np.log([mean]), [value], 1.0).log_prob(y)

    with runtime.computing(0):
        slope, curvature = jax.jacfwd(density)(theta), jax.jacfwd(jax.jacfwd(density))(theta)

    total, gap = theta + mean, (mean - y) / (theta + mean)
    expected = special.digamma(theta + y) - special.digamma(theta) + np.log(theta / total) + gap
    np.testing.assert_allclose(slope, expected, rtol=1e-6)
    expected = special.polygamma(1, theta + y) - special.polygamma(1, theta) + mean / theta / total
    np.testing.assert_allclose(curvature, expected - gap / total, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "response"),
    [("poisson", "count"), ("gamma", "amount"), ("beta", "share"), ("student_t", "wild")],
)
def test_intervals_for_observations_are_quantiles_of_their_draws(responses, family, response):
    posterior = bf.Model(f"{response} ~ x", responses, family=family).sample(seed=0)
    new = responses.head(4)
    summary = posterior.predict(new, kind="observation", prob=0.8)
    draws = posterior.predict_draws(new, kind="observation").to_numpy().reshape(-1, 4)

    assert (abs(draws.mean(axis=0) - summary.estimate) < 0.07 * summary.sd).all()
    np.testing.assert_allclose(draws.std(axis=0), summary.sd, rtol=0.1)
    for end, level in ((summary.lower.to_numpy(), 0.1), (summary.upper.to_numpy(), 0.9)):
        assert ((draws < end).mean(axis=0) < level + 0.03).all()
        assert ((draws <= end).mean(axis=0) > level - 0.03).all()
    alone = posterior.predict(new.tail(1), kind="observation", prob=0.8)
    np.testing.assert_allclose(alone, summary.tail(1))


@pytest.mark.parametrize(("family", "response"), [("poisson", "count"), ("categorical", "kind")])
def test_leave_one_out_matches_refitting(responses, family, response):
    data, formula = responses.head(60), f"{response} ~ x + z"
    model = bf.Model(formula, data, family=family)
    refitted = [
        bf.Model(formula, data.drop(i), family=family).sample(seed=0).log_density(data.loc[[i]])[i]
        for i in range(6)
    ]

    np.testing.assert_allclose(model.sample(4000, seed=0).loo().elpd_i[:6], refitted, atol=0.04)
    np.testing.assert_allclose(model.map().loo().elpd_i[:6], refitted, atol=0.12)


@pytest.mark.parametrize(
    ("family", "value", "options"),
    [
        ("poisson", -1, {}),
        ("negative_binomial", 0.5, {}),
        ("bernoulli", 2, {}),
        ("binomial", 4, {"trials": "n"}),
        ("gamma", 0, {}),
        ("beta", 1, {}),
    ],
)
def test_a_response_outside_the_support_is_named_with_its_rows(family, value, options):
    sound = [0.2, 0.4, 0.7] if family in ("gamma", "beta") else [1, 0, 1]
    data = pd.DataFrame({"y": [*sound, value], "n": 3}, index=[10, 20, 30, 40])

    with pytest.raises(
        bf.BayesfoundError, match=f"row 40, as where it is {value:.1f}: the {family}"
    ):
        bf.Model("y ~ 1", data, family=family, **options)
    fit = bf.Model("y ~ 1", data.head(3), family=family, **options).map()
    with pytest.raises(bf.BayesfoundError, match=r"row 40|has the level"):
        fit.log_density(data)


@pytest.mark.parametrize(
    ("no", "yes", "options", "sign"),
    [
        (False, True, {}, 1),
        (0, 1, {}, 1),
        (-1, 1, {}, 1),
        ("no", "yes", {}, 1),
        ("well", "ill", {}, -1),
        ("well", "ill", {"event": "ill"}, 1),
        (1, 2, {"event": 2}, 1),
        (0, 1, {"event": "0"}, -1),
        (False, True, {"event": False}, -1),
    ],
)
def test_the_event_is_named_and_sets_the_sign(no, yes, options, sign):
    data = {"x": [0] * 4 + [1] * 4, "y": [no, no, no, yes, no, yes, yes, yes]}
    model = bf.Model("y ~ x", data, family="bernoulli", priors="flat", **options)

    assert model.map().coef["x"] == pytest.approx(sign * np.log(9))
    assert f"the event is y = {yes if sign > 0 else no}" in repr(model)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"family": "bernoulli"}, list("aabbc"), "row 4.*'c'.*categorical"),
        ({}, list("aabba"), "for labels use family='bernoulli'"),
        ({"family": "bernoulli"}, list("aaaaa"), "other outcome is unknown"),
        ({"family": "bernoulli", "event": "z"}, list("aabba"), "Use 'a' or 'b'"),
        ({"family": "binomial"}, [0, 1, 2, 3, 1], "trials="),
        ({"family": "binomial", "trials": "x"}, [0, 0, 0, 0, 0], "not whole numbers"),
        ({"family": "poisson", "trials": "x"}, [0, 1, 2, 3, 1], "takes no trials"),
        ({"family": "poisson", "link": "logit"}, [0, 1, 2, 3, 1], "Use 'log'"),
        ({"family": "poison"}, [0, 1, 2, 3, 1], "Did you mean 'poisson'"),
        ({"family": "categorical"}, list("aaaaa"), "2 to 50 classes"),
    ],
)
def test_mistakes_are_named(options, y, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model("y ~ 1", {"x": np.linspace(1, 2, 5), "y": y}, **options)


def test_new_rows_use_their_own_offsets():
    data = {"e": [1, 2, 3, 4], "y": [2, 4, 6, 8]}
    fit = flat("y ~ 1 + offset(log(e))", data, family="poisson")

    np.testing.assert_allclose(fit.predict({"e": [10, 100, 5, 1]}).estimate, [20, 200, 10, 2])


def test_frequency_weights_give_the_posterior_of_the_repeated_rows(responses):
    formula, repeated = (
        "count ~ x + f + (1|g)",
        responses.loc[responses.index.repeat(responses.trials)],
    )

    weighted = bf.Model(formula, responses, family="poisson", freq_weights="trials")
    listed = bf.Model(formula, repeated, family="poisson")

    np.testing.assert_allclose(weighted.map().summary(), listed.map().summary(), rtol=1e-3)
    assert weighted.map().loo().elpd == pytest.approx(listed.map().loo().elpd)


def test_separation():
    data = {"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1]}
    improper = bf.Model("y ~ x", data, family="bernoulli", priors="flat")
    model = bf.Model("y ~ x", data, family="bernoulli")

    for method in (improper.map, improper.sample):
        with pytest.raises(bf.BayesfoundError, match=r"separation.*'x'.*default priors"):
            method()
    for fit in (model.map(), model.sample(seed=0)):
        assert 0.5 < fit.coef["x"] < 3
        predicted = fit.predict({"x": [-1e4, 1e4]})
        assert ((predicted >= 0) & (predicted <= 1)).all(axis=None)
        np.testing.assert_allclose(predicted.estimate, [0, 1], atol=0.02)


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [("event", "bernoulli", "probit"), ("count", "poisson", None), ("event", "categorical", None)],
)
def test_a_level_with_only_zeros(responses, response, family, link):
    data = responses.assign(f=responses.f.mask(responses.index < 2, "rare"))
    data.loc[:1, response] = 0
    options = {"family": family, "link": link}

    with pytest.raises(bf.BayesfoundError, match=r"separation.*f\[T.rare\]"):
        flat(f"{response} ~ x + f", data, **options)
    prior = bf.Model(f"{response} ~ x + f", data, **options).sample_prior(seed=0)
    np.testing.assert_allclose(prior.summary().sd[2:], 2.5, rtol=0.05)


def test_flat_priors_leave_shape_parameters_proper_only_for_sampling(responses):
    data = responses.assign(count=np.random.default_rng(0).binomial(10, 0.5, len(responses)))
    model = bf.Model("count ~ x", data, family="negative_binomial", priors="flat")

    assert model.map().summary().estimate["theta"] > 1e5
    np.testing.assert_allclose(
        model.map().coef, flat("count ~ x", data, family="poisson").coef, 1e-4
    )
    assert model.sample(seed=0).summary().lower["theta"] > 10


def test_a_heavy_tail_does_not_swallow_the_quantiles(responses):
    prior = bf.Model("count ~ (1|g)", responses, family="poisson").sample_prior(seed=0)

    expected = prior.predict_draws().quantile([0.025, 0.975], ["chain", "draw"]).T
    np.testing.assert_allclose(prior.predict()[["lower", "upper"]], expected)


def test_separation_by_a_penalised_term_has_no_mode_under_flat_priors(responses):
    with pytest.raises(bf.BayesfoundError, match=r"separation: 1\|g"):
        flat("I(g > 4) ~ (1|g)", responses, family="bernoulli")


def test_the_program_does_not_make_up_counts_for_incomplete_rows(responses):
    model = bf.Model("count ~ x", responses, family="poisson")

    with pytest.raises(bf.BayesfoundError, match="missing in row 1"):
        handlers.seed(model.program, 0)({"x": [0, None]})
