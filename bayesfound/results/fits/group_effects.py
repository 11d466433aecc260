"""The table of each group's own effects."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_share
from bayesfound.base.runtime import computing, slices
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS

_BLOCK_ROWS = 256

type Summariser = Callable[[Columns, int, float], Array]
"""Maps some columns, a predictor and an interval's probability to a summary of each row."""


def group_effects(model: LatentModel, summarise: Summariser, prob: float) -> pd.DataFrame:
    if not model.groups:
        raise BayesfoundError("The model has no group effects. Add a term such as (1|g).")
    tables, prob = {}, require_share("prob", prob)
    for each in model.groups:
        term, k = each.term, each.predictor
        places = np.r_[each.latent].reshape(term.prior.shape).T
        for label, values in zip(term.effect_labels, term.to_data, strict=True):
            weights = np.broadcast_to(values, places.shape)
            columns = model.matrix.blank(len(places)).with_effects(k, places, weights)
            table = _contrast(model, summarise, columns, k, prob).set_axis(term.levels)
            tables[model.predictors[k].named(label)] = table
    return pd.concat(tables, names=["effect", "group"])


def _contrast(
    model: LatentModel, summarise: Summariser, columns: Columns, predictor: int, prob: float
) -> pd.DataFrame:
    """Summarise one of the predictors that some internal columns give."""
    with computing(model.latent.width):
        parts = [
            summarise(columns.take(rows), predictor, prob)
            for rows in slices(len(columns), _BLOCK_ROWS)
        ]
    return pd.DataFrame(np.vstack(parts), columns=SUMMARY_COLUMNS)
