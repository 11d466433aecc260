"""Kernels fitted to rows of which many are exact copies, as weights or a bootstrap make them.

A row and its copy show no noise. A kernel can pass through every row, so its posterior then piles
up at σ = 0. As in cross-validation, copies must have no say in the amount of smoothing.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesfound.assembly import Assembled
from bayesfound.data.expressions import columns_in
from bayesfound.data.table import hashed
from bayesfound.errors import listing
from bayesfound.inference.map import find_map
from bayesfound.inference.widths import specify
from bayesfound.numerics.runtime import computing
from bayesfound.parameters import build_spec
from bayesfound.terms.dictionary import Kernel

_MANY = 1.1  # With fewer observations for each distinct row, a sound mode stands apart.


def smoothed_without_copies(assembled: Assembled, priors: object) -> Assembled:
    """If copies would mislead, give each kernel the width and λ that the distinct rows choose."""
    (design, *_), response, rows = assembled.designs, assembled.response, assembled.rows
    kernels = [term for term in design.terms if isinstance(term, Kernel) and term.lam is None]
    if not kernels or not response.family.is_quadratic:
        return assembled
    inputs = design.variables()
    places, values = (
        pd.Series(hashed((rows.columns[name] for name in names), len(rows)))
        for names in (inputs, [*inputs, *columns_in(response.expression)])
    )
    is_first = ~values.duplicated().to_numpy()
    ratio = response.counts(rows).sum() / is_first.sum()
    if ratio < _MANY or places.nunique() < is_first.sum():
        return assembled
    with computing(0):
        scales = build_spec(assembled, priors).scales
    labels = [term.label for term in kernels]
    own = [scales[0], *(scale for scale in scales if scale.label in labels)]
    if any(scale.prior and scale.prior.kind in ("given", "fixed") for scale in own):
        return assembled

    once = replace(
        assembled, response=replace(response, freq_weights=None), rows=rows.take(is_first)
    )
    spec = specify(once, priors)
    with computing(spec.dense_size):
        found = find_map(spec, None).scales
    terms = []
    for term in spec.predictors[0].design.terms:
        if isinstance(term, Kernel) and term.label in labels:
            tau = found[next(block.scales[0] for block in spec.shrunk if block.label == term.label)]
            lam = ratio * (found[0] / max(tau, 1e-6 * found[0])) ** 2
            terms.append(replace(term, typical=None, lam=float(np.fmax(lam, 1e-12))))
    note = (
        f"Many rows are exact copies, which would pass for an absence of noise. So the width and "
        f"lam of {listing(labels)} were chosen from the {is_first.sum():,} distinct rows, and are "
        "held fixed. If the weights are precisions, pass them as var_weights."
    )
    return replace(assembled, designs=(design.with_terms(terms),), notes=(*assembled.notes, note))
