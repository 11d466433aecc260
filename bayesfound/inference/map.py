"""MAP: the mode of the hyperparameters' marginal posterior, and the coefficients' mode there."""

from dataclasses import dataclass, replace

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, warn
from bayesfound.base.records import record
from bayesfound.data.table import ColumnType
from bayesfound.formula.expressions import Column
from bayesfound.inference.laplace.method import TIGHT_GAIN, Laplace
from bayesfound.inference.laplace.propriety import (
    require_finite_scales,
    require_no_separation,
    require_repeated_groups,
)
from bayesfound.inference.laplace.quadrature import integrated_mode, needs_quadrature
from bayesfound.inference.laplace.smooth_mode import smooth_mode
from bayesfound.inference.marginal import is_wide
from bayesfound.inference.nonlinear.network import Networks
from bayesfound.inference.nonsmooth.mode import NonsmoothMode, nonsmooth_held_out
from bayesfound.inference.nonsmooth.support_vectors import (
    is_svm,
    svm_held_out,
    svm_mode,
)
from bayesfound.inference.normal_approximation import other_priors
from bayesfound.inference.optimise import RISING_SLOPE, Expansion, near_zero
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held

_FAR = 5.0  # Times the ninth decile of the residuals' sizes.
_DIFFERENCE = 1e-6  # In θ, for the slopes of the hyperparameters as they are shown.
_ROUNDING, _JITTER = 1e-10, 1e-9
WIDEST_SD = 1.0  # Of the log of a parameter of the family.
_CLOSE_RIVAL = 3.0  # In log density: a twentieth.
_TAMING_ROUNDS = 3  # Of pulling outliers in and fitting again.
_LEAST_NOISE = 1e-4  # Of a series' steps.


@record("mode", "model latent covariance edf hyperparameters free_sd cornered correlation coupling")
@dataclass(frozen=True, eq=False)
class Mode:
    """Given the hyperparameters, the latent vector is about normal, with this `covariance`.

    `model` is the model with its widths held and its networks as their tangents here.
    """

    model: LatentModel
    latent: Array
    covariance: Covariance | None  # None where the density has a corner at the mode.
    edf: Array
    hyperparameters: Array
    # Of each shown hyperparameter's log or atanh, from the curvature; NaN if fixed or at a bound.
    free_sd: Array
    cornered: list[int]  # Latent coordinates at a kink or an end of their prior.
    correlation: Array | None = None  # Of those logs and atanhs, if it is known.
    # (F, F) if the last F shared columns of `covariance` also move the family's parameters.
    coupling: Array | None = None

    def cross_validated(self) -> Array:
        """Return the training rows' predictors from other folds, for a mode with corners."""
        if is_svm(self.model):
            return svm_held_out(self.model)
        return nonsmooth_held_out(self.model, self.hyperparameters, self.latent)


def find_map(model: LatentModel, initial: Array | None) -> Mode:
    """Maximise over the hyperparameters with no Jacobian, so that flat priors give REML."""
    if model.sparse or model.family.has_corner:
        return _nonsmooth_mode(held(model), initial)
    require_repeated_groups(model)
    if model.has_network:
        model, initial = Networks(model).at_mode()
    space = UnconstrainedSpace(held(model), sampling=False)
    best = smooth_mode(space, initial, exact=True)
    if best.rivals and best.rivals[0] > best.height - _CLOSE_RIVAL:
        warn(
            "Another mode, which explains the rows in another way, is nearly as high as this one. "
            "These intervals leave it out: use sample(), which weighs them."
        )
    marginal, mode = best.marginal, best.expansion
    require_finite_scales(space, mode.point)
    at_zero = near_zero(mode) & (mode.gradient < RISING_SLOPE) & ~space.is_bounded
    theta, latent = mode.point, best.latent
    if model.series and marginal.learns_noise and at_zero[0]:
        theta = _with_some_noise(space, theta)
        latent = marginal.to_latent(marginal.conditional(theta).mean)
    fit, hyperparameters = marginal.conditional(theta), space.hyperparameters(theta)
    hyperparameters[space.learned[at_zero & ~space.is_family & (space.prior.lower == 0)]] = 0
    lower, upper = space.bounds
    free_sd, correlation = _hyperparameter_errors(
        space, mode, ~at_zero & (mode.point > lower) & (mode.point < upper)
    )
    free_sd[model.width_places] = [profile.sd for profile in model.width_profiles]
    edf, covariance = marginal.degrees_of_freedom(fit), marginal.covariance(fit)
    found = Mode(
        space.model, latent, covariance, edf, hyperparameters, free_sd, best.cornered, correlation
    )
    if needs_quadrature(space, theta):
        return _integrated(found, space, theta)
    return found if best.shear is None or not len(best.shear) else _coupled(found, best.shear)


