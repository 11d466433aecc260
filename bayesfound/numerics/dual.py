"""Kernel machines by their dual: maximise aᵀt − ½aᵀKa within a box, with Σa = 0.

Each round picks a working set of rows, solves for those by sequential minimal optimisation with
second-order choice of pairs (Fan, Chen and Lin 2005), and updates every row's gradient. Only
part of the kernel matrix is held, and the compiled part has one shape.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesfound.arrays import AnyArray, Array
from bayesfound.numerics.kernels import gaussian_kernel, kernel_times
from bayesfound.numerics.runtime import slices

_WORKING = 256
_TOLERANCE = 1e-4
_STEPS_PER_ROUND = 20_000
_MOST_STEPS = 20_000_000
_KEPT_VALUES = 2**25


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
    `level` = (mean, variance). That prior is one more row, at no distance from itself and
    infinitely far from the rest. None if the search does not settle. `tick` is called each round.
    """
    (mean, variance), count = level, len(points)
    room = 0.0 if variance == np.inf else np.inf
    gradient, weights = np.append(targets, mean), np.zeros(count + 1)
    lower, upper = np.append(lower, -room), np.append(upper, room)
    kept, products = np.zeros(0, int), _Products(points)
    steps_left = max(_MOST_STEPS, 500 * count)
    while steps_left > 0:
        rising = np.where(weights < upper, gradient, -np.inf)
        falling = np.where(weights > lower, gradient, np.inf)
        top, bottom = rising.max(), falling.min()
        if top - bottom < _TOLERANCE:
            ends = [end for end in (top, bottom) if np.isfinite(end)]
            return weights[:count], float(np.mean(ends or [mean]))
        rows = _working_set(rising[:count], falling[:count], kept)
        own = np.append(rows, count)
        kernel, state = np.zeros((_WORKING, _WORKING)), np.zeros((4, _WORKING))
        kernel[: len(rows), : len(rows)] = gaussian_kernel(points[rows], points[rows])
        kernel[len(rows), len(rows)] = variance if room else 0
        state[:, : len(own)] = weights[own], gradient[own], lower[own], upper[own]
        aim = max(_TOLERANCE / 2, (top - bottom) / 20)
        result = np.asarray(_solve_working_set(kernel, state, aim))
        solved, steps_left = result[: len(own)], steps_left - result[-1] - _WORKING
        tick()
        change, weights[own] = solved - weights[own], solved
        moved = np.flatnonzero(change[:-1])
        gradient[:count] -= products(rows[moved], change[moved])
        gradient[count] -= kernel[len(rows), len(rows)] * change[-1]
        # Rows inside their box interact most, so they stay, the latest to join first.
        kept = rows[(weights[rows] > lower[rows]) & (weights[rows] < upper[rows])][: _WORKING // 2]
    return None


class _Products:
    """Multiplies by rows of the kernel matrix, and keeps the rows that are asked for again."""

    def __init__(self, points: Array) -> None:
        count = len(points)
        self._points, self._uses, self._slots = points, np.zeros(count, int), np.full(count, -1)
        self._store, self._filled = np.empty((min(count, _KEPT_VALUES // count), count)), 0

    def __call__(self, rows: Array, weights: Array) -> Array:
        points, store = self._points, self._store
        self._uses[rows] += 1
        new = rows[(self._uses[rows] > 2) & (self._slots[rows] < 0)][: len(store) - self._filled]
        for part in slices(len(new), 32):
            self._slots[new[part]] = self._filled + np.r_[part]
            store[self._slots[new[part]]] = gaussian_kernel(points[new[part]], points)
        self._filled += len(new)
        is_kept = self._slots[rows] >= 0
        kept = weights[is_kept], self._slots[rows[is_kept]], [0, is_kept.sum()]
        total = kernel_times(points, points[rows[~is_kept]], weights[~is_kept])
        return total + (sparse.csr_array(kept, (1, len(store))) @ store)[0]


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


@jax.jit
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
