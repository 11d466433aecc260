"""CSV, TSV, Parquet and xlsx files, as people save them.

The formula names its columns, so the header row and the separator are those under which the
names appear. Rows are labelled with their line in the file, which messages then quote.
"""

import csv
import io
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bayesfound.data.text import Spelling, decimal_marks
from bayesfound.errors import BayesfoundError, listing, warn

_HEADER_SEARCH_ROWS = 100
_HEADER_SEARCH_BYTES = 2**22
_SEPARATORS = ",\t;| "
_UNSUPPORTED = {".xls", ".ods", ".json", ".gz", ".zip", ".feather", ".dta", ".sav", ".rds"}


@dataclass(frozen=True)
class File:
    """A file's path, with the options that settle what the file leaves ambiguous.

    Parameters
    ----------
    decimal
        The decimal mark, ``"."`` or ``","``.
    dayfirst
        Whether 03/04/2024 is the third of April.
    sheet
        The name of a workbook's sheet.
    """

    path: str | os.PathLike[str]
    decimal: str | None = None
    dayfirst: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise BayesfoundError(f"decimal must be '.' or ',', not {self.decimal!r}.")


def read_file(file: File, wanted: Collection[str]) -> tuple[pd.DataFrame, Spelling | None]:
    """Return the file's cells under the formula's names, and how its text is spelled."""
    path = Path(file.path).expanduser()
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise BayesfoundError(
            f"{path} is not a CSV, TSV, Parquet or xlsx file. Save it as one of those, "
            "or load it yourself and pass the table."
        )
    try:
        if suffix in (".parquet", ".pq"):
            return pd.read_parquet(path), None
        if suffix in (".xlsx", ".xlsm"):
            frame, separator = _read_workbook(path, file.sheet, wanted), None
        else:
            frame, separator = _read_csv(path, wanted)
    except BayesfoundError:
        raise
    except OSError as error:
        raise BayesfoundError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from error
    except (ValueError, KeyError, csv.Error, zipfile.BadZipFile) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise BayesfoundError(
            f"Cannot read {path}: {reason}. Repair the file or save it again."
        ) from error
    sample = pd.Series(frame.head(200).to_numpy().ravel())
    marks = decimal_marks(sample[[isinstance(cell, str) for cell in sample]].astype("str"))
    # Semicolons are what spreadsheets with decimal commas write.
    if separator == ";" and not marks:
        marks = frozenset(",")
    return _without_total(frame), Spelling(file.decimal, file.dayfirst, marks)


def _without_total(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop a last row that a spreadsheet's author labelled as the total."""
    labels = frame.iloc[:, 0] if frame.size else pd.Series([""])
    last = labels.iloc[-1]
    if (
        re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", str(last))
        and (labels == last).sum() == 1
    ):
        warn(f"Left out line {frame.index[-1]}, which is labelled {last!r}.")
        return frame.iloc[:-1]
    return frame


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def header_names(cells: Iterable[object], wanted: Collection[str]) -> list[str]:
    """Return the header, with the formula's spelling where only case or spaces differ."""
    names = [str(cell).strip() for cell in cells]
    spellings = {_fold(name): name for name in set(wanted).difference(names)}
    return [name if name in wanted else spellings.get(_fold(name), name) for name in names]


def _header_score(cells: Sequence[object], wanted: Collection[str]) -> tuple[int, int]:
    """Rank candidate headers by the names that they hold, then by having several cells."""
    names = header_names(cells, wanted)
    return len(set(wanted).intersection(names)), min(2, sum(map(bool, names)))


def _read_csv(path: Path, wanted: Collection[str]) -> tuple[pd.DataFrame, str]:
    """Return the cells and the separator."""
    from charset_normalizer import from_bytes

    decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None:
        raise BayesfoundError(f"{path} is not text. Save it as CSV in UTF-8.")
    content = str(decoded).encode()
    lines = [
        line.decode(errors="ignore")
        for line in content[:_HEADER_SEARCH_BYTES].splitlines(keepends=True)[:_HEADER_SEARCH_ROWS]
    ]
    if not any(line.strip() for line in lines):
        raise BayesfoundError(f"{path} is empty. It needs a header row and rows of data.")

    def split(line: str, separator: str) -> list[str]:
        line = line.strip() if separator == " " else line
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

    def score(choice: tuple[int, str]) -> tuple[int, bool, int]:
        found, cells = _header_score(split(lines[choice[0]], choice[1]), wanted)
        # A title such as "y by x" names the columns too, if it is split at spaces.
        return found, choice[1] != " ", cells

    row, separator = max(((i, s) for i in range(len(lines)) for s in _SEPARATORS), key=score)
    header = header_names(split(lines[row], separator), wanted)
    if not set(wanted).issubset(header):
        return pd.DataFrame(columns=header), separator
    body = memoryview(content)[len("".join(lines[: row + 1]).encode()) :]
    # Two spare columns show a row that is too long, which pandas would cut or shift.
    spare = [len(header), len(header) + 1]
    cells = pd.read_csv(
        io.BytesIO(f"{separator.join('x' * (len(header) + 2))}\n".encode() + body),
        sep=r"\s+" if separator == " " else separator,
        header=None,
        dtype="str",
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    ).iloc[1:]
    cells.index += row + 1
    overlong = cells.index[(cells[spare] != "").any(axis=1)]
    if len(overlong):
        raise BayesfoundError(
            f"Line {overlong[0]} of {path} has more cells than the header's {len(header)}. "
            f"Name every column, and put quotes around a value that contains {separator!r}."
        )
    return _body(cells.drop(columns=spare), header), separator


def _read_workbook(path: Path, sheet: str | None, wanted: Collection[str]) -> pd.DataFrame:
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    if sheet is not None and sheet not in sheets:
        raise BayesfoundError(f"{path} has no sheet {sheet!r}. Use {listing(sheets)}.")
    candidates = [
        (_header_score(row, wanted), name, position)
        for name, cells in sheets.items()
        if sheet in (None, name)
        for position, row in enumerate(cells.head(_HEADER_SEARCH_ROWS).to_numpy())
    ]
    if not candidates:
        raise BayesfoundError(f"{path} is empty. It needs a header row and rows of data.")
    best, name, row = max(candidates, key=lambda candidate: candidate[0])
    rivals = dict.fromkeys(name for score, name, _ in candidates if score[0] == len(wanted))
    if len(rivals) > 1 and best[0]:
        raise BayesfoundError(
            f"Sheets {listing(rivals)} of {path} all have the formula's columns. Choose one: "
            "bf.File(path, sheet=...), or --sheet on the command line."
        )
    cells = sheets[name].fillna("")
    cells.index += 1
    return _body(cells.iloc[row + 1 :], header_names(cells.iloc[row], wanted))


def _body(cells: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Drop empty rows and nameless columns, such as a saved index."""
    filled = (cells != "").any(axis=1)
    return (
        cells.set_axis(header, axis=1)
        .rename_axis("line")
        .loc[filled, [bool(name) for name in header]]
    )
