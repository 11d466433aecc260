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
from bayesfound.inference.unconstrained import Axes
from bayesfound.model.assembly import Assembled
from bayesfound.model.latent_model import Spec
from bayesfound.model.linearisation import held
from bayesfound.terms.dictionary import Kernel

_SWAY = 0.2  # In log σ.


def specify_despite_copies(assembled: Assembled, priors: object) -> Spec:
    """If copies sway σ, hold each kernel at the width and λ that the distinct rows choose."""
    spec, design, response = specify(assembled, priors), assembled.designs[0], assembled.response
    labels = [term.label for term in design.terms if isinstance(term, Kernel) and term.lam is None]
    if not labels or not response.family.is_quadratic or (is_first := _originals(spec)) is None:
        return spec
    own = [spec.scales[0], *(scale for scale in spec.scales if scale.label in labels)]
    if any(scale.prior and scale.prior.kind in ("given", "fixed") for scale in own):
        return spec
    rows, unweighted = assembled.rows.take(is_first), replace(response, freq_weights=None)
    once = specify(replace(assembled, response=unweighted, rows=rows), priors)
    scales = _scales_at_mode(once)
    if abs(np.log(_scales_at_mode(spec)[0] / scales[0])) < _SWAY:
        return spec

    terms = []
    for term in once.predictors[0].design.terms:
        if isinstance(term, Kernel) and term.label in labels:
            tau = scales[next(each.scales[0] for each in once.shrunk if each.label == term.label)]
            lam = spec.count / once.count * np.clip(scales[0] / tau, 1e-6, 1e6) ** 2
            terms.append(replace(term, typical=None, lam=float(lam)))
    note = (
        "Some rows are exact copies, which would pass for an absence of noise. So the width and "
        f"lam of {listing(labels)} were chosen from the {len(rows):,} distinct rows, and are "
        "held fixed. If the weights are precisions, pass them as var_weights."
    )
    designs, notes = (design.with_terms(terms),), (*assembled.notes, note)
    return specify(replace(assembled, designs=designs, notes=notes), priors)


def _originals(spec: Spec) -> Array | None:
    """Mark the first of each row's copies; None if there are none, or if other ties show noise."""
    inputs, rows = spec.variables(), spec.rows
    places, values = (
        pd.Series(hashed((rows.columns[name] for name in names), len(rows)))
        for names in (inputs, [*inputs, *columns_in(spec.response.expression)])
    )
    is_first = ~values.duplicated().to_numpy()
    return is_first if places.nunique() == is_first.sum() < spec.count else None


def _scales_at_mode(spec: Spec) -> Array:
    axes = Axes(held(spec), sampling=False)
    with computing(spec.dense_size):
        return axes.scales(smooth_mode(axes, None, exact=False).local.point)
