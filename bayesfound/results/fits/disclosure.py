"""Whether a fit that is saved without its training rows would still give one away.

Intervals need the coefficients' covariance, whose inverse is XᵀWX plus a known prior. If Xv picks
out one row, as a level with one row does, then XᵀWXv is that row. Such rows have leverage 1.
"""

from typing import NoReturn

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, counted
from bayesfound.data.table import Table, Withheld, name_rows
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.predictor import Predictor
from bayesfound.model.runs import IndexedRun

_RANK_TOLERANCE = 1e-10
_WHOLE_LEVERAGE = 1 - 1e-7


def require_rows_hidden(model: LatentModel, has_covariance: bool) -> None:
    """Draws give cross-products exactly only for the columns of `coef`, by how they are rotated.

    A fit that `has_covariance` gives those of its smooths and groups too.
    """
    if isinstance(model.rows, Withheld):
        return
    for predictor in model.predictors:
        for term in predictor.design.parts:
            if term.copies_rows(model.rows):
                raise BayesfoundError(
                    f"{term.label} is made of training rows, so the fit cannot be saved without "
                    "them. Save it with its data, or use a term with few coefficients, such as s()."
                )
    for predictor, layout, _ in model.parts:
        named = {term.label for term in predictor.design.terms if term.coef_names}
        blocks = [b for b in layout.penalised if has_covariance or b.term in named]
        entries = np.r_[: len(layout.unpenalised), *map(layout.entries, blocks)].astype(int)
        if entries.size and len(alone := _isolated(model, predictor, layout.embedding[:, entries])):
            _refuse(
                f"The model's columns single out {name_rows(alone, slice(None))}",
                "Merge levels that have one row, or use fewer columns or knots",
            )
    for indexed in model.indexed if has_covariance else ():
        if single := int((_group_sizes(model, indexed) <= 1).sum()):
            _refuse(
                f"{indexed.label} has {counted(single, 'group')} of one row",
                "Merge such groups, or save the posterior from sample()",
            )


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise BayesfoundError(
        f"{cause}, whose values could be read back from the fit, so it cannot be saved without its "
        f"data. {remedy}; or save it with its data, and guard it as you do them."
    )


def _isolated(model: LatentModel, predictor: Predictor, directions: Array) -> pd.Index:
    """Return the labels of the rows with leverage 1 among some combinations of the columns."""
    design, response = predictor.design, model.response
    if model.has_network:  # Its columns have moved with its weights since the rows were reduced.
        predictor = predictor.with_terms([], response, model.rows)
    moments = predictor.factor[:, :-1] @ directions
    norms = np.linalg.norm(moments, axis=0) + 1e-300
    _, strengths, rotation = np.linalg.svd(moments / norms, full_matrices=False)
    kept = strengths > _RANK_TOLERANCE * strengths[0]
    whitening = (directions / norms) @ rotation[kept].T / strengths[kept]

    def labels(part: Table) -> pd.Index:
        leverages = response.weights(part) * np.square(design.columns(part) @ whitening).sum(axis=1)
        return part.index[leverages > _WHOLE_LEVERAGE]

    return model.rows.fold(labels, lambda left, right: left.append(right), size=design.block_rows)


def _group_sizes(model: LatentModel, term: IndexedRun) -> Array:
    return model.rows.fold(
        lambda part: np.bincount(term.term.codes(part), None, term.prior.shape[1])
    )
