"""``s(x)``: a cubic spline whose roughness, J = ∫ f''² dx, is penalised."""

import math
from dataclasses import dataclass

import numpy as np

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.data.expressions import Call, Expression, columns_in, numbers
from bayesfound.data.table import Table
from bayesfound.errors import BayesfoundError, counted, require_integer, warn
from bayesfound.numerics.splines import SplineBasis, cardinal_basis, roughness_basis
from bayesfound.terms.base import Block, Sweep, Training, axis_values, check_lam, grid, options
from bayesfound.terms.encoding import Levels, is_boolean, is_categorical

DEFAULT_KNOTS = 40
DEFAULT_KNOTS_AMONG_MANY = 20
_MANY_SMOOTHS = 5
# As a share of the range. Closer knots would lose the slope between them to rounding.
_LEAST_KNOT_GAP = 1e-9


@dataclass(frozen=True, eq=False)
class Smooth:
    """A natural or cyclic cubic spline in u = (x − lower) / span, which runs from 0 to 1.

    The columns of each curve are 1, then u unless it is cyclic, then k − 2 curved ones.
    """

    label: str
    variables: tuple[str, ...]
    x: Expression
    by: Expression | Levels | None
    lower: float
    span: float
    cyclic: bool
    lam: float | None
    basis: SplineBasis
    names: tuple[str, ...] = ()

    @property
    def knots(self) -> Array:
        return self.lower + self.span * self.basis.knots

    @property
    def width(self) -> int:
        return self.basis.values.shape[1] * max(1, self.basis.levels)

    @property
    def description(self) -> str:
        shape = f"{'cyclic' if self.cyclic else 'natural'} cubic spline, {len(self.knots)} knots"
        return f"{shape}, for each of {self.basis.levels} levels" if self.basis.levels else shape

    def inputs(self, table: Table) -> Array:
        inputs = np.ones((2, len(table)))
        inputs[0] = _to_unit(numbers(self.x, table), self.lower, self.span, self.cyclic)
        if self.by is not None:
            by = self.by
            inputs[1] = by.codes(table) if isinstance(by, Levels) else numbers(by, table)
        return inputs.T

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        if not isinstance(self.by, Levels):
            return self._curve_blocks(self.label, root, 0, offers_constant=True)
        size = self.basis.values.shape[1]
        return [
            block
            for i, level in enumerate(self.by.values)
            for block in self._curve_blocks(f"{self.label}[{level}]", root, i * size, False)
        ]

    def _curve_blocks(
        self, label: str, root: Array, start: int, offers_constant: bool
    ) -> list[Block]:
        """Make each column orthogonal, over the data, to the unpenalised ones before it.

        That leaves J as it is, centres the curve, and lets τ measure curvature alone.
        """
        size, unpenalised = self.basis.values.shape[1], 1 if self.cyclic else 2
        own = root[:, start : start + size]
        transform = np.eye(size)
        columns = own.copy()
        for j in range(unpenalised):
            # In a level with one value of x, what is left of u is rounding error.
            if np.linalg.norm(columns[:, j]) > 1e-12 * np.linalg.norm(own[:, j]):
                overlap = columns[:, j] @ columns[:, j + 1 :] / (columns[:, j] @ columns[:, j])
                transform[:, j + 1 :] -= np.outer(transform[:, j], overlap)
                columns[:, j + 1 :] -= np.outer(columns[:, j], overlap)
        embedded = np.zeros((self.width, size))
        embedded[start : start + size] = transform
        # J in x is J in u over span³. With lam=0 the size of the columns is arbitrary.
        curved = embedded[:, unpenalised:] * (self.span**1.5 if self.lam != 0 else 1)
        straight = embedded[:, int(not offers_constant) : unpenalised]
        return [Block(label, straight), Block(label, curved, True, self.lam)]

    def sweep(self, table: Table) -> Sweep:
        if isinstance(self.by, Levels):
            u, codes = self.inputs(table).T
            seen = [u[codes == level] for level in range(self.basis.levels)]
            ranges = [(0, 1) if self.cyclic else (part.min(), part.max()) for part in seen]
            u = np.concatenate([grid(*ends) for ends in ranges])
            by = np.repeat(np.arange(len(seen)), len(u) // len(seen))
            groups = self.by.values.astype(str).to_numpy()[by]
        else:
            u, groups = grid(0, 1), None
            by = np.ones_like(u, int)
        x = axis_values(self.lower + self.span * u, self.x.text, table)
        return Sweep(self.x.text, x, np.column_stack([u, by]), groups)


def learn_smooth(call: Call, training: Training) -> Smooth:
    given = options(call, {"k": None, "lam": None, "period": None, "by": None}, symbolic=("by",))
    if len(call.arguments) != 1 or not columns_in(call.arguments[0]):
        raise BayesfoundError(
            f"{call.text} must have one column, then named options, as in s(x, k=10)."
        )
    table, x = training.table, training.freeze(call.arguments[0])
    label, by = f"s({x.text})", given["by"]
    if by is not None:
        label, by = f"{label}:{by.text}", training.freeze(by)
        if is_categorical(by, table) or is_boolean(by, table):
            by = Levels.learn(by, table)
            _check_main_effect(call, by.expression, training)
    levels = len(by.values) if isinstance(by, Levels) else 0

    values, cyclic = numbers(x, table), given["period"] is not None
    lower, upper = _period(call, given["period"]) if cyclic else (values.min(), values.max())
    span = float(upper - lower) or 1.0
    distinct = _to_unit(values, lower, span, cyclic)
    distinct = np.append(distinct, [0.0, 1.0]) if cyclic else distinct
    distinct.sort()
    distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
    count = _knot_count(call, given["k"], len(distinct), training)
    limits.check_columns(count * max(1, levels), call.text, "Give a smaller k.")
    knots = _quantile_knots(distinct, count)
    if len(knots) < 3:
        raise BayesfoundError(
            f"{call.text} needs 3 distinct values of {x.text}, and the data has {len(knots)}. "
            f"Use {x.text} as a linear term."
        )

    lam = check_lam(call, given["lam"])
    at_knots, curvatures = (cardinal_basis if lam == 0 else roughness_basis)(knots, cyclic)
    straight = np.vander(knots, 1 if cyclic else 2, increasing=True)
    basis = SplineBasis(
        knots, np.hstack([straight, at_knots]), np.hstack([0 * straight, curvatures]), levels
    )
    return Smooth(label, columns_in(call), x, by, float(lower), span, cyclic, lam, basis)


def _is_smooth(factor: Expression) -> bool:
    return isinstance(factor, Call) and factor.function == "s"


def _check_main_effect(call: Call, by: Expression, training: Training) -> None:
    elsewhere = columns_in(*(factor for factor in training.factors if not _is_smooth(factor)))
    if not set(columns_in(by)).issubset(elsewhere):
        warn(
            f"Each curve of {call.text} is centred, so the model gives every level the same mean. "
            f"Add '+ {by.text}' to let the levels differ."
        )


def _to_unit(x: Array, lower: float, span: float, cyclic: bool) -> Array:
    u = (x - lower) / span
    return u % 1 if cyclic else u


def _period(call: Call, period: object) -> tuple[float, float]:
    match period:
        case (int() | float() as lower, int() | float() as upper) if 0 < upper - lower < math.inf:
            return lower, upper
    raise BayesfoundError(
        f"In {call.text}, period must be two increasing numbers that stand for the same point of "
        "the cycle, such as period=(0, 24)."
    )


def _knot_count(call: Call, k: object, distinct: int, training: Training) -> int:
    if k == "all":
        return distinct
    if k is None:
        many = sum(map(_is_smooth, training.factors)) > _MANY_SMOOTHS
        return min(DEFAULT_KNOTS_AMONG_MANY if many else DEFAULT_KNOTS, distinct)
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
