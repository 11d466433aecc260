"""Finding the columns that earlier columns span."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.linalg.triangular import invert, triangular_factor

# Data saved with 15 digits is this uncertain, relative to its uncentred size.
_ROUNDING = 2e-14
# What the factorisation adds, relative to the size that it worked with.
_ARITHMETIC = 1e-12


def find_aliased(columns: Array, magnitudes: Array) -> tuple[Array, Array]:
    """Go through the columns in order, and mark each that the kept ones before it span.

    Column j is aliased if its residual, xⱼ − Σ cᵢxᵢ, is no larger than rounding could make it:
    Σ |cᵢ| εᵢ, with εᵢ the uncertainty of column i. A fixed tolerance would either drop a
    tenth-degree polynomial or keep the difference of two timestamps.

    `magnitudes` holds each column's norm before any shift of origin. Returns the mask, and for
    each aliased column the combination (−c, 1) that vanishes, as a column of a (p, aliased) array.
    """
    count = columns.shape[1]
    uncertainty = _ROUNDING * magnitudes + _ARITHMETIC * np.linalg.norm(columns, axis=0)
    aliased = np.zeros(count, bool)
    factor = triangular_factor(columns)
    if len(factor) == count and np.diag(factor).all():
        with np.errstate(over="ignore", invalid="ignore"):
            if (uncertainty @ np.abs(invert(factor)) < 1).all():
                return aliased, np.zeros((count, 0))

    # Gram–Schmidt. Row i of `basis` is the combination `recipes[i]` of the columns.
    basis, recipes = np.zeros((count, len(factor))), np.zeros((count, count))
    kept, vanishing = 0, []
    for j in range(count):
        residual, recipe = factor[:, j].copy(), np.zeros(count)
        recipe[j] = 1
        for _ in range(2):  # The second sweep restores orthogonality.
            overlap = basis[:kept] @ residual
            residual -= overlap @ basis[:kept]
            recipe -= overlap @ recipes[:kept]
        size = np.linalg.norm(residual)
        if size <= uncertainty @ np.abs(recipe):
            aliased[j] = True
            vanishing.append(recipe)
        else:
            basis[kept], recipes[kept] = residual / size, recipe / size
            kept += 1
    return aliased, np.reshape(vanishing, (-1, count)).T
