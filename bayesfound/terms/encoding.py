"""One factor of a formula as columns: its numbers, or a coding of its levels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.records import record
from bayesfound.data.labels import refuse_near_misses
from bayesfound.data.table import ColumnType, Table, as_given, level_text, whole
from bayesfound.formula.expressions import (
    Call,
    Column,
    Expression,
    columns_in,
    constant,
    evaluate,
    number_columns,
)
from bayesfound.formula.functions import CONTRASTS
from bayesfound.terms.base import Training

_FEWEST_ROWS_OF_AN_IDENTIFIER = 50
_SAME_LEVEL = 1e-15  # A relative gap that is rounding error.
_BLOCK_ROWS = 2**20


@record("levels", "expression values")
@dataclass(frozen=True, eq=False)
class Levels:
    """The levels that a categorical expression took in training, in order."""

    expression: Expression
    values: pd.Index

    @classmethod
    def found_in(cls, expression: Expression, table: Table) -> Levels:
        observed = evaluate(expression, table.take(slice(1)))

        def keys(part: Table) -> Array:
            own = evaluate(expression, part)
            is_text = isinstance(own, pd.Categorical)
            return own.codes if is_text else number_columns(expression, part).ravel()

        found = sorted_levels(keys, table, expression)
        if isinstance(observed, pd.Categorical):
            return cls(expression, observed.categories[found[found >= 0]])
        return cls(expression, pd.Index(found).astype(_level_type(expression, table, observed)))

    @classmethod
    def learn(cls, expression: Expression, table: Table) -> Levels:
        """Return the levels, which must be few enough to have a column each."""
        name, values = expression.text, cls.found_in(expression, table).values
        remedy = (
            f"If it identifies rows, leave it out; if it holds numbers, convert it; if it names "
            f"groups, write (1|{name})."
        )
        limits.check_columns(len(values), f"The factor {name}", remedy)
        if len(values) == len(table) >= _FEWEST_ROWS_OF_AN_IDENTIFIER:
            raise BayesfoundError(f"The factor {name} has another level in every row. {remedy}")
        return cls(expression, values)

    def positions(self, table: Table) -> Array:
        """Return each row's position among the levels, or −1."""
        observed = self.observed(table)
        if isinstance(observed, pd.Categorical):
            return self.spelled.get_indexer(observed.categories)[observed.codes]
        known = self.values.astype(float)
        places = known.get_indexer(observed)
        if (is_new := places < 0).any():
            places[is_new] = _but_for_rounding(known.to_numpy(), observed[is_new])
        return places

    def labels(self, table: Table) -> pd.Index:
        """Return the levels as the user had them: a date is not its count of days."""
        own = _column_type(self.expression, table)
        return as_given(self.values.to_numpy(), own) if own and own.kind == "date" else self.values

    @property
    def spelled(self) -> pd.Index:
        """The levels as text, as a word among numbered groups makes them all."""
        is_text = self.values.dtype.kind == "O"
        return self.values if is_text else pd.Index(list(map(level_text, self.values)))

    def observed(self, table: Table) -> Any:
        observed = evaluate(self.expression, table)
        is_text = isinstance(observed, pd.Categorical)
        return observed if is_text else number_columns(self.expression, table)[:, 0]

    def codes(self, table: Table) -> Array:
        """Return each row's position among the levels, which must be known."""
        codes = self.positions(table)
        if (codes < 0).any():
            unseen = [*map(level_text, pd.unique(self.observed(table)[codes < 0]))]
            raise BayesfoundError(
                f"{self.expression.text} has the level {listing(unseen)}, "
                f"which the model has not seen. The known levels are {listing(self.values, 20)}. "
                "Correct those rows, or refit with data that includes the level."
            )
        return codes

    def require_clear(self, table: Table) -> None:
        """Refuse a new label that could as well be a known one, typed another way."""
        given, known = table.columns.get(name := self.expression.text), self.spelled
        if isinstance(given, pd.Categorical) and len(new := given.categories.difference(known)):
            refuse_near_misses(name, new.tolist(), known.tolist())


