"""Learning a `Design` from a formula and a table."""

from collections import Counter
from collections.abc import Mapping

from bayesfound import limits
from bayesfound.data.expressions import Call, Expression, columns_in
from bayesfound.data.formula import Formula, Product, parse_formula
from bayesfound.data.selection import read_weights, usable_rows
from bayesfound.data.sources import open_source
from bayesfound.data.table import Table
from bayesfound.design import INTERCEPT, Design
from bayesfound.errors import BayesfoundError
from bayesfound.terms import TERMS
from bayesfound.terms.base import Term, Training
from bayesfound.terms.linear import learn_linear


def learn_design(
    text: str, data: object, freq_weights: str | None, var_weights: str | None, missing: str
) -> tuple[Design, Table, list[str]]:
    """Return the design, the rows that it was learned from, and notes on those left out."""
    formula = parse_formula(text, [*TERMS, "offset"])
    weights = [name for name in (freq_weights, var_weights) if name is not None]
    if not all(isinstance(name, str) for name in weights):
        raise BayesfoundError("Weights are given by name. Add them to the data as a column.")
    source = open_source(data, dict.fromkeys([*formula.named_columns, *weights]))
    source.require([*formula.named_columns, *weights])
    response, intercept, products = formula.expand([n for n in source.names if n not in weights])
    factors = tuple(factor for product in products for factor in product)
    used = dict.fromkeys([*columns_in(response, *factors), *weights])
    if any(product == (response,) for product in products):
        raise BayesfoundError(f"{response.text} is on both sides of the formula. Remove one.")
    table, notes = usable_rows(source.table(used, formula.factor_columns), weights, missing)

    calls = _term_calls(formula, products)
    training = Training(table, read_weights(freq_weights, table), factors)
    plain = [product for i, product in enumerate(products) if i not in calls]
    linear = iter(learn_linear(plain, intercept, training))
    terms: list[Term] = []
    offsets, spelled = {}, {}
    for i in range(len(products)):
        if i not in calls:
            terms.append(next(linear))
        elif calls[i].function == "offset":
            offsets[calls[i].text] = training.freeze(_offset_argument(calls[i]))
        else:
            terms.append(TERMS[calls[i].function](calls[i], training))
            spelled[terms[-1].label] = calls[i]
        limits.check_columns(
            sum(t.width for t in terms), "The model", "Use fewer or smaller terms."
        )
    labels = [INTERCEPT] * intercept + [term.label for term in terms]
    for label, count in Counter(labels).items():
        if count > 1:
            raise BayesfoundError(f"The formula has two terms named {label}. Remove or rename one.")

    sample = table.take(slice(0, None, max(1, len(table) // 32)))
    design = Design(
        text,
        training.freeze(response),
        intercept,
        tuple(terms),
        offsets,
        _short_spellings(spelled) | {label: label for label in [*labels, *offsets]},
        table.types,
        freq_weights,
        var_weights,
        sample,
    )
    return design, table, notes


def _term_calls(formula: Formula, products: list[Product]) -> dict[int, Call]:
    """Return the products that are calls such as s(x), by position."""
    calls = {}
    for i, product in enumerate(products):
        for factor in product:
            if isinstance(factor, Call) and factor.function in formula.term_functions:
                if len(product) > 1:
                    raise BayesfoundError(
                        f"{factor.text} cannot be part of an interaction. For a curve that "
                        "varies with another column, write s(x, by=column)."
                    )
                calls[i] = factor
    return calls


def _offset_argument(call: Call) -> Expression:
    if len(call.arguments) != 1 or call.keywords:
        raise BayesfoundError(f"{call.text} must hold one expression, as in offset(log(size)).")
    return call.arguments[0]


def _short_spellings(calls: Mapping[str, Call]) -> dict[str, str]:
    """Let s(x, by=f) be named as typed, or as s(x) or s where only one term would be meant."""
    pairs = [
        (spelling, label)
        for label, call in calls.items()
        for spelling in {
            call.text,
            call.function,
            f"{call.function}({', '.join(argument.text for argument in call.arguments)})",
        }
    ]
    uses = Counter(spelling for spelling, _ in pairs)
    return {spelling: label for spelling, label in pairs if uses[spelling] == 1}
