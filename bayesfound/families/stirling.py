"""Logs of factorials, from Stirling's series."""

import math

import jax
import jax.numpy as jnp

from bayesfound.base.arrays import AnyArray

_SHIFT = 8


def _remainder(x: AnyArray) -> AnyArray:
    """Of Stirling's series."""
    square = x**-2
    return (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / x


def log_gamma(x: AnyArray) -> AnyArray:
    """Return log Γ(x) to 1e-10, in a form whose derivatives are far cheaper than JAX's own."""
    raised, ends = x + 6, x * (x + 5)
    stirling = (raised - 0.5) * jnp.log(raised) - raised + math.log(2 * math.pi) / 2
    return stirling + _remainder(raised) - jnp.log(ends * (ends + 4) * (ends + 6))


@jax.custom_jvp
def log_rising(theta: AnyArray, count: AnyArray) -> AnyArray:
    """Return log Γ(θ + y)/(Γ(θ)·θʸ), which tends to 0 as θ grows.

    A difference of two log-gammas would cancel there. Both arguments are raised by `_SHIFT`,
    where Stirling's series is good to 1e-11, and its leading terms are subtracted by hand.
    """

    raised = theta + _SHIFT
    total = (raised + count - 0.5) * jnp.log1p(count / raised) - count
    total += count * jnp.log1p(_SHIFT / theta) + _remainder(raised + count) - _remainder(raised)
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
log_rising.defjvps(lambda step, _, theta, count: step * _rising_slope(theta, count), None)
_rising_slope.defjvps(lambda step, _, theta, count: step * _rising_curvature(theta, count), None)
