"""A NumPyro distribution made of a family's own functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bayesfound.base.arrays import AnyArray
from bayesfound.families.base import Values

_MOST_REJECTIONS = 1000


class Density(dist.Distribution):
    """`draw` takes a key and a shape. `moments` gives the mean and variance, if they are known."""

    def __init__(
        self,
        arguments: tuple[AnyArray, Values, AnyArray],
        log_prob: Callable[[AnyArray], AnyArray],
        draw: Callable[[Any, tuple[int, ...]], AnyArray],
        moments: Callable[[], Any] | None = None,
    ) -> None:
        eta, values, precision = arguments
        self._log_prob, self._draw, self._moments = log_prob, draw, moments
        shapes = map(jnp.shape, (eta, precision, *values.values()))
        super().__init__(jnp.broadcast_shapes(*shapes), validate_args=False)

    support = constraints.real

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return self._log_prob(jnp.asarray(value, float))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return self._draw(key, (*sample_shape, *self.batch_shape))

    @property
    def mean(self) -> AnyArray:
        return jnp.broadcast_to(self._moments()[0] if self._moments else np.nan, self.batch_shape)

    @property
    def variance(self) -> AnyArray:
        return jnp.broadcast_to(self._moments()[1] if self._moments else np.nan, self.batch_shape)


def draw_from(distribution: dist.Distribution, key: Any, shape: tuple[int, ...]) -> AnyArray:
    return 1.0 * distribution.expand(shape).sample(key)


def draw_within(
    distribution: dist.Distribution,
    lower: AnyArray,
    upper: AnyArray,
    key: Any,
    shape: tuple[int, ...],
) -> AnyArray:
    """Draw by rejection. Where that keeps failing, the mass is at the nearer bound."""
    lower, upper = (jnp.broadcast_to(x, shape) for x in (lower, upper))

    def redraw(state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        count, y = state
        fresh = draw_from(distribution, jax.random.fold_in(key, count), shape)
        return count + 1, jnp.where((y >= lower) & (y <= upper), y, fresh)

    def is_unfinished(state: tuple[AnyArray, AnyArray]) -> AnyArray:
        return (state[0] < _MOST_REJECTIONS) & ~((state[1] >= lower) & (state[1] <= upper)).all()

    drawn = jax.lax.while_loop(is_unfinished, redraw, (0, jnp.full(shape, np.nan)))[1]
    return jnp.clip(drawn, lower, upper)
