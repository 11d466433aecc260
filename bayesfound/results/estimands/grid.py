"""The points at which an effect is wanted, and the differences that are taken among them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.selection import read_weights
from bayesfound.data.sources import open_source
from bayesfound.data.table import ColumnType, Table, Values, Withheld, as_given, joined

_ALONG, _ACROSS = 100, 40  # Default points on a curve, and on each side of a surface.
_FEWEST_POINTS = 5
_STEP_BITS = 14, 11  # A first and a second derivative's step is 2⁻ᵇⁱᵗˢ of the size of x.
_LEAST_SIZE = 0.01  # Of x, in interquartile ranges.


@dataclass(frozen=True, eq=False)
class Domain:
    """The rows whose values a grid covers. The columns in `factors` take only their own values."""

    rows: Table
    factors: Collection[str]
    freq_weights: str | None = None

    @classmethod
    def of(cls, rows: Table, factors: Collection[str], freq_weights: str | None) -> Domain:
        return cls(rows if isinstance(rows, Withheld) else rows.complete(), factors, freq_weights)

    def is_discrete(self, name: str) -> bool:
        return name in self.factors or self.rows.types[name].kind in ("label", "boolean")

    def read(self, name: str, given: Any, argument: str) -> Values:
        listed = given if pd.api.types.is_list_like(given) else [given]
        listed = list(listed) if isinstance(listed, set | range | Iterator) else listed
        values = open_source({name: listed}, ()).table([name], trained=self.rows.types)
        if not len(values) or values.missing([name])[1]:
            raise BayesfoundError(f"{argument} needs values of {name}, with none missing.")
        found, known = values.columns[name], self.rows.types[name].labels
        if isinstance(found, pd.Categorical) and (unseen := set(found).difference(known)):
            raise BayesfoundError(
                f"{argument} gives {name} the level {listing(sorted(unseen))}, which the model "
                f"has not seen. The known levels are {listing(known, 20)}."
            )
        return found

    def extent(self, name: str, points: Table) -> Array:
        """Return values that show a column's range: the rows', or else the points'."""
        return (points if isinstance(self.rows, Withheld) else self.rows).keys(name)

    def line(self, name: str, count: int) -> Values:
        """Return a factor's levels, or else even steps; with a `count` of 3 or 1, quartiles."""
        is_absent = isinstance(self.rows, Withheld) or name not in self.rows.columns
        if is_absent and (labels := self.rows.types[name].labels):
            return pd.Categorical(labels, labels)
        if name not in self.rows.columns:
            raise BayesfoundError(f"The data has no column {name!r}. Add it, or give its values.")
        values = self.rows.columns[name]
        if isinstance(values, pd.Categorical):
            return values.unique().sort_values()
        low, high = values.min(), values.max()
        if self.is_discrete(name) or ((values == low) | (values == high)).all():
            return np.unique(values)
        if count > 3:
            return np.linspace(low, high, count)
        shares = np.arange(1, count + 1) / (count + 1)
        counts = read_weights(self.freq_weights, self.rows)
        return np.unique(np.quantile(values, shares, method="inverted_cdf", weights=counts))


class Slope(NamedTuple):
    """Differences in a column, with steps that suit the values that it was seen to have."""

    name: str
    low: float
    high: float
    spread: float  # The interquartile range.

    @classmethod
    def of(cls, name: str, seen: Array) -> Slope:
        low, first, third, high = np.quantile(seen, [0, 0.25, 0.75, 1])
        return cls(name, low, high, third - first)

    def steps(self, x: Array, order: int) -> tuple[Array, Array]:
        """Return centres near x, and steps that do not lead from inside the range to outside it.

        Steps shrink toward 0, where a log or a root bends fastest.
        """
        low, high = self.low, self.high
        span = (high - low) or max(abs(high), 1.0)
        size = np.clip(np.abs(x), _LEAST_SIZE * (self.spread or span), span)
        # A power of two is added to x without rounding.
        step = np.maximum(
            2 ** np.floor(np.log2(size) - _STEP_BITS[order - 1]), 4 * np.spacing(abs(x))
        )
        is_inside = (x >= low) & (x <= high) & (high > low)
        return np.where(is_inside, np.clip(x, low + step, high - step), x), step

    def around(self, table: Table) -> Array:
        """Return three close values for each row, shape (3, rows)."""
        centre, step = self.steps(table.keys(self.name), 1)
        return centre + np.outer([-1, 0, 1], step)

    def moved(self, table: Table, values: Array) -> Table:
        return replace(table, columns={**table.columns, self.name: values})


