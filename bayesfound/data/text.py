"""Reading a column of text as numbers, dates or labels, without guessing."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.arrays import Array
from bayesfound.data.table import ColumnType, Kind, Values, name_rows
from bayesfound.errors import BayesfoundError

_NOT_A_LABEL = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null"]
_NOT_A_NUMBER = [*_NOT_A_LABEL, "none", "n.a.", ".", "..", "-", "--", "–", "—", "?"]
_GROUPING = "[ '’\u00a0\u202f]"
_EXPONENT = r"([eE][+-]?\d+)?"
_NUMBER = {
    ".": rf"[+-]?((\d{{1,3}}({_GROUPING}\d{{3}})+|[1-9]\d{{0,2}}(,\d{{3}})+|\d+)(\.\d*)?|\.\d+)",
    ",": rf"[+-]?((\d{{1,3}}({_GROUPING}\d{{3}})+|[1-9]\d{{0,2}}(\.\d{{3}})+|\d+)(,\d*)?|,\d+)",
}
_DECORATED = r"[<>≤≥~($€£¥+-]*\s?[$€£¥]?\d[\d., ]*[%$€£¥)]"
_DECORATED += r"|[<>≤≥~($€£¥+-]*\s?[$€£¥]?\d[\d., ]*|[+-]?\d+[.,]\d+ ?[A-Za-z°]{1,4}"
_MOSTLY = 0.8  # Of the cells: enough to show numbers, however few distinct ones there are.
_REGIONS = r"(?!NO)[A-Z]{2}|EMEA|APAC|LATAM"
_CODE = r"0\d+"
_TIME = r"([T ,]+\d{1,2}:\d{2}.*)?"
_CLOCK = r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|\d{{4}}-(0[1-9]|1[0-2])"
_YEAR_LAST = rf"\d{{1,2}}[-/.]\d{{1,2}}[-/.](\d{{4}}|\d{{2}}){_TIME}"
_NAMED_MONTH = (
    rf"([A-Za-z]+, )?(\d{{1,2}}\.?[- ]?{_MONTH}|{_MONTH} \d{{1,2}}),?[- ]?(\d{{4}}|\d{{2}}){_TIME}"
)
# Two-digit years are read as 1970 to 2039.
_UNSURE_CENTURY = rf"(\d{{1,2}}[-/.]\d{{1,2}}[-/.]|.*{_MONTH}[- ]?(\d{{1,2}},? )?)[456]\d{_TIME}"


@dataclass(frozen=True)
class Spelling:
    """What is known of how a file writes numbers and dates.

    `decimal` and `dayfirst` are the user's word. `marks` holds the decimal marks that the
    file's own unambiguous cells show.
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    marks: frozenset[str] = frozenset()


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
) -> tuple[Kind, Values]:
    """Read a column of text.

    `spelling` is None for a table in memory, where text that looks like whole numbers was made
    text on purpose. `is_factor` says that the formula asks for levels, whatever they look like;
    for a `trained` column, that it names groups, which may be new.
    """
    in_file = spelling is not None
    spelling = spelling or Spelling()
    if trained and trained.kind == "label":
        return "label", _labels(text, in_file, trained.labels)
    plain = _plain_numbers(text, spelling) if in_file or trained else None
    is_whole = plain is not None and _kind_of(plain) == "integer"
    is_code = is_whole and not trained and _are_codes(text, is_factor)
    if plain is not None and not (is_code or np.isnan(plain).any()):
        return "integer" if is_whole else "number", plain

    stripped = text.str.strip()
    present = (stripped.notna() & ~stripped.str.lower().isin(_NOT_A_NUMBER)).to_numpy()
    cells = stripped[present]
    if cells.empty:
        if not (in_file or trained):
            return "label", _labels(text, in_file)
        return (trained.kind if trained else "number"), np.full(len(text), np.nan)

    values = np.full(len(text), np.nan)
    if trained and is_factor and trained.kind in ("integer", "number"):
        values[present] = _group_numbers(name, cells, spelling)
        return "number", values
    if in_file or trained:
        lowered = cells.str.lower()
        if lowered.isin(["true", "false"]).all():
            values[present] = (lowered == "true").to_numpy()
            return "boolean", values
        is_code = not trained and _are_codes(cells, is_factor)
        numbers = None if is_code else _numbers(name, cells, spelling)
        if numbers is not None:
            values[present] = numbers
            return _kind_of(numbers), values
    if not is_factor or trained:
        distinct = cells.drop_duplicates()
        if distinct.str.fullmatch(_CLOCK).all():
            parts = cells.str.extract(_CLOCK).astype(float).fillna(0).to_numpy()
            values[present] = parts @ [3600, 60, 1] / 86_400
            return "number", values
        is_date = distinct.str.fullmatch(f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}").to_numpy()
        if is_date.all():
            values[present] = _dates(name, cells, spelling.dayfirst)
            return "date", values
        if is_date.mean() > 0.5 or (trained and trained.kind == "date"):
            raise _stray(name, distinct, ~is_date, "dates")
        _refuse_damaged_numbers(name, cells, distinct, trained is not None, in_file)
    labels = _labels(text, in_file)
    if in_file and not is_factor:
        _refuse_near_duplicates(name, labels.categories)
    return "label", labels


