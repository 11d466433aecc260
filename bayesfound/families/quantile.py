"""The asymmetric Laplace density ∝ exp(−ρ(y − η)/σ), whose mode is quantile regression."""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betaln

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Corners, Family, Parameter, Values

# The width of the smoothed corner, as a share of the scale of the density's steeper side.
_ROUNDING = 0.35


class _Rounded(dist.Distribution):
    """The density with max(r, 0) replaced by h·softplus(r/h) (Fasiolo et al. 2021)."""

    def __init__(self, loc: AnyArray, scale: AnyArray, kink: tuple[float, float]) -> None:
        self.loc, self.scale, self.kink = loc, scale, kink
        super().__init__(validate_args=False)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        (lower, upper), residual = self.kink, (value - self.loc) / self.scale
        width = _ROUNDING / max(-lower, upper)
        loss = lower * residual + (upper - lower) * width * jax.nn.softplus(residual / width)
        return -loss - jnp.log(width * self.scale) - betaln(-lower * width, upper * width)


@record("family/quantile", f"{FAMILY_FIELDS} q sandwich is_rounded")
@dataclass(frozen=True)
class Quantile(Family):
    """Models the `q` quantile of the response. ρ(r) is q·r above 0 and (q − 1)·r below.

    Few responses have this density, so with `sandwich` a posterior's draws are adjusted until
    their intervals cover the quantile. Without it they are the density's own posterior.
    """

    q: float
    sandwich: bool = field(default=True, kw_only=True)
    is_rounded: bool = field(default=False, kw_only=True, repr=False)

    name = "quantile"
    links = ("identity",)
    is_mean_linked = True
    parameters = (Parameter("sigma"),)
    dispersion = 1
    has_quick_cdf = True
    has_corner = True
    is_believed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.q, Real) or not 0 < float(self.q) < 1:
            raise BayesfoundError(f"A quantile must lie between 0 and 1, not {self.q!r}.")
        object.__setattr__(self, "q", float(self.q))

    @property
    def title(self) -> str:
        return f"{self.q:g} quantile"

    @property
    def sandwich_level(self) -> float | None:
        return self.q if self.sandwich and not self.is_believed else None

    @property
    def kink(self) -> tuple[float, float]:
        """The slopes of −log density in (y − η)/σ."""
        return self.q - 1, self.q

    def corners(self, observed: Array, precision: Array, parameters: Array) -> Corners:
        return Corners(observed, *np.outer(self.kink, np.sqrt(precision) / parameters[0]))

    def smoothed(self) -> Family:
        return replace(self, is_rounded=True)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        scale = values["sigma"] / jnp.sqrt(precision)
        if self.is_rounded:
            return _Rounded(eta, scale, self.kink)
        steepness = self.kink[1] - self.kink[0]
        return dist.AsymmetricLaplaceQuantile(eta, scale / steepness, self.q, validate_args=False)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return -self.kink[0] * self.kink[1] * precision / values["sigma"] ** 2
