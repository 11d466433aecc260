"""The rows that a prediction is asked for, and their columns a block at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesfound.arrays import Array
from bayesfound.data.expressions import columns_in
from bayesfound.data.table import Table, name_rows
from bayesfound.errors import listing, warn
from bayesfound.numerics.runtime import computing, in_parallel, slices
from bayesfound.spec import Spec

_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class RowBlock:
    """Complete rows, at `positions` in the request. η = offset + columns @ weights."""

    positions: Array
    table: Table
    columns: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class Rows:
    spec: Spec
    table: Table
    exclude: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        spec: Spec,
        data: object,
        exclude: str | Iterable[str] = (),
        noise: bool = False,
        response: bool = False,
    ) -> "Rows":
        """Read what the predictor needs; also the variance weights, or the response, if asked."""
        design = spec.design
        labels = tuple(design.find(exclude, "exclude"))
        if data is None:
            return cls(spec, spec.rows, labels)
        names = (*design.variables(labels), *(columns_in(design.response) if response else ()))
        weights = design.var_weights if noise else None
        table = design.read(data, names, weights)
        if weights and weights not in table.columns:
            warn(
                f"The data has no column {weights!r}, so each row's variance weight is taken as 1."
            )
        return cls(spec, table, labels)

    @cached_property
    def noise_keys(self) -> Array:
        return self.table.row_keys(self.spec.design.variables(self.exclude))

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
        design = self.spec.design
        wanted = np.arange(len(self.table)) if positions is None else positions
        result = np.full((len(wanted), outputs), np.nan)
        unidentified = np.zeros(len(self.table), bool)

        def run(part: slice) -> None:
            table = self.table.take(part if positions is None else positions[part])
            places = np.arange(part.start, part.stop)
            incomplete, gaps = table.missing(table.columns)
            if gaps:
                table, places = table.take(~incomplete), places[~incomplete]
            if len(table):
                columns = design.columns(table, self.exclude)
                offset = design.offset(table, self.exclude)
                result[places] = function(RowBlock(wanted[places], table, columns, offset))
                if self.spec.layout.aliased and not self.exclude:
                    unidentified[wanted[places]] = self._breaks_aliasing(columns)

        size = max(16, _BLOCK_VALUES // max(draws, 4 * design.width))
        with computing(design.width):
            list(in_parallel(run, slices(len(wanted), size), "Predicting"))
        if unidentified.any():
            warn(
                f"The prediction for {name_rows(self.table.index, unidentified)} depends on "
                f"{listing(self.spec.layout.aliased)}, which the training data could not tell "
                "from other columns. It takes those coefficients as 0."
            )
        return result

    def _breaks_aliasing(self, columns: Array) -> Array:
        spec, null = self.spec, self.spec.layout.unidentified
        typical = np.linalg.norm(spec.factor[:, :-1], axis=0) / spec.factor[0, 0]
        sizes = 1e-6 * (np.abs(columns) + typical) + 1e-12 * np.abs(spec.design.origin)
        return (np.abs(columns @ null) > sizes @ np.abs(null)).any(axis=1)
