"""Symmetric matrices whose last part is block diagonal, and their factors, in NumPy or JAX.

The last q·G coordinates are q effects for each of G levels, effect by effect. Levels meet only
through the first r coordinates, so they are eliminated first and cost linear time.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace

# Up to this size, plain arithmetic across a batch beats a LAPACK call for each matrix.
TINY = 3


class Bordered(NamedTuple):
    dense: AnyArray  # (r, r)
    border: AnyArray  # (q·G, r)
    blocks: AnyArray  # (q, q, G)

    @classmethod
    def of(cls, dense: Array) -> Bordered:
        return cls(dense, np.zeros((0, len(dense))), np.zeros((1, 1, 0)))

    def times(self, x: AnyArray) -> AnyArray:
        """Multiply a vector, or the columns of a matrix."""
        head, tail = x[: len(self.dense)], x[len(self.dense) :]
        return namespace(x, self.dense).concatenate(
            [
                self.dense @ head + _across(self.border, tail),
                self.border @ head + _by_level(self.blocks, tail),
            ]
        )

    def diagonal(self) -> Array:
        return np.append(np.diag(self.dense), np.einsum("iig->ig", self.blocks))

    def plus_diagonal(self, diagonal: AnyArray) -> Bordered:
        xp, size = namespace(diagonal, self.dense), len(self.dense)
        effects, _, levels = self.blocks.shape
        by_level = np.eye(effects)[:, :, None] * diagonal[size:].reshape(1, effects, levels)
        return Bordered(self.dense + xp.diag(diagonal[:size]), self.border, self.blocks + by_level)

    def keeping(self, kept: Array) -> Bordered:
        """Return the matrix without the first r coordinates that the mask leaves out."""
        kept = kept[: len(self.dense)]
        return Bordered(self.dense[np.ix_(kept, kept)], self.border[:, kept], self.blocks)

    def factor(self) -> Factor:
        """Factorise. The result holds NaN if the matrix is not positive definite."""
        xp = namespace(*self)
        inverse, log_pivots = _inverse_root(self.blocks)
        border = _by_level(inverse, self.border)
        schur = self.dense - border.T @ border if len(border) else self.dense
        if _is_inverted(schur):
            root, log_rest = _inverse_root(schur)
        else:
            root = _cholesky(schur)
            log_rest = 2 * xp.log(xp.diag(root)).sum()
        return Factor(root, border, inverse, log_pivots + log_rest)


class Factor(NamedTuple):
    """A matrix C with CCᵀ the inverse of a `Bordered`, whose log determinant is kept too."""

    root: AnyArray  # (r, r) the Schur complement's Cholesky factor, or its inverse if tiny
    border: AnyArray  # (q·G, r)
    inverse: AnyArray  # (q, q, G) the inverses of the blocks' Cholesky factors
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        """Return Cᵀx."""
        size = len(self.root)
        tail = _by_level(self.inverse, x[size:])
        head = _solve(self.root, x[:size] - _across(self.border, tail), False)
        return namespace(head).concatenate([head, tail])

    def backward(self, z: AnyArray) -> AnyArray:
        """Return Cz."""
        size = len(self.root)
        head = _solve(self.root, z[:size], True)
        tail = _by_level(self.inverse.swapaxes(0, 1), z[size:] - self.border @ head)
        return namespace(head).concatenate([head, tail])

    def solve(self, x: AnyArray) -> AnyArray:
        return self.backward(self.forward(x))


def _across(border: AnyArray, x: AnyArray) -> AnyArray:
    return x @ border if x.ndim == 1 else border.T @ x


def _by_level(blocks: AnyArray, x: AnyArray) -> AnyArray:
    """Multiply each level's entries of x, shaped (q·G, ...), by that level's block."""
    effects, _, levels = blocks.shape
    blocks = blocks.reshape(blocks.shape + (1,) * (x.ndim - 1))
    parts = x.reshape(1, effects, levels, *x.shape[1:])
    total = blocks[:, 0] * parts[:, 0]
    for j in range(1, effects):
        total = total + blocks[:, j] * parts[:, j]
    return total.reshape(x.shape)


def _inverse_root(blocks: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return L⁻¹ for matrices LLᵀ along the first two axes, and their total log determinant."""
    xp, size = namespace(blocks), len(blocks)
    identity = np.eye(size).reshape((size, size) + (1,) * (blocks.ndim - 2))
    remaining, rows, total = xp.broadcast_to(identity, blocks.shape), [], 0.0
    for _ in range(size):
        pivot = blocks[0, :1]
        rows.append(remaining[0] / xp.sqrt(pivot))
        total = total + xp.log(pivot).sum()
        multipliers = (blocks[1:, 0] / pivot)[:, None]
        remaining = remaining[1:] - multipliers * remaining[:1]
        blocks = blocks[1:, 1:] - multipliers * blocks[:1, 1:]
    return xp.stack(rows) if rows else blocks, total


def _is_inverted(root: AnyArray) -> bool:
    return len(root) <= (TINY if isinstance(root, jax.Array) else 0)


def _cholesky(matrix: AnyArray) -> AnyArray:
    if isinstance(matrix, jax.Array):
        return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    root, failure = lapack.dpotrf(matrix, lower=True)
    return np.full_like(root, np.nan) if failure else root


def _solve(root: AnyArray, x: AnyArray, transposed: bool) -> AnyArray:
    if _is_inverted(root):
        return (root.T if transposed else root) @ x
    if isinstance(root, jax.Array):
        return solve_triangular(root, x, lower=True, trans=int(transposed))
    return lapack.dtrtrs(root, x, lower=True, trans=int(transposed))[0]
