"""Every family and term: the whitened engine against the program, and against NUTS on it."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_agrees_with_nuts, assert_same_distribution, long_except, program_density
from numpyro.infer import Predictive

import bayesfound as bf
from bayesfound.base import runtime
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.samplers import plans, sweeps
from bayesfound.inference.samplers.surrogate import Surrogate, go_round
from bayesfound.inference.samplers.whitened import build_problem
from bayesfound.inference.unconstrained import UnconstrainedSpace

SOME = "x + s(z, k=5) + (1|g)"
MODELS = {
    "bernoulli": (f"event ~ {SOME}", {"family": "bernoulli"}),
    "binomial": (f"hits ~ {SOME}", {"family": "binomial", "trials": "trials", "link": "cloglog"}),
    "categorical": ("kind ~ x + (1|h)", {"family": "categorical"}),
    "poisson": ("count ~ x + (1 + x|g)", {"family": "poisson", "var_weights": "w"}),
    "negative binomial": (f"bursts ~ {SOME}", {"family": "negative_binomial"}),
    "gamma": ("amount ~ x + s(z, k=5, lam=0.01)", {"family": "gamma", "var_weights": "w"}),
    "beta": ("share ~ x + ti(z, u, k=3, period=[(0, 1), None])", {"family": "beta"}),
    "student t": (f"wild ~ {SOME}", {"family": "student_t", "priors": {"x": dist.Normal(1, 0.2)}}),
    "laplace": ("wild ~ x + ridge('v*', lam=5)", {"family": "laplace", "freq_weights": "trials"}),
    "quantile": (f"wild ~ {SOME}", {"family": bf.Quantile(0.8, sandwich=False)}),
    "sigma": ([f"fanned ~ {SOME}", "sigma ~ s(z, k=4) + (1|g)"], {}),
    "series": ("count ~ x + ar1(trials, by=h) + (1|g)", {"family": "poisson"}),
    "lognormal": (["amount ~ x + (1|g)", "sigma ~ u"], {"family": "lognormal"}),
    "ordinal": ("trials ~ x + (1|g)", {"family": "ordinal"}),
    "zero-inflated": ([f"bursts ~ {SOME}", "zi ~ x"], {"family": "zero_inflated_poisson"}),
    "tweedie": ("bursts ~ x + (1|g)", {"family": "tweedie"}),
    "cox": ("Surv(amount, event) ~ x + (1|g)", {"family": "cox"}),
    "lasso": ("y ~ x + lasso('v*') + (1|g)", {}),
    "lasso with lam": ("y ~ lasso('v*', lam=10)", {}),
    "horseshoe": ("event ~ x + horseshoe('v*')", {"family": "bernoulli", "link": "probit"}),
}
COLLAPSED = {
    "two series": ("amount ~ x + ar1(z, by=h) + ar1(g)", {"family": "lognormal"}),
    "slopes": ("y ~ x + (1 + x + v0|g) + (1|h)", {}),
    "tensor": ("y ~ x + te(z, u, k=4) + (1 + x||g)", {}),
}


def build(case, responses):
    formula, options = (MODELS | COLLAPSED)[case]
    return bf.Model(formula, responses, **options)


@pytest.mark.parametrize(
    "case", long_except(["poisson", "student t", "sigma", "horseshoe", "series"], MODELS)
)
def test_the_sweeps_target_the_programs_density(responses, case):
    model, rng, gaps = build(case, responses), np.random.default_rng(0), []
    spec = model._model
    with runtime.computing(0):
        space = UnconstrainedSpace(spec, sampling=True)
        problem = build_problem(space, space.typical, np.zeros(spec.latent.size))

        @jax.jit
        def density(problem, state):
            return sweeps.log_prior(problem, state) + problem.likelihood(state.x, state.theta)

        for _ in range(3):
            theta = space.typical + rng.normal(0, 0.3, len(space))
            latent, local = (
                rng.normal(0, 0.2, spec.latent.size),
                rng.normal(size=len(spec.latent.sparse_coordinates)),
            )
            ours = density(problem, sweeps.State(theta, local, latent - problem.mean))
            gaps.append(float(ours) - program_density(model, theta, latent, local))
    assert np.ptp(gaps) < 1e-7


@pytest.mark.parametrize("case", ["bernoulli", "poisson", "gamma", "student t", "ordinal"])
def test_joint_proposals_are_weighed_by_the_programs_density(responses, case):
    class Nearby:
        def sample(self, rng, count):
            return space.typical + rng.normal(0, 0.3, (count, len(space)))

        def log_density(self, thetas):
            return np.zeros(len(thetas))

    model, gaps = build(case, responses), []
    with runtime.computing(0):
        space = UnconstrainedSpace(model._model, sampling=True)
        surrogate = Surrogate(Laplace(space, None, 1e-3).settled(space.typical))
        drawn = surrogate.propose(Nearby(), 3, np.random.default_rng(0))
        for theta, latent, density in zip(drawn.thetas, drawn.latent, drawn.density, strict=True):
            fit = surrogate.conditional(theta)
            volume = len(latent) * np.log(fit.noise) - fit.factor.log_determinant / 2
            gaps.append(density - volume - program_density(model, theta, latent))
    assert np.ptp(gaps) < 1e-7


@pytest.mark.parametrize("case", ["binomial", "poisson", "negative binomial", "gamma", "sigma"])
def test_the_laplace_marginals_gradient_matches_differences(responses, case):
    with runtime.computing(0):
        space = UnconstrainedSpace(build(case, responses)._model, sampling=False)
        laplace, theta = Laplace(space, None, 1e-14), space.typical - 0.5
        gradient = laplace.expand(theta).gradient
        for axis, step in enumerate(1e-4 * np.eye(len(theta))):
            up, down = (laplace.expand(theta + sign * step).value for sign in (1, -1))
            assert (up - down) / 2e-4 == pytest.approx(gradient[axis], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("case", long_except(["gamma"], [*MODELS, *COLLAPSED]))
def test_sample_agrees_with_a_long_run_of_nuts(responses, case):
    model = build(case, responses)

    posterior = model.sample(2500, seed=0)

    assert posterior.engine == ("whitened" if case in MODELS else "collapsed")
    assert_agrees_with_nuts(model, posterior)


@pytest.mark.long
def test_sweeps_and_joint_proposals_agree(responses, monkeypatch):
    model = build("binomial", responses)
    joint = model.sample(5000, seed=0).samples(True)
    monkeypatch.setattr(plans, "least_efficiency", lambda spec: 1.0)
    swept = model.sample(5000, seed=0).samples(True)

    assert not np.array_equal(joint["coef"], swept["coef"])
    for name in ("tau[s(z)]", "tau[1|g]"):
        assert_same_distribution(np.log(joint[name]), np.log(swept[name]))
    assert_same_distribution(joint["coef"][..., 1], swept["coef"][..., 1])


@pytest.mark.long
@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_more_columns_than_rows(family):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(30, 70))
    eta = 3 * x[:, 0] - 3 * x[:, 1]
    y = eta + rng.normal(size=30) if family == "gaussian" else eta > rng.logistic(size=30)
    data = {f"x{j}": column for j, column in enumerate(x.T)} | {"y": y}
    term = "horseshoe('x*')" if family == "gaussian" else "lasso('x*', lam=2)"
    model = bf.Model(f"y ~ {term}", data, family=family)

    posterior = model.sample(seed=0)

    assert posterior.engine == "whitened"
    assert_agrees_with_nuts(model, posterior, 3000, target_accept_prob=0.95)
    if family == "gaussian":
        np.testing.assert_allclose(posterior.coef[1:], [3, -3, *[0] * 68], atol=0.7)


def test_a_prior_that_is_not_normal_goes_to_nuts_and_matches_quadrature(responses):
    data, grid = responses.head(30), np.linspace(-1, 2, 3001)
    priors = {"x": dist.Laplace(0, 0.1), "Intercept": 1.0}
    model = bf.Model("count ~ x", data, family="poisson", priors=priors)
    eta = 1 + np.outer(grid, data.x)
    height = eta @ data["count"] - np.exp(eta).sum(axis=1) - np.abs(grid) / 0.1
    weights = np.exp(height - height.max())

    posterior = model.sample(seed=0)

    assert posterior.engine == "nuts"
    exact = np.random.default_rng(0).choice(grid, (1, 20_000), p=weights / weights.sum())
    assert_same_distribution(posterior.samples(True)["coef"][..., 1], exact)
    assert model.map().coef["x"] == pytest.approx(grid[height.argmax()], abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("case", ["poisson", "horseshoe"])
def test_our_nuts_engine_runs_every_kind_of_site(responses, case):
    model = build(case, responses)

    ours, nuts = (model.sample(seed=0, engine=e, target_accept=0.99) for e in ("auto", "nuts"))

    assert nuts.engine == "nuts"
    assert_same_distribution(*(fit.samples(True)["coef"][..., 1] for fit in (ours, nuts)))


@pytest.mark.parametrize(
    "case", long_except(["poisson"], ["poisson", "categorical", "sigma", "binomial"])
)
def test_predictive_generates_for_new_rows_and_groups(responses, case):
    model = build(case, responses)
    posterior, new = model.sample(seed=0), responses.head(3).assign(g=[0, 77, 77])

    generated = Predictive(model.program, posterior.samples())(jax.random.key(0), new)
    generated = jax.device_get(generated)

    expected = posterior.predict(new)
    centre = generated["mean"].mean(axis=0)
    if case == "poisson":  # Under a log link, a new group's estimate is the median.
        centre[1:] = np.median(generated["mean"][:, 1:], axis=0)
    assert (abs(centre - expected.estimate) < 0.1 * expected.sd).all(axis=None)
    ends = np.quantile(generated["mean"], [0.025, 0.975], axis=0)
    np.testing.assert_allclose(ends, [expected.lower, expected.upper], rtol=0.2, atol=0.03)
    assert generated["y"].shape == (4000, 3)


def test_an_engine_that_does_not_suit_is_refused(responses):
    with pytest.raises(bf.BayesfoundError, match="needs 'whitened'"):
        build("bernoulli", responses).sample(engine="collapsed")
    with pytest.raises(bf.BayesfoundError, match="needs 'collapsed'"):
        build("slopes", responses).sample(engine="whitened")


def test_the_seed_repeats_the_sweeps(responses):
    model = build("lasso", responses)

    assert model.sample(seed=3).summary().equals(model.sample(seed=3).summary())


@pytest.mark.parametrize(("proposals", "steps"), [(1, 1), (3, 3), (5, 2)])
def test_going_round_the_proposals_keeps_the_target(proposals, steps):
    rng, target, proposal = np.random.default_rng(0), np.array([0.7, 0.2, 0.1]), [0.1, 0.3, 0.6]
    pools = rng.choice(3, (20_000, 1 + proposals), p=proposal)
    pools[:, 0] = rng.choice(3, 20_000, p=target)

    states = np.array(
        [pool[go_round(np.log(target / proposal)[pool], steps, rng)] for pool in pools]
    )

    for step in states.T:
        np.testing.assert_allclose(np.bincount(step) / len(step), target, atol=0.012)
