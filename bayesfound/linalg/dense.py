"""The Cholesky factor of a dense matrix, in NumPy or JAX."""

from typing import NamedTuple

import jax
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.linalg.factor import for_each_matrix


class Dense(NamedTuple):
    values: AnyArray  # (..., n, n)

    def factor(self) -> DenseFactor:
        root, band = _cholesky(self.values), None
        xp = namespace(root)
        log_determinant = 2 * xp.log(xp.diagonal(root, 0, -2, -1)).sum(axis=-1)
        if root.ndim > 2:
            # With a row of zeros before each matrix, this memory is in LAPACK's upper band form.
            band = np.concatenate([np.zeros_like(root[:, :1]), root], axis=1)
            band = band.reshape(root.shape[0] * root.shape[1], root.shape[1] + 1).T
        return DenseFactor(root, band, log_determinant)


class DenseFactor(NamedTuple):
    root: AnyArray  # L, with LLᵀ = A and C = L⁻ᵀ
    band: Array | None  # A batch's Lᵀ along one diagonal, so that one call solves them all.
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        return self._solve(x, 0)

    def backward(self, z: AnyArray) -> AnyArray:
        return self._solve(z, 1)

    def _solve(self, x: AnyArray, transposed: int) -> AnyArray:
        root = self.root
        if not x.size:
            return x
        if namespace(root, x) is not np:
            return solve_triangular(root, x.T, lower=True, trans=transposed).T
        if self.band is not None:
            x = np.broadcast_to(x, root.shape[:2])
            solved, failure = lapack.dtbtrs(self.band, x.reshape(-1, 1), "U", "TN"[transposed])
            if not failure and np.isfinite(solved).all():  # One NaN would reach the others.
                return solved.reshape(x.shape)
        return for_each_matrix(lambda own, b: lapack.dtrtrs(own, b, 1, transposed)[0], root, x)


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
