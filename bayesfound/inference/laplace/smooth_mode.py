"""The best mode of a linear model, with any corners rounded and any sparse prior as a ridge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.multimodal import find_peaks
from bayesfound.inference.laplace.propriety import require_no_separation
from bayesfound.inference.marginal import Local, Target
from bayesfound.inference.normal_approximation import approximate
from bayesfound.inference.unconstrained import Axes

_TOLERANCE = 1e-11
_LAPLACE_TOLERANCE = 1e-8
_ROUGH_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class SmoothMode:
    """θ's expansion at the mode, and the Gaussian `target` that stands for the rest there."""

    target: Target
    local: Local
    latent: Array
    cornered: list[int]
    height: float  # The log marginal density, comparable between models that differ in a width.
    rivals: Sequence[float] = ()  # The heights of the coefficients' other modes.


def smooth_mode(axes: Axes, pilot: Array | None, exact: bool) -> SmoothMode:
    if axes.spec.family.is_quadratic:
        best = approximate(gaussian_target(axes), _TOLERANCE if exact else _ROUGH_TOLERANCE)[0]
        target, mode = best.target, best.modes[0]
        latent = target.to_latent(target.conditional(mode.point).mean)
        return SmoothMode(target, mode, latent, best.cornered, best.log_mass)
    laplace = Laplace(axes, pilot, 1e-9)
    require_no_separation(laplace, "has no mode")
    if not (peaks := find_peaks(laplace, _LAPLACE_TOLERANCE if exact else _ROUGH_TOLERANCE)):
        raise BayesfoundError(
            f"This model has no useful mode: the mean can pass through some rows, and the formula "
            f"for {axes.spec.family.modelled[0]} then takes their noise to 0. Use sample(), or "
            "simpler formulas."
        )
    mode, settled = peaks[0].modes[0], peaks[0].settled
    if exact:
        mode = replace(mode, hessian=peaks[0].laplace.measured(mode.point).hessian)
    latent, target = settled.latent + settled.step, settled.target
    is_working = not settled.totals.uncanonical and settled.gain < 1e-11
    if exact and not is_working and len(axes.spec.predictors) == axes.spec.family.locations:
        # Standard errors come from the Fisher information, as in glm and mgcv.
        target = laplace.passes.working_target(axes, latent, mode.point).with_priors(
            target.mean, target.precision
        )
    return SmoothMode(
        target, mode, latent, settled.cornered, mode.value, [each.height for each in peaks[1:]]
    )
