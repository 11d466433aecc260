"""A first rough fit, which shows whether the default coefficient prior is too narrow."""

from dataclasses import replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing
from bayesfound.inference.laplace.method import ROUGH_GAIN, Laplace
from bayesfound.inference.laplace.starts import RobustSearch
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import WIDTH_LABEL, LatentModel
from bayesfound.model.linearisation import held
from bayesfound.model.runs import PenalisedRun
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.priors.scalar import DEFAULT_WIDTH, half_t

_CONFLICT_SDS = 3.0
# The prior has not shrunk a robust fit. Up to this many sds, times the fourth root of the rows'
# number, it would move one by no more than about a standard error.
_ROBUST_CONFLICT_SDS = 1.7


def resolve_prior_conflict(model: LatentModel) -> tuple[LatentModel, Array | None]:
    """Return the model, with a learned width where that is needed, and a start for its fits.

    Under an identity link no coefficient can be far outside the default, unless it treats the rows
    that are far out in x as outliers. Under another, a long tail in x makes its standard deviation
    large, and the prior on its slope far too tight.
    """
    is_plain = model.family.is_additive and len(model.parts) == 1
    if not model.latent.with_prior("default") or (is_plain and model.family.is_log_concave):
        return model, None
    space = UnconstrainedSpace(held(model), sampling=False)
    latent = None if is_plain else _rough_fit(space)
    rough = np.zeros(model.latent.size) if latent is None else latent
    is_far = np.abs(rough) > _CONFLICT_SDS * model.latent.default_sd
    needed = np.zeros(model.latent.size)
    if not model.family.is_log_concave:
        search = RobustSearch(space.model, rough)
        for fit in search.fits()[:1]:
            sds = max(_CONFLICT_SDS, _ROBUST_CONFLICT_SDS * model.count**0.25)
            robust = np.abs(search.latent(fit))
            needed = np.where(robust > sds * model.latent.default_sd, robust, 0)
    for k, (predictor, _, run) in enumerate(model.parts):
        if far := dict.fromkeys(model.latent.labels[run][(is_far | (needed > 0))[run]]):
            model = _with_learned_width(
                model,
                k,
                max(predictor.spread, needed[run].max() / DEFAULT_WIDTH),
                f"The effect of {listing(far)} is too large for the default prior, so that prior's "
                f"width is learned, as tau[{predictor.named(WIDTH_LABEL)}]. A predictor with a "
                "long tail, or one that separates the outcomes, does this.",
            )
    return model, latent


def _rough_fit(space: UnconstrainedSpace) -> Array | None:
    laplace = Laplace(space, None, ROUGH_GAIN)
    if space.model.family.modelled:
        return laplace.adjusted.latent
    settled = laplace.settle(space.typical)
    return settled.latent + settled.step if settled else None


def _with_learned_width(model: LatentModel, k: int, size: float, note: str) -> LatentModel:
    """Make the width of one predictor's default coefficient prior a scale of its own.

    `size` takes the place of the predictor's spread in that scale's prior.
    """
    predictor, layout, run = model.parts[k]
    label, count = predictor.named(WIDTH_LABEL), len(layout.coordinates("default"))
    hyper = Hyperparameter.of("tau", label, half_t(size), DEFAULT_WIDTH * size)
    latent = slice(run.start, run.start + count)
    block = PenalisedRun(label, latent, (len(model.hyperparameters),), np.ones((1, count)))
    return replace(
        model,
        hyperparameters=(*model.hyperparameters, hyper),
        penalised=(*model.penalised, block),
        notes=(*model.notes, note),
    )
