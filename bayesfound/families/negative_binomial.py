"""Overdispersed counts, with variance μ + μ²/θ."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Values, are_counts
from bayesfound.families.poisson import COUNTS, draw_counts
from bayesfound.priors.scalar import default_prior

_SHIFT = 8


@jax.custom_jvp
def _log_rising(theta: AnyArray, count: AnyArray) -> AnyArray:
    """Return log Γ(θ + y)/(Γ(θ)·θʸ), which tends to 0 as θ grows.

    A difference of two log-gammas would cancel there. Both arguments are raised by `_SHIFT`,
    where Stirling's series is good to 1e-11, and its leading terms are subtracted by hand.
    """

    def remainder(x: AnyArray) -> AnyArray:
        square = x**-2
        return (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / x

    raised = theta + _SHIFT
    total = (raised + count - 0.5) * jnp.log1p(count / raised) - count
    total += count * jnp.log1p(_SHIFT / theta) + remainder(raised + count) - remainder(raised)
    ratios = [1 + count / (theta + i) for i in range(_SHIFT)]
    return total - jnp.log(math.prod(ratios[::2])) - jnp.log(math.prod(ratios[1::2]))


@jax.custom_jvp
def _rising_slope(theta: AnyArray, count: AnyArray) -> AnyArray:

    def excess(x: AnyArray) -> AnyArray:
        """ψ(x) − log x."""
        square = 1 / (x + _SHIFT) ** 2
        series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
        shifted = sum(1 / (x + i) for i in range(_SHIFT))
        return jnp.log1p(_SHIFT / x) - 0.5 / (x + _SHIFT) - series - shifted

    return excess(theta + count) - excess(theta) + jnp.log1p(count / theta) - count / theta


def _rising_curvature(theta: AnyArray, count: AnyArray) -> AnyArray:
    def excess(x: AnyArray) -> AnyArray:
        """ψ′(x) − 1/x."""
        raised = x + _SHIFT
        square = 1 / raised**2
        series = square * (0.5 + (1 / 6 - square * (1 / 30 - square / 42)) / raised)
        return sum(1 / (x + i) ** 2 for i in range(_SHIFT)) + series - _SHIFT / (x * raised)

    return excess(theta + count) - excess(theta) + (count / theta) ** 2 / (theta + count)


# JAX's own derivatives of those series take half as long again to compile.
_log_rising.defjvps(lambda step, _, theta, count: step * _rising_slope(theta, count), None)
_rising_slope.defjvps(lambda step, _, theta, count: step * _rising_curvature(theta, count), None)


class _NegativeBinomial(dist.NegativeBinomial2):
    pytree_data_fields = ("log_mean",)

    def __init__(self, log_mean: AnyArray, theta: AnyArray) -> None:
        self.log_mean = log_mean
        super().__init__(jnp.exp(log_mean), theta, validate_args=False)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        theta = self.concentration
        excess = jax.nn.softplus(self.log_mean - jnp.log(theta))
        constant = _log_rising(theta, value) - gammaln(value + 1.0)
        return value * self.log_mean - (value + theta) * excess + constant


@record("family/negative_binomial", FAMILY_FIELDS)
@dataclass(frozen=True)
class NegativeBinomial(Family):
    name = "negative_binomial"
    links = ("log",)
    is_mean_linked = True
    parameters = (
        Parameter("theta", default_prior(dist.LogNormal, 1.5, 2.5), typical=4.0, limit=1e8),
    )
    response = "count"
    support = COUNTS

    def allows(self, observed: Array, precision: Array) -> Array:
        return are_counts(observed)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return _NegativeBinomial(eta, values["theta"])

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        theta = values["theta"]
        return special.betainc(theta, y + 1, theta / (theta + self.inverse_link(eta)))

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return draw_counts(
            rng, self.inverse_link(eta) * rng.gamma(values["theta"]) / values["theta"]
        )
