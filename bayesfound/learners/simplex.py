"""Weights that are at least 0 and sum to 1, chosen to minimise a convex score."""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError

_GAP = 1e-5
_RESTARTS, _MULTIPLICATIVE_STEPS = 20, 20
_RESTART_SHARE = 0.01  # Of even weights, since multiplying cannot revive a weight of 0.
_SLSQP = {"ftol": 1e-15, "maxiter": 500}
_NNLS_STEPS = 100  # For each weight.
_SWEEPS, _SWEEP_GAIN, _MOVE_TOLERANCE = 200, 1e-9, 1e-7
_NEGLIGIBLE, _LEAST_WEIGHT = 1e-12, 1e-6


def stack_densities(log_densities: Array) -> Array:
    """Maximise Σᵢ log Σₖ wₖ·exp(log_densities[i, k]) (Yao et al. 2018)."""
    # Only ratios within a row matter, and the densities themselves may underflow.
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    shares = np.full(len(densities), 1 / len(densities))

    def score(weights: Array) -> tuple[float, Array]:
        mixed = np.maximum(densities @ weights, _NEGLIGIBLE * shares)
        return -shares @ np.log(mixed), -(shares / mixed) @ densities

    return _convex_minimum(score, densities.shape[1])


def stack_squares(errors: Array, counts: Array | None = None) -> Array:
    """Minimise Σᵢ (Σₖ wₖ·errors[i, k])², exactly."""
    counts = np.ones(len(errors)) if counts is None else counts
    errors = errors * np.sqrt(counts / counts.sum())[:, None]
    sizes = np.linalg.norm(errors, axis=0)
    if not sizes.all():
        return (sizes == 0) / np.sum(sizes == 0)
    # The nonnegative solution of (errors·v, Σv) ≈ (0, 1) is a multiple of the weights.
    system = np.vstack([np.linalg.qr(errors / sizes, mode="r"), sizes.min() / sizes])
    target = np.eye(len(system))[-1]
    weights = optimize.nnls(system, target, maxiter=_NNLS_STEPS * len(sizes))[0] / sizes
    return weights / weights.sum()


def stack_any(loss: Callable[[Array], float], starts: Array) -> Array:
    """Minimise a loss that may have corners, by moving weight between pairs from the best start."""
    weights = min(starts, key=loss).copy()
    best, count = loss(weights), len(weights)
    for _ in range(_SWEEPS):
        before = best
        for i, j in zip(*np.triu_indices(count, 1), strict=True):
            move = np.eye(count)[i] - np.eye(count)[j]
            found = optimize.minimize_scalar(
                lambda step, move=move, at=weights: loss(at + step * move),
                bounds=(-weights[i], weights[j]),
                options={"xatol": _MOVE_TOLERANCE},
            )
            if found.fun < best:
                weights, best = weights + found.x * move, found.fun
        if not best < before - _SWEEP_GAIN * abs(before):
            break
    return _tidied(weights)


def _convex_minimum(score: Callable[[Array], tuple[float, Array]], count: int) -> Array:
    weights = np.full(count, 1 / count)
    for _ in range(_RESTARTS):
        for _ in range(_MULTIPLICATIVE_STEPS):  # They never overshoot onto a face of the simplex.
            weights = _tidied(-weights * score(weights)[1], 0)
        found = optimize.minimize(
            score,
            weights,
            jac=True,
            method="SLSQP",
            bounds=[(0, 1)] * count,
            constraints=optimize.LinearConstraint(np.ones(count), 1, 1),
            options=_SLSQP,
        )
        weights = min(weights, _tidied(found.x, _NEGLIGIBLE), key=lambda each: score(each)[0])
        slope = score(weights)[1]
        if slope @ weights - slope.min() < _GAP:  # No weights can score better by more than this.
            return weights
        weights = (1 - _RESTART_SHARE) * weights + _RESTART_SHARE / count
    raise BayesfoundError(
        "The stacking weights did not settle. Use weights='equal', or fewer fits."
    )


def _tidied(weights: Array, least: float = _LEAST_WEIGHT) -> Array:
    weights = np.where(weights > least, weights, 0)
    return weights / weights.sum()
