"""Summaries as labelled tables, and as text."""

import math

import pandas as pd

from bayesfound.base.arrays import Array


def summary_text(summary: pd.DataFrame, prob: float = 0.95) -> pd.DataFrame:
    """Return a summary whose intervals have this probability, as a table of text."""
    table = pd.DataFrame(
        [[number_text(x, row.sd) for x in row[1:5]] for row in summary.itertuples()],
        summary.index,
        [*summary.columns[:2], *(f"{50 + 50 * side * prob:.4g}%" for side in (-1, 1))],
    )
    for name in summary.columns[4:]:
        table[name] = summary[name].map(("{:.0f}" if name.startswith("ess") else "{:.3f}").format)
    return table.replace("nan", "")


def number_text(value: float, sd: float) -> str:
    """Show four digits, or as many more as it takes to resolve the uncertainty."""
    digits = 4
    if sd > 0 and math.isfinite(sd) and value and math.isfinite(value):
        digits = min(
            15, max(4, math.floor(math.log10(abs(value))) - math.floor(math.log10(sd)) + 2)
        )
    return f"{value:#.{digits}g}".removesuffix(".")


def wide_frame(
    values: Array, index: pd.Index, columns: pd.Index, classes: pd.Index | None
) -> pd.DataFrame:
    """Label summaries of shape (classes or 1, rows, columns)."""
    if classes is not None:
        names = [None, classes.name or "class"]
        columns = pd.MultiIndex.from_product([columns, classes], names=names)
    flat = values.transpose(1, 2, 0).reshape(len(index), len(columns))
    return pd.DataFrame(flat, index, columns, copy=False)
