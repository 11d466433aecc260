"""The rows that a prediction is asked for, and their predictors a block at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table
from bayesfound.formula.expressions import columns_in
from bayesfound.linalg.columns import Columns
from bayesfound.model.hyperparameters import Flexible, Pooled
from bayesfound.model.latent_model import Spec
from bayesfound.results.prediction.estimability import find_breaches, warn_of_breaches

_BLOCK_VALUES = 2**20


class Fresh(NamedTuple):
    """Rows whose effects of one group term come from the population. Equal keys share them."""

    term: Pooled
    rows: Array
    values: Array
    keys: Array


@dataclass(frozen=True, eq=False)
class RowBlock:
    """Complete rows, at `positions` in the request."""

    positions: Array
    table: Table
    columns: Columns
    fresh: tuple[Fresh, ...]
    flexible: tuple[Flexible, ...]  # The terms that `columns` lacks.

    @classmethod
    def of(
        cls, spec: Spec, table: Table, positions: Array, exclude: frozenset[str], groups: str
    ) -> RowBlock:
        fresh = []
        for term in spec.pooled if groups != "zero" else ():
            if term.label in exclude:
                continue
            is_new = np.ones(len(table), bool) if groups == "new" else term.term.codes(table) < 0
            if is_new.any():
                new = table.take(is_new)
                values = term.term.values(new) - term.centres
                fresh.append(Fresh(term, np.flatnonzero(is_new), values, term.term.keys(new)))
        columns = spec.columns(table, exclude, groups == "fitted")
        flexible = tuple(each for each in spec.flexible if each.label not in exclude)
        return cls(positions, table, columns, tuple(fresh), flexible)


@dataclass(frozen=True, eq=False)
class Rows:
    spec: Spec
    table: Table
    exclude: frozenset[str] = frozenset()
    groups: str = "fitted"

    @classmethod
    def read(
        cls,
        spec: Spec,
        data: object,
        exclude: Iterable[str] = (),
        groups: str = "fitted",
        noise: bool = False,
        response: bool = False,
        counts: bool = False,
    ) -> Rows:
        """Read what the predictors need, and if asked the precisions, response or frequencies."""
        labels, own = frozenset(exclude), spec.response
        if data is None:
            return cls(spec, spec.rows, labels, groups)
        names = list(spec.variables(labels, levels=groups == "fitted"))
        names += columns_in(own.expression) if response else ()
        names += [own.trials] if noise and own.trials else []
        optional = list(spec.variables(labels)) if groups == "new" else []
        optional += [own.precision_column] if noise and own.precision_column else []
        optional += filter(None, [own.freq_weights, own.trials]) if counts else ()
        source = open_source(data, names or optional, optional)
        naming = set(names) - set(spec.variables(labels, levels=False)) - set(source.names)
        if absent := [name for name in spec.variables(labels) if name in naming]:
            raise BayesfoundError(
                f"The data has no column {listing(absent)} to say which group each row is in. "
                "Add it, or predict with groups='zero' or groups='new'."
            )
        names += [name for name in optional if name in source.names]
        table = source.table(dict.fromkeys(names), spec.group_columns, spec.rows.types)
        for term in spec.pooled if groups == "fitted" else ():
            term.term.require_clear(table)
        if noise and own.precision_column and own.precision_column not in table.columns:
            if own.common_weight is None:
                raise BayesfoundError(
                    f"The data has no column {own.precision_column!r} of variance weights, and a "
                    "new observation's spread depends on its weight. Add the column, or predict "
                    "with kind='mean'."
                )
            name, weights = own.precision_column, np.full(len(table), own.common_weight)
            types = {**table.types, name: spec.rows.types[name]}
            table = replace(table, columns={**table.columns, name: weights}, types=types)
        return cls(spec, table, labels, groups)

    @classmethod
    def observed(cls, spec: Spec, data: object) -> Table:
        """Return the complete rows, with their responses and any weights."""
        return cls.read(spec, data, noise=True, response=True, counts=True).table.complete()

    @cached_property
    def noise_keys(self) -> Array:
        names = self.spec.variables(self.exclude, levels=self.groups != "zero")
        return self.table.row_keys(name for name in names if name in self.table.columns)

    def map(
        self,
        function: Callable[[RowBlock], Array],
        outputs: int,
        draws: int = 0,
        positions: Array | None = None,
    ) -> Array:
        """Apply `function` to blocks of the rows at `positions`, giving shape (rows, outputs).

        A row with a missing value gets NaN. `draws` says how wide the work on one row is.
        """
        spec, whole = self.spec, self.table.whole
        wanted = np.arange(len(whole)) if positions is None else positions
        result = np.full((len(wanted), outputs), np.nan)
        breaches = np.zeros((2, len(self.table)), bool)

        def run(part: slice) -> None:
            table = whole.take(part if positions is None else positions[part])
            places = np.arange(part.start, part.stop)
            incomplete, gaps = table.missing(table.columns)
            if gaps:
                table, places = table.take(~incomplete), places[~incomplete]
            if len(table):
                block = RowBlock.of(spec, table, wanted[places], self.exclude, self.groups)
                result[places] = function(block)
                breaches[:, wanted[places]] = find_breaches(spec, table, self.exclude)

        size = max(16, _BLOCK_VALUES // max(draws * len(spec.parts), 4 * spec.dense_size + 4))
        with computing(spec.width):
            list(in_parallel(run, slices(len(wanted), size), "Predicting"))
        if breaches.any():
            result[breaches[1, wanted]] = np.nan
            warn_of_breaches(spec, breaches, self.table.index)
        return result
