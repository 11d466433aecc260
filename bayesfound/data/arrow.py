"""Arrow's columns as pandas holds them, with no whole number passing through a float."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types


def as_series(column: pa.Array | pa.ChunkedArray, keeps_order: bool = False) -> pd.Series:
    """An unordered dictionary lists values as they were met, so by default that is ignored."""
    kind = column.type
    if types.is_dictionary(kind):
        return _from_dictionary(column, keeps_order or kind.ordered)
    if types.is_run_end_encoded(kind):
        return as_series(pc.run_end_decode(column))
    if kind in (pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()):
        try:
            column = column.cast(pa.large_string())
        except pa.ArrowInvalid:  # Bytes that are not text still name things.
            column = pa.array([x and x.hex() for x in column.to_pylist()], pa.large_string())
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    if column.null_count and types.is_integer(kind):
        column = column if kind in nullable else column.cast(pa.int64())
        return column.to_pandas(types_mapper=nullable.get)
    return column.to_pandas()


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Convert a file's table, with the index and the categoricals that pandas saved in it."""
    import pandas.core.arrays.arrow.extension_types  # noqa: F401  It teaches Arrow about periods.

    saved, factors = table.schema.pandas_metadata or {}, saved_factors(table.schema)
    index = [name for name in saved.get("index_columns", []) if name in table.column_names]
    names, columns = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in index:
            own = as_series(column, keeps_order=name in factors).array
            names.append(name)
            # Parquet keeps only a dictionary of text.
            columns.append(pd.Categorical(own, ordered=factors[name]) if name in factors else own)
    rows = table.select(index).to_pandas().index if index else pd.RangeIndex(len(table))
    return pd.DataFrame(dict(enumerate(columns)), rows, copy=False).set_axis(names, axis=1)


def saved_factors(schema: pa.Schema) -> dict[str, bool]:
    """Return the columns that pandas saved as categoricals, and whether each was ordered."""
    return {
        own["field_name"]: own["metadata"]["ordered"]
        for own in (schema.pandas_metadata or {}).get("columns", [])
        if own["pandas_type"] == "categorical"
    }


def stacked(parts: Sequence[pd.Series]) -> pd.Series:
    """Join parts of a column. pandas would drop differing categories, and round whole numbers."""
    kinds = [each.dtype for each in parts if each.notna().any()] or [parts[0].dtype]
    if all(isinstance(kind, pd.CategoricalDtype) for kind in kinds):
        levels = [kind.categories for kind in kinds]
        union = max(levels, key=len).append(levels).unique()  # A part may lack some levels.
        if all(own.is_monotonic_increasing and own.dtype == union.dtype for own in levels):
            union = union.sort_values()
        order = union, kinds[0].ordered
        return pd.concat([each.astype("category").cat.set_categories(*order) for each in parts])
    is_exact = len({each.dtype for each in parts}) == 1 or not any(k.kind in "iu" for k in kinds)
    return pd.concat(parts if is_exact else [each.astype(object) for each in parts])


def _from_dictionary(column: pa.Array | pa.ChunkedArray, keeps_order: bool) -> pd.Series:
    chunks = getattr(column, "chunks", [column]) or [pa.array([], column.type)]
    values = as_series(pa.chunked_array([chunk.dictionary for chunk in chunks]))
    is_factor = keeps_order or values.dtype.kind in "iuf"
    codes, levels = pd.factorize(values, sort=not keeps_order)
    codes, start, parts = np.append(codes, -1), 0, []
    for chunk in chunks:
        places = pc.add(chunk.indices.cast(pa.int64()), start).fill_null(-1)
        parts.append(codes[places.to_numpy()])
        start += len(chunk.dictionary)
    if not is_factor:
        return pd.Series(levels.array.take(np.concatenate(parts), allow_fill=True))
    return pd.Series(pd.Categorical.from_codes(np.concatenate(parts), levels, column.type.ordered))
