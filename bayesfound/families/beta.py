"""Proportions strictly between 0 and 1, with variance μ(1 − μ)/(1 + w·φ)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, polygamma
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.links import PROBABILITY_LINKS, log_odds
from bayesfound.families.tails import beta_tails
from bayesfound.priors.scalar import default_prior


class _Beta(dist.Beta):
    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        """As NumPyro's, without its slow detour through a Dirichlet."""
        a, b = self.concentration1, self.concentration0
        kernel = (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value)
        return kernel + gammaln(a + b) - gammaln(a) - gammaln(b)


@record("family/beta", FAMILY_FIELDS)
@dataclass(frozen=True)
class Beta(Family):
    name = "beta"
    ends = 0, 1
    links = PROBABILITY_LINKS
    is_mean_linked = True
    parameters = (Parameter("phi", default_prior(dist.LogNormal, 2.0, 4.0), typical=8.0),)
    support = (
        "numbers strictly between 0 and 1. Divide percentages by 100; for successes out of "
        "trials use family='binomial'"
    )

    def allows(self, observed: Array, precision: Array) -> Array:
        return (observed > 0) & (observed < 1)

    @property
    def is_log_concave(self) -> bool:
        return False

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        odds, total = log_odds(self.link, eta), values["phi"] * precision
        shares = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)
        return _Beta(total * shares[0], total * shares[1], validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        own = self.distribution(eta, values, precision)
        return beta_tails(y, own.concentration1, own.concentration0)  # type: ignore[attr-defined]

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return special.betainc(*self._shapes(eta, values, precision), y)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return special.betaincinv(*self._shapes(eta, values, precision), q)

    def _shapes(self, eta: Array, values: Values, precision: AnyArray) -> tuple[Array, Array]:
        mean, total = np.clip(self.inverse_link(eta), 1e-300, 1 - 1e-16), values["phi"] * precision
        return total * mean, total * (1 - mean)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return rng.beta(*self._shapes(eta, values, precision))

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        mean, slope = jax.jvp(self.inverse_link, (eta,), (jnp.ones_like(eta),))
        total = values["phi"] * precision
        return (total * slope) ** 2 * polygamma(1, total * jnp.stack([mean, 1 - mean])).sum()
