"""The expressions inside a formula: a small tree, and its evaluation on a table."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.dates import CLOCK
from bayesfound.data.distinct import MOST_VALUES, Distinct
from bayesfound.data.selection import read_weights
from bayesfound.data.table import Table, name_rows
from bayesfound.data.text import read_text
from bayesfound.formula.functions import ELEMENTWISE, LEARNED

_SUMMED_ROWS = 2**14  # Few, since a polynomial makes many columns of each.


@record("expression/column", "text")
@dataclass(frozen=True)
class Column:
    text: str


@record("expression/constant", "text value")
@dataclass(frozen=True)
class Constant:
    text: str
    value: Any


@record("expression/call", "text function arguments keywords")
@dataclass(frozen=True)
class Call:
    text: str
    function: str
    arguments: tuple[Expression, ...] = ()
    keywords: Mapping[str, Expression] = field(default_factory=dict)

    def map(self, change: Callable[[Expression], Expression]) -> Call:
        return replace(
            self,
            arguments=tuple(map(change, self.arguments)),
            keywords={name: change(value) for name, value in self.keywords.items()},
        )


type Expression = Column | Constant | Call
"""Every node's `text` is its label: a column's name, or the call as formulaic spells it."""


def walk(expression: Expression) -> Iterator[Expression]:
    yield expression
    if isinstance(expression, Call):
        for child in (*expression.arguments, *expression.keywords.values()):
            yield from walk(child)


def columns_in(*expressions: Expression) -> tuple[str, ...]:
    nodes = (node for expression in expressions for node in walk(expression))
    return tuple(dict.fromkeys(node.text for node in nodes if isinstance(node, Column)))


def constant(expression: Expression, owner: str) -> Any:
    """Return the value of an option, such as the 10 of ``k=10`` or the pair ``(0, 2 * pi)``."""
    if isinstance(expression, Constant):
        return expression.value
    if columns_in(expression):
        raise BayesfoundError(
            f"In {owner}, {expression.text} must be written out as a value. A formula cannot see "
            "Python variables: put the value in with an f-string, and quotes around text."
        )
    if isinstance(expression, Call) and expression.function == "list":
        return tuple(constant(item, owner) for item in expression.arguments)
    return float(evaluate(expression, Table({}, {}, pd.RangeIndex(1))))


@dataclass(frozen=True, eq=False)
class Observed:
    """An expression's training values, as `functions.Observations`."""

    expression: Expression
    table: Table
    freq_weights: str | None

    def total(self, function: Callable[[Array], Array]) -> Array:
        x, weights = self.expression, self.freq_weights
        return self.table.fold(
            lambda part: function(numbers(x, part)) @ read_weights(weights, part),
            names=[*columns_in(x), *filter(None, [weights])],
            size=_SUMMED_ROWS,
        )

    def distinct(self) -> Array:
        return distinct_values(self.expression, self.table)

    def loaded_for(self, what: str) -> tuple[Array, Array]:
        table = self.table.loaded_for(what)
        return numbers(self.expression, table), read_weights(self.freq_weights, table)


def distinct_values(
    expression: Expression, table: Table, change: Callable[[Array], Array] = np.asarray
) -> Array:
    """Return them sorted: of over a million, the extremes and a sample of the rest."""
    return table.fold(
        lambda part: Distinct.of(change(numbers(expression, part))),
        Distinct.merged,
        names=columns_in(expression),
        size=MOST_VALUES,
    ).values()


def freeze(expression: Expression, table: Table, freq_weights: str | None) -> Expression:
    """Replace each transform that learns, such as scale(x), by one that holds what it learned."""
    if not isinstance(expression, Call):
        return expression
    call = expression.map(lambda child: freeze(child, table, freq_weights))
    if call.function in ELEMENTWISE:
        return call.map(lambda child: _dated(child, call, table))
    if call.function not in LEARNED:
        return call
    if not call.arguments:
        raise BayesfoundError(f"{call.text} needs a column as its first argument.")
    x, *options = call.arguments
    values = Observed(x, table, freq_weights)
    positional = [constant(option, call.text) for option in options]
    named = {name: constant(option, call.text) for name, option in call.keywords.items()}
    function, learned = _apply(call, LEARNED[call.function], values, *positional, **named)
    return Call(call.text, function, (x,), {k: Constant(k, v) for k, v in learned.items()})