def _integrated(mode: Mode, space: UnconstrainedSpace, theta: Array) -> Mode:
    """Put quadrature over the groups in the place of Laplace's method."""
    assert mode.covariance is not None
    if not (found := integrated_mode(space, theta, mode.latent, mode.covariance)):
        warn(
            "Quadrature over the groups found no mode, so this one is by Laplace's method, which "
            "is biased for small groups of binary rows. Use sample()."
        )
        return mode
    (run,) = mode.model.groups
    hyperparameters, free_sd, edf, index = (
        mode.hyperparameters.copy(),
        mode.free_sd.copy(),
        mode.edf.copy(),
        run.hyperparameters[0],
    )
    hyperparameters[index], free_sd[index] = (
        space.hyperparameters(found.theta)[index],
        found.log_sd_error,
    )
    edf[run.latent] = 1 - found.covariance.variances[run.latent] / hyperparameters[index] ** 2
    return replace(
        mode,
        latent=found.latent,
        covariance=found.covariance,
        edf=edf,
        hyperparameters=hyperparameters,
        free_sd=free_sd,
    )


def _coupled(mode: Mode, shear: Array) -> Mode:
    """Add to the covariance what the uncertainty of the family's parameters does to the mode."""
    assert mode.covariance is not None
    assert mode.correlation is not None
    own = slice(len(shear))
    # Where the likelihood levels off, as toward a Poisson, a normal in the log runs wild.
    sd = np.minimum(np.nan_to_num(mode.free_sd[own]), WIDEST_SD)
    root = sd[:, None] * correlation_root(mode.correlation[own, own])
    shared = np.hstack([mode.covariance.shared, shear.T @ root])
    return replace(mode, covariance=replace(mode.covariance, shared=shared), coupling=root)


def correlation_root(correlation: Array) -> Array:
    """Return the lower triangular one, even if the matrix is singular."""
    return np.linalg.cholesky(correlation + _JITTER * (np.eye(len(correlation)) - correlation))


def _with_some_noise(space: UnconstrainedSpace, theta: Array) -> Array:
    """A series can take up all the noise. σ is then left just large enough to keep the digits."""
    values = space.hyperparameters(theta)
    sds = [np.median(each.prior.conditional_sds(each.own(values))) for each in space.model.series]
    return np.append(max(theta[0], np.log(_LEAST_NOISE * max(sds))), theta[1:])


