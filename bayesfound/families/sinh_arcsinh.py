"""Skewed or heavy-tailed numbers: sinh(δ·asinh((y − η)/σδ) − ε) is standard normal.

ε is `skew`, which is positive for a long right tail. δ is `tail`, which is below 1 for heavy tails.
"""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Parameter, Values
from bayesfound.families.tails import NORMAL
from bayesfound.families.transformed import Transformed
from bayesfound.priors.scalar import bounded_normal, default_prior

_NODES, _STEP = np.arange(-8, 8.1, 0.25), 0.25


@record("family/sinh_arcsinh", FAMILY_FIELDS)
@dataclass(frozen=True)
class SinhArcsinh(Transformed):
    name = "sinh_arcsinh"
    links = ("identity",)
    standard = NORMAL
    parameters = (
        Parameter("sigma"),
        Parameter("skew", bounded_normal(1.0, 5.0), 0.0, link="identity"),
        Parameter("tail", default_prior(dist.LogNormal, 0.0, 0.5), limit=20.0),
    )

    @property
    def is_log_concave(self) -> bool:
        return False

    def standardised(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        xp, scale = namespace(y, eta), values["sigma"] / precision**0.5
        t = (y - eta) / (scale * values["tail"])
        angle = values["tail"] * xp.arcsinh(t) - values["skew"]
        return xp.sinh(angle), xp.log(xp.cosh(angle) / scale) - xp.log1p(t**2) / 2

    def restored(self, z: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        xp, tail = namespace(z, eta), values["tail"]
        standard = tail * xp.sinh((xp.arcsinh(z) + values["skew"]) / tail)
        return eta + values["sigma"] / precision**0.5 * standard

    def mean_and_variance(
        self, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """By the trapezoid rule, which is about exact for a smooth function of a normal."""
        xp, scale = namespace(eta, *values.values()), values["sigma"] / precision**0.5
        skew, tail = (x[..., None] for x in xp.broadcast_arrays(values["skew"], values["tail"]))
        nodes = _NODES.reshape(*[1] * (skew.ndim - 1), -1)
        standard = tail * xp.sinh((np.arcsinh(nodes) + skew) / tail)
        weights = _STEP * np.exp(NORMAL.log_density(_NODES))
        mean = standard @ weights
        return eta + scale * mean, scale**2 * (standard**2 @ weights - mean**2)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return precision / values["sigma"] ** 2 + 0 * eta
