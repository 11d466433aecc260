"""MAP: the scales at the mode of their marginal posterior, and the coefficients' mode there."""

from dataclasses import dataclass, replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, warn
from bayesfound.base.records import storable
from bayesfound.data.table import ColumnType
from bayesfound.formula.expressions import Column
from bayesfound.inference.laplace.method import Laplace
from bayesfound.inference.laplace.propriety import (
    require_finite_scales,
    require_no_separation,
    require_repeated_groups,
)
from bayesfound.inference.laplace.smooth_mode import smooth_mode
from bayesfound.inference.marginal import Local, is_wide
from bayesfound.inference.nonlinear.network import Networks
from bayesfound.inference.nonsmooth.mode import KinkedMode, kinked_held_out
from bayesfound.inference.nonsmooth.support_vectors import (
    is_machine,
    machine_held_out,
    machine_mode,
)
from bayesfound.inference.normal_approximation import other_priors
from bayesfound.inference.optimise import near_zero
from bayesfound.inference.unconstrained import Axes, unconstrained
from bayesfound.model.latent_model import Spec
from bayesfound.model.linearisation import held

_FAR = 5.0
_CLOSE_RIVAL = 3.0  # In log density: a twentieth.


@storable
@dataclass(frozen=True, eq=False)
class Mode:
    """Given the scales, the latent vector is about normal, with `Conditional.loadings`.

    `spec` is the model with its widths held and its networks as their tangents here.
    """

    spec: Spec
    latent: Array
    loadings: Array | None  # None where the density has a corner at the mode.
    edf: Array
    scales: Array
    # Of each shown scale's log or atanh, from the curvature; NaN if fixed or on a boundary.
    free_sd: Array
    cornered: list[int]  # Latent coordinates at a kink or an end of their prior.

    def cross_validated(self) -> Array:
        """Return the training rows' predictors from other folds, for a mode with corners."""
        if is_machine(self.spec):
            return machine_held_out(self.spec)
        return kinked_held_out(self.spec, self.scales, self.latent)


def find_map(spec: Spec, pilot: Array | None) -> Mode:
    """Maximise over the scales with no Jacobian, so that flat priors give REML."""
    if spec.sparse or spec.family.has_corner:
        return _kinked_mode(held(spec), pilot)
    require_repeated_groups(spec)
    if spec.has_network:
        spec, pilot = Networks(spec).at_mode()
    axes = Axes(held(spec), sampling=False)
    best = smooth_mode(axes, pilot, exact=True)
    if best.rivals and best.rivals[0] > best.height - _CLOSE_RIVAL:
        warn(
            "Another mode, which explains the rows in another way, is nearly as high as this one. "
            "These intervals leave it out: use sample(), which weighs them."
        )
    target, mode = best.target, best.local
    require_finite_scales(axes, mode.point)
    fit, scales = target.conditional(mode.point), axes.scales(mode.point)
    at_zero = near_zero(mode) & (mode.gradient < 1e-11) & ~axes.is_correlation
    scales[axes.learned[at_zero & ~axes.is_family & (axes.prior.lower == 0)]] = 0
    lower, upper = axes.bounds
    free_sd = _scale_errors(axes, mode, ~at_zero & (mode.point > lower) & (mode.point < upper))
    free_sd[spec.width_scales] = [survey.sd for survey in spec.surveys]
    edf, loadings = target.degrees_of_freedom(fit), target.loadings(fit)
    return Mode(axes.spec, best.latent, loadings, edf, scales, free_sd, best.cornered)


def _kinked_mode(spec: Spec, pilot: Array | None) -> Mode:
    axes, family, unknown = (
        Axes(spec, sampling=False),
        spec.family,
        np.full(len(spec.scales), np.nan),
    )
    for block in spec.sparse:
        if block.sparsity and not block.sparsity.slope:
            raise BayesfoundError(
                f"{block.label} has no mode, since its prior is infinite at 0. Use sample(), or "
                "lasso() for a sparse point estimate."
            )
    if other_priors(spec) or spec.has_network or (family.has_corner and family.modelled):
        raise BayesfoundError(
            "With lasso(), or the laplace, hinge or a quantile family, map() needs a convex "
            "problem: normal or flat coefficient priors, no nn(), and for those families no "
            "formula for sigma. Use sample()."
        )
    if any(spec.scales[block.scales[0]].is_learned for block in spec.sparse):
        spec.rows.loaded_for("Choosing a lasso's lam by cross-validation")
    if is_machine(spec):
        fitted, latent, edf = machine_mode(spec)
        return Mode(fitted, latent, None, edf, axes.scales(axes.typical), unknown, [])
    sparse_scales = [block.scales[0] for block in spec.sparse]
    has_others = (~axes.is_family & ~np.isin(axes.learned, sparse_scales)).any()
    theta, start = axes.typical, None
    if has_others or not (family.is_log_concave or is_wide(spec)):
        rough = smooth_mode(axes, pilot, exact=False)
        theta = rough.local.point if has_others or rough.rivals else theta
        start = rough.latent if rough.rivals else None
    elif family.link != "identity":
        require_no_separation(Laplace(axes, pilot, 1e-9), "has no mode")
    mode = KinkedMode(axes, theta, start)
    for _ in range(3 if has_others and family.has_corner and family.response == "number" else 0):
        if not (tamed := _without_outliers(spec, mode.latent)):
            break
        axes = Axes(tamed, sampling=False)
        mode = KinkedMode(axes, smooth_mode(axes, None, exact=False).local.point)
    return Mode(spec, mode.latent, None, mode.edf, mode.scales, unknown, [])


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
    types = {**spec.rows.types, name: ColumnType("number")}
    return replace(spec, response=response, rows=replace(spec.rows, columns=values, types=types))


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
