"""MAP: the scales at the mode of their marginal posterior, and the coefficients' mode there."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bayesfound.arrays import Array
from bayesfound.inference.modes import find_modes
from bayesfound.inference.newton import maximise, near_zero
from bayesfound.inference.target import Local, Target
from bayesfound.numerics.triangular import triangular_factor
from bayesfound.priors import PriorDensity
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
    target, modes, cornered = approximate(spec, jacobian=False, tolerance=_TOLERANCE)
    mode = modes[0]
    fit = target.conditional(mode.point)
    scales = np.exp(target.log_scales(mode.point))
    learned, (lower, upper) = np.array(target.learned, int), target.bounds
    at_zero = near_zero(mode) & (mode.gradient < 1e-11)
    scales[learned[at_zero & (learned > 0)]] = 0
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
        cornered,
    )


def other_priors(spec: Spec) -> list[int]:
    """Return the latent coordinates whose prior is neither normal nor flat."""
    layout = spec.layout
    return [j for j in layout.coordinates("given") if layout.column(j).prior.normal is None]


def approximate(
    spec: Spec, jacobian: bool, tolerance: float
) -> tuple[Target, list[Local], list[int]]:
    """Return a Gaussian target, its maxima, and the coordinates at a corner of their prior.

    The target is exact unless a coefficient's prior is not normal. Each such prior is replaced by
    the normal that gives the same mode and curvature (Laplace's method), until nothing moves.
    """
    target, others = Target.of(spec), other_priors(spec)
    modes = find_modes(target, jacobian, tolerance)
    cornered: list[int] = []
    for _ in range(50 * bool(others)):
        previous = modes[0].point
        target, cornered = _match_priors(target, previous, others)
        expand = partial(target.local, jacobian=jacobian)
        modes = [maximise(expand, previous, target.bounds, tolerance)]
        if np.allclose(modes[0].point, previous, rtol=0, atol=1e-6):
            break
    return target, modes, cornered


def _match_priors(target: Target, theta: Array, others: list[int]) -> tuple[Target, list[int]]:
    from scipy.optimize import LinearConstraint, minimize

    priors = PriorDensity([target.spec.layout.column(j).prior for j in others])
    fit = target.conditional(theta)
    centre = target.to_latent(fit.mean)[others]
    root = triangular_factor(target.covariance_root(fit)[:, others])
    sd = np.linalg.norm(root, axis=0)
    lower, upper = priors.lower + 1e-10 * sd, priors.upper - 1e-10 * sd

    def expand(z: Array) -> tuple[Array, Array, Array, Array]:
        """At centre + z·root: the value, the true log prior, and the stand-in's log and slope."""
        value = np.clip(centre + z @ root, lower, upper)
        slope = -target.precision[others] * (value - target.mean[others])
        stand_in = 0.5 * slope @ (value - target.mean[others])
        return value, priors(value[None])[:, 0], stand_in, slope

    def loss(z: Array) -> tuple[float, Array]:
        _, true, stand_in, slope = expand(z)
        return float(0.5 * z @ z + stand_in - true[0].sum()), z + root @ (slope - true[1])

    bounded = np.isfinite(lower) | np.isfinite(upper)
    ends = (((end - centre) / sd)[bounded] for end in (lower, upper))
    inside = [LinearConstraint((root / sd).T[bounded], *ends)] if bounded.any() else []
    margin = np.minimum(0.1 * sd, 0.25 * (upper - lower))
    start = np.linalg.solve(root.T, np.clip(centre, lower + margin, upper - margin) - centre)
    options = {"ftol": 1e-14, "maxiter": 500}
    z = minimize(loss, start, jac=True, method="SLSQP", constraints=inside, options=options).x

    value, true, _, slope = expand(z)
    # The pull that holds the coefficients here: the prior's slope, unless it has a corner.
    pull = slope + np.linalg.solve(root, np.linalg.solve(root.T, value - centre))
    conditional_sd = 1 / np.linalg.norm(np.linalg.inv(root), axis=1)
    is_cornered = np.abs(pull - true[1]) * conditional_sd > 1e-3
    mean, precision = target.mean.copy(), target.precision.copy()
    precision[others] = np.maximum(-true[2], 1e-4 / sd**2)
    mean[others] = value + pull / precision[others]
    return Target(target.spec, mean, precision), np.array(others)[is_cornered].tolist()
