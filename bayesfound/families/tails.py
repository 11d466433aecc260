"""Log probabilities of tails and intervals, which keep their digits and derivatives far out."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special as jax_special
from jax.custom_derivatives import SymbolicZero

from bayesfound.base.arrays import AnyArray, namespace
from bayesfound.families.base import Tails
from bayesfound.families.links import special_function

_NEVER = -1e30  # The log of a probability of 0, which must not be infinite to be differentiated.
_TINY = 1e-300
_LINEAR_BELOW, _GREATEST_LOG = -30.0, 200.0
_SHAPE_STEP = 2e-3  # Of a log shape, over its effect's scale.


def log1mexp(x: AnyArray) -> AnyArray:
    """Return log(1 − exp x), for x ≤ 0."""
    xp = namespace(x)
    return xp.log(-xp.expm1(xp.minimum(x, -xp.finfo(xp.result_type(x, float)).tiny)))


def log_between(lower: Tails, upper: Tails) -> AnyArray:
    """Return log P(a < Y ≤ b), from whichever tail is the smaller."""
    is_left = upper[0] < lower[1]
    whole, less = jnp.where(is_left, upper[0], lower[1]), jnp.where(is_left, lower[0], upper[1])
    return whole + log1mexp(less - whole)


def open_ended(tails: Tails, is_below: AnyArray, is_above: AnyArray) -> Tails:
    """Put in the tails of the points that lie below or above every response."""
    return (
        jnp.where(is_below, _NEVER, jnp.where(is_above, 0, tails[0])),
        jnp.where(is_below, 0, jnp.where(is_above, _NEVER, tails[1])),
    )


class Standard(NamedTuple):
    """A distribution with no parameters. Its functions work in NumPy and in JAX."""

    log_density: Callable[[AnyArray], AnyArray]
    log_tails: Callable[[AnyArray], Tails]
    quantile: Callable[[AnyArray], AnyArray]

    def cdf(self, z: AnyArray) -> AnyArray:
        return -namespace(z).expm1(self.log_tails(z)[1])


def _softplus(z: AnyArray) -> AnyArray:
    return namespace(z).logaddexp(z, 0)


def _exp(z: AnyArray) -> AnyArray:
    return namespace(z).exp(namespace(z).minimum(z, _GREATEST_LOG))


def _minimum_tails(z: AnyArray) -> Tails:
    inside = namespace(z).maximum(z, _LINEAR_BELOW)
    return log1mexp(-_exp(inside)) + (z - inside), -_exp(z)


def _minimum_quantile(q: AnyArray) -> AnyArray:
    return namespace(q).log(-namespace(q).log1p(-q))


NORMAL = Standard(
    lambda z: -(z**2 + math.log(2 * math.pi)) / 2,
    lambda z: (special_function("log_ndtr")(z), special_function("log_ndtr")(-z)),
    special_function("ndtri"),
)
LOGISTIC = Standard(
    lambda z: z - 2 * _softplus(z),
    lambda z: (z - _softplus(z), -_softplus(z)),
    special_function("logit"),
)
# Gumbel's distributions of the least and of the greatest of many.
MINIMUM = Standard(lambda z: z - _exp(z), _minimum_tails, _minimum_quantile)
MAXIMUM = Standard(
    lambda z: -z - _exp(-z), lambda z: _minimum_tails(-z)[::-1], lambda q: -_minimum_quantile(1 - q)
)


def _with_derivatives(
    tails: Callable[..., AnyArray], log_density: Callable[..., AnyArray]
) -> Callable[..., Tails]:
    """JAX cannot differentiate these functions in their shapes, so those get differences."""

    @jax.custom_jvp
    def logs(x: AnyArray, *shapes: AnyArray) -> AnyArray:
        return jnp.log(jnp.maximum(tails(x, *shapes), _TINY))

    @partial(logs.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[AnyArray, AnyArray]:
        (x, *shapes), value = primals, logs(*primals)
        total = jnp.zeros_like(value)
        if not isinstance(tangents[0], SymbolicZero):
            rates = jnp.exp(log_density(x, *shapes) - value)
            total += jnp.stack([rates[0], -rates[1]]) * tangents[0][None]
        for j, (shape, tangent) in enumerate(zip(shapes, tangents[1:], strict=True)):
            if not isinstance(tangent, SymbolicZero):
                step = jax.lax.stop_gradient(_SHAPE_STEP * shape / jnp.sqrt(1 + shape))
                moved = [jnp.stack([each, each]) for each in primals]
                moved[1 + j] += jnp.stack([step, -step])
                sides = logs(*moved)
                total += (sides[:, 0] - sides[:, 1]) * (tangent / (2 * step))[None]
        return value, total

    def both(*arguments: AnyArray) -> Tails:
        lower, upper = logs(*jnp.broadcast_arrays(*(1.0 * each for each in arguments)))
        return lower, upper

    return both


gamma_tails = _with_derivatives(
    lambda x, a: jnp.stack([jax_special.gammainc(a, x), jax_special.gammaincc(a, x)]),
    lambda x, a: ((a - 1) * jnp.log(x) - x - jax_special.gammaln(a))[None],
)
"""Those of Gamma(a, 1) at x."""

beta_tails = _with_derivatives(
    lambda x, a, b: jax_special.betainc(
        jnp.stack([a, b]), jnp.stack([b, a]), jnp.stack([x, 1 - x])
    ),
    lambda x, a, b: ((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - _log_beta(a, b))[None],
)
"""Those of Beta(a, b) at x."""


def _log_beta(a: AnyArray, b: AnyArray) -> AnyArray:
    return jax_special.gammaln(a) + jax_special.gammaln(b) - jax_special.gammaln(a + b)
