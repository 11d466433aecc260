"""Finding the header among a sheet's first rows, and reading a workbook."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import pandas as pd

from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.body import data_rows

HEADER_SEARCH_ROWS = 100
EMPTY = "is empty. It needs a header row and rows of data."


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().removeprefix("#").strip().casefold()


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
        raise BayesfoundError(f"{path} {EMPTY}")
    best, name, row = max(candidates, key=lambda candidate: candidate[0])
    rivals = dict.fromkeys(name for score, name, _ in candidates if score[0] == len(wanted))
    if len(rivals) > 1 and best[0]:
        raise BayesfoundError(
            f"Sheets {listing(rivals)} of {path} all have the formula's columns. Choose one: "
            "bf.File(path, sheet=...), or --sheet on the command line."
        )
    cells = sheets[name].fillna("").iloc[row:]
    header, cells = header_names(cells.iloc[0], wanted), cells.iloc[1:]
    cells.index = pd.Index(cells.index + 1, name="line")
    text = cells.astype("str").apply(lambda own: own.str.lstrip())
    [kept] = data_rows(lambda: iter([text]), header, ".")
    return cells.loc[kept.index, list(map(bool, header))].set_axis(kept.columns, axis=1)
