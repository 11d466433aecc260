"""Folds for cross-validation."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.model.latent_model import LatentModel

CHOOSING_FOLDS = 5
HELD_OUT_FOLDS = 10


def folds(model: LatentModel, count: int) -> list[Array]:
    """Return a mask for each fold. They follow from the rows' ranks, not from their order."""
    ranks = np.argsort(model.rows.shuffled())
    return [ranks % count == fold for fold in range(min(count, len(ranks)))]


def folds_for_lam(model: LatentModel, term: str) -> list[Array]:
    if len(model.rows) < 2 * CHOOSING_FOLDS:
        raise BayesfoundError(
            f"Choosing {term}'s lam by cross-validation needs {2 * CHOOSING_FOLDS} rows. Give lam."
        )
    return folds(model, CHOOSING_FOLDS)


def without(fold: Array) -> Array:
    """Return the other rows' shares, raised so that a penalty weighs as it does on all rows."""
    return ~fold / np.mean(~fold)
