"""The engines against the program, and against closed forms."""

import re

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_same_distribution, flat, long_except, program_density
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import stats

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.samplers import plans
from bayesfound.inference.unconstrained import UnconstrainedSpace

MODELS = {
    "linear": ("y ~ x * f", {}),
    "no intercept": ("y ~ 0 + f + ridge(a, b)", {}),
    "smooths": ("y ~ s(x, k=6) + s(z, k=6, period=(0, 1)) + offset(b)", {}),
    "by": ("y ~ g + s(z, k=5, by=g) + s(x, k=4, by=a)", {"var_weights": "w"}),
    "lam": ("y ~ s(z, k=6, lam=0.01) + ridge(a, b, lam=3)", {"freq_weights": "count"}),
    "flat": ("y ~ x + s(z, k=6)", {"priors": {"sigma": "jeffreys", "*": "flat"}}),
    "tensor": ("y ~ te(x, z, k=(3, 4)) + ti(a, b, k=3, lam=(1, None))", {}),
    "groups": ("y ~ x + (1 + x||f) + (1|count) + (1|g:flag)", {"var_weights": "w"}),
    "slopes": ("y ~ x + (1 + x + z|f:g) + (1 + a|count)", {"priors": {"x": dist.Normal(1, 1)}}),
    "given": (
        "y ~ x + f + b + s(z, k=6) + ridge(a, w)",
        {
            "priors": {
                "Intercept": dist.Normal(8, 2),
                "x": dist.Normal(1, 0.1),
                "b": "flat",
                "sigma": dist.LogNormal(0, 1),
                "s(z)": dist.Normal(0, 2),
                "ridge": 0.5,
            }
        },
    ),
}


@pytest.mark.parametrize("case", long_except(["by", "tensor", "slopes", "given"], MODELS))
def test_the_engine_targets_the_programs_density(mixed, case):
    formula, options = MODELS[case]
    model, rng = bf.Model(formula, mixed, **options), np.random.default_rng(0)
    gaps = []
    with runtime.computing(0):
        target = gaussian_marginal(UnconstrainedSpace(model._model, sampling=True))
        for _ in range(4):
            theta = rng.normal(-0.5, 0.7, (1, len(target.space)))
            # The draws are linear in the noise, so these show its whole distribution.
            noise = np.eye(model._model.latent.size + 1, model._model.latent.size, -1)
            density, _, latent = target.evaluate(np.repeat(theta, len(noise), axis=0), noise)
            root, z = latent[1:] - latent[0], rng.normal(0, 2, model._model.latent.size)
            engine = density[0] - z @ z / 2 - np.linalg.slogdet(root)[1]
            gaps.append(engine - program_density(model, theta[0], latent[0] + z @ root))
    assert np.ptp(gaps) < 1e-7


@pytest.mark.parametrize("case", ["smooths", "lam", "given", "tensor", "groups", "slopes"])
def test_derivatives_match_differences(mixed, case):
    formula, options = MODELS[case]
    with runtime.computing(0):
        target = gaussian_marginal(
            UnconstrainedSpace(bf.Model(formula, mixed, **options)._model, sampling=True)
        )
        theta = np.linspace(-1, 0, len(target.space))
        here, error = target.expand(theta), 1e-3 if case == "slopes" else 1e-5
        for axis, step in enumerate(1e-5 * np.eye(len(theta))):
            up, down = (target.expand(theta + sign * step) for sign in (1, -1))
            assert (up.value - down.value) / 2e-5 == pytest.approx(here.gradient[axis], rel=1e-6)
            curvature = (up.gradient - down.gradient) / 2e-5
            np.testing.assert_allclose(curvature, here.hessian[axis], rtol=error, atol=error)


