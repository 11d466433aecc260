"""Responses that were seen only because they lay within `lower` and `upper`, both included."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from scipy import special

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.families.base import Values
from bayesfound.families.density import Density, draw_within
from bayesfound.families.wrapper import WRAPPER_FIELDS, Wrapper

_NODES = 24  # Of Gauss–Hermite's rule, on the normal quantile of the response.
# Counts that are less probable, or so many sds below the mean, or past so many, are left out of it.
_REMOTE, _SDS, _MOST_COUNTS = 1e-8, 8, 100_000


@record("family/truncated", WRAPPER_FIELDS)
@dataclass(frozen=True)
class Truncated(Wrapper):
    has_information = False

    def changes(self) -> dict[str, Any]:
        return {"inputs": (*self.base.inputs, "lower", "upper"), "is_proportional": False}

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        whole, at = self.base.distribution(eta, values, precision), (eta, values, precision)

        def log_prob(y: AnyArray) -> AnyArray:
            total = whole.log_prob(y) - self.log_probability(*self._bounds(values), y, at)
            return jnp.where((y < values["lower"]) | (y > values["upper"]), -np.inf, total)

        return Density(at, log_prob, partial(draw_within, whole, values["lower"], values["upper"]))

    def cdf(self, y: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        below, mass = self._cut_off(eta, values, precision)
        return np.clip((self.base.cdf(y, eta, values, precision) - below) / mass, 0, 1)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self._quantile(q, self._cut_off(eta, values, precision), eta, values, precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.quantile(special.ndtr(rng.standard_normal(len(eta))), eta, values, precision)

    def moments(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        at = eta, values, precision
        below, mass = cut_off = self._cut_off(*at)
        if self.is_continuous:
            start, (nodes, weights) = (
                self._quantile(0.5, cut_off, *at),
                special.roots_hermitenorm(_NODES),
            )
            gaps = np.array([self._quantile(q, cut_off, *at) - start for q in special.ndtr(nodes)])
            first, second = (np.tensordot(weights / weights.sum(), x, 1) for x in (gaps, gaps**2))
            return np.array([start + first, second - first**2])
        mean, variance = self.base.moments(*at)
        lower, upper = self._bounds(values)
        start = np.maximum(
            np.minimum(np.floor(mean), np.floor(upper)) - np.ceil(_SDS * variance**0.5), 0
        )
        start, (first, second) = np.maximum(start, lower + 1), np.zeros((2, *mass.shape))
        is_resolved = mass > _REMOTE**2 * below  # If not, all of it is at the lower bound.
        for k in range(_MOST_COUNTS):
            above = np.clip(1 - (self.base.cdf(start + k, *at) - below) / mass, 0, 1)
            above = above * (is_resolved & (start + k + 1 <= upper))
            first, second = first + above, second + (2 * k + 1) * above
            if not (above > _REMOTE).any():
                break
        return np.array([start + first, second - first**2])

    def _bounds(self, values: Values) -> tuple[AnyArray, AnyArray]:
        """Return the ends of (a, b]."""
        lower = values["lower"]
        return lower if self.is_continuous else namespace(lower).ceil(lower) - 1, values["upper"]

    def _cut_off(self, eta: Array, values: Values, precision: AnyArray) -> tuple[Array, Array]:
        """Return the base's probability below the bounds, and within them."""
        below, upto = (self.base.at_most(x, eta, values, precision) for x in self._bounds(values))
        return below, np.maximum(upto - below, 1e-300)

    def _quantile(
        self,
        q: AnyArray,
        cut_off: tuple[Array, Array],
        eta: Array,
        values: Values,
        precision: AnyArray,
    ) -> Array:
        shares = np.clip(cut_off[0] + q * cut_off[1], 1e-300, 1 - 1e-16)
        lower, upper = self._bounds(values)
        found = self.base.quantile(shares, eta, values, precision)
        return (
            np.clip(found, lower, upper)
            if self.is_continuous
            else np.clip(found, lower + 1, np.floor(upper))
        )
