"""MAP: the scales at the mode of their marginal posterior, and the coefficients' mode there."""

from dataclasses import dataclass

import numpy as np

from bayesfound.arrays import Array
from bayesfound.inference.newton import near_zero
from bayesfound.inference.stand_ins import approximate
from bayesfound.spec import Spec

_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class Mode:
    """Given the scales, the latent vector has mean `latent` and covariance rootᵀroot."""

    latent: Array
    root: Array
    edf: Array
    scales: Array
    log_scale_sd: Array  # From the curvature; NaN for a scale that is fixed or on a boundary.
    cornered: list[int]  # Latent coordinates at a kink or an end of their prior.


def find_map(spec: Spec) -> Mode:
    """Maximise over the scales with no Jacobian, so that flat priors give REML."""
    best = approximate(spec, jacobian=False, tolerance=_TOLERANCE)[0]
    target, mode = best.target, best.modes[0]
    fit = target.conditional(mode.point)
    scales = np.exp(target.log_scales(mode.point))
    learned, (lower, upper) = np.array(target.learned, int), target.bounds
    at_zero = near_zero(mode) & (mode.gradient < 1e-11)
    scales[learned[at_zero & (learned > 0) & (target.prior.lower == 0)]] = 0
    inner = ~at_zero & (mode.point > lower) & (mode.point < upper)
    variances = np.diag(np.linalg.pinv(-mode.hessian[np.ix_(inner, inner)], hermitian=True))
    log_scale_sd = np.full(len(scales), np.nan)
    log_scale_sd[learned[inner]] = np.sqrt(np.where(variances > 0, variances, np.nan))
    return Mode(
        target.to_latent(fit.mean),
        target.covariance_root(fit),
        target.degrees_of_freedom(fit),
        scales,
        log_scale_sd,
        best.cornered,
    )
