"""The reduce engine: one pass over the rows that keeps only a triangular factor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import numpy as np

from bayesfound.arrays import AnyArray, Array, namespace
from bayesfound.numerics.runtime import in_parallel, slices
from bayesfound.numerics.triangular import triangular_factor, with_positive_diagonal

BLOCK_ROWS = 2048
# Rows are prepared in Python this many blocks at a time, which spreads the cost of doing so.
_BLOCKS_PER_TASK = 8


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


def reduce_rows(
    expansion: Expansion, width: int, rows: int, load: Callable[[slice], Sequence[Array]]
) -> Array:
    """Return the upper-triangular R with RᵀR = [X y]ᵀW[X y], of shape (width + 1, width + 1).

    `load` gives a range of rows as (inputs, y, weights). Householder QR keeps the digits that
    cross-products would lose. Every block has the same shape, so a new n compiles nothing.
    """
    is_compiled = expansion.is_compilable
    absorb = _compiled_absorb if is_compiled else _absorb

    def reduce_task(task: slice) -> Array:
        inputs, response, weights = load(task)
        factor: AnyArray = np.zeros((width + 1, width + 1))
        for part in slices(len(response), BLOCK_ROWS):
            size = part.stop - part.start
            block = np.zeros((inputs.shape[1] + 2, BLOCK_ROWS if is_compiled else size))
            block[:-2, :size] = inputs[part].T
            block[-2, :size] = response[part]
            block[-1, :size] = np.sqrt(weights[part])
            factor = np.asarray(absorb(expansion, factor, block))
        return factor

    blocks = max(1, min(_BLOCKS_PER_TASK, 2_000 // width + 1))
    factors = in_parallel(reduce_task, slices(rows, blocks * BLOCK_ROWS), "Reading rows")
    return with_positive_diagonal(reduce(lambda *pair: triangular_factor(np.vstack(pair)), factors))


def _absorb(expansion: Expansion, factor: AnyArray, block: AnyArray) -> AnyArray:
    """Add a block, laid out as rows (inputs..., y, √weight), to a triangular factor."""
    xp = namespace(block)
    columns = xp.concatenate([expansion(block[:-2].T), block[-2][:, None]], axis=1)
    return xp.linalg.qr(xp.concatenate([factor, columns * block[-1][:, None]]), mode="r")


_compiled_absorb = jax.jit(_absorb)
