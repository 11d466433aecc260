"""Refusing distributions that do not integrate, which any finite sampler would hide."""

import math

import numpy as np
from scipy import linalg

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.inference.gaussian import gaussian_marginal
from bayesfound.inference.laplace.method import ROUGH_GAIN, TIGHT_GAIN, Laplace
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.model.latent_model import LatentModel

# A scale this many log units above the link's unit has run away.
_RUNAWAY = 10.0
_EXACT_FIT = (
    "The model fits the response exactly, so sigma has no proper posterior. Check that no "
    "predictor is made from the response, lower k, or fix the noise: priors={'sigma': 0.1}."
)
# Ever tighter tolerances, each with the step, in a predictor's units, that shows a true mode.
_SEPARATION_STAGES = (ROUGH_GAIN, 0.02), (1e-4, 0.01), (1e-9, 1e-3), (1e-12, 1e-3)
_PROBE_REACH, _PROBE_FALL = 10, 1e-3  # Separated, if so long a step loses less log likelihood.
_BLAMED = 0.1  # A coefficient is named if it has this share of the longest step.
_PINNED_GAIN, _PINNED_VARIANCE, _PINNED_REACH = 1e-6, 1e4, 1e-3
_HUGE_SCALE = 1e11  # A prior variance, over the data's in their best direction.
_SEPARATED_WEIGHT = 1e-6  # A row with a smaller working weight is predicted perfectly.
_ROUNDING, _OFFSET_SHARE = 1e-13, 1e-3  # Of a typical σ; and more if the mean is far from 0.


def require_proper_prior(model: LatentModel, what: str) -> None:
    flat = [c.name or c.label for c in model.latent.unpenalised.values() if not c.prior.is_proper]
    flat += [
        hyper.shown for hyper in model.hyperparameters if hyper.prior and not hyper.prior.is_proper
    ]
    if flat:
        raise BayesfoundError(
            f"The prior of {listing(dict.fromkeys(flat))} is improper, so there is no {what}. "
            "Give a distribution, or use the defaults."
        )


def require_proper_posterior(space: UnconstrainedSpace, initial: Array | None) -> None:
    """Check the tails that improper priors leave to the likelihood."""
    model = space.model
    priors = [model.hyperparameters[i].prior for i in space.learned]
    is_flat = np.array([bool(prior and not prior.is_proper) for prior in priors], bool)
    if not model.family.is_quadratic:
        require_no_separation(Laplace(space, initial, TIGHT_GAIN), "is improper")
    unbounded = np.flatnonzero(is_flat & ~space.is_family)
    if len(unbounded):
        _require_bounded_scales(space, initial, unbounded)
    needed = len(model.latent.with_prior("flat")) + len(unbounded)
    needed += sum(bool(p and p.kind == "flat") for p in priors[: space.is_family.sum()])
    if (is_flat & space.is_family).any() and model.count <= needed:
        raise BayesfoundError(
            f"With these flat priors the posterior is improper: it needs more than {needed} "
            f"observations and has {model.count:g}. Use proper priors, as the defaults are."
        )
    if model.family.has_noise and not model.family.modelled:
        _require_residuals(model)


def require_no_separation(laplace: Laplace, consequence: str) -> None:
    """Refuse flat coefficients along which the likelihood never falls.

    Newton's steps in such a direction stay long while their gain dies away. Near a true mode
    they vanish with it.
    """
    model, passes, theta = laplace.space.model, laplace.passes, laplace.space.typical
    flat, direction = model.latent.with_prior("flat"), np.zeros(model.latent.size)
    if not flat or (model.family.is_additive and not model.response.is_censored):
        return
    if laplace.of_sample and _pins_down(laplace.of_sample, flat):
        return
    settled = laplace.settle(theta, ROUGH_GAIN) or laplace.settled(theta)
    for tolerance, negligible in _SEPARATION_STAGES:
        settled = laplace.settle(theta, tolerance) or settled
        direction[flat] = settled.step[flat]
        reach = passes.reach(direction).max() / model.predictors[0].spread
        if reach < negligible:
            return
    further = passes.value(settled.latent + _PROBE_REACH / reach * direction, settled.parameters)
    if further > settled.totals.value - _PROBE_FALL:
        sizes = np.abs(model.coef(direction) - model.coef(0 * direction))
        sizes = np.nan_to_num(sizes / np.linalg.norm(model.coef.affine_map[1], axis=1).clip(1e-300))
        names = list(model.coef.names[sizes > _BLAMED * np.abs(direction).max()])
        names = names or [model.latent.labels[np.abs(direction).argmax()]]
        raise BayesfoundError(
            f"With flat priors the posterior {consequence} because of separation: the likelihood "
            f"keeps rising as {listing(names)} goes to infinity, since some rows can be predicted "
            "perfectly. Use the default priors, or merge or drop what separates them."
        )


def _pins_down(sample: Laplace, flat: list[int]) -> bool:
    """Whether some rows alone give these coordinates a mode. More rows cannot take it away."""
    if not (settled := sample.settle(sample.space.typical, _PINNED_GAIN)):
        return False
    variances = settled.fit.covariance.variances[flat] * settled.totals.weight
    reach = sample.passes.reach(settled.step).max() / sample.space.model.predictors[0].spread
    return bool(variances.max() < _PINNED_VARIANCE and reach < _PINNED_REACH)


