"""The rows that an average runs over, what each counts for, and the strata that split them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted, listing, warn
from bayesfound.data.selection import NO_ROWS, read_weights
from bayesfound.data.sources import require_columns
from bayesfound.data.table import Table, hashed, joined, name_rows
from bayesfound.results.estimands.grid import crossed, distinct_rows

_CODE_BITS, _KEY_BITS = 48, 20  # Of a place on the Z-order curve, and of each key in it.


@dataclass(frozen=True, eq=False)
class Population:
    """A row counts for the product of its `weights`. Each value of `within` has its own average."""

    rows: Table
    weights: tuple[str, ...] = ()
    within: tuple[str, ...] = ()
    offered: Sequence[str] | None = None  # The data's columns, if it is not the training rows.
    named: frozenset[str] = frozenset()  # Columns that count as named, beyond the call's own.
    may_be_sampled: bool = False  # Whether a slow fit may leave most rows out, as for a picture.

    def sizes(self, table: Table) -> Array:
        return math.prod((read_weights(x, table) for x in self.weights), start=np.ones(len(table)))

    @cached_property
    def strata(self) -> Table:
        """One row for each stratum, in order."""
        if not self.within:
            return Table({}, self.rows.types, pd.RangeIndex(1))
        return distinct_rows(self.rows, self.within)

    def strata_of(self, table: Table) -> Array:
        """Return each row's place among the `strata`, or −1."""
        own, theirs = (
            hashed(map(t.columns.__getitem__, self.within), len(t)) for t in (self.strata, table)
        )
        return pd.Index(own).get_indexer(theirs)

    def having(
        self, needed: Sequence[str], optional: Collection[str], must_all: bool
    ) -> Population:
        """Keep some columns, and the rows that have them. If they `must_all`, refuse the others."""
        if self.offered is None:
            return self
        require_columns(needed, self.offered)
        if not len(self.rows):
            raise BayesfoundError(NO_ROWS)
        kept = {*needed, *optional, *self.weights, *self.within}
        rows = replace(self.rows, columns={n: v for n, v in self.rows.columns.items() if n in kept})
        incomplete, gaps = rows.missing(rows.columns)
        if gaps and (lost := incomplete & (self.sizes(rows) != 0)).any():
            causes = ", ".join(f"{name}: {count:,}" for name, count in gaps.items())
            if must_all:
                raise BayesfoundError(
                    f"Values are missing in {name_rows(rows.index, lost)} ({causes}), and an "
                    "average without them would not be the population's. Fill them in, or drop "
                    "them."
                )
            if not incomplete.all():
                warn(
                    f"The average leaves out {counted(int(lost.sum()), 'row')} for missing values "
                    f"({causes})."
                )
        return replace(self, rows=rows.complete())

    def weighty(self) -> Population:
        """Drop the rows that count for nothing, and with them any stratum that has no others."""
        if self.offered is None or (counts := self.sizes(self.rows) > 0).all():
            return self
        if not counts.any():
            raise BayesfoundError(
                f"{listing(self.weights)} is 0 in every row. Give some a positive weight."
            )
        return replace(self, rows=self.rows.take(counts))

    def balanced(self, crossing: Sequence[Sequence[str]], numbers: Sequence[str]) -> Population:
        """Cross each stratum's values of some sets of columns, with `numbers` at their means."""
        parts, size = [self.rows], 0
        if self.within:
            order = np.argsort(strata := self.strata_of(self.rows), kind="stable")
            parts = list(map(self.rows.take, np.split(order, np.cumsum(np.bincount(strata))[:-1])))
        for i, part in enumerate(parts):
            grid, lines = self.strata.take(np.r_[i]), [distinct_rows(part, x) for x in crossing]
            if (size := size + math.prod(map(len, lines))) > limits.BALANCED_ROWS:
                raise BayesfoundError(
                    f"The balanced grid has over {limits.BALANCED_ROWS:,} rows, which is the "
                    "limit. Hold some factors with at=, or leave balanced out."
                )
            for line in lines:
                grid = crossed(line, grid)
            means = {name: np.full(len(grid), x) for name, x in self._means(part, numbers).items()}
            parts[i] = replace(grid, columns={**grid.columns, **means})
        return replace(self, rows=joined(*parts), weights=())

    def _means(self, rows: Table, names: Sequence[str]) -> dict[str, float]:
        weighing = Population(Table({}, {}, pd.RangeIndex(0)), self.weights)  # It may be pickled.

        def totals(part: Table) -> Array:
            return np.array([np.ones(len(part)), *map(part.keys, names)]) @ weighing.sizes(part)

        size, *sums = rows.fold(totals, names=[*names, *self.weights]) if names else [1]
        # A number of trials is a weight too, and must stay whole.
        return {
            n: np.round(x / size) if n in self.weights else x / size
            for n, x in zip(names, sums, strict=True)
        }

    def cells(self, names: Collection[str]) -> Cells:
        """Merge the rows of a stratum that agree in these columns."""
        rows, homes = self.rows.distinct(sorted({*names, *self.within}))
        order = np.argsort(strata := self.strata_of(rows), kind="stable")
        sizes = np.bincount(homes, self.sizes(self.rows))
        return Cells.of(rows.take(order), strata[order], sizes[order])