@record("encoding", "expression names levels coding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns of one factor. `coding` has a row for each level."""

    expression: Expression
    names: tuple[str, ...]
    levels: Levels | None = None
    coding: Array | None = None

    def __call__(self, table: Table) -> Array:
        if self.levels is None or self.coding is None:
            return number_columns(self.expression, table)
        return self.coding[self.levels.codes(table)]


def _but_for_rounding(known: Array, values: Array) -> Array:
    """Return the place of the level that each value is, as 0.1 + 0.2 or a float32 is 0.3."""
    order = np.argsort(known)
    ranked = known[order]
    places = np.searchsorted((ranked[1:] + ranked[:-1]) / 2, values)
    nearest = ranked[places]
    with np.errstate(over="ignore"):
        is_short = (nearest == values.astype(np.float32)) | (values == nearest.astype(np.float32))
    is_close = is_short | (abs(values - nearest) <= _SAME_LEVEL * abs(nearest))
    is_close |= (abs(nearest) <= 1) & (whole(values) == nearest) & (ranked % 1 == 0).all()
    are_ids = (values % 1 == 0) & (nearest % 1 == 0)
    return np.where(is_close & ~are_ids, order[places], -1)


def sorted_levels(keys: Callable[[Table], Array], table: Table, *named: Expression) -> Array:
    """Return every distinct key in the rows, which are read from some expressions' columns."""

    def merge(left: Array, right: Array) -> Array:
        if len(both := np.union1d(left, right)) > limits.LEVELS:
            raise BayesfoundError(
                f"{':'.join(each.text for each in named)} has more than {limits.LEVELS:,} levels. "
                "Merge them, or use it as a number."
            )
        return both

    return table.fold(
        lambda part: np.sort(pd.unique(keys(part))),
        merge,
        names=columns_in(*named),
        size=_BLOCK_ROWS,
    )


def side_by_side(encodings: Iterable[Encoding], table: Table) -> Array:
    """Return all their columns, stacked a column at a time, which is the quick way."""
    return np.vstack([encoding(table).T for encoding in encodings]).T


def is_categorical(expression: Expression, table: Table) -> bool:
    if isinstance(expression, Call):
        if expression.function == "I":
            return is_categorical(expression.arguments[0], table)
        return expression.function == "C"
    own = _column_type(expression, table)
    return own is not None and own.kind == "label" and not own.is_measure


def is_boolean(expression: Expression, table: Table) -> bool:
    observed = evaluate(expression, table.take(slice(1)))
    return _level_type(expression, table, observed) is bool


class Encoder:
    """Learns factors' columns. Their number is known before any coding matrix is made."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._learned: dict[str, Expression | Levels] = {}

    def least_width(self, factor: Expression, drop_level: bool) -> int:
        learned = self._learn(factor)
        return len(learned.values) - drop_level if isinstance(learned, Levels) else 1

    def __call__(self, factor: Expression, drop_level: bool) -> Encoding:
        """Return a factor's columns, named as formulaic names them."""
        if isinstance(learned := self._learn(factor), Levels):
            return _encode_levels(learned, drop_level, self._training.table)
        return _encode_numbers(learned, self._training.table)

    def side_by_side(self, factors: Sequence[Expression], owner: str) -> tuple[Encoding, ...]:
        """Return the columns of several. No level is singled out as a baseline."""
        levelled = (each for each in factors if is_categorical(each, self._training.table))
        width = sum(self.least_width(factor, drop_level=False) for factor in levelled)
        limits.check_columns(width, owner, "Use fewer factors, or merge levels.")
        return tuple(self(factor, drop_level=False) for factor in factors)

    def _learn(self, factor: Expression) -> Expression | Levels:
        if factor.text not in self._learned:
            if not columns_in(factor):
                raise BayesfoundError(f"The term {factor.text} uses no column. Remove it.")
            frozen, table = self._training.freeze(factor), self._training.table
            has_levels = is_categorical(frozen, table)
            self._learned[factor.text] = Levels.learn(frozen, table) if has_levels else frozen
        return self._learned[factor.text]


def _encode_numbers(expression: Expression, table: Table) -> Encoding:
    if isinstance(expression, Column):
        return Encoding(expression, (expression.text,))
    sample = evaluate(expression, table.take(slice(1)))
    if np.ndim(sample) < 2:
        return Encoding(expression, (expression.text,))
    width = sample.shape[1]
    from_zero = isinstance(expression, Call) and (
        expression.function == "frozen powers"
        or getattr(expression.keywords.get("include_intercept"), "value", False)
    )
    return Encoding(
        expression, tuple(f"{expression.text}[{i + (not from_zero)}]" for i in range(width))
    )


def encode_arguments(call: Call, training: Training) -> tuple[Encoding, ...]:
    """Encode the columns and patterns that a call lists."""
    if not call.arguments:
        raise BayesfoundError(
            f"{call.text} must list columns or patterns, as in {call.function}(a, b) or "
            f"{call.function}('x*')."
        )
    for part in call.arguments:
        if isinstance(part, Call) and part.function in ("+", "*"):
            raise BayesfoundError(
                f"In {call.text}, separate the columns with commas. For one column that holds "
                f"{part.text}, wrap it in I()."
            )
    factors = [
        factor
        for part in call.arguments
        for factor in (
            part.arguments if isinstance(part, Call) and part.function == "pattern" else [part]
        )
    ]
    return Encoder(training).side_by_side(factors, call.text)


def _column_type(expression: Expression, table: Table) -> ColumnType | None:
    while isinstance(expression, Call) and expression.function in ("C", "I"):
        expression = expression.arguments[0]
    return table.types[expression.text] if isinstance(expression, Column) else None


def _level_type(expression: Expression, table: Table, observed: Any) -> type:
    if own := _column_type(expression, table):
        return {"boolean": bool, "integer": int}.get(own.kind, float)
    return bool if np.asarray(observed).dtype == bool else float


def _encode_levels(levels: Levels, drop_level: bool, table: Table) -> Encoding:
    expression, values = levels.expression, levels.labels(table)
    values = (values.astype(str) if values.dtype.kind == "M" else values).tolist()
    settings: dict[str, Expression] = {}
    if isinstance(expression, Call) and expression.function == "C":
        extra = expression.arguments[1:]
        settings = dict(zip(("contrasts", "levels"), extra, strict=False)) | {**expression.keywords}
        if len(extra) > 2 or not {"contrasts", "levels"}.issuperset(settings):
            raise BayesfoundError(f"{expression.text} takes a column, contrasts and levels only.")
    if "levels" in settings:
        order = _order(values, constant(settings["levels"], expression.text), expression)
        levels, values = Levels(expression, levels.values[order]), [values[i] for i in order]
    scheme = settings.get("contrasts", Call("contr.treatment", "contr.treatment"))
    if not isinstance(scheme, Call) or scheme.function not in CONTRASTS:
        raise BayesfoundError(f"In {expression.text}, contrasts are one of {listing(CONTRASTS)}.")
    arguments = [constant(argument, expression.text) for argument in scheme.arguments]
    keywords = {name: constant(value, expression.text) for name, value in scheme.keywords.items()}
    try:
        contrasts = CONTRASTS[scheme.function](*arguments, **keywords)
        coding = contrasts.get_coding_matrix(values, reduced_rank=drop_level)
    except (TypeError, ValueError) as error:
        raise BayesfoundError(
            f"The contrasts of {expression.text} do not suit its levels, {listing(values)}: {error}"
        ) from error
    spelling = contrasts.get_factor_format(values, reduced_rank=drop_level)
    names = tuple(spelling.format(name=expression.text, field=field) for field in coding.columns)
    return Encoding(expression, names, levels, coding.to_numpy(float))


def _order(seen: list[object], listed: object, expression: Expression) -> list[int]:
    """Return the places of the listed levels, which may be written as numbers or as text."""
    places = {key: i for i, level in enumerate(seen) for key in (level, level_text(level))}
    named = (
        (places.get(x, places.get(level_text(x))) for x in listed) if type(listed) is tuple else ()
    )
    order = [place for place in dict.fromkeys(named) if place is not None]
    if len(order) != len(seen):
        raise BayesfoundError(f"In {expression.text}, levels must list all of {listing(seen, 20)}.")
    return order
