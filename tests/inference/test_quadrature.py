"""The mode of binary rows in small groups, against the likelihood integrated on a grid."""

import numpy as np
from helpers import flat
from scipy import optimize, special, stats


def test_small_binary_groups_are_integrated_out():
    rng, groups = np.random.default_rng(0), 600
    x = rng.normal(size=(groups, 2))
    y = -1 + x + rng.normal(0, 2.5, (groups, 1)) > rng.logistic(size=x.shape)
    grid = np.linspace(-7, 7, 141)

    def deviance(values):
        eta = values[0] + values[1] * x[..., None] + values[2] * grid
        logs = special.log_expit(np.where(y[..., None], eta, -eta)).sum(axis=1)
        return -special.logsumexp(logs + stats.norm.logpdf(grid), axis=1).sum()

    exact = optimize.minimize(deviance, [0, 0, 1]).x
    data = {"x": x.ravel(), "y": y.ravel(), "g": np.arange(groups).repeat(2)}

    ours = flat("y ~ x + (1|g)", data, family="bernoulli").summary().estimate

    np.testing.assert_allclose(ours[["Intercept", "x", "tau[1|g]"]], exact, rtol=0.02)
