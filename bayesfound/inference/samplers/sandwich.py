"""The sandwich adjustment of a quantile's draws.

The asymmetric Laplace density is a working likelihood. Its posterior has covariance
Σ = (H + P)⁻¹, where H is the curvature that the response's real density at the quantile gives.
But the estimate varies as Σ(J + P)Σ, where J is the variance of the score (Yang, Wang and He 2016;
Fasiolo et al. 2021). The draws are stretched about their mean by a matrix that takes the one to
the other. It is the identity if the density is right.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.normal_approximation import OtherPriors
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.samplers.draws import Draws
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.factor import solve
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.linearisation import held, restated
from bayesfound.priors.joint import Precision

_SPREAD_STEPS = 3
_MOST_DISTANCES = 32
_CLEAR = 2.5  # A z-score.
_WIDEST_WINDOW = 0.8  # Of the way from the quantile to either end.
_OUTLYING, _LEAST_SPREAD = 4, 0.1  # Of a row's own spread, and of the typical one.
_TIED = 1e-9  # A window this narrow, in spreads, holds only ties.


def adjusted(model: LatentModel, draws: Draws, level: float) -> Draws:
    """Return draws whose intervals cover the quantile. They keep the latent vectors as sampled."""
    latent, hyperparameters = np.concatenate(draws.latent), np.concatenate(draws.hyperparameters)
    # A kernel's columns depend on its width, so the draws at each width are stretched apart.
    widths, places = np.unique(hyperparameters[:, model.width_places], axis=0, return_inverse=True)
    for i, own in enumerate(widths):
        linear, chosen = held(model, own), places == i
        stretched = _stretched(
            linear, restated(latent[chosen], model, linear), hyperparameters[chosen], level
        )
        latent[chosen] = restated(stretched, linear, model)
    return replace(draws, latent=latent.reshape(draws.latent.shape), sampled=draws.latent)


def _stretched(model: LatentModel, latent: Array, hyperparameters: Array, level: float) -> Array:
    """Map draws of shape (draws, size) by Σ·L(J + P)·L(H + P)ᵀ, where L is a Cholesky factor."""
    space, likelihood = UnconstrainedSpace(model, sampling=True), Likelihood(model, model.family)
    mean, theta = latent.mean(axis=0), np.median(space.theta(hyperparameters), axis=0)
    base = space.normal_priors[1].copy()
    base[model.latent.sparse_coordinates] = 1 / np.square(
        latent[:, model.latent.sparse_coordinates]
    ).mean(axis=0)
    prior = space.joint_prior(base, sparse=False).at(space.free(theta))

    rows = likelihood.expand(mean, space.parameters(theta))
    observed, precisions, counts = likelihood.data
    residuals = (observed - rows.predictors[0]) * np.sqrt(precisions)
    density = _density_at_zero(likelihood, prior, residuals, level)
    if density is None:
        return latent
    curvatures = rows.working.copy()  # J's weights are q(1 − q)·w/σ², and H's are density·w/σ.
    curvatures[0, 0] = density * np.sqrt(
        rows.working[0, 0] * counts * precisions / (level * (1 - level))
    )
    bread, meat = (prior.added_to(likelihood.gram(w), 1.0) for w in (curvatures, rows.working))
    factor = bread.factor()
    whitened = factor.forward(bread.times(latent - mean))
    stretched = mean + solve(factor, meat.times(meat.factor().backward(whitened)))
    return OtherPriors(model).inside(stretched)


def _density_at_zero(
    likelihood: Likelihood, prior: Precision, residuals: Array, level: float
) -> Array | None:
    """Estimate each row's density at its quantile. None if that is a value that many rows share.

    Rows differ by a scale, and the common density is the slope of the scaled residuals'
    distribution function over Hall and Sheather's (1988) bandwidth.
    """
    counts = likelihood.data[2]
    spread = _spreads(likelihood, prior, np.abs(residuals))
    score = special.ndtri(level)
    normal_density = np.exp(-(score**2) / 2) / np.sqrt(2 * np.pi)
    reach = (1.5 * 1.96**2 * normal_density**2 / (2 * score**2 + 1) / counts.sum()) ** (1 / 3)
    reach = min(reach, _WIDEST_WINDOW * level, _WIDEST_WINDOW * (1 - level))
    order = np.argsort(scaled := residuals / spread)
    ranks = (np.cumsum(counts[order]) - counts[order] / 2) / counts.sum()
    low, high = np.interp([level - reach, level + reach], ranks, scaled[order])
    # Per unit of normal score, which takes out most of the bias of so wide a window.
    width = np.ptp(special.ndtri([level - reach, level + reach])) * normal_density
    # Few rows in the window leave the density unsure, which widens intervals as Student's t does.
    width /= 1 + 4 / (2 * reach * counts.sum())
    return width / (high - low) / spread if high - low > _TIED else None


def _spreads(likelihood: Likelihood, prior: Precision, sizes: Array) -> Array:
    """Regress the residuals' sizes on the quantile's own columns, under its penalties.

    The gap between two quantiles often has the same form as each of them. But noise can also grow
    toward both ends of a column, so a distance from a column's median joins in where it clearly
    helps. Rows are weighed by the last fit, and outliers are pulled in to four times that.
    """
    counts, model = likelihood.data[2], likelihood.model
    linear = np.asarray(likelihood.columns.dense[0])[:, : len(model.layouts[0].order)]
    linear = linear[:, :_MOST_DISTANCES]
    medians = np.quantile(linear, 0.5, axis=0, method="inverted_cdf", weights=counts)
    distances = np.abs(linear - medians).T
    typical = float(np.quantile(sizes, 0.5, method="inverted_cdf", weights=counts)) or 1.0
    spreads = np.full(len(sizes), typical)
    for _ in range(_SPREAD_STEPS):
        weights, pulled = counts / spreads**2, np.minimum(sizes, _OUTLYING * spreads)
        left = _left_over(likelihood, prior, weights, np.vstack([pulled, distances]))
        fitted = pulled - left[0] + _clear_fit(left[1:], left[0], weights, counts)
        spreads = np.maximum(fitted, np.maximum(spreads / 2, _LEAST_SPREAD * typical))
    return spreads


def _left_over(likelihood: Likelihood, prior: Precision, weights: Array, targets: Array) -> Array:
    """Return the residuals of each target, of shape (targets, rows), on the model's columns."""
    first = np.eye(len(likelihood.model.parts), 1)
    factor = prior.added_to(likelihood.gram((first @ first.T)[..., None] * weights)).factor()
    centred = targets - np.average(targets, axis=1, weights=weights)[:, None]
    solved = (solve(factor, likelihood.transposed_times(first * weights * own)) for own in centred)
    return centred - np.array([likelihood.columns.times(own)[0] for own in solved])


def _clear_fit(features: Array, target: Array, weights: Array, counts: Array) -> Array:
    """Return the least-squares fit to those features whose own z-scores stand out."""
    products = features * weights * target
    is_clear = products.sum(axis=1) ** 2 > _CLEAR**2 * (products**2 / counts).sum(axis=1)
    chosen, root = features[is_clear].T, np.sqrt(weights)
    return chosen @ np.linalg.lstsq(chosen * root[:, None], target * root)[0]
