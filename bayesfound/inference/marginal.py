"""The marginal posterior of θ, and the coefficients given θ, under a quadratic log likelihood."""

import copy
from functools import cached_property
from typing import Self

import jax
import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import in_parallel, slices
from bayesfound.inference import conditional
from bayesfound.inference.conditional import Conditional, Quadratic
from bayesfound.inference.optimise import Expansion
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.model.latent_model import LatentModel

_OVERLAP = 0.3  # A correlation between two terms' covariances over the rows.
# About this many numbers a batch spreads the cost of Python, and stays in the cache.
_BATCH_VALUES = 300_000
_DIFFERENCE = 1e-4  # In θ, for a Hessian from the exact gradient.
_LEAST_INFORMATION = 1e-24  # Of a term's greatest.
_WIDE_RATIO, _WIDE_COLUMNS = 2, 60  # A wide model has more columns than this for a row, and in all.


class MarginalPosterior:
    """p(θ | y) and p(latent | θ, y), where what θ does not govern is N(`mean`, 1/`precision`).

    The quadratic is the likelihood itself for Gaussian noise. For another family it is a
    surrogate, whose σ is 1 unless `with_noise` lets it follow the family's parameters.
    """

    log_constant = 0.0  # What the log densities lack by being computed in other coordinates.

    def __init__(
        self,
        space: UnconstrainedSpace,
        quadratic: Quadratic,
        priors: tuple[Array, Array] | None = None,
    ) -> None:
        self.space, self.model = space, space.model
        self.mean, self.precision = priors or space.normal_priors
        self._given = quadratic
        self.quadratic = quadratic.about(self.mean) if self.mean.any() else quadratic
        self.joint_prior, self._members = space.joint_prior(self.precision), space.members
        is_exact = space.model.family.is_quadratic
        self.learns_noise = is_exact and space.model.hyperparameters[0].is_learned
        self.offset = np.append(space.offset[0] if is_exact else 0, space.offset)
        noise = space.spread[:, 0] if is_exact else np.zeros(len(space))
        self.spread = np.column_stack([noise, space.spread])

    @property
    def anchor(self) -> Array:
        return self._given.anchor

    def with_priors(self, mean: Array, precision: Array) -> MarginalPosterior:
        return MarginalPosterior(self.space, self._given, (mean, precision))

    def with_noise(self, direction: Array, centre: Array) -> Self:
        """Make log σ = direction·(θ − centre)."""
        marginal = copy.copy(self)
        marginal.offset = np.append(-direction @ centre, self.space.offset)
        marginal.spread = np.column_stack([direction, self.space.spread])
        return marginal

    def reweighted(self, factors: Array) -> MarginalPosterior:
        """Multiply each penalised coordinate's prior precision by a factor."""
        marginal = self.with_priors(self.mean, self.precision)
        marginal.offset, marginal.spread = self.offset, self.spread
        marginal.joint_prior = self.joint_prior._replace(weights=self.joint_prior.weights * factors)
        return marginal

    @cached_property
    def spectra(self) -> dict[int, Array]:
        """For each τ's axis, its coordinates' information times prior variance, sorted."""
        information, spectra = self.quadratic.gram.diagonal(), {}
        for axis, weights in enumerate(self._members[self.space.learned]):
            d = np.sort(information[weights > 0] / weights[weights > 0])[::-1]
            if len(d) and d[0] > 0:
                spectra[axis] = d[d > _LEAST_INFORMATION * d[0]]
        return spectra

    @cached_property
    def overlapping(self) -> list[int]:
        """The axes of θ whose terms can explain much the same variation as another's."""
        own_axes = np.array(list(self.spectra), int)
        if len(own_axes) < 2:
            return []
        weights = self._members[self.space.learned[own_axes]]
        variances = 1 / np.where(weights > 0, weights, np.inf)
        shared = jax.tree.map(np.square, self.quadratic.gram).times(variances) @ variances.T
        own = np.sqrt(np.diag(shared))
        return own_axes[(shared > _OVERLAP * np.outer(own, own)).sum(axis=1) > 1].tolist()

    def point(self, theta: Array) -> Array:
        return self.offset + theta @ self.spread

    def conditional(self, theta: Array) -> Conditional:
        return conditional.condition(self.quadratic, self.joint_prior, self.point(theta))

    def expand(self, theta: Array, fit: Conditional | None = None) -> Expansion:
        """Expand the log density at θ. `fit` is the conditional there, if it is at hand."""
        fit, point = fit or self.conditional(theta), self.point(theta)
        density, slope, curvature = self.space.expand_prior(theta)
        if not np.isfinite(fit.log_density + density):
            return Expansion.impossible(theta)
        count = float(self.quadratic.count)
        gradient = conditional.gradient(fit, self.joint_prior, count, point)
        if self.joint_prior.structured:
            steps = _DIFFERENCE * np.eye(len(theta))
            changes = [
                self._gradient(theta + step) - self._gradient(theta - step) for step in steps
            ]
            hessian = (
                np.reshape(changes, (len(theta), len(point))) @ self.spread.T / (2 * _DIFFERENCE)
            )
            hessian = np.nan_to_num(hessian + hessian.T) / 2
        else:
            hessian = conditional.hessian(fit, self.joint_prior, count, point, gradient)
            hessian = self.spread @ hessian @ self.spread.T
        return Expansion(
            theta,
            fit.log_density + density,
            self.spread @ gradient + slope,
            hessian + np.diag(curvature),
        )

    def _gradient(self, theta: Array) -> Array:
        fit, count = self.conditional(theta), float(self.quadratic.count)
        return conditional.gradient(fit, self.joint_prior, count, self.point(theta))

    def evaluate(self, thetas: Array, noise: Array | None = None) -> tuple[Array, Array, Array]:
        """Return each row's log density and misfit, and a latent draw if `noise` is given."""
        points, size = self.point(thetas), self.model.latent.size
        if not len(self.space) and noise is not None:
            fit = self.conditional(np.empty(0))
            density, misfit = np.outer([fit.log_density, fit.misfit], np.ones(len(noise)))
            return density, misfit, self.to_latent(fit.draw(noise))

        density, misfit = np.empty((2, len(thetas)))
        draws = np.empty((0 if noise is None else len(thetas), size))

        def run(part: slice) -> None:
            fit = conditional.condition(self.quadratic, self.joint_prior, points[part])
            fit = self.tilted(fit, thetas[part])
            density[part], misfit[part] = fit.log_density, fit.misfit
            if noise is not None:
                with np.errstate(all="ignore"):
                    draws[part] = self.to_latent(fit.draw(noise[part]))

        batch = _BATCH_VALUES // ((size + 1) * (len(self.quadratic.gram.border) + 2)) + 1
        list(in_parallel(run, slices(len(thetas), batch), "Sampling"))
        with np.errstate(invalid="ignore"):
            prior = self.space.log_prior(thetas) if len(thetas) else 0.0
            return np.fmax(density + prior, -np.inf), misfit, draws

    def tilted(self, fit: Conditional, thetas: Array) -> Conditional:
        """Add to a batch whatever of the likelihood's slope depends on θ."""
        return fit

    def to_latent(self, internal: Array) -> Array:
        """Map the quadratic's coordinates, on the last axis, to the latent vector's."""
        return internal + self.mean

    def covariance(self, fit: Conditional) -> Covariance:
        """Return that of the latent vector."""
        return fit.covariance

    def degrees_of_freedom(self, fit: Conditional) -> Array:
        return fit.edf


def is_wide(model: LatentModel) -> bool:
    """Whether factorising over the rows is much cheaper than over the columns."""
    is_plain = len(model.predictors) == 1 and not model.indexed
    return is_plain and model.latent.size > max(_WIDE_RATIO * len(model.rows), _WIDE_COLUMNS)
