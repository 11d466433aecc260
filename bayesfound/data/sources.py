"""From whatever the user holds (pandas, polars, Arrow, a dict, a path) to a `Table`."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types as dtypes

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, suggestion
from bayesfound.data.arrow import as_series
from bayesfound.data.columns import read_column
from bayesfound.data.files import File, ValueLabels, read_file
from bayesfound.data.sheets import header_names
from bayesfound.data.table import EXACT, ColumnType, Table, level_text
from bayesfound.data.text import Spelling

_WIDE_COLUMNS, _SMALL_VALUES = 16, 2**21


@dataclass(frozen=True, eq=False)
class Source:
    """An opened table whose columns are converted only when they are asked for."""

    frame: pd.DataFrame | nw.DataFrame[Any]
    names: list[str]
    spelling: Spelling | None = None
    keeps_lines: bool = False  # Whether a file's rows are labelled by their lines.
    value_labels: ValueLabels = field(default_factory=dict)

    def table(
        self,
        names: Collection[str],
        factors: Collection[str] = (),
        trained: Mapping[str, ColumnType] | None = None,
        ends: Collection[str] = (),
    ) -> Table:
        """Read these columns, with their training types if given. `ends` bound intervals."""
        self.require(names)
        floats, held = self._floats(
            [
                name
                for name in names
                if not (name in factors or name in self.value_labels or name in ends)
                and (not trained or trained[name].kind == "number")
            ]
        )
        series = {name: self.cells(name) for name in names if name not in floats}
        columns, types = {}, {}
        for name in names:
            known = trained[name] if trained else None
            if name in floats:
                columns[name], types[name] = floats[name], known or ColumnType("number")
                continue
            values = _labelled(series[name], coded := self.value_labels.get(name, {}), known)
            own, columns[name] = read_column(
                name,
                values,
                self.spelling,
                known,
                name in factors,
                known.is_end if known else name in ends,
            )
            if values is not series[name] and not known and dtypes.is_number(next(iter(coded))):
                codes = {label: code for code, label in coded.items()}
                own = replace(own, codes=tuple(float(codes[label]) for label in own.labels))
            types[name] = known or own
        keeps_index = isinstance(self.frame, pd.DataFrame) and (
            self.keeps_lines or not self.spelling
        )
        index = self.frame.index if keeps_index else pd.RangeIndex(len(self.frame))  # type: ignore[union-attr]
        return Table(columns, types, index, (series, held))

    def _floats(self, names: list[str]) -> tuple[dict[str, Array], object]:
        """Take a small, wide frame's floats in one step: pandas is slow to give each column."""
        frame = self.frame
        is_wide = len(names) >= _WIDE_COLUMNS and len(names) * len(frame) <= _SMALL_VALUES
        if not (is_wide and isinstance(frame, pd.DataFrame)):
            return {}, None
        wanted, kinds = set(names), zip(self.names, frame.dtypes.tolist(), strict=True)
        places = [
            j for j, (name, kind) in enumerate(kinds) if name in wanted and kind == np.float64
        ]
        held = frame.iloc[:, places]
        values = np.ascontiguousarray(held.to_numpy(float).T)
        if np.isinf(values).any():  # Each column's own conversion names the fault.
            return {}, None
        return {self.names[j]: own for j, own in zip(places, values, strict=True)}, held

    def numbered(self) -> Source:
        """Return a file's source whose tables' rows have labels that never repeat."""
        assert isinstance(self.frame, pd.DataFrame)
        frame = self.frame if self.spelling else self.frame.reset_index(drop=True)
        return replace(self, frame=frame, keeps_lines=True)

    def require(self, names: Collection[str]) -> None:
        require_columns(names, self.names)

    def cells(self, name: str) -> pd.Series:
        """Return a column as it stands."""
        return _as_pandas(name, self.frame[name])


@dataclass(frozen=True, eq=False)
class _Converted(Source):
    """Rows that already have the training types."""

    rows: Table = field(kw_only=True)

    def table(
        self,
        names: Collection[str],
        factors: Collection[str] = (),
        trained: Mapping[str, ColumnType] | None = None,
        ends: Collection[str] = (),
    ) -> Table:
        self.require(names)
        return replace(self.rows, columns={name: self.rows.columns[name] for name in names})


def is_dask(data: object) -> bool:
    dask = sys.modules.get("dask.dataframe")
    return dask is not None and isinstance(data, dask.DataFrame)


def require_columns(names: Collection[str], available: Collection[str]) -> None:
    uses = Counter(available)
    for name in names:
        if not uses[name]:
            raise BayesfoundError(
                f"The data has no column {name!r}.{suggestion(name, available)} "
                f"Its columns are: {listing(available, 12) or 'none'}."
            )
        if uses[name] > 1:
            raise BayesfoundError(
                f"The data has more than one column named {name!r}. Rename or drop one."
            )


