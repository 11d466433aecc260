"""The quantiles of any family, from its distribution function."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from scipy import special

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.families.evaluation import on_arrays

_LARGEST = 1e15
_SLACK = 1e-12  # So that rounding cannot push an exact probability below its level.
_DOUBLINGS, _BISECTIONS = 60, 40


def count_quantile(
    family: Any, q: AnyArray, eta: Array, values: Mapping[str, Array], precision: AnyArray
) -> Array:
    """Bracket it in steps that double from a first guess, and then bisect."""
    mean, variance = family.moments(eta, values, precision)
    arrays = np.broadcast_arrays(mean, variance, q, eta, precision, *values.values())
    mean, variance, q, eta, precision, *parameters = map(np.ravel, arrays)
    with np.errstate(invalid="ignore", over="ignore"):
        # Wilson and Hilferty's quantile of the gamma distribution with these moments.
        ninth = variance / (9 * np.maximum(mean, _SLACK) ** 2)
        root = 1 - ninth + np.sqrt(ninth) * special.ndtri(q.clip(_SLACK, 1 - _SLACK))
        trial = np.round(mean * np.maximum(root, 0) ** 3)
    # It is above `low`, and at most `high`. Past `_LARGEST`, the first trial stands.
    low, high = np.full(len(trial), -1.0), np.where(trial < _LARGEST, np.inf, trial)
    places, step = np.flatnonzero(trial < _LARGEST), 1.0
    while len(places):
        y, own = (
            trial[places],
            {name: x[places] for name, x in zip(values, parameters, strict=True)},
        )
        is_enough = ~(family.cdf(y, eta[places], own, precision[places]) < q[places] - _SLACK) | (
            y > _LARGEST
        )
        high[places[is_enough]], low[places[~is_enough]] = y[is_enough], y[~is_enough]
        below, above = low[places], high[places]
        middle = np.floor((below + above) / 2)
        trial[places] = np.where(
            is_enough, np.maximum(above - step, middle), np.minimum(below + step, middle)
        )
        places, step = places[above - below > 1], 2 * step
    return high.reshape(arrays[0].shape)


def continuous_quantile(
    family: Any, q: AnyArray, eta: Array, values: Mapping[str, Array], precision: AnyArray
) -> Array:
    """Widen a bracket about the mean until it holds the quantile, and then bisect."""
    mean, variance = family.moments(eta, values, precision)
    centre = np.broadcast_to(np.where(np.isfinite(mean), mean, 0), np.broadcast(mean, q).shape)
    reach = np.where(np.isfinite(variance) & (variance > 0), variance, 1) ** 0.5 + 0 * centre

    def is_enough(y: Array) -> Array:
        return ~(family.at_most(y, eta, values, precision) < q)

    for _ in range(_DOUBLINGS):
        if (holds := is_enough(centre + reach) & ~is_enough(centre - reach)).all():
            break
        reach = np.where(holds, reach, 2 * reach)
    low, high = np.maximum(centre - reach, family.ends[0]), centre + reach
    high = np.where(is_enough(low), low, high)
    for _ in range(_BISECTIONS):
        is_past = is_enough(middle := (low + high) / 2)
        low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
    return high


def summed_cdf(
    family: Any, y: Array, eta: Array, values: Mapping[str, Array], precision: AnyArray
) -> Array:
    """Return the distribution function of counts, by adding their probabilities up."""
    y, eta, precision, *parameters = np.broadcast_arrays(y, eta, precision, *values.values())
    total = np.zeros(y.shape)
    for count in range(int(y.max(initial=0)) + 1):
        if not (is_open := (y >= count) & (total < 1 - _SLACK)).any():
            break
        own = {name: x[is_open] for name, x in zip(values, parameters, strict=True)}
        total[is_open] += on_arrays(_mass, family, eta[is_open], own, precision[is_open], count)
    return np.minimum(total, 1)


def _mass(distribution: Distribution, count: AnyArray) -> AnyArray:
    return jnp.exp(distribution.log_prob(count))
