"""Newton's method for a log density over log scales, where a scale may be best at zero."""

from collections.abc import Callable, Sequence

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.marginal import Local

_LONGEST_STEP = 2.0
_ITERATIONS = 200


def near_zero(local: Local) -> Array:
    """Mark the scales so small that the density is a + cτ², where f'' = 2f' in log τ."""
    gradient = local.gradient
    quadratic = np.abs(np.diag(local.hessian) - 2 * gradient) <= 0.2 * np.abs(gradient) + 1e-12
    return quadratic & (np.abs(gradient) < 0.05)


def maximise(
    expand: Callable[[Array], Local],
    start: Array,
    bounds: tuple[Array, Array],
    tolerance: float,
    known: Sequence[Local] = (),
) -> Local:
    """Climb from `start` until a step would gain less than `tolerance`.

    A climb that comes close to one of the `known` maxima returns that one.
    """
    lower, upper = bounds
    current = expand(np.clip(start, lower, upper))
    for _ in range(_ITERATIONS):
        step, is_leaving_zero = _step(current, lower, upper)
        gain = current.gradient @ step
        for maximum in known:
            if gain < 4 and is_same_maximum(current.point + step, maximum):
                return maximum
        if not gain > 0 or (gain < tolerance and not is_leaving_zero):
            break
        # Rounding in the value must not stop the last steps, which the gradient still guides.
        floor = current.value - 1e-13 * abs(current.value)
        for shrink in 0.3 ** np.arange(12):
            trial = expand(np.clip(current.point + shrink * step, lower, upper))
            if trial.value >= floor:
                break
        else:
            break
        current, stalled = trial, shrink < 1 and trial.value - current.value < tolerance
        if stalled:
            break
    return current


def is_same_maximum(point: Array, maximum: Local) -> bool:
    gap = point - maximum.point
    gap[near_zero(maximum) & (gap < 6)] = 0
    return bool(-gap @ maximum.hessian @ gap < 0.5 and np.abs(gap).max(initial=0) < 0.5)


def _step(local: Local, lower: Array, upper: Array) -> tuple[Array, bool]:
    point, gradient = local.point, local.gradient
    held = ((point <= lower) & (gradient <= 0)) | ((point >= upper) & (gradient >= 0))
    tiny = near_zero(local) & ~held
    active = ~held & ~tiny
    step = np.zeros_like(point)
    if active.any():
        curvature = -local.hessian[np.ix_(active, active)]
        size = np.sqrt(np.abs(np.diag(curvature)) + 1e-9)
        values, vectors = np.linalg.eigh(curvature / np.outer(size, size))
        along = (gradient[active] / size) @ vectors / np.maximum(np.abs(values), 1e-6)
        step[active] = vectors @ along / size
        step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
        # One scale that wants to go far should not hold back the rest.
        clipped = np.clip(vectors @ along / size, -_LONGEST_STEP, _LONGEST_STEP)
        if gradient[active] @ clipped > gradient @ step and (values > 0).all():
            step[active] = clipped
    # Newton's step is a constant 1/2 on a + cτ², which would take dozens of steps either way.
    step[tiny & (gradient < -1e-9)] = -4
    leaving = tiny & (gradient > 1e-11)
    step[leaving] = 1.5
    return step, bool(leaving.any())
