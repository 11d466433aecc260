"""One axis of a spline: its column, range and knots."""

import math
from dataclasses import dataclass

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted, require_integer
from bayesfound.base.records import record
from bayesfound.data.distinct import without_repeats
from bayesfound.data.selection import read_weights
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, Expression, columns_in, distinct_values, numbers
from bayesfound.terms.base import Training
from bayesfound.terms.tails import Asinh, evening_scale

# As a share of the range. Closer knots would lose the slope between them to rounding.
_LEAST_KNOT_GAP = 1e-9
_MOST_COUNTED = 2**14  # So many distinct values show a column's shape without their ties.


@record("margin", "x lower span cyclic knots weights")
@dataclass(frozen=True, eq=False)
class Margin:
    """`knots` are values of u = (x − lower) / span, which runs from 0 to 1.

    On a long-tailed column, `weights` has the penalty's weight between each pair of knots.
    """

    x: Expression
    lower: float
    span: float
    cyclic: bool
    knots: Array
    weights: Array | None = None

    @classmethod
    def learn(
        cls,
        call: Call,
        x: Expression,
        training: Training,
        k: object,
        default: int,
        period: object,
        may_adapt: bool,
    ) -> Margin:
        """Put knots at evenly spaced quantiles of the distinct values.

        A long tail would get too few of them, and one weight for all of f''² would leave the bulk
        of the rows a straight line. If it `may_adapt`, the penalty is ∫(h²f'')² dt instead, where
        t is the scale on which the column is even, and h = dx/dt.
        """
        table, scale = training.table, None
        if cyclic := period is not None:
            lower, upper = _period(call, period)
            span = float(upper - lower)
            inside = distinct_values(x, table, lambda values: (values - lower) / span % 1)
            distinct = without_repeats(np.hstack([0.0, inside, 1.0]))
        else:
            values = distinct_values(x, table)
            lower, span = values[0], float(values[-1] - values[0]) or 1.0
            distinct = without_repeats((values - lower) / span)
            if may_adapt:
                scale = evening_scale(distinct, _counts(x, training, lower + span * distinct))
        count = _knot_count(call, k, default, len(distinct))
        knots = _quantile_knots(distinct, count, scale if count < len(distinct) else None)
        if len(knots) < 3:
            raise BayesfoundError(
                f"{call.text} needs 3 distinct values of {x.text}, and the data has {len(knots)}. "
                f"Use {x.text} as a linear term."
            )
        weights = scale and (np.diff(knots) / np.diff(scale(knots))) ** 3
        return cls(x, float(lower), span, cyclic, knots, weights)

    @property
    def description(self) -> str:
        spline = f"{'cyclic' if self.cyclic else 'natural'} cubic spline, {len(self.knots)} knots"
        return spline + ", penalty weighted for a long tail" * (self.weights is not None)

    def inputs(self, table: Table) -> Array:
        return self.to_unit(numbers(self.x, table))

    def to_unit(self, x: Array) -> Array:
        u = (x - self.lower) / self.span
        return u % 1 if self.cyclic else u


def _counts(x: Expression, training: Training, distinct: Array) -> Array:
    """Return how many observations are nearest to each sorted value."""
    weights = training.freq_weights
    if len(distinct) > _MOST_COUNTED or (len(distinct) == len(training.table) and not weights):
        return np.ones(len(distinct))
    edges = (distinct[1:] + distinct[:-1]) / 2

    def count(part: Table) -> Array:
        nearest = np.searchsorted(edges, numbers(x, part))
        return np.bincount(nearest, read_weights(weights, part), len(distinct))

    return training.table.fold(count, names=[*columns_in(x), *filter(None, [weights])])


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


def _quantile_knots(distinct: Array, count: int, scale: Asinh | None) -> Array:
    """Return evenly spaced quantiles of sorted values, moved halfway to even steps on `scale`."""
    position = np.linspace(0, len(distinct) - 1, count)
    below = position.astype(int)
    above = np.minimum(below + 1, len(distinct) - 1)
    knots = distinct[below] + (position - below) * (distinct[above] - distinct[below])
    if scale:
        even = np.linspace(scale(distinct[0]), scale(distinct[-1]), count)
        knots[1:-1] = scale.inverse((scale(knots) + even) / 2)[1:-1]
    knots = knots[np.append(True, np.diff(knots) > _LEAST_KNOT_GAP)]
    knots[-1] = distinct[-1]
    return knots
