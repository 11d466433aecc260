"""Training rows that stay in a file or on a cluster, and are read again at each pass."""

import operator
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.runtime import added
from bayesfound.data.conversion import Conversion, learn_conversion
from bayesfound.data.dask_parts import DaskParts
from bayesfound.data.file_parts import open_parts
from bayesfound.data.files import File
from bayesfound.data.partitions import Partitions
from bayesfound.data.selection import NO_ROWS, Omissions, usable_rows
from bayesfound.data.sources import Source, is_dask
from bayesfound.data.table import BLOCK_ROWS, Table, joined, sampled

SAMPLED_ROWS = 100_000
_HEAD_ROWS = 4096


class _Census(NamedTuple):
    omissions: Omissions
    lengths: dict[int, tuple[int, int]]  # The given and the usable rows of each part.
    head: Table

    def merged(self, other: _Census) -> _Census:
        head = self.head
        if len(head) < _HEAD_ROWS:
            head = joined(head, other.head).take(slice(_HEAD_ROWS))
        return _Census(self.omissions.merged(other.omissions), self.lengths | other.lengths, head)


class Streamed(Table):
    """A `Table` whose `fold` passes over parts. Asking for its `columns` reads it whole."""

    def __init__(
        self, parts: Partitions, conversion: Conversion, weights: Sequence[str], census: _Census
    ) -> None:
        vars(self).update(types=conversion.types, _parts=parts, _samples={}, _census=census)
        vars(self).update(_conversion=conversion, _weights=weights)

    _parts: Partitions
    _conversion: Conversion
    _weights: Sequence[str]
    _census: _Census
    _samples: dict[int, Table]

    def __len__(self) -> int:
        return self._census.omissions.usable

    def __repr__(self) -> str:
        return f"Streamed({len(self):,} rows)"

    columns = property(lambda self: self.whole.columns)  # type: ignore[assignment]
    index = property(lambda self: self.whole.index)  # type: ignore[assignment]
    used = property(lambda self: self.whole.used)  # type: ignore[assignment]

    def fold[Result](
        self,
        function: Callable[[Table], Result],
        merge: Callable[[Result, Result], Result] = added,
        *,
        names: Collection[str] | None = None,
        size: int = BLOCK_ROWS,
        task: str | None = "Reading rows",
    ) -> Result:
        if self.is_loaded:
            return self.whole.fold(function, merge, size=size, task=task)
        omissions = self._census.omissions
        deciding = {*omissions.gaps, *(self._weights if omissions.weightless else ())}
        read = [name for name in self.types if names is None or name in {*names, *deciding}]
        usable = partial(_usable, self._conversion, self._weights)

        def run(_: int, part: Source) -> Result | None:
            table = usable(part)
            return table.fold(function, merge, size=size, task=None) if len(table) else None

        result = self._parts.fold(run, merge, read or list(self.types)[:1], task)
        assert result is not None
        return result

    @property
    def is_loaded(self) -> bool:
        return "whole" in vars(self)

    @cached_property
    def whole(self) -> Table:  # type: ignore[override]
        limits.check_array(
            len(self) * (len(self.types) + 1),
            "This needs every training row in memory, which",
            "Pass some of the rows instead, or fit a sample of them.",
        )
        return self._gathered(None)

    def loaded_for(self, what: str) -> Table:
        if self._parts.is_strict:
            raise BayesfoundError(
                f"{what} needs all the rows in memory at once, so it cannot run on Dask or on a "
                "streamed file. Change the model, or load the rows or a sample of them, as with "
                ".compute() or bf.File(path, stream=False)."
            )
        return self.whole

    def take(self, rows: slice | Array) -> Table:
        head = self._census.head
        if isinstance(rows, slice) and rows.indices(len(self))[1] <= len(head):
            return head.take(slice(*rows.indices(len(self))))
        return self.whole.take(rows)

    def spaced(self, count: int) -> Table:
        return self._census.head.spaced(count)

    def sample(self, most: int) -> Table:
        if self.is_loaded or len(self) <= most:
            return self.whole.sample(most)
        if most not in self._samples:
            self._samples[most] = self._gathered(sampled(len(self), most))
        return self._samples[most]

    def _gathered(self, positions: Array | None) -> Table:
        """Return the usable rows at these increasing positions, or all of them."""
        lengths = self._census.lengths
        given, kept = (
            dict(zip(lengths, np.cumsum(x) - x, strict=True))
            for x in zip(*lengths.values(), strict=True)
        )
        usable, is_text = partial(_usable, self._conversion, self._weights), self._parts.spelling

        def pick(number: int, part: Source) -> list[Table]:
            table = usable(part)
            if (len(part.frame), len(table)) != lengths.get(number):
                raise BayesfoundError(
                    "The rows have changed since the model was made. Make it again, from data "
                    "that is the same each time that it is read."
                )
            if is_text:  # As for a file that is read whole.
                own = np.arange(len(table)) if table.used is None else np.flatnonzero(table.used)
                table = replace(table, index=pd.Index(own + given[number]))
            if positions is not None:
                ends = np.searchsorted(positions, [kept[number], kept[number] + len(table)])
                table = table.take(positions[slice(*ends)] - kept[number])
            return [replace(table, sources=None)]

        tables = self._parts.fold(pick, operator.add, list(self.types), "Reading rows") or []
        whole = joined(*tables)
        if positions is not None or all(each.used is None for each in tables):
            return whole
        masks = [np.ones(len(each), bool) if each.used is None else each.used for each in tables]
        return replace(whole, used=np.concatenate(masks))


def is_far(rows: Table) -> bool:
    """Whether these rows are not in memory, and so many that a sample should stand for them."""
    return isinstance(rows, Streamed) and len(rows) > SAMPLED_ROWS


def at_hand(rows: Table) -> Table:
    return rows.sample(SAMPLED_ROWS) if is_far(rows) else rows


def open_partitions(data: object, wanted: Collection[str]) -> Partitions | None:
    """Return the data in parts, or None if it is to be read whole."""
    if is_dask(data):
        return DaskParts(data, wanted)
    file = File(data) if isinstance(data, str | os.PathLike) else data
    return open_parts(file, wanted) if isinstance(file, File) else None


def streamed_rows(
    parts: Partitions,
    names: Sequence[str],
    factors: Collection[str],
    weights: Sequence[str],
    ends: Collection[str] = (),
) -> tuple[Table, Omissions]:
    """Learn the columns' types, and count the rows that are usable and those that are not."""
    parts.keep(names)
    conversion = learn_conversion(parts, names, factors, None, ends)

    def count(number: int, part: Source) -> _Census:
        table, omissions = usable_rows(conversion.table(part, names), weights)
        head = replace(table.take(np.arange(min(len(table), _HEAD_ROWS))), sources=None)
        return _Census(omissions, {number: (omissions.given, len(table))}, head)

    if not (census := parts.fold(count, _Census.merged, names, "Counting rows")):
        raise BayesfoundError(NO_ROWS)
    rows = Streamed(parts, conversion, weights, census)
    return rows.whole if parts.is_few(len(rows) * len(names)) else rows, census.omissions


def _usable(conversion: Conversion, weights: Sequence[str], part: Source) -> Table:
    return usable_rows(conversion.table(part, part.names), weights)[0]
