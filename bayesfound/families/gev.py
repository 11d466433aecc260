"""Maxima: P(Y ≤ y) = exp(−(1 + ξ·t)^(−1/ξ)), with t = (y − η)/σ. A positive ξ is heavy-tailed."""

from dataclasses import dataclass

import numpy as np

from bayesfound.base.arrays import AnyArray, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Parameter, Values
from bayesfound.families.links import special_function
from bayesfound.families.tails import MAXIMUM
from bayesfound.families.transformed import Transformed, expm1_ratio, log1p_ratio
from bayesfound.priors.scalar import bounded_normal

_EDGE, _BEYOND = 1e-12, 1e3  # Of 1 + ξ·t at the support's end; and z past it.
_NEAR_GUMBEL = 1e-4


@record("family/gev", FAMILY_FIELDS)
@dataclass(frozen=True)
class ExtremeValue(Transformed):
    name = "gev"
    links = ("identity",)
    standard = MAXIMUM
    # Below −1 the likelihood has no maximum, and above 1 there is no mean.
    parameters = (Parameter("sigma"), Parameter("xi", bounded_normal(0.3, 1.0), 0.0, link="atanh"))

    @property
    def is_log_concave(self) -> bool:
        return False

    def standardised(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        xp, scale, xi = namespace(y, eta), values["sigma"] / precision**0.5, values["xi"]
        is_inside = 1 + xi * (t := (y - eta) / scale) > _EDGE
        bend = xp.where(is_inside, xi * t, 0)
        z = xp.where(is_inside, t * log1p_ratio(bend), xp.sign(t) * _BEYOND)
        return z, xp.where(is_inside, -xp.log1p(bend) - xp.log(scale), -np.inf)

    def restored(self, z: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return eta + values["sigma"] / precision**0.5 * z * expm1_ratio(values["xi"] * z)

    def mean_and_variance(
        self, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        xp, scale = namespace(eta, values["xi"]), values["sigma"] / precision**0.5
        xi = xp.where(abs(values["xi"]) < _NEAR_GUMBEL, _NEAR_GUMBEL, values["xi"])
        first, second = (xp.exp(special_function("gammaln")(1 - k * xi)) for k in (1, 2))
        variance = xp.where(xi < 0.5, (second - first**2) / xi**2, np.inf)
        return eta + scale * (first - 1) / xi, scale**2 * variance

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return precision / values["sigma"] ** 2 + 0 * eta
