"""The training rows with their predictors' columns, a block at a time or all at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from bayesfound.base import limits
from bayesfound.base.runtime import CORES, KERNEL_ROWS, in_parallel, slices
from bayesfound.data.table import Table
from bayesfound.linalg.columns import Columns

KEPT_VALUES = 2**25  # 256 MiB of columns.


@dataclass(frozen=True, eq=False)
class TrainingColumns:
    """The first rows' columns are kept from pass to pass, and the rest are computed again.

    `of` may be sent to other machines, so it must not hold the rows. `width` counts its columns.
    """

    rows: Table
    of: Callable[[Table], Columns]
    width: int
    block_rows: int

    @cached_property
    def whole(self) -> Columns:
        limits.check_array(
            len(self.rows) * self.width,
            "This needs the columns of every row in memory, which",
            "Use smaller terms or fewer rows.",
        )
        if len(self.rows) <= self.block_rows and self.kept:
            return self.kept[0][1]
        rows = self.rows.whole
        return Columns.joined((own for _, own in self._blocks(rows, self.block_rows)), len(rows))

    @cached_property
    def kept(self) -> list[tuple[Table, Columns]]:
        """Blocks of the first rows, of a size that gives every core as much to do."""
        if not (length := self._kept_rows):
            return []
        size = length
        if length > self.block_rows:
            even = length // (CORES * -(-length // (CORES * self.block_rows)))
            size = even // KERNEL_ROWS * KERNEL_ROWS if even > KERNEL_ROWS else even + 1
        return list(self._blocks(self.rows.take(slice(length)), size))

    @cached_property
    def rest(self) -> Table | None:
        """The rows after those that are `kept`."""
        if self._kept_rows == len(self.rows):
            return None
        return self.rows.take(slice(self._kept_rows, None)) if self._kept_rows else self.rows

    @cached_property
    def _kept_rows(self) -> int:
        most = KEPT_VALUES // (self.width + 4)
        return min(len(self.rows), most) if self.rows.is_loaded else 0

    def _blocks(self, table: Table, size: int) -> Iterator[tuple[Table, Columns]]:
        def block(rows: slice) -> tuple[Table, Columns]:
            return (own := table.take(rows)), self.of(own)

        return in_parallel(block, slices(len(table), size), "Reading rows")
