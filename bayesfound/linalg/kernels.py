"""The Gaussian kernel exp(−‖u − v‖²/2), and the choice of points to centre it on."""

from functools import cache

import numpy as np
import pandas as pd
import scipy
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.runtime import slices

_PIECE_ROWS = 1024
_PIECE_VALUES = 2**16  # So many stay in the cache.
_FEW_DIMENSIONS, _LEAST_EXPONENT = 3, -200
_CANDIDATES_PER_OUTLIER = 10
_K_MEANS_STEPS = 10


def gaussian_kernel(left: AnyArray, right: AnyArray) -> AnyArray:
    """Return shape (len(left), len(right)), in NumPy or in JAX."""
    if (xp := namespace(left, right)) is not np:
        return xp.exp(-xp.square(left[:, None] - right[None]).sum(axis=2) / 2)
    if (
        left.shape[1] <= _FEW_DIMENSIONS
    ):  # Here kernel matrices are nearly singular, and need every digit.
        values = scipy.spatial.distance.cdist(left, right, "sqeuclidean")
        values *= -0.5
    else:
        values = half_squares(left, right)
        np.negative(values, out=values)
    # Subnormal numbers would slow every later product severalfold.
    return np.exp(np.clip(values, _LEAST_EXPONENT, 0, out=values), out=values)


def half_squares(left: Array, right: Array) -> Array:
    """Return ‖u − v‖²/2 by one matrix product, to within the rounding error of ‖u‖² + ‖v‖²."""
    first, second = (np.einsum("ij,ij->i", side, side) / 2 for side in (left, right))
    ones = np.ones(max(len(left), len(right)))
    return (
        np.column_stack([left, first, ones[: len(left)]])
        @ np.column_stack([-right, ones[: len(right)], second]).T
    )


def kernel_times(left: Array, right: Array, weights: Array) -> Array:
    """Return Σⱼ weightsⱼ·k(left, rightⱼ), in pieces that stay in the cache."""
    total = np.zeros(len(left))
    for rows in slices(len(left), _PIECE_ROWS):
        for part in slices(len(right), _PIECE_VALUES // (rows.stop - rows.start)):
            total[rows] += weights[part] @ gaussian_kernel(right[part], left[rows])
    return total


def row_hashes(points: Array) -> Array:
    """Return a uint64 for each row that depends only on its values."""
    keys, mixers = np.empty(len(points), np.uint64), _mixers(points.shape[1])
    for rows in slices(len(points), max(1, _PIECE_VALUES // len(mixers))):
        bits = (points[rows] + 0.0).view(np.uint64)  # Adding 0 makes −0 the same as 0.
        for _ in range(2):
            bits ^= bits >> np.uint64(32)
            bits *= mixers[None]
        keys[rows] = (bits ^ bits >> np.uint64(32)).sum(axis=1)
    return keys


@cache
def _mixers(count: int) -> Array:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def candidates(points: Array, most: int) -> tuple[Array, bool]:
    """Return the distinct points, or `most` that stand for them, and whether that is all.

    They are spaced evenly through the sorted points, with the most outlying added, so the rows'
    order does not matter.
    """
    distinct = points[~pd.Series(row_hashes(points)).duplicated().to_numpy()]
    distinct = distinct[np.lexsort(distinct.T[::-1])]
    if len(distinct) <= most:
        return distinct, True
    outlying = np.argsort(-np.square(distinct).sum(axis=1), kind="stable")[
        : most // _CANDIDATES_PER_OUTLIER
    ]
    spaced = np.linspace(0, len(distinct) - 1, most - len(outlying)).astype(int)
    return distinct[np.union1d(spaced, outlying)], False


def pivoted_root(points: Array, tolerance: float) -> tuple[Array, Array]:
    """Return points that leave the rest a variance below `tolerance`, and their Cholesky factor.

    Each is the one that those before it explain least, so any first few are a good choice too.
    """
    root, order, rank, _ = lapack.dpstrf(
        gaussian_kernel(points, points).T, tol=tolerance, lower=True, overwrite_a=True
    )
    return points[order[:rank] - 1], np.tril(root[:rank, :rank])


def cluster_centres(points: Array, count: int) -> Array:
    """Return k-means centres, from a start that takes the farthest point each time."""
    chosen, nearest = [int(np.square(points).sum(axis=1).argmin())], np.full(len(points), np.inf)
    while len(chosen) < count:
        nearest = np.minimum(nearest, np.square(points - points[chosen[-1]][None]).sum(axis=1))
        chosen.append(int(nearest.argmax()))
    centres = points[chosen]
    for _ in range(_K_MEANS_STEPS if count < len(points) else 0):
        owners = scipy.spatial.distance.cdist(points, centres, "sqeuclidean").argmin(axis=1)
        sizes = np.bincount(owners, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(owners, column, count) for column in points.T])
        centres = np.where(sizes > 0, sums / np.maximum(sizes, 1), centres)
    return centres[np.lexsort(centres.T[::-1])]