@dataclass(frozen=True, eq=False)
class Grid:
    """The effect at each entry of `index` is `weights` @ (its values at `points`)."""

    index: pd.Index
    points: Table
    weights: sparse.csr_array
    is_difference: bool = False
    derivative: int = 0
    slope: Slope | None = None  # If given, each row's slope is averaged in place of its value.

    @classmethod
    def crossing(cls, lines: Mapping[str, Values], types: Mapping[str, ColumnType]) -> Grid:
        """Cross the values of some columns. The last varies fastest."""
        shape = [len(line) for line in lines.values()]
        if (size := math.prod(shape)) > limits.EFFECT_POINTS:
            raise BayesfoundError(
                f"That asks for {size:,} points, and the limit is {limits.EFFECT_POINTS:,}. "
                "Choose fewer with at=."
            )
        places = np.indices(shape).reshape(len(shape), size)
        values = {name: lines[name][own] for name, own in zip(lines, places, strict=True)}
        points = Table(values, types, pd.RangeIndex(size))
        return cls(points.index, points, sparse.eye_array(size, format="csr"))

    @classmethod
    def over(
        cls,
        domain: Domain,
        columns: Sequence[str],
        by: Sequence[str],
        held: Mapping[str, float],
        at: Mapping[str, Any],
    ) -> Grid:
        """Cross the values of some columns. The first varies fastest, and is the last level."""
        lines = {name: domain.read(name, values, "at") for name, values in at.items()}
        fixed = {name: held[name] for name in held if name not in lines and name not in by}
        shown = [name for name in dict.fromkeys([*columns, *by, *lines]) if name not in fixed]
        free = [name for name in shown if name not in lines]
        swept = [name for name in free if name not in by and not domain.is_discrete(name)][:2]
        for name in (name for name in free if name not in swept):
            lines[name] = domain.line(name, 3 if name in by else 1)
        room = limits.EFFECT_POINTS // math.prod(map(len, lines.values()))
        count = min(_ALONG, room) if len(swept) < 2 else min(_ACROSS, math.isqrt(room))
        lines |= {name: domain.line(name, max(count, _FEWEST_POINTS)) for name in swept}
        lines = {name: lines[name] for name in reversed(shown)}
        lines |= {name: np.array([value]) for name, value in fixed.items()}
        grid = cls.crossing(lines, types := domain.rows.types)
        levels = [as_given(grid.points.columns[x], types[x]).rename(x) for x in reversed(shown)]
        return replace(grid, index=pd.MultiIndex.from_arrays(levels) if levels[1:] else levels[0])

    def relative_to(self, reference: Mapping[str, Values], keeps_zeros: bool) -> Grid:
        """Subtract from each point the one that has these values instead."""
        size = len(self.points)
        moved = {name: value[np.zeros(size, int)] for name, value in reference.items()}
        is_same = np.all(
            [np.asarray(self.points.columns[n]) == np.asarray(v) for n, v in moved.items()], axis=0
        )
        kept = np.flatnonzero(keeps_zeros | ~is_same | is_same.all())
        others = replace(self.points, columns={**self.points.columns, **moved})
        weights = sparse.diags_array(1.0 * ~is_same).tocsr()[kept]
        both = sparse.hstack([weights, -weights], format="csr")
        return Grid(self.index[kept], _joined(self.points, others), both, True)._distinct()

    def differentiated(self, name: str, order: int, seen: Array) -> Grid:
        """Take the derivative of the parabola through three close points, within `seen`'s range."""
        x, slope = np.asarray(self.points.columns[name]), Slope.of(name, seen)
        centre, step = slope.steps(x, order)
        bend = np.array([[1], [-2], [1]]) / step**2
        stencil = (
            bend if order == 2 else np.array([[-0.5], [0], [0.5]]) / step + (x - centre) * bend
        )
        sides = [slope.moved(self.points, centre + side * step) for side in (-1, 0, 1)]
        weights = self.weights @ sparse.hstack([sparse.diags_array(own) for own in stencil])
        return Grid(self.index, _joined(*sides), weights.tocsr(), True, order)

    def _distinct(self) -> Grid:
        points, homes = self.points.distinct(self.points.columns)
        gather = sparse.csr_array((np.ones(len(homes)), (np.arange(len(homes)), homes)))
        return replace(self, points=points, weights=self.weights @ gather)


def crossed(points: Table, rows: Table) -> Table:
    """Return all the rows for each point in turn, with the point's values put in."""
    outer, inner = np.divmod(np.arange(len(points) * len(rows)), len(rows))
    own = rows.take(inner)
    # An error about these rows concerns the point, and not the row's own value.
    return Table({**own.columns, **points.take(outer).columns}, own.types, pd.Index(outer))


def distinct_rows(rows: Table, names: Sequence[str]) -> Table:
    """Return each combination of some columns' values once, in order."""

    def found(*parts: Table) -> Table:
        own = [Table({x: each.columns[x] for x in names}, each.types, each.index) for each in parts]
        return (joined(*own) if own[1:] else own[0]).distinct(names)[0]

    table = rows.fold(found, found, names=names)
    order = np.lexsort([table.keys(name) for name in reversed(names)])
    return replace(table.take(order), index=pd.RangeIndex(len(table)))


def _joined(*tables: Table) -> Table:
    return replace(joined(*tables), index=pd.RangeIndex(sum(map(len, tables))))
