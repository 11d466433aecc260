"""From the text of a call in a formula to an expression tree, through an allowlist."""

import ast
import math
import re
from collections.abc import Collection
from dataclasses import replace

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError, listing, suggestion
from bayesfound.formula.expressions import Call, Column, Constant, Expression
from bayesfound.formula.functions import CONTRASTS, ELEMENTWISE, LEARNED

STRING = r"\"[^\"]*\"|'[^']*'"
QUOTED_NAME = r"`[^`]+`"
NAME = r"[^\W\d][\w.]*"
NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"

_WORD = re.compile(
    rf"{STRING}|{NUMBER}|(?P<name>{QUOTED_NAME}|{NAME})(?P<after>\s*(?:\(|=(?!=)))?|\^"
)
_CONSTANTS = {
    **{"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None},
    **{"np.pi": math.pi, "np.e": math.e, "np.inf": math.inf, "inf": math.inf, "Inf": math.inf},
}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"},
    **{ast.Mod: "%", ast.Pow: "**", ast.BitAnd: "&", ast.BitOr: "|"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.USub: "unary -", ast.UAdd: "I", ast.Invert: "unary ~"},
}
_FROM_R = {"factor": "C", "as.factor": "C", "ifelse": "where", "pmin": "minimum", "pmax": "maximum"}
_FUNCTIONS = {"I", "C", *ELEMENTWISE, *LEARNED, *CONTRASTS}
_DEEPEST_TREE = 10 * limits.FORMULA_NESTING  # Operators nest without brackets.


def parse_expression(source: str, term_functions: Collection[str]) -> Expression:
    """Parse one factor of a formula. `term_functions`, such as s, may only stand outermost."""
    words: list[str] = []

    def alias(match: re.Match[str]) -> str:
        # Python never sees a column's name, which may be a keyword or hold spaces and dots.
        if not match["name"] or "=" in (match["after"] or ""):
            return match[0]
        words.append(match["name"])
        return f"_{len(words) - 1}_{match['after'] or ''}"

    def restore(node: ast.AST) -> str:
        return re.sub(
            rf"{STRING}|\b_(\d+)_\b",
            lambda match: words[int(match[1])] if match[1] else match[0],
            ast.unparse(node),
        )

    def convert(node: ast.AST, depth: int) -> Expression:
        if depth > _DEEPEST_TREE:
            raise RecursionError
        text = restore(node)

        def call(function: str, *children: ast.AST) -> Call:
            return Call(text, function, tuple(convert(child, depth + 1) for child in children))

        match node:
            case ast.Name():
                if text in CONTRASTS:
                    return call(text)
                if text in _CONSTANTS:
                    return Constant(text, _CONSTANTS[text])
                return Column(text.strip("`"))
            case ast.Constant(value=str() | int() | float() as value):
                return Constant(text, value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return Constant(text, -value)
            case ast.List(items) | ast.Tuple(items):
                return call("list", *items)
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return call(_OPERATORS[type(operator)], operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return call(_OPERATORS[type(op)], left, right)
            case ast.Compare(_, [_, _, *_]):
                raise BayesfoundError(
                    f"Bracket each comparison in {text}, as in (x > 3) & (x < 7)."
                )
            case ast.Call(ast.Name() as name, arguments, keywords) if all(k.arg for k in keywords):
                function = restore(name).removeprefix("np.").removeprefix("numpy.")
                function = _FROM_R.get(function, function)
                match function, arguments:
                    case "Q", [ast.Constant(value=str() as column)]:
                        return Column(column)
                    case "c", _:
                        return call("list", *arguments)
                    case "I", _ if len(arguments) != 1 or keywords:
                        raise BayesfoundError(f"{text} must hold one expression.")
                _check_function(function, text, term_functions, outermost=depth == 0)
                named = {str(k.arg): convert(k.value, depth + 1) for k in keywords}
                return Call(text, function, call(function, *arguments).arguments, named)
        raise BayesfoundError(
            f"{text} is not allowed in a formula, which takes columns, numbers, arithmetic and "
            "known functions. Compute it as a column of the data."
        )

    aliased = _WORD.sub(alias, " ".join(source.splitlines()).strip())
    # Replaced as text, since Python gives ^ a lower precedence than a power has.
    with_powers = _WORD.sub(lambda match: "**" if match[0] == "^" else match[0], aliased)
    try:
        expression = convert(ast.parse(with_powers, mode="eval").body, 0)
        if isinstance(expression, Call) and with_powers != aliased:
            return replace(expression, text=restore(ast.parse(aliased, mode="eval").body))
    except (SyntaxError, IndexError) as error:
        raise BayesfoundError(
            f"Cannot read {source} in the formula. Check its brackets, commas and operators, "
            "and put backticks around a column name that holds spaces."
        ) from error
    except RecursionError, MemoryError:
        raise BayesfoundError(
            f"{source[:40]}... is too long an expression. Compute it as a column of the data."
        ) from None
    return expression


def _check_function(name: str, text: str, term_functions: Collection[str], outermost: bool) -> None:
    if name in term_functions and not outermost:
        raise BayesfoundError(f"{text} cannot stand inside another call. Add it as its own term.")
    if name in ("cbind", "trials"):
        raise BayesfoundError(
            f"In place of {text}, make the successes the response, and pass family='binomial' "
            "with trials= naming the column of trials."
        )
    if name not in _FUNCTIONS and name not in term_functions:
        known = [*term_functions, *filter(str.isidentifier, _FUNCTIONS)]
        raise BayesfoundError(
            f"The formula calls {name}(), which is not a known function."
            f"{suggestion(name, known)} "
            f"Terms are {listing(term_functions, 20)}; transforms must act on each row alone, or "
            f"be one of {listing(LEARNED)}. Compute anything else as a column of the data."
        )
