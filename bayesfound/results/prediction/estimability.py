"""Rows that break a dependence among the training columns, for which a column was left out."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing, warn
from bayesfound.data.table import Table, name_rows
from bayesfound.model.design import INTERCEPT
from bayesfound.model.latent_model import LatentModel
from bayesfound.terms.base import Term

_TOLERANCE, _ORIGIN_ROUNDING = 1e-6, 1e-12  # Of a column's size, and of its origin's.
_INVOLVED = 1e-9  # A column with a smaller share of a dependence is no part of it.


def find_breaches(
    model: LatentModel, table: Table, exclude: Collection[str] = (), less: Table | None = None
) -> Array:
    """Mark, in shape (2, rows), the rows that vary a constant column, and that break any other.

    A number that never varied simply has no effect. But which of several columns was left out
    depends on their order or their levels' names, so a row that parts them has no prediction.
    With `less`, it is the rows' differences from those that are judged.
    """
    breaches = np.zeros((2, len(table)), bool)
    for predictor, layout, _ in model.parts:
        design, null = predictor.design, layout.unidentified
        dense = set(design.labels).difference(each.label for each in design.indexed)
        dense -= {INTERCEPT} if model.family.has_baseline else set()
        if layout.aliased and set(exclude).isdisjoint(map(predictor.named, dense)):
            columns, typical = design.columns(table), np.linalg.norm(predictor.root, axis=0)
            sizes = _TOLERANCE * (np.abs(columns) + typical) + _ORIGIN_ROUNDING * np.abs(
                design.origin
            )
            columns = columns if less is None else columns - design.columns(less)
            is_broken = np.abs(columns @ null) > sizes @ np.abs(null)
            levelled = [name for term in design.terms for name in _of_levels(model, term)]
            shares = np.abs(null) * np.linalg.norm(predictor.root[1:], axis=0)[:, None]
            is_joint = (shares > _INVOLVED * typical @ np.abs(null)).sum(axis=0) > 1
            is_lost = np.isin(layout.aliased, levelled) | is_joint
            breaches |= [is_broken[:, side].any(axis=1) for side in (~is_lost, is_lost)]
    return breaches


def warn_of_breaches(model: LatentModel, breaches: Array, index: pd.Index) -> None:
    aliased = listing(model.coef.names[np.isnan(model.coef.affine_map[0])])
    outcomes = (
        "It takes those coefficients as 0.",
        "It is NaN. Drop a redundant term, merge levels, or pool them in (1|g).",
    )
    for rows, outcome in zip((breaches[0] & ~breaches[1], breaches[1]), outcomes, strict=True):
        if rows.any():
            warn(
                f"The prediction for {name_rows(index, rows)} depends on {aliased}, which the "
                f"training data could not tell from other columns. {outcome}"
            )


def _of_levels(model: LatentModel, term: Term) -> tuple[str, ...]:
    """Return the term's coefficients' names, if it has a factor."""
    types = model.rows.types
    has_factor = any(
        name in model.terms.factors or types[name].kind == "label" for name in term.variables
    )
    return term.coef_names if has_factor else ()
