"""Reading a column of text as numbers, dates or labels, without guessing."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.dates import (
    CLOCK,
    DATE,
    LOOKALIKE,
    YEAR_LAST,
    are_lookalikes,
    read_clocks,
    read_dates,
)
from bayesfound.data.labels import NOT_A_NUMBER, read_labels, refuse_near_duplicates
from bayesfound.data.table import EXACT, ColumnType, Kind, Values, level_text, name_rows

_GROUPING = "[ '’\u00a0\u202f]"
_EXPONENT = r"([eE][+-]?\d+)?"
_NUMBER = {
    ".": rf"[+-]?((\d{{1,3}}({_GROUPING}\d{{3}})+|[1-9]\d{{0,2}}(,\d{{3}})+|\d+)(\.\d*)?|\.\d+)",
    ",": rf"[+-]?((\d{{1,3}}({_GROUPING}\d{{3}})+|[1-9]\d{{0,2}}(\.\d{{3}})+|\d+)(,\d*)?|,\d+)",
}
_DECORATED = r"[<>≤≥~($€£¥+-]*\s?[$€£¥]?\d[\d., ]*[%$€£¥)]?"
_WITH_UNIT = r"[+-]?\d+[.,]\d+ ?[A-Za-z°]{1,4}"
_RANGE = r"\D?\d[\d.,]*%? ?(-|–|to) ?\D?\d[\d.,]*%?"
_MOSTLY = 0.8  # Of the cells: enough to show numbers, however few distinct ones there are.
FEW_LEVELS = 10
_CODE = r"0\d+"
_WHOLE = r"0|-?[1-9]\d{0,14}"
_LABEL = ColumnType("label")


@dataclass(frozen=True)
class Spelling:
    """What is known of how a file writes numbers, dates and labels.

    `decimal` and `dayfirst` are the user's word. `marks` holds the decimal marks that the
    file's own unambiguous cells show. If `quotes_text`, an NA that is left is a label.
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    marks: frozenset[str] = frozenset()
    has_semicolons: bool = False
    quotes_text: bool = False

    @property
    def likely(self) -> frozenset[str]:
        """The likely decimal marks. Spreadsheets with decimal commas write semicolons."""
        return frozenset(self.decimal or self.marks or "," * self.has_semicolons)

    @property
    def mark(self) -> str | None:
        return min(self.likely) if len(self.likely) == 1 else None


def decimal_marks(cells: pd.Series) -> frozenset[str]:
    """Return the decimal marks that some cell can only be read with."""
    point, comma = (_is_number(cells.str.strip(), mark) for mark in ".,")
    shown = {".": (point & ~comma).any(), ",": (comma & ~point).any()}
    return frozenset(mark for mark, found in shown.items() if found)


def read_text(
    name: str,
    text: pd.Series,
    spelling: Spelling | None,
    trained: ColumnType | None,
    is_factor: bool,
) -> tuple[ColumnType, Values]:
    """Read a column of text.

    `spelling` is None for a table in memory, where text that looks like whole numbers was made
    text on purpose. `is_factor` says that the formula asks for levels, whatever they look like;
    for a `trained` column, that it names groups, which may be new.
    """
    in_file = spelling is not None
    spelling = spelling or Spelling()
    if trained and trained.kind == "label":
        return _LABEL, read_labels(text, in_file, trained.labels, spelling.quotes_text)
    plain = _plain_numbers(text, spelling, trained) if in_file or trained else None
    is_full = plain is not None and not np.isnan(plain).any()
    if plain is not None and is_full and not _are_names(text, plain, trained, is_factor):
        return _type_of(plain, spelling.mark), plain

    stripped = text.str.strip()
    present = (stripped.notna() & ~stripped.str.lower().isin(NOT_A_NUMBER)).to_numpy()
    cells, values = stripped[present], np.full(len(text), np.nan)
    if cells.empty:
        labels = read_labels(text, in_file, (), spelling.quotes_text)
        if not trained and (not in_file or labels.categories.str.isalpha().sum() > 1):
            return _LABEL, labels
        return trained or ColumnType("number"), values

    if in_file or trained:
        lowered = cells.str.lower()
        if lowered.isin(["true", "false"]).all():
            values[present] = (lowered == "true").to_numpy()
            return ColumnType("boolean"), values
        if found := _numbers(name, cells, spelling, trained):
            mark, numbers = found
            if not _are_names(cells, numbers, trained, is_factor):
                values[present] = numbers
                return _type_of(numbers, mark or spelling.mark), values
            if not trained:
                return _numeral_labels(stripped.where(present), cells, numbers)
    if trained and is_factor and trained.kind in ("integer", "number"):
        return _LABEL, _group_labels(name, stripped.where(present), spelling, trained)
    distinct = cells.drop_duplicates()
    if trained or not (is_factor or are_lookalikes(distinct) or _is_top_coded(distinct)):
        if distinct.str.fullmatch(CLOCK).all():
            values[present] = read_clocks(cells)
            return ColumnType("number"), values
        is_date = distinct.str.fullmatch(DATE).to_numpy()
        if is_date.all():
            own, values[present] = read_dates(name, cells, spelling.dayfirst, trained)
            if np.isnan(values[present]).any():
                raise _stray(name, cells, np.isnan(values[present]), "dates")
            return own, values
        if is_date.mean() > 0.5 or (trained and trained.kind == "date"):
            raise _stray(name, distinct, ~is_date, "dates")
        _refuse_damaged_numbers(name, cells, distinct, trained is not None, in_file)
    labels = read_labels(text, in_file, (), spelling.quotes_text)
    if in_file and not is_factor:
        refuse_near_duplicates(name, labels.categories)
    are_dates = is_factor and labels.categories.str.fullmatch(r"\d{4}-\d\d-\d\d").all()
    return ColumnType("label", is_measure=bool(are_dates)), labels


