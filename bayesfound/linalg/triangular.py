"""Upper-triangular factors."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy import linalg

from bayesfound.base.arrays import AnyArray, Array


def triangular_factor(columns: Array) -> Array:
    """Return the R of a QR decomposition, with no negative entry on its diagonal."""
    return with_positive_diagonal(np.linalg.qr(columns, mode="r"))


def with_positive_diagonal(factor: Array) -> Array:
    return factor * np.where(np.diag(factor) < 0, -1.0, 1.0)[:, None]


def with_fixed_signs(vectors: Array) -> Array:
    """Give each row a sign that rounding cannot flip, so that a seed repeats its draws."""
    leaning = vectors @ np.cos(np.arange(vectors.shape[1]))
    return vectors * np.where(leaning < 0, -1.0, 1.0)[:, None]


def invert(factor: AnyArray) -> AnyArray:
    if isinstance(factor, jax.Array):
        return solve_triangular(factor, jnp.eye(len(factor)))
    return linalg.solve_triangular(factor, np.eye(len(factor)), check_finite=False)
