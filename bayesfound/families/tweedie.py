"""Amounts with exact zeros: a Poisson number of gamma amounts, with variance φ·μᵖ/w."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from scipy import special

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Values
from bayesfound.families.density import Density
from bayesfound.families.poisson import draw_counts
from bayesfound.families.quantile_search import continuous_quantile
from bayesfound.families.stirling import log_gamma
from bayesfound.priors.scalar import default_prior, uniform

# Terms of the series about its largest. Where they vary slowly, every few stand for the rest.
_TERMS, _TERMS_PER_SD = 32, 2.2


def _counts(centre: AnyArray, sd: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return numbers of amounts on a new last axis, and the step between them."""
    xp = namespace(centre)
    step = xp.maximum(1, xp.floor(sd / _TERMS_PER_SD + 0.5))
    first = xp.maximum(1, xp.round(centre - step * (_TERMS // 2 - 1)))
    places = np.arange(_TERMS).reshape(*[1] * step.ndim, -1)
    return first[..., None] + step[..., None] * places, step


def log_series(y: AnyArray, phi: AnyArray, p: AnyArray) -> AnyArray:
    """Return the part of a positive amount's log density that lacks μ (Dunn and Smyth 2005)."""
    y, phi, p = jnp.broadcast_arrays(y, phi, p)
    shape, peak = (2 - p) / (p - 1), y ** (2 - p) / (phi * (2 - p))
    counts, step = jax.lax.stop_gradient(_counts(peak, jnp.sqrt(peak * (p - 1))))
    log_z = shape * jnp.log(y / (p - 1)) - jnp.log(2 - p) - (1 + shape) * jnp.log(phi)
    terms = counts * log_z[..., None] - log_gamma(counts + 1) - log_gamma(counts * shape[..., None])
    return jax.nn.logsumexp(terms, axis=-1) + jnp.log(step / y)


@record("family/tweedie", FAMILY_FIELDS)
@dataclass(frozen=True)
class Tweedie(Family):
    name = "tweedie"
    links = ("log",)
    ends = 0, np.inf
    is_mean_linked = has_zeros = True
    parameters = (
        Parameter("phi", default_prior(dist.LogNormal, 0.0, 5.0)),
        Parameter("power", uniform(1.0, 2.0), 1.5, limit=1.99, link="logit above 1"),
    )
    dispersion = 1
    support = "amounts of 0 or more"

    def allows(self, observed: Array, precision: Array) -> Array:
        return observed >= 0

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        (rate, shape, scale), p = self._parts(eta, values, precision), values["power"]
        mean, phi = self.inverse_link(eta), values["phi"] / precision

        def log_prob(y: AnyArray) -> AnyArray:
            return (
                jnp.where(y > 0, log_series(jnp.where(y > 0, y, 1), phi, p), 0) - y / scale - rate
            )

        def draw(key: Any, size: tuple[int, ...]) -> AnyArray:
            first, second = jax.random.split(key)
            count = jax.random.poisson(first, rate, size)
            return jnp.where(
                count > 0, scale * jax.random.gamma(second, jnp.maximum(count, 1) * shape), 0
            )

        return Density((eta, values, precision), log_prob, draw, lambda: (mean, phi * mean**p))

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        y, rate, shape, scale = np.broadcast_arrays(y, *self._parts(eta, values, precision))
        (counts, step), total = _counts(rate, np.sqrt(rate)), np.exp(-rate)
        for count in np.moveaxis(counts, -1, 0):
            chance = step * np.exp(special.xlogy(count, rate) - rate - special.gammaln(count + 1))
            total = total + chance * special.gammainc(count * shape, y / scale)
        return np.minimum(total, 1)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return continuous_quantile(self, q, eta, values, precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        rate, shape, scale = self._parts(eta, values, precision)
        return scale * rng.gamma(draw_counts(rng, rate) * shape)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return precision * self.inverse_link((2 - values["power"]) * eta) / values["phi"]

    def _parts(self, eta: AnyArray, values: Values, precision: AnyArray) -> tuple[AnyArray, ...]:
        """Return the Poisson's rate, and each amount's shape and scale."""
        phi, p = values["phi"] / precision, values["power"]
        rate = self.inverse_link((2 - p) * eta) / (phi * (2 - p))
        return rate, (2 - p) / (p - 1), phi * (p - 1) * self.inverse_link((p - 1) * eta)
