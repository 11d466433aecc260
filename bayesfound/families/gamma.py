"""Positive amounts, with variance μ²/(w·shape)."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.tails import gamma_tails
from bayesfound.priors.scalar import default_prior


@record("family/gamma", FAMILY_FIELDS)
@dataclass(frozen=True)
class Gamma(Family):
    name = "gamma"
    ends = 0, np.inf
    links = ("log", "inverse")
    is_mean_linked = True
    parameters = (Parameter("shape", default_prior(dist.LogNormal, 2.0, 4.0), typical=4.0),)
    dispersion = -1
    support = "numbers above 0. Model the zeros apart, or use a family of counts"

    def allows(self, observed: Array, precision: Array) -> Array:
        return observed > 0

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        shape = values["shape"] * precision
        return dist.Gamma(shape, shape / self.inverse_link(eta), validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        shape = values["shape"] * precision
        return gamma_tails(shape * y / self.inverse_link(eta), shape)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        shape = values["shape"] * precision
        return special.gammainc(shape, shape * y / self.inverse_link(eta))

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        shape = values["shape"] * precision
        return self.inverse_link(eta) * (special.gammaincinv(shape, q) / shape)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        shape = values["shape"] * precision
        return self.inverse_link(eta) * rng.gamma(shape) / shape
