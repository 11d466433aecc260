"""MAP: the scales at the mode of their marginal posterior, and the coefficients' mode there."""

from dataclasses import dataclass, replace

import numpy as np

from bayesfound.arrays import Array
from bayesfound.data.expressions import Column
from bayesfound.errors import BayesfoundError
from bayesfound.inference.axes import Axes, unconstrained
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.kinked import KinkedMode
from bayesfound.inference.laplace import Laplace
from bayesfound.inference.newton import near_zero
from bayesfound.inference.propriety import (
    require_finite_scales,
    require_no_separation,
    require_repeated_groups,
)
from bayesfound.inference.stand_ins import approximate, other_priors
from bayesfound.inference.target import Local, Target
from bayesfound.spec import Spec

_TOLERANCE = 1e-11
_LAPLACE_TOLERANCE = 1e-8
_FAR = 5.0


@dataclass(frozen=True, eq=False)
class Mode:
    """Given the scales, the latent vector is about normal, with `Conditional.loadings`."""

    latent: Array
    loadings: Array | None  # None where the density has a corner at the mode.
    edf: Array
    scales: Array
    # Of each shown scale's log or atanh, from the curvature; NaN if fixed or on a boundary.
    free_sd: Array
    cornered: list[int]  # Latent coordinates at a kink or an end of their prior.


def find_map(spec: Spec, pilot: Array | None) -> Mode:
    """Maximise over the scales with no Jacobian, so that flat priors give REML."""
    axes = Axes(spec, sampling=False)
    if spec.sparse or spec.family.kink:
        return _kinked_mode(axes, pilot)
    require_repeated_groups(spec)
    target, mode, latent, cornered = _smooth_mode(axes, pilot, exact=True)
    require_finite_scales(axes, mode.point)
    fit, scales = target.conditional(mode.point), axes.scales(mode.point)
    at_zero = near_zero(mode) & (mode.gradient < 1e-11) & ~axes.is_correlation
    scales[axes.learned[at_zero & ~axes.is_family & (axes.prior.lower == 0)]] = 0
    lower, upper = axes.bounds
    free_sd = _scale_errors(axes, mode, ~at_zero & (mode.point > lower) & (mode.point < upper))
    edf = target.degrees_of_freedom(fit)
    return Mode(latent, target.loadings(fit), edf, scales, free_sd, cornered)


def _smooth_mode(
    axes: Axes, pilot: Array | None, exact: bool
) -> tuple[Target, Local, Array, list[int]]:
    """Return the Gaussian expansion at the best mode, θ's expansion, the latent and its corners."""
    if axes.spec.family.is_quadratic:
        best = approximate(gaussian_target(axes), _TOLERANCE if exact else 1e-4)[0]
        target, mode = best.target, best.modes[0]
        return target, mode, target.to_latent(target.conditional(mode.point).mean), best.cornered
    laplace = Laplace(axes, pilot, 1e-9)
    require_no_separation(laplace, "has no mode")
    if not (modes := laplace.modes(_LAPLACE_TOLERANCE if exact else 1e-4)):
        raise BayesfoundError(
            f"This model has no useful mode: the mean can pass through some rows, and the formula "
            f"for {axes.spec.family.modelled[0]} then takes their noise to 0. Use sample(), or "
            "simpler formulas."
        )
    mode = modes[0]
    settled = laplace.settled(mode.point)
    latent, target = settled.latent + settled.step, settled.target
    if len(axes.spec.predictors) == axes.spec.family.locations:
        # Standard errors come from the Fisher information, as in glm and mgcv.
        rows = laplace.likelihood.expand(latent, axes.parameters(mode.point))
        quadratic = laplace.likelihood.quadratic(latent, rows, rows.working)
        target = Target(axes, quadratic, (target.mean, target.precision))
    return target, mode, latent, settled.cornered


def _kinked_mode(axes: Axes, pilot: Array | None) -> Mode:
    spec = axes.spec
    for block in spec.sparse:
        if block.sparsity and not block.sparsity.slope:
            raise BayesfoundError(
                f"{block.label} has no mode, since its prior is infinite at 0. Use sample(), or "
                "lasso() for a sparse point estimate."
            )
    if other_priors(spec) or (spec.family.kink and spec.family.modelled):
        raise BayesfoundError(
            "With lasso(), or the laplace or a quantile family, map() needs a convex problem: "
            "normal or flat coefficient priors, and for those families no formula for sigma. "
            "Use sample()."
        )
    sparse_scales = [block.scales[0] for block in spec.sparse]
    has_others = (~axes.is_family & ~np.isin(axes.learned, sparse_scales)).any()
    theta = axes.typical
    if has_others:
        theta = _smooth_mode(axes, pilot, exact=False)[1].point
    elif not spec.family.is_quadratic and not spec.family.kink:
        require_no_separation(Laplace(axes, pilot, 1e-9), "has no mode")
    mode = KinkedMode(axes, theta)
    for _ in range(3 if has_others and spec.family.kink else 0):
        if not (tamed := _without_outliers(spec, mode.latent)):
            break
        axes = Axes(tamed, sampling=False)
        mode = KinkedMode(axes, _smooth_mode(axes, None, exact=False)[1].point)
    return Mode(mode.latent, None, mode.edf, mode.scales, np.full(len(spec.scales), np.nan), [])


def _without_outliers(spec: Spec, latent: Array) -> Spec | None:
    """Pull in the responses that are very far from a fit, if there are any.

    A quantile depends only on which side of it they lie. But one of them can inflate σ until the
    marginal sees no signal, and flattens every curve.
    """
    fitted = spec.training.predictors(latent)[0]
    root = np.sqrt(spec.response.precisions(spec.rows))
    residuals = (spec.response.observed(spec.rows) - fitted) * root
    bound = _FAR * np.quantile(np.abs(residuals), 0.9)
    if not 1e-9 * np.std(fitted) < bound < np.abs(residuals).max():
        return None
    name = f"{spec.response.expression.text}, pulled in"
    values = {**spec.rows.columns, name: fitted + np.clip(residuals, -bound, bound) / root}
    response = replace(spec.response, expression=Column(name))
    return replace(spec, response=response, rows=replace(spec.rows, columns=values))


def _scale_errors(axes: Axes, mode: Local, inner: Array) -> Array:
    """Carry the curvature in the `inner` axes over to the scales as a summary shows them."""
    covariance = np.linalg.pinv(-mode.hessian[np.ix_(inner, inner)], hermitian=True)
    thetas = mode.point + 1e-6 * np.vstack([np.zeros(len(axes)), np.eye(len(axes))[inner]])
    shown = axes.spec.shown_scales(axes.scales(thetas).T).T
    with np.errstate(invalid="ignore"):
        free = unconstrained(shown, axes.spec.is_correlation)
        slopes = 1e6 * (free[1:] - free[0])
        variances = np.einsum("as,ab,bs->s", slopes, covariance, slopes)
    errors, kept = np.full(len(variances), np.nan), axes.learned[inner]
    errors[kept] = np.sqrt(np.where(variances > 0, variances, np.nan))[kept]
    return errors
