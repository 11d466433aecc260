"""rbf(), gp() and nn(), and the support vector machine."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import assert_same_distribution, ess, flat
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import bayesfound as bf


def cloud(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    truth = np.sin(2 * x[:, 0]) + np.square(x[:, 1:]).sum(axis=1) / columns
    table = pd.DataFrame(x).add_prefix("x")
    noise = rng.normal(size=rows)
    return x, table.assign(truth=truth, y=truth + 0.3 * noise, c=(truth + noise / 2 > 0.4) * 1)


@pytest.mark.parametrize(("rows", "columns", "width"), [(60, 1, 0.5), (300, 2, 1.0), (150, 6, 2.0)])
def test_a_process_is_kernel_ridge_with_the_exact_variance(rows, columns, width):
    (x, table), (z, new) = cloud(rows, columns), cloud(80, columns, 1)
    z[0], new.iloc[0, :columns] = 40, 40

    fit = bf.Model(f"y ~ 0 + gp('x*', width={width}, lam=0.1)", table).map()

    ours = fit.predict(new)
    ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / width**2).fit(x, table.y)
    np.testing.assert_allclose(ours.estimate, ridge.predict(z), atol=1e-6)
    process = GaussianProcessRegressor(kernels.RBF(width), alpha=0.1, optimizer=None)
    amplitude = fit.summary().estimate["sigma"] / 0.1**0.5
    sd = amplitude * process.fit(x, table.y).predict(z, return_std=True)[1]
    np.testing.assert_allclose(ours.sd, sd, rtol=1e-5)


def test_a_learned_width_maximises_the_marginal_likelihood():
    x, table = cloud(120, 1)
    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    variance, width, noise = np.exp(GaussianProcessRegressor(kernel).fit(x, table.y).kernel_.theta)

    ours = flat("y ~ 0 + gp(x0)", table).summary().estimate

    np.testing.assert_allclose(ours, [noise**0.5, variance**0.5, width], rtol=3e-3)


def test_many_rows_get_a_low_rank_that_is_close():
    (x, table), (z, new) = cloud(3300, 3), cloud(100, 3, 1)

    model = bf.Model("y ~ 0 + gp('x*', width=1.5, lam=0.1)", table)

    assert "500 centres" in str(model)
    exact = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / 1.5**2).fit(x, table.y).predict(z)
    np.testing.assert_allclose(model.map().predict(new).estimate, exact, atol=0.01)


def test_radial_basis_functions_are_ridge_regression_on_gaussians(wave):
    model = bf.Model("y ~ rbf(x, k='all', width=0.1, lam=0.5)", wave, priors="flat")

    columns = np.exp(-(np.subtract.outer(wave.x.values, wave.x.values) ** 2) / (2 * 0.1**2))
    np.testing.assert_allclose(model.design().iloc[:, 1:], columns, atol=1e-12)
    expected = Ridge(alpha=0.5).fit(columns, wave.y).predict(columns)
    np.testing.assert_allclose(model.map().predict().estimate, expected, atol=1e-9)


@pytest.mark.parametrize("term", ["gp", "rbf", "nn"])
def test_units_and_row_order_change_nothing(term):
    table = cloud(80, 2)[1]
    moved = table.assign(x0=1e4 * table.x0 + 1e7, x1=table.x1 / 50, y=300 * table.y - 7)
    formula = f"y ~ {term}(x0, x1{', hidden=3, lam=0.01' * (term == 'nn')})"

    first, second = (bf.Model(formula, t).map().predict() for t in (table, moved.iloc[::-1]))

    np.testing.assert_allclose((second.estimate.sort_index() + 7) / 300, first.estimate, atol=2e-3)


def test_the_posterior_of_a_width_matches_quadrature():
    (x, table), at = cloud(25, 1), np.array([0.3, 3.5])
    spread, typical = table.y.std(), 0.8 * x.std()
    both = np.append(x, at)
    log_widths = np.log(typical) + np.linspace(-4, 4, 65)
    log_tau, log_sigma = np.meshgrid(np.linspace(-5, 3.5, 60), np.linspace(-3.5, 1, 60))
    prior = sum(
        np.log(2) + stats.t.logpdf(np.exp(v), 3, scale=2.5 * spread) + v
        for v in (log_tau, log_sigma)
    )
    densities, means, squares = [], [], []
    for log_width in log_widths:
        kernel = np.exp(-(np.subtract.outer(both, both) ** 2) / 2 / np.exp(2 * log_width))
        values, vectors = np.linalg.eigh(kernel[:25, :25])
        signal, scores = np.exp(2 * log_tau)[..., None], table.y.values @ vectors
        variances, cross = (
            signal * values + np.exp(2 * log_sigma)[..., None],
            kernel[25:, :25] @ vectors,
        )
        own = stats.norm.logpdf(scores, 0, np.sqrt(variances)).sum(axis=2) + prior
        densities.append(own + stats.norm.logpdf(log_width, np.log(typical)))
        means.append(signal * (scores / variances) @ cross.T)
        squares.append(means[-1] ** 2 + signal - signal**2 / variances @ cross.T**2)
    weights = special.softmax(densities)
    mean, square = (np.tensordot(weights, each, 3) for each in (means, squares))

    posterior = bf.Model("y ~ 0 + gp(x0)", table).sample(seed=0)

    ours, sd = posterior.predict({"x0": at}), np.sqrt(square - mean**2)
    assert (np.abs(ours.estimate - mean) < 0.07 * sd).all()
    np.testing.assert_allclose(ours.sd, sd, rtol=0.07)
    drawn, shares = np.log(posterior.samples()["width[gp(x0)]"]), weights.sum(axis=(1, 2))
    assert drawn.mean() == pytest.approx(shares @ log_widths, abs=0.02)
    assert drawn.var() == pytest.approx(np.cov(log_widths, aweights=shares, ddof=0), rel=0.1)
    exact = special.logsumexp(densities) + np.log(8 / 64 * 8.5 / 59 * 4.5 / 59)
    assert posterior.log_evidence() == pytest.approx(exact, abs=0.03)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:These draws cannot be trusted")
@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x1 + gp(x0, k=8)", "gaussian"), ("c ~ rbf(x0, k=6)", "bernoulli")]
)
def test_a_learned_width_agrees_with_nuts(formula, family):
    table = cloud(50, 2)[1]
    model = bf.Model(formula, table, family=family)

    fits = model.sample(seed=0), model.sample(400, seed=0, engine="nuts", warmup=400)

    assert fits[0].engine != "nuts"
    assert not fits[0].problems
    ours, theirs = (fit.predict_draws(table.head(3), kind="link").to_numpy() for fit in fits)
    for row in range(3):
        assert_same_distribution(ours[..., row], theirs[..., row])
    site = next(name for name in fits[0].samples() if name.startswith("width"))
    ours, theirs = (np.log(fit.samples(group_by_chain=True)[site]) for fit in fits)
    assert abs(ours.mean() - theirs.mean()) < 4.5 * theirs.std() / ess(theirs) ** 0.5 + 0.03


@pytest.mark.long
@pytest.mark.parametrize("term", ["gp(x0)", "nn(x0, hidden=2)"])
def test_the_program_runs_in_float32(term):
    table = cloud(40, 1)[1]
    model = bf.Model(f"y ~ {term}", table)
    mcmc = MCMC(
        NUTS(model.program, max_tree_depth=7), num_warmup=200, num_samples=100, progress_bar=False
    )

    mcmc.run(jax.random.key(0))

    means = Predictive(model.program, mcmc.get_samples())(jax.random.key(1), table)["mean"]
    assert np.abs(means.mean(axis=0) - table.truth.values).mean() < 0.3


def test_a_posterior_s_sites_give_its_predictions():
    table = cloud(40, 2)[1]
    model = bf.Model("y ~ x1 + gp(x0)", table)
    posterior = model.sample(seed=0)

    with jax.enable_x64(True):
        some = {name: values[:20] for name, values in posterior.samples().items()}
        means = np.asarray(Predictive(model.program, some)(jax.random.key(0), table)["mean"])

    np.testing.assert_allclose(means, posterior.predict_draws()[0, :20], atol=1e-5)
    assert posterior.edf["gp(x0)"] == pytest.approx(model.map().edf["gp(x0)"], abs=1.5)
    assert posterior.plot().axes[1].get_title() == "gp(x0)"
    assert posterior.predict(table[["x1"]], exclude="gp").estimate.corr(table.x1) ** 2 > 0.999


def test_a_wiggly_truth_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x = rng.random(150)

    fit = bf.Model(
        "y ~ gp(x)", {"x": x, "y": 3 * x + np.sin(60 * x) + rng.normal(0, 0.3, 150)}
    ).map()

    assert fit.summary().estimate["sigma"] == pytest.approx(0.3, abs=0.06)


@pytest.mark.long
def test_a_width_keeps_to_its_own_prior():
    (x, table), grid = cloud(20, 1), np.linspace(0.2, 0.3, 101)
    priors = {"width[gp(x0)]": dist.Uniform(0.2, 0.3), "gp(x0)": 1.0, "sigma": 0.3}
    covariances = (kernels.RBF(width)(x) + 0.09 * np.eye(20) for width in grid)
    shares = special.softmax(
        [stats.multivariate_normal(cov=c).logpdf(table.y) for c in covariances]
    )
    model = bf.Model("y ~ 0 + gp(x0)", table, priors=priors)

    ours = model.sample(seed=0, warmup=300).summary().loc["width[gp(x0)]"]

    assert model.map().summary().estimate["width[gp(x0)]"] == pytest.approx(0.3, abs=0.01)
    assert ours.estimate == pytest.approx(shares @ grid, abs=0.003)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Some rows are exact copies")
@pytest.mark.parametrize("columns", ["x0", "x0, x1"])
@pytest.mark.parametrize("change", ["weights", "copies", "outlier"])
def test_copies_and_outliers_do_not_derail_a_width(change, columns):
    table, new = cloud(60, 2)[1].assign(n=1), cloud(200, 2, 1)[1]
    formula = f"y ~ gp({columns})"
    changed = {
        "weights": table.assign(n=1 + np.arange(60) % 3),
        "copies": pd.concat([table, table.head(5)]),
        "outlier": table.assign(x0=np.append(999_999, table.x0[1:])),
    }[change]

    plain, ours = (bf.Model(formula, t, freq_weights="n").map() for t in (table, changed))

    assert bf.risk(ours, new) < 1.6 * bf.risk(plain, new)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:These draws cannot be trusted")
def test_a_width_with_no_mode_is_left_to_nuts(monkeypatch, wave):
    model = bf.Model("y ~ rbf(x, k=4)", wave)
    monkeypatch.setattr("bayesfound.inference.samplers.lattice.height", lambda linear: -np.inf)

    assert model.sample(25, 1, seed=0, warmup=25).engine == "nuts"


def test_a_network_keeps_to_its_own_prior(wave):
    fit = bf.Model("y ~ nn(x, hidden=3)", wave, priors={"nn": dist.Uniform(8, 9)}).map()

    assert 8 <= fit.summary().estimate["tau[nn(x)]"] <= 9


def test_a_network_s_mode_minimises_the_decayed_squares():
    x, table = cloud(100, 1)
    u, y = (x[:, 0] - x.mean()) / x.std(), table.y.to_numpy()

    def network(p):
        return p[0] + special.expit(p[1:4][None] + np.outer(u, p[4:7])) @ p[7:]

    def residuals(p):
        return np.r_[y - network(p), 0.1 * y.std(ddof=1) * p[1:7], 0.1 * p[7:]]

    starts = np.random.default_rng(0).normal(0, 2, (8, 10))
    best = min((optimize.least_squares(residuals, p) for p in starts), key=lambda fit: fit.cost)

    fit = flat("y ~ nn(x0, hidden=3, lam=0.01)", table)

    np.testing.assert_allclose(fit.predict().estimate, network(best.x), atol=2e-3)
    assert 3 < fit.edf.sum() < 10


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("c", "bernoulli")])
def test_a_network_chooses_its_decay(response, family):
    table, new = cloud(300, 2)[1], cloud(1000, 2, 1)[1]

    fit, line = (
        bf.Model(f"{response} ~ {terms}", table, family=family).map()
        for terms in ("nn(x0, x1)", "x0 + x1")
    )

    assert fit.lam["nn(x0, x1)"] > 0
    assert bf.risk(fit, new) < 0.6 * bf.risk(line, new)


@pytest.mark.long
def test_a_network_converges_in_its_predictions_though_not_in_its_weights(wave):
    posterior = bf.Model(
        "y ~ nn(x, hidden=2)", wave.assign(y=np.tanh(8 * wave.x - 4) + wave.y / 4)
    ).sample(seed=0)

    weights = posterior.to_arviz().posterior["basis"].mean("draw")
    assert float(weights.std("chain").max()) > 0.3
    assert posterior.engine == "nuts"
    assert not posterior.problems
    assert posterior.predict().estimate.corr(np.tanh(8 * wave.x - 4)) > 0.98
    with pytest.raises(bf.BayesfoundError, match="no evidence"):
        posterior.log_evidence()


@pytest.mark.parametrize(
    ("rows", "columns", "width", "cost"),
    [(40, 1, 0.5, 0.05), (700, 2, 1.0, 10), (500, 3, 0.7, 300), (600, 8, 3.0, 2)],
)
def test_the_hinge_with_a_process_is_the_support_vector_machine(rows, columns, width, cost):
    (x, table), (z, new) = cloud(rows, columns), cloud(200, columns, 1)
    weights = np.random.default_rng(0).integers(1, 4, rows)
    theirs = SVC(C=cost, gamma=0.5 / width**2, tol=1e-8).fit(x, table.c, weights)
    formula = f"c ~ gp('x*', width={width}, lam={1 / cost})"

    fit = flat(formula, table.assign(n=weights), family="hinge", freq_weights="n")

    np.testing.assert_allclose(fit.predict(new).estimate, theirs.decision_function(z), atol=2e-3)
    np.testing.assert_array_equal(fit.decide(new, loss="zero_one").decision, theirs.predict(z))
    assert fit.coef["Intercept"] == pytest.approx(theirs.intercept_[0], abs=2e-3)


@pytest.mark.parametrize(
    ("start", "priors"),
    [
        ("", None),
        ("0 +", None),
        ("offset(x0) +", {"Intercept": dist.Normal(1, 0.1)}),
        ("", {"Intercept": 0.5}),
    ],
)
def test_the_dual_and_the_primal_solver_agree(start, priors):
    table = cloud(80, 2)[1]

    dual, primal = (
        bf.Model(
            f"c ~ {start} gp(x0, x1, width=1, lam=0.5{k})", table, family="hinge", priors=priors
        ).map()
        for k in ("", ", k=80")
    )

    np.testing.assert_allclose(dual.predict().estimate, primal.predict().estimate, atol=1e-3)
    np.testing.assert_allclose(dual.held_out(), primal.held_out(), atol=2e-3)


def test_the_hinge_with_a_ridge_is_the_linear_machine():
    x, table = cloud(150, 3)

    fit = flat("c ~ ridge('x*', lam=2, standardize=False)", table, family="hinge")

    theirs = SVC(C=0.5, kernel="linear", tol=1e-9).fit(x, table.c)
    np.testing.assert_allclose(fit.coef, np.append(theirs.intercept_, theirs.coef_), atol=1e-4)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:These draws cannot be trusted")
def test_the_hinge_s_draws_agree_with_nuts_and_give_no_probabilities():
    table = cloud(60, 1)[1]
    model = bf.Model("c ~ gp(x0, width=1, lam=0.5)", table, family="hinge")

    posterior, theirs = model.sample(seed=0), model.sample(500, seed=0, engine="nuts", warmup=300)

    assert_same_distribution(
        *(f.predict_draws(table[:1])[..., 0].values for f in (posterior, theirs))
    )
    assert "log_likelihood" not in posterior.to_arviz()
    assert np.corrcoef(posterior.held_out(), model.map().held_out())[0, 1] > 0.9
    for call in (
        posterior.loo,
        posterior.log_density,
        posterior.log_evidence,
        lambda: posterior.predict(kind="observation"),
        lambda: posterior.decide(loss="squared"),
    ):
        with pytest.raises(bf.BayesfoundError, match="bernoulli"):
            call()


def test_a_machine_s_program_can_first_run_inside_a_trace():
    table = cloud(30, 1)[1]
    model = bf.Model("c ~ gp(x0, width=1, lam=1)", table, family="hinge")

    draws = jax.jit(lambda key: Predictive(model.program, num_samples=5)(key, table))(
        jax.random.key(0)
    )

    np.testing.assert_array_equal(draws["y"], draws["mean"] > 0)


def test_a_machine_learns_its_width_and_cost():
    table, new = cloud(200, 2)[1], cloud(2000, 2, 1)[1]

    fit = bf.Model("c ~ gp(x0, x1)", table, family="hinge").map()

    best = np.mean((new.truth > 0.4) != new.c)
    assert bf.risk(fit, new, "zero_one") < best + 0.04


def test_classes_share_a_width(responses):
    fit = bf.Model("kind ~ gp(x)", responses, family="categorical").map()

    assert [name for name in fit.summary().index if "width" in name] == ["width[gp(x)]"]
    np.testing.assert_allclose(fit.predict()["estimate"].sum(axis=1), 1)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("gp()", "must list columns"),
        ("gp(x, width=0)", "positive number"),
        ("gp(x, width=(1, 2))", "one for each"),
        ("gp(x, lam=0)", "cannot learn a width"),
        ("gp(I(0 * x))", "never vary"),
        ("rbf(x, k=41)", "40 distinct points"),
        ("nn(x, hidden=0)", "hidden"),
        ("nn(x, lam=0)", "weight decay"),
        ("nn(x) + lasso(I(x**2))", "convex"),
    ],
)
def test_bad_terms_are_refused(wave, term, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.Model(f"y ~ {term}", wave).map()
