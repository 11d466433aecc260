"""Upper-triangular factors."""

from typing import cast

import numpy as np
from scipy import linalg

from bayesfound.arrays import Array


def triangular_factor(columns: Array) -> Array:
    """Return the R of a QR decomposition, with no negative entry on its diagonal."""
    return with_positive_diagonal(cast(Array, np.linalg.qr(columns, mode="r")))


def with_positive_diagonal(factor: Array) -> Array:
    return factor * np.where(np.diag(factor) < 0, -1.0, 1.0)[:, None]


def invert(factor: Array) -> Array:
    return linalg.solve_triangular(factor, np.eye(len(factor)), check_finite=False)
