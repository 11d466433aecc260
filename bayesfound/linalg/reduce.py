"""Reducing rows to a triangular factor, which is all that least squares needs of them."""

import numpy as np
from scipy.linalg import lapack

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import slices
from bayesfound.linalg.triangular import triangular_factor

TILE_ROWS = 2048  # So many rows of a few dozen columns stay in a core's cache.
# Of any column's variance, by the others. Rounding in cross-products grows by about as much.
_GREATEST_INFLATION = 1e4


def reduce_rows(columns: Array, response: Array, weights: Array) -> Array:
    """Return an upper-triangular R with RᵀR = [X y]ᵀW[X y], of shape (width + 1, width + 1).

    Householder QR keeps the digits that cross-products would lose.
    """
    size = columns.shape[1] + 1
    factor, roots = np.zeros((size, size)), np.sqrt(weights)
    for part in slices(len(response), max(TILE_ROWS, 4 * size)):
        tile = np.empty((size + part.stop - part.start, size), order="F")
        tile[:size], tile[size:, :-1], tile[size:, -1] = factor, columns[part], response[part]
        if (roots[part] != 1).any():
            tile[size:] *= roots[part, None]
        factor = np.linalg.qr(tile, mode="r")
    return factor


def from_cross_products(columns: Array, response: Array, weights: Array) -> Array | None:
    """Return R four times as fast; None for few rows, or a column nearly made of the others."""
    if len(response) <= max(TILE_ROWS, 2 * columns.shape[1]):
        return None
    with np.errstate(all="ignore"):
        if (weights != 1).any():
            root = np.sqrt(weights)
            columns, response = columns * root[:, None], response * root
        moments = response @ columns
        gram = np.block([[columns.T @ columns, moments[:, None]], [moments, response @ response]])
        used = len(gram) - (not response.any())
        sizes = np.sqrt(np.diag(gram)[:used])
        own, failure = lapack.dpotrf(gram[:used, :used] / np.outer(sizes, sizes))
        inflations = np.square(lapack.dtrtri(own)[0]).sum(axis=1)
    if failure or not (inflations < _GREATEST_INFLATION).all() or sizes.min() < 1e-100:
        return None
    return np.pad(own * sizes, (0, len(gram) - used))


def merged_factors(left: Array, right: Array) -> Array:
    """Return the factor of two sets of rows together."""
    return triangular_factor(np.vstack([left, right]))
