"""A sparse matrix that is banded in some order, and its Cholesky factor, in NumPy or JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.linalg.block_diagonal import BlockDiagonal
from bayesfound.linalg.factor import for_each_matrix

# The selected inverse takes this many coordinates a step, so that Python's loop is short.
_STEP = 24


@record("ordering", "order places")
class Ordering(NamedTuple):
    """`order` lists the coordinates along the band, and `places` is its inverse."""

    order: AnyArray
    places: AnyArray

    @classmethod
    def narrow(cls, rows: Array, columns: Array, size: int) -> Ordering:
        """Bring these entries near the diagonal, by the reverse Cuthill–McKee algorithm."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        graph = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
        order = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(int)
        return cls(order, np.argsort(order))

    def entries(self, width: int) -> tuple[Array, Array]:
        """Return the row and the column of each entry of the bands. A row past the end is −1."""
        below = np.arange(width + 1)[:, None] + np.arange(len(self.order))
        return np.append(self.order, [-1] * width)[below], self.order[None]


class Banded(NamedTuple):
    bands: AnyArray  # (..., b + 1, n) in LAPACK's lower form: [d, j] is entry (j + d, j).
    ordering: Ordering

    def times(self, x: Array) -> Array:
        x = x[..., self.ordering.order]
        total = self.bands[0] * x
        for d in range(1, len(self.bands)):
            total[..., d:] += self.bands[d, :-d] * x[..., :-d]
            total[..., :-d] += self.bands[d, :-d] * x[..., d:]
        return total[..., self.ordering.places]

    def diagonal(self) -> Array:
        return self.bands[0, self.ordering.places]

    def at(self, rows: Array, columns: Array) -> Array:
        i, j = self.ordering.places[rows], self.ordering.places[columns]
        distances, width = abs(i - j), len(self.bands) - 1
        return self.bands[np.minimum(distances, width), np.minimum(i, j)] * (distances <= width)

    def plus_diagonal(self, diagonal: Array) -> Banded:
        first = np.eye(len(self.bands), 1)
        return Banded(self.bands + first * diagonal[self.ordering.order], self.ordering)

    def plus(self, other: BlockDiagonal) -> Banded:
        rows, columns = self.ordering.entries(len(self.bands) - 1)
        return Banded(self.bands + (rows >= 0) * other.at(rows, columns), self.ordering)

    def factor(self) -> BandFactor:
        xp = namespace(self.bands)
        root = _cholesky(self.bands) if xp is np else _cholesky_by_scan(self.bands)
        return BandFactor(root, self.ordering, 2 * xp.log(root[..., 0, :]).sum(axis=-1))


@record("factor/band", "root ordering log_determinant")
class BandFactor(NamedTuple):
    root: AnyArray  # L, in the form of `Banded.bands`
    ordering: Ordering
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        return _solve(self.root, x[..., self.ordering.order], "N")

    def backward(self, z: AnyArray) -> AnyArray:
        return _solve(self.root, z, "T")[..., self.ordering.places]

    def selected_inverse(self) -> Banded:
        """Takahashi's recursion, from the last block of L to the first.

        With the diagonal block D and the block B below it, Σ₂₁ = −Σ₂₂BD⁻¹ and
        Σ₁₁ = D⁻ᵀD⁻¹ − (BD⁻¹)ᵀΣ₂₁.
        """
        width, size = len(self.root) - 1, self.root.shape[1]
        step = max(_STEP, width)
        count = -(-size // step)
        root = np.hstack([self.root, np.eye(width + 1, 1).repeat(count * step - size, axis=1)])
        columns = np.arange(step)
        rows = np.arange(width + 1)[:, None] + columns
        panels = np.zeros((count, step + width, step))
        panels[:, rows, columns] = root.reshape(-1, count, step).swapaxes(0, 1)
        inverses = np.linalg.inv(panels[:, :step])
        gains, later = panels[:, step:] @ inverses, np.zeros((width, width))
        panels[:, :step] = inverses.mT @ inverses
        for panel, gain in zip(panels[::-1], gains[::-1], strict=True):
            panel[step:] = -later @ gain
            panel[:step] -= gain.T @ panel[step:]
            later = panel[:width, :width]
        bands = panels[:, rows, columns].swapaxes(0, 1).reshape(width + 1, -1)
        return Banded(bands[:, :size], self.ordering)


def _cholesky(bands: Array) -> Array:
    if bands.ndim > 2:
        return np.array([_cholesky(each) for each in bands])
    root, failure = lapack.dpbtrf(bands, lower=True)
    return np.full_like(root, np.nan) if failure else root


def _cholesky_by_scan(bands: AnyArray) -> AnyArray:
    def eliminate(pending: AnyArray, column: AnyArray) -> tuple[AnyArray, AnyArray]:
        column = column - jnp.pad(pending[0], (0, 1))
        column = column / jnp.sqrt(column[0])
        return jnp.pad(pending[1:, 1:], (0, 1)) + jnp.outer(column[1:], column[1:]), column

    return jax.lax.scan(eliminate, jnp.zeros((len(bands) - 1,) * 2), bands.T)[1].T


def _solve(root: AnyArray, x: AnyArray, trans: str) -> AnyArray:
    if namespace(root, x) is np:
        return for_each_matrix(lambda own, b: lapack.dtbtrs(own, b, "L", trans)[0], root, x)

    def down(pending: AnyArray, pair: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        column, given = pair
        found = (given - pending[0]) / column[0]
        return jnp.pad(pending[1:], [(0, 1), (0, 0)]) + jnp.outer(column[1:], found), found

    def up(later: AnyArray, pair: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        column, given = pair
        found = (given - (column[1:, None] * later).sum(axis=0)) / column[0]
        return jnp.vstack([found, later[:-1]]), found

    columns, is_transposed = x.reshape(-1, root.shape[1]).T, trans == "T"
    start = jnp.zeros((len(root) - 1, columns.shape[1]))
    found = jax.lax.scan(
        up if is_transposed else down, start, (root.T, columns), reverse=is_transposed
    )
    return found[1].T.reshape(x.shape)
