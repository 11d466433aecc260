"""A program's density with its effects integrated out by Laplace's method, and the mode of that."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.inference.newton import Evaluated, Progress, Trials, backtracking, newton
from bayesfound.inference.optimise import Expansion, maximise

_NEWTON_STEPS = 100
_DIFFERENCE = 1e-3
_REACH = 40.0  # How far the logarithm of a scale may go from where it starts.
_IMPOSSIBLE = 1e300
_UNIT_SDS = 5  # Standard deviations in the search's unit, for a coordinate in the user's own.
_OUTER_TOLERANCE = 1e-9
_SPENT_SLOPE, _SPENT_CURVATURE = 1e-5, 1e-3
_EXACT_DECREMENT, _LAST_DECREMENT = 1e-18, 1e-8  # Newton's decrement, squared.
_STEP_SHARES = 0.3 ** np.arange(25)
_LAST_RISE = 1e-6  # By how much the last step may raise the loss.
FLATTEST = 1e-13  # Less curvature is rounding error, in a matrix with a unit diagonal.


class Surface:
    """A loss over one vector, with its compiled derivatives."""

    def __init__(self, loss: Callable[[AnyArray], AnyArray]) -> None:
        def curvature(point: AnyArray) -> AnyArray:
            return jax.lax.map(jax.linearize(jax.grad(loss), point)[1], jnp.eye(len(point)))

        def bend(point: AnyArray, along: AnyArray) -> AnyArray:
            return jax.jvp(lambda x: jax.jvp(loss, (x,), (along,))[1], (point,), (along,))[1]

        def skew(point: AnyArray, directions: AnyArray) -> AnyArray:
            return jax.lax.map(lambda along: jax.grad(bend)(point, along), directions).sum(axis=0)

        self._slope = jax.jit(jax.value_and_grad(loss))
        self._curvature, self._skew = jax.jit(curvature), jax.jit(skew)

    def slope(self, point: Array) -> tuple[float, Array]:
        """Return the loss and its gradient, or a vast loss where they cannot be computed."""
        value, gradient = jax.device_get(self._slope(point))
        is_valid = np.isfinite(value) and np.isfinite(gradient).all()
        return (float(value), gradient) if is_valid else (_IMPOSSIBLE, np.zeros_like(point))

    def hessian(self, point: Array) -> Array:
        return np.nan_to_num(np.asarray(self._curvature(point)), posinf=0, neginf=0)

    def skew(self, point: Array, directions: Array) -> Array:
        """Return the gradient of Σ vᵀHv over the rows v of `directions`."""
        return np.asarray(self._skew(point, directions))


class ConditionalMode(NamedTuple):
    """The inner coordinates at their mode, given the outer ones."""

    point: Array
    value: float  # The marginal's loss, and its gradient in the outer coordinates.
    gradient: Array
    root: Array  # A, with AᵀA the inner coordinates' covariance, over all coordinates.
    paths: Array  # How the point moves with each outer coordinate.


class Marginal:
    """The loss over the outer coordinates, which are those that `is_inner` does not mark."""

    def __init__(self, surface: Surface, is_inner: Array, is_linear: Array, start: Array) -> None:
        """`is_linear` marks coordinates in the user's own units. The rest are on a log scale."""
        self._surface, self._is_inner, self._is_linear = surface, is_inner, is_linear[~is_inner]
        found = _descend(surface, start, is_linear) if self._is_linear.any() else None
        self.start = self._last = found[0] if found else start
        self._modes: list[tuple[Expansion, ConditionalMode]] = []
        self._units = np.ones(len(self._is_linear))
        if found:  # The search limits its steps, so its units must suit each coordinate.
            sds = np.diag(found[2])[~is_inner][self._is_linear] ** -0.5
            self._units[self._is_linear] = np.maximum(1, _UNIT_SDS * sds)

    def climb(self, start: Array) -> None:
        """Look for a mode from this point."""
        first, self._last = self.start[~self._is_inner] / self._units, start
        reach, outer = np.where(self._is_linear, np.inf, _REACH), start[~self._is_inner]
        known = [mode for mode, _ in self._modes]
        bounds = first - reach, first + reach
        mode = maximise(self._expand, outer / self._units, bounds, _OUTER_TOLERANCE, known)
        is_new = all(mode is not other for other in known)
        if is_new and np.isfinite(mode.value) and (settled := self._settle(mode.point)):
            self._modes.append((mode, settled))

    def best(self) -> tuple[ConditionalMode, Array] | None:
        """Return the highest mode so far, with the curvature in the outer coordinates."""
        if not self._modes:
            return None
        mode, settled = min(self._modes, key=lambda pair: pair[1].value)
        return settled, -mode.hessian / np.outer(self._units, self._units)

    def _expand(self, outer: Array) -> Expansion:
        if not (here := self._settle(outer)):
            return Expansion.impossible(outer)
        self._last, gradient = here.point, -here.gradient * self._units
        hessian = np.zeros((len(outer), len(outer)))
        for j, step in enumerate(_DIFFERENCE * np.eye(len(outer))):
            guess = here.point + (step * self._units) @ here.paths
            if not (there := self._settle(outer + step, guess)):
                return Expansion.impossible(outer)
            hessian[j] = (-there.gradient * self._units - gradient) / _DIFFERENCE
        hessian = (hessian + hessian.T) / 2
        # A scale stops once it is as good as 0. Further down, a centred hierarchy loses its digits.
        is_flat = np.abs(np.diag(hessian)) < _SPENT_CURVATURE
        is_spent = (gradient < 0) & (gradient > -_SPENT_SLOPE) & is_flat
        moves = ~is_spent | self._is_linear
        return Expansion(outer, -here.value, gradient * moves, hessian * np.outer(moves, moves))

    def _settle(self, outer: Array, guess: Array | None = None) -> ConditionalMode | None:
        inner, start = self._is_inner, (self._last if guess is None else guess).copy()
        start[~inner] = outer * self._units
        if not (found := _descend(self._surface, start, inner)):
            return None
        point, (value, gradient), hessian, factor = found
        root = np.zeros((len(factor), len(point)))
        root[:, inner] = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
        paths = np.eye(len(point))[~inner] - hessian[~inner] @ root.T @ root
        # The volume ½ log det H changes with the outer coordinates, and as the inner ones follow.
        slope = paths @ (gradient + self._surface.skew(point, root) / 2) if len(outer) else outer
        value += np.log(np.diag(factor)).sum()
        return (
            ConditionalMode(point, value, slope, root, paths) if np.isfinite(slope).all() else None
        )


