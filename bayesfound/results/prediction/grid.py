"""The points at which an effect is wanted, and the differences that are taken among them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.selection import read_weights
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table, Values, Withheld, as_given, joined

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


@dataclass(frozen=True, eq=False)
class Grid:
    """The effect at each entry of `index` is `weights` @ (its values at `points`)."""

    index: pd.Index
    points: Table
    weights: sparse.csr_array
    is_difference: bool = False
    derivative: int = 0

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
        shown.reverse()
        shape = [len(lines[name]) for name in shown]
        if (size := math.prod(shape)) > limits.EFFECT_POINTS:
            raise BayesfoundError(
                f"That effect has {size:,} points, and the limit is {limits.EFFECT_POINTS:,}. "
                "Choose fewer with at=."
            )
        places = np.unravel_index(np.arange(size), shape)
        values = {name: lines[name][own] for name, own in zip(shown, places, strict=True)}
        types = domain.rows.types
        levels = [as_given(values[name], types[name]).rename(name) for name in shown]
        values |= {name: np.full(size, value) for name, value in fixed.items()}
        index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
        points = Table(values, types, pd.RangeIndex(size))
        return cls(index, points, sparse.eye_array(size, format="csr"))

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
        """Take the derivative of the parabola through three close points, within `seen`'s range.

        Steps shrink toward 0, where a log or a root bends fastest.
        """
        x, (low, first, third, high) = (
            np.asarray(self.points.columns[name]),
            np.quantile(seen, [0, 0.25, 0.75, 1]),
        )
        span = (high - low) or max(abs(high), 1.0)
        size = np.clip(np.abs(x), _LEAST_SIZE * ((third - first) or span), span)
        # A power of two is added to x without rounding.
        step = np.maximum(
            2 ** np.floor(np.log2(size) - _STEP_BITS[order - 1]), 4 * np.spacing(abs(x))
        )
        is_inside = (x >= low) & (x <= high) & (high > low)
        centre = np.where(is_inside, np.clip(x, low + step, high - step), x)
        bend = np.array([[1], [-2], [1]]) / step**2
        stencil = (
            bend if order == 2 else np.array([[-0.5], [0], [0.5]]) / step + (x - centre) * bend
        )
        sides = [
            replace(self.points, columns={**self.points.columns, name: centre + side * step})
            for side in (-1, 0, 1)
        ]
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


def _joined(*tables: Table) -> Table:
    return replace(joined(*tables), index=pd.RangeIndex(sum(map(len, tables))))
