"""A model's frozen terms, which turn any rows into columns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import storable
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Expression, columns_in, numbers
from bayesfound.linalg.reduce import TILE_ROWS, Expansion, merged_factors, reduce_rows
from bayesfound.linalg.triangular import with_positive_diagonal
from bayesfound.terms.base import Term
from bayesfound.terms.dictionary import Nonlinear
from bayesfound.terms.groups import Grouping

INTERCEPT = "Intercept"
SAMPLE_ROWS = 32  # Enough to find a typical value.


@storable
@dataclass(frozen=True, eq=False)
class Design:
    """The predictor η = offsets + columns @ weights + group effects.

    The columns are a constant, then those of each term, less `origin`. The origin is a typical
    row, taken off so that a timestamp loses no digits; it is zero without an intercept.
    """

    formula: str
    intercept: bool
    terms: tuple[Term, ...]
    groups: tuple[Grouping, ...]
    offsets: Mapping[str, Expression]
    spellings: Mapping[str, tuple[str, ...]]  # The labels that each name for a term stands for.
    factors: tuple[str, ...]  # The columns that are taken as levels, whatever they hold.
    arities: Mapping[str, int]  # How many inputs each term has.
    typical: Array  # The origin of the terms that have no basis.

    @cached_property
    def _stored_order(self) -> list[Term]:
        """Plain terms come first, so that compiled code sees them as one matrix."""
        return sorted(self.terms, key=lambda term: term.basis is not None)

    @cached_property
    def positions(self) -> dict[str, slice]:
        """Where each term's columns are."""
        ends = np.cumsum([1, *(term.width for term in self._stored_order)]).tolist()
        return {term.label: slice(*ends[i : i + 2]) for i, term in enumerate(self._stored_order)}

    @cached_property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    @cached_property
    def expansion(self) -> Expansion:
        expanded = [(t.basis, self.arities[t.label]) for t in self._stored_order if t.basis]
        plain = 1 + len(self.typical)
        return Expansion(tuple(b for b, _ in expanded), plain, tuple(n for _, n in expanded))

    @cached_property
    def origin(self) -> Array:
        origin = np.zeros(self.width)
        origin[1 : self.expansion.plain] = self.typical if self.intercept else 0
        return origin

    @property
    def parts(self) -> list[Term | Grouping]:
        return [*self.terms, *self.groups]

    @cached_property
    def labels(self) -> list[str]:
        return [INTERCEPT] * self.intercept + [part.label for part in self.parts] + [*self.offsets]

    def part(self, label: str) -> Term | Grouping | None:
        return next((part for part in self.parts if part.label == label), None)

    def reads(self, levels: bool = True) -> dict[str, tuple[str, ...]]:
        """Return the data columns that each of `labels` reads, and those naming groups if asked."""
        read: dict[str, tuple[str, ...]] = {INTERCEPT: ()} if self.intercept else {}
        read |= {term.label: term.variables for term in self.terms}
        read |= {group.label: group.variables(levels) for group in self.groups}
        return read | {label: columns_in(part) for label, part in self.offsets.items()}

    def variables(self, exclude: Collection[str] = (), levels: bool = True) -> tuple[str, ...]:
        read = (names for label, names in self.reads(levels).items() if label not in exclude)
        return tuple(dict.fromkeys(name for names in read for name in names))

    def inputs(self, table: Table, exclude: Collection[str] = ()) -> Array:
        """Return what `expansion` takes, of shape (rows, inputs)."""
        inputs = np.zeros((self.expansion.plain + sum(self.expansion.arities), len(table)))
        inputs[0], start = 1, 1
        for term in self._stored_order:
            stop = start + self.arities[term.label]
            if term.label not in exclude:
                inputs[start:stop] = term.inputs(table).T
            start = stop
        inputs[: self.expansion.plain] -= self.origin[: self.expansion.plain, None]
        return inputs.T

    def columns(
        self,
        table: Table,
        exclude: Collection[str] = (),
        at_origin: bool = False,
        compiled: bool = False,
    ) -> Array:
        """Return the columns for complete rows. Excluded terms are at 0, or else at the origin."""
        expand = self.expansion.by_tiles if compiled else self.expansion
        columns = expand(self.inputs(table, exclude))
        origin = np.zeros(self.width) if at_origin else self.origin
        for label in self.positions.keys() & set(exclude):
            columns[:, self.positions[label]] = -origin[self.positions[label]]
        if INTERCEPT in exclude:
            columns += origin
            columns[:, 0] = 0
        return columns

    def offset(self, table: Table, exclude: Collection[str] = ()) -> Array:
        parts = (numbers(x, table) for label, x in self.offsets.items() if label not in exclude)
        return sum(parts, np.zeros(len(table)))

    def remainder(self, table: Table, exclude: Collection[str] = ()) -> Array | float:
        """Return what the networks' tangents add besides their columns."""
        curved = (t for t in self.terms if isinstance(t, Nonlinear) and t.label not in exclude)
        return sum((term.remainder(term.inputs(table)) for term in curved), 0.0)

    def with_terms(self, terms: Iterable[Term]) -> Design:
        """Put each term in the place of the one with its label."""
        new = {term.label: term for term in terms}
        return replace(self, terms=tuple(new.get(term.label, term) for term in self.terms))

    def steps(self, table: Table) -> Array:
        """Return the gap between each plain column's values if it takes just two, else 0."""
        steps, sample = np.zeros(self.width), table.spaced(SAMPLE_ROWS)
        plain = (term for term in self.terms if term.basis is None and term.width)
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
        return TILE_ROWS * max(2, min(8, 2_000 // self.width + 1), self.width // 256)

    def reduce(self, table: Table, response: Callable[[Table], tuple[Array, Array]]) -> Array:
        """Return R of the weighted [columns, y], given a function for y and the weights."""

        def reduced(part: Table) -> Array:
            return reduce_rows(self.expansion, self.width, self.inputs(part), *response(part))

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
