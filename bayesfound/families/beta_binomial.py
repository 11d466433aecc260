"""Successes in trials whose probability varies by row, as Beta(φμ, φ(1 − μ))."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Values, are_counts
from bayesfound.families.binomial import Binomial
from bayesfound.families.density import Density
from bayesfound.families.links import PROBABILITY_LINKS, log_odds
from bayesfound.families.quantile_search import summed_cdf
from bayesfound.families.stirling import log_rising
from bayesfound.priors.scalar import default_prior


@record("family/beta_binomial", FAMILY_FIELDS)
@dataclass(frozen=True)
class BetaBinomial(Family):
    name = "beta_binomial"
    links = PROBABILITY_LINKS
    ends = 0, np.inf
    is_mean_linked = True
    parameters = (
        Parameter("phi", default_prior(dist.LogNormal, 2.0, 2.5), typical=8.0, limit=1e6),
    )
    response = "successes"
    support = Binomial.support
    has_information = is_orthogonal = False

    def allows(self, observed: Array, precision: Array) -> Array:
        return are_counts(observed) & (observed <= precision)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        odds, phi, trials = log_odds(self.link, eta), values["phi"], precision
        mean, rest = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)
        a, b = phi * mean, phi * rest

        def log_prob(y: AnyArray) -> AnyArray:
            failures = jnp.maximum(trials - y, 0)
            ways = gammaln(trials + 1.0) - gammaln(y + 1) - gammaln(failures + 1)
            binomial = ways + y * jax.nn.log_sigmoid(odds) + failures * jax.nn.log_sigmoid(-odds)
            excess = log_rising(a, y) + log_rising(b, failures) - log_rising(phi, 1.0 * trials)
            return jnp.where(y > trials, -np.inf, binomial + excess)

        def draw(key: Any, shape: tuple[int, ...]) -> AnyArray:
            first, second = jax.random.split(key)
            return jax.random.binomial(second, trials, jax.random.beta(first, a, b, shape), shape)

        variance = trials * mean * rest * (phi + trials) / (phi + 1)
        return Density((eta, values, precision), log_prob, draw, lambda: (trials * mean, variance))

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return np.where(
            y < precision, summed_cdf(self, np.minimum(y, precision), eta, values, precision), 1
        )

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        mean = np.clip(self.inverse_link(eta), 1e-300, 1 - 1e-16)
        return rng.binomial(
            np.asarray(precision, int), rng.beta(values["phi"] * mean, values["phi"] * (1 - mean))
        )

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        mean, slope = jax.jvp(self.inverse_link, (eta,), (jnp.ones_like(eta),))
        spread = mean * (1 - mean) * (values["phi"] + precision) / (values["phi"] + 1)
        return precision * slope**2 / jnp.maximum(spread, 1e-300)
