"""Student's t density."""

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array


def log_student(residual: Array, scale: Array, freedom: Array | float) -> Array:
    nu = np.minimum(freedom, 1e15)
    constant = np.log(special.poch(nu / 2, 0.5) / np.sqrt(nu * np.pi) / scale)
    return constant - (nu + 1) / 2 * np.log1p((residual / scale) ** 2 / nu)