def settles_spelling(text: pd.Series, kind: Kind, spelling: Spelling | None) -> bool:
    """Whether these cells took a decimal mark or an order of day and month from each other."""
    spelling = spelling or Spelling()
    if kind == "date":
        return spelling.dayfirst is None and bool(text.str.match(rf"\s*{_YEAR_LAST}").any())
    if spelling.decimal is not None:
        return False
    other = "." if spelling.marks == {","} else ","
    return len(spelling.marks) > 1 or bool(text.str.contains(other, regex=False).any())


def days(times: pd.Series) -> Array:
    """Return days since 1970-01-01 UTC, the same from any resolution or time zone."""
    stamps = (times.dt.tz_convert(None) if times.dt.tz else times).to_numpy()
    midnight = stamps.astype("datetime64[D]")
    day = np.timedelta64(1, "D")
    return (midnight - np.datetime64("1970-01-01")) / day + (stamps - midnight) / day


def _labels(text: pd.Series, in_file: bool, known: tuple[str, ...] = ()) -> pd.Categorical:
    labels = pd.Categorical(text)
    if in_file:
        exact, alike = set(known), {_fold(label): label for label in known}
        alike = alike if len(alike) == len(known) else {}
        tidy = {label: unicodedata.normalize("NFC", label.strip()) for label in labels.categories}
        spelled = {raw: x if x in exact else alike.get(_fold(x), x) for raw, x in tidy.items()}
        labels = pd.Categorical(
            np.asarray(labels.map(spelled, na_action="ignore")), sorted(set(spelled.values()))
        )
    absent = {""} & set(labels.categories)
    if in_file:
        absent = {label for label in labels.categories if label.lower() in _NOT_A_LABEL}
        others = [label for label in labels.categories if label not in absent]
        # Among codes such as EU and US, NA is North America or Namibia.
        are_codes = not known and all(re.fullmatch("[A-Z]{2,5}", label) for label in others)
        if are_codes and any(re.fullmatch(_REGIONS, label) for label in others):
            absent.discard("NA")
    return labels.remove_categories(sorted(absent - set(known)))


