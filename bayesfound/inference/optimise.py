"""Newton's method over the unconstrained hyperparameters, where a scale may be best at zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.newton import Progress, Trials, backtracking, newton

_LONGEST_STEP = 2.0
_ITERATIONS = 200
_FEW_SHARES = 0.3 ** np.arange(12)  # Each trial may cost a whole fit, so they shrink quickly.
_NEAR = 4.0  # A step that expects to gain more may end anywhere.
# Newton's step is a constant 1/2 on a + cτ², which would take dozens of steps either way.
_STEP_TO_ZERO, _STEP_FROM_ZERO = -4.0, 1.5
_FALLING_SLOPE, RISING_SLOPE = -1e-9, 1e-11  # Slopes between these are rounding error.
_LEAST_CURVATURE = 1e-6  # Of a Hessian with a unit diagonal.
_NEAR_ZERO_SLOPE, _NEAR_ZERO_ERROR = 0.05, 0.2  # The greatest f', and |f'' − 2f'| over it.
_SAME_SQUARE, _SAME_GAP = 0.5, 0.5  # From a maximum: in squared sds, and along any axis of θ.
_STILL_ZERO = 6  # A log scale may rise so far from a maximum near zero, and be at the same one.


@dataclass(frozen=True, eq=False)
class Expansion:
    """A log density with its derivatives at one point."""

    point: Array
    value: float
    gradient: Array
    hessian: Array

    @classmethod
    def impossible(cls, point: Array) -> Expansion:
        return cls(point, -np.inf, np.zeros_like(point), np.eye(len(point)))


def near_zero(expansion: Expansion) -> Array:
    """Mark the scales so small that the density is a + cτ², where f'' = 2f' in log τ."""
    gradient = expansion.gradient
    quadratic = (
        np.abs(np.diag(expansion.hessian) - 2 * gradient)
        <= _NEAR_ZERO_ERROR * np.abs(gradient) + 1e-12
    )
    return quadratic & (np.abs(gradient) < _NEAR_ZERO_SLOPE)


def maximise(
    expand: Callable[[Array], Expansion],
    start: Array,
    bounds: tuple[Array, Array],
    tolerance: float,
    known: Sequence[Expansion] = (),
) -> Expansion:
    """Climb over the hyperparameters until a step would gain less than `tolerance`.

    A climb that comes close to one of the `known` maxima returns that one.
    """
    reached: list[Expansion] = []

    def trials(current: Expansion, last: Progress) -> Trials | None:
        if last.rejected and last.rise < tolerance:
            return None
        step, is_leaving_zero = _step(current, *bounds)
        gain, goal = current.gradient @ step, current.point + step
        reached.extend(each for each in known if gain < _NEAR and is_same_maximum(goal, each))
        if reached or not gain > 0 or (gain < tolerance and not is_leaving_zero):
            return None
        return backtracking(current.point, step, current.value, shares=_FEW_SHARES)

    def inside(point: Array) -> Expansion:
        return expand(np.clip(point, *bounds))

    found = newton(inside(start), inside, trials, _ITERATIONS)[0]
    return reached[0] if reached else found


def is_same_maximum(point: Array, maximum: Expansion) -> bool:
    gap = point - maximum.point
    gap[near_zero(maximum) & (gap < _STILL_ZERO)] = 0
    return bool(
        -gap @ maximum.hessian @ gap < _SAME_SQUARE and np.abs(gap).max(initial=0) < _SAME_GAP
    )


def _step(expansion: Expansion, lower: Array, upper: Array) -> tuple[Array, bool]:
    point, gradient = expansion.point, expansion.gradient
    held = ((point <= lower) & (gradient <= 0)) | ((point >= upper) & (gradient >= 0))
    tiny = near_zero(expansion) & ~held
    active = ~held & ~tiny
    step = np.zeros_like(point)
    if active.any():
        curvature = -expansion.hessian[np.ix_(active, active)]
        size = np.sqrt(np.abs(np.diag(curvature)) + 1e-9)
        values, vectors = np.linalg.eigh(curvature / np.outer(size, size))
        along = (gradient[active] / size) @ vectors / np.maximum(np.abs(values), _LEAST_CURVATURE)
        step[active] = vectors @ along / size
        step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
        # One scale that wants to go far should not hold back the rest.
        clipped = np.clip(vectors @ along / size, -_LONGEST_STEP, _LONGEST_STEP)
        if gradient[active] @ clipped > gradient @ step and (values > 0).all():
            step[active] = clipped
    step[tiny & (gradient < _FALLING_SLOPE)] = _STEP_TO_ZERO
    leaving = tiny & (gradient > RISING_SLOPE)
    step[leaving] = _STEP_FROM_ZERO
    return step, bool(leaving.any())
