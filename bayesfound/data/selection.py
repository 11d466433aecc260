"""Which rows of a training table count, and for how much."""

from dataclasses import replace

import numpy as np

from bayesfound.arrays import Array
from bayesfound.data.table import Table, name_rows
from bayesfound.errors import BayesfoundError, counted


def read_weights(name: str | None, table: Table) -> Array:
    """Return a column of weights, or ones if there is none."""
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


def usable_rows(table: Table, weights: list[str], missing: str) -> tuple[Table, list[str]]:
    """Drop the rows that are incomplete or weigh nothing, and return notes that say so."""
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
        weightless |= (read_weights(name, table) == 0) & ~incomplete
    if (incomplete | weightless).all():
        raise BayesfoundError("Every row has a weight of 0. Give some a positive weight.")
    reasons = {f"missing values ({causes})": incomplete, "a weight of 0": weightless}
    notes = [
        f"Left out {counted(int(rows.sum()), 'row')} of {len(table):,} for {reason}."
        for reason, rows in reasons.items()
        if rows.any()
    ]
    used = ~(incomplete | weightless)
    return (replace(table.take(used), used=used) if notes else table), notes
