"""`Program` and `Smooth`, for users' own NumPyro programs."""

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import assert_same_distribution
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy import interpolate, stats

import bayesfound as bf

rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(40, 2)), rng.normal(size=(3, 2))
Y = X @ [1.0, -0.5] + rng.normal(0, 0.5, 40)
COVARIANCE = np.linalg.inv(X.T @ X / 0.25 + np.eye(2))
MEAN = COVARIANCE @ X.T @ Y / 0.25


def ridge(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", x @ beta), 0.5), obs=y)


def schools(sd, y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sd), obs=y)


def amounts(y):
    numpyro.sample("y", dist.Gamma(numpyro.sample("shape", dist.LogNormal()), 1.0), obs=y)


SCHOOLS = np.array([[15.0, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])


@pytest.fixture(scope="module")
def fits():
    program = bf.Program(ridge, X, y=Y)
    return program.map(), program.sample(seed=0, progress=False)


def test_a_conjugate_mode_is_exact(fits):
    summary = fits[0].summary()

    np.testing.assert_allclose(summary["estimate"], MEAN, atol=1e-9)
    np.testing.assert_allclose(summary["sd"], np.diag(COVARIANCE) ** 0.5, rtol=0.03)
    np.testing.assert_allclose(fits[0].predict(NEW, site="mu")["estimate"], NEW @ MEAN, atol=1e-9)


def test_a_conjugate_posterior_and_its_predictions(fits):
    post, exact = fits[1], rng.multivariate_normal(MEAN, COVARIANCE, (4, 1000))
    sd = np.sqrt(0.25 + np.einsum("ij,jk,ik->i", NEW, COVARIANCE, NEW))

    assert_same_distribution(post.samples(group_by_chain=True)["beta"][..., 0], exact[..., 0])
    np.testing.assert_allclose(post.predict(NEW).iloc[:, :2].T, [NEW @ MEAN, sd], atol=0.03)
    np.testing.assert_allclose(
        post.log_density(NEW, y=np.zeros(3)), stats.norm.logpdf(0, NEW @ MEAN, sd), atol=0.05
    )
    assert post.predict_draws(NEW).shape == (4, 1000, 3)
    assert post.predict(NEW).equals(post.predict(NEW))
    assert post.check()
    assert not jax.config.jax_enable_x64


def test_loo_is_arvizs(fits):
    tree = fits[1].to_arviz()

    assert fits[1].loo().elpd == pytest.approx(arviz_stats.loo(tree).elpd, abs=0.01)
    assert len(arviz_stats.compare({"mode": fits[0].loo(), "posterior": fits[1].loo()})) == 2
    assert tree["posterior"]["mu"].shape == (4, 1000, 40)


def test_the_mode_of_a_normal_posterior_is_enough(fits):
    found = bf.map_vs_mcmc(*fits, {"x": NEW, "y": np.zeros(3)})

    assert found.enough
    assert found.scores.loc["MCMC", "elpd"] == pytest.approx(
        fits[1].log_density(NEW, y=np.zeros(3)).sum()
    )


@pytest.mark.long
def test_a_funnel_collapses_and_diverges():
    program = bf.Program(schools, *SCHOOLS)

    with pytest.warns(bf.BayesfoundWarning, match="'tau' has collapsed"):
        mode = program.map()
    with pytest.warns(bf.BayesfoundWarning, match="diverged"):
        post = program.sample(500, seed=0, warmup=300, target_accept=0.7, progress=False)

    assert mode.collapsed == ("tau",)
    assert not post.check().table.loc["divergences", "passed"]


@pytest.mark.long
def test_a_run_that_diverges_is_repeated_with_smaller_steps():
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted"):
        post = bf.Program(schools, *SCHOOLS).sample(500, 2, seed=0, warmup=300, progress=False)

    assert post.to_arviz()["sample_stats"]["acceptance_rate"].median() > 0.98


def test_nuts_takes_its_usual_controls():
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted"):
        post = bf.Program(ridge, X, Y).sample(20, 2, seed=0, warmup=20, max_tree_depth=1)

    assert post.to_arviz()["sample_stats"]["n_steps"].max() == 1


def test_a_finished_run_is_taken_as_it_is():
    settings = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(ridge), num_warmup=300, num_samples=1000, **settings)
    mcmc.run(jax.random.key(0), X, y=Y)

    post = bf.Program.from_mcmc(mcmc)

    np.testing.assert_array_equal(post.samples()["beta"], mcmc.get_samples()["beta"])
    np.testing.assert_allclose(post.predict(NEW, site="mu")["estimate"], NEW @ MEAN, atol=0.02)