def needs_company(text: pd.Series, kind: Kind, spelling: Spelling | None, is_factor: bool) -> bool:
    """Whether other cells of the column could change how these are read."""
    spelling = spelling or Spelling()
    if text.head(1).str.strip().str.fullmatch(LOOKALIKE).any():
        return True
    if kind == "date":
        return spelling.dayfirst is None and bool(text.str.match(rf"\s*{YEAR_LAST}").any())
    if is_factor:
        return not text.str.fullmatch(f"{_WHOLE}|").all()
    if spelling.decimal is not None:
        return False
    other = "." if spelling.mark == "," else ","
    return len(spelling.likely) > 1 or bool(text.str.contains(other, regex=False).any())


def numbers_among(cells: pd.Series, mark: str) -> Array:
    """Return the cells that are numbers or sums of money, and NaN for the rest."""
    if (plain := _plain_numbers(cells, Spelling(mark), None)) is not None:
        return plain
    cells = cells.fillna("").str.strip(" $€£¥%")
    return _read_with(cells.where(_is_number(cells, mark)), mark)


def _are_names(
    cells: pd.Series, numbers: Array, trained: ColumnType | None, is_factor: bool
) -> bool:
    """Whether these cells would lose something as numbers: leading zeros, digits or identity."""
    if not is_factor:
        is_whole = not trained and (numbers == np.round(numbers)).all()
        return bool(is_whole and cells.str.fullmatch(_CODE).any() and cells.str.isdigit().all())
    is_first = ~cells.duplicated().to_numpy()
    cells, numbers = cells[is_first], numbers[is_first]
    if _are_ids(cells, numbers):
        return True
    if trained or cells.str.fullmatch(_WHOLE).all():
        return False
    # A program writes 1.1 beside 1.25, or 1.10 beside 1.25, but never 1.10 beside 1.9.
    decimals = cells.str.replace(r"^[^.,]*$|^.*[.,]|[eE].*", "", regex=True)
    is_padded = decimals.str.fullmatch(r"\d+0").any() and decimals.str.len().nunique() > 1
    is_padded &= not cells.str.fullmatch(r"-?\d{1,3}([.,]\d{3})+").any()
    is_odd = cells.str.contains(r"^\+|[eE]\d|[1-9]\d{0,17}[.,]?\d{17}").any()
    return bool(is_padded or is_odd or len(set(numbers)) < len(numbers))


def _are_ids(cells: pd.Series | pd.Index, numbers: Array) -> bool:
    return bool(cells.str.match(r"[+-]?0\d").any() or (abs(numbers) >= EXACT).any())


def _is_top_coded(distinct: pd.Series) -> bool:
    """Whether they are a few counts, of which the greatest stands for more, as in 0, 1, 2, 3+."""
    if len(distinct) > FEW_LEVELS or not distinct.str.fullmatch(r"[0-9]{1,3}\+?").all():
        return False
    counts, is_open = distinct.str.rstrip("+").astype(int), distinct.str.endswith("+")
    return bool(is_open.sum() == 1 and (counts[~is_open] < counts[is_open].max()).all())


def _numeral_labels(text: pd.Series, cells: pd.Series, numbers: Array) -> tuple[ColumnType, Values]:
    """Unless they are ids, they sort as their numbers do, and are those outside C()."""
    values = pd.Series(numbers, cells).groupby(level=0).first().sort_values(kind="stable")
    if _are_ids(values.index, values.to_numpy()):
        return _LABEL, pd.Categorical(text)
    own = ColumnType("label", codes=tuple(values.tolist()), is_measure=True)
    return own, pd.Categorical(text, values.index.rename(None))


def _is_number(cells: pd.Series, mark: str) -> Array:
    pattern = f"{_NUMBER[mark]}{_EXPONENT}|[+-]?(?i:inf|infinity)".replace(r"\d", "[0-9]")
    return cells.str.replace("−", "-").str.fullmatch(pattern).to_numpy(bool)


def _to_float(cells: pd.Series) -> Array:
    # Arrow rounds correctly; pandas' own reader can be off in the last digit.
    return cells.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)


