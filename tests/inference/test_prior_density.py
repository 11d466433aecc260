"""The engines' prior densities and their derivatives, against the distributions' own."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from bayesfound.inference.prior_density import PriorDensity
from bayesfound.priors.scalar import correlation_prior, default_prior, half_t


@pytest.mark.parametrize(
    "prior",
    [
        half_t(0.7),
        default_prior(dist.LogNormal, 1.5, 2.5, unit=3.0),
        default_prior(dist.Gamma, 2.0),
        correlation_prior(True),
        correlation_prior(False),
    ],
)
def test_it_is_the_distributions(prior):
    values = np.geomspace(1e-4, min(1e4, 0.999 * prior.bounds[1]), 9)

    def density(x):
        return prior.build().log_prob(x / prior.unit)

    with jax.enable_x64(True):
        found = PriorDensity([prior])(values[:, None])[..., 0]
        functions = density, jax.grad(density), jax.grad(jax.grad(density))
        expected = [jax.jit(jax.vmap(each))(values) for each in functions]

    np.testing.assert_allclose(found, expected, rtol=1e-9)
