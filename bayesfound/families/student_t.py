"""Noise with outliers: y = μ + (σ/√w)·t, with ν degrees of freedom."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.tails import beta_tails
from bayesfound.priors.scalar import default_prior


@record("family/student_t", FAMILY_FIELDS)
@dataclass(frozen=True)
class StudentT(Family):
    name = "student_t"
    links = ("identity",)
    is_mean_linked = True
    parameters = (
        Parameter("sigma"),
        Parameter("nu", default_prior(dist.Gamma, 2.0, 0.1), typical=5.0, limit=1e4),
    )

    @property
    def is_log_concave(self) -> bool:
        return False

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        scale = values["sigma"] / jnp.sqrt(precision)
        return dist.StudentT(values["nu"], eta, scale, validate_args=False)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        t, nu = (y - eta) * jnp.sqrt(precision) / values["sigma"], values["nu"]
        # This form, unlike the usual one in t², is smooth at 0.
        return beta_tails((1 + t / jnp.sqrt(nu + t**2)) / 2, nu / 2, nu / 2)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return special.stdtr(values["nu"], (y - eta) * np.sqrt(precision) / values["sigma"])

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return eta + special.stdtrit(values["nu"], q) * values["sigma"] / np.sqrt(precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return eta + values["sigma"] / np.sqrt(precision) * rng.standard_t(values["nu"])

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return precision * (values["nu"] + 1) / (values["nu"] + 3) / values["sigma"] ** 2

    def robustness_weight(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> AnyArray:
        """The expected precision of the row's normal. An outlier far out in x must not count."""
        return (values["nu"] + 1) / (values["nu"] + precision * ((y - eta) / values["sigma"]) ** 2)
