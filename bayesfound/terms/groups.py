"""``(1 + x|g)``: effects that differ by group, held as indices rather than as columns."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted
from bayesfound.base.records import storable
from bayesfound.data.labels import joined_labels, refuse_near_misses
from bayesfound.data.table import Table, hashed
from bayesfound.formula.expressions import Call, columns_in
from bayesfound.terms.base import Training
from bayesfound.terms.encoding import Levels, sorted_levels
from bayesfound.terms.linear import Linear, learn_linear


@storable
@dataclass(frozen=True, eq=False)
class Grouping:
    """`cells` numbers the combinations of the factors' levels that training had, in order."""

    label: str
    written: str
    factors: tuple[Levels, ...]
    labels: tuple[pd.Index, ...]  # Of each factor's levels.
    cells: pd.Index
    intercept: bool
    slopes: tuple[Linear, ...]
    correlated: bool

    @property
    def factor(self) -> str:
        return _name_of(self.factors)

    @cached_property
    def effects(self) -> tuple[str, ...]:
        return ("1",) * self.intercept + tuple(name for s in self.slopes for name in s.names)

    @property
    def description(self) -> str:
        kind = "" if len(self.effects) == 1 else f"{'un' * (not self.correlated)}correlated "
        effects = counted(len(self.effects), f"{kind}effect")
        return f"{effects} for each of {len(self.cells):,} groups"

    @cached_property
    def levels(self) -> list[str]:
        codes = np.unravel_index(self.cells, [len(levels.values) for levels in self.factors])
        parts = [own.astype(str)[c] for own, c in zip(self.labels, codes, strict=True)]
        return joined_labels(parts).tolist()

    def variables(self, levels: bool = True) -> tuple[str, ...]:
        naming = columns_in(*(each.expression for each in self.factors)) if levels else ()
        return (*naming, *(name for slope in self.slopes for name in slope.variables))

    def values(self, table: Table) -> Array:
        """Return what each effect multiplies, shape (rows, effects)."""
        ones = np.ones((len(table), int(self.intercept)))
        return np.hstack([ones, *(slope.inputs(table) for slope in self.slopes)])

    def codes(self, table: Table) -> Array:
        """Return each row's group, or −1 for one that training did not have."""
        cells = _cells(self.factors, table)
        if len(self.factors) == 1:
            return cells
        known = self.cells.to_numpy()  # Threads cannot safely share an index's own lookup.
        places = np.searchsorted(known[:-1], cells)
        return np.where(known[places] == cells, places, -1)

    def require_clear(self, table: Table) -> None:
        """Refuse a new label that could as well be a known group's, typed another way."""
        for levels in self.factors:
            given = table.columns.get(name := levels.expression.text)
            if isinstance(given, pd.Categorical):
                known = levels.spelled
                if len(new := given.categories.difference(known)):
                    refuse_near_misses(name, new.tolist(), known.tolist())

    def keys(self, table: Table) -> Array:
        """Return a number for each row's label, known or not; 0 if the table has no labels."""
        if not set(self.variables()).issubset(table.columns):
            return np.zeros(len(table), np.uint64)
        return hashed((levels.observed(table) for levels in self.factors), len(table))


def learn_grouping(call: Call, training: Training) -> Grouping:
    given: dict[str, Any] = dict(call.keywords)
    factors = tuple(Levels.found_in(training.freeze(f), training.table) for f in call.arguments)
    if math.prod(len(levels.values) for levels in factors) >= 2**63:
        raise BayesfoundError(f"{call.text} crosses too many levels. Make one column of labels.")
    cells = pd.Index(np.arange(len(factors[0].values)))
    if len(factors) > 1:
        named = (levels.expression for levels in factors)
        cells = pd.Index(sorted_levels(partial(_cells, factors), training.table, *named))
    intercept = given["intercept"].value
    slopes = learn_linear(
        [each.arguments for each in given["effects"].arguments],
        intercept,
        training,
        lambda width: limits.check_effects(intercept + width, _name_of(factors)),
    )
    term = Grouping(
        call.text,
        given["written"].value,
        factors,
        tuple(levels.labels(training.table) for levels in factors),
        cells,
        intercept,
        tuple(slopes),
        given["correlated"].value,
    )
    if len(cells) < 2 or not term.effects:
        raise BayesfoundError(
            f"{call.text} needs at least two groups and an effect that varies, but has "
            f"{counted(len(cells), 'group')} and {counted(len(term.effects), 'effect')}. Remove it."
        )
    return term


def _name_of(factors: tuple[Levels, ...]) -> str:
    return ":".join(levels.expression.text for levels in factors)


def _cells(factors: tuple[Levels, ...], table: Table) -> Array:
    cells = np.zeros(len(table), int)
    for levels in factors:
        codes = levels.positions(table)
        cells = np.where((cells < 0) | (codes < 0), -1, cells * len(levels.values) + codes)
    return cells
