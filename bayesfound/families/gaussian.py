"""Gaussian noise: y ~ N(μ, σ²/w)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import storable
from bayesfound.families.base import Family, Parameter, Values


@storable
@dataclass(frozen=True)
class Gaussian(Family):
    name = "gaussian"
    links = ("identity", "log")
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
        return dist.Normal(self.mean(eta), scale, validate_args=False)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return special.ndtr((y - self.mean(eta)) * np.sqrt(precision) / values["sigma"])

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.mean(eta) + values["sigma"] / np.sqrt(precision) * rng.standard_normal(len(eta))
