"""`hypothesis`: formula arithmetic on a fit's parameters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.names import resolve
from bayesfound.data.table import ColumnType, Table
from bayesfound.formula.expressions import Call, Expression, columns_in, constant, evaluate, walk
from bayesfound.formula.syntax import QUOTED_NAME, parse_expression
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.estimates import Estimates

_COMPARISONS, _LOGIC = ("<", "<=", ">", ">=", "==", "!="), ("&", "|", "unary ~")


def hypothesis(
    text: object, names: Sequence[str], curves_of: Callable[[list[str]], Curves]
) -> Estimates:
    """`curves_of` gives the values of some of the parameters' `names`."""
    if not isinstance(text, str) or len(text) > limits.FORMULA_CHARACTERS:
        raise BayesfoundError(
            f"A hypothesis is text of up to {limits.FORMULA_CHARACTERS:,} characters, such as 'x "
            "> 2 * z'."
        )
    expression, known = _parsed(text, names), {name: name for name in names}
    if not (typed := columns_in(expression)):
        raise BayesfoundError(f"{text!r} names no parameter. Use some of {listing(names, 20)}.")
    curves = curves_of(used := [resolve(name, known, "The hypothesis") for name in typed])
    if (is_lost := np.isnan(curves.estimate[0])).any():
        curves = curves.warned(
            "The estimate is NaN, since the training data could not tell "
            f"{listing(np.array(used)[is_lost])} from other columns. Drop a redundant term."
        )
    operator = expression.function if isinstance(expression, Call) else ""
    if isinstance(expression, Call) and operator in _COMPARISONS:
        expression = replace(expression, function="-")

    def function(values: Array) -> Array:
        types = dict.fromkeys(typed, ColumnType("number"))
        table = Table(dict(zip(typed, values, strict=True)), types, pd.RangeIndex(values.shape[1]))
        found = np.asarray(evaluate(expression, table), float)
        return np.where(np.isnan(values).any(axis=0), np.nan, found)[None]

    calls = [node for node in walk(expression) if isinstance(node, Call) and columns_in(node)]
    if any(call.function in _COMPARISONS for call in calls):  # A step has no derivative.
        curves = replace(curves, roots=curves.roots[..., :0], is_mode=False)
    is_linear = curves.is_linear and all(map(_is_linear, calls))
    curves = replace(curves.mapped(function, any(map(_is_ratio, calls))), is_linear=is_linear)
    if not is_lost.any() and np.isnan(curves.estimate).any():
        curves = curves.warned(
            "The estimate is NaN, since the expression is undefined in some draws, as a negative "
            "number's log is."
        )
    probability = None
    if operator in (*_COMPARISONS[:4], *_LOGIC):
        above, below = curves.summary(0.5, False)[0, 0, 4:]
        chances = {">": above, "<": below, ">=": 1 - below, "<=": 1 - above}
        probability = float(chances.get(operator, above))
        curves = replace(
            curves, notes=(f"The probability that it holds is {probability:.3f}.", *curves.notes)
        )
    title = (
        "Left side minus right side" if operator in _COMPARISONS else "A function of the parameters"
    )
    cells = pd.DataFrame({"hypothesis": pd.Categorical([text])})
    return Estimates(curves, cells, title, probability=probability)


def _parsed(text: str, names: Sequence[str]) -> Expression:
    """A name such as ``f[T.b]`` needs no backticks, and ``=`` is ``==``."""
    typed = sorted((name for name in names if name in text), key=len, reverse=True)
    exact = "|".join(map(re.escape, typed)) or "(?!)"

    def mend(match: re.Match[str]) -> str:
        name = match["quoted"] or match["bare"]
        return f"`{name.replace('`', '')}`" if name else "==" if match[0] == "=" else match[0]

    pattern = (
        rf"`(?P<quoted>{exact})`|(?<![\w.])(?P<bare>{exact})(?![\w.(\[])|{QUOTED_NAME}|[<>!=]?="
    )
    try:
        return parse_expression(re.sub(pattern, mend, text), ())
    except BayesfoundError as error:
        raise BayesfoundError(
            f"Cannot read the hypothesis {text[:200]!r}. It takes numbers, arithmetic, functions "
            "such as exp(), and comparisons, each in brackets if they are joined by & or |. The "
            f"parameters are {listing(names, 20)}."
        ) from error


def _is_linear(call: Call) -> bool:
    varies = [bool(columns_in(each)) for each in call.arguments]
    is_scaled = {"*": not all(varies), "/": not varies[-1]}
    return is_scaled.get(call.function, call.function in ("+", "-", "unary -", "I"))


def _is_ratio(call: Call) -> bool:
    """Whether it divides by a parameter, or turns a coefficient into a ratio."""
    if call.function in ("**", "power"):
        return bool(columns_in(call.arguments[1])) or constant(call.arguments[1], call.text) < 0
    return call.function in ("exp", "expm1") or (call.function == "/" and not _is_linear(call))
