"""The mean of a prediction over the population of groups, whose effects are normal."""

from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.results.prediction.quantity import Quantity

# The trapezoid rule's error falls as exp(−c/(sd·step)), and at these steps is about 10⁻⁵.
_STEP_TIMES_SD, _STEPS, _REACH = 1.2, (0.02, 0.9), 5.4
# Where the sd is below the quantity's `bend`, Gauss–Hermite's rule does as well with fewer nodes.
_FEWEST_NODES, _NODES_PER_SD = 4, 6
_MOST_EXTRA_REACH = 5.0  # exp(sd·z) moves the integrand's peak out to z = sd.
# For several classes: quasi-random points for each row of one draw, or for all the rows of many.
_POINTS, _POINTS_IN_MANY_DRAWS, _SHARED_COST = 1024, 256, 12
_GREATEST_LOG = 200.0  # Keeps a wild draw's mean finite, so that differences are numbers.
_WIDE_SD = 0.95  # The quantile of the draws' sds, in the widest row, that sets the step.


@dataclass(frozen=True, eq=False)
class Rule:
    """Gives E quantity(η) for independent normal predictors, by a closed form or by `nodes`.

    One rule serves all rows, so that a difference between two does not hold two rules' errors.
    """

    nodes: Array = field(default_factory=lambda: np.zeros((0, 0)))  # (count, K)
    weights: Array = field(default_factory=lambda: np.zeros(0))
    # Whether, in many draws, the rows share quasi-random points, so that only their mean is close.
    is_shared: bool = False

    @property
    def cost(self) -> int:
        """About how many times it evaluates the quantity for each value."""
        return _SHARED_COST if self.is_shared else max(1, len(self.nodes))

    def __call__(self, quantity: Quantity, sums: Array) -> Array:
        """`sums` has shape (K, rows, draws), or 2K if the predictors' variances follow."""
        if len(sums) == len(quantity.model.parts):
            return quantity.of(sums)
        means, variances = np.split(sums, 2)
        if self.is_shared:
            nodes, weights = _shared_points(*means.shape)
        elif self.nodes.size:
            nodes, weights = self.nodes[..., None, None], self.weights
        else:
            rates = np.ones((len(means), 1, 1))
            rates[quantity.predictor] = quantity.exponent
            return quantity.of(means + np.minimum(rates**2 * variances / 2, _GREATEST_LOG) / rates)
        sds, total = np.sqrt(variances), np.zeros(1)
        for node, weight in zip(nodes, weights, strict=True):
            total = total + weight * quantity.of(means + node * sds)
        return total


def rule_for(quantity: Quantity, sums: Array) -> Rule:
    """Return a rule that suits some typical rows, given as a `Rule` takes them."""
    if len(sums) == len(quantity.model.parts) or quantity.exponent:
        return Rule()
    if quantity.model.family.is_by_class:
        return Rule(is_shared=True)
    means, variances = np.split(sums, 2)
    has_corner = quantity.kind == "survival" and quantity.model.family.has_corner
    bend, is_smooth = quantity.bend(means), not (quantity.is_stepped or has_corner)
    lines = [
        _line(sd, bend, quantity.is_exponential, is_smooth)
        if k == quantity.predictor
        else _line(sd, 1.0, True, is_smooth)
        for k, sd in enumerate(np.quantile(np.sqrt(variances).max(axis=1), _WIDE_SD, axis=1))
    ]
    nodes, weights = (np.array(list(product(*each))) for each in zip(*lines, strict=True))
    return Rule(nodes, weights.prod(axis=1) / weights.prod(axis=1).sum())


def _line(sd: float, bend: float, is_exponential: bool, is_smooth: bool) -> tuple[Array, Array]:
    """Return nodes and relative weights for one standard normal."""
    if sd == 0:
        return np.zeros(1), np.ones(1)
    if sd < bend and is_smooth:
        return special.roots_hermitenorm(_FEWEST_NODES + round(_NODES_PER_SD * sd / bend))
    step = np.clip(_STEP_TIMES_SD * bend / sd, *_STEPS)
    side = np.ceil((_REACH + min(sd, _MOST_EXTRA_REACH) * is_exponential) / step)
    nodes = step * np.arange(-side, side + 1)
    return nodes, np.exp(-(nodes**2) / 2)


def _shared_points(count: int, rows: int, draws: int) -> tuple[Array, Array]:
    if draws == 1:
        return _normal_points(count)[..., None, None], np.full(_POINTS, 1 / _POINTS)
    each = 2 * -(-_POINTS_IN_MANY_DRAWS // (2 * rows))
    nodes = np.resize(_normal_points(count), (rows, each, count)).transpose(1, 2, 0)[..., None]
    return nodes, np.full(each, 1 / each)


@cache
def _normal_points(dimensions: int) -> Array:
    """Return Sobol' points as standard normals, each followed by its opposite."""
    from scipy.stats import qmc

    half = special.ndtri(qmc.Sobol(dimensions, rng=0).random(_POINTS // 2))
    return np.stack([half, -half], axis=1).reshape(_POINTS, dimensions)
