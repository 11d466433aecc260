"""Overdispersed counts, with variance μ + μ²/θ."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values, are_counts
from bayesfound.families.poisson import COUNTS, draw_counts
from bayesfound.families.stirling import log_rising
from bayesfound.families.tails import beta_tails
from bayesfound.priors.scalar import default_prior


class _NegativeBinomial(dist.NegativeBinomial2):
    pytree_data_fields = ("log_mean",)

    def __init__(self, log_mean: AnyArray, theta: AnyArray) -> None:
        self.log_mean = log_mean
        super().__init__(jnp.exp(log_mean), theta, validate_args=False)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        theta = self.concentration
        excess = jax.nn.softplus(self.log_mean - jnp.log(theta))
        constant = log_rising(theta, value) - gammaln(value + 1.0)
        return value * self.log_mean - (value + theta) * excess + constant


@record("family/negative_binomial", FAMILY_FIELDS)
@dataclass(frozen=True)
class NegativeBinomial(Family):
    name = "negative_binomial"
    ends = 0, np.inf
    links = ("log",)
    is_mean_linked = True
    parameters = (
        Parameter("theta", default_prior(dist.LogNormal, 1.5, 2.5), typical=4.0, limit=1e8),
    )
    response = "count"
    support = COUNTS

    def allows(self, observed: Array, precision: Array) -> Array:
        return are_counts(observed)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return _NegativeBinomial(eta, values["theta"])

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        theta = values["theta"]
        return beta_tails(1 / (1 + theta / self.inverse_link(eta)), y + 1, theta)[::-1]

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        theta = values["theta"]
        return special.betainc(theta, y + 1, theta / (theta + self.inverse_link(eta)))

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return draw_counts(
            rng, self.inverse_link(eta) * rng.gamma(values["theta"]) / values["theta"]
        )
