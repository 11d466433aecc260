"""Gaussian noise: y ~ N(μ, σ²/w)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesfound.arrays import AnyArray, Array
from bayesfound.families.base import Family, Parameter, Values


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

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        scale = values["sigma"] / jnp.sqrt(precision)
        return dist.Normal(self.mean(eta), scale, validate_args=False)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: float
    ) -> Array:
        return self.mean(eta) + values["sigma"] / np.sqrt(precision) * rng.standard_normal(len(eta))
