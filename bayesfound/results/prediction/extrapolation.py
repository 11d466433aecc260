"""The warning for rows that lie outside the training range of a smooth."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np

from bayesfound.base.errors import warn
from bayesfound.data.table import Table, as_given, name_rows
from bayesfound.formula.expressions import Column, columns_in
from bayesfound.model.latent_model import LatentModel

# Of the range. New rows that are like the training rows often lie this far beyond them.
_SLACK = 0.01
_is_expected = ContextVar("is_expected", default=False)


def expecting_extrapolation() -> AbstractContextManager[object]:
    """Silence the warning where rows are resampled, and some are bound to fall outside."""
    return _is_expected.set(True)


def warn_of_extrapolation(
    model: LatentModel, table: Table, exclude: Collection[str], names_rows: bool = True
) -> None:
    """Check the axes whose columns the table has, and warn once of each."""
    if _is_expected.get():
        return
    axes = {
        margin.x.text: (predictor.named(term.label), margin)
        for predictor in model.predictors
        for term in predictor.design.terms
        if predictor.named(term.label) not in exclude
        for margin in term.spline_margins
        if not margin.cyclic and table.columns.keys() >= set(columns_in(margin.x))
    }
    if axes and (incomplete := table.missing(table.columns)[0]).any():
        table = table.take(~incomplete)
    for text, (label, margin) in axes.items():
        if (is_outside := abs(margin.inputs(table) - 0.5) > 0.5 + _SLACK).any():
            ends = margin.lower + np.array([0, margin.span])
            is_date = isinstance(margin.x, Column) and model.rows.types[text].kind == "date"
            low, high = (
                as_given(ends, model.rows.types[text]).astype(str)
                if is_date
                else map("{:g}".format, ends)
            )
            where = (
                f"in {name_rows(table.index, is_outside)}"
                if names_rows
                else "at some of the values asked for"
            )
            warn(
                f"Extrapolating: {text} lies outside the training range of {label}, {low} to "
                f"{high}, {where}. There the curve goes on straight, and its interval allows for "
                "no new bend."
            )
