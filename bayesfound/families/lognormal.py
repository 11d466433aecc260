"""Positive amounts whose log is Gaussian: log y ~ N(η, σ²/w), so the mean is exp(η + σ²/2w)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.tails import NORMAL


@record("family/lognormal", FAMILY_FIELDS)
@dataclass(frozen=True)
class LogNormal(Family):
    name = "lognormal"
    ends = 0, np.inf
    links = ("identity",)
    transform = "log"
    parameters = (Parameter("sigma"),)
    dispersion = 2
    support = "numbers above 0. Model the zeros apart, or use a family of counts"

    @property
    def is_quadratic(self) -> bool:
        return not self.modelled

    def allows(self, observed: Array, precision: Array) -> Array:
        return observed > 0

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return dist.LogNormal(eta, values["sigma"] / jnp.sqrt(precision), validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        return NORMAL.log_tails((jnp.log(y) - eta) * jnp.sqrt(precision) / values["sigma"])
