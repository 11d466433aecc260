"""The one in-memory form of a table, whatever library or file it came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from bayesfound.arrays import Array
from bayesfound.errors import listing

Kind: TypeAlias = Literal["number", "integer", "boolean", "date", "label"]
Values: TypeAlias = Array | pd.Categorical


@dataclass(frozen=True)
class ColumnType:
    """How a training column was read, so that new rows are read the same way."""

    kind: Kind
    labels: tuple[str, ...] = ()
    originals: tuple[object, ...] = ()  # What the labels were, if a categorical held no text.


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

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: slice | Array) -> "Table":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Table(columns, self.types, self.index[rows], self.sources)

    def missing(self, names: Iterable[str]) -> tuple[Array, dict[str, int]]:
        """Return a mask of the rows with a gap in these columns, and each column's count."""
        incomplete = np.zeros(len(self), bool)
        counts = {}
        for name in names:
            gaps = pd.isna(self.columns[name])
            if gaps.any():
                incomplete |= gaps
                counts[name] = int(gaps.sum())
        return incomplete, counts

    def row_keys(self, names: Iterable[str]) -> Array:
        """Return a uint64 for each row, from its values and its rank among identical rows."""
        keys = hashed((self.columns[name] for name in names), len(self))
        repeat = pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy(np.uint64)
        return pd.util.hash_array(keys + repeat)


def hashed(columns: Iterable[Values], rows: int) -> Array:
    """Return a uint64 for each row that depends only on its values."""
    keys = np.zeros(rows, np.uint64)
    for values in columns:
        keys = pd.util.hash_array(keys) ^ pd.util.hash_array(values)
    return keys


def name_rows(index: pd.Index, rows: Array | list[int]) -> str:
    """Name some rows for an error message, by their labels or their lines in a file."""
    labels, noun = index[rows], "line" if index.name == "line" else "row"
    return f"{noun}{'s' * (len(labels) > 1)} {listing(labels, 5)}"
