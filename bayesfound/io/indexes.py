"""pandas indexes as plain values and arrays."""

from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.records import record


def describe_index(index: pd.Index) -> tuple[Any, dict[str, Any]]:
    """Return a record's function, and the arguments from which it makes this index."""
    if isinstance(index, pd.MultiIndex):
        return nested_index, {"levels": [index.get_level_values(i) for i in range(index.nlevels)]}
    name = _plain(index.name)
    if isinstance(index, pd.RangeIndex):
        return range_index, {"span": slice(index.start, index.stop, index.step), "name": name}
    if isinstance(index, pd.DatetimeIndex) and index.tz:
        zone = getattr(index.tz, "key", None) or index.tz.utcoffset(None)
        zone = zone if isinstance(zone, str) else int(zone.total_seconds()) if zone else "UTC"
        return zoned_index, {"utc": index.tz_convert(None).to_numpy(), "zone": zone, "name": name}
    if index.inferred_type == "date":
        return date_index, {"days": np.array(index, "datetime64[D]"), "name": name}
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return flat_index, {"values": index.to_numpy(), "dtype": None, "name": name}
    labels = [_plain(label) for label in index.tolist()]
    is_kept = not isinstance(index.dtype, pd.IntervalDtype | pd.ArrowDtype)
    dtype = str(index.dtype) if is_kept else None
    return flat_index, {"values": labels, "dtype": dtype, "name": name}


def _plain(label: object) -> object:
    """A label of any other type is kept as its text."""
    if label is pd.NA or label is pd.NaT:
        return None
    return label if isinstance(label, str | int | float | None) else str(label)


@record("index/nested", "levels")
def nested_index(levels: list[pd.Index]) -> pd.Index:
    return pd.MultiIndex.from_arrays(levels)


@record("index/range", "span name")
def range_index(span: slice, name: Any) -> pd.Index:
    return pd.RangeIndex(span.start, span.stop, span.step, name=name)


@record("index/zoned", "utc zone name")
def zoned_index(utc: Any, zone: str | int, name: Any) -> pd.Index:
    return pd.DatetimeIndex(utc, tz="UTC", name=name).tz_convert(zone)


@record("index/date", "days name")
def date_index(days: Any, name: Any) -> pd.Index:
    return pd.Index(days.astype(date), dtype=object, name=name)


@record("index/flat", "values dtype name")
def flat_index(values: Any, dtype: str | None, name: Any) -> pd.Index:
    return pd.Index(values, dtype=dtype, name=name)


@record("table/categorical", "codes categories")
def categorical(codes: Any, categories: pd.Index) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, categories)