def _read_with(cells: pd.Series, mark: str) -> Array:
    grouping = "," if mark == "." else "."
    cells = cells.str.replace("−", "-").str.replace(f"{_GROUPING}|[{grouping}]", "", regex=True)
    return _to_float(cells.str.replace(",", "."))


def _type_of(numbers: Array, mark: str | None) -> ColumnType:
    if (numbers == np.round(numbers)).all():
        return ColumnType("integer", decimal=mark)
    return ColumnType("number", decimal=mark or ".")


def _usual_mark(spelling: Spelling, trained: ColumnType | None) -> str | None:
    """Return the training rows' decimal mark, unless the new ones are known to have another."""
    usual, shown = trained.decimal if trained else None, spelling.decimal or spelling.marks
    return usual if usual and (not shown or usual in shown) else None


def _plain_numbers(
    cells: pd.Series, spelling: Spelling, trained: ColumnType | None
) -> Array | None:
    """Return the numbers if every cell is one as a program writes it, which is quick to read."""
    if cells.empty or "," in (_usual_mark(spelling, trained) or spelling.likely):
        return None
    try:
        return _to_float(cells)
    except ValueError:
        return None


def _numbers(
    name: str, cells: pd.Series, spelling: Spelling, trained: ColumnType | None
) -> tuple[str | None, Array] | None:
    """Return the decimal mark, if the cells have one, and the numbers."""
    if (plain := _plain_numbers(cells, spelling, trained)) is not None:
        return None, plain
    readings = {
        mark: _read_with(cells, mark)
        for mark in spelling.decimal or ".,"
        if _is_number(cells.head(1), mark).all() and _is_number(cells, mark).all()
    }
    if len(readings) < 2:
        return next(iter(readings.items()), None)
    if np.array_equal(readings["."], readings[","]):
        return None, readings["."]
    first = int(np.argmax(readings["."] != readings[","]))
    mark = "," if "," in cells.iloc[first] else "."
    usual = _usual_mark(spelling, trained)
    if usual and (usual == mark or spelling.mark in (None, usual)):
        return usual, readings[usual]
    if spelling.mark == mark and not usual:
        return mark, readings[mark]
    raise BayesfoundError(
        f"Column {name!r} holds {cells.iloc[first]!r} in {name_rows(cells.index, [first])}, "
        f"which could be {readings['.'][first]:g} or {readings[','][first]:g}. Name the mark: "
        "bf.File(path, decimal=',') or decimal='.', or --decimal on the command line."
    )


def _group_labels(
    name: str, cells: pd.Series, spelling: Spelling, trained: ColumnType
) -> pd.Categorical:
    """Read new groups among numbered ones. Those that are numbers are spelled as levels are."""
    distinct = cells.dropna().drop_duplicates()
    is_number = _is_number(distinct, ".") | _is_number(distinct, ",")
    numbered = distinct[is_number & ~distinct.str.match(r"[+-]?(0\d|\d{16})").to_numpy()]
    _, numbers = _numbers(name, numbered, spelling, trained) or (None, [])
    spelled = dict(zip(numbered, map(level_text, numbers), strict=False))
    return pd.Categorical(cells.map(lambda x: spelled.get(x, x), na_action="ignore"))


def _refuse_damaged_numbers(
    name: str, cells: pd.Series, distinct: pd.Series, required: bool, in_file: bool
) -> None:
    """Stop a column of numbers from becoming a factor because of a word or a unit in it."""
    point, comma = (_is_number(distinct, mark) for mark in ".,")
    is_number = point if point.sum() >= comma.sum() else comma
    is_code = distinct.str.fullmatch(_CODE).to_numpy()
    near_number, is_many = is_number, len(distinct) > FEW_LEVELS
    # A few doses such as 0.2cwt are levels, and so is <5 beside 5-10.
    if not distinct.str.fullmatch(_RANGE).any():
        pattern = f"{_DECORATED}|{_WITH_UNIT}" if is_many else _DECORATED
        near_number = is_number | distinct.str.fullmatch(pattern).to_numpy()
    numbers = distinct[is_number & ~is_code]
    is_mostly = len(numbers) > 1 and cells.isin(numbers).mean() >= _MOSTLY
    if required or is_mostly or (near_number & ~is_code).mean() > 0.5:
        if not is_number.all():
            raise _stray(name, distinct, ~is_number, "numbers")
        if in_file and not is_code.any():
            raise BayesfoundError(
                f"Column {name!r} holds numbers that do not have the decimal mark that was given. "
                "Give the other one."
            )
        if is_many and not distinct.str.isdigit().all():
            raise BayesfoundError(
                f"Column {name!r} holds numbers as text, such as {distinct.iloc[0]!r}. Convert it "
                f"to numbers, or write C({name}) to make it a factor."
            )


def _stray(name: str, cells: pd.Series, bad: Array, expected: str) -> BayesfoundError:
    first = int(np.argmax(bad))
    return BayesfoundError(
        f"Column {name!r} should hold {expected}, but has {cells.iloc[first]!r} in "
        f"{name_rows(cells.index, [first])}. Correct or empty such cells. If it is a factor, "
        f"write C({name})."
    )
