"""CSV, TSV, Parquet and xlsx files, read whole."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bayesfound.data.delimited import Delimited
from bayesfound.data.sheets import read_workbook, without_total
from bayesfound.data.text import Spelling, decimal_marks
from bayesfound.errors import BayesfoundError

_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "workbook", ".xlsm": "workbook"}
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
    stream
        Whether `Model` reads it a block at a time, and never whole. By default a large file is
        streamed if the model allows that.
    """

    path: str | os.PathLike[str]
    decimal: str | None = None
    dayfirst: bool | None = None
    sheet: str | None = None
    stream: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise BayesfoundError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.stream not in (None, True, False):
            raise BayesfoundError(f"stream must be True, False or None, not {self.stream!r}.")

    @property
    def location(self) -> Path:
        return Path(self.path).expanduser()

    @property
    def format(self) -> str:
        """``"parquet"``, ``"workbook"`` or ``"text"``."""
        if (suffix := self.location.suffix.lower()) in _UNSUPPORTED:
            raise BayesfoundError(
                f"{self.location} is not a CSV, TSV, Parquet or xlsx file. Save it as one of "
                "those, or load it yourself and pass the table."
            )
        return _FORMATS.get(suffix, "text")

    def spelling(self, cells: pd.DataFrame, separator: str | None) -> Spelling:
        """Return how the file writes numbers and dates, from the options and its first cells."""
        sample = pd.Series(cells.head(200).to_numpy().ravel())
        marks = decimal_marks(sample[[isinstance(cell, str) for cell in sample]].astype("str"))
        # Semicolons are what spreadsheets with decimal commas write.
        if separator == ";" and not marks:
            marks = frozenset(",")
        return Spelling(self.decimal, self.dayfirst, marks)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explain what goes wrong while a file is read."""
    try:
        yield
    except BayesfoundError, Warning, MemoryError:
        raise
    except OSError as error:
        raise BayesfoundError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from error
    except Exception as error:  # Each reader has its own kinds of error for damage.
        reason = " ".join(str(error).split()).rstrip(".")
        raise BayesfoundError(
            f"Cannot read {path}: {reason}. Repair the file or save it again."
        ) from error


def read_file(file: File, wanted: Collection[str]) -> tuple[pd.DataFrame, Spelling | None]:
    """Return the file's cells under the formula's names, and how its text is spelled."""
    path, separator = file.location, None
    with reading(path):
        if file.format == "parquet":
            return pd.read_parquet(path), None
        if file.format == "workbook":
            cells = read_workbook(path, file.sheet, wanted)
            header, blocks = list(cells.columns), list(without_total([cells]))
        else:
            text = Delimited.open(path, wanted)
            header, separator, blocks = list(filter(None, text.header)), text.separator, []
            if set(wanted).issubset(header):
                blocks = text.read(lambda found: list(without_total(found)))
    cells = pd.concat(blocks) if blocks else pd.DataFrame(columns=header, dtype="str")
    return cells, file.spelling(cells, separator)
