"""A formula's text, split into factors and expanded into terms by formulaic.

formulaic only ever sees placeholder names. It does the algebra of ``* : / - **`` and decides
which factors lose a level; it evaluates nothing of the user's.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import formulaic
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.formula.expressions import Call, Column, Constant, Expression, columns_in, walk
from bayesfound.formula.syntax import NAME, NUMBER, QUOTED_NAME, STRING, parse_expression

_TOKEN = re.compile(
    rf"\s*(?:(?P<call>{NAME}\s*\(|\{{)|(?P<name>{QUOTED_NAME}|{NAME})"
    rf"|(?P<other>{NUMBER}|\*\*|\|\||%in%|\S))"
)
_BRACKET = re.compile(rf"{STRING}|{QUOTED_NAME}|(?P<open>[(\[{{])|(?P<close>[)\]}}])")
_OPERATORS = {"+", "-", "*", ":", "/", "**", "^", "%in%", "(", ")", ".", "0", "1"}
_KEPT_FORMULAS = 64
_MOST_ORDER, _MOST_COUNT = 20, 1e9  # Beyond any limit on terms, yet short of overflow.

RESPONSE_CALLS = "Surv", "interval", "truncated"
GROUP = "|"
"""The function of a group term, whose arguments are its grouping factors. Its keywords are
`effects` (a list of products), `intercept`, `correlated`, and `written` (the text as typed)."""

Product = tuple[Expression, ...]
"""A term of the formula: one factor, or the several of an interaction."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula, not yet matched with a table."""

    text: str
    response: Expression
    tokens: tuple[str | Expression, ...]
    term_functions: Collection[str]

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The columns that the text names. ``pi`` counts only if the data turns out to have it."""
        factors = [token for token in self.tokens if not isinstance(token, str)]
        named = columns_in(self.response, *factors)
        return tuple(name for name in named if name != "pi" or Column(name) in factors)

    @property
    def factor_columns(self) -> set[str]:
        """The columns that stand directly inside C(), or that form groups."""
        factors = (token for token in self.tokens if not isinstance(token, str))
        calls = (node for factor in factors for node in walk(factor) if isinstance(node, Call))
        return {call.arguments[0].text for call in calls if call.function == "C" and call.arguments}

    def expand(self, available: Sequence[str]) -> tuple[Expression, bool, list[Product]]:
        """Return the response, whether there is an intercept, and the other terms in order.

        Patterns match the `available` columns that the formula does not name. A dot stands for
        those that are not the response, a grouping or matched by a pattern.
        """
        named, taken = set(self.named_columns), set(columns_in(self.response))
        groups = (t for t in self.tokens if isinstance(t, Call) and t.function == GROUP)
        taken.update(columns_in(*(factor for group in groups for factor in group.arguments)))
        tokens = [
            token if isinstance(token, str) else self._match(token, available, named, taken)
            for token in self.tokens
        ]
        has_pi = "pi" in available
        factors: dict[str, Expression] = {}
        placeholders: dict[str, str] = {}

        def placeholder(factor: Expression) -> str:
            name = placeholders.setdefault(factor.text, f"v{len(placeholders)}")
            factors[name] = factor if has_pi else _with_pi(factor)
            return name

        def spell(token: str | Expression) -> str:
            if token == ".":
                rest = [placeholder(Column(name)) for name in available if name not in taken]
                if not rest:
                    raise BayesfoundError("The data has no other column for '.' to stand for.")
                return f"({' + '.join(rest)})"
            return token if isinstance(token, str) else placeholder(token)

        try:
            products = _expand(" ".join(map(spell, tokens)))
        except (FormulaicError, KeyError, StopIteration, TypeError) as error:
            raise BayesfoundError(
                f"Cannot read the formula {self.text!r}. Check that one operator stands between "
                "terms and that brackets match, and put backticks around a name with spaces."
            ) from error
        terms = [tuple(factors[name] for name in product) for product in products if product]
        return self.response if has_pi else _with_pi(self.response), () in products, terms

    def _match(
        self, factor: Expression, available: Sequence[str], named: set[str], taken: set[str]
    ) -> Expression:
        """Replace the patterns among a term's arguments by their columns, and mark those taken."""
        if not isinstance(factor, Call) or factor.function not in self.term_functions:
            return factor
        arguments: list[Expression] = []
        for argument in factor.arguments:
            if not (isinstance(argument, Constant) and isinstance(argument.value, str)):
                arguments.append(argument)
                continue
            free = [name for name in available if name not in named and name not in taken]
            matches = [n for n in free if n == argument.value or fnmatchcase(n, argument.value)]
            if not matches:
                raise BayesfoundError(
                    f"The pattern {argument.text} in {factor.text} matches no unused column. "
                    f"The unused columns are: {listing(free) or 'none'}."
                )
            taken.update(matches)
            arguments.append(Call(argument.text, "pattern", tuple(map(Column, matches))))
        return replace(factor, arguments=tuple(arguments))


