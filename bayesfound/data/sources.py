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
from pandas.api import types as dtypes

from bayesfound.arrays import Array
from bayesfound.data.files import File, read_file
from bayesfound.data.sheets import header_names
from bayesfound.data.table import ColumnType, Kind, Table, Values, level_text, name_rows
from bayesfound.data.text import Spelling, days, read_text
from bayesfound.errors import BayesfoundError, listing, suggestion


@dataclass(frozen=True, eq=False)
class Source:
    """An opened table whose columns are converted only when they are asked for."""

    frame: pd.DataFrame | nw.DataFrame[Any]
    names: list[str]
    spelling: Spelling | None = None
    keeps_lines: bool = False  # Whether a file's rows are labelled by their lines.

    def table(
        self,
        names: Collection[str],
        factors: Collection[str] = (),
        trained: Mapping[str, ColumnType] | None = None,
    ) -> Table:
        """Read these columns, with their training types if given."""
        self.require(names)
        floats, held = self._floats(
            [n for n in names if not trained or trained[n].kind == "number"]
        )
        series = {name: self.cells(name) for name in names if name not in floats}
        columns, types = {}, {}
        for name in names:
            known = trained[name] if trained else None
            if name in floats:
                columns[name], types[name] = floats[name], known or ColumnType("number")
                continue
            values = series[name]
            kind, columns[name] = _convert(name, values, self.spelling, known, name in factors)
            labels = tuple(pd.Categorical(columns[name]).categories) if kind == "label" else ()
            is_ordered = isinstance(values.dtype, pd.CategoricalDtype) and bool(values.cat.ordered)
            types[name] = known or ColumnType(kind, labels, _originals(values, labels), is_ordered)
        keeps_index = isinstance(self.frame, pd.DataFrame) and (
            self.keeps_lines or not self.spelling
        )
        index = self.frame.index if keeps_index else pd.RangeIndex(len(self.frame))  # type: ignore[union-attr]
        return Table(columns, types, index, (series, held))

    def _floats(self, names: list[str]) -> tuple[dict[str, Array], object]:
        """Take a small, wide frame's floats in one step: pandas is slow to give each column."""
        frame = self.frame
        is_wide = len(names) >= 16 and len(names) * len(frame) <= 2**21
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
        if isinstance(self.frame, pd.DataFrame):
            return self.frame[name]
        column = self.frame[name]
        # Unordered levels are listed as they were met, which the row order would change.
        if column.dtype == nw.Categorical and not nw.is_ordered_categorical(column):
            column = column.cast(nw.String)
        try:
            return column.to_arrow().to_pandas()
        except ValueError as error:
            raise BayesfoundError(
                f"Column {name!r} has the type {column.dtype}. Cast it to numbers, dates or text."
            ) from error


@dataclass(frozen=True, eq=False)
class _Converted(Source):
    """Rows that already have the training types."""

    rows: Table = field(kw_only=True)

    def table(
        self,
        names: Collection[str],
        factors: Collection[str] = (),
        trained: Mapping[str, ColumnType] | None = None,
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
        data, spelling = read_file(data, wanted)
        data = data.set_axis(header_names(data.columns, [*wanted, *optional]), axis=1)
        if spelling:
            return Source(data, list(data.columns), spelling)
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
        if isinstance(values, pd.Series):
            values = values.array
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


def _convert(
    name: str,
    series: pd.Series,
    spelling: Spelling | None,
    trained: ColumnType | None,
    is_factor: bool,
) -> tuple[Kind, Values]:
    try:
        kind, values = _by_dtype(name, series, spelling, trained, is_factor)
    except BayesfoundError:
        raise
    except (OverflowError, TypeError, ValueError) as error:
        # A column of objects may hold anything.
        raise BayesfoundError(
            f"Column {name!r} cannot be read ({error}). Convert it to numbers, dates or text."
        ) from error
    if kind == "label":
        return kind, values
    if np.isinf(values).any():
        raise BayesfoundError(
            f"Column {name!r} is infinite in {name_rows(series.index, np.isinf(values))}. "
            "Correct those values or mark them as missing."
        )
    if trained and (kind == "date") != (trained.kind == "date") and not np.isnan(values).all():
        was = "dates" if trained.kind == "date" else "numbers"
        raise BayesfoundError(f"Column {name!r} held {was} in training. Give {was} here too.")
    return kind, values


def _by_dtype(
    name: str,
    series: pd.Series,
    spelling: Spelling | None,
    trained: ColumnType | None,
    is_factor: bool,
) -> tuple[Kind, Values]:
    if series.dtype == np.float64 and not (trained and trained.kind == "label"):
        return "number", series.to_numpy()
    if isinstance(series.dtype, pd.CategoricalDtype):
        if trained is None:
            labels = series.array.remove_unused_categories()
            return "label", pd.Categorical(labels.map(level_text, na_action="ignore"))
        series = series.astype(object)
    if series.dtype == object and spelling is not None:
        series = series.mask(series == "")
    content = dtypes.infer_dtype(series.dropna() if series.dtype == object else series)
    wants_labels = trained is not None and trained.kind == "label"
    too_long = is_factor and content == "integer" and (series.abs() > 2**53).any()
    if not (wants_labels or too_long):
        if content in ("datetime", "datetime64", "date"):
            return "date", days(pd.to_datetime(series, utc=True))
        if content in ("timedelta", "timedelta64"):
            span = pd.to_timedelta(series) / pd.Timedelta(days=1)
            return "number", span.to_numpy(float, na_value=np.nan)
        kinds: dict[str, Kind] = {"boolean": "boolean", "integer": "integer"}
        if content in (*kinds, "floating", "mixed-integer-float", "decimal", "empty"):
            return kinds.get(content, "number"), series.to_numpy(float, na_value=np.nan)
        if content == "period":
            return "date", days(pd.Series(pd.PeriodIndex(series).to_timestamp()))
        if content not in ("string", "mixed", "mixed-integer", "categorical", "time"):
            raise BayesfoundError(
                f"Column {name!r} holds {content} values. Convert it to numbers, dates or text."
            )
    if content == "mixed" and not all(map(dtypes.is_hashable, series)):
        raise BayesfoundError(f"Column {name!r} holds lists. Give each entry a column of its own.")
    if content != "string":
        series = series.astype(object).map(level_text, na_action="ignore")
        if spelling is not None:  # A workbook's own numbers were just written with a point.
            spelling = replace(spelling, marks=spelling.marks - {","})
    return read_text(name, series.astype("str"), spelling, trained, is_factor)


def _originals(series: pd.Series, labels: tuple[str, ...]) -> tuple[object, ...]:
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return ()
    given = series.cat.categories
    by_label = {level_text(value): value for value in given.tolist()}
    is_number = dtypes.is_numeric_dtype(given) or dtypes.infer_dtype(given) == "boolean"
    return tuple(by_label[label] for label in labels) if is_number else ()
