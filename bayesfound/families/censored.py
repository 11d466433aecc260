"""Responses that are only known to lie in (from, to], and may have been seen only past `entry`.

Predictions have none of those inputs, and so are the base's own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import Values
from bayesfound.families.density import Density, draw_from
from bayesfound.families.wrapper import WRAPPER_FIELDS, Wrapper


@record("family/censored", f"{WRAPPER_FIELDS} is_interval has_entry")
@dataclass(frozen=True)
class Censored(Wrapper):
    """Unless it `is_interval`, a row's `to` is its `from` or else infinite."""

    is_interval: bool = False
    has_entry: bool = False

    has_information = False

    def changes(self) -> dict[str, Any]:
        own = "from", "to", *["entry"] * self.has_entry
        kept = {name: getattr(self.base, name) for name in ("is_mean_linked", "has_quick_cdf")}
        return kept | {"inputs": (*self.base.inputs, *own)}

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        whole, at = self.base.distribution(eta, values, precision), (eta, values, precision)
        if "from" not in values:
            return whole

        def log_prob(y: AnyArray) -> AnyArray:
            lower, upper = values["from"], values["to"]
            is_exact = lower == upper
            if self.is_interval:
                censored = self.log_probability(jnp.where(is_exact, -np.inf, lower), upper, y, at)
            else:
                censored = self.tails_at(lower, y, at)[1]
            total = jnp.where(is_exact, whole.log_prob(y), censored)
            return total - self.tails_at(values["entry"], y, at)[1] if self.has_entry else total

        return Density(
            at, log_prob, partial(draw_from, whole), lambda: (whole.mean, whole.variance)
        )

    def ranks(self, observed: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        """A censored row could have any rank within its interval. All are given the entry."""
        at, is_exact = (eta, values, precision), values["from"] == values["to"]
        lower = np.where(is_exact & (not self.is_continuous), values["from"] - 1, values["from"])
        chances = np.array([self.at_most(x, *at) for x in (lower, values["to"])])
        if self.has_entry:
            passed = self.at_most(values["entry"], *at)
            chances = (chances - passed) / np.maximum(1 - passed, 1e-300)
        return chances.mean(axis=2).clip(0, 1)

    def cdf(self, y: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self.base.cdf(y, eta, values, precision)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self.base.quantile(q, eta, values, precision)

    def moments(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self.base.moments(eta, values, precision)

    def cumulant(self, t: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self.base.cumulant(t, eta, values, precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.base.simulate(rng, eta, values, precision)