def parse_formula(text: str, term_functions: Collection[str]) -> Formula:
    """Parse ``response ~ terms``. `term_functions` names the calls that are terms, such as s."""
    _check_size(text)
    tokens = _with_groups(list(_tokenize(text, term_functions)), text, term_functions)
    if tokens.count("~") != 1 or tokens[0] == "~" or tokens[-1] == "~":
        raise BayesfoundError(f"The formula {text!r} must have the form 'response ~ terms'.")
    response, _, *right = tokens
    is_term = isinstance(response, Call) and response.function in term_functions
    if tokens[1] != "~" or isinstance(response, str) or is_term or not columns_in(response):
        raise BayesfoundError(
            f"The left side of {text!r} must be one column or call. Wrap arithmetic in I(), "
            "and put backticks around a name with spaces."
        )
    _check_operators(right)
    return Formula(text, response, tuple(right), term_functions)


def _check_operators(tokens: Sequence[str | Expression]) -> None:
    for position, token in enumerate(tokens):
        before = tokens[position - 1] if position else None
        if token in ("^", "**") and not isinstance(before, str | None):
            raise BayesfoundError(
                f"Outside a call, {before.text}{token} crosses terms and is not a power. "
                f"Write I({before.text}**2) or poly({before.text}, 2)."
            )
        if before == "-" and isinstance(token, Call) and token.function == "offset":
            raise BayesfoundError(f"'- {token.text}' would remove it. Write + offset(-(...)).")
        is_order = before in ("^", "**")
        if is_order and not (isinstance(token, str) and re.fullmatch("[0-9]+", token)):
            raise BayesfoundError(
                f"A whole number must follow {before}, as in (a + b + c){before}2."
            )
        if isinstance(token, str) and token not in _OPERATORS and not is_order:
            raise BayesfoundError(
                f"The formula cannot use {token!r} outside a call. Wrap arithmetic in I(), "
                "and put backticks around a column name with such characters."
            )


def _with_groups(
    tokens: list[str | Expression], text: str, term_functions: Collection[str]
) -> list[str | Expression]:
    """Replace each bracketed ``effects | factors`` by calls, one for each grouping."""
    result: list[str | Expression] = []
    opened: list[int] = []
    for token in tokens:
        opened += [len(result)] * (token == "(")
        result.append(token)
        if token == ")" and opened:
            start = opened.pop()
            inside = result[start + 1 : -1]
            if bars := [i for i, part in enumerate(inside) if part in ("|", "||")]:
                result[start + 1 : -1] = _group_calls(inside, bars, term_functions)
    if "|" in result or "||" in result:
        raise BayesfoundError(f"In {text!r}, put brackets around each group term, as in (1|g).")
    return result


def _group_calls(
    tokens: list[str | Expression], bars: list[int], term_functions: Collection[str]
) -> list[str | Expression]:
    written = f"({' '.join(part if isinstance(part, str) else part.text for part in tokens)})"
    left, bar, right = tokens[: bars[0]], tokens[bars[0]], tokens[bars[0] + 1 :]
    has_term = any(isinstance(t, Call) and t.function in (*term_functions, GROUP) for t in tokens)
    if len(bars) > 1 or not left or not right or has_term or "." in tokens:
        raise BayesfoundError(
            f"Cannot read the group term {written}. Write linear effects, one bar and a grouping "
            "column, as in (1 + x|g). For a curve in each group write s(x, by=g)."
        )
    _check_operators([*left, *right])
    (intercept, effects), (_, groupings) = (
        Formula(written, Constant("", 0), tuple(side), ()).expand(["pi"])[1:]
        for side in (left, right)
    )
    if not groupings or not (intercept or effects):
        raise BayesfoundError(f"{written} needs an effect and a grouping column, as in (1|g).")
    products = tuple(Call(":".join(f.text for f in effect), ":", effect) for effect in effects)
    spelled = " + ".join([str(int(intercept)), *(product.text for product in products)])
    keywords: dict[str, Expression] = {
        "effects": Call(spelled, "list", products),
        "intercept": Constant("", intercept),
        "correlated": Constant("", bar == "|"),
        "written": Constant("", written),
    }
    calls: list[str | Expression] = []
    for factors in groupings:
        label = f"({spelled}{bar}{':'.join(factor.text for factor in factors)})"
        levels = tuple(Call(factor.text, "C", (factor,)) for factor in factors)
        calls += ["+", Call(label, GROUP, levels, keywords)]
    return calls[1:]


