"""Upper-triangular factors."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy import linalg

from bayesfound.arrays import AnyArray, Array


def triangular_factor(columns: Array) -> Array:
    """Return the R of a QR decomposition, with no negative entry on its diagonal."""
    return with_positive_diagonal(cast(Array, np.linalg.qr(columns, mode="r")))


def with_positive_diagonal(factor: Array) -> Array:
    return factor * np.where(np.diag(factor) < 0, -1.0, 1.0)[:, None]


def invert(factor: AnyArray) -> AnyArray:
    if isinstance(factor, jax.Array):
        return solve_triangular(factor, jnp.eye(len(factor)))
    return linalg.solve_triangular(factor, np.eye(len(factor)), check_finite=False)
