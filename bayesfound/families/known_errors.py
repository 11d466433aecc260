"""Estimates with known standard errors, as in a meta-analysis: y ~ N(μ, se² + σ²/w)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Tails, Values
from bayesfound.families.gaussian import Gaussian

_PLAIN = Gaussian()


@record("family/known_errors", f"{FAMILY_FIELDS} is_common")
@dataclass(frozen=True)
class KnownErrors(Family):
    """If it `is_common`, σ is 0."""

    is_common: bool = False

    name = "gaussian"
    links = ("identity",)
    is_mean_linked = True
    inputs = ("se",)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parameters", () if self.is_common else Gaussian.parameters)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        return _PLAIN.distribution(eta, _total(values, precision), 1.0)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        return _PLAIN.log_tails(y, eta, _total(values, precision), 1.0)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        return _PLAIN.quantile(q, eta, _total(values, precision), 1.0)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return _PLAIN.simulate(rng, eta, _total(values, precision), 1.0)

    def cumulant(self, t: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        return _PLAIN.cumulant(t, eta, _total(values, precision), 1.0)


def _total(values: Values, precision: AnyArray) -> Values:
    return {"sigma": (values["se"] ** 2 + values.get("sigma", 0.0) ** 2 / precision) ** 0.5}


def with_known_errors(family: Family, priors: Any) -> tuple[Family, Any]:
    """Return the family for ``se=``, and the priors without a σ of 0."""
    if family != _PLAIN:
        raise BayesfoundError("se= is for the gaussian family, with its identity link. Remove one.")
    if (
        isinstance(priors, Mapping)
        and isinstance(priors.get("sigma"), int | float)
        and not priors["sigma"]
    ):
        return KnownErrors(True), {name: own for name, own in priors.items() if name != "sigma"}
    return KnownErrors(), priors
