"""Answers computed without the engines."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import special, stats

import bayesfound as bf
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.sites import site_values


def flat(formula, data, **options):
    return bf.Model(formula, data, priors="flat", **options).map()


def long_except(quick, cases):
    """Mark the cases as long runs, but for some that guard the same code in the quick tier."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.long) for case in cases]


def ess(values):
    return float(array_stats.ess(np.asarray(values, float), method="mean"))


def assert_same_distribution(ours, theirs):
    """Compare (chain, draw) samples in their mean, spread and both tails."""
    pooled = np.concatenate([ours.ravel(), theirs.ravel()])
    low, middle, high = np.quantile(pooled, [0.05, 0.5, 0.95])
    for statistic in (
        lambda v: v,
        lambda v: abs(v - middle),
        lambda v: v < low,
        lambda v: v > high,
    ):
        a, b = statistic(ours), statistic(theirs)
        error = np.sqrt(statistic(pooled).var() * (1 / ess(a) + 1 / ess(b)))
        assert abs(a.mean() - b.mean()) < 4.5 * error


def program_density(model, theta, latent, log_local=()):
    """Return the program's log density of θ, the latent vector and the log local scales."""
    spec, space, local = (
        model._model,
        UnconstrainedSpace(model._model, sampling=True),
        np.exp(log_local),
    )
    scales = space.hyperparameters(theta)
    sites = site_values(spec, latent, scales, local)
    trace = handlers.trace(handlers.substitute(model.program, sites)).get_trace()
    sampled = {name: sites[name] for name in sites if trace[name]["type"] == "sample"}
    density, trace = log_density(model.program, (), {}, sampled)
    for name, values in sites.items():
        np.testing.assert_allclose(trace[name]["value"], values, atol=1e-9)

    # Given the scales, the coefficients' sites are linear in the latent vector.
    count = len(latent)
    basis = site_values(spec, np.eye(count), *(np.tile(v, (count, 1)) for v in (scales, local)))
    linear = [v.reshape(count, -1) for name, v in basis.items() if name.startswith(("z[", "coef["))]
    slopes = np.where(space.is_bounded, space.supports.half / np.cosh(theta) ** 2, np.exp(theta))
    jacobian = np.linalg.slogdet(np.hstack(linear))[1] + np.log(slopes).sum() + np.sum(log_local)
    return float(density) + jacobian


def quadrature(model, y, *grids):
    """Integrate a model of smooths with default priors."""
    design = model.design()
    is_free = ~design.columns.str.contains(r"\)\.") | design.columns.str.endswith(".1")
    curved = design.loc[:, ~is_free]
    terms = curved.columns.str.rpartition(".").get_level_values(0)
    blocks = [curved.loc[:, terms == term].to_numpy() for term in terms.unique()]
    return integrate(design.loc[:, is_free], blocks, y, *grids)


def integrate(free, blocks, y, log_sigma, *log_taus):
    """Return a grid of log scales and its posterior weights under the default priors.

    Works on the n × n covariance of y, which shares no code with the engines.
    """
    basis, spread = np.linalg.qr(free)[0], np.std(y, ddof=1)
    fixed = (2.5 * spread) ** 2 * len(y) * basis @ basis.T
    kernels = [block @ block.T for block in blocks]

    points, densities = [], []
    for taus in product(*log_taus):
        covariance = fixed + sum(np.exp(2 * t) * k for t, k in zip(taus, kernels, strict=True))
        values, vectors = np.linalg.eigh(covariance)
        variances = np.maximum(values, 0) + np.exp(2 * log_sigma)[:, None]
        scores = (vectors.T @ (y - np.mean(y))) ** 2
        densities.append(-0.5 * (np.log(variances) + scores / variances).sum(axis=1))
        points.append(np.column_stack([log_sigma, np.tile(taus, (len(log_sigma), 1))]))
    points = np.vstack(points)
    prior = (stats.t.logpdf(np.exp(points), 3, scale=2.5 * spread) + points).sum(axis=1)
    return points, special.softmax(np.concatenate(densities) + prior)


