"""Symmetric matrices with a dense corner, a sparse tail and a border between, in NumPy or JAX.

The tail's coordinates are the effects of the term that has most, such as groups or times. They
are eliminated first, and cost linear time.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.linalg.banded import BandFactor
from bayesfound.linalg.block_diagonal import BlockDiagonal, BlockFactor
from bayesfound.linalg.dense import Dense, DenseFactor


class Arrowhead(NamedTuple):
    dense: AnyArray  # (..., r, r)
    border: AnyArray  # (r, n)
    tail: Any  # A `BlockDiagonal` or a `Banded` of side n.

    @classmethod
    def of(cls, dense: Array) -> Arrowhead:
        return cls(dense, np.zeros((len(dense), 0)), BlockDiagonal(np.zeros((1, 1, 0))))

    def times(self, x: AnyArray) -> AnyArray:
        head, tail = x[..., : len(self.border)], x[..., len(self.border) :]
        parts = head @ self.dense + tail @ self.border.T, head @ self.border + self.tail.times(tail)
        return namespace(*parts).concatenate(parts, axis=-1)

    def diagonal(self) -> Array:
        return np.append(np.diag(self.dense), self.tail.diagonal())

    def plus_diagonal(self, diagonal: AnyArray) -> Arrowhead:
        size = len(self.border)
        if namespace(diagonal, self.dense) is np:
            dense = np.broadcast_to(self.dense, (*diagonal.shape[:-1], size, size)).copy()
            np.einsum("...ii->...i", dense)[:] += diagonal[..., :size]
        else:
            dense = self.dense + jnp.diag(diagonal[:size])
        return Arrowhead(dense, self.border, self.tail.plus_diagonal(diagonal[..., size:]))

    def plus(self, other: Arrowhead) -> Arrowhead:
        """Add a matrix whose tail is block diagonal, in a shape that this one's has room for."""
        tail = self.tail.plus(other.tail)
        return Arrowhead(self.dense + other.dense, self.border + other.border, tail)

    def keeping(self, kept: Array) -> Arrowhead:
        """Return the matrix without the first r coordinates that the mask leaves out."""
        kept = kept[: len(self.border)]
        return Arrowhead(self.dense[np.ix_(kept, kept)], self.border[kept], self.tail)

    def factor(self) -> ArrowheadFactor:
        tail, schur = self.tail.factor(), self.dense
        border = tail.forward(self.border if schur.ndim == 2 else self.border[:, None]).swapaxes(
            0, -2
        )
        if border.size:
            schur = -(border @ border.mT) + schur  # NumPy then reuses the product's memory.
        head = Dense(schur).factor()
        return ArrowheadFactor(head, border, tail, head.log_determinant + tail.log_determinant)


class ArrowheadFactor(NamedTuple):
    head: DenseFactor  # Of the Schur complement.
    border: AnyArray  # (..., r, n) after the tail's `forward`
    tail: BlockFactor | BandFactor
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        size = self.border.shape[-2]
        tail = self.tail.forward(x[..., size:])
        head = self.head.forward(x[..., :size] - _product(tail, self.border.mT))
        return namespace(head).concatenate([head, tail], axis=-1)

    def backward(self, z: AnyArray) -> AnyArray:
        size = self.border.shape[-2]
        head = self.head.backward(z[..., :size])
        tail = self.tail.backward(z[..., size:] - _product(head, self.border))
        return namespace(head).concatenate([head, tail], axis=-1)

    def selected_inverse(self) -> Covariance:
        head = self.head.backward(np.eye(len(self.border)))
        shared = np.hstack([head, -self.tail.backward(head @ self.border)])
        return Covariance(np.ascontiguousarray(shared.T), self.tail, self.border.shape[1])


def _product(x: AnyArray, matrix: AnyArray) -> AnyArray:
    return x @ matrix if matrix.ndim == 2 else np.einsum("...i,...ij->...j", x, matrix)


@record("covariance", "shared tail count sd")
@dataclass(frozen=True, eq=False)
class Covariance:
    """SSᵀ, plus `sd`² times the inverse of what `tail` factorises, in the last `count` coordinates.

    S is `shared`, of shape (p, r).
    """

    shared: Array
    tail: Any
    count: int
    sd: float = 1.0

    @classmethod
    def of_root(cls, root: Array) -> Covariance:
        return cls(root, BlockFactor(np.zeros((1, 1, 0)), 0.0), 0)

    @property
    def start(self) -> int:
        """The tail's first coordinate."""
        return len(self.shared) - self.count

    @cached_property
    def of_tail(self) -> Any:
        return self.tail.selected_inverse()

    @cached_property
    def variances(self) -> Array:
        variances = np.einsum("ik,ik->i", self.shared, self.shared)
        variances[self.start :] += self.sd**2 * self.of_tail.diagonal()
        return variances

    def scaled(self, sd: float) -> Covariance:
        return replace(self, shared=sd * self.shared, sd=sd * self.sd)

    def at(self, rows: Array, columns: Array) -> Array:
        shared = np.einsum("...k,...k->...", self.shared[rows], self.shared[columns])
        return shared + self.within_tail(rows, columns)

    def within_tail(self, rows: Array, columns: Array) -> Array | float:
        """Return what the tail adds to some entries."""
        if not (is_inside := (rows >= self.start) & (columns >= self.start)).any():
            return 0.0
        rows, columns = (np.maximum(x - self.start, 0) for x in (rows, columns))
        return self.sd**2 * is_inside * self.of_tail.at(rows, columns)

    def root_times(self, shared: Array, own: Array) -> Array:
        """Map standard normals, (..., r) and (..., count), to draws."""
        draws = shared @ self.shared.T
        draws[..., self.start :] += self.sd * self.tail.backward(own)
        return draws
