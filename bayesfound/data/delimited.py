"""Delimited text as blocks of cells. Rows are labelled with their line, which messages quote.

The formula names its columns, so the header row and the separator are those under which the
names appear.
"""

import csv
import io
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from bayesfound.data.sheets import HEADER_SEARCH_ROWS, body, header_names, header_score
from bayesfound.errors import BayesfoundError

_SEPARATORS = ",\t;| "
_HEAD_BYTES = 2**22
_BLOCK_CELLS = 2**19
_BLOCK_BYTES = 2**21


@dataclass(frozen=True, eq=False)
class Delimited:
    """`header` is on line `line` of the file, counting from 1."""

    path: Path
    encoding: str
    separator: str
    header: list[str]
    line: int

    @classmethod
    def open(cls, path: Path, wanted: Collection[str]) -> Delimited:
        from charset_normalizer import from_bytes

        with path.open("rb") as stream:  # Only text beyond ASCII shows the encoding.
            pieces = iter(lambda: stream.read(_HEAD_BYTES) + stream.readline(_HEAD_BYTES), b"")
            content = next((each for each in pieces if not each.isascii()), b"")
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = content[: len(content) // 2 * 2]
        decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        if decoded is None:
            raise BayesfoundError(f"{path} is not text. Save it as CSV in UTF-8.")
        encoding = decoded.encoding
        with path.open(encoding=encoding, newline="") as text:
            head = io.StringIO(text.read(_HEAD_BYTES).removeprefix("\ufeff"), newline="")
        lines = list(islice(head, HEADER_SEARCH_ROWS))
        if not any(line.strip() for line in lines):
            raise BayesfoundError(f"{path} is empty. It needs a header row and rows of data.")

        def split(line: str, separator: str) -> list[str]:
            line = line.strip() if separator == " " else line
            return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

        def score(choice: tuple[int, str]) -> tuple[int, bool, int]:
            found, cells = header_score(split(lines[choice[0]], choice[1]), wanted)
            # A title such as "y by x" names the columns too, if it is split at spaces.
            return found, choice[1] != " ", cells

        row, separator = max(((i, s) for i in range(len(lines)) for s in _SEPARATORS), key=score)
        header = header_names(split(lines[row], separator), wanted)
        return cls(path, encoding, separator, header, row + 1)

    def read[Result](self, consume: Callable[[Iterator[pd.DataFrame]], Result]) -> Result:
        """Hand the blocks to `consume`, which may be started twice.

        Arrow reads ten times faster than pandas, but only rows of one length with no padding.
        """
        try:
            return consume(body(cells, self.header) for cells in self._regular_blocks())
        except pa.ArrowInvalid, _IrregularError:
            return consume(body(cells, self.header) for cells in self._any_blocks())

    def _regular_blocks(self) -> Iterator[pd.DataFrame]:
        from pyarrow import compute
        from pyarrow import csv as arrow_csv

        if self.separator == " " or self.encoding != "utf_8":
            raise _IrregularError
        names, line = list(map(str, range(len(self.header)))), self.line + 1
        batches = arrow_csv.open_csv(
            pa.OSFile(str(self.path)),
            arrow_csv.ReadOptions(
                skip_rows=self.line,
                column_names=names,
                block_size=max(_BLOCK_BYTES, 2**13 * len(names)),
            ),
            arrow_csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        for batch in batches:
            # A line break in a cell may come from a quote that was never closed.
            if any(
                compute.any(compute.starts_with(cells, " ")).as_py()
                or b"\n" in cells.buffers()[2].to_pybytes()
                for cells in batch.columns
            ):
                raise _IrregularError
            yield batch.to_pandas().set_axis(pd.RangeIndex(line, line + len(batch)))
            line += len(batch)

    def _any_blocks(self) -> Iterator[pd.DataFrame]:
        width = len(self.header)
        with self.path.open(encoding=self.encoding, newline="") as text:
            # Two spare columns show a row that is too long, which pandas would cut or shift.
            for cells in pd.read_csv(
                text,
                sep=r"\s+" if self.separator == " " else self.separator,
                skiprows=self.line,
                names=range(width + 2),
                dtype="str",
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=max(1, _BLOCK_CELLS // (width + 2)),
            ):
                # pandas makes an index of the first cells, if the first row is longer still.
                is_shifted = not isinstance(cells.index, pd.RangeIndex)
                overlong = (
                    [0] if is_shifted else cells.index[cells.iloc[:, width:].ne("").any(axis=1)]
                )
                if len(overlong):
                    raise BayesfoundError(
                        f"Line {overlong[0] + self.line + 1} of {self.path} has more cells than "
                        f"the header's {width}. Name every column, and put quotes around a value "
                        f"that contains {self.separator!r}."
                    )
                yield cells.iloc[:, :width].set_axis(cells.index + self.line + 1)


class _IrregularError(Exception):
    """The file needs the slower reader."""
