"""One axis of a spline: its column, range and knots."""

import math
from dataclasses import dataclass

import numpy as np

from bayesfound.arrays import Array
from bayesfound.data.expressions import Call, Expression, distinct_values, numbers
from bayesfound.data.table import Table
from bayesfound.errors import BayesfoundError, counted, require_integer
from bayesfound.numerics.distinct import without_repeats
from bayesfound.storable import storable

# As a share of the range. Closer knots would lose the slope between them to rounding.
_LEAST_KNOT_GAP = 1e-9


@storable
@dataclass(frozen=True, eq=False)
class Margin:
    """`knots` are values of u = (x − lower) / span, which runs from 0 to 1."""

    x: Expression
    lower: float
    span: float
    cyclic: bool
    knots: Array

    @classmethod
    def learn(
        cls, call: Call, x: Expression, table: Table, k: object, default: int, period: object
    ) -> Margin:
        """Put knots at evenly spaced quantiles of the distinct values."""
        if cyclic := period is not None:
            lower, upper = _period(call, period)
            span = float(upper - lower)
            inside = distinct_values(x, table, lambda values: (values - lower) / span % 1)
            distinct = without_repeats(np.hstack([0.0, inside, 1.0]))
        else:
            values = distinct_values(x, table)
            lower, span = values[0], float(values[-1] - values[0]) or 1.0
            distinct = without_repeats((values - lower) / span)
        knots = _quantile_knots(distinct, _knot_count(call, k, default, len(distinct)))
        if len(knots) < 3:
            raise BayesfoundError(
                f"{call.text} needs 3 distinct values of {x.text}, and the data has {len(knots)}. "
                f"Use {x.text} as a linear term."
            )
        return cls(x, float(lower), span, cyclic, knots)

    @property
    def description(self) -> str:
        return f"{'cyclic' if self.cyclic else 'natural'} cubic spline, {len(self.knots)} knots"

    def inputs(self, table: Table) -> Array:
        return self.to_unit(numbers(self.x, table))

    def to_unit(self, x: Array) -> Array:
        u = (x - self.lower) / self.span
        return u % 1 if self.cyclic else u


def _period(call: Call, period: object) -> tuple[float, float]:
    match period:
        case (int() | float() as lower, int() | float() as upper) if 0 < upper - lower < math.inf:
            return lower, upper
    raise BayesfoundError(
        f"In {call.text}, period must be two increasing numbers that stand for the same point of "
        "the cycle, such as period=(0, 24)."
    )


def _knot_count(call: Call, k: object, default: int, distinct: int) -> int:
    if k == "all":
        return distinct
    if k is None:
        return min(default, distinct)
    count = require_integer(f"In {call.text}, k (unless it is 'all')", k, 3)
    if count > distinct >= 3:
        raise BayesfoundError(
            f"{call.text} asks for {count} knots, but the data has only "
            f"{counted(distinct, 'distinct value')}. Lower k, or leave it out."
        )
    return min(count, distinct)


def _quantile_knots(distinct: Array, count: int) -> Array:
    """Return evenly spaced quantiles of sorted values."""
    position = np.linspace(0, len(distinct) - 1, count)
    below = position.astype(int)
    above = np.minimum(below + 1, len(distinct) - 1)
    knots = distinct[below] + (position - below) * (distinct[above] - distinct[below])
    knots = knots[np.append(True, np.diff(knots) > _LEAST_KNOT_GAP)]
    knots[-1] = distinct[-1]
    return knots