def test_programs_run_in_float64():
    def clock(t):
        numpyro.sample("t", dist.Normal(1.7e9 + numpyro.sample("lag", dist.Normal(0, 1e3))), obs=t)

    found = bf.Program(clock, 1.7e9 + np.array([1.0, 30])).map().values["lag"]

    assert found == pytest.approx(15.5, abs=1e-3)


def test_bad_programs_and_requests_are_named(fits):
    def coin():
        numpyro.sample("side", dist.Bernoulli(0.5))

    for call, message in [
        (lambda: bf.Program(coin), "'side' is discrete"),
        (lambda: bf.Program(lambda: None), "no parameter"),
        (lambda: bf.Program(ridge, X, pd.Series(Y)), "to_numpy"),
        (lambda: bf.Program(amounts, pd.Series(np.exp(Y))), "to_numpy"),
        (lambda: bf.map_vs_mcmc(bf.Program(ridge, X, 3 * Y).map(), fits[1]), "different data"),
        (lambda: fits[1].predict(NEW, site=np.arange(3)), "by position"),
        (lambda: bf.compare({"own": fits[1]}), "ArviZ"),
        (lambda: bf.Program(ridge, X, Y * np.nan).map(), "'y'"),
        (lambda: bf.Program(ridge, X, Y).sample(depth=3), "depth"),
        (lambda: bf.Program.from_mcmc(MCMC(NUTS(ridge), num_warmup=1, num_samples=1)), "run"),
        (lambda: fits[1].predict(NEW, site="nu"), "nu"),
        (lambda: fits[1].save("fit.nc"), "to_netcdf"),
        (lambda: bf.Smooth("x + s(z)", {"x": [1], "z": [1]}), "one s"),
        (lambda: bf.Smooth("s(t)", {"t": [1, 2, np.nan, 4, 5]}), "missing"),
    ]:
        with pytest.raises(bf.BayesfoundError, match=message):
            call()


def test_a_smooths_penalty_is_its_integrated_curvature(wave):
    t = 3 * wave["x"].to_numpy() ** 2
    smooth = bf.Smooth('s(t, k="all")', {"t": t})
    basis, penalty, y = smooth.basis(), smooth.penalty, wave["y"].to_numpy()

    beta = np.linalg.solve(basis.T @ basis + 0.01 * penalty, basis.T @ y)

    spline, new = interpolate.make_smoothing_spline(t, y, lam=0.01), np.array([0.4, 2.5])
    np.testing.assert_allclose(y.mean() + smooth.basis({"t": new}) @ beta, spline(new), atol=1e-7)


