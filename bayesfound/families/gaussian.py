"""Gaussian noise: y ~ N(μ, σ²/w)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.tails import NORMAL


@record("family/gaussian", FAMILY_FIELDS)
@dataclass(frozen=True)
class Gaussian(Family):
    name = "gaussian"
    links = ("identity", "log")
    is_mean_linked = True
    parameters = (Parameter("sigma"),)
    dispersion = 2
    has_quick_cdf = True

    @property
    def is_quadratic(self) -> bool:
        return self.link == "identity" and not self.modelled

    @property
    def is_log_concave(self) -> bool:
        return self.is_quadratic

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        scale = values["sigma"] / jnp.sqrt(precision)
        return dist.Normal(self.inverse_link(eta), scale, validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        return NORMAL.log_tails(
            (y - self.inverse_link(eta)) * jnp.sqrt(precision) / values["sigma"]
        )

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return special.ndtr((y - self.inverse_link(eta)) * (np.sqrt(precision) / values["sigma"]))

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return self.inverse_link(eta) + special.ndtri(q) * values["sigma"] / np.sqrt(precision)

    def cumulant(self, t: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        return t * self.inverse_link(eta) + (t * values["sigma"]) ** 2 / (2 * precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.inverse_link(eta) + values["sigma"] / np.sqrt(precision) * rng.standard_normal(
            len(eta)
        )
