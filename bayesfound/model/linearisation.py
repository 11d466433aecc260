"""The linear models that a model with learned widths or a network becomes when those are held."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.model.latent_model import Spec
from bayesfound.model.layout import rotated_again
from bayesfound.priors.scalar import fixed_at
from bayesfound.terms.base import Term
from bayesfound.terms.dictionary import Nonlinear, Radial


def with_terms(spec: Spec, terms: Mapping[int, list[Term]]) -> Spec:
    """Swap terms of some predictors for ones of the same label and width. The layout stays."""
    predictors = [
        replace(each, design=each.design.with_terms(terms[k])) if k in terms else each
        for k, each in enumerate(spec.predictors)
    ]
    return replace(spec, predictors=tuple(predictors))


def held(spec: Spec, widths: Array | None = None) -> Spec:
    """Fix the widths, by default at their mode, and take each network for its tangent."""
    if not spec.flexible:
        return spec
    scales = list(spec.scales)
    for j, i in enumerate(spec.width_scales):
        value = scales[i].typical if widths is None else float(widths[j])
        scales[i] = replace(scales[i], prior=fixed_at(value), typical=value)
    predictors, layouts = list(spec.predictors), list(spec.layouts)
    for k in {each.predictor for each in spec.flexible if widths is not None and each.is_radial}:
        terms: list[Term] = [
            each.term.at(scales[each.scale].typical)
            for each in spec.flexible
            if each.predictor == k and isinstance(each.term, Radial) and each.scale is not None
        ]
        predictors[k] = predictors[k].with_terms(terms, spec.response, spec.rows)
        layouts[k] = rotated_again(layouts[k], predictors[k].root, [term.label for term in terms])
    return replace(
        spec,
        flexible=(),
        scales=tuple(scales),
        predictors=tuple(predictors),
        layouts=tuple(layouts),
    )


def anchored(spec: Spec, latent: Array) -> Spec:
    """Move each network's tangent to its weights in this latent vector."""
    flexible, terms = [], dict[int, list[Term]]()
    for each in spec.flexible:
        if isinstance(each.term, Nonlinear):
            each = replace(each, term=replace(each.term, anchor=latent[each.latent]))
            terms.setdefault(each.predictor, []).append(each.term)
        flexible.append(each)
    return replace(with_terms(spec, terms), flexible=tuple(flexible)) if terms else spec


def restated(latent: Array, source: Spec, spec: Spec) -> Array:
    """Return latent vectors, on the last axis, as `spec` has them. One spec is the other held."""
    latent = latent.copy()
    for each in source.flexible or spec.flexible:
        first, second = (
            own.layouts[each.predictor].rotation(each.term.label) for own in (source, spec)
        )
        latent[..., each.latent] = np.linalg.multi_dot(
            [latent[..., each.latent].reshape(-1, len(first)), first.T, second]
        ).reshape(*latent.shape[:-1], -1)
    return latent