@pytest.mark.long
@pytest.mark.parametrize("case", ["by", "lam", "flat", "given"])
def test_numpyros_own_nuts_agrees_in_default_precision(mixed, case):
    formula, options = MODELS[case]
    model = bf.Model(formula, mixed, **options)
    ours = model.sample(seed=0).samples(group_by_chain=True)

    mcmc = MCMC(
        NUTS(model.program, target_accept_prob=0.9),
        num_warmup=700,
        num_samples=4000,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    theirs = jax.device_get(mcmc.get_samples(group_by_chain=True))

    assert theirs.keys() == ours.keys()
    assert theirs["sigma"].dtype == np.float32
    for name in ours:
        a, b = (np.atleast_3d(values[name]) for values in (ours, theirs))
        for j in range(a.shape[-1] if np.ptp(a) else 0):
            assert_same_distribution(a[..., j], b[..., j])


@pytest.mark.long
def test_the_program_survives_float32_with_large_offsets_and_either_order_of_precision(wave):
    data = wave.assign(x=1.7e12 + 1e4 * wave.x, y=1e9 + wave.y)
    model = bf.Model("y ~ s(x, k=8)", data)
    ours = model.sample(seed=0).samples(group_by_chain=True)

    for x64 in (False, True, False):
        with jax.enable_x64(x64):
            mcmc = MCMC(NUTS(model.program), num_warmup=400, num_samples=1000, progress_bar=False)
            mcmc.run(jax.random.key(1))
            assert_same_distribution(ours["sigma"], np.asarray(mcmc.get_samples(True)["sigma"]))


def test_predictive_generates_for_new_rows(mixed):
    model = bf.Model("y ~ f + s(z, k=6)", mixed)
    posterior, new = model.sample(seed=0), mixed.head(3)

    generated = Predictive(model.program, posterior.samples())(jax.random.key(0), new)

    np.testing.assert_allclose(
        generated["mean"].mean(0), posterior.predict(new).estimate, rtol=1e-5
    )
    np.testing.assert_allclose(
        generated["y"].std(0), posterior.predict(new, kind="observation").sd, rtol=0.05
    )


@pytest.mark.parametrize("engine", ["auto", "nuts"])
def test_slope_matches_the_conjugate_posterior(line, engine):
    model = bf.Model("y ~ 0 + x", line, priors={"x": dist.Normal(0, 2), "sigma": 1.0})
    variance = 1 / (line.x @ line.x + 1 / 4)

    slope = model.sample(engine=engine, seed=0).summary().loc["x"]

    assert (
        abs(slope.estimate - variance * (line.x @ line.y)) < 4 * (variance / slope.ess_bulk) ** 0.5
    )
    assert slope.sd == pytest.approx(variance**0.5, rel=0.06)


def test_a_bounded_prior_goes_to_nuts_and_gives_the_truncated_normal(line):
    priors = {"x": dist.Uniform(0, 1.9), "sigma": 1.0, "Intercept": "flat"}
    posterior = bf.Model("y ~ x", line, priors=priors).sample(seed=0)
    exact = stats.truncnorm(-1.98 * 10**0.5, -0.08 * 10**0.5, 1.98, 10**-0.5)

    assert posterior.engine == "nuts"
    ours = posterior.samples(group_by_chain=True)["coef"][..., 1]
    assert_same_distribution(ours, exact.rvs((4, 5000), random_state=0))


def test_a_bounded_prior_on_sigma_is_respected(wave):
    model = bf.Model("y ~ x", wave, priors={"sigma": dist.Uniform(0.1, 0.42), "*": "flat"})
    squares = 38 * flat("y ~ x", wave).summary().loc["sigma", "estimate"] ** 2
    exact = np.sqrt(squares / np.random.default_rng(0).chisquare(37, 400_000))

    ours = model.sample(seed=0).samples(group_by_chain=True)["sigma"]
    assert_same_distribution(ours, exact[None, exact < 0.42])
    assert model.map().summary().loc["sigma", "estimate"] == pytest.approx(0.42)


def test_bad_mixing_falls_back_to_nuts(wave, monkeypatch):
    run = plans.run_collapsed

    def stuck(*arguments):
        draws = run(*arguments)
        draws.hyperparameters[0] = draws.hyperparameters[0, 0]
        return draws

    model = bf.Model("y ~ s(x, k=8)", wave)
    sound = model.sample(seed=0).samples(True)
    monkeypatch.setattr(plans, "run_collapsed", stuck)
    with pytest.warns(bf.BayesfoundWarning, match="mixed badly.*NUTS was used"):
        posterior = model.sample(seed=0)
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted.*chains disagree"):
        model.sample(seed=0, engine="collapsed")

    assert (posterior.engine, posterior.problems) == ("nuts", ())
    assert_same_distribution(sound["tau[s(x)]"], posterior.samples(True)["tau[s(x)]"])


@pytest.mark.parametrize(("draws", "chains"), [(30, 4), (1, 1), (200, 1)])
def test_a_short_run_says_that_it_cannot_be_trusted(wave, draws, chains):
    with pytest.warns(bf.BayesfoundWarning, match="too few effective draws"):
        posterior = bf.Model("y ~ s(x, k=8)", wave).sample(draws, chains, seed=0)

    assert posterior.engine == "collapsed"
    assert "cannot be trusted" in repr(posterior)


def test_the_seed_repeats_a_run(wave):
    model = bf.Model("y ~ s(x, k=8)", wave)
    first = model.sample()

    assert model.sample(seed=first.seed).summary().equals(first.summary())
    assert not model.sample(seed=first.seed + 1).summary().equals(first.summary())


def test_the_program_can_be_traced_before_any_fit(wave):
    def density(model):
        return log_density(handlers.seed(model.program, 0), (), {}, {})[0]

    first, second = (bf.Model("y ~ s(x, k=6)", wave) for _ in range(2))

    np.testing.assert_allclose(jax.jit(lambda: density(first))(), density(second), rtol=1e-3)


def test_another_number_of_rows_compiles_nothing(caplog):
    def fit(rows):
        x, z, noise = np.random.default_rng(rows).random((3, rows))
        data = {"x": x, "z": z, "y": np.sin(5 * x) + noise}
        model = bf.Model("y ~ s(x, k=9) + s(z, k=7)", data)
        model.map().predict()
        model.sample(seed=0).predict({"x": x[:40], "z": z[:40]}, kind="observation")
        data["y"] = np.random.default_rng(0).poisson(np.exp(3 + data["y"] - noise))
        model = bf.Model("y ~ s(x, k=9) + z", data, family="poisson")
        model.map().predict()
        model.sample(seed=0)

    jax.clear_caches()
    with jax.log_compiles():
        fit(300)
        assert "Compiling" in caplog.text
        caplog.clear()
        for rows in (77, 40_000):
            fit(rows)
    assert "Compiling" not in caplog.text


def test_another_formula_compiles_nothing(responses, caplog):
    def fit(terms):
        for response, family in (("y", "gaussian"), ("count", "poisson"), ("event", "bernoulli")):
            model = bf.Model(f"{response} ~ {terms}", responses, family=family)
            for own in (model.map(), model.sample(seed=0)):
                own.summary()
                own.predict()

    fit("x + s(z, k=4) + (1|h)")
    with jax.log_compiles():
        for terms in ("x * f", "s(z, k=7) + s(u)", "te(z, u, k=4) + v0", "x + s(z) + (1|g)"):
            fit(terms)
    assert "Compiling" not in caplog.text


def test_jax_settings_are_left_alone(wave):
    posterior = bf.Model("y ~ s(x, k=8)", wave).sample(seed=0)

    assert jax.numpy.zeros(1).dtype == np.float32
    assert all(type(v) is np.ndarray and v.dtype == float for v in posterior.samples().values())


def test_long_work_shows_a_bar_unless_asked_not_to(wave, monkeypatch, capsys):
    model = bf.Model("y ~ s(x, k=8)", wave)
    monkeypatch.setattr(runtime, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    model.sample(seed=0, progress=False)
    assert capsys.readouterr().err == ""
    model.sample(seed=0)
    assert "0%|" in capsys.readouterr().err


def test_nuts_compiles_once_for_data_of_one_shape(mixed, caplog):
    def slope(rows):
        model = bf.Model("y ~ x + (1|f)", rows, priors={"1|f": 0.3})
        return model.sample(2000, 2, seed=0, engine="nuts", warmup=300, target_accept=0.9).coef["x"]

    first = slope(mixed)
    with jax.log_compiles():
        second = slope(mixed.assign(y=-100 * mixed.y))

    assert "Compiling" not in caplog.text
    assert second == pytest.approx(-100 * first, rel=0.05)


def test_the_verdict_covers_the_summary(responses):
    posterior = bf.Model("count ~ x * f + (1|g)", responses, family="poisson").sample(seed=0)
    summary = posterior.summary()

    r_hat, ess = (float(x.replace(",", "")) for x in re.findall(r"\d[\d,.]*\d", posterior.verdict))
    assert r_hat >= round(summary.r_hat.max(), 3)
    assert ess <= round(summary[["ess_bulk", "ess_tail"]].min(axis=None))
