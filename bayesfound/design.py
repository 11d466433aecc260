"""A model's frozen terms, which turn any rows into columns."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesfound.arrays import Array
from bayesfound.data.expressions import Expression, columns_in, numbers
from bayesfound.data.selection import read_weights
from bayesfound.data.sources import open_source
from bayesfound.data.table import ColumnType, Table, name_rows
from bayesfound.errors import BayesfoundError
from bayesfound.names import resolve
from bayesfound.numerics.reduce import Expansion, reduce_rows
from bayesfound.terms.base import Term

INTERCEPT = "Intercept"


@dataclass(frozen=True, eq=False)
class Design:
    """The predictor η = offsets + columns @ weights.

    The columns are a constant, then those of each term, less `origin`. The origin is a typical
    row, taken off so that a timestamp loses no digits; it is zero without an intercept.
    """

    formula: str
    response: Expression
    intercept: bool
    terms: tuple[Term, ...]
    offsets: Mapping[str, Expression]
    spellings: Mapping[str, str]
    types: Mapping[str, ColumnType]
    freq_weights: str | None
    var_weights: str | None
    sample: Table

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
    def _sample_inputs(self) -> list[Array]:
        return [term.inputs(self.sample) for term in self._stored_order]

    @cached_property
    def expansion(self) -> Expansion:
        pairs = zip(self._stored_order, self._sample_inputs, strict=True)
        expanded = [(term.basis, inputs.shape[1]) for term, inputs in pairs if term.basis]
        plain = 1 + sum(term.width for term in self.terms if term.basis is None)
        return Expansion(tuple(b for b, _ in expanded), plain, tuple(n for _, n in expanded))

    @cached_property
    def origin(self) -> Array:
        origin, plain = np.zeros(self.width), self.expansion.plain
        if self.intercept and plain > 1:
            origin[1:plain] = np.median(np.hstack(self._sample_inputs)[:, : plain - 1], axis=0)
        return origin

    @cached_property
    def response_origin(self) -> float:
        if not self.intercept:
            return 0.0
        return float(np.median(self.observed(self.sample) - self.offset(self.sample)))

    def variables(self, exclude: Collection[str] = ()) -> tuple[str, ...]:
        """Return the data columns that the predictor reads."""
        read = [term.variables for term in self.terms if term.label not in exclude]
        read += [columns_in(part) for label, part in self.offsets.items() if label not in exclude]
        return tuple(dict.fromkeys(name for names in read for name in names))

    def find(self, names: str | Iterable[str], argument: str) -> list[str]:
        """Return the labels of the terms that the user names."""
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return [resolve(name, self.spellings, argument) for name in listed]

    def read(self, data: object, names: Collection[str], optional: str | None = None) -> Table:
        """Read columns of new data with their training types."""
        source = open_source(data, names)
        extra = [optional] if optional in source.names else []
        return source.table(dict.fromkeys([*names, *extra]), trained=self.types)

    def inputs(self, table: Table, exclude: Collection[str] = ()) -> Array:
        """Return what `expansion` takes, of shape (rows, inputs)."""
        inputs = np.zeros((self.expansion.plain + sum(self.expansion.arities), len(table)))
        inputs[0], start = 1, 1
        for term, sample in zip(self._stored_order, self._sample_inputs, strict=True):
            stop = start + sample.shape[1]
            if term.label not in exclude:
                inputs[start:stop] = term.inputs(table).T
            start = stop
        inputs[: self.expansion.plain] -= self.origin[: self.expansion.plain, None]
        return inputs.T

    def columns(self, table: Table, exclude: Collection[str] = ()) -> Array:
        """Return the columns for complete rows, with the excluded terms contributing nothing."""
        columns = self.expansion(self.inputs(table, exclude))
        for label in self.positions.keys() & set(exclude):
            columns[:, self.positions[label]] = -self.origin[self.positions[label]]
        if INTERCEPT in exclude:
            columns += self.origin
            columns[:, 0] = 0
        return columns

    def offset(self, table: Table, exclude: Collection[str] = ()) -> Array:
        parts = (numbers(x, table) for label, x in self.offsets.items() if label not in exclude)
        return sum(parts, np.zeros(len(table)))

    def observed(self, table: Table) -> Array:
        return numbers(self.response, table)

    def counts(self, table: Table) -> Array:
        """Return how many observations each row stands for."""
        return read_weights(self.freq_weights, table)

    def precisions(self, table: Table) -> Array:
        """Return each row's variance weight."""
        weights = read_weights(self.var_weights, table)
        if (weights == 0).any():
            raise BayesfoundError(
                f"The variance weight {self.var_weights!r} is 0 in "
                f"{name_rows(table.index, weights == 0)}. Give those rows a positive weight."
            )
        return weights

    def reduce(self, table: Table) -> Array:
        """Return R of the weighted [columns, response − offsets − `response_origin`]."""
        expansion, response_origin = self.expansion, self.response_origin

        def load(rows: slice) -> tuple[Array, Array, Array]:
            part = table.take(rows)
            response = self.observed(part) - self.offset(part) - response_origin
            return self.inputs(part), response, self.counts(part) * self.precisions(part)

        factor = reduce_rows(expansion, self.width, len(table), load)
        sizes = np.abs(factor).max(axis=0)
        if not ((sizes < 1e100) & ((sizes > 1e-100) | (sizes == 0))).all():
            raise BayesfoundError(
                "The response or a term is larger than 1e100 or smaller than 1e-100 throughout, "
                "and its squares cannot be computed. Change its units."
            )
        return factor
