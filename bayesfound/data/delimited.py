"""Delimited text as blocks of cells. Rows are labelled with their line, which messages quote.

The formula names its columns, so the header row and the separator are those under which the
names appear. Arrow splits the cells, once stray quotes and short rows have been mended.
"""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.quotes import mended, split
from bayesfound.data.sheets import EMPTY, HEADER_SEARCH_ROWS, header_names, header_score

_SEPARATORS = "\t,;| "  # The first stands for none, in a file of one column.
_BLOCK_CHARACTERS = 2**22
_SPARE_CELLS = 2**25
_TELLING_ROWS = 20
_PIECE_BYTES = 2**22  # From which the encoding is told.
_BLOCK_CHARACTERS_PER_COLUMN = 2**13  # So that a wide file's blocks still hold many rows.


def _unzipped(path: Path, _: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|$)", name)]
        if len(names) != 1:
            raise BayesfoundError(f"{path} holds {listing(names) or 'nothing'}. Zip one file.")
        return archive.open(names[0])


COMPRESSED: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _unzipped,
}


@dataclass(frozen=True, eq=False)
class Delimited:
    """`line` lines come before the rows. If `quotes_text`, as R does, a bare NA is missing."""

    path: Path
    encoding: str
    separator: str
    header: list[str]
    line: int
    quotes_text: bool

    @classmethod
    def open(cls, path: Path, wanted: Collection[str]) -> Delimited:
        from charset_normalizer import from_bytes

        with _bytes(path) as stream:  # Only text beyond ASCII shows the encoding.
            pieces = iter(lambda: stream.read(_PIECE_BYTES) + stream.readline(_PIECE_BYTES), b"")
            content = next((each for each in pieces if not each.isascii()), b"")
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = content[: len(content) // 2 * 2]
        decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        if decoded is None:
            raise BayesfoundError(f"{path} is not text. Save it as CSV in UTF-8.")
        with io.TextIOWrapper(_bytes(path), decoded.encoding, newline="") as text:
            head = _plain("".join(islice(text, HEADER_SEARCH_ROWS + _TELLING_ROWS)))
        if not head.strip():
            raise BayesfoundError(f"{path} {EMPTY}")
        records = {separator: split(head, separator) for separator in _SEPARATORS}

        def layout(row: int, separator: str) -> tuple[list[str], list[list[str]]]:
            below = (cells for _, cells in records[separator][row + 1 :] if any(cells))
            names, rows = records[separator][row][1], list(islice(below, _TELLING_ROWS))
            # NumPy writes the header as a comment.
            is_comment = separator == " " and names[0] == "#" and len(names) not in map(len, rows)
            return names[is_comment:], rows

        def score(choice: tuple[int, str]) -> tuple[int, bool, int, bool]:
            names, rows = layout(*choice)
            found, cells = header_score(list(map(_unquoted, names)), wanted)
            is_from_r = bool(found) and _has_row_names(names, rows, choice[1])
            # A title such as "y by x" names the columns too, if it is split at spaces.
            return found, choice[1] != " " or is_from_r, cells, is_from_r or len(names) > 1

        choices = [
            (i, s) for i in range(HEADER_SEARCH_ROWS) for s in records if i < len(records[s])
        ]
        row, separator = max(choices, key=score)
        names, rows = layout(row, separator)
        header = header_names(map(_unquoted, names), wanted)
        header = [""] * _has_row_names(names, rows, separator) + header
        quoted = {cell[0] == '"' for cells in rows for cell in cells if cell}
        quotes_text = len(quoted) == 2 and all(name[0] == '"' for name in names if name)
        return cls(
            path, decoded.encoding, separator, header, records[separator][row][0], quotes_text
        )

    def blocks(self, size: int = 0) -> Iterator[pd.DataFrame]:
        """Yield the cells below the header. Rows that are too long add columns to their block."""
        size = max(size or _BLOCK_CHARACTERS, _BLOCK_CHARACTERS_PER_COLUMN * len(self.header))
        with io.TextIOWrapper(_bytes(self.path), self.encoding, newline="") as stream:
            pieces = iter(lambda: _plain(stream.read(size) + stream.readline()), "")
            line, text = self.line + 1, next(pieces, "")
            while text.count("\n") < self.line and (more := next(pieces, "")):
                text += more
            text = "".join(text.split("\n", self.line)[self.line :]) or next(pieces, "")
            while text:
                more = next(pieces, "")
                text, joined, rest = mended(text, self.separator, is_last=not more)
                if text:
                    cells = self._cells(text)
                    lines = np.delete(np.arange(len(cells) + len(joined)), joined) + line
                    if joined:
                        cells = cells.apply(lambda own: own.str.replace("\r", "\n"))
                    yield cells.set_axis(pd.Index(lines, name="line"))
                    line += len(cells) + len(joined)
                text = rest + more

    def _cells(self, text: str, width: int = 0) -> pd.DataFrame:
        from pyarrow import csv

        names, ragged = list(map(str, range(width or len(self.header)))), {}
        if len(names) == 1:  # pandas writes a lone missing value as "", to tell it from no row.
            text = re.sub('(?m)^""$', "NaN", text) if '""' in text else text
        content = text.encode()

        def note(row: csv.InvalidRow) -> str:
            ragged[row.number - 1] = row.actual_columns
            return "skip"

        table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=["NA"],
                strings_can_be_null=self.quotes_text,
                quoted_strings_can_be_null=False,
            ),
        )
        if ragged:
            width, rows = max(len(names), *ragged.values()), text.split("\n")[:-1]
            if (width - len(names)) * len(rows) > _SPARE_CELLS:
                longest = rows[max(ragged, key=ragged.__getitem__)]
                raise BayesfoundError(
                    f"The line {longest[:40]!r} of {self.path} has {width:,} cells, and the header "
                    f"has {len(names)}. Correct or delete it."
                )
            ends = (self.separator * (width - ragged.get(i, len(names))) for i in range(len(rows)))
            padded = (f"{row and row + end}\n" for row, end in zip(rows, ends, strict=True))
            return self._cells("".join(padded), width)
        if " " in text:
            table = pa.table([pc.ascii_ltrim(own, " ") for own in table.columns], names)
        return table.to_pandas(use_threads=False).set_axis(range(len(names)), axis=1)


def _bytes(path: Path) -> IO[bytes]:
    return COMPRESSED.get(path.suffix.lower(), open)(path, "rb")


def _plain(text: str) -> str:
    """End every line alike. Files that were joined may each have a byte-order mark."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\ufeff", "")
    return text if text[-1:] in ("", "\n") else text + "\n"


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


def _has_row_names(header: list[str], rows: list[list[str]], separator: str) -> bool:
    """R's write.table starts each row with its name, which has no cell in the header."""
    rows = [cells for cells in rows if len(cells) > 1]
    if {len(cells) for cells in rows} != {len(header) + 1}:
        return False
    names = {cells[0] for cells in rows}
    if not any(cells[-1] for cells in rows):  # A separator ends each row, or its last value is NA.
        has_bare = any(cell[:1] not in '"' for cells in rows for cell in cells)
        return has_bare and all(re.fullmatch(r'"\d+"', name) for name in names)
    # Without quotes, the extra cell could come from a decimal comma or a space in a label.
    is_plain = separator != "," and len(header) > 1
    return len(names) == len(rows) and (is_plain or all(name[:1] == '"' for name in names))
