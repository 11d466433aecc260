"""The Cholesky factor of a dense matrix, in NumPy or JAX."""

from typing import NamedTuple

import jax
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.linalg.factor import for_each_matrix, solve

# With more matrices than this for each row, substitution across the batch beats calls of LAPACK.
_MATRICES_PER_ROW = 1.5


class Dense(NamedTuple):
    values: AnyArray  # (..., n, n)

    def at(self, rows: Array, columns: Array) -> Array:
        return self.values[rows, columns]

    def factor(self) -> DenseFactor:
        root = _cholesky(self.values)
        xp = namespace(root)
        return DenseFactor(root, 2 * xp.log(xp.diagonal(root, 0, -2, -1)).sum(axis=-1))


class DenseFactor(NamedTuple):
    root: AnyArray  # L, with LLᵀ = A and C = L⁻ᵀ
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        return _solve(self.root, x, 0)

    def backward(self, z: AnyArray) -> AnyArray:
        return _solve(self.root, z, 1)

    def selected_inverse(self) -> Dense:
        return Dense(solve(self, np.eye(len(self.root))))


def _cholesky(matrix: AnyArray) -> AnyArray:
    if isinstance(matrix, jax.Array):
        return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    if matrix.ndim == 2:
        root, failure = lapack.dpotrf(matrix, lower=True)
        return np.full_like(root, np.nan) if failure else root
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:  # One failure would otherwise lose the whole batch.
        return np.array([_cholesky(each) for each in matrix])


def _solve(root: AnyArray, x: AnyArray, transposed: int) -> AnyArray:
    size = root.shape[-1]
    if namespace(root, x) is not np:
        return solve_triangular(root, x.T, lower=True, trans=transposed).T if size else x
    if root.ndim == 2 or len(root) < _MATRICES_PER_ROW * size:
        return for_each_matrix(lambda own, b: lapack.dtrtrs(own, b, 1, transposed)[0], root, x)
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape, root.shape[:-1])).copy()
    for j in reversed(range(size)) if transposed else range(size):
        known = slice(j + 1, size) if transposed else slice(j)
        row = root[:, known, j] if transposed else root[:, j, known]
        x[..., j] = (x[..., j] - np.einsum("bi,...bi->...b", row, x[..., known])) / root[:, j, j]
    return x
