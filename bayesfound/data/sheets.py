"""Cells as people lay them out: a header among the first rows, empty rows, a total at the end."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from bayesfound.errors import BayesfoundError, listing, warn

HEADER_SEARCH_ROWS = 100
_TOTAL = r"\s*(?i:(grand )?(totals?|sum)):?\s*"


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def header_names(cells: Iterable[object], wanted: Collection[str]) -> list[str]:
    """Return the header, with the formula's spelling where only case or spaces differ."""
    names = [str(cell).strip() for cell in cells]
    spellings = {_fold(name): name for name in set(wanted).difference(names)}
    return [name if name in wanted else spellings.get(_fold(name), name) for name in names]


def header_score(cells: Sequence[object], wanted: Collection[str]) -> tuple[int, int]:
    """Rank candidate headers by the names that they hold, then by having several cells."""
    names = header_names(cells, wanted)
    return len(set(wanted).intersection(names)), min(2, sum(map(bool, names)))


def read_workbook(path: Path, sheet: str | None, wanted: Collection[str]) -> pd.DataFrame:
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    if sheet is not None and sheet not in sheets:
        raise BayesfoundError(f"{path} has no sheet {sheet!r}. Use {listing(sheets)}.")
    candidates = [
        (header_score(row, wanted), name, position)
        for name, cells in sheets.items()
        if sheet in (None, name)
        for position, row in enumerate(cells.head(HEADER_SEARCH_ROWS).to_numpy())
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
    return body(cells.iloc[row + 1 :], header_names(cells.iloc[row], wanted))


def body(cells: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Drop empty rows and nameless columns, such as a saved index."""
    named = cells.set_axis(header, axis=1).rename_axis("line").loc[:, list(map(bool, header))]
    is_full = cells.iloc[:, 0].ne("").all()
    return named if is_full else named[cells.ne("").any(axis=1).to_numpy()]


def without_total(blocks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Drop a last row that a spreadsheet's author labelled as the total."""
    totals, held = 0, None
    for block in (each for each in blocks if each.size):
        if held is not None:
            yield held
        is_total, held = block.iloc[:, 0].astype("str").str.fullmatch(_TOTAL), block
        totals += is_total.sum()
    if held is not None and totals == 1 and is_total.iloc[-1]:
        warn(f"Left out line {held.index[-1]}, which is labelled {held.iloc[-1, 0]!r}.")
        held = held.iloc[:-1]
    if held is not None:
        yield held
