"""From a formula and a table to frozen terms, and from any rows to their columns."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.data.expressions import Call, Expression, columns_in, numbers
from bayesfound.data.formula import Formula, Product, parse_formula
from bayesfound.data.sources import open_source
from bayesfound.data.table import ColumnType, Table, name_rows
from bayesfound.errors import BayesfoundError, counted
from bayesfound.names import resolve
from bayesfound.numerics.reduce import Expansion, reduce_rows
from bayesfound.terms import TERMS
from bayesfound.terms.base import Term, Training
from bayesfound.terms.linear import learn_linear

INTERCEPT = "Intercept"


@dataclass(frozen=True, eq=False)
class Design:
    """The predictor η = offsets + columns @ weights.

    The columns are a constant, then those of each term, less `origin`. The origin is a typical
    row, taken off so that a timestamp loses no digits; it is zero without an intercept.
    """

    formula: str
    response: Expression
    intercept: bool
    terms: tuple[Term, ...]
    offsets: Mapping[str, Expression]
    spellings: Mapping[str, str]
    types: Mapping[str, ColumnType]
    freq_weights: str | None
    var_weights: str | None
    sample: Table

    @cached_property
    def _stored_order(self) -> list[Term]:
        """Plain terms come first, so that compiled code sees them as one matrix."""
        return sorted(self.terms, key=lambda term: term.basis is not None)

    @cached_property
    def positions(self) -> dict[str, slice]:
        """Where each term's columns are."""
        ends = np.cumsum([1, *(term.width for term in self._stored_order)]).tolist()
        return {term.label: slice(*ends[i : i + 2]) for i, term in enumerate(self._stored_order)}

    @cached_property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    @cached_property
    def _sample_inputs(self) -> list[Array]:
        return [term.inputs(self.sample) for term in self._stored_order]

    @cached_property
    def expansion(self) -> Expansion:
        pairs = zip(self._stored_order, self._sample_inputs, strict=True)
        expanded = [(term.basis, inputs.shape[1]) for term, inputs in pairs if term.basis]
        plain = 1 + sum(term.width for term in self.terms if term.basis is None)
        return Expansion(tuple(b for b, _ in expanded), plain, tuple(n for _, n in expanded))

    @cached_property
    def origin(self) -> Array:
        origin, plain = np.zeros(self.width), self.expansion.plain
        if self.intercept and plain > 1:
            origin[1:plain] = np.median(np.hstack(self._sample_inputs)[:, : plain - 1], axis=0)
        return origin

    @cached_property
    def response_origin(self) -> float:
        if not self.intercept:
            return 0.0
        return float(np.median(self.observed(self.sample) - self.offset(self.sample)))

    def variables(self, exclude: Collection[str] = ()) -> tuple[str, ...]:
        """Return the data columns that the predictor reads."""
        read = [term.variables for term in self.terms if term.label not in exclude]
        read += [columns_in(part) for label, part in self.offsets.items() if label not in exclude]
        return tuple(dict.fromkeys(name for names in read for name in names))

    def find(self, names: str | Iterable[str], argument: str) -> list[str]:
        """Return the labels of the terms that the user names."""
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return [resolve(name, self.spellings, argument) for name in listed]

    def read(self, data: object, names: Collection[str], optional: str | None = None) -> Table:
        """Read columns of new data with their training types."""
        source = open_source(data, names)
        extra = [optional] if optional in source.names else []
        return source.table(dict.fromkeys([*names, *extra]), trained=self.types)

    def inputs(self, table: Table, exclude: Collection[str] = ()) -> Array:
        """Return what `expansion` takes, of shape (rows, inputs)."""
        inputs = np.zeros((self.expansion.plain + sum(self.expansion.arities), len(table)))
        inputs[0], start = 1, 1
        for term, sample in zip(self._stored_order, self._sample_inputs, strict=True):
            stop = start + sample.shape[1]
            if term.label not in exclude:
                inputs[start:stop] = term.inputs(table).T
            start = stop
        inputs[: self.expansion.plain] -= self.origin[: self.expansion.plain, None]
        return inputs.T

    def columns(self, table: Table, exclude: Collection[str] = ()) -> Array:
        """Return the columns for complete rows, with the excluded terms contributing nothing."""
        columns = self.expansion(self.inputs(table, exclude))
        for label in self.positions.keys() & set(exclude):
            columns[:, self.positions[label]] = -self.origin[self.positions[label]]
        if INTERCEPT in exclude:
            columns += self.origin
            columns[:, 0] = 0
        return columns

    def offset(self, table: Table, exclude: Collection[str] = ()) -> Array:
        parts = (numbers(x, table) for label, x in self.offsets.items() if label not in exclude)
        return sum(parts, np.zeros(len(table)))

    def observed(self, table: Table) -> Array:
        return numbers(self.response, table)

    def counts(self, table: Table) -> Array:
        """Return how many observations each row stands for."""
        return _weights(self.freq_weights, table)

    def precisions(self, table: Table) -> Array:
        """Return each row's variance weight."""
        weights = _weights(self.var_weights, table)
        if (weights == 0).any():
            raise BayesfoundError(
                f"The variance weight {self.var_weights!r} is 0 in "
                f"{name_rows(table.index, weights == 0)}. Give those rows a positive weight."
            )
        return weights

    def reduce(self, table: Table) -> Array:
        """Return R of the weighted [columns, response − offsets − `response_origin`]."""
        expansion, response_origin = self.expansion, self.response_origin

        def load(rows: slice) -> tuple[Array, Array, Array]:
            part = table.take(rows)
            response = self.observed(part) - self.offset(part) - response_origin
            return self.inputs(part), response, self.counts(part) * self.precisions(part)

        factor = reduce_rows(expansion, self.width, len(table), load)
        sizes = np.abs(factor).max(axis=0)
        if not ((sizes < 1e100) & ((sizes > 1e-100) | (sizes == 0))).all():
            raise BayesfoundError(
                "The response or a term is larger than 1e100 or smaller than 1e-100 throughout, "
                "and its squares cannot be computed. Change its units."
            )
        return factor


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
    table, notes = _usable_rows(source.table(used, formula.factor_columns), weights, missing)

    calls = _term_calls(formula, products)
    training = Training(table, _weights(freq_weights, table), factors)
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


