"""Reading parts of a table so that each gives what the whole would.

Numbers and ISO dates speak for themselves. Other text depends on the rest of its column: on the
set of labels, or on which dates have a day above 12. So its distinct cells are gathered, read
together once, and looked up from then on.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.arrow import stacked
from bayesfound.data.dates import common_zone
from bayesfound.data.partitions import Partitions
from bayesfound.data.sources import Source
from bayesfound.data.table import ColumnType, Kind, Table, Values
from bayesfound.data.text import needs_company


@dataclass(frozen=True, eq=False)
class Conversion:
    """`lookups` has a column's distinct cells and their values. `trained` are given types."""

    types: Mapping[str, ColumnType]
    lookups: Mapping[str, tuple[pd.Index, Values]]
    factors: Collection[str]
    trained: Mapping[str, ColumnType] | None
    ends: Collection[str]

    def table(self, part: Source, names: Sequence[str]) -> Table:
        plain = part.table(
            [n for n in names if n not in self.lookups], self.factors, self.trained, self.ends
        )
        columns = {}
        for name in names:
            if name in self.lookups:
                (cells, values), (codes, found) = self.lookups[name], _factorized(part.cells(name))
                if ((places := cells.get_indexer(found)) < 0).any():
                    raise BayesfoundError(
                        f"Column {name!r} has changed since the model was made. Make it again, "
                        "from data that is the same each time that it is read."
                    )
                columns[name] = values[places[codes]]
            elif (kind := plain.types[name].kind) != "label" and (kind == "date") == (
                self.types[name].kind == "date"
            ):
                columns[name] = plain.columns[name]
            elif pd.isna(plain.columns[name]).all():
                columns[name] = np.full(len(plain), np.nan)
            else:
                raise BayesfoundError(
                    f"Column {name!r} holds {self.types[name].kind}s in some files or partitions, "
                    f"and {kind}s in others. Give it one type throughout."
                )
        return replace(plain, columns=columns, types=self.types)


@dataclass(frozen=True, eq=False)
class _Seen:
    """The types of the parts that speak for themselves, and the others' distinct cells."""

    types: frozenset[ColumnType | None] = frozenset()  # None for a part with no values.
    cells: pd.Series | None = None
    reason: str = ""  # Why a part could not be read alone.
    has_labels: bool = False  # Whether some part, read alone, is of labels.

    def merged(self, other: _Seen) -> _Seen:
        parts = [each.cells for each in (self, other) if each.cells is not None]
        cells = stacked(parts).drop_duplicates() if len(parts) > 1 else next(iter(parts), None)
        reason = self.reason or other.reason
        if cells is not None and len(cells) > limits.LEVELS:
            raise BayesfoundError(
                reason
                or f"Column {cells.name!r} has more than {limits.LEVELS:,} distinct cells of text. "
                "If they are numbers or dates, say how they are spelled with bf.File(path, "
                "decimal=..., dayfirst=...). If they name rows, leave the column out."
            )
        return _Seen(self.types | other.types, cells, reason, self.has_labels or other.has_labels)

    @property
    def is_mixed(self) -> bool:
        if self.cells is not None:
            return bool(self.types)
        if self.types == {None}:  # Words such as None and Nan may be labels, once they meet.
            return True
        return len(self.found) > 1 and self.found != {"integer", "number"}

    @property
    def found(self) -> set[Kind]:
        return {own.kind for own in self.types if own}

    def common_type(self, name: str) -> ColumnType:
        types = [own for own in self.types if own]
        return ColumnType(
            next(iter(self.found)) if len(self.found) == 1 else "number",
            zone=common_zone(name, {own.zone for own in types}),
            decimal=max((own.decimal for own in types if own.decimal), default=None),
            dayfirst=next((own.dayfirst for own in types), None),
        )


def learn_conversion(
    parts: Partitions,
    names: Sequence[str],
    factors: Collection[str] = (),
    trained: Mapping[str, ColumnType] | None = None,
    ends: Collection[str] = (),
) -> Conversion:
    """It takes no pass for columns of floats, else one, and a second if parts disagree."""

    def survey(chosen: list[str], as_text: bool) -> dict[str, _Seen]:
        look = partial(_look, factors, trained, ends, as_text)
        return (parts.fold(look, _merged, chosen, "Reading types") if chosen else None) or {}

    is_label = {name for name in names if trained and trained[name].kind == "label"}
    seen = survey([n for n in names if n in is_label or not parts.holds_floats(n)], False)
    stray = {name: own.reason for name, own in seen.items() if own.reason and not own.has_labels}
    seen |= survey([name for name, own in seen.items() if own.is_mixed], True)
    types, lookups = {}, {}
    for name in names:
        own = seen.get(name, _Seen())
        if own.cells is None:
            types[name] = trained[name] if trained else own.common_type(name)
            continue
        distinct = Source(own.cells.to_frame(), [name], parts.spelling, keeps_lines=True)
        table = distinct.table([name], factors, trained, ends)
        # Distinct cells do not show that a few words are rare among many numbers.
        if name in stray and table.types[name].kind == "label":
            raise BayesfoundError(stray[name])
        types[name], lookups[name] = (
            table.types[name],
            (_factorized(own.cells)[1], table.columns[name]),
        )
    types |= {name: replace(types[name], is_end=True) for name in ends}
    return Conversion(types, lookups, factors, trained, ends)


def _look(
    factors: Collection[str],
    trained: Mapping[str, ColumnType] | None,
    ends: Collection[str],
    as_text: bool,
    _: int,
    part: Source,
) -> dict[str, _Seen]:
    def seen(name: str) -> _Seen:
        cells, reason = part.cells(name), ""
        is_text = pd.api.types.is_string_dtype(cells)
        if as_text or isinstance(cells.dtype, pd.CategoricalDtype):
            return _Seen(cells=cells.drop_duplicates())
        try:
            table = part.table([name], factors, trained, ends)
        except BayesfoundError as error:
            if not is_text:
                raise
            reason = str(error)
        else:
            own, values = table.types[name], table.columns[name]
            if pd.isna(values).all() and not trained:
                return _Seen(frozenset([None]))
            is_bound = is_text and needs_company(cells, own.kind, part.spelling, name in factors)
            if not (isinstance(values, pd.Categorical) or is_bound):
                return _Seen(frozenset([own]))
        return _Seen(cells=cells.drop_duplicates(), reason=reason, has_labels=not reason)

    return {name: seen(name) for name in part.names}


def _merged(left: dict[str, _Seen], right: dict[str, _Seen]) -> dict[str, _Seen]:
    return {name: own.merged(right[name]) for name, own in left.items()}


def _factorized(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return codes and distinct cells as objects, with one spelling for those that are missing."""
    codes, found = pd.factorize(cells, use_na_sentinel=False)
    return codes, pd.Index(np.where(found.isna(), None, found.to_numpy(object)), dtype=object)