@lru_cache(maxsize=_KEPT_FORMULAS)
def full_rank_codings(
    intercept: bool, products: tuple[tuple[int, ...], ...], categorical: frozenset[int]
) -> list[list[list[tuple[int, bool]]]]:
    """Say which factors lose a level, so that the terms' columns are not redundant.

    Factors are numbered. Each product becomes one or more groups of columns, and each group is
    a list of (factor, whether it loses a level).
    """
    if not categorical:
        return [[[(factor, False) for factor in product]] for product in products]
    miniature = pd.DataFrame(
        {
            f"v{factor}": pd.Categorical(["a", "b"]) if factor in categorical else [0.0, 1.0]
            for product in products
            for factor in product
        }
    )
    terms = ["1"] * intercept + [":".join(f"v{factor}" for factor in p) for p in products]
    matrix: Any = formulaic.model_matrix(terms, miniature, context={}, output="numpy")
    return [
        [[(int(f.factor.expr[1:]), f.reduced) for f in group.factors] for group in row.scoped_terms]
        for row in matrix.model_spec.structure[intercept:]
    ]


def _with_pi(expression: Expression) -> Expression:
    if isinstance(expression, Call):
        return expression.map(_with_pi)
    return Constant("pi", math.pi) if expression == Column("pi") else expression


def _check_size(text: str) -> None:
    if len(text) > limits.FORMULA_CHARACTERS:
        raise BayesfoundError(
            f"The formula has {len(text):,} characters, and the limit is "
            f"{limits.FORMULA_CHARACTERS:,}. Use '.' or a pattern to stand for many columns."
        )
    depth = 0
    for bracket in _BRACKET.finditer(text):
        depth += bool(bracket["open"]) - bool(bracket["close"])
        if depth > limits.FORMULA_NESTING:
            raise BayesfoundError(
                f"The formula nests brackets more than {limits.FORMULA_NESTING} deep. Simplify it."
            )
    if depth:
        raise BayesfoundError(f"The brackets in {text!r} do not match. Add or remove one.")


def _tokenize(text: str, term_functions: Collection[str]) -> Iterator[str | Expression]:
    position, is_right = 0, False
    while token := _TOKEN.match(text, position):
        position, is_right = token.end(), is_right or token["other"] == "~"
        if token["call"]:
            depth = 1
            for bracket in _BRACKET.finditer(text, position):
                depth += bool(bracket["open"]) - bool(bracket["close"])
                position = bracket.end()
                if depth == 0:
                    break
            source = text[token.start("call") : position]
            yield parse_expression(
                source[1:-1] if source[0] == "{" else source,
                (*term_functions, *RESPONSE_CALLS) if not is_right else term_functions,
            )
        else:
            yield Column(token["name"].strip("`")) if token["name"] else token["other"]


@lru_cache(maxsize=_KEPT_FORMULAS)
def _expand(right_side: str) -> tuple[tuple[str, ...], ...]:
    """Return the products of placeholders, by degree and then as written; () is the intercept."""
    tree = DefaultFormulaParser().get_ast(right_side)
    if _most_terms(tree) > limits.FORMULA_TERMS:
        raise BayesfoundError(
            f"The formula expands to more than {limits.FORMULA_TERMS:,} terms. "
            "Use fewer columns or interactions."
        )
    terms: Any = formulaic.Formula(right_side)
    return tuple(tuple(f.expr for f in term.factors if f.expr != "1") for term in terms)


def _most_terms(tree: Any) -> float:
    """Bound the work of expanding a syntax tree, which is exponential in a*b*c*..."""
    nodes = [tree]
    for node in nodes:
        nodes.extend(node.args if isinstance(node, ASTNode) else ())
    size: dict[int, float] = {}
    for node in reversed(nodes):
        count = 1.0
        if isinstance(node, ASTNode):
            sides, symbol = [size[id(side)] for side in node.args], node.operator.symbol
            count = sum(sides) + (math.prod(sides) if symbol == "*" else 0)
            if symbol == ":":
                count = math.prod(sides)
            elif symbol in ("**", "^"):
                count = max(sides[0], 2) ** min(float(str(node.args[1])), _MOST_ORDER)
        size[id(node)] = min(count, _MOST_COUNT)
    return size[id(tree)]
