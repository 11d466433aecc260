"""Reducing rows to a triangular factor, which is all that least squares needs of them."""

import numpy as np
from scipy.linalg import lapack

from bayesfound.base.arrays import Array
from bayesfound.linalg.triangular import triangular_factor

TILE_ROWS = 2048
_QR_ROWS = 1024  # So many rows of a few dozen columns stay in a core's cache.
_QR_ROWS_PER_COLUMN = 8  # So that the tiles' factors are far smaller than the tiles.
# Of any column's variance, by the others. Rounding in cross-products grows by about as much.
_GREATEST_INFLATION = 1e4


def reduce_rows(columns: Array, response: Array, weights: Array) -> Array:
    """Return an upper-triangular R with RᵀR = [X y]ᵀW[X y], of shape (width + 1, width + 1).

    Householder QR keeps the digits that cross-products would lose. Tiles of rows are factorised
    in one call, during which NumPy lets other threads run, and then their factors are.
    """
    size, rows = columns.shape[1] + 1, len(response)
    tiles = max(1, rows // max(_QR_ROWS, _QR_ROWS_PER_COLUMN * size))
    stacked = np.empty((size, tiles * max(size, -(-rows // tiles))))
    stacked[:-1, :rows], stacked[-1, :rows], stacked[:, rows:] = columns.T, response, 0
    if (weights != 1).any():
        stacked[:, :rows] *= np.sqrt(weights)
    factors = np.linalg.qr(stacked.reshape(size, tiles, -1).transpose(1, 2, 0), mode="r")
    return factors[0] if tiles == 1 else np.linalg.qr(factors.reshape(-1, size), mode="r")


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
