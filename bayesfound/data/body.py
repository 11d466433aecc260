"""The rows of data among a sheet's cells: not empty rows, repeated headers, notes or totals."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, warn
from bayesfound.data.labels import NOT_A_NUMBER
from bayesfound.data.table import NAMED_ROWS
from bayesfound.data.totals import Audit, summary_words

type Blocks = Iterator[pd.DataFrame]

SAMPLE_ROWS = 200
_FIGURE = r"[^A-Za-z#]*\d([eET][+-]?\d)?[^A-Za-z]*Z?"  # A number or a date.
_NOTE = re.compile(
    r"(#+|//|\*+|[†‡©]) ?[^\W\d]+\W|(#+|//|\*+|[†‡©]) |```|[-=_]{3,}$|\x1a"
    r"|\(?\d+ (rows?|records?)\b|\(?n ?= ?\d|\(?[\da-z]\) "
    r"|((data )?sources?|(foot)?notes?|quelle)\b.*:|[^\W\d][\w .]*:( |$)"
    r"|(generated|exported|downloaded|printed|created|end of|page \d)\b",
    re.IGNORECASE,
)
_FOOTER_REACH = 10  # Rows above a note, among which an empty one sets it apart.
_USUAL_GAPS = 3  # With so many empty rows there, they set nothing apart.
_LABEL_WORDS = 3  # More are prose.


def data_rows(read: Callable[[], Blocks], header: list[str], mark: str) -> Blocks:
    """Yield the named columns of the rows of data. `read` gives blocks of text, each time anew."""
    blocks = _ending(read())
    if (first := next(blocks, None)) is None:
        return
    layout = _Layout.of(header, first[0])
    audit, ahead = Audit(layout.numeric, mark), _ending(read())
    totals: dict[int, str] | None = None
    left_out: dict[int, str] = {}
    for block, is_last in chain([first], blocks):
        cells, notes = layout.tidied(block, is_last)
        words = summary_words(cells, is_last)
        ends_in_one = is_last and len(cells) - 1 in words.index
        # Only a file with such words is added up, and only until they turn out to be labels.
        while totals is None and (ends_in_one or not words.isin(audit.labels).all()):
            block, is_done = next(ahead)
            audit.add(layout.tidied(block, is_done)[0], is_done)
            totals = audit.totals() if is_done else None
        left_out |= notes | (totals or {})
        cells = cells[~cells.index.isin(totals)] if totals else cells
        yield cells.set_axis(header, axis=1).loc[:, list(map(bool, header))]
    if lines := sorted(left_out):
        warn(
            f"Left out line{'s' * (len(lines) > 1)} {listing(lines, NAMED_ROWS)}, as totals or "
            f"notes: {listing([left_out[line][:40] for line in lines], NAMED_ROWS)}."
        )


def _ending(blocks: Blocks) -> Iterator[tuple[pd.DataFrame, bool]]:
    """Say which block is the last, and make it long enough to hold the whole footer."""
    held = next(blocks, None)
    for block in blocks:
        assert held is not None
        if len(block) < SAMPLE_ROWS:
            added = held.columns.symmetric_difference(block.columns)
            held = pd.concat([held, block]).fillna(dict.fromkeys(added, ""))
        else:
            yield held, False
            held = block
    if held is not None:
        yield held, True


@dataclass(frozen=True)
class _Layout:
    """`numeric` lists the columns that mostly hold numbers or dates."""

    header: list[str]
    numeric: list[int]

    @classmethod
    def of(cls, header: list[str], cells: pd.DataFrame) -> _Layout:
        sample = cells.iloc[:SAMPLE_ROWS, : len(header)].to_numpy(object, na_value="")
        flat = pd.Series(sample.ravel(), dtype="str").str.strip().str.lower()
        filled = ~flat.isin(NOT_A_NUMBER).to_numpy().reshape(sample.shape)
        filled[filled.sum(axis=1) < min(2, len(header))] = False  # Such a row may be a note.
        figures = flat.str.fullmatch(_FIGURE, case=False).to_numpy().reshape(sample.shape) & filled
        return cls(header, np.flatnonzero(2 * figures.sum(axis=0) > filled.sum(axis=0)).tolist())

    def tidied(self, cells: pd.DataFrame, is_last: bool) -> tuple[pd.DataFrame, dict[int, str]]:
        """Return the rows that may be data, and the notes by line."""
        width, notes = len(self.header), {}
        is_empty = _matching(cells, dict.fromkeys(cells.columns, ""))
        # In a file of one column an empty line is a missing value, unless nothing follows it.
        kept = ~is_empty | (width == 1)
        if self.numeric or (width > 1 and max(map(len, self.header)) > 1):
            kept &= ~_matching(cells, {j: name for j, name in enumerate(self.header) if name})
        if width > 1:
            for place in np.flatnonzero(cells[0].str.startswith("#") & cells[1].eq("")).tolist():
                if self._is_note(cells, place, False):
                    kept[place], notes[cells.index[place]] = False, cells.iat[place, 0]
        last = range(len(cells) - 1, -1, -1) if is_last else ()
        for place in last:
            if kept[place] and not is_empty[place]:
                gaps = is_empty[max(0, place - _FOOTER_REACH) : place]
                is_apart = bool(gaps.any()) and gaps.sum() < _USUAL_GAPS
                if not self._is_note(cells, place, is_apart):
                    break
                notes[cells.index[place]] = next(filter(None, cells.iloc[place].dropna()))
            kept[place] = False
        cells = cells if kept.all() else cells[kept]
        if cells.shape[1] > width and not (fits := cells.iloc[:, width:].eq("").all(axis=1)).all():
            raise BayesfoundError(
                f"Line {fits.idxmin()} has more cells than the header's {width}. Name every "
                "column, and put quotes around a value that contains the separator."
            )
        return cells.iloc[:, :width], notes

    def _is_note(self, block: pd.DataFrame, place: int, is_apart: bool) -> bool:
        """A row with a number where one belongs is data. `is_apart`: an empty row is above."""
        row, above = block.iloc[place], block.iloc[max(0, place - SAMPLE_ROWS) : place]
        cells = {j: x for j, x in row.dropna().items() if x.strip().lower() not in NOT_A_NUMBER}
        if not cells:
            return False
        first, placed = next(iter(cells.values())), [cells[j] for j in self.numeric if j in cells]
        is_marked, words = bool(_NOTE.match(first)), len(" ".join(cells.values()).split())
        is_long = words > _LABEL_WORDS
        is_misplaced = first in placed and not re.fullmatch(_FIGURE, first)
        if any(re.fullmatch(_FIGURE, cell) for cell in placed):
            return is_marked and (is_misplaced or (is_apart and len(cells) < len(self.header)))
        if len(self.header) == 1:
            return (is_marked or is_long) if placed else (is_marked and is_apart)
        if placed:
            return is_marked or is_apart or (is_misplaced and (len(cells) == 1 or is_long))
        if len(cells) > 1:
            return False
        # What is left may be a row with only its label, so a note must not look like one.
        labels = above.loc[above.ne("").sum(axis=1) > 1, min(cells)].dropna()
        longest = max((len(label.split()) for label in labels), default=words)
        is_prose = bool(re.search(r" [a-z]{3}", first)) and words > longest + (not is_apart)
        return is_marked or is_prose


def _matching(cells: pd.DataFrame, expected: dict[int, str]) -> Array:
    """Return a mask of the rows with these cells, but for letter case and outer spaces."""
    mask = np.zeros(len(cells), bool)
    places = np.arange(len(cells))
    for j, text in expected.items():
        own = cells[j] if len(places) == len(cells) else cells[j].iloc[places]
        spellings = {text, text.lower(), text.upper(), text.title()}
        own = own.str.rstrip() if text else own
        if not len(places := places[own.isin(spellings).to_numpy() if text else own.eq("")]):
            break
    mask[places] = True
    return mask