@dataclass(frozen=True, eq=False)
class Cells:
    """Rows in order of their `strata`, with `shares` that add up to 1 in each."""

    rows: Table
    strata: Array
    shares: Array

    @classmethod
    def of(cls, rows: Table, strata: Array, sizes: Array) -> Cells:
        return cls(rows, strata, sizes / np.bincount(strata, sizes)[strata])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def strata_count(self) -> int:
        return int(self.strata[-1]) + 1

    def pool(self, part: slice = slice(None)) -> sparse.csc_array:
        """Return the map from some rows' values to their strata's means, from their first on."""
        strata = self.strata[part]
        return sparse.csc_array((self.shares[part], strata - strata[0], np.arange(len(strata) + 1)))

    def blocks(self, size: int) -> list[slice]:
        """Return runs of up to this many rows, each within one stratum."""
        ends = np.searchsorted(self.strata, np.arange(self.strata_count + 1)).tolist()
        return [slice(i, min(i + size, b)) for a, b in pairwise(ends) for i in range(a, b, size)]

    def picked(self, keys: Sequence[Array], each: int, sway: Array) -> Cells:
        """Return about `each` rows that stand for each stratum.

        They are met in even steps of share × `sway`, along a Z-order curve through `keys`.
        """
        order = np.lexsort((_z_order(keys, len(self)), self.strata))
        totals = np.cumsum(Cells.of(self.rows, self.strata, self.shares * sway).shares[order])
        steps = np.searchsorted(totals[:-1], (np.arange(each * self.strata_count) + 0.5) / each)
        sizes = np.bincount(order[steps], minlength=len(self)) / sway
        sizes = np.where(np.bincount(self.strata)[self.strata] <= each, self.shares, sizes)
        places = np.flatnonzero(sizes)
        return Cells.of(self.rows.take(places), self.strata[places], sizes[places])


def _z_order(keys: Sequence[Array], count: int) -> Array:
    """Interleave the bits of the rows' ranks in each key."""
    keys, code = keys[:_CODE_BITS], np.zeros(count, np.int64)
    bits = min(_KEY_BITS, _CODE_BITS // max(len(keys), 1))
    ranks = []
    for key in keys:
        _, homes, ties = np.unique(key, return_inverse=True, return_counts=True)
        ranks.append((((np.cumsum(ties) - ties) << bits) // count)[homes])
    for bit in reversed(range(bits)):
        for rank in ranks:
            code = code << 1 | rank >> bit & 1
    return code
