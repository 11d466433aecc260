"""Columns whose coefficients share one prior, and ``ridge(a, b, ...)``, for which J = ‖β‖²."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesfound import limits
from bayesfound.arrays import Array
from bayesfound.data.expressions import Call, columns_in
from bayesfound.data.table import Table
from bayesfound.errors import BayesfoundError, counted
from bayesfound.terms.base import Block, Penalty, Sparsity, Training, check_lam, options
from bayesfound.terms.encoding import Encoding, encode


@dataclass(frozen=True, eq=False)
class Shrunken:
    """With `standardize`, J is of each coefficient times its column's standard deviation."""

    label: str
    variables: tuple[str, ...]
    names: tuple[str, ...]
    encodings: tuple[Encoding, ...]
    lam: float | None
    standardize: bool
    sparsity: Sparsity | None
    basis: None = None

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def description(self) -> str:
        return f"{counted(self.width, 'shrunken column')}{', standardised' * self.standardize}"

    def inputs(self, table: Table) -> Array:
        return np.vstack([encoding(table).T for encoding in self.encodings]).T

    def blocks(self, root: Array, ones: Array) -> list[Block]:
        spread = np.ones(self.width)
        if self.standardize and self.lam != 0:
            spread = np.linalg.norm(root - np.outer(ones, ones @ root), axis=0)
            spread[spread <= 1e-12 * np.linalg.norm(root, axis=0)] = 1
        return [
            Block(self.label, np.diag(1 / spread), (Penalty(self.label, self.lam),), self.sparsity)
        ]

    def sweep(self, table: Table) -> None:
        return None


def learn_ridge(call: Call, training: Training) -> Shrunken:
    return learn_shrunken(call, training, options(call, {"lam": None, "standardize": True}), None)


def learn_shrunken(
    call: Call, training: Training, given: Mapping[str, object], sparsity: Sparsity | None
) -> Shrunken:
    if not call.arguments or not isinstance(given["standardize"], bool):
        raise BayesfoundError(
            f"{call.text} must list columns or patterns, as in {call.function}(a, b, "
            f"standardize=False) or {call.function}('x*')."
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
    # Every level keeps its column, so that none is singled out as a baseline.
    encodings = tuple(encode(factor, training, drop_level=False) for factor in factors)
    names = tuple(name for encoding in encodings for name in encoding.names)
    limits.check_columns(len(names), call.text, "Use fewer columns.")
    label = f"{call.function}({', '.join(argument.text for argument in call.arguments)})"
    lam = check_lam(call, given.get("lam"))
    return Shrunken(label, columns_in(call), names, encodings, lam, given["standardize"], sparsity)
