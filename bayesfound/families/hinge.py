"""The support vector machine's loss, max(0, 1 − sη) with s = ±1, in place of −log likelihood."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Corners, Family, Means, Values
from bayesfound.families.bernoulli import Bernoulli

_ROUNDING = 0.35  # The width of the smoothed corner.


class _Margin(dist.Distribution):
    """It does not sum to 1 over the two outcomes, so a draw is simply the side that η is on."""

    support = constraints.boolean
    pytree_data_fields = ("eta",)
    pytree_aux_fields = ("is_rounded",)

    def __init__(self, eta: AnyArray, is_rounded: bool) -> None:
        self.eta, self.is_rounded = eta, is_rounded
        super().__init__(jnp.shape(eta), validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return jnp.broadcast_to(self.eta > 0, self.shape(sample_shape)).astype(int)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        shortfall = 1 - (2 * value - 1) * self.eta
        if self.is_rounded:
            return -_ROUNDING * jax.nn.softplus(shortfall / _ROUNDING)
        return -jnp.maximum(shortfall, 0)


@record("family/hinge", f"{FAMILY_FIELDS} is_rounded")
@dataclass(frozen=True)
class Hinge(Bernoulli):
    is_rounded: bool = field(default=False, kw_only=True, repr=False)

    name = "hinge"
    links = ("margin",)
    has_corner = True
    is_normalised = False

    def smoothed(self) -> Family:
        return replace(self, is_rounded=True)

    def corners(self, observed: Array, precision: Array, parameters: Array) -> Corners:
        return Corners(2 * observed - 1, observed - 1, observed)

    def centres(self, means: Means) -> list[float]:
        return [-means.offset]

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return _Margin(eta, self.is_rounded)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        """It has no probabilities, so a rank says only whether the side was right."""
        return np.where(y > 0, 1.0, eta <= 0)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return eta > 0

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        """Return the rounded loss's curvature, averaged over the outcomes as it weighs them."""
        sides = jax.nn.sigmoid((1 - jnp.stack([eta, -eta])) / _ROUNDING)
        chances = jax.nn.sigmoid(2 * jnp.stack([eta, -eta]))
        return (chances * sides * (1 - sides)).sum(axis=0) / _ROUNDING
