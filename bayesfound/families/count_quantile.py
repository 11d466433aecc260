"""The quantiles of any family of counts, from its distribution function."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from bayesfound.base.arrays import AnyArray, Array

_LARGEST = 1e15
_SLACK = 1e-12  # So that rounding cannot push an exact probability below its level.


def count_quantile(
    family: Any, q: float, eta: Array, values: Mapping[str, Array], precision: AnyArray
) -> Array:
    """Bracket it in steps that double from a first guess, and then bisect."""
    mean, variance = family.moments(eta, values, precision)
    eta, precision, *parameters = map(
        np.ravel, np.broadcast_arrays(eta, precision, *values.values())
    )
    with np.errstate(invalid="ignore", over="ignore"):
        # Wilson and Hilferty's quantile of the gamma distribution with these moments.
        ninth = variance / (9 * np.maximum(mean, _SLACK) ** 2)
        cube = np.maximum(1 - ninth + np.sqrt(ninth) * special.ndtri(q), 0) ** 3
        trial = np.round(mean * cube).ravel()
    # It is above `low`, and at most `high`. Past `_LARGEST`, the first trial stands.
    low, high = np.full(len(trial), -1.0), np.where(trial < _LARGEST, np.inf, trial)
    places, step = np.flatnonzero(trial < _LARGEST), 1.0
    while len(places):
        y, own = (
            trial[places],
            {name: x[places] for name, x in zip(values, parameters, strict=True)},
        )
        is_enough = ~(family.cdf(y, eta[places], own, precision[places]) < q - _SLACK) | (
            y > _LARGEST
        )
        high[places[is_enough]], low[places[~is_enough]] = y[is_enough], y[~is_enough]
        below, above = low[places], high[places]
        middle = np.floor((below + above) / 2)
        trial[places] = np.where(
            is_enough, np.maximum(above - step, middle), np.minimum(below + step, middle)
        )
        places, step = places[above - below > 1], 2 * step
    return high.reshape(mean.shape)
