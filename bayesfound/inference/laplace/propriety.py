"""Refusing distributions that do not integrate, which any finite sampler would hide."""

import numpy as np
from scipy import linalg

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.inference.gaussian import gaussian_target
from bayesfound.inference.laplace.method import ROUGH_GAIN, Laplace
from bayesfound.inference.marginal import Target
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.unconstrained import Axes
from bayesfound.model.latent_model import Spec

# A scale this many log units above the link's unit has run away.
_RUNAWAY = 10.0
_EXACT_FIT = (
    "The model fits the response exactly, so sigma has no proper posterior. Check that no "
    "predictor is made from the response, lower k, or fix the noise: priors={'sigma': 0.1}."
)


def require_proper_prior(spec: Spec, what: str) -> None:
    flat = [c.name or c.label for c in spec.unpenalised.values() if not c.prior.is_proper]
    flat += [scale.shown for scale in spec.scales if scale.prior and not scale.prior.is_proper]
    if flat:
        raise BayesfoundError(
            f"The prior of {listing(dict.fromkeys(flat))} is improper, so there is no {what}. "
            "Give a distribution, or use the defaults."
        )


def require_proper_posterior(axes: Axes, pilot: Array | None) -> None:
    """Check the tails that improper priors leave to the likelihood."""
    spec = axes.spec
    priors = [spec.scales[i].prior for i in axes.learned]
    is_flat = np.array([bool(prior and not prior.is_proper) for prior in priors], bool)
    if not spec.family.is_quadratic:
        require_no_separation(Laplace(axes, pilot, 1e-9), "is improper")
    unbounded = np.flatnonzero(is_flat & ~axes.is_family)
    if len(unbounded):
        _require_bounded_scales(axes, pilot, unbounded)
    needed = len(spec.coordinates("flat")) + len(unbounded)
    needed += sum(bool(p and p.kind == "flat") for p in priors[: axes.is_family.sum()])
    if (is_flat & axes.is_family).any() and spec.count <= needed:
        raise BayesfoundError(
            f"With these flat priors the posterior is improper: it needs more than {needed} "
            f"observations and has {spec.count:g}. Use proper priors, as the defaults are."
        )
    if spec.family.link == "identity" and not spec.family.modelled:
        _require_residuals(spec)


def require_no_separation(laplace: Laplace, consequence: str) -> None:
    """Refuse flat coefficients along which the likelihood never falls.

    Newton's steps in such a direction stay long while their gain dies away. Near a true mode
    they vanish with it.
    """
    spec, passes, theta = laplace.axes.spec, laplace.passes, laplace.axes.typical
    flat, direction = spec.coordinates("flat"), np.zeros(spec.size)
    if not flat or spec.family.link == "identity":
        return
    if laplace.of_sample and _pins_down(laplace.of_sample, flat):
        return
    settled = laplace.settle(theta, ROUGH_GAIN) or laplace.settled(theta)
    for tolerance, negligible in ((ROUGH_GAIN, 0.02), (1e-4, 0.01), (1e-9, 1e-3), (1e-12, 1e-3)):
        settled = laplace.settle(theta, tolerance) or settled
        direction[flat] = settled.step[flat]
        reach = passes.reach(direction).max() / spec.predictors[0].spread
        if reach < negligible:
            return
    further = passes.value(settled.latent + 10 / reach * direction, settled.parameters)
    if further > settled.totals.value - 1e-3:
        sizes = np.abs(spec.coef(direction) - spec.coef(0 * direction))
        sizes = np.nan_to_num(sizes / np.linalg.norm(spec.coef_map[1], axis=1).clip(1e-300))
        names = list(spec.coef_names[sizes > 0.1 * np.abs(direction).max()])
        names = names or [spec.labels[np.abs(direction).argmax()]]
        raise BayesfoundError(
            f"With flat priors the posterior {consequence} because of separation: the likelihood "
            f"keeps rising as {listing(names)} goes to infinity, since some rows can be predicted "
            "perfectly. Use the default priors, or merge or drop what separates them."
        )


def _pins_down(sample: Laplace, flat: list[int]) -> bool:
    """Whether some rows alone give these coordinates a mode. More rows cannot take it away."""
    if not (settled := sample.settle(sample.axes.typical, 1e-6)):
        return False
    variances = np.square(settled.fit.loadings[flat]).sum(axis=1) * settled.totals.weight
    reach = sample.passes.reach(settled.step).max() / sample.axes.spec.predictors[0].spread
    return bool(variances.max() < 1e4 and reach < 1e-3)


def require_finite_scales(axes: Axes, theta: Array) -> None:
    """Refuse a mode where a term separates the outcomes, and its flat scale has run away."""
    spec = axes.spec
    for axis in np.flatnonzero((theta > axes.typical + _RUNAWAY) & ~axes.is_family):
        scale = spec.scales[axes.learned[axis]]
        if scale.prior and not scale.prior.is_proper and spec.family.response != "number":
            raise BayesfoundError(
                f"With flat priors the posterior has no mode because of separation: {scale.label} "
                "can predict some rows perfectly, so its scale grows without end. Use the default "
                "priors."
            )