def _weights(name: str | None, table: Table) -> Array:
    if name is None or name not in table.columns:
        return np.broadcast_to(1.0, len(table))
    weights = table.columns[name]
    if not isinstance(weights, np.ndarray):
        raise BayesfoundError(f"The weights {name!r} hold text. Convert them to numbers.")
    if (weights < 0).any():
        raise BayesfoundError(
            f"The weights {name!r} are negative in {name_rows(table.index, weights < 0)}. "
            "Weights must be 0 or more."
        )
    return weights


def _usable_rows(table: Table, weights: list[str], missing: str) -> tuple[Table, list[str]]:
    if len(table) == 0:
        raise BayesfoundError("The data has no rows. Pass a table with at least one.")
    incomplete, gaps = table.missing(table.columns)
    causes = ", ".join(f"{name}: {count:,}" for name, count in gaps.items())
    if gaps and missing == "error":
        raise BayesfoundError(
            f"Values are missing in {name_rows(table.index, incomplete)} ({causes}). "
            "Fill them in, or pass missing='drop' to leave those rows out."
        )
    if incomplete.all():
        raise BayesfoundError(
            f"Every row has a missing value ({causes}). Fill them in, or leave such a column out."
        )
    weightless = np.zeros(len(table), bool)
    for name in weights:
        weightless |= (_weights(name, table) == 0) & ~incomplete
    if (incomplete | weightless).all():
        raise BayesfoundError("Every row has a weight of 0. Give some a positive weight.")
    reasons = {f"missing values ({causes})": incomplete, "a weight of 0": weightless}
    notes = [
        f"Left out {counted(int(rows.sum()), 'row')} of {len(table):,} for {reason}."
        for reason, rows in reasons.items()
        if rows.any()
    ]
    return (table.take(~(incomplete | weightless)) if notes else table), notes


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
