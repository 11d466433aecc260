"""Unpenalised terms: numbers, factors, transforms and their interactions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice, product, starmap

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import counted
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import columns_in
from bayesfound.formula.parser import Product, full_rank_codings
from bayesfound.terms.base import Block, Crossing, Term, Training
from bayesfound.terms.encoding import Encoder, Encoding, is_categorical


@record("term/linear", "label variables names groups")
@dataclass(frozen=True, eq=False)
class Linear(Term):
    """Each entry of `groups` gives the products of its encodings' columns, the first fastest."""

    label: str
    variables: tuple[str, ...]
    names: tuple[str, ...]
    groups: tuple[tuple[Encoding, ...], ...]

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def coef_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def description(self) -> str:
        return counted(self.width, "column")

    def inputs(self, table: Table) -> Array:
        parts = [reduce(_interact, (encoding(table) for encoding in g)) for g in self.groups]
        return parts[0] if len(parts) == 1 else np.hstack([np.empty((len(table), 0)), *parts])

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        names = iter(self.names)
        crossings = tuple(_crossing(group, names) for group in self.groups)
        return [Block(self.label, np.eye(self.width), crossings=crossings)]


def learn_linear(
    products: Sequence[Product],
    intercept: bool,
    training: Training,
    check_width: Callable[[int], None],
) -> list[Linear]:
    """Learn all the linear terms together, since each one's coding depends on those before it.

    `check_width` refuses too many columns in all.
    """
    factors = list({factor.text: factor for term in products for factor in term}.values())
    number = {factor.text: i for i, factor in enumerate(factors)}
    codings = full_rank_codings(
        intercept,
        tuple(tuple(number[factor.text] for factor in term) for term in products),
        frozenset(i for i, factor in enumerate(factors) if is_categorical(factor, training.table)),
    )
    encoder, labels = Encoder(training), [":".join(f.text for f in term) for term in products]
    encoded = cache(lambda i, drop_level: encoder(factors[i], drop_level))

    def check(width_of: Callable[[int, bool], int]) -> None:
        widths = [sum(math.prod(starmap(width_of, g)) for g in own if g) for own in codings]
        for label, width in zip(labels, widths, strict=True):
            limits.check_columns(
                width, f"The term {label}", "Merge levels, or drop the interaction."
            )
        check_width(sum(widths))

    check(lambda i, drop_level: encoder.least_width(factors[i], drop_level))
    check(lambda *entry: len(encoded(*entry).names))
    terms = []
    for term, label, coding in zip(products, labels, codings, strict=True):
        groups = tuple(tuple(encoded(*entry) for entry in group) for group in coding if group)
        names = tuple(
            ":".join(reversed(parts))
            for group in groups
            for parts in product(*(encoding.names for encoding in reversed(group)))
        )
        terms.append(Linear(label, columns_in(*term), names, groups))
    return terms


def _crossing(group: tuple[Encoding, ...], names: Iterator[str]) -> Crossing:
    codings = tuple(np.eye(len(e.names)) if e.coding is None else e.coding for e in group)
    is_whole = all(e.levels and len(e.levels.values) == len(e.names) for e in group)
    factors = frozenset(() if is_whole else (each.expression.text for each in group))
    return Crossing(tuple(islice(names, math.prod(len(e.names) for e in group))), factors, codings)


def _interact(fast: Array, slow: Array) -> Array:
    return (slow[:, :, None] * fast[:, None, :]).reshape(len(fast), slow.shape[1] * fast.shape[1])