def _dated(argument: Expression, call: Call, table: Table) -> Expression:
    """Read a date or a time of day in quotes as the column beside it was read."""
    if not (isinstance(argument, Constant) and isinstance(argument.value, str)):
        return argument
    is_clock = re.fullmatch(CLOCK, argument.value)
    for name in columns_in(call):
        if (own := table.types[name]).kind == ("number" if is_clock else "date"):
            try:
                days = read_text(name, pd.Series([argument.value]), None, own, False)[1]
            except BayesfoundError as error:
                raise BayesfoundError(
                    f"In {call.text}, {argument.text} is not one clear date. Write it as "
                    "'2024-03-31', or with a time and a zone, as '2024-03-31 12:00+01:00'."
                ) from error
            return Constant(argument.text, float(days[0]))
    return argument


def evaluate(expression: Expression, table: Table) -> Any:
    """Return a frozen expression's values: numbers, truth values or labels."""
    if isinstance(expression, Column):
        return table.columns[expression.text]
    if isinstance(expression, Constant):
        return expression.value
    function = expression.function
    if function in ("I", "C") and expression.arguments:
        return evaluate(expression.arguments[0], table)
    if function not in ELEMENTWISE:
        raise BayesfoundError(f"{expression.text} cannot be used as a value. Move or remove it.")
    values = [evaluate(argument, table) for argument in expression.arguments]
    if function in ("==", "!=") and all(isinstance(v, str | pd.Categorical) for v in values):
        values = [np.asarray(value, object) for value in values]
    else:
        values = [
            _as_float(*pair, table) for pair in zip(expression.arguments, values, strict=True)
        ]
    named = {name: evaluate(value, table) for name, value in expression.keywords.items()}
    return _apply(expression, ELEMENTWISE[function], *values, **named)


def number_columns(expression: Expression, table: Table) -> Array:
    """Return finite float64 values of shape (rows, columns), for rows with nothing missing."""
    values = _as_float(expression, evaluate(expression, table), table)
    if values.ndim == 0:
        values = np.full(len(table), values)
    if values.ndim == 1:
        values = values[:, None]
    is_checked = isinstance(expression, Column) and table.types[expression.text].kind != "label"
    if not is_checked and not np.isfinite(values).all():
        rows = name_rows(table.index, ~np.isfinite(values.sum(axis=1)))
        raise BayesfoundError(
            f"{expression.text} is infinite or undefined in {rows}. "
            "Remove those rows, or use a transform that covers their values."
        )
    return values


def numbers(expression: Expression, table: Table) -> Array:
    """Return one finite number for each row."""
    values = number_columns(expression, table)
    if values.shape[1] != 1:
        raise BayesfoundError(
            f"{expression.text} gives {values.shape[1]} columns where one is needed. "
            "Use it as a term of its own."
        )
    return values[:, 0]


def _as_float(expression: Expression, values: Any, table: Table) -> Array:
    """Labels are numbers when asked to be, if they are codes such as 01, or dates."""
    try:
        if isinstance(values, pd.Categorical):
            own = table.types.get(expression.text)
            codes = dict(zip(own.labels, own.codes, strict=False)) if own else {}
            found = [codes[x] if x in codes else _number(x) for x in values.categories]
            return np.array(found)[values.codes]
        return np.asarray(_number(values) if isinstance(values, str) else values, float)
    except (ValueError, OverflowError) as error:
        raise BayesfoundError(
            f"{expression.text} must hold numbers here ({error}). "
            "Correct its values, or use it as a factor."
        ) from None


def _number(label: str) -> float:
    if re.fullmatch(r"\d{4}-\d\d-\d\d( 00:00:00)?", label):
        return float(np.datetime64(label[:10], "D").astype(int))
    return float(label)


def _apply(call: Call, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*arguments, **keywords)
    except BayesfoundError:
        raise
    except TypeError as error:
        raise BayesfoundError(
            f"{call.text} has the wrong arguments. See the table of functions in docs/formulas.md."
        ) from error
    except (ValueError, ArithmeticError) as error:
        raise BayesfoundError(f"Cannot compute {call.text}: {str(error).rstrip('.')}.") from error
