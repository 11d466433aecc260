"""The joint mode of a user's program, and the normal approximation around it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, log_density
from scipy import linalg, optimize

from bayesfound import limits
from bayesfound.arrays import AnyArray, Array
from bayesfound.custom.bound import Bound, Site

_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class JointMode:
    """`draws` are None if the density has no curvature there. `collapsed` lists sites at 0."""

    values: dict[str, Array]
    draws: dict[str, Array] | None
    collapsed: list[str]


def joint_mode(bound: Bound, start: dict[str, Any]) -> JointMode:
    """Maximise the density of the sites as they are written: in free coordinates, no Jacobian."""
    origin, unravel = ravel_pytree(start)
    limits.check_columns(len(origin), "The mode's curvature", "Use sample().")

    def constrained(point: AnyArray) -> dict[str, AnyArray]:
        return constrain_fn(bound, (), {}, unravel(point))

    def loss(point: AnyArray) -> AnyArray:
        return -log_density(bound, (), {}, constrained(point))[0]

    slope = jax.jit(jax.value_and_grad(loss))

    def objective(point: Array) -> tuple[float, Array]:
        value, gradient = jax.device_get(slope(point))
        is_valid = np.isfinite(value) and np.isfinite(gradient).all()
        return (float(value), gradient) if is_valid else (1e300, np.zeros_like(point))

    @jax.jit
    def curvature(point: AnyArray) -> AnyArray:
        return jax.lax.map(jax.linearize(jax.grad(loss), point)[1], jax.numpy.eye(len(point)))

    def hessian(point: Array) -> Array:
        return np.nan_to_num(np.asarray(curvature(point)), posinf=0, neginf=0)

    with np.errstate(all="ignore"):
        point = _minimise(objective, hessian, np.array(origin))
    matrix, gradient = hessian(point), objective(point)[1]
    is_settled = _root(matrix, gradient) is not None

    def mask(has: Callable[[Site], bool]) -> Array:
        marks = {
            name: np.full(np.shape(v), 1.0 * has(bound.sites[name])) for name, v in start.items()
        }
        return np.asarray(ravel_pytree(marks)[0]) > 0

    # A scale that runs to 0 leaves its logarithm with no curvature, or never settles.
    is_lost = mask(lambda site: site.is_positive) & (point < np.asarray(origin) - 5)
    is_lost &= (np.diag(matrix) < 0.01) | (not is_settled)
    lost, varies = unravel(1.0 * is_lost), ~is_lost & ~mask(lambda site: site.note == "held")
    points, root = point[None], _root(matrix[varies][:, varies], gradient[varies])
    if root is not None:
        limits.check_array(_DRAWS * len(point), "The draws", "Use sample().")
        points = np.tile(point, (1 + _DRAWS, 1))
        points[1:, varies] += _even_normals(len(root)) @ root
    values = jax.device_get(jax.jit(lambda every: jax.lax.map(constrained, every))(points))
    return JointMode(
        {name: own[:1] for name, own in values.items()},
        None if root is None else {name: own[1:] for name, own in values.items()},
        [name for name in bound.named("latent") if lost[name].any()],
    )


def _minimise(objective: Any, hessian: Any, point: Array) -> Array:
    """Alternate quasi-Newton runs, which are cheap, with rescaling by the exact curvature."""
    transform, best = np.eye(len(point)), np.inf
    for _ in range(12):

        def rescaled(step: Array, at: Array = point, by: Array = transform) -> tuple[float, Array]:
            value, gradient = objective(at + by @ step)
            return value, gradient @ by

        options = {"maxiter": 500, "ftol": 1e-15, "gtol": 1e-9}
        found = optimize.minimize(rescaled, 0 * point, jac=True, method="L-BFGS-B", options=options)
        point = point + transform @ found.x
        if best - found.fun < 1e-10:
            break
        matrix, best = hessian(point), found.fun
        units = np.maximum(np.abs(np.diag(matrix)), 1e-300) ** -0.5
        units = np.where(np.diag(matrix) == 0, 1, units)
        strengths, axes = np.linalg.eigh(matrix * np.outer(units, units))
        transform = units[:, None] * axes / np.sqrt(np.maximum(np.abs(strengths), 1e-13))
    return point


def _root(matrix: Array, gradient: Array) -> Array | None:
    """Return A with AᵀA the inverse curvature, if this is a proper mode."""
    try:
        factor = linalg.cholesky(matrix, lower=True)
    except linalg.LinAlgError:
        return None
    root = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
    is_definite = (np.diag(factor) ** 2 > 1e-13 * np.diag(matrix)).all()
    return root if is_definite and np.linalg.norm(root @ gradient) < 0.01 else None


def _even_normals(size: int) -> Array:
    """Return draws whose mean and covariance are exact, so that a linear function's sd is too."""
    half = np.random.default_rng(0).standard_normal((_DRAWS // 2, size))
    if 2 * size < len(half):
        half = np.linalg.qr(half)[0] * np.sqrt((_DRAWS - 1) / 2)
    return np.vstack([half, -half])
