"""The reduce engine: one pass over the rows that keeps only a triangular factor."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from bayesfound.arrays import AnyArray, Array, namespace
from bayesfound.numerics.runtime import padded, slices, to_device
from bayesfound.numerics.triangular import triangular_factor

TILE_ROWS = 2048
# Fewer rows would not repay compiling their bases.
_FEWEST_COMPILED = 4 * TILE_ROWS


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
        """Whether every basis is a pytree of arrays, rather than a plain function."""
        return not any(map(callable, jax.tree.leaves(self.bases)))

    def __call__(self, inputs: AnyArray) -> AnyArray:
        """Map shape (rows, inputs) to (rows, columns), in NumPy or in JAX."""
        columns, start = [inputs[:, : self.plain]], self.plain
        for basis, arity in zip(self.bases, self.arities, strict=True):
            columns.append(basis(inputs[:, start : start + arity]))
            start += arity
        return namespace(inputs).concatenate(columns, axis=1)

    def of_rows(self, inputs: Array) -> Array:
        """Map NumPy's rows, through compiled code if they are many."""
        if len(inputs) < _FEWEST_COMPILED or not (self.bases and self.is_compilable):
            return self(inputs)
        own, tiles = to_device(self), slices(len(inputs), _FEWEST_COMPILED)
        pending = [_expanded(own, padded(inputs[tile], _FEWEST_COMPILED)) for tile in tiles]
        return np.concatenate([np.asarray(each) for each in pending])[: len(inputs)]


_expanded = jax.jit(Expansion.__call__)


def reduce_rows(
    expansion: Expansion, width: int, inputs: Array, response: Array, weights: Array
) -> Array:
    """Return an upper-triangular R with RᵀR = [X y]ᵀW[X y], of shape (width + 1, width + 1).

    Householder QR keeps the digits that cross-products would lose. Every tile has the same shape,
    so a new n compiles nothing.
    """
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


def merged_factors(left: Array, right: Array) -> Array:
    """Return the factor of two sets of rows together."""
    return triangular_factor(np.vstack([left, right]))


def _absorb(expansion: Expansion, factor: AnyArray, block: AnyArray) -> AnyArray:
    """Add a block, laid out as rows (inputs..., y, √weight), to a triangular factor."""
    xp = namespace(block)
    columns = xp.concatenate([expansion(block[:-2].T), block[-2][:, None]], axis=1)
    return xp.linalg.qr(xp.concatenate([factor, columns * block[-1][:, None]]), mode="r")


_compiled_absorb = jax.jit(_absorb)
