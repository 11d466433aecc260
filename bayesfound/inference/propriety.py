"""Refusing distributions that do not integrate, which any finite sampler would hide."""

import numpy as np
from scipy import linalg

from bayesfound.errors import BayesfoundError, listing
from bayesfound.spec import Spec

_EXACT_FIT = (
    "The model fits the response exactly, so sigma has no proper posterior. Check that no "
    "predictor is made from the response, lower k, or fix the noise: priors={'sigma': 0.1}."
)


def require_proper_prior(spec: Spec) -> None:
    flat = [
        column.name or column.label
        for column in spec.layout.unpenalised
        if not column.prior.is_proper
    ]
    flat += [scale.name for scale in spec.scales if scale.prior and not scale.prior.is_proper]
    if flat:
        raise BayesfoundError(
            f"The prior of {listing(dict.fromkeys(flat))} is improper, so it has no draws. "
            "Give a distribution, or use the defaults."
        )


def require_proper_posterior(spec: Spec) -> None:
    """Check the tails that improper priors leave to the likelihood.

    As m flat scales grow together, the marginal falls like their size to the power −r, where r
    counts the directions that they govern and no flat coefficient does. It integrates if r > m.
    """
    columns, layout = spec.reduced[0], spec.layout
    flat = columns[:, layout.coordinates("flat")]
    unbounded = [
        block
        for block, scale in zip(layout.penalised, spec.scales[1:], strict=True)
        if scale.prior and not scale.prior.is_proper
    ]
    groups = [[block] for block in unbounded]
    for group in [*groups, unbounded] if len(unbounded) > 1 else groups:
        needed = flat.shape[1] + len(group) + 1
        governed = np.hstack([columns[:, block.latent][:, :needed] for block in group])
        if _rank(np.hstack([flat, governed])) < needed:
            raise BayesfoundError(
                f"With a flat prior on the scale of {listing([b.label for b in group])} the "
                "posterior is improper: the term has too few free coefficients. Give the scale a "
                "proper prior, as the default is, or enlarge the term."
            )

    noise = spec.scales[0].prior
    if noise is None or noise.kind in ("given", "fixed"):
        return
    needed = flat.shape[1] + len(unbounded) + (noise.kind == "flat")
    if not noise.is_proper and spec.count <= needed:
        raise BayesfoundError(
            f"With these flat priors the posterior is improper: it needs more than {needed} "
            f"observations and has {spec.count:g}. Use proper priors, as the defaults are."
        )
    free = np.arange(layout.size) < len(layout.order)
    if spec.count > free.sum() and _fits_exactly(spec, free):
        raise BayesfoundError(_EXACT_FIT)
    for block in layout.penalised:
        free[block.latent] = block.lam is None
    if noise.kind == "jeffreys" and _fits_exactly(spec, free):
        raise BayesfoundError(
            "With a 'jeffreys' prior on sigma the posterior is improper: the model can pass "
            "through every row, so nothing keeps sigma from 0. Give it a proper prior, or lower k."
        )


def require_noise(spec: Spec, noise: float) -> None:
    """Refuse a mode whose σ is rounding error: the posterior then piles up at σ = 0."""
    if spec.scales[0].is_learned and noise < _rounding(spec):
        raise BayesfoundError(_EXACT_FIT)


def _rounding(spec: Spec) -> float:
    return 1e-13 * spec.scales[0].typical * max(1.0, 1e-3 * abs(spec.centre) / spec.spread)


def _fits_exactly(spec: Spec, coordinates: np.ndarray) -> bool:
    tolerance = _rounding(spec) * np.sqrt(spec.count)
    if spec.factor[-1, -1] > tolerance:  # Even all the columns together leave a residual.
        return False
    columns, response = spec.reduced
    basis = linalg.orth(columns[:, coordinates]) if coordinates.any() else columns[:, :0]
    return bool(np.linalg.norm(response - basis @ (response @ basis)) <= tolerance)


def _rank(columns: np.ndarray) -> int:
    strengths = linalg.svdvals(columns)
    return int((strengths > 1e-11 * strengths.max(initial=0)).sum())