def open_source(data: Any, wanted: Collection[str], optional: Collection[str] = ()) -> Source:
    """Open a table. A file's header is found by the `wanted` names, and may hold others."""
    if isinstance(data, Source):
        return data
    if isinstance(data, Table):
        return _Converted(pd.DataFrame(), list(data.columns), rows=data.whole)
    if isinstance(data, str | os.PathLike):
        data = File(data)
    if isinstance(data, File):
        frame, spelling, coded = read_file(data, wanted)
        names = header_names(frame.columns, [*wanted, *optional])
        if spelling:
            return Source(frame.set_axis(names, axis=1), names, spelling)
        labels = {new: coded[old] for old, new in zip(frame, names, strict=True) if old in coded}
        return replace(open_source(frame.set_axis(names, axis=1), wanted), value_labels=labels)
    if is_dask(data):
        data = data.compute()
    if isinstance(data, Mapping):
        data = _frame_from_mapping(data)
    if isinstance(data, pd.DataFrame):
        if levels := [n for n in data.index.names if n in wanted and n not in data.columns]:
            data = data.assign(**{name: data.index.get_level_values(name) for name in levels})
        names = [str(name) for name in data.columns.tolist()]
        is_text = data.columns.dtype == "str"
        return Source(data if is_text else data.set_axis(names, axis=1), names)
    data = pa.table(data) if isinstance(data, pa.RecordBatch) else data
    native = nw.from_native(data, pass_through=True)
    if isinstance(native, nw.LazyFrame):
        native = native.collect()
    if not isinstance(native, nw.DataFrame):
        raise BayesfoundError(
            f"The data is a {type(data).__name__}. Pass a pandas, polars, Arrow or Dask table, "
            "a dict of columns, or the path of a file."
        )
    return Source(native, native.columns)


def _frame_from_mapping(data: Mapping[Any, Any]) -> pd.DataFrame:
    """Join columns by position: aligning Series on their indexes would shift rows."""
    indexes = [values.index for values in data.values() if isinstance(values, pd.Series)]
    if any(not i.equals(indexes[0]) and set(i) == set(indexes[0]) for i in indexes):
        raise BayesfoundError(
            "The Series have the same index in different orders, so their rows could be paired in "
            "two ways. Pass pd.DataFrame(data) to pair them by label, or arrays for by position."
        )
    columns = {}
    for name, values in data.items():
        own = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(values, pd.Series):
            values = values.array
        elif isinstance(own, nw.Series | pa.Array):
            values = _as_pandas(name, own).array
        elif _has_long_integers(values):
            values = np.array(values.tolist() if np.ma.isMA(values) else values, object)
        elif hasattr(values, "__array__") and not dtypes.is_extension_array_dtype(values):
            values = np.asanyarray(values)[()]
        if getattr(values, "ndim", 1) > 1:
            raise BayesfoundError(
                f"Column {name!r} has shape {values.shape}. Give each column as its own 1-D array."
            )
        columns[str(name)] = values
    lengths = {name: len(v) for name, v in columns.items() if dtypes.is_list_like(v)}
    if len(set(lengths.values())) > 1:
        sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise BayesfoundError(f"The columns must be equally long, but {sizes}.")
    return pd.DataFrame(columns, index=pd.RangeIndex(max(lengths.values(), default=1)))


def _has_long_integers(values: Any) -> bool:
    """Whether a list or masked array has ids that pandas would round if one were missing."""
    if np.ma.isMA(values):
        return values.dtype.kind in "iu" and bool((abs(values) >= EXACT).any())
    is_listed = isinstance(values, list | tuple) and "integer" in dtypes.infer_dtype(values)
    return is_listed and any(
        isinstance(x, int | np.integer) and abs(int(x)) >= EXACT for x in values
    )


def _as_pandas(name: str, column: Any) -> pd.Series:
    try:
        if isinstance(column, pd.Series):
            if isinstance(column.dtype, pd.ArrowDtype):
                return as_series(pa.array(column.array)).set_axis(column.index).rename(name)
            return column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column
        if isinstance(column, nw.Series):
            if isinstance(native := column.to_native(), pa.ChunkedArray):
                return as_series(native).rename(name)
            if column.dtype in (nw.Int128, nw.UInt128):  # Arrow has no such type.
                return pd.Series(column.to_list(), dtype=object, name=name)
            column = column.to_arrow()
        return as_series(column).rename(name)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise BayesfoundError(
            f"Column {name!r} cannot be read ({error}). Cast it to numbers, dates or text."
        ) from error


def _labelled(codes: pd.Series, labels: Mapping[Any, str], trained: ColumnType | None) -> pd.Series:
    """Codes are a factor if they all have labels. Labels on only some annotate a number."""
    if not labels or not (
        trained.kind == "label" if trained else codes.dropna().isin(labels).all()
    ):
        return codes
    levels = {**labels, **{x: level_text(x) for x in codes.dropna().unique() if x not in labels}}
    return codes.map(levels).astype(pd.CategoricalDtype(list(dict.fromkeys(levels.values()))))
