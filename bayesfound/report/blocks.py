"""The pieces that a report's sections are made of. The template escapes all their text."""

import base64
import io
from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

_DOTS_PER_INCH = 110
_SHOWN_ROWS = 25
_MOST_ROWS = 2000
_UNFOLDED_ROWS = 35  # A few rows more are not worth a click.


@dataclass(frozen=True)
class Text:
    text: str
    kind: str = "text"  # Or "code".


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str
    width: int

    kind: ClassVar[str] = "picture"

    @classmethod
    def of(cls, figure: Figure, caption: str) -> Picture:
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=_DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
        return cls(
            base64.b64encode(image.getvalue()).decode(), caption, round(90 * figure.get_figwidth())
        )


@dataclass(frozen=True)
class Rows:
    """A table whose first rows are `shown`. The `folded` ones open on a click."""

    columns: list[str]
    shown: list[tuple[bool, list[str]]]  # Whether a row is flagged, and its cells.
    folded: list[tuple[bool, list[str]]]
    omitted: int
    is_numeric: bool
    caption: str

    kind: ClassVar[str] = "table"

    @classmethod
    def of(
        cls,
        table: pd.DataFrame,
        caption: str = "",
        flagged: pd.Series | None = None,
        is_numeric: bool = True,
    ) -> Rows:
        flags = [False] * len(table) if flagged is None else flagged.tolist()
        names = [name or "" for name in table.index.names]
        rows = [
            (flag, [", ".join(map(_cell, key if names[1:] else [key])), *map(_cell, row)])
            for flag, (key, *row) in zip(flags, table.head(_MOST_ROWS).itertuples(), strict=False)
        ]
        first = len(rows) if len(rows) <= _UNFOLDED_ROWS else _SHOWN_ROWS
        columns = [str(name) for name in [", ".join(map(str, names)), *table.columns]]
        return cls(columns, rows[:first], rows[first:], len(table) - len(rows), is_numeric, caption)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if value != value else format(value, ",.1f" if 1e3 <= abs(value) < 1e9 else "z.4g")


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Text | Picture | Rows] = field(default_factory=list)
