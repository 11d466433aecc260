"""The best mode of a linear model, with any corners rounded and any sparse prior as a ridge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.conditional import refined_mean
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.laplace.method import TIGHT_GAIN, Laplace
from bayesfound.inference.laplace.multimodal import find_peaks
from bayesfound.inference.laplace.propriety import require_no_separation
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.normal_approximation import approximate
from bayesfound.inference.optimise import Expansion
from bayesfound.inference.unconstrained import UnconstrainedSpace

_TOLERANCE = 1e-11
_LAPLACE_TOLERANCE = 1e-8
_ROUGH_TOLERANCE = 1e-4
_NO_GAIN = 1e-11  # So short a last step leaves the weights as they are.


@dataclass(frozen=True, eq=False)
class SmoothMode:
    """θ's expansion at the mode, and the Gaussian `marginal` that stands for the rest there."""

    marginal: MarginalPosterior
    expansion: Expansion
    latent: Array
    cornered: list[int]
    height: float  # The log marginal density, comparable between models that differ in a width.
    rivals: Sequence[float] = ()  # The heights of the coefficients' other modes.
    shear: Array | None = (
        None  # How the latent mode moves with the family's parameters, if that counts.
    )


def smooth_mode(space: UnconstrainedSpace, initial: Array | None, exact: bool) -> SmoothMode:
    if space.model.family.is_quadratic:
        best = approximate(gaussian_marginal(space), _TOLERANCE if exact else _ROUGH_TOLERANCE)[0]
        marginal, mode = best.marginal, best.modes[0]
        latent = marginal.to_latent(
            refined_mean(marginal.quadratic, marginal.conditional(mode.point))
        )
        return SmoothMode(marginal, mode, latent, best.cornered, best.log_mass)
    laplace = Laplace(space, initial, TIGHT_GAIN)
    require_no_separation(laplace, "has no mode")
    if not (peaks := find_peaks(laplace, _LAPLACE_TOLERANCE if exact else _ROUGH_TOLERANCE)):
        raise BayesfoundError(
            f"This model has no useful mode: the mean can pass through some rows, and the formula "
            f"for {space.model.family.modelled[0]} then takes their noise to 0. Use sample(), or "
            "simpler formulas."
        )
    mode, settled = peaks[0].modes[0], peaks[0].settled
    if exact:
        mode = replace(mode, hessian=peaks[0].laplace.measured(mode.point).hessian)
    latent, marginal = settled.latent + settled.step, settled.marginal
    is_working = not settled.totals.uncanonical and settled.gain < _NO_GAIN
    family, shear = space.model.family, None
    if not family.is_orthogonal:
        shear = settled.shear
    elif exact and not is_working and not family.modelled:
        # Standard errors come from the Fisher information, as in glm and mgcv.
        marginal = laplace.passes.working_marginal(space, latent, mode.point).with_priors(
            marginal.mean, marginal.precision
        )
    return SmoothMode(
        marginal,
        mode,
        latent,
        settled.cornered,
        mode.value,
        [each.height for each in peaks[1:]],
        shear,
    )