def require_repeated_groups(spec: Spec) -> None:
    """With one row a group, only the sum of the groups' and the noise's variances has a mode."""
    if not spec.family.is_quadratic or spec.response.var_weights:
        return
    for term in spec.pooled:
        priors = spec.scales[0].prior, spec.scales[term.run.first_scale].prior
        is_vague = all(prior and prior.kind not in ("given", "fixed") for prior in priors)
        if is_vague and term.term.intercept and term.run.levels >= spec.count:
            raise BayesfoundError(
                f"{term.label} has one row in each group, so map() cannot tell it from the noise. "
                "Remove it, fix sigma in priors, or use sample()."
            )


def _require_bounded_scales(axes: Axes, pilot: Array | None, unbounded: Array) -> None:
    """As m flat scales grow together, the marginal falls like their size to the power −r.

    r counts the directions that they govern, that the data pin down, and that no flat coefficient
    has: their edf when they are huge. It integrates if r > m.
    """
    spec = axes.spec
    laplace = None if spec.family.is_quadratic else Laplace(axes, pilot, 1e-9)
    target = laplace.settled(axes.typical).target if laplace else gaussian_target(axes)
    log_noise = target.point(axes.typical)[0]
    # A coefficient with two penalties is freed only when both scales grow.
    governed = axes.members[axes.learned] > 0
    alone = [np.array([axis]) for axis in unbounded]
    for group in [*alone, unbounded] if len(unbounded) > 1 else alone:
        theta = axes.typical.copy()
        for axis in group:
            greatest = target.spectra[axis][0] if axis in target.spectra else 1.0
            theta[axis] = log_noise + np.log(1e11 / greatest) / 2
        own = _without_separated_rows(laplace, theta) if laplace else target
        edf = own.degrees_of_freedom(own.conditional(theta))[governed[group].any(axis=0)].sum()
        if not edf > len(group) + 0.5:
            labels = [spec.scales[i].label for i in axes.learned[group]]
            raise BayesfoundError(
                f"With a flat prior on the scale of {listing(labels)} the posterior is improper: "
                "the term has too few groups or free coefficients, or it separates the outcomes. "
                "Give the scale a proper prior, as the default is, or enlarge the term."
            )


def _without_separated_rows(laplace: Laplace, theta: Array) -> Target:
    """Rows that a nearly unpenalised fit predicts perfectly put no bound on its scales."""
    axes, spec = laplace.axes, laplace.axes.spec
    settled = laplace.settle(theta) if spec.family.response != "number" else None
    settled = settled or laplace.settled(axes.typical)
    is_number = spec.family.response == "number"

    def weights(block: Likelihood, rows: Derivatives) -> Array:
        is_pinned = is_number | (np.einsum("kki->ki", rows.working) > 1e-6 * block.data[2])
        return rows.working * is_pinned * is_pinned[:, None]

    totals = laplace.passes.expand(settled.latent, settled.parameters, weights)
    return Target(axes, totals.quadratic(settled.latent))


def _require_residuals(spec: Spec) -> None:
    noise, (layout,) = spec.scales[0].prior, spec.layouts
    if noise is None or noise.kind in ("given", "fixed"):
        return
    free = np.arange(layout.size) < len(layout.order)
    if spec.count > free.sum() and _fits_exactly(spec, free):
        raise BayesfoundError(_EXACT_FIT)
    for block in layout.penalised:
        free[block.latent] = None in block.lams.values()
    has_own_effect = any(term.run.effects * term.run.levels >= spec.count for term in spec.pooled)
    if noise.kind == "jeffreys" and (has_own_effect or _fits_exactly(spec, free)):
        raise BayesfoundError(
            "With a 'jeffreys' prior on sigma the posterior is improper: the model can pass "
            "through every row, so nothing keeps sigma from 0. Give it a proper prior, or lower k."
        )


def require_noise(spec: Spec, noise: float) -> None:
    """Refuse a mode whose σ is rounding error: the posterior then piles up at σ = 0."""
    if spec.scales[0].is_learned and noise < _rounding(spec):
        raise BayesfoundError(_EXACT_FIT)


def _rounding(spec: Spec) -> float:
    predictor = spec.predictors[0]
    return (
        1e-13 * spec.scales[0].typical * max(1.0, 1e-3 * abs(predictor.centre) / predictor.spread)
    )


def _fits_exactly(spec: Spec, coordinates: Array) -> bool:
    tolerance = _rounding(spec) * np.sqrt(spec.count)
    if spec.predictors[0].factor[-1, -1] > tolerance:  # All the columns together leave a residual.
        return False
    columns, response = spec.reduced
    basis = linalg.orth(columns[:, coordinates]) if coordinates.any() else columns[:, :0]
    return bool(np.linalg.norm(response - basis @ (response @ basis)) <= tolerance)
