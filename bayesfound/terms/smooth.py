"""``s(x)``: a cubic spline whose roughness, J = ∫ f''² dx, is penalised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, Column, Expression, columns_in, constant, numbers
from bayesfound.formula.functions import ELEMENTWISE, LEARNED
from bayesfound.formula.parser import GROUP, Product
from bayesfound.linalg.splines import SplineBasis, cardinal_basis, roughness_basis
from bayesfound.terms.base import (
    Block,
    Penalty,
    Term,
    Training,
    check_lam,
    label_of,
    options,
    orthogonalising,
)
from bayesfound.terms.encoding import Levels, is_boolean, is_categorical
from bayesfound.terms.margin import Margin

DEFAULT_KNOTS = 40
DEFAULT_KNOTS_AMONG_MANY = 20
_MANY_SMOOTHS = 5


@record("term/s", "label variables margin by lam basis is_difference")
@dataclass(frozen=True, eq=False)
class Smooth(Term):
    """A natural or cyclic cubic spline in the margin's u, which runs from 0 to 1.

    The columns of each curve are 1, then u unless it is cyclic, then k − 2 curved ones. If it
    `is_difference`, the first level has no curve, and the others' are relative to that level.
    """

    label: str
    variables: tuple[str, ...]
    margin: Margin
    by: Expression | Levels | None
    lam: float | None
    basis: SplineBasis
    is_difference: bool = False

    @property
    def knots(self) -> Array:
        return self.margin.lower + self.margin.span * self.margin.knots

    @property
    def spline_margins(self) -> Sequence[Margin]:
        return (self.margin,)

    @property
    def width(self) -> int:
        return self.basis.values.shape[1] * max(1, self.basis.levels)

    @property
    def description(self) -> str:
        shape = self.margin.description
        if not self.basis.levels:
            return shape
        return (
            f"{shape}, for each of {self.basis.levels} levels"
            + " but the first" * self.is_difference
        )

    def inputs(self, table: Table) -> Array:
        inputs = np.ones((2, len(table)))
        inputs[0] = self.margin.inputs(table)
        if self.by is not None:
            by = self.by
            inputs[1] = by.codes(table) if isinstance(by, Levels) else numbers(by, table)
        return inputs.T

    def columns(self, inputs: Array) -> Array:
        return self.basis(inputs)

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        if not isinstance(self.by, Levels):
            return self._curve_blocks(self.label, root, 0, offers_constant=True)
        size = self.basis.values.shape[1]
        return [
            block
            for i, level in enumerate(self.by.values)
            if i or not self.is_difference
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
        penalty = Penalty(label, self.lam, is_plain=self.margin.weights is None)
        return [Block(label, straight), Block(label, curved, (penalty,))]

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
        by = Levels.learn(by, table) if _has_levels(by, table) else by
    levels = len(by.values) if isinstance(by, Levels) else 0

    many = sum(map(_is_smooth, training.factors)) > _MANY_SMOOTHS
    default = DEFAULT_KNOTS_AMONG_MANY if many else DEFAULT_KNOTS
    lam = check_lam(call, given["lam"])
    may_adapt = lam is None and not training.is_flat(call)
    margin = Margin.learn(call, x, training, given["k"], default, given["period"], may_adapt)
    knots, cyclic = margin.knots, margin.cyclic
    limits.check_columns(len(knots) * max(1, levels), call.text, "Give a smaller k.")

    at_knots, curvatures = (
        cardinal_basis(knots, cyclic)
        if lam == 0
        else roughness_basis(knots, cyclic, margin.weights)
    )
    straight = np.vander(knots, 1 if cyclic else 2, increasing=True)
    basis = SplineBasis(
        knots, np.hstack([straight, at_knots]), np.hstack([0 * straight, curvatures]), levels
    )
    is_difference = levels > 1 and _is_ordered(given["by"], table) and _has_common(call, training)
    return Smooth(label, columns_in(call), margin, by, lam, basis, is_difference)


def missing_main_effects(
    products: Sequence[Product], intercept: bool, training: Training
) -> list[Product]:
    """Return the factor of each ``by=`` whose levels' means no term of the formula carries.

    Each level's curve is centred, so without it they would all share one mean.
    """
    table, missing = training.table, dict[frozenset[str], Product]()
    for call in (product[0] for product in products if _is_smooth(product[0])):
        by = call.keywords.get("by") if isinstance(call, Call) else None
        if by and (names := frozenset(columns_in(by))) and _has_levels(training.freeze(by), table):
            if not intercept and is_boolean(training.freeze(by), table):  # It would be one column.
                by = Call(f"C({by.text})", "C", (by,))
            missing.setdefault(names, (by,))
    related = (each for each in products if any(x <= set(columns_in(*each)) for x in missing))
    carried = [_with_means(product, training) for product in related]
    return [by for names, by in missing.items() if not any(names <= own for own in carried)]


def _with_means(product: Product, training: Training) -> set[str]:
    """Return the columns to each of whose levels this term gives a mean."""
    match product:
        case (Call(function="offset" | "s" | "te" | "ti" | "ar1"),):
            return set()
        case (Call() as call,) if call.function == GROUP:
            has_intercept = constant(call.keywords["intercept"], call.text)
            return set(columns_in(*call.arguments)) if has_intercept else set()
        case (Call() as call,) if call.function not in ("C", *ELEMENTWISE, *LEARNED, "I"):
            return set(columns_in(call))  # Shrunken columns and kernels keep every level.
        case (Column(name) as column,):  # A line through two values gives each its mean.
            table = training.table
            if _has_levels(column, table) or len(Levels.found_in(column, table).values) == 2:
                return {name}
    has_levels = all(_has_levels(training.freeze(each), training.table) for each in product)
    return set(columns_in(*product)) if has_levels else set()


def _is_smooth(factor: Expression) -> bool:
    return isinstance(factor, Call) and factor.function == "s"


def _has_levels(expression: Expression, table: Table) -> bool:
    return is_categorical(expression, table) or is_boolean(expression, table)


def _is_ordered(by: Expression, table: Table) -> bool:
    return is_categorical(by, table) and all(table.types[x].is_ordered for x in columns_in(by))


def _has_common(call: Call, training: Training) -> bool:
    """Whether the formula also has a smooth of this column for all the rows."""
    others = (each for each in training.factors if isinstance(each, Call) and _is_smooth(each))
    return any("by" not in each.keywords and label_of(each) == label_of(call) for each in others)