def _descend(
    surface: Surface, start: Array, free: Array
) -> tuple[Array, tuple[float, Array], Array, Array] | None:
    """Newton's method on some coordinates. Return the end, its slope, Hessian and that's factor."""
    found, is_last = None, False

    def height(point: Array) -> Evaluated[Array]:
        loss, slope = surface.slope(point)
        return Evaluated(point, -loss, slope)

    def trials(current: Evaluated[Array], _: Progress) -> Trials | None:
        nonlocal found, is_last
        point, value, slope = current
        hessian, step = surface.hessian(point), np.zeros(len(point))
        own = hessian[np.ix_(free, free)]
        try:
            factor = linalg.cholesky(own, lower=True)
        except linalg.LinAlgError:
            transform, is_last = whitening(own), False
            step[free] = -transform @ (slope[free] @ transform)
        else:
            step[free] = -linalg.cho_solve((factor, True), slope[free])
            if is_last or -slope @ step < _EXACT_DECREMENT:
                found = point, (-value, slope), hessian, factor
                return None
            # The volume is first order in what is left, so one more step is taken.
            is_last = -slope @ step < _LAST_DECREMENT
        return backtracking(point, step, value - _LAST_RISE * is_last, shares=_STEP_SHARES)

    if -(first := height(start)).value < _IMPOSSIBLE:
        newton(first, height, trials, _NEWTON_STEPS)
    return found


def whitening(matrix: Array) -> Array:
    """Return T for which TᵀHT is the identity, but for the signs of any negative curvature."""
    units = np.maximum(np.abs(np.diag(matrix)), 1e-300) ** -0.5
    units = np.where(np.diag(matrix) == 0, 1, units)
    strengths, axes = np.linalg.eigh(matrix * np.outer(units, units))
    return units[:, None] * axes / np.sqrt(np.maximum(np.abs(strengths), FLATTEST))