def require_finite_scales(space: UnconstrainedSpace, theta: Array) -> None:
    """Refuse a mode where a term separates the outcomes, and its flat scale has run away."""
    model = space.model
    for axis in np.flatnonzero((theta > space.typical + _RUNAWAY) & ~space.is_family):
        hyper = model.hyperparameters[space.learned[axis]]
        if hyper.prior and not hyper.prior.is_proper and not model.family.is_continuous:
            raise BayesfoundError(
                f"With flat priors the posterior has no mode because of separation: {hyper.label} "
                "can predict some rows perfectly, so its scale grows without end. Use the default "
                "priors."
            )
    if model.family.threshold_names and (space.is_family & (theta >= space.bounds[1])).any():
        response = model.response
        counts = model.rows.fold(
            lambda part: response.targets(part).sum(axis=1), names=response.variables
        )
        if counts[0] and counts[-1]:  # An empty class at an end sends its own cut away.
            raise BayesfoundError(
                "The posterior has no mode because of separation: the classes can be predicted "
                "perfectly, so their cuts move apart without end. Use the default priors."
            )


def require_repeated_groups(model: LatentModel) -> None:
    """With one row a group, only the sum of the groups' and the noise's variances has a mode."""
    if not model.family.is_quadratic or model.response.var_weights:
        return
    for term in model.indexed:
        priors = (
            model.hyperparameters[0].prior,
            model.hyperparameters[term.hyperparameters[0]].prior,
        )
        is_vague = all(prior and prior.kind not in ("given", "fixed") for prior in priors)
        if is_vague and term.term.is_noise(model.count):
            raise BayesfoundError(
                f"{term.label} has one row in each group, so map() cannot tell it from the noise. "
                "Remove it, fix sigma in priors, or use sample()."
            )


def _require_bounded_scales(
    space: UnconstrainedSpace, initial: Array | None, unbounded: Array
) -> None:
    """As m flat scales grow together, the marginal falls like their size to the power −r.

    r counts the directions that they govern, that the data pin down, and that no flat coefficient
    has: their edf when they are huge. It integrates if r > m.
    """
    model = space.model
    laplace = None if model.family.is_quadratic else Laplace(space, initial, TIGHT_GAIN)
    marginal = laplace.settled(space.typical).marginal if laplace else gaussian_marginal(space)
    log_noise = marginal.point(space.typical)[0]
    # A coefficient with two penalties is freed only when both scales grow.
    governed = space.members[space.learned] > 0
    alone = [np.array([axis]) for axis in unbounded]
    for group in [*alone, unbounded] if len(unbounded) > 1 else alone:
        theta = space.typical.copy()
        for axis in group:
            greatest = marginal.spectra[axis][0] if axis in marginal.spectra else 1.0
            theta[axis] = log_noise + np.log(_HUGE_SCALE / greatest) / 2
        own = _without_separated_rows(laplace, theta) if laplace else marginal
        edf = own.degrees_of_freedom(own.conditional(theta))[governed[group].any(axis=0)].sum()
        if not edf > len(group) + 0.5:
            labels = [model.hyperparameters[i].label for i in space.learned[group]]
            raise BayesfoundError(
                f"With a flat prior on the scale of {listing(labels)} the posterior is improper: "
                "the term has too few groups or free coefficients, or it separates the outcomes. "
                "Give the scale a proper prior, as the default is, or enlarge the term."
            )


def _without_separated_rows(laplace: Laplace, theta: Array) -> MarginalPosterior:
    """Rows that a nearly unpenalised fit predicts perfectly put no bound on its scales."""
    space, model = laplace.space, laplace.space.model
    settled = laplace.settle(theta) if not model.family.is_continuous else None
    settled = settled or laplace.settled(space.typical)
    is_number = model.family.is_continuous

    def weights(block: Likelihood, rows: Derivatives) -> Array:
        is_pinned = is_number | (
            np.einsum("kki->ki", rows.working) > _SEPARATED_WEIGHT * block.data[2]
        )
        return rows.working * is_pinned * is_pinned[:, None]

    totals = laplace.passes.expand(settled.latent, settled.parameters, weights)
    return MarginalPosterior(space, totals.quadratic(settled.latent))


def _require_residuals(model: LatentModel) -> None:
    noise, (layout,) = model.hyperparameters[0].prior, model.layouts
    if noise is None or noise.kind in ("given", "fixed"):
        return
    free = np.arange(layout.size) < len(layout.order)
    if model.count > free.sum() and _fits_exactly(model, free):
        raise BayesfoundError(_EXACT_FIT)
    for block in layout.penalised:
        free[block.latent] = None in block.lams.values()
    has_own_effect = any(math.prod(term.prior.shape) >= model.count for term in model.indexed)
    if noise.kind == "jeffreys" and (has_own_effect or _fits_exactly(model, free)):
        raise BayesfoundError(
            "With a 'jeffreys' prior on sigma the posterior is improper: the model can pass "
            "through every row, so nothing keeps sigma from 0. Give it a proper prior, or lower k."
        )


def require_noise(model: LatentModel, noise: float) -> None:
    """Refuse a mode whose σ is rounding error: the posterior then piles up at σ = 0."""
    if model.hyperparameters[0].is_learned and noise < _rounding(model):
        raise BayesfoundError(_EXACT_FIT)


def _rounding(model: LatentModel) -> float:
    predictor = model.predictors[0]
    return (
        _ROUNDING
        * model.hyperparameters[0].typical
        * max(1.0, _OFFSET_SHARE * abs(predictor.centre) / predictor.spread)
    )


def _fits_exactly(model: LatentModel, coordinates: Array) -> bool:
    tolerance = _rounding(model) * np.sqrt(model.count)
    if model.predictors[0].factor[-1, -1] > tolerance:  # All the columns together leave a residual.
        return False
    columns, response = model.least_squares.reduced
    basis = linalg.orth(columns[:, coordinates]) if coordinates.any() else columns[:, :0]
    return bool(np.linalg.norm(response - basis @ (response @ basis)) <= tolerance)
