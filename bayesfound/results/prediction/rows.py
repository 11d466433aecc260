"""The rows that a prediction is asked for, and their predictors a block at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.data.sources import open_source, require_columns
from bayesfound.data.table import Table
from bayesfound.formula.expressions import columns_in
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import IndexedRun, NonlinearRun
from bayesfound.results.prediction.estimability import find_breaches, warn_of_breaches

_BLOCK_VALUES, _FEWEST_BLOCK_ROWS = 2**20, 16


class Fresh(NamedTuple):
    """The rows, and their positions, that are at a level of one term with no fitted effect."""

    term: IndexedRun
    rows: Array
    table: Table


@dataclass(frozen=True, eq=False)
class RowBlock:
    """Complete rows, at `positions` in the request."""

    positions: Array
    table: Table
    columns: Columns
    fresh: tuple[Fresh, ...]
    nonlinear: tuple[NonlinearRun, ...]  # The terms that `columns` lacks.

    @classmethod
    def of(
        cls,
        model: LatentModel,
        table: Table,
        positions: Array,
        exclude: frozenset[str],
        groups: str,
    ) -> RowBlock:
        unfitted = {each.label for each in model.groups if groups != "fitted"}
        fresh, absent = [], exclude | (unfitted if groups == "zero" else set())
        for each in (each for each in model.indexed if each.label not in absent):
            is_new = (
                np.ones(len(table), bool) if each.label in unfitted else each.term.codes(table) < 0
            )
            if is_new.any():
                fresh.append(Fresh(each, np.flatnonzero(is_new), table.take(is_new)))
        columns = model.matrix.columns(table, exclude | unfitted)
        nonlinear = tuple(each for each in model.nonlinear if each.label not in exclude)
        return cls(positions, table, columns, tuple(fresh), nonlinear)

    def given(self, hyperparameters: Array) -> tuple[Columns, Array]:
        """Return the map to the predictors' means, and the variances (K, rows) of new levels."""
        columns, variances = self.columns, np.zeros(self.columns.offset.shape[::-1])
        for each, rows, table in self.fresh:
            found, k = each.term.conditional(table, each.own(hyperparameters)), each.predictor
            shape = len(self.table), found.places.shape[1]
            places, weights = np.zeros(shape, int), np.zeros(shape)
            places[rows], weights[rows] = found.places, found.weights
            columns = columns.with_effects(k, each.latent.start + places, weights)
            variances[k, rows] += found.variances
        return columns, variances


@dataclass(frozen=True, eq=False)
class Rows:
    model: LatentModel
    table: Table
    exclude: frozenset[str] = frozenset()
    groups: str = "fitted"

    @classmethod
    def read(
        cls,
        model: LatentModel,
        data: object,
        exclude: Iterable[str] = (),
        groups: str = "fitted",
        noise: bool = False,
        response: bool = False,
        counts: bool = False,
    ) -> Rows:
        """Read what the predictors need, and if asked the precisions, response or frequencies."""
        labels, own = frozenset(exclude), model.response
        if data is None:
            return cls(model, model.rows, labels, groups)
        names = list(model.terms.variables(labels, levels=groups == "fitted"))
        names += columns_in(own.expression) if response else ()
        names += [own.trials] if noise and own.trials else []
        optional = list(model.terms.variables(labels)) if groups == "new" else []
        names += own.limits.bound_columns if noise and own.limits else ()
        optional += own.noise_columns * noise
        optional += filter(None, [own.freq_weights, own.trials]) if counts else ()
        source = open_source(data, names or optional, optional)
        naming = set(names) - set(model.terms.variables(labels, levels=False)) - set(source.names)
        if absent := [name for name in model.terms.variables(labels) if name in naming]:
            raise BayesfoundError(
                f"The data has no column {listing(absent)} to say which group each row is in. "
                "Add it, or predict with groups='zero' or groups='new'."
            )
        names += [name for name in optional if name in source.names]
        table = source.table(dict.fromkeys(names), model.terms.group_columns, model.rows.types)
        for each in model.indexed:
            if groups == "fitted" or not each.term.is_population:
                each.term.require_clear(table)
        return cls(model, with_noise(model, table, noise), labels, groups)

    @classmethod
    def observed(cls, model: LatentModel, data: object) -> Table:
        """Return the complete rows, with their responses and any weights."""
        return cls.read(model, data, noise=True, response=True, counts=True).table.complete()

    @cached_property
    def noise_keys(self) -> Array:
        names = self.model.terms.variables(self.exclude, levels=self.groups != "zero")
        return self.table.row_keys(name for name in names if name in self.table.columns)

    def map(
        self,
        function: Callable[[RowBlock], Array],
        outputs: int,
        draws: int = 0,
        positions: Array | None = None,
        is_joint: bool = False,
    ) -> Array:
        """Apply `function` to blocks of the rows at `positions`, giving shape (rows, outputs).

        A row with a missing value gets NaN. `draws` says how wide the work on one row is. If it
        `is_joint`, new times are drawn together, since each depends on the one before.
        """
        model, whole = self.model, self.table.whole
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
                block = RowBlock.of(model, table, wanted[places], self.exclude, self.groups)
                result[places] = function(block)
                breaches[:, wanted[places]] = find_breaches(model, table, self.exclude)

        size = max(
            _FEWEST_BLOCK_ROWS,
            _BLOCK_VALUES // max(draws * len(model.parts), 4 * model.latent.dense_size + 4),
        )
        if is_joint and model.series:
            size = max(size, len(wanted))
        with computing(model.latent.width):
            list(in_parallel(run, slices(len(wanted), size), "Predicting"))
        if breaches.any():
            result[breaches[1, wanted]] = np.nan
            warn_of_breaches(model, breaches, self.table.index)
        return result


def with_noise(model: LatentModel, table: Table, is_needed: bool) -> Table:
    """Give rows that lack the column of variance weights the one that every training row had."""
    own, name = model.response, model.response.precision_column
    if is_needed and own.limits:
        require_columns(own.limits.bound_columns, list(table.columns))
    if not is_needed or name is None or name in table.columns:
        return table
    if own.trials or own.common_weight is None:
        raise BayesfoundError(
            f"The data has no column {name!r} of "
            f"{'trials' if own.trials else 'variance weights'}, and this prediction depends on a "
            "row's noise. Add the column, or ask for "
            f"kind={'mean' if model.family.is_mean_linked else 'link'!r}."
        )
    columns = {**table.columns, name: np.full(len(table), own.common_weight)}
    return replace(table, columns=columns, types={**table.types, name: model.rows.types[name]})
