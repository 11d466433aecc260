"""The mean of a prediction over the population of groups, whose effects are normal."""

from functools import cache

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.results.prediction.quantity import Quantity

# The trapezoid rule's error falls as exp(−c/(sd·step)), and at these steps is about 10⁻⁵.
_STEP_TIMES_SD, _STEPS, _REACH = 1.2, (0.1, 0.9), 5.4
# For several classes: quasi-random points for each row of one draw, or for all the rows of many.
_POINTS = 1024
_POINTS_IN_MANY_DRAWS = 256
_GREATEST_LOG = 200.0  # Keeps a wild draw's mean finite, so that differences are numbers.
_WIDE_SD = 0.95  # The quantile of the draws' sds that sets the step.
_USUAL_NODES = 12


def cost_of_integrating(quantity: Quantity) -> int:
    """Return about how many times `population_mean` applies the inverse link to each value."""
    return 1 if quantity.is_logarithmic else _USUAL_NODES


def population_mean(quantity: Quantity, means: Array, variances: Array) -> Array:
    """Return E quantity(η) for independent normal predictors. Both have shape (K, rows, draws).

    For classes in many draws the rows share the points out, so that only their average is close.
    """
    if quantity.is_logarithmic:
        return quantity.of(means + np.minimum(variances / 2, _GREATEST_LOG))
    sds, (count, rows, draws) = np.sqrt(variances), means.shape
    if quantity.classes is None:
        wide = np.quantile(sds[quantity.predictor, 0], _WIDE_SD)
        step = np.clip(_STEP_TIMES_SD / max(wide, 1e-9), *_STEPS)
        nodes = step * np.arange(-(side := np.ceil(_REACH / step)), side + 1)
        weights = special.softmax(-(nodes**2) / 2)
    elif draws == 1:
        nodes, weights = _normal_points(count)[..., None, None], np.full(_POINTS, 1 / _POINTS)
    else:
        each = 2 * -(-_POINTS_IN_MANY_DRAWS // (2 * rows))
        nodes = np.resize(_normal_points(count), (rows, each, count)).transpose(1, 2, 0)[..., None]
        weights = np.full(each, 1 / each)
    total = np.zeros(1)
    for node, weight in zip(nodes, weights, strict=True):
        total = total + weight * quantity.of(means + node * sds)
    return total


@cache
def _normal_points(dimensions: int) -> Array:
    """Return Sobol' points as standard normals, each followed by its opposite."""
    from scipy.stats import qmc

    half = special.ndtri(qmc.Sobol(dimensions, rng=0).random(_POINTS // 2))
    return np.stack([half, -half], axis=1).reshape(_POINTS, dimensions)
