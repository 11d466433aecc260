"""Kernel machines by their dual: maximise aᵀt − ½aᵀKa within a box, with Σa = 0.

Each round picks a working set of rows, solves for those by sequential minimal optimisation with
second-order choice of pairs (Fan, Chen and Lin 2005), and updates every row's gradient. Now and
then Newton's method takes all the weights that are off their bounds. Only part of the kernel
matrix is held, and the compiled part has one shape.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import compiled, slices
from bayesfound.linalg.kernels import gaussian_kernel, kernel_times

_WORKING = 256  # Rows in a working set: a power of two, whose places fit in a score's last bits.
_TOLERANCE = 1e-4  # Of the optimality conditions.
_AIM = 0.2  # The share of the worst violation that a round may leave in its working set.
_STEPS_PER_ROUND = 20_000
_MOST_STEPS, _STEPS_PER_ROW = 20_000_000, 500
_KEPT_VALUES, _UNKEPT_USES, _ROWS_AT_ONCE = 2**25, 2, 32  # Of the store of the kernel's rows.
# A round costs about as much as this many steps, and so does a Newton solve for so many weights.
_ROUND_COST, _NEWTON_COST, _NEWTON_WEIGHTS = 1000, 6000, 300
_RIDGE = 1e-7


def solve_dual(
    points: Array,
    targets: Array,
    lower: Array,
    upper: Array,
    level: tuple[float, float],
    tick: Callable[[], object],
) -> tuple[Array, float] | None:
    """Return a and b for the f = b + Σ aᵢk(pointᵢ, ·) with the least loss plus ½‖f − b‖².

    The loss is Σ max(lower·r, upper·r) at r = targets − f, plus (b − mean)²/2·variance for
    `level` = (mean, variance). None if the search does not settle. `tick` is called each round.
    """
    dual, count = _Dual(points, targets, lower, upper, *level), len(points)
    kept, effort, newton_at = np.zeros(0, int), 0.0, 0.0
    while effort < max(_MOST_STEPS, _STEPS_PER_ROW * count):
        rising = np.where(dual.weights < dual.upper, dual.gradient, -np.inf)
        falling = np.where(dual.weights > dual.lower, dual.gradient, np.inf)
        top, bottom = rising.max(), falling.min()
        if top - bottom < _TOLERANCE:
            ends = [end for end in (top, bottom) if np.isfinite(end)]
            return dual.weights[:count], float(np.mean(ends or level[:1]))
        rows = np.append(_working_set(rising[:count], falling[:count], kept), count)
        kernel, state = dual.part(rows, _WORKING)
        aim = max(_TOLERANCE / 2, _AIM * (top - bottom))
        result = np.asarray(_solve_working_set(kernel, state, aim))
        dual.move(rows, result[: len(rows)])
        effort += result[-1] + _ROUND_COST

        is_inside = (dual.weights > dual.lower) & (dual.weights < dual.upper)
        # Rows inside their box interact most, so they stay, the latest to join first.
        kept, inside = rows[:-1][is_inside[rows[:-1]]][: _WORKING // 2], np.flatnonzero(is_inside)
        if (
            effort - newton_at > _NEWTON_COST * (1 + (len(inside) / _NEWTON_WEIGHTS) ** 3)
            and len(inside) > 1
        ):
            kernel, state = dual.part(inside, len(inside))
            dual.move(inside, _newton(kernel, *state))
            newton_at = effort
        tick()
    return None


class _Dual:
    """The weights and their gradient.

    The intercept's prior is a last row, whose kernel is its variance with itself and 0 with the
    rest. A flat prior leaves that row no room, which makes the others sum to 0.
    """

    def __init__(
        self,
        points: Array,
        targets: Array,
        lower: Array,
        upper: Array,
        mean: float,
        variance: float,
    ) -> None:
        room, self._variance = (0.0, 0.0) if variance == np.inf else (np.inf, variance)
        self._points, self._products = points, _Products(points)
        self.weights, self.gradient = np.zeros(len(points) + 1), np.append(targets, mean)
        self.lower, self.upper = np.append(lower, -room), np.append(upper, room)

    def part(self, rows: Array, size: int) -> tuple[Array, Array]:
        """Return these rows' kernel, and (weights, gradient, lower, upper), padded with zeros."""
        points = self._points[rows[rows < len(self._points)]]
        kernel, state, real = np.zeros((size, size)), np.zeros((4, size)), len(points)
        kernel[:real, :real] = gaussian_kernel(points, points)
        kernel[real : len(rows), real : len(rows)] = self._variance
        state[:, : len(rows)] = [
            x[rows] for x in (self.weights, self.gradient, self.lower, self.upper)
        ]
        return kernel, state

    def move(self, rows: Array, weights: Array) -> None:
        change, self.weights[rows] = weights - self.weights[rows], weights
        is_level = rows == len(self._points)
        is_moved = (change != 0) & ~is_level
        self.gradient[:-1] -= self._products(rows[is_moved], change[is_moved])
        self.gradient[-1] -= self._variance * change[is_level].sum()


