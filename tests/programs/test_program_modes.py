"""`Program.map()` with smooths and hierarchies, against `Model` and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import bayesfound as bf

long = pytest.mark.long
TRUTHS = {
    "wave": lambda x, z: np.sin(6 * x),
    "ripple": lambda x, z: np.sin(40 * x),
    "line": lambda x, z: 2 * x,
    "flat": lambda x, z: 0 * x,
    "both": lambda x, z: np.sin(6 * x) + z,
    "bump": lambda x, z: np.sin(5 * x) * np.cos(3 * z),
}


def rows(truth, family, count=150):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.random((count, 2)), columns=["x", "z"])
    mean = TRUTHS[truth](table.x, table.z)
    if family == "gaussian":
        return table.assign(y=3 + mean + rng.normal(0, 0.5, count))
    return table.assign(y=(2 * mean + rng.logistic(size=count) > 0.5) * 1)


def additive(terms, table, family, **options):
    smooths = [bf.Smooth(term, table) for term in terms]
    scale = table.y.std() if family == "gaussian" else 1

    def program(y):
        curves = (own.sample(f"f{i}", scale=scale, **options) for i, own in enumerate(smooths))
        eta = numpyro.deterministic(
            "eta", numpyro.sample("level", dist.Normal(0, 10)) + sum(curves)
        )
        if family == "gaussian":
            numpyro.sample(
                "y", dist.Normal(eta, numpyro.sample("sigma", dist.HalfNormal(3))), obs=y
            )
        else:
            numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)

    return bf.Program(program, table.y.to_numpy())


def assert_same_fit(mode, expected):
    ours, theirs = mode.predict(site="eta"), expected.predict(kind="link")
    assert ((ours["estimate"] - theirs["estimate"]).abs() < 0.15 * theirs["sd"]).all()
    np.testing.assert_allclose(ours["sd"], theirs["sd"], rtol=0.06)
    if "sigma" in mode.values:
        sigma = expected.summary().loc["sigma", "estimate"]
        assert mode.values["sigma"] == pytest.approx(sigma, rel=0.005)
    assert not mode.collapsed


@pytest.mark.parametrize(
    ("truth", "terms", "family"),
    [
        ("wave", ["s(x, k=20)"], "gaussian"),
        pytest.param("both", ["s(x, k=20)", "s(z)"], "gaussian", marks=long),
        pytest.param("wave", ["s(x, k=20)"], "bernoulli", marks=long),
        pytest.param("flat", ["s(x, k=20)"], "gaussian", marks=long),
        pytest.param("line", ["s(x, k=20)"], "gaussian", marks=long),
        pytest.param("ripple", ["s(x, k=30)"], "gaussian", marks=long),
        pytest.param("bump", ["te(x, z)"], "gaussian", marks=long),
        pytest.param("flat", ["s(x, k=20)"], "bernoulli", marks=long),
        pytest.param("wave", ["s(x, lam=0.01)"], "bernoulli", marks=long),
    ],
)
def test_a_smooths_mode_is_the_formulas(truth, terms, family):
    table = rows(truth, family)

    mode = additive(terms, table, family).map()

    assert_same_fit(mode, bf.Model(f"y ~ {' + '.join(terms)}", table, family=family).map())


@long
@pytest.mark.parametrize("tau", [0.5, dist.Exponential(2.0)], ids=["value", "prior"])
def test_a_smooth_with_its_own_tau_is_the_formulas(tau):
    table = rows("wave", "gaussian")

    mode = additive(["s(x, k=20)"], table, "gaussian", tau=tau).map()

    assert_same_fit(mode, bf.Model("y ~ s(x, k=20)", table, priors={"s(x)": tau}).map())


@long
def test_the_data_overrule_a_scale_that_is_far_too_small():
    table = rows("wave", "gaussian").assign(y=lambda own: 1e4 * own.y)
    smooth = bf.Smooth("s(x, k=20)", table)

    def dollars():
        eta = numpyro.sample("level", dist.Normal(0, 1e5)) + smooth.sample("f")
        noise = dist.Normal(numpyro.deterministic("eta", eta), 5e3)
        numpyro.sample("y", noise, obs=table.y.to_numpy())

    ours = bf.Program(dollars).map().predict(site="eta")

    theirs = bf.Model("y ~ s(x, k=20)", table, priors={"sigma": 5e3}).map().predict()
    assert ((ours["estimate"] - theirs["estimate"]).abs() < theirs["sd"]).all()


@jax.numpy_rank_promotion("allow")  # NumPyro's own sampler needs it here.
@pytest.mark.parametrize(
    "way", ["standardised", *(pytest.param(way, marks=long) for way in ("centred", "logged"))]
)
def test_a_hierarchys_mode_is_the_analysis_of_variance(way):
    rng = np.random.default_rng(2)
    y = 10 + rng.normal(0, 1, 12) + rng.normal(0, 1.5, (5, 12))
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())

    def groups():
        mu, sigma = numpyro.sample("mu", dist.Normal(0, 1e3)), numpyro.sample("sigma", flat)
        if way == "logged":
            log_tau = numpyro.sample("log_tau", dist.ImproperUniform(dist.constraints.real, (), ()))
            tau = numpyro.deterministic("tau", jnp.exp(log_tau))
        else:
            tau = numpyro.sample("tau", flat)
        with numpyro.plate("group", 12):
            if way == "centred":
                means = numpyro.sample("means", dist.Normal(mu, tau))
            else:
                means = numpyro.deterministic(
                    "means", mu + tau * numpyro.sample("z", dist.Normal())
                )
        numpyro.sample("y", dist.Normal(means, sigma), obs=y)

    found = bf.Program(groups).map().summary()

    within, between = y.var(axis=0, ddof=1).mean(), y.mean(axis=0).var(ddof=1)
    shrunk = y.mean() + (1 - within / 5 / between) * (y[:, 0].mean() - y.mean())
    np.testing.assert_allclose(
        found.loc[["sigma", "tau", "means[0]"], "estimate"],
        [within**0.5, (between - within / 5) ** 0.5, shrunk],
        rtol=1e-3,
    )
    if way != "logged":
        assert found.loc["tau", "lower"] < 0.8 * found.loc["tau", "estimate"]


@long
def test_a_smooths_scale_is_not_guessed_under_a_density_with_corners():
    table = rows("wave", "gaussian")
    smooth = bf.Smooth("s(x)", table)

    def median():
        numpyro.sample("y", dist.Laplace(3 + smooth.sample("f"), 0.4), obs=table.y.to_numpy())

    with pytest.raises(bf.BayesfoundError, match="corner"):
        bf.Program(median).map()


def test_a_smooth_by_a_factor_keeps_each_level_s_mean():
    table = rows("wave", "gaussian").assign(f=["a", "b"] * 75)
    table["y"] += 5 * (table.f == "b")

    fit = additive(["s(x, by=f)"], table, "gaussian").map()

    curve = fit.effect("f0").estimate.groupby("f").mean()
    assert curve["b"] - curve["a"] == pytest.approx(5, abs=0.3)
    assert "s(x):f" in repr(bf.Smooth("s(x, by=f)", table))
