"""Where a sparse matrix's entries off the diagonal go in an `Arrowhead`.

The pattern is analysed once. Adding new values is then a gather, in NumPy or JAX.
"""

from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.linalg.arrowhead import Arrowhead
from bayesfound.linalg.banded import Banded, Ordering
from bayesfound.linalg.block_diagonal import BlockDiagonal


class Pattern(NamedTuple):
    """Each array has the shape of its part, and indexes the values. −1 stands for a zero."""

    dense: AnyArray | None
    tail: AnyArray | None
    # If an entry links two levels, the tail becomes a band: its order, and its blocks' places.
    ordering: Ordering | None = None
    blocks: AnyArray | None = None

    @classmethod
    def of(cls, neighbours: Array, effects: int, levels: int) -> Pattern:
        """`neighbours` (m, p) lists each row's other columns, or −1. The tail has q·G rows."""
        size, sources = effects * levels, np.flatnonzero(neighbours >= 0)
        head = neighbours.shape[1] - size
        rows, columns = sources % neighbours.shape[1] - head, neighbours.ravel()[sources] - head
        dense, is_dense = None, rows < 0
        if is_dense.any():
            dense = np.full((head, head), -1)
            dense[rows[is_dense], columns[is_dense]] = sources[is_dense]
        rows, columns, sources = rows[~is_dense], columns[~is_dense], sources[~is_dense]
        if not len(sources):
            return cls(dense, None)
        if (rows % levels == columns % levels).all():
            tail = np.full((effects, effects, levels), -1)
            tail[rows // levels, columns // levels, rows % levels] = sources
            return cls(dense, tail)

        left, right, level = np.indices((effects, effects, levels)).reshape(3, -1)
        within = left * levels + level, right * levels + level
        every = np.append(rows, within[0]), np.append(columns, within[1])
        ordering = Ordering.narrow(*every, size)
        i, j = (ordering.places[each] for each in every)
        maps, is_lower = np.full((2, (i - j).max() + 1, size), -1), i >= j
        part = np.repeat([0, 1], [len(sources), len(level)])
        taken = np.append(sources, np.arange(len(level)))
        maps[part[is_lower], (i - j)[is_lower], j[is_lower]] = taken[is_lower]
        return cls(dense, maps[0], ordering, maps[1])

    def added(self, matrix: Arrowhead, values: AnyArray) -> Arrowhead:
        """Add values of shape (..., m, p) to a matrix whose tail is block diagonal."""
        dense, border, tail = matrix
        values = _flat(values, 2)
        if self.dense is not None:
            dense = dense + values[..., self.dense]
        if self.ordering is not None:
            bands = _flat(tail.blocks, 3)[..., self.blocks] + values[..., self.tail]
            tail = Banded(bands, self.ordering)
        elif self.tail is not None:
            tail = BlockDiagonal(tail.blocks + values[..., self.tail])
        return Arrowhead(dense, border, tail)


def _flat(values: AnyArray, axes: int) -> AnyArray:
    """Join the last axes, and end with a zero."""
    xp, batch = namespace(values), values.shape[:-axes]
    return xp.concatenate([values.reshape(*batch, -1), xp.zeros((*batch, 1))], axis=-1)