def assert_matches_quadrature(posterior, points, weights):
    draws = posterior.samples(group_by_chain=True)
    names = [name for name in draws if name == "sigma" or name.startswith("tau")]
    for name, axis in zip(names, points.T, strict=True):
        values, mean = np.log(draws[name]), weights @ axis
        for ours, exact in ((values, axis), ((values - mean) ** 2, (axis - mean) ** 2)):
            error = np.sqrt(weights @ (exact - weights @ exact) ** 2 / ess(ours))
            assert abs(ours.mean() - weights @ exact) < 4.5 * error, name


def streamed_table(rows=3000):
    """Sorted by group, so that no block has every level."""
    rng = np.random.default_rng(3)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "z": rng.random(rows),
            "u": rng.random(rows),
            "f": rng.choice(list("abc"), rows),
            "g": np.sort(rng.integers(12, size=rows)),
            "trials": rng.integers(1, 6, rows),
            "w": rng.uniform(0.5, 2, rows),
        }
    )
    intercepts, slopes = rng.normal(0, [0.3, 0.2], (12, 2))[table.g].T
    eta = (0.5 + slopes) * table.x + np.sin(6 * table.z) + 0.3 * (table.f == "b") + intercepts
    chance, utilities = 1 / (1 + np.exp(-eta)), np.outer(eta, [0, 1, -0.5])
    return table.assign(
        y=eta + table.z * table.u + rng.normal(0, np.exp(table.u - 1)),
        event=1 * (rng.random(rows) < chance),
        hits=rng.binomial(table.trials, chance),
        count=rng.poisson(table.w * np.exp(0.5 * eta) * rng.gamma(4, 1 / 4, rows)),
        kind=np.array(list("pqr"))[(utilities + rng.gumbel(size=(rows, 3))).argmax(axis=1)],
    )


STREAMED = {
    "additive": ("y ~ x + f + s(z)", {}),
    "transforms": ("y ~ scale(x) * f + poly(z, 3) + C(g)", {"freq_weights": "trials"}),
    "tensors": ("y ~ s(z, k=8, period=(0, 1)) + ti(z, u, k=4) + ridge(x, w)", {"var_weights": "w"}),
    "groups": ("y ~ x + s(z, k=8) + (1|g)", {}),
    "slopes": ("y ~ x + (1 + x|g) + (1|g:f)", {"priors": "flat"}),
    "binary": ("event ~ x + f + s(z, k=8)", {"family": "bernoulli"}),
    "trials": ("hits ~ x + (1|g)", {"family": "binomial", "trials": "trials", "priors": "flat"}),
    "counts": ("count ~ x + s(z, k=6) + offset(log(w))", {"family": "negative_binomial"}),
    "lasso": ("event ~ lasso(x, z, u, w, lam=30)", {"family": "bernoulli"}),
    "classes": ("kind ~ x + f", {"family": "categorical"}),
    "spread": (["y ~ x + s(z, k=8)", "sigma ~ u"], {}),
}


def assert_same_fit(fit, expected, table):
    columns, rows = ["estimate", "sd", "lower", "upper"], table.iloc[::50]
    summaries = (each.summary()[columns] for each in (fit, expected))
    pd.testing.assert_frame_equal(*summaries, rtol=1e-8, atol=1e-8)
    pd.testing.assert_frame_equal(fit.predict(rows), expected.predict(rows), rtol=1e-8, atol=1e-8)


def assert_agrees_with_nuts(model, posterior, draws=6000, **options):
    ours = posterior.samples(group_by_chain=True)
    with jax.enable_x64(True):
        kernel = NUTS(model.program, **{"target_accept_prob": 0.9} | options)
        mcmc = MCMC(kernel, num_warmup=600, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(0))
        theirs = jax.device_get(mcmc.get_samples(group_by_chain=True))

    assert theirs.keys() == ours.keys()
    for name in ours:
        a, b = (v[name].reshape(*v[name].shape[:2], -1) for v in (ours, theirs))
        is_scale = a.min() > 0
        for j in range(min(a.shape[-1], 8) if np.ptp(a) else 0):
            assert_same_distribution(
                *(np.log(v[..., j]) if is_scale else v[..., j] for v in (a, b))
            )
