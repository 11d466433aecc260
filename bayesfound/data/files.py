"""Files of every format, read whole."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bayesfound.base.errors import BayesfoundError
from bayesfound.data.arrow import as_frame
from bayesfound.data.body import SAMPLE_ROWS, data_rows
from bayesfound.data.delimited import COMPRESSED, Delimited
from bayesfound.data.parquet import Parquet
from bayesfound.data.sheets import read_workbook
from bayesfound.data.table import level_text
from bayesfound.data.text import Spelling, decimal_marks

type ValueLabels = Mapping[str, Mapping[Any, str]]

_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por"}
_READSTAT |= {".sas7bdat": "sas7bdat", ".xpt": "xport"}
_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "workbook", ".xlsm": "workbook"}
_FORMATS |= {".feather": "feather", ".arrow": "feather", **dict.fromkeys(_READSTAT, "statistical")}
_UNSUPPORTED = {".xls", ".ods", ".json", ".jsonl", ".rds", ".rda", ".rdata", ".tar", ".7z"}
_SPELLING_CHARACTERS = 2**16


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
        """``"parquet"``, ``"workbook"``, ``"feather"``, ``"statistical"`` or ``"text"``."""
        path = self.location
        if path.is_dir():
            return "parquet"
        if path.suffix.lower() not in _FORMATS:
            with reading(path), path.open("rb") as stream:
                if stream.read(5) == b"PAR1\x15":
                    return "parquet"
        suffix = path.suffix.lower()
        inner = Path(path.stem).suffix.lower() if suffix in COMPRESSED else None
        if suffix in _UNSUPPORTED or inner in (*_UNSUPPORTED, *_FORMATS):
            raise BayesfoundError(
                f"{path} is not text, compressed text, or a Parquet, Feather, xlsx, Stata, SPSS or "
                "SAS file. Save it as one of those, or load it yourself and pass the table."
            )
        return _FORMATS.get(suffix, "text")

    def spelling(self, cells: pd.DataFrame, text: Delimited | None = None) -> Spelling:
        """Return how the file writes numbers and dates, from the options and its first cells."""
        sample = pd.Series(cells.head(SAMPLE_ROWS).to_numpy().ravel())
        marks = decimal_marks(sample[[isinstance(cell, str) for cell in sample]].astype("str"))
        layout = (text.separator == ";", text.quotes_text) if text else ()
        return Spelling(self.decimal, self.dayfirst, marks, *layout)

    def rows(self, text: Delimited) -> tuple[Spelling, Iterator[pd.DataFrame]]:
        """Return a text file's spelling, and its rows of data in blocks."""
        spelling = self.spelling(next(text.blocks(_SPELLING_CHARACTERS), pd.DataFrame()), text)
        return spelling, data_rows(text.blocks, text.header, spelling.mark or ".")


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


def read_file(
    file: File, wanted: Collection[str]
) -> tuple[pd.DataFrame, Spelling | None, ValueLabels]:
    """Return the file's cells, how its text is spelled, and the labels of its coded columns."""
    path, kind = file.location, file.format
    with reading(path):
        if kind == "parquet":
            (parquet := Parquet(path, wanted)).require(wanted)
            return parquet.whole(), None, {}
        if kind == "feather":
            from pyarrow import ipc

            with ipc.open_file(path) as reader:
                return as_frame(reader.read_all()), None, {}
        if kind == "statistical":
            import pyreadstat

            path.stat()
            read = getattr(pyreadstat, f"read_{_READSTAT[path.suffix.lower()]}")
            cells, about = read(path, dates_as_pandas_datetime=True)
            return cells, None, {k: _distinct(v) for k, v in about.variable_value_labels.items()}
        if kind == "workbook":
            cells = read_workbook(path, file.sheet, wanted)
            return cells, file.spelling(cells), {}
        text = Delimited.open(path, wanted)
        header, (spelling, rows) = list(filter(None, text.header)), file.rows(text)
        blocks = list(rows) if set(wanted).issubset(header) else []
    return pd.concat(blocks) if blocks else pd.DataFrame(columns=header, dtype="str"), spelling, {}


def _distinct(labels: Mapping[Any, str]) -> dict[Any, str]:
    """Put labels in the order of their codes, and tell apart codes that have the same one."""
    uses = Counter(labels.values())
    return {
        code: labels[code] if uses[labels[code]] == 1 else f"{labels[code]} ({level_text(code)})"
        for code in sorted(labels, key=lambda code: (isinstance(code, str), code))
    }
