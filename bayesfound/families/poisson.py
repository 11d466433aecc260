"""Counts with variance μ."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Tails, Values, are_counts
from bayesfound.families.tails import gamma_tails

COUNTS = (
    "whole numbers of at least 0. For a rate, model the count with an offset, as in "
    "offset(log(exposure)); for positive amounts use family='gamma'"
)
_SEARCHES_PER_STEP = 10  # What it costs to find where a quantile steps.


class _Poisson(dist.Poisson):
    """Works from log(μ/y), so that large counts keep their digits in float32."""

    pytree_data_fields = ("log_rate",)

    def __init__(self, log_rate: AnyArray) -> None:
        self.log_rate = log_rate
        super().__init__(jnp.exp(log_rate), validate_args=False)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        anchor = jnp.maximum(value, 1.0)
        gap = self.log_rate - jnp.log(anchor)
        at_anchor = value * jnp.log(anchor) - anchor - gammaln(value + 1.0)
        return value * gap - anchor * jnp.expm1(gap) + at_anchor


def draw_counts(rng: np.random.Generator, rate: Array) -> Array:
    """NumPy refuses huge rates, whose noise is negligible anyway."""
    return np.where(rate < 1e15, rng.poisson(np.fmin(rate, 1e15)), rate)


@record("family/poisson", FAMILY_FIELDS)
@dataclass(frozen=True)
class Poisson(Family):
    name = "poisson"
    ends = 0, np.inf
    links = ("log",)
    is_mean_linked = True
    response = "count"
    support = COUNTS

    def allows(self, observed: Array, precision: Array) -> Array:
        return are_counts(observed)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return _Poisson(eta)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        return gamma_tails(self.inverse_link(eta), y + 1)[::-1]

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return special.pdtr(y, self.inverse_link(eta))

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Look the rates up among those at which it steps, if they are fewer."""
        if np.ndim(q):
            return super().quantile(q, eta, values, precision)
        low, high = super().quantile(q, np.array([eta.min(), eta.max()]), {}, 1.0)
        if not high - low < eta.size / _SEARCHES_PER_STEP:
            return super().quantile(q, eta, values, precision)
        steps = special.gammainccinv(np.arange(low, high) + 1, q)
        return low + np.searchsorted(steps, self.inverse_link(eta))

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return draw_counts(rng, self.inverse_link(eta))