def _fold(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def _refuse_near_duplicates(name: str, labels: pd.Index) -> None:
    """Male and male are probably one level, but AA and Aa are two."""
    seen: dict[str, str] = {}
    for label in labels:
        if (twin := seen.setdefault(_fold(label), label)) != label:
            raise BayesfoundError(
                f"Column {name!r} has both {twin!r} and {label!r}. If they are one level, spell "
                f"them alike; if they are two, write C({name})."
            )


def _are_codes(cells: pd.Series, is_factor: bool) -> bool:
    """Whole numbers with leading zeros name things, as do levels that a float could merge."""
    pattern = rf"{_CODE}|\d{{16,}}" if is_factor else _CODE
    return bool(cells.str.isdigit().all() and cells.str.fullmatch(pattern).any())


def _is_number(cells: pd.Series, mark: str) -> Array:
    pattern = f"{_NUMBER[mark]}{_EXPONENT}|[+-]?(?i:inf|infinity)".replace(r"\d", "[0-9]")
    return cells.str.replace("−", "-").str.fullmatch(pattern).to_numpy(bool)


def _to_float(cells: pd.Series) -> Array:
    # Arrow rounds correctly; pandas' own reader can be off in the last digit.
    return cells.astype("float64[pyarrow]").to_numpy(float)


def _kind_of(numbers: Array) -> Kind:
    return "integer" if (numbers == np.round(numbers)).all() else "number"


def _plain_numbers(cells: pd.Series, spelling: Spelling) -> Array | None:
    """Return the numbers if every cell is one as a program writes it, which is quick to read."""
    if cells.empty or spelling.decimal == "," or "," in spelling.marks:
        return None
    try:
        return _to_float(cells)
    except ValueError:
        return None


def _numbers(name: str, cells: pd.Series, spelling: Spelling) -> Array | None:
    if (plain := _plain_numbers(cells, spelling)) is not None:
        return plain
    readings = {
        mark: _to_float(
            cells.str.replace("−", "-")
            .str.replace(f"{_GROUPING}|[{grouping}]", "", regex=True)
            .str.replace(",", ".")
        )
        for mark, grouping in (".,", ",.")
        if spelling.decimal in (None, mark) and _is_number(cells, mark).all()
    }
    if len(readings) < 2 or np.array_equal(readings["."], readings[","]):
        return next(iter(readings.values()), None)
    first = int(np.argmax(readings["."] != readings[","]))
    mark = "," if "," in cells.iloc[first] else "."
    if spelling.marks == {mark}:
        return readings[mark]
    raise BayesfoundError(
        f"Column {name!r} holds {cells.iloc[first]!r} in {name_rows(cells.index, [first])}, "
        f"which could be {readings['.'][first]:g} or {readings[','][first]:g}. Name the mark: "
        "bf.File(path, decimal=',') or decimal='.', or --decimal on the command line."
    )


def _group_numbers(name: str, cells: pd.Series, spelling: Spelling) -> Array:
    """Read numbered groups. A word, for a new one, gets a number that no known group can have."""
    numbers = -1e250 * (1 + pd.util.hash_array(cells.to_numpy(object)) / 2**64)
    is_number = _is_number(cells, ".") | _is_number(cells, ",")
    numbers[is_number] = _numbers(name, cells[is_number], spelling)
    return numbers


def _dates(name: str, cells: pd.Series, dayfirst: bool | None) -> Array:
    codes, uniques = pd.factorize(cells)
    spelled = pd.Series(uniques)
    if (unsure := spelled.str.fullmatch(_UNSURE_CENTURY)).any():
        raise BayesfoundError(
            f"Column {name!r} holds the date {spelled[unsure].iloc[0]!r}, whose century is "
            "unclear. Write years with four digits."
        )
    parts = spelled.str.extract(r"^(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d{2})(.*)$")
    year_last = parts[0].notna()
    if year_last.any():
        first, separator, second, year, time = (parts.loc[year_last, i] for i in range(5))
        if dayfirst is None:
            dayfirst = _is_day_first(name, first, separator, second, spelled)
        day, month = (first, second) if dayfirst else (second, first)
        century = np.where(year.str.len() == 4, "", np.where(year < "69", "20", "19"))
        # Spelled year first, since pandas swaps day and month where the order asked for fails.
        spelled[year_last] = year.radd(century.astype(object)) + "-" + month + "-" + day + time
    parsed = pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True)
    invalid = parsed.isna().to_numpy()
    if invalid.any():
        raise _stray(name, cells, invalid[codes], "dates")
    return days(parsed)[codes]


def _is_day_first(
    name: str, first: pd.Series, separator: pd.Series, second: pd.Series, spelled: pd.Series
) -> bool:
    first, second = first.astype(int), second.astype(int)
    if (second > 12).any():
        return False
    if (first > 12).any() or (separator == ".").all() or (first == second).all():
        return True
    raise BayesfoundError(
        f"Column {name!r} holds the date {spelled[(first != second).idxmax()]!r}, which could be "
        "day first or month first. Write dates as 2024-03-31, or say which: "
        "bf.File(path, dayfirst=True) or dayfirst=False, or --dates on the command line."
    )


def _refuse_damaged_numbers(
    name: str, cells: pd.Series, distinct: pd.Series, required: bool, in_file: bool
) -> None:
    """Stop a column of numbers from becoming a factor because of a word or a unit in it."""
    point, comma = (_is_number(distinct, mark) for mark in ".,")
    is_number = point if point.sum() >= comma.sum() else comma
    is_code = distinct.str.fullmatch(_CODE).to_numpy()
    near_number = (is_number | distinct.str.fullmatch(_DECORATED).to_numpy()) & ~is_code
    is_mostly = is_number.any() and cells.isin(distinct[is_number & ~is_code]).mean() >= _MOSTLY
    if required or is_mostly or near_number.mean() > 0.5:
        if not is_number.all():
            raise _stray(name, distinct, ~is_number, "numbers")
        if in_file and not is_code.any():
            raise BayesfoundError(
                f"Column {name!r} holds numbers that do not have the decimal mark that was given. "
                "Give the other one."
            )
        if len(distinct) > 10 and not distinct.str.isdigit().all():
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