@pytest.mark.long
def test_a_smooth_in_a_program_is_the_formulas(wave):
    smooth = bf.Smooth("s(x, k=8)", wave)

    def program(rows, y=None):
        level = numpyro.sample("level", dist.Normal(0, 10))
        mean = numpyro.deterministic("mean", level + smooth.sample("f", rows, scale=wave.y.std()))
        numpyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    post = bf.Program(program, wave, wave["y"].to_numpy()).sample(seed=0, progress=False)

    model = bf.Model("y ~ s(x, k=8)", wave, priors={"sigma": 0.3}).sample(seed=0)
    new = {"x": np.array([0.25, 0.9, 1.2])}
    ours, theirs = post.predict_draws(new, site="mean"), model.predict_draws(new)
    for row in range(3):
        assert_same_distribution(ours[..., row].to_numpy(), theirs[..., row].to_numpy())
    assert_same_distribution(
        post.samples(group_by_chain=True)["f_tau"], model.samples(group_by_chain=True)["tau[s(x)]"]
    )
    for options in ({}, {"derivative": 1}):
        ours, theirs = post.effect("f", **options), model.effect("s(x)", **options)
        pd.testing.assert_index_equal(ours.index, theirs.index)
        assert ((ours["estimate"] - theirs["estimate"]).abs() < 0.15 * theirs["sd"]).all()
        np.testing.assert_allclose(ours["sd"], theirs["sd"], rtol=0.1)
    assert post.plot().axes[0].get_xlabel() == "x"
    assert post.predict(wave.iloc[[7, 3]]).index.tolist() == [7, 3]


def test_arguments_keep_their_order_and_are_copied():
    def by_name(columns, table):
        ridge(np.column_stack(list(columns.values())), table["y"].to_numpy())

    table = pd.DataFrame({"y": Y})
    program = bf.Program(by_name, {"z": X[:, 0], 1: X[:, 1]}, table)
    table["y"] = 0.0

    np.testing.assert_allclose(program.map().values["beta"], MEAN, atol=1e-9)


def test_a_modes_forecast_averages_over_fresh_draws():
    def ahead(steps=0):
        ridge(X, Y)
        shocks = numpyro.sample("shocks", dist.Normal().expand([steps])) if steps else 0
        numpyro.deterministic("future", 2 + shocks)

    found = bf.Program(ahead).map().predict(4, site="future")

    np.testing.assert_allclose(found[["estimate", "sd"]], [[2, 1]] * 4, atol=0.06)


@jax.numpy_rank_promotion("allow")  # NumPyro's own sampler needs it here.
@pytest.mark.parametrize("way", ["handler", "obs_mask"])
@pytest.mark.slow
def test_masked_rows_are_not_observations(way, tmp_path):
    seen = np.arange(40) < 30

    def gappy():
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
        noise, y = dist.Normal(X @ beta, 0.5), np.where(seen, Y, -999)
        with numpyro.plate("row", 40):
            if way == "handler":
                numpyro.sample("y", noise.mask(seen), obs=y)
            else:
                numpyro.sample("y", noise, obs=y, obs_mask=seen)

    post = bf.Program(gappy).sample(seed=0, progress=False)

    expected = bf.Program(ridge, X[:30], Y[:30]).map().loo()
    assert post.loo().n_data_points == 30
    assert post.loo().elpd == pytest.approx(expected.elpd, abs=0.3)
    assert post.check()
    assert "no problem" in post.report(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_likelihood_written_as_a_factor_has_a_report(tmp_path):
    def plain():
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("row", 40), numpyro.handlers.mask(mask=Y < 9):
            numpyro.factor("fit", -0.5 * (Y - mu) ** 2)

    post = bf.Program(plain).sample(seed=0, progress=False)

    assert "The MAP is enough" in post.report(tmp_path / "report.html").read_text("utf-8")


def test_what_will_not_be_learned_is_pointed_out():
    def stuck():
        ridge(X * numpyro.param("gain", 1.0), Y)

    with pytest.raises(bf.BayesfoundError, match="initial value"):
        bf.Program(stuck)
    fixed = numpyro.handlers.substitute(stuck, {"gain": 1.0})
    np.testing.assert_allclose(bf.Program(fixed).map().values["beta"], MEAN, atol=1e-9)
    with pytest.warns(bf.BayesfoundWarning, match="observes nothing"):
        bf.Program(ridge, X)


def test_a_reparameterised_site_stays_in_the_summary():
    program = numpyro.handlers.reparam(schools, {"theta": LocScaleReparam(0)})

    mode = bf.Program(program, SCHOOLS[0] / 5, SCHOOLS[1]).map()

    assert "theta[7]" in mode.summary().index
