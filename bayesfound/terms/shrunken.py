"""Columns whose coefficients share one prior, and ``ridge(a, b, ...)``, for which J = ‖β‖²."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call, columns_in
from bayesfound.terms.base import (
    Block,
    Penalty,
    Sparsity,
    Term,
    Training,
    check_lam,
    label_of,
    options,
)
from bayesfound.terms.encoding import Encoding, encode_arguments, side_by_side

_ROUNDING = 1e-12  # A spread this small beside a column's size is no spread.


@record("term/shrunken", "label variables names encodings lam standardize sparsity")
@dataclass(frozen=True, eq=False)
class Shrunken(Term):
    """With `standardize`, J is of each coefficient times its column's standard deviation."""

    label: str
    variables: tuple[str, ...]
    names: tuple[str, ...]
    encodings: tuple[Encoding, ...]
    lam: float | None
    standardize: bool
    sparsity: Sparsity | None

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def coef_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def description(self) -> str:
        return f"{counted(self.width, 'shrunken column')}{', standardised' * self.standardize}"

    def inputs(self, table: Table) -> Array:
        return side_by_side(self.encodings, table)

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        spread = np.ones(self.width)
        if self.standardize and self.lam != 0:
            spread = np.linalg.norm(root - np.outer(ones, ones @ root), axis=0)
            spread[spread <= _ROUNDING * np.linalg.norm(root, axis=0)] = 1
        return [
            Block(self.label, np.diag(1 / spread), (Penalty(self.label, self.lam),), self.sparsity)
        ]


def learn_ridge(call: Call, training: Training) -> Shrunken:
    return learn_shrunken(call, training, options(call, {"lam": None, "standardize": True}), None)


def learn_shrunken(
    call: Call, training: Training, given: Mapping[str, object], sparsity: Sparsity | None
) -> Shrunken:
    if not isinstance(given["standardize"], bool):
        raise BayesfoundError(f"In {call.text}, standardize must be True or False.")
    encodings = encode_arguments(call, training)
    names = tuple(name for encoding in encodings for name in encoding.names)
    limits.check_columns(len(names), call.text, "Use fewer columns.")
    label, lam = label_of(call), check_lam(call, given.get("lam"))
    return Shrunken(label, columns_in(call), names, encodings, lam, given["standardize"], sparsity)