class _Products:
    """Multiplies by rows of the kernel matrix, and keeps the rows that are asked for again."""

    def __init__(self, points: Array) -> None:
        count = len(points)
        self._points, self._uses, self._slots = points, np.zeros(count, int), np.full(count, -1)
        self._store, self._filled = np.empty((min(count, _KEPT_VALUES // count), count)), 0

    def __call__(self, rows: Array, weights: Array) -> Array:
        points, store = self._points, self._store
        self._uses[rows] += 1
        new = rows[(self._uses[rows] > _UNKEPT_USES) & (self._slots[rows] < 0)][
            : len(store) - self._filled
        ]
        for part in slices(len(new), _ROWS_AT_ONCE):
            self._slots[new[part]] = self._filled + np.r_[part]
            store[self._slots[new[part]]] = gaussian_kernel(points[new[part]], points)
        self._filled += len(new)
        is_kept = self._slots[rows] >= 0
        kept = weights[is_kept], self._slots[rows[is_kept]], [0, is_kept.sum()]
        total = kernel_times(points, points[rows[~is_kept]], weights[~is_kept])
        return total + (sparse.csr_array(kept, (1, len(store))) @ store)[0]


def _newton(kernel: Array, weights: Array, gradient: Array, lower: Array, upper: Array) -> Array:
    """Improve the weights inside their box all at once, which pairs do slowly when C is large.

    Each step heads for the optimum of those still inside, stops where one meets its bound, and
    takes that one out of the inverse.
    """
    count, weights = len(weights), weights.copy()
    # The last row is the constraint's. A ridge keeps the inverse's digits through the updates.
    system = np.block([[kernel + _RIDGE * np.eye(count), np.ones((count, 1))], [np.ones(count), 0]])
    inverse = np.linalg.inv(system)
    step, removed = (
        (inverse @ np.append(gradient - gradient.mean(), 0))[:count],
        np.empty((count, count)),
    )
    is_inside = np.ones(count, bool)
    for done in range(count - 1):
        step[is_inside] -= step[is_inside].mean()
        ends = np.where(step > 0, upper, lower)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.where(is_inside & (step != 0), (ends - weights) / step, np.inf)
        i = int(shares.argmin())
        weights += min(shares[i], 1) * step
        if shares[i] >= 1:
            break
        weights[i], is_inside[i] = ends[i], False
        column = inverse[i, :count] - removed[:done, i] @ removed[:done]
        if not column[i] > 0:
            break
        removed[done] = column / np.sqrt(column[i])
        step = (1 - shares[i]) * (step - column * step[i] / column[i]) * is_inside
    return np.clip(weights, lower, upper)


def _working_set(rising: Array, falling: Array, kept: Array) -> Array:
    """Return the rows that most want to rise and to fall, and then those kept."""
    if len(rising) < _WORKING:
        return np.arange(len(rising))
    chosen, half = [kept], (_WORKING - 1 - len(kept)) // 2
    for urgency in (-rising, falling.copy()):
        urgency[np.concatenate(chosen)] = np.inf
        best = np.argpartition(urgency, half)[:half]
        chosen.insert(0, best[urgency[best] < np.inf])
    return np.concatenate(chosen)


@compiled
def _solve_working_set(kernel: AnyArray, state: AnyArray, aim: AnyArray) -> AnyArray:
    """Move one pair of weights at a time, until no two gradients disagree by more than `aim`.

    Returns the weights, and then the number of steps.
    """
    weights, gradient, lower, upper = state
    diagonal, places = jnp.diag(kernel), jnp.arange(len(kernel))
    floor = -10 * jnp.abs(gradient).max() - 10

    def best(scores: AnyArray) -> AnyArray:
        """The argmax of numbers ≥ 0. With the place in their last bits it is one quick maximum."""
        bits = jax.lax.bitcast_convert_type(scores, jnp.int64)
        return (bits & -_WORKING | places).max() & (_WORKING - 1)

    def step(carry: Any) -> Any:
        weights, gradient, _, count = carry
        i = best(jnp.where(weights < upper, jnp.maximum(gradient - floor, 1e-300), 0))
        gaps = jnp.where(weights > lower, jnp.maximum(gradient[i] - gradient, 0), 0)
        curvature = jnp.maximum(diagonal[i] + diagonal - 2 * kernel[i], 1e-12)
        j = best(gaps**2 / curvature)
        up, down = upper[i] - weights[i], weights[j] - lower[j]
        size = jnp.minimum(gaps[j] / curvature[j], jnp.minimum(up, down))
        # Landing exactly on a bound is what takes a row out of the search.
        raised = jnp.where(size < up, weights[i] + size, upper[i])
        lowered = jnp.where(size < down, weights[j] - size, lower[j])
        weights = jnp.where(places == i, raised, jnp.where(places == j, lowered, weights))
        return weights, gradient - size * (kernel[i] - kernel[j]), gaps[best(gaps)], count + 1

    start = weights, gradient, jnp.inf, 0
    end = jax.lax.while_loop(lambda c: (c[2] > aim) & (c[3] < _STEPS_PER_ROUND), step, start)
    return jnp.append(end[0], end[3])
