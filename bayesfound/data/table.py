"""The one in-memory form of a table, whatever library or file it came from."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal, NoReturn

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.records import record
from bayesfound.base.runtime import added, in_parallel, slices

type Kind = Literal["number", "integer", "boolean", "date", "label"]
type Values = Array | pd.Categorical

BLOCK_ROWS = 2**17
NAMED_ROWS = 5
NEEDS_ROWS = (
    "This needs the training rows, and the fit was saved without them. effect(), means(), "
    "slopes() and check() take rows of your own as data=, or on the command line --data; for the "
    "rest, save the fit with data=True."
)
EXACT = 2**53  # From here on, two whole numbers can be one float.
SEVERAL_ZONES = "several"
_ORDERING_COLUMNS = 8
_WHOLE_ATOL, _WHOLE_RTOL, _WHOLE_MOST_GAP = 1e-7, 2e-6, 0.1


@record(
    "table/column_type",
    "kind labels originals is_ordered zone decimal dayfirst codes is_measure is_end declared",
)
@dataclass(frozen=True)
class ColumnType:
    """How a training column was read, so that new rows are read the same way."""

    kind: Kind
    labels: tuple[str, ...] = ()
    originals: tuple[object, ...] = ()  # What the labels were, if a categorical held no text.
    is_ordered: bool = False
    zone: str | None = None  # Of the times, if they had one: a name, an offset or SEVERAL_ZONES.
    decimal: str | None = None  # These two say how text was spelled, if it showed that.
    dayfirst: bool | None = None
    codes: tuple[float, ...] = ()  # The numbers that the labels stand for, as in a Stata file.
    is_measure: bool = False  # Whether it has labels only because it also names levels or groups.
    is_end: bool = False  # Of an interval, which a missing or infinite value leaves open.
    declared: tuple[str, ...] = ()  # All of an ordered categorical's classes, with rows or not.


@record("table", "columns types index used")
@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length: labels as categoricals of text, all else as float64.

    A date counts in days from 1970-01-01. Rows are taken by position; `index` only labels them.
    """

    columns: Mapping[str, Values]
    types: Mapping[str, ColumnType]
    index: pd.Index
    # Columns may be views of these Series. While they live, pandas copies before it writes.
    sources: object = field(default=None, repr=False)
    used: Array | None = None  # For training rows, a mask of the given rows, if some were dropped.

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: slice | Array) -> Table:
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Table(columns, self.types, self.index[rows], self.sources)

    def fold[Result](
        self,
        function: Callable[[Table], Result],
        merge: Callable[[Result, Result], Result] = added,
        *,
        names: Collection[str] | None = None,
        size: int = BLOCK_ROWS,
        task: str | None = "Reading rows",
    ) -> Result:
        """Make one pass: apply `function` to blocks of up to `size` rows, and merge the results.

        Merges keep the rows' order. `names` lists the columns that are read, if not all are.
        Whatever goes through here also runs on rows that are not in memory.
        """
        if len(self) <= size:
            return function(self)
        blocks = slices(len(self), size)
        return reduce(merge, in_parallel(lambda rows: function(self.take(rows)), blocks, task))

    @property
    def is_loaded(self) -> bool:
        return True

    @property
    def whole(self) -> Table:
        """The rows in memory."""
        return self

    def loaded_for(self, what: str) -> Table:
        """Return the rows in memory, for something that cannot be fitted a block at a time."""
        return self

    def spaced(self, count: int) -> Table:
        """Return about this many rows, evenly through those that are at hand."""
        return self.take(slice(0, None, max(1, len(self) // count)))

    def sample(self, most: int) -> Table:
        return self if len(self) <= most else self.take(sampled(len(self), most))

    def complete(self, but: str | None = None) -> Table:
        """Return the rows with no missing value, `but` in one column. There must be some."""
        incomplete, gaps = self.missing(name for name in self.columns if name != but)
        if incomplete.all():
            raise BayesfoundError("No row has all the values that are needed. Pass complete rows.")
        return self.take(~incomplete) if gaps else self

    def keys(self, name: str) -> Array:
        """Return a column as numbers that sort as it does."""
        values = self.columns[name]
        return values.codes if isinstance(values, pd.Categorical) else values

    def distinct(self, names: Iterable[str]) -> tuple[Table, Array]:
        """Return the first row with each combination of these columns, and each row's place."""
        first, homes = first_of_each(hashed((self.columns[name] for name in names), len(self)))
        return self.take(first), homes

    def _stored(self) -> dict[str, object]:
        return {
            "columns": self.columns,
            "types": self.types,
            "index": self.index,
            "used": self.used,
        }

    def missing(self, names: Iterable[str]) -> tuple[Array, dict[str, int]]:
        """Return a mask of the rows with a gap in these columns, and each column's count."""
        incomplete = np.zeros(len(self), bool)
        counts, names = {}, list(names)
        ends = [self.columns[name] for name in names if self.types[name].is_end]
        for name in names:
            values = self.columns[name]
            gaps = np.isnan(values) if isinstance(values, np.ndarray) else values.isna()
            gaps = ~np.isfinite(np.array(ends)).any(axis=0) if self.types[name].is_end else gaps
            if gaps.any():
                incomplete |= gaps
                counts[name] = int(gaps.sum())
        return incomplete, counts

    def shuffled(self) -> Array:
        """Return an arbitrary order of the rows that only their values' ranks decide.

        So it survives a change of the rows' order, of units and origins, and of levels' names.
        """
        leading = list(self.columns.values())[:_ORDERING_COLUMNS]
        keys = [v if isinstance(v, np.ndarray) else np.bincount(v.codes)[v.codes] for v in leading]
        is_decided = pd.Index(keys[0]).is_unique
        order = np.lexsort(keys[:1] if is_decided else [self.row_keys(self.columns), *keys[::-1]])
        return np.random.default_rng(0).permutation(order)

    def row_keys(self, names: Iterable[str]) -> Array:
        """Return a uint64 for each row, from its values and its rank among identical rows."""
        keys = hashed((self.columns[name] for name in names), len(self))
        repeat = pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy(np.uint64)
        return pd.util.hash_array(keys + repeat)


@record("table/withheld", "types length")
class Withheld(Table):
    """Stands for training rows that were not saved. Only their types and number are known."""

    def __init__(self, types: Mapping[str, ColumnType], length: int) -> None:
        vars(self).update(types=types, length=length)

    def __len__(self) -> int:
        return vars(self)["length"]

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("columns", "index"):
            raise AttributeError(name)
        raise BayesfoundError(NEEDS_ROWS)

    def _stored(self) -> dict[str, object]:
        return {"types": self.types, "length": len(self)}


def sampled(length: int, most: int) -> Array:
    """Return all the positions, or `most` of them at random, the same every time."""
    if length <= most:
        return np.arange(length)
    return np.sort(np.random.default_rng(0).choice(length, most, replace=False))


def as_given(values: Values, own: ColumnType) -> pd.Index:
    """Return a column's values as the user had them: labels, dates, truth values or numbers."""
    if isinstance(values, pd.Categorical):
        originals = dict(zip(own.labels, own.originals, strict=False))
        return pd.Index([originals.get(label, label) for label in values])
    if own.kind == "date":
        times = pd.Index(np.round(values * 86_400_000).astype("datetime64[ms]"))
        if own.zone in (None, SEVERAL_ZONES):
            return times
        # As the clocks there show them, unless that would make two times one.
        times = times.tz_localize("UTC").tz_convert(own.zone)
        local = times.tz_localize(None)
        return local if local.nunique() == times.nunique() else times
    is_whole = own.kind != "number" and (values == np.round(values)).all()
    return pd.Index(values.astype({"boolean": bool}.get(own.kind, int)) if is_whole else values)


def level_text(value: object) -> str:
    """Spell a level, so that 2 and 2.0 are one."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value)) if is_whole else str(value)  # type: ignore[call-overload]


def whole(values: Array) -> Array:
    """Round the values that are whole but for rounding, as 0.28 * 25 is, even in float32."""
    nearest = np.round(values)
    if np.array_equal(nearest, values):
        return values
    slack = np.minimum(_WHOLE_ATOL + _WHOLE_RTOL * abs(nearest), _WHOLE_MOST_GAP)
    return np.where(abs(values - nearest) <= slack, nearest + 0.0, values)


def hashed(columns: Iterable[Values], rows: int) -> Array:
    """Return a uint64 for each row that depends only on its values."""
    keys = np.zeros(rows, np.uint64)
    for values in columns:
        keys = pd.util.hash_array(keys) ^ pd.util.hash_array(values)
    return keys


def first_of_each(keys: Array) -> tuple[Array, Array]:
    """Return where each distinct key first stands, and each key's place among those."""
    homes, found = pd.factorize(keys)
    first = np.empty(len(found), int)
    first[homes[::-1]] = np.arange(len(keys))[::-1]
    return first, homes


def joined(*tables: Table) -> Table:
    """Stack tables that have the same columns."""

    def join(parts: list[Values]) -> Values:
        is_text = isinstance(parts[0], pd.Categorical)
        return pd.api.types.union_categoricals(parts) if is_text else np.concatenate(parts)

    columns = {name: join([each.columns[name] for each in tables]) for name in tables[0].columns}
    return Table(columns, tables[0].types, tables[0].index.append([t.index for t in tables[1:]]))


def name_rows(index: pd.Index, rows: Array | list[int] | slice, count: int | None = None) -> str:
    """Name some rows for an error message, by their labels or their lines in a file.

    `count` says how many there are, if these are only the first.
    """
    labels, noun = index[rows], "line" if index.name == "line" else "row"
    return f"{noun}{'s' * (len(labels) > 1)} {listing(labels, NAMED_ROWS, count)}"
