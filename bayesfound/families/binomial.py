"""The number of successes in a known number of trials, each with probability μ."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Tails, Values, are_counts
from bayesfound.families.links import PROBABILITY_LINKS, log_odds
from bayesfound.families.tails import beta_tails, open_ended


@record("family/binomial", FAMILY_FIELDS)
@dataclass(frozen=True)
class Binomial(Family):
    name = "binomial"
    ends = 0, np.inf
    links = PROBABILITY_LINKS
    is_mean_linked = True
    response = "successes"
    support = (
        "whole numbers from 0 to each row's trials. Check both columns, and turn shares into counts"
    )

    def allows(self, observed: Array, precision: Array) -> Array:
        return are_counts(observed) & (observed <= precision)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        trials = jnp.asarray(precision).astype(int)
        return dist.BinomialLogits(log_odds(self.link, eta), trials, validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        tails = beta_tails(self.inverse_link(eta), y + 1, jnp.maximum(precision - y, 1))
        return open_ended(tails[::-1], False, y >= precision)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        failures = np.maximum(precision - y, 1)
        return np.where(
            y < precision, special.betainc(failures, y + 1, 1 - self.inverse_link(eta)), 1
        )

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return rng.binomial(np.asarray(precision, int), self.inverse_link(eta), len(eta))
