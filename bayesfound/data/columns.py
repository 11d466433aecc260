"""One column of any type as numbers or labels, with a record of how it was read."""

from dataclasses import replace
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types as dtypes

from bayesfound.base.errors import BayesfoundError
from bayesfound.data.arrow import as_series
from bayesfound.data.dates import read_times
from bayesfound.data.labels import read_labels
from bayesfound.data.table import EXACT, ColumnType, Kind, Values, level_text, name_rows
from bayesfound.data.text import Spelling, read_text

_NUMERIC = Real, Decimal, np.bool_
_NUMBERS: dict[str, Kind] = {"boolean": "boolean", "integer": "integer", "integer-na": "integer"}
_NUMBERS |= {"floating": "number", "mixed-integer-float": "number", "decimal": "number"}


def read_column(
    name: str,
    series: pd.Series,
    spelling: Spelling | None,
    trained: ColumnType | None,
    is_factor: bool,
    is_end: bool = False,
) -> tuple[ColumnType, Values]:
    """The arguments are as for `read_text`. The end of an interval may be infinite."""
    try:
        own, values = _by_dtype(name, series, spelling, trained, is_factor)
    except BayesfoundError:
        raise
    except (ArithmeticError, TypeError, ValueError) as error:
        # A column of objects may hold anything.
        raise BayesfoundError(
            f"Column {name!r} cannot be read ({error}). Convert it to numbers, dates or text."
        ) from error
    if isinstance(values, pd.Categorical):
        labels = () if trained else tuple(values.categories.tolist())
        return replace(own, labels=labels, originals=_originals(series, labels)), values
    own = replace(own, is_end=True) if is_end else own
    if not is_end and np.isinf(values).any():
        raise BayesfoundError(
            f"Column {name!r} is infinite in {name_rows(series.index, np.isinf(values))}. "
            "Correct those values or mark them as missing."
        )
    if trained and (own.kind == "date") != (trained.kind == "date") and not np.isnan(values).all():
        was = "dates" if trained.kind == "date" else "numbers"
        raise BayesfoundError(f"Column {name!r} held {was} in training. Give {was} here too.")
    return own, values


def _by_dtype(
    name: str,
    series: pd.Series,
    spelling: Spelling | None,
    trained: ColumnType | None,
    is_factor: bool,
) -> tuple[ColumnType, Values]:
    known = trained.labels if trained and trained.kind == "label" else None
    if trained and known and trained.codes and not trained.is_measure:
        by_code = zip(map(level_text, trained.codes), known, strict=True)
        series = _spelled(series).replace({k: label for k, label in by_code if k not in known})
    if series.dtype == np.float64 and known is None and not is_factor:
        return ColumnType("number"), series.to_numpy()
    if isinstance(series.dtype, pd.CategoricalDtype):
        if trained is None:
            labels = series.array.remove_unused_categories().map(level_text, na_action="ignore")
            declared = tuple(map(level_text, series.cat.categories)) if series.cat.ordered else ()
            return ColumnType(
                "label", is_ordered=bool(declared), declared=declared
            ), pd.Categorical(labels)
        series = series.astype(object)
    if series.dtype == object and spelling is not None:
        series = series.mask(series == "")
    content = dtypes.infer_dtype(series.dropna() if series.dtype == object else series)
    if content == "bytes":
        series, content = as_series(pa.array(series, pa.binary())).set_axis(series.index), "string"
    if content.startswith("mixed") and all(isinstance(x, _NUMERIC) for x in series.dropna()):
        content = "mixed-integer-float"
    if content in _NUMBERS or content == "empty":
        kind = _NUMBERS.get(content, "number")
        if content == "decimal" and is_factor and known is None:  # They have digits, as text has.
            return read_text(name, _spelled(series), Spelling(), trained, True)
        numbers = series.to_numpy(float, na_value=np.nan)
        is_long = (is_factor or known is not None) & (abs(numbers) >= EXACT) & ~np.isinf(numbers)
        if content == "floating" and is_long.any():
            raise BayesfoundError(
                f"Column {name!r} holds labels as floats, which are too short to tell apart "
                f"numbers like {numbers[is_long][0]:.0f}. Load it as text or whole numbers, as "
                "with dtype='Int64'."
            )
        if known is not None or (is_long.any() and not trained):
            text = _spelled(series)
            return ColumnType("label"), read_labels(text, False, known or (), are_numbers=True)
        if not is_long.any():
            return ColumnType(kind), numbers
    elif known is None:
        is_label = content == "datetime64" and is_factor and not trained
        if is_label and series.dt.as_unit("ms").nunique() < series.nunique():
            # As days, times so close would be one level.
            return ColumnType("label"), pd.Categorical(_spelled(series))
        if content in ("datetime", "datetime64", "date"):
            return read_times(name, series, trained)
        if content in ("timedelta", "timedelta64"):
            span = pd.to_timedelta(series) / pd.Timedelta(days=1)
            return ColumnType("number"), span.to_numpy(float, na_value=np.nan)
        if content == "period":
            return read_times(name, pd.Series(pd.PeriodIndex(series).to_timestamp()), trained)
        if content not in ("string", "mixed", "mixed-integer", "categorical", "time"):
            raise BayesfoundError(
                f"Column {name!r} holds {content} values. Convert it to numbers, dates or text."
            )
    if content == "mixed" and not all(map(dtypes.is_hashable, series)):
        raise BayesfoundError(f"Column {name!r} holds lists. Give each entry a column of its own.")
    if content == "string":
        return read_text(name, series.astype("str"), spelling, trained, is_factor)
    # Numbers among the objects, as in a workbook, are written with a point.
    spelling = spelling and replace(spelling, marks=spelling.marks - {","})
    trained = trained and replace(trained, decimal=None)
    return read_text(name, _spelled(series), spelling, trained, is_factor)


def _spelled(series: pd.Series) -> pd.Series:
    if series.dtype == object:  # Equal objects, such as 1 and True, may be spelled apart.
        return series.map(level_text, na_action="ignore").astype("str")
    codes, found = pd.factorize(series.array)
    text = pd.array([level_text(value) for value in found], "str")
    return pd.Series(text.take(codes, allow_fill=True), series.index)


def _originals(series: pd.Series, labels: tuple[str, ...]) -> tuple[object, ...]:
    """Return the numbers or truth values that the labels stand for, if they all do."""
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    is_whole = not is_categorical and dtypes.infer_dtype(series).startswith("integer")
    if not labels or not (is_categorical or is_whole):
        return ()
    given = (
        series.cat.categories if is_categorical else series.dropna().drop_duplicates()
    ).tolist()
    by_label = {level_text(x): x for x in given} if all(isinstance(x, Real) for x in given) else {}
    return tuple(by_label[label] for label in labels) if by_label.keys() >= set(labels) else ()
