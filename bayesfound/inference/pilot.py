"""A first rough fit, which shows whether the default coefficient prior is too narrow."""

import numpy as np

from bayesfound.arrays import Array
from bayesfound.errors import listing
from bayesfound.inference.axes import Axes
from bayesfound.inference.laplace import ROUGH_GAIN, Laplace
from bayesfound.reshaping import held
from bayesfound.spec import WIDTH_LABEL, Spec

_CONFLICT_SDS = 3.0


def run_pilot(spec: Spec) -> tuple[Spec, Array | None]:
    """Return the model, with a learned width where that is needed, and a start for its fits.

    Under an identity link no coefficient can be far outside the default. Under another, a long
    tail in x makes its standard deviation large, and the prior on its slope far too tight.
    """
    if not spec.coordinates("default") or (spec.family.link == "identity" and len(spec.parts) == 1):
        return spec, None
    axes = Axes(held(spec), sampling=False)
    laplace = Laplace(axes, None, ROUGH_GAIN)
    if spec.family.modelled:
        latent = laplace.balanced.latent
    elif settled := laplace.settle(axes.typical):
        latent = settled.latent + settled.step
    else:
        return spec, None
    is_far = np.abs(latent) > _CONFLICT_SDS * spec.default_sd
    for k, (predictor, _, run) in enumerate(spec.parts):
        if far := dict.fromkeys(spec.labels[run][is_far[run]]):
            spec = spec.with_learned_width(
                k,
                f"The effect of {listing(far)} is too large for the default prior, so that prior's "
                f"width is learned, as tau[{predictor.named(WIDTH_LABEL)}]. A predictor with a "
                "long tail, or one that separates the outcomes, does this.",
            )
    return spec, latent
