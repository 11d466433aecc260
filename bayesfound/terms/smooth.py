"""``s(x)``: a cubic spline whose roughness, J = ∫ f''² dx, is penalised."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.data.expressions import Call, Column, Expression, columns_in, numbers
from bayesfound.data.table import Table
from bayesfound.errors import BayesfoundError, warn
from bayesfound.numerics.splines import SplineBasis, cardinal_basis, roughness_basis
from bayesfound.storable import storable
from bayesfound.terms.base import (
    Block,
    Penalty,
    Training,
    check_lam,
    options,
    orthogonalising,
)
from bayesfound.terms.encoding import Levels, is_boolean, is_categorical
from bayesfound.terms.margin import Margin

DEFAULT_KNOTS = 40
DEFAULT_KNOTS_AMONG_MANY = 20
_MANY_SMOOTHS = 5


@storable
@dataclass(frozen=True, eq=False)
class Smooth:
    """A natural or cyclic cubic spline in the margin's u, which runs from 0 to 1.

    The columns of each curve are 1, then u unless it is cyclic, then k − 2 curved ones.
    """

    label: str
    variables: tuple[str, ...]
    margin: Margin
    by: Expression | Levels | None
    lam: float | None
    basis: SplineBasis

    names: ClassVar[tuple[str, ...]] = ()

    @property
    def knots(self) -> Array:
        return self.margin.lower + self.margin.span * self.margin.knots

    @property
    def width(self) -> int:
        return self.basis.values.shape[1] * max(1, self.basis.levels)

    @property
    def description(self) -> str:
        shape = self.margin.description
        return f"{shape}, for each of {self.basis.levels} levels" if self.basis.levels else shape

    def inputs(self, table: Table) -> Array:
        inputs = np.ones((2, len(table)))
        inputs[0] = self.margin.inputs(table)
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
        size, unpenalised = self.basis.values.shape[1], 1 if self.margin.cyclic else 2
        embedded = np.zeros((self.width, size))
        embedded[start : start + size] = orthogonalising(root[:, start : start + size], unpenalised)
        # J in x is J in u over span³. With lam=0 the size of the columns is arbitrary.
        curved = embedded[:, unpenalised:] * (self.margin.span**1.5 if self.lam != 0 else 1)
        straight = embedded[:, int(not offers_constant) : unpenalised]
        return [Block(label, straight), Block(label, curved, (Penalty(label, self.lam),))]

    @property
    def held(self) -> Mapping[str, float]:
        is_multiplier = isinstance(self.by, Column) and self.by.text not in columns_in(
            self.margin.x
        )
        return {self.by.text: 1.0} if isinstance(self.by, Column) and is_multiplier else {}


def learn_smooth(call: Call, training: Training) -> Smooth:
    if "bs" in call.keywords:
        raise BayesfoundError(
            f"{call.text} has no option 'bs': s() is always a cubic spline. Leave it out; for a "
            "cycle give period=(lo, hi), and for random effects write (1|g)."
        )
    given = options(call, {"k": None, "lam": None, "period": None, "by": None}, symbolic=("by",))
    if len(call.arguments) != 1 or not columns_in(call.arguments[0]):
        raise BayesfoundError(
            f"{call.text} must have one column, then named options, as in s(x, k=10). "
            "For a surface use te(x, z), and for groups (1|g)."
        )
    table, x = training.table, training.freeze(call.arguments[0])
    label, by = f"s({x.text})", given["by"]
    if by is not None:
        label, by = f"{label}:{by.text}", training.freeze(by)
        if is_categorical(by, table) or is_boolean(by, table):
            by = Levels.learn(by, table)
            _check_main_effect(call, by.expression, training)
    levels = len(by.values) if isinstance(by, Levels) else 0

    many = sum(map(_is_smooth, training.factors)) > _MANY_SMOOTHS
    default = DEFAULT_KNOTS_AMONG_MANY if many else DEFAULT_KNOTS
    margin = Margin.learn(call, x, table, given["k"], default, given["period"])
    knots, cyclic = margin.knots, margin.cyclic
    limits.check_columns(len(knots) * max(1, levels), call.text, "Give a smaller k.")

    lam = check_lam(call, given["lam"])
    at_knots, curvatures = (cardinal_basis if lam == 0 else roughness_basis)(knots, cyclic)
    straight = np.vander(knots, 1 if cyclic else 2, increasing=True)
    basis = SplineBasis(
        knots, np.hstack([straight, at_knots]), np.hstack([0 * straight, curvatures]), levels
    )
    return Smooth(label, columns_in(call), margin, by, lam, basis)


def _is_smooth(factor: Expression) -> bool:
    return isinstance(factor, Call) and factor.function == "s"


def _check_main_effect(call: Call, by: Expression, training: Training) -> None:
    elsewhere = columns_in(*(factor for factor in training.factors if not _is_smooth(factor)))
    if not set(columns_in(by)).issubset(elsewhere):
        warn(
            f"Each curve of {call.text} is centred, so the model gives every level the same mean. "
            f"Add '+ {by.text}' to let the levels differ."
        )
