"""The reduce engine: one pass over the rows that keeps only a triangular factor."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from scipy.linalg import lapack

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.runtime import compiled, padded, slices, to_device
from bayesfound.linalg.triangular import triangular_factor

TILE_ROWS, LARGE_TILE_ROWS = 2048, 4096
# Of any column's variance, by the others. Rounding in cross-products grows by about as much.
_GREATEST_INFLATION = 1e4


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Expansion:
    """Turns narrow inputs into design columns.

    The first `plain` inputs are columns already. Each basis then takes its next `arities` inputs.
    """

    bases: tuple[Any, ...]
    plain: int = field(metadata={"static": True})
    arities: tuple[int, ...] = field(metadata={"static": True})

    @property
    def is_compilable(self) -> bool:
        """Whether it has bases, and each is a pytree of arrays rather than a plain function."""
        return bool(self.bases) and not any(map(callable, jax.tree.leaves(self.bases)))

    def __call__(self, inputs: AnyArray) -> AnyArray:
        """Map shape (rows, inputs) to (rows, columns), in NumPy or in JAX."""
        columns, start = [inputs[:, : self.plain]], self.plain
        for basis, arity in zip(self.bases, self.arities, strict=True):
            columns.append(basis(inputs[:, start : start + arity]))
            start += arity
        return namespace(inputs).concatenate(columns, axis=1)

    def by_tiles(self, inputs: Array) -> Array:
        """Map NumPy's rows through compiled code, which is several times faster once compiled."""
        if not self.is_compilable:
            return self(inputs)
        own, tiles = to_device(self), slices(len(inputs), TILE_ROWS)
        pending = [_expanded(own, padded(inputs[tile], TILE_ROWS)) for tile in tiles]
        return np.concatenate([np.asarray(each) for each in pending])[: len(inputs)]


_expanded = compiled(Expansion.__call__)


def reduce_rows(
    expansion: Expansion, width: int, inputs: Array, response: Array, weights: Array
) -> Array:
    """Return an upper-triangular R with RᵀR = [X y]ᵀW[X y], of shape (width + 1, width + 1).

    Householder QR keeps the digits that cross-products would lose. Every tile has the same shape,
    so a new n compiles nothing.
    """
    is_tall = not expansion.bases and len(response) > max(TILE_ROWS, 2 * width)
    if is_tall and (quick := _from_cross_products(inputs, response, weights)) is not None:
        return quick
    is_compiled = expansion.is_compilable
    absorb = _compiled_absorb if is_compiled else _absorb
    factor = np.zeros((width + 1, width + 1))
    for part in slices(len(response), TILE_ROWS):
        size = part.stop - part.start
        tile = np.zeros((inputs.shape[1] + 2, TILE_ROWS if is_compiled else size))
        tile[:-2, :size] = inputs[part].T
        tile[-2, :size] = response[part]
        tile[-1, :size] = np.sqrt(weights[part])
        factor = np.asarray(absorb(expansion, factor, tile))
    return factor


def _from_cross_products(columns: Array, response: Array, weights: Array) -> Array | None:
    """Return R four times as fast; or None, if any column is nearly made of the others."""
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


def _absorb(expansion: Expansion, factor: AnyArray, block: AnyArray) -> AnyArray:
    """Add a block, laid out as rows (inputs..., y, √weight), to a triangular factor."""
    xp = namespace(block)
    columns = xp.concatenate([expansion(block[:-2].T), block[-2][:, None]], axis=1)
    return xp.linalg.qr(xp.concatenate([factor, columns * block[-1][:, None]]), mode="r")


_compiled_absorb = compiled(_absorb)