def _nonsmooth_mode(model: LatentModel, initial: Array | None) -> Mode:
    space, family, unknown = (
        UnconstrainedSpace(model, sampling=False),
        model.family,
        np.full(len(model.hyperparameters), np.nan),
    )
    for block in model.sparse:
        if block.sparsity and not block.sparsity.slope:
            raise BayesfoundError(
                f"{block.label} has no mode, since its prior is infinite at 0. Use sample(), or "
                "lasso() for a sparse point estimate."
            )
    if other_priors(model) or model.has_network or (family.has_corner and family.modelled):
        raise BayesfoundError(
            "With lasso(), or the laplace, hinge or a quantile family, map() needs a convex "
            "problem: normal or flat coefficient priors, no nn(), and for those families no "
            "formula for sigma. Use sample()."
        )
    if any(model.hyperparameters[block.hyperparameters[0]].is_learned for block in model.sparse):
        model.rows.loaded_for("Choosing a lasso's lam by cross-validation")
    if is_svm(model):
        fitted, latent, edf = svm_mode(model)
        return Mode(fitted, latent, None, edf, space.hyperparameters(space.typical), unknown, [])
    sparse_scales = [block.hyperparameters[0] for block in model.sparse]
    has_others = (~space.is_family & ~np.isin(space.learned, sparse_scales)).any()
    theta, start = space.typical, None
    if has_others or not (family.is_log_concave or is_wide(model)):
        rough = smooth_mode(space, initial, exact=False)
        theta = rough.expansion.point if has_others or rough.rivals else theta
        start = rough.latent if rough.rivals else None
    elif not family.is_additive:
        require_no_separation(Laplace(space, initial, TIGHT_GAIN), "has no mode")
    mode = NonsmoothMode(space, theta, start)
    for _ in range(
        _TAMING_ROUNDS if has_others and family.has_corner and family.is_continuous else 0
    ):
        if not (tamed := _without_outliers(model, mode.latent)):
            break
        space = UnconstrainedSpace(tamed, sampling=False)
        mode = NonsmoothMode(space, smooth_mode(space, None, exact=False).expansion.point)
    return Mode(model, mode.latent, None, mode.edf, mode.hyperparameters, unknown, [])


def _without_outliers(model: LatentModel, latent: Array) -> LatentModel | None:
    """Pull in the responses that are very far from a fit, if there are any.

    A quantile depends only on which side of it they lie. But one of them can inflate σ until the
    marginal sees no signal, and flattens every curve.
    """
    fitted = model.training.predictors(latent)[0]
    root = np.sqrt(model.response.precisions(model.rows))
    residuals = (model.response.observed(model.rows) - fitted) * root
    bound = _FAR * np.quantile(np.abs(residuals), 0.9)
    if not 1e-9 * np.std(fitted) < bound < np.abs(residuals).max():
        return None
    name = f"{model.response.expression.text}, pulled in"
    values = {**model.rows.columns, name: fitted + np.clip(residuals, -bound, bound) / root}
    response = replace(model.response, expression=Column(name))
    types = {**model.rows.types, name: ColumnType("number")}
    return replace(model, response=response, rows=replace(model.rows, columns=values, types=types))


def _hyperparameter_errors(
    space: UnconstrainedSpace, mode: Expansion, inner: Array
) -> tuple[Array, Array]:
    """Carry the curvature in the `inner` axes over to sds and correlations, as `jointly_shown`."""
    covariance = np.linalg.pinv(-mode.hessian[np.ix_(inner, inner)], hermitian=True)
    thetas = mode.point + _DIFFERENCE * np.vstack([np.zeros(len(space)), np.eye(len(space))[inner]])
    shown = space.model.jointly_shown(space.hyperparameters(thetas))
    with np.errstate(invalid="ignore"):
        free = space.model.supports.unconstrained(shown)
        slopes = (free[1:] - free[0]) / _DIFFERENCE
        variances = np.diag(joint := slopes.T @ covariance @ slopes)
    errors, kept = np.full(len(variances), np.nan), space.learned[inner]
    errors[kept] = np.sqrt(np.where(variances > 0, variances, np.nan))[kept]
    correlation = np.nan_to_num(joint / np.outer(errors, errors))
    np.fill_diagonal(correlation, 1)
    is_valid = (np.linalg.eigvalsh(correlation) > -_ROUNDING).all()  # Not so short of a maximum.
    return errors, correlation if is_valid else np.eye(len(errors))
