"""Learning the response and each formula's `Design` from a table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.partitions import Partitions
from bayesfound.data.selection import usable_rows
from bayesfound.data.sources import open_source
from bayesfound.data.streamed import open_partitions, streamed_rows
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.formula.expressions import Call, Column, Expression, columns_in, constant
from bayesfound.formula.parser import GROUP, Formula, Product, parse_formula
from bayesfound.model.censoring import Limits
from bayesfound.model.design import INTERCEPT, SAMPLE_ROWS, Design
from bayesfound.model.response import Response
from bayesfound.terms import TERM_CALLS, TERMS, by_design
from bayesfound.terms.base import Component, Training, label_of
from bayesfound.terms.linear import learn_linear
from bayesfound.terms.smooth import missing_main_effects


@dataclass(frozen=True, eq=False)
class Assembled:
    """`designs` has the location's first, then one for each of the family's modelled parameters."""

    response: Response
    designs: tuple[Design, ...]
    rows: Table
    notes: tuple[str, ...]

    @property
    def width(self) -> int:
        """The number of columns over all the predictors."""
        copies = (self.response.family.locations - 1) * self.designs[0].width
        return copies + sum(design.width - 1 for design in self.designs)


def assemble(
    texts: Sequence[str],
    data: object,
    family: Family,
    columns: tuple[str | None, str | None, str | None],
    event: object,
    missing: str,
    flat: Collection[str],
    errors: str | None = None,
) -> Assembled:
    """`columns` names the trials and the two kinds of weights, and `flat` what has flat priors."""
    main, *others = (parse_formula(text, TERM_CALLS) for text in texts)
    lacking = [name for name in family.always_modelled if name not in _modelled(others, family)]
    others += [parse_formula(f"{name} ~ 1", TERM_CALLS) for name in lacking]
    family = replace(family, modelled=_modelled(others, family))
    family = bounds.wrapped(family) if (bounds := Limits.of(main.response)) else family
    formulas = [main, *(replace(other, response=main.response) for other in others)]
    weights = [name for name in columns if name is not None]
    if not all(isinstance(name, str) for name in [*weights, errors or ""]):
        raise BayesfoundError(
            "Weights, trials and standard errors are given by name. Add them to the data as a "
            "column."
        )
    is_class = family.response == "class"
    expanded, training, notes = read_training(
        formulas, data, weights, missing, is_class, True, [errors] if errors else []
    )
    table, observed = training.table, expanded[0][0]
    if family.has_corner:
        table = table.loaded_for(f"The {family.name} family")
    training = replace(training, table=table, freq_weights=columns[1], flat=flat)
    response = Response(training.freeze(observed), family, *columns, errors=errors).learned(
        table, event
    )
    if family.has_baseline:  # It takes the place of an intercept, whatever the formula says.
        expanded[0] = observed, True, expanded[0][2]
    notes += _notes_on_zeros(response, table) + _notes_on_events(response, table)
    designs = tuple(
        learn_design(formula, intercept, listed, training)
        for formula, (_, intercept, listed) in zip(formulas, expanded, strict=True)
    )
    rows = table.whole if table.is_loaded else table
    assembled = Assembled(response, designs, rows, tuple(notes))
    limits.check_columns(
        assembled.width, "The model", "Use fewer or smaller terms, or fewer classes."
    )
    return assembled


def read_training(
    formulas: Sequence[Formula],
    data: object,
    weights: list[str],
    missing: str,
    is_class: bool = False,
    can_stream: bool = False,
    others: Sequence[str] = (),
) -> tuple[list[tuple[Expression, bool, list[Product]]], Training, list[str]]:
    """Return each formula expanded, the usable rows, and notes on those left out."""
    named = dict.fromkeys(
        [*(name for f in formulas for name in f.named_columns), *weights, *others]
    )
    parts = open_partitions(data, named) if can_stream else None
    source = parts or open_source(data, named)
    source.require(named)
    expanded = [
        f.expand([name for name in source.names if name not in [*weights, *others]])
        for f in formulas
    ]
    observed = expanded[0][0]
    products = [product for _, _, listed in expanded for product in listed]
    if (observed,) in products:
        raise BayesfoundError(f"{observed.text} is on both sides of the formula. Remove one.")
    used = dict.fromkeys(
        [*columns_in(observed, *(f for p in products for f in p)), *weights, *others]
    )
    labelled = {name for formula in formulas for name in _factor_columns(formula)}
    if is_class and isinstance(observed, Column):
        labelled.add(observed.text)
    ends = set(bounds.end_columns if (bounds := Limits.of(observed)) else ())
    ends -= set(columns_in(*(f for p in products for f in p)))
    table, omissions = (
        streamed_rows(source, list(used), labelled, weights, ends)
        if isinstance(source, Partitions)
        else usable_rows(source.table(used, labelled, None, ends), weights)
    )
    return expanded, Training(table, None, ()), omissions.notes(missing)


def _modelled(formulas: Sequence[Formula], family: Family) -> tuple[str, ...]:
    names = tuple(formula.response.text for formula in formulas)
    known = [] if family.has_baseline else [parameter.name for parameter in family.parameters]
    for name in names:
        if name not in known or names.count(name) > 1:
            offer = f"are {listing(known)}, once each" if known else "are none"
            raise BayesfoundError(
                f"Cannot give {name!r} a further formula. The first formula is the response's, and "
                f"the {family.name} family's other parameters {offer}."
            )
    return names


def _notes_on_zeros(response: Response, table: Table) -> list[str]:
    if not (share := response.family.zero_share) or response.limits:
        return []
    if table.fold(lambda part: np.sum(response.observed(part) == 0), names=response.variables):
        return []
    return [
        f"{response.expression.text} has no zeros, so the data put {share} at 0. If a zero could "
        f"not have been seen, write truncated({response.expression.text}, lower=1) with a plain "
        "family."
    ]


def _notes_on_events(response: Response, table: Table) -> list[str]:
    def events(part: Table) -> int:
        return int(np.isfinite(response.given(part, with_censoring=True)["to"]).sum())

    if not response.is_censored or table.fold(events, names=response.variables):
        return []
    return [
        f"Every row of {response.expression.text} is censored, so the estimates come mostly from "
        "the priors. Check how the events are coded."
    ]


def learn_design(
    formula: Formula, intercept: bool, products: list[Product], training: Training
) -> Design:
    products = sorted([*products, *missing_main_effects(products, intercept, training)], key=len)
    training = replace(training, factors=tuple(f for product in products for f in product))
    calls = _term_calls(formula, products)
    plain = [product for i, product in enumerate(products) if i not in calls]
    linear = iter(learn_linear(plain, intercept, training, _check_width))
    components: list[Component] = []
    offsets, spelled = {}, {}
    for i in range(len(products)):
        if i not in calls:
            components.append(next(linear))
        elif calls[i].function == "offset":
            offsets[calls[i].text] = training.freeze(_offset_argument(calls[i]))
        else:
            components.append(TERMS[calls[i].function].learn(calls[i], training))
            spelled[components[-1].label] = calls[i]
            _check_width(sum(term.width for term in by_design(components)[0]))
    terms, indexed = by_design(components)
    _check_width(sum(term.width for term in terms))
    labels = [INTERCEPT] * intercept + [term.label for term in terms]
    effects = [x for term in indexed for x in term.effect_labels]
    for label, count in Counter(labels + effects).items():
        if count > 1:
            remedy = "Remove or rename one."
            if label in effects and "|" in label:
                label, remedy = f"({label})", "For slopes alone write (0 + x|g)."
            raise BayesfoundError(f"The formula has two terms named {label}. {remedy}")

    groups = {label: call for label, call in spelled.items() if call.function == GROUP}
    others = {label: call for label, call in spelled.items() if label not in groups}
    spellings = _short_spellings(others) | _group_spellings(groups)
    spellings |= {label: (label,) for label in [*labels, *others, *offsets]}
    sample = training.table.spaced(SAMPLE_ROWS)
    plain_inputs = [np.empty((len(sample), 0)), *(t.inputs(sample) for t in terms if t.is_plain)]
    return Design(
        formula.text,
        intercept,
        terms,
        indexed,
        offsets,
        spellings,
        tuple(sorted(_factor_columns(formula))),
        np.median(np.hstack(plain_inputs), axis=0),
    )


def _check_width(columns: int) -> None:
    limits.check_columns(columns, "The model", "Use fewer or smaller terms.")


def _term_calls(formula: Formula, products: list[Product]) -> dict[int, Call]:
    """Return the products that are calls such as s(x), by position."""
    calls = {}
    for i, product in enumerate(products):
        for factor in product:
            if isinstance(factor, Call) and factor.function in (*formula.term_functions, GROUP):
                if len(product) > 1:
                    raise BayesfoundError(
                        f"{factor.text} cannot be part of an interaction. For a curve that varies "
                        "with another column write s(x, by=column), and for a slope (1 + x|g)."
                    )
                calls[i] = factor
    return calls


def _offset_argument(call: Call) -> Expression:
    if len(call.arguments) != 1 or call.keywords:
        raise BayesfoundError(f"{call.text} must hold one expression, as in offset(log(size)).")
    return call.arguments[0]


def _short_spellings(calls: Mapping[str, Call]) -> dict[str, tuple[str, ...]]:
    """Let s(x, by=f) be named as typed, or as s(x) or s where only one term would be meant."""
    pairs = [
        (spelling, label)
        for label, call in calls.items()
        for spelling in {
            call.text,
            call.function,
            label_of(call),
        }
    ]
    uses = Counter(spelling for spelling, _ in pairs)
    return {spelling: (label,) for spelling, label in pairs if uses[spelling] == 1}


def _group_spellings(calls: Mapping[str, Call]) -> dict[str, tuple[str, ...]]:
    """Let a group term be named with or without its brackets; (1|a/b) stands for both its terms."""
    spellings: dict[str, tuple[str, ...]] = {}
    written = {label: constant(call.keywords["written"], label) for label, call in calls.items()}
    for label, text in written.items():
        alike = tuple(other for other in written if written[other] == text)
        for name, labels in ((text, alike), (label, (label,))):
            spellings[name] = spellings[name[1:-1]] = labels
        spellings.setdefault(label.replace("(1 + ", "(", 1), (label,))
    return spellings


def _factor_columns(formula: Formula) -> set[str]:
    """Return the columns that are taken as labels, whatever they hold."""
    calls = (each for each in formula.tokens if isinstance(each, Call) and each.function in TERMS)
    given = (call.keywords.get(name) for call in calls for name in TERMS[call.function].labels)
    return formula.factor_columns | {each.text for each in given if isinstance(each, Column)}
