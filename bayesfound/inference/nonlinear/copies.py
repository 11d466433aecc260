"""Kernels fitted to rows of which some are exact copies, as weights or a bootstrap make them.

A row and its copy show no noise. A kernel can pass through every row, so its posterior then piles
up at σ = 0. As in cross-validation, copies must have no say in the amount of smoothing.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing
from bayesfound.base.runtime import computing
from bayesfound.data.table import hashed
from bayesfound.formula.expressions import columns_in
from bayesfound.inference.laplace.smooth_mode import smooth_mode
from bayesfound.inference.nonlinear.widths import specify
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.assembly import Assembled
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held
from bayesfound.terms.dictionary import kernels_in

_SWAY = 0.2  # In log σ.
_LEAST_RATIO, _GREATEST_RATIO = 1e-6, 1e6  # Of σ to τ: a λ of 0 or ∞ would change the term.


def specify_despite_copies(assembled: Assembled, priors: object) -> LatentModel:
    """If copies sway σ, hold each kernel at the width and λ that the distinct rows choose."""
    model, design, response = specify(assembled, priors), assembled.designs[0], assembled.response
    labels = [term.label for term in kernels_in(design.terms) if term.lam is None]
    if not labels or not response.family.is_quadratic or (is_first := _originals(model)) is None:
        return model
    own = [
        model.hyperparameters[0],
        *(hyper for hyper in model.hyperparameters if hyper.label in labels),
    ]
    if any(hyper.prior and hyper.prior.kind in ("given", "fixed") for hyper in own):
        return model
    rows, unweighted = assembled.rows.take(is_first), replace(response, freq_weights=None)
    once = specify(replace(assembled, response=unweighted, rows=rows), priors)
    hyperparameters = _hyperparameters_at_mode(once)
    if abs(np.log(_hyperparameters_at_mode(model)[0] / hyperparameters[0])) < _SWAY:
        return model

    terms = []
    for term in kernels_in(once.predictors[0].design.terms):
        if term.label in labels:
            tau = hyperparameters[
                next(each.hyperparameters[0] for each in once.penalised if each.label == term.label)
            ]
            lam = (
                model.count
                / once.count
                * np.clip(hyperparameters[0] / tau, _LEAST_RATIO, _GREATEST_RATIO) ** 2
            )
            terms.append(replace(term, typical=None, lam=float(lam)))
    note = (
        "Some rows are exact copies, which would pass for an absence of noise. So the width and "
        f"lam of {listing(labels)} were chosen from the {len(rows):,} distinct rows, and are "
        "held fixed. If the weights are precisions, pass them as var_weights."
    )
    designs, notes = (design.with_terms(terms),), (*assembled.notes, note)
    return specify(replace(assembled, designs=designs, notes=notes), priors)


def _originals(model: LatentModel) -> Array | None:
    """Mark the first of each row's copies; None if there are none, or if other ties show noise."""
    inputs, rows = model.terms.variables(), model.rows
    places, values = (
        pd.Series(hashed((rows.columns[name] for name in names), len(rows)))
        for names in (inputs, [*inputs, *columns_in(model.response.expression)])
    )
    is_first = ~values.duplicated().to_numpy()
    return is_first if places.nunique() == is_first.sum() < model.count else None


def _hyperparameters_at_mode(model: LatentModel) -> Array:
    space = UnconstrainedSpace(held(model), sampling=False)
    with computing(model.latent.dense_size):
        return space.hyperparameters(smooth_mode(space, None, exact=False).expansion.point)
