"""Which rows of a training table count, and for how much."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted
from bayesfound.data.table import NAMED_ROWS, Table, name_rows

NO_ROWS = "The data has no rows. Pass a table with at least one."


def read_weights(name: str | None, table: Table, kind: str = "weights") -> Array:
    """Return a column of weights, or ones if there is none."""
    if name is None or name not in table.columns:
        return np.broadcast_to(1.0, len(table))
    weights = table.columns[name]
    if not isinstance(weights, np.ndarray):
        raise BayesfoundError(f"The {kind} {name!r} hold text. Convert them to numbers.")
    if (weights < 0).any():
        raise BayesfoundError(
            f"The {kind} {name!r} are negative in {name_rows(table.index, weights < 0)}. "
            f"{kind.capitalize()} must be 0 or more."
        )
    return weights


@dataclass(frozen=True, eq=False)
class Omissions:
    """The rows that are incomplete or weigh nothing, out of `given`."""

    given: int
    incomplete: int
    weightless: int
    gaps: Counter[str]  # By column.
    first: pd.Index  # The labels of the first incomplete rows.

    def merged(self, other: Omissions) -> Omissions:
        return Omissions(
            self.given + other.given,
            self.incomplete + other.incomplete,
            self.weightless + other.weightless,
            self.gaps + other.gaps,
            self.first.append(other.first)[:NAMED_ROWS],
        )

    @property
    def usable(self) -> int:
        return self.given - self.incomplete - self.weightless

    def notes(self, missing: str) -> list[str]:
        """Say what was left out; or refuse, if that is every row or `missing` forbids it."""
        if self.given == 0:
            raise BayesfoundError(NO_ROWS)
        causes = ", ".join(f"{name}: {count:,}" for name, count in self.gaps.items())
        if self.gaps and missing == "error":
            raise BayesfoundError(
                f"Values are missing in {name_rows(self.first, slice(None), self.incomplete)} "
                f"({causes}). Fill them in, or pass missing='drop' to leave those rows out."
            )
        if self.incomplete == self.given:
            raise BayesfoundError(
                f"Every row has a missing value ({causes}). Fill them in, or leave such a column "
                "out."
            )
        if not self.usable:
            raise BayesfoundError("Every row has a weight of 0. Give some a positive weight.")
        reasons = {f"missing values ({causes})": self.incomplete, "a weight of 0": self.weightless}
        return [
            f"Left out {counted(count, 'row')} of {self.given:,} for {reason}."
            for reason, count in reasons.items()
            if count
        ]


def usable_rows(table: Table, weights: Collection[str]) -> tuple[Table, Omissions]:
    """Drop the rows that are incomplete or weigh nothing, and count them."""
    incomplete, gaps = table.missing(table.columns)
    weightless = np.zeros(len(table), bool)
    for name in weights:
        weightless |= (read_weights(name, table) == 0) & ~incomplete
    first = table.index[np.flatnonzero(incomplete)[:NAMED_ROWS]]
    with_gaps, without_weight = (int(np.count_nonzero(rows)) for rows in (incomplete, weightless))
    found = Omissions(len(table), with_gaps, without_weight, Counter(gaps), first)
    if found.usable == len(table):
        return table, found
    used = ~(incomplete | weightless)
    return replace(table.take(used), used=used), found
