"""The linear models that a model with learned widths or a network becomes when those are held."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.layout import rotated_again
from bayesfound.priors.scalar import fixed_at
from bayesfound.terms.base import Term


def with_terms(model: LatentModel, terms: Mapping[int, list[Term]]) -> LatentModel:
    """Swap terms of some predictors for ones of the same label and width. The layout stays."""
    predictors = [
        replace(each, design=each.design.with_terms(terms[k])) if k in terms else each
        for k, each in enumerate(model.predictors)
    ]
    return replace(model, predictors=tuple(predictors))


def held(model: LatentModel, widths: Array | None = None) -> LatentModel:
    """Fix the widths, by default at their mode, and take each network for its tangent."""
    if not model.nonlinear:
        return model
    hyperparameters = list(model.hyperparameters)
    for j, i in enumerate(model.width_places):
        value = hyperparameters[i].typical if widths is None else float(widths[j])
        hyperparameters[i] = replace(hyperparameters[i], prior=fixed_at(value), typical=value)
    predictors, layouts = list(model.predictors), list(model.layouts)
    for k in {each.predictor for each in model.nonlinear if widths is not None and each.is_radial}:
        terms: list[Term] = [
            each.term.at(hyperparameters[each.width_place].typical)
            for each in model.nonlinear
            if each.predictor == k and each.width_place is not None
        ]
        predictors[k] = predictors[k].with_terms(terms, model.response, model.rows)
        layouts[k] = rotated_again(layouts[k], predictors[k].root, [term.label for term in terms])
    return replace(
        model,
        nonlinear=(),
        hyperparameters=tuple(hyperparameters),
        predictors=tuple(predictors),
        layouts=tuple(layouts),
    )


def anchored(model: LatentModel, latent: Array) -> LatentModel:
    """Move each network's tangent to its weights in this latent vector."""
    nonlinear, terms = [], dict[int, list[Term]]()
    for each in model.nonlinear:
        if not each.is_radial:
            each = replace(each, term=replace(each.term, anchor=latent[each.latent]))
            terms.setdefault(each.predictor, []).append(each.term)
        nonlinear.append(each)
    return replace(with_terms(model, terms), nonlinear=tuple(nonlinear)) if terms else model


def restated(latent: Array, source: LatentModel, model: LatentModel) -> Array:
    """Return latent vectors, on the last axis, as `model` has them. One model is the other held."""
    latent = latent.copy()
    for each in source.nonlinear or model.nonlinear:
        first, second = (
            own.layouts[each.predictor].rotation(each.term.label) for own in (source, model)
        )
        latent[..., each.latent] = np.linalg.multi_dot(
            [latent[..., each.latent].reshape(-1, len(first)), first.T, second]
        ).reshape(*latent.shape[:-1], -1)
    return latent
