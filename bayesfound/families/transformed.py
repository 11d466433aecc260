"""Families in which a rising function of the response has a standard distribution."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from numpyro.distributions import Distribution
from scipy import special

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.families.base import Family, Tails, Values
from bayesfound.families.density import Density
from bayesfound.families.tails import Standard

TIMES = "numbers above 0. For a time that is only known to be short, write interval(0, hi)"
_LEAST_SHARE = 1e-16


@dataclass(frozen=True)
class Transformed(Family):
    """`standardised` and `restored` work in NumPy and in JAX, and give all the rest."""

    standard: ClassVar[Standard]

    has_information = False
    is_orthogonal = False

    @abstractmethod
    def standardised(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """Return z, and log dz/dy."""

    @abstractmethod
    def restored(self, z: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        """Return the y that has this z."""

    @abstractmethod
    def mean_and_variance(
        self, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]: ...

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        at = eta, values, precision

        def log_prob(y: AnyArray) -> AnyArray:
            z, log_slope = self.standardised(y, *at)
            return self.standard.log_density(z) + log_slope

        def draw(key: Any, shape: tuple[int, ...]) -> AnyArray:
            shares = jax.random.uniform(key, shape, minval=_LEAST_SHARE)
            return self.restored(self.standard.quantile(shares), *at)

        return Density(at, log_prob, draw, lambda: self.mean_and_variance(*at))

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        return self.standard.log_tails(self.standardised(y, eta, values, precision)[0])

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.standard.cdf(self.standardised(y, eta, values, precision)[0])

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        with np.errstate(all="ignore"):
            return self.restored(self.standard.quantile(np.asarray(q)), eta, values, precision)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.quantile(special.ndtr(rng.standard_normal(len(eta))), eta, values, precision)

    def moments(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        with np.errstate(all="ignore"):
            return np.array(np.broadcast_arrays(*self.mean_and_variance(eta, values, precision)))

    def allows(self, observed: Array, precision: Array) -> Array:
        return observed > self.ends[0]


def log1p_ratio(x: AnyArray) -> AnyArray:
    """Return log(1 + x)/x, also near 0."""
    return _ratio(namespace(x).log1p, x, 1 - x * (1 / 2 - x * (1 / 3 - x / 4)))


def expm1_ratio(x: AnyArray) -> AnyArray:
    """Return (exp x − 1)/x, also near 0."""
    return _ratio(namespace(x).expm1, x, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)))


def _ratio(function: Callable[[AnyArray], AnyArray], x: AnyArray, series: AnyArray) -> AnyArray:
    xp, is_small = namespace(x), abs(x) < 2e-3
    return xp.where(is_small, series, function(safe := xp.where(is_small, 1, x)) / safe)
