"""The prior of one parameter, and the distributions of the defaults."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import betaln
from jax.tree_util import Partial
from numpyro.distributions import constraints

from bayesfound.base.arrays import AnyArray
from bayesfound.base.records import record

type Support = tuple[float, float]

DEFAULT_WIDTH = 2.5
POSITIVE: Support = (0.0, math.inf)
CORRELATION: Support = (-1.0, 1.0)
SHARE: Support = (0.0, 1.0)


@record("prior/jeffreys")
class Jeffreys(dist.ImproperUniform):
    """The improper density 1/x on the positive numbers."""

    def __init__(self) -> None:
        super().__init__(constraints.positive, (), ())

    def log_prob(self, value: AnyArray) -> AnyArray:
        return -jnp.log(value)


@record("prior/half")
class Half(dist.Distribution):
    """The positive half of a distribution that is symmetric about zero."""

    support = constraints.positive
    pytree_data_fields = ("whole",)

    def __init__(self, whole: dist.Distribution) -> None:
        self.whole = whole
        super().__init__(validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return jnp.abs(self.whole.sample(key, sample_shape))

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return self.whole.log_prob(value) + math.log(2)


@record("prior/symmetric_beta")
class SymmetricBeta(dist.Distribution):
    """The density ∝ (1 − r²)^(concentration − 1), which LKJ gives each partial correlation."""

    support = constraints.interval(-1.0, 1.0)
    pytree_data_fields = ("concentration",)

    def __init__(self, concentration: AnyArray) -> None:
        self.concentration = concentration
        super().__init__(validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return 2 * jax.random.beta(key, self.concentration, self.concentration, sample_shape) - 1

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return (self.concentration - 1) * jnp.log1p(-(value**2)) - betaln(0.5, self.concentration)


@record("prior/positive_beta")
class PositiveBeta(SymmetricBeta):
    """The positive half of that."""

    support = constraints.unit_interval

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return jnp.abs(super().sample(key, sample_shape))

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return super().log_prob(value) + math.log(2)


@record("prior", "kind text build unit bounds value centre normal")
@dataclass(frozen=True, eq=False)
class Prior:
    """The prior of one parameter: parameter / `unit` ~ ``build()``, between `bounds`.

    `build` is a pytree that makes the distribution inside a trace, in that trace's precision.
    A default prior on a coefficient has none, because those coefficients share a joint prior.
    """

    kind: Literal["default", "flat", "jeffreys", "fixed", "given"]
    text: str
    build: Any = None
    unit: float = 1.0
    bounds: tuple[float, float] = (-math.inf, math.inf)
    value: float = math.nan
    centre: float = 0.0  # Where a search for its mode should start.
    normal: tuple[float, float] | None = None

    @property
    def is_proper(self) -> bool:
        return self.kind not in ("flat", "jeffreys")


@record("prior/half_t")
def standard_half_t() -> dist.Distribution:
    return Half(dist.StudentT(3.0, validate_args=False))


@record("prior/flat_positive")
def flat_positive() -> dist.Distribution:
    return dist.ImproperUniform(constraints.positive, (), ())


@record("prior/numpyro", "kind")
@dataclass(frozen=True)
class Unvalidated:
    """Makes a `kind` of distribution without checking its arguments, which may be traced."""

    kind: Any

    def __call__(self, *arguments: AnyArray) -> dist.Distribution:
        return self.kind(*arguments, validate_args=False)


DEFAULT = Prior("default", "default")
FLAT = Prior("flat", "flat")
_HALF_T = Partial(standard_half_t)
FLAT_SCALE = Prior("flat", "flat", Partial(flat_positive), bounds=POSITIVE)


def default_prior(kind: Any, *arguments: float, unit: float = 1.0, text: str = "") -> Prior:
    """Return a default prior on the positive numbers: `unit` times ``kind(*arguments)``."""
    text = text or f"{kind.__name__}({', '.join(f'{value:g}' for value in arguments)})"
    return Prior("default", text, Partial(Unvalidated(kind), *arguments), unit, POSITIVE)


def fixed_at(value: float) -> Prior:
    return Prior("fixed", f"fixed at {value:g}", value=value)


def half_t(size: float) -> Prior:
    """Return the default prior of a scale: half-Student-t(3, 2.5·size)."""
    width = DEFAULT_WIDTH * size
    return Prior("default", f"HalfStudentT(3, {width:.4g})", _HALF_T, width, POSITIVE)


def correlation_prior(is_signed: bool) -> Prior:
    """Return the density ∝ 1 − ρ², which keeps a mode off ±1, or else its positive half."""
    if is_signed:
        return Prior("default", "∝ 1 − ρ²", Partial(SymmetricBeta, 2.0), bounds=CORRELATION)
    return Prior("default", "∝ 1 − ρ², above 0", Partial(PositiveBeta, 2.0), bounds=SHARE)


@record("prior/given")
def as_given(distribution: dist.Distribution) -> dist.Distribution:
    return distribution


@record("prior/above_zero")
def above_zero(distribution: Any) -> dist.Distribution:
    return dist.TruncatedDistribution(distribution, low=0.0)


@record("prior/between")
def between(distribution: Any, lower: float, upper: float) -> dist.Distribution:
    return dist.TruncatedDistribution(distribution, lower, upper)


@record("prior/bounded_normal")
def normal_within(sd: AnyArray, reach: AnyArray) -> dist.Distribution:
    return dist.TruncatedNormal(0.0, sd, low=-reach, high=reach, validate_args=False)


def bounded_normal(sd: float, reach: float) -> Prior:
    """Return a default prior about 0 for a parameter that lies within ±`reach`."""
    text = f"Normal(0, {sd:g}), within ±{reach:g}"
    return Prior("default", text, Partial(normal_within, sd, reach), bounds=(-reach, reach))


def uniform(lower: float, upper: float) -> Prior:
    build = Partial(Unvalidated(dist.Uniform), lower, upper)
    return Prior("default", "uniform", build, bounds=(lower, upper))
