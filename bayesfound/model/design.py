"""A model's frozen terms, which turn any rows into columns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Expression, columns_in, numbers
from bayesfound.linalg.reduce import TILE_ROWS, from_cross_products, merged_factors, reduce_rows
from bayesfound.linalg.triangular import with_positive_diagonal
from bayesfound.terms import by_design
from bayesfound.terms.base import Component, Term
from bayesfound.terms.indexed import IndexedTerm

INTERCEPT = "Intercept"
SAMPLE_ROWS = 32  # Enough to find a typical value.
_FEWEST_TILES, _MOST_TILES = 2, 8  # In a block, unless it is very wide.
_BLOCK_COLUMNS, _COLUMNS_PER_TILE = 2_000, 256  # Over all its tiles; and for each, if it is.


@record("design", "formula intercept terms indexed offsets spellings factors typical")
@dataclass(frozen=True, eq=False)
class Design:
    """The predictor η = offsets + columns @ weights + indexed effects.

    The columns are a constant, then those of each term, less `origin`. The origin is a typical
    row, taken off so that a timestamp loses no digits; it is zero without an intercept.
    """

    formula: str
    intercept: bool
    terms: tuple[Term, ...]
    indexed: tuple[IndexedTerm, ...]
    offsets: Mapping[str, Expression]
    spellings: Mapping[str, tuple[str, ...]]  # The labels that each name for a term stands for.
    factors: tuple[str, ...]  # The columns that are taken as levels, whatever they hold.
    typical: Array  # The origin of the plain terms.

    @cached_property
    def _stored_order(self) -> list[Term]:
        """Plain terms come first."""
        return sorted(self.terms, key=lambda term: not term.is_plain)

    @cached_property
    def positions(self) -> dict[str, slice]:
        """Where each term's columns are."""
        ends = np.cumsum([1, *(term.width for term in self._stored_order)]).tolist()
        return {term.label: slice(*ends[i : i + 2]) for i, term in enumerate(self._stored_order)}

    @cached_property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    @cached_property
    def origin(self) -> Array:
        origin = np.zeros(self.width)
        origin[1 : 1 + len(self.typical)] = self.typical if self.intercept else 0
        return origin

    @property
    def parts(self) -> list[Component]:
        return [*self.terms, *self.indexed]

    @cached_property
    def labels(self) -> list[str]:
        return [INTERCEPT] * self.intercept + [part.label for part in self.parts] + [*self.offsets]

    def part(self, label: str) -> Component | None:
        return next((part for part in self.parts if part.label == label), None)

    def reads(self, levels: bool = True) -> dict[str, tuple[str, ...]]:
        """Return the data columns that each of `labels` reads, and those naming groups if asked."""
        read: dict[str, tuple[str, ...]] = {INTERCEPT: ()} if self.intercept else {}
        for each in self.parts:
            read[each.label] = (*each.naming * (levels or not each.is_population), *each.variables)
        return read | {label: columns_in(part) for label, part in self.offsets.items()}

    def variables(self, exclude: Collection[str] = (), levels: bool = True) -> tuple[str, ...]:
        read = (names for label, names in self.reads(levels).items() if label not in exclude)
        return tuple(dict.fromkeys(name for names in read for name in names))

    def columns(
        self, table: Table, exclude: Collection[str] = (), at_origin: bool = False
    ) -> Array:
        """Return the columns for complete rows. Excluded terms are at 0, or else at the origin."""
        columns = np.empty((len(table), self.width), order="F")
        columns[:, 0] = 1
        for term in self.terms:
            place = self.positions[term.label]
            if term.label in exclude:
                columns[:, place] = 0 if at_origin else -self.origin[place]
            elif term.is_plain:
                np.subtract(term.inputs(table), self.origin[place], out=columns[:, place])
            else:
                columns[:, place] = term.columns(term.inputs(table))
        if INTERCEPT in exclude:
            columns += 0 if at_origin else self.origin
            columns[:, 0] = 0
        return columns

    def offset(self, table: Table, exclude: Collection[str] = ()) -> Array:
        parts = (numbers(x, table) for label, x in self.offsets.items() if label not in exclude)
        return sum(parts, np.zeros(len(table)))

    def remainder(self, table: Table, exclude: Collection[str] = ()) -> Array | float:
        """Return what the networks' tangents add besides their columns."""
        curved = (t for t in self.terms if not t.is_linear and t.label not in exclude)
        return sum((term.remainder(term.inputs(table)) for term in curved), 0.0)

    def with_terms(self, terms: Iterable[Any]) -> Design:
        """Put each component in the place of the one with its label."""
        new = {term.label: term for term in terms}
        dense, indexed = by_design([new.get(each.label, each) for each in self.parts])
        return replace(self, terms=dense, indexed=indexed)

    def steps(self, table: Table) -> Array:
        """Return the gap between each plain column's values if it takes just two, else 0."""
        steps, sample = np.zeros(self.width), table.spaced(SAMPLE_ROWS)
        plain = (term for term in self.terms if term.is_plain and term.width)
        if terms := [t for t in plain if _gaps(_extremes(t.inputs(sample)), 1.0).any()]:
            found = table.fold(
                lambda part: [_extremes(term.inputs(part)) for term in terms],
                lambda *both: [_extremes(np.vstack(pair)) for pair in zip(*both, strict=True)],
                names=[name for term in terms for name in term.variables],
                size=self.block_rows,
            )
            for term, extremes in zip(terms, found, strict=True):
                steps[self.positions[term.label]] = _gaps(extremes, 0.0)
        return steps

    @property
    def block_rows(self) -> int:
        """Enough rows to spread the cost of Python's work on them, and of merging factors."""
        return TILE_ROWS * max(
            _FEWEST_TILES,
            min(_MOST_TILES, _BLOCK_COLUMNS // self.width + 1),
            self.width // _COLUMNS_PER_TILE,
        )

    def reduce(self, table: Table, response: Callable[[Table], tuple[Array, Array]]) -> Array:
        """Return R of the weighted [columns, y], given a function for y and the weights."""

        def reduced(part: Table) -> Array:
            given = self.columns(part), *response(part)
            is_plain = all(term.is_plain for term in self.terms)  # A basis spans the constant.
            quick = from_cross_products(*given) if is_plain else None
            return reduce_rows(*given) if quick is None else quick

        factor = with_positive_diagonal(table.fold(reduced, merged_factors, size=self.block_rows))
        sizes = np.abs(factor).max(axis=0)
        if not ((sizes < 1e100) & ((sizes > 1e-100) | (sizes == 0))).all():
            raise BayesfoundError(
                "The response or a term is larger than 1e100 or smaller than 1e-100 throughout, "
                "and its squares cannot be computed. Change its units."
            )
        return factor


def _extremes(columns: Array) -> Array:
    """Return three rows: each column's least value, its greatest, and one between if it has any."""
    low, high = columns.min(axis=0), columns.max(axis=0)
    return np.array([low, high, np.where(columns < high, columns, low).max(axis=0)])


def _gaps(extremes: Array, if_constant: float) -> Array:
    low, high, between = extremes
    return np.where(high > low, (between == low) * (high - low), if_constant)
