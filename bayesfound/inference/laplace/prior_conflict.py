"""A first rough fit, which shows whether the default coefficient prior is too narrow."""

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing
from bayesfound.inference.laplace.method import ROUGH_GAIN, Laplace
from bayesfound.inference.laplace.starts import RobustSearch
from bayesfound.inference.unconstrained import Axes
from bayesfound.model.latent_model import WIDTH_LABEL, Spec
from bayesfound.model.linearisation import held
from bayesfound.priors.scalar import DEFAULT_WIDTH

_CONFLICT_SDS = 3.0
# The prior has not shrunk a robust fit. Up to this many sds, times the fourth root of the rows'
# number, it would move one by no more than about a standard error.
_ROBUST_CONFLICT_SDS = 1.7


def run_pilot(spec: Spec) -> tuple[Spec, Array | None]:
    """Return the model, with a learned width where that is needed, and a start for its fits.

    Under an identity link no coefficient can be far outside the default, unless it treats the rows
    that are far out in x as outliers. Under another, a long tail in x makes its standard deviation
    large, and the prior on its slope far too tight.
    """
    is_plain = spec.family.link == "identity" and len(spec.parts) == 1
    if not spec.coordinates("default") or (is_plain and spec.family.is_log_concave):
        return spec, None
    axes = Axes(held(spec), sampling=False)
    latent = None if is_plain else _rough_fit(axes)
    rough = np.zeros(spec.size) if latent is None else latent
    is_far = np.abs(rough) > _CONFLICT_SDS * spec.default_sd
    needed = np.zeros(spec.size)
    if not spec.family.is_log_concave:
        search = RobustSearch(axes.spec, rough)
        for fit in search.fits()[:1]:
            sds = max(_CONFLICT_SDS, _ROBUST_CONFLICT_SDS * spec.count**0.25)
            robust = np.abs(search.latent(fit))
            needed = np.where(robust > sds * spec.default_sd, robust, 0)
    for k, (predictor, _, run) in enumerate(spec.parts):
        if far := dict.fromkeys(spec.labels[run][(is_far | (needed > 0))[run]]):
            spec = spec.with_learned_width(
                k,
                max(predictor.spread, needed[run].max() / DEFAULT_WIDTH),
                f"The effect of {listing(far)} is too large for the default prior, so that prior's "
                f"width is learned, as tau[{predictor.named(WIDTH_LABEL)}]. A predictor with a "
                "long tail, or one that separates the outcomes, does this.",
            )
    return spec, latent


def _rough_fit(axes: Axes) -> Array | None:
    laplace = Laplace(axes, None, ROUGH_GAIN)
    if axes.spec.family.modelled:
        return laplace.balanced.latent
    settled = laplace.settle(axes.typical)
    return settled.latent + settled.step if settled else None
