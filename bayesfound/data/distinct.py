"""A column's distinct values in bounded memory, by Gibbons's (2001) distinct sampling."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array

MOST_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Distinct:
    """The values whose hashes start with `level` zero bits, for the least level that leaves few.

    The result depends on the set of values alone: not on their order, nor on how they were split.
    """

    parts: tuple[Array, ...]
    level: int
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> Distinct:
        return cls((values,), 0, values.min(), values.max())

    def merged(self, other: Distinct) -> Distinct:
        level = max(self.level, other.level)
        parts = tuple(
            part if each.level == level else _thinned(part, level)
            for each in (self, other)
            for part in each.parts
        )
        both = Distinct(parts, level, min(self.low, other.low), max(self.high, other.high))
        return both._compacted() if sum(map(len, parts)) > 2 * MOST_VALUES else both

    def values(self) -> Array:
        """Return them sorted. The least and the greatest are always among them."""
        own = self._compacted()
        return np.union1d(own.parts[0], [own.low, own.high]) if own.level else own.parts[0]

    def _compacted(self) -> Distinct:
        values, level = np.concatenate(self.parts), self.level
        values.sort()
        values = without_repeats(values)
        while len(values) > MOST_VALUES:
            values = _thinned(values, level := level + 1)
        return Distinct((values,), level, self.low, self.high)


def without_repeats(ordered: Array) -> Array:
    is_new = ordered[1:] != ordered[:-1]
    return ordered if is_new.all() else ordered[np.append(True, is_new)]


def _thinned(values: Array, level: int) -> Array:
    # Adding 0 gives −0 the bits of 0.
    return values[pd.util.hash_array(values + 0.0) >> np.uint64(64 - level) == 0]
