"""The marginal posterior of θ, and the coefficients given θ, under a quadratic log likelihood."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import CORES, in_parallel, padded, slices, to_device
from bayesfound.inference import conditional as marginal
from bayesfound.inference.conditional import Conditional, Quadratic
from bayesfound.inference.unconstrained import Axes
from bayesfound.linalg.arrowhead import Bordered
from bayesfound.model.latent_model import Spec

_OVERLAP = 0.3
# About this many numbers a batch keeps the factorisations in a core's cache.
_BATCH_VALUES = 400_000
# Less work than this is not worth handing to a thread.
_TASK_VALUES = 600_000


@dataclass(frozen=True, eq=False)
class Local:
    """A log density with its derivatives at one point."""

    point: Array
    value: float
    gradient: Array
    hessian: Array

    @classmethod
    def impossible(cls, point: Array) -> Local:
        return cls(point, -np.inf, np.zeros_like(point), np.eye(len(point)))


class Target:
    """p(θ | y) and p(latent | θ, y), when what no scale governs is N(`mean`, 1/`precision`).

    The quadratic is the likelihood itself for Gaussian noise. For another family it is a
    surrogate, whose σ is 1 unless `with_noise` lets it follow the family's parameters.
    """

    log_constant = 0.0  # What the log densities lack by being computed in other coordinates.

    def __init__(
        self, axes: Axes, quadratic: Quadratic, priors: tuple[Array, Array] | None = None
    ) -> None:
        self.axes, self.spec = axes, axes.spec
        self.mean, self.precision = priors or axes.normal_priors
        self._given = quadratic
        self.quadratic = quadratic.about(self.mean) if self.mean.any() else quadratic
        self.penalties, self._members = axes.penalties(self.precision), axes.members
        is_exact = axes.spec.family.is_quadratic
        self.learns_noise = is_exact and axes.spec.scales[0].is_learned
        self.offset = np.append(axes.offset[0] if is_exact else 0, axes.offset)
        noise = axes.spread[:, 0] if is_exact else np.zeros(len(axes))
        self.spread = np.column_stack([noise, axes.spread])

    @property
    def anchor(self) -> Array:
        return self._given.anchor

    def with_priors(self, mean: Array, precision: Array) -> Target:
        return Target(self.axes, self._given, (mean, precision))

    def with_noise(self, direction: Array, centre: Array) -> Self:
        """Make log σ = direction·(θ − centre)."""
        target = copy.copy(self)
        target.offset = np.append(-direction @ centre, self.axes.offset)
        target.spread = np.column_stack([direction, self.axes.spread])
        return target

    def reweighted(self, factors: Array) -> Target:
        """Multiply each penalised coordinate's prior precision by a factor."""
        target = self.with_priors(self.mean, self.precision)
        target.offset, target.spread = self.offset, self.spread
        target.penalties = replace(self.penalties, weights=self.penalties.weights * factors)
        return target

    @cached_property
    def spectra(self) -> dict[int, Array]:
        """For each τ's axis, its coordinates' information times prior variance, sorted."""
        information, spectra = self.quadratic.gram.diagonal(), {}
        for axis, weights in enumerate(self._members[self.axes.learned]):
            d = np.sort(information[weights > 0] / weights[weights > 0])[::-1]
            if len(d) and d[0] > 0:
                spectra[axis] = d[d > 1e-24 * d[0]]
        return spectra

    @cached_property
    def overlapping(self) -> list[int]:
        """The axes of θ whose terms can explain much the same variation as another's."""
        axes = np.array(list(self.spectra), int)
        if len(axes) < 2:
            return []
        weights = self._members[self.axes.learned[axes]]
        variances = 1 / np.where(weights > 0, weights, np.inf)
        shared = variances @ Bordered(*map(np.square, self.quadratic.gram)).times(variances.T)
        own = np.sqrt(np.diag(shared))
        return axes[(shared > _OVERLAP * np.outer(own, own)).sum(axis=1) > 1].tolist()

    def point(self, theta: Array) -> Array:
        return self.offset + theta @ self.spread

    def conditional(self, theta: Array) -> Conditional:
        return marginal.condition(self.quadratic, self.penalties, self.point(theta))

    def local(self, theta: Array, fit: Conditional | None = None) -> Local:
        """Expand the log density at θ. `fit` is the conditional there, if it is at hand."""
        fit, point = fit or self.conditional(theta), self.point(theta)
        density, slope, curvature = self.axes.expand_prior(theta)
        if not np.isfinite(fit.log_density + density):
            return Local.impossible(theta)
        count = float(self.quadratic.count)
        gradient = marginal.gradient(fit, self.penalties, count, point)
        if self.penalties.correlated:
            steps = 1e-4 * np.eye(len(theta))
            changes = [
                self._gradient(theta + step) - self._gradient(theta - step) for step in steps
            ]
            hessian = np.reshape(changes, (len(theta), len(point))) @ self.spread.T / 2e-4
            hessian = np.nan_to_num(hessian + hessian.T) / 2
        else:
            hessian = marginal.hessian(fit, self.penalties, count, point, gradient)
            hessian = self.spread @ hessian @ self.spread.T
        return Local(
            theta,
            fit.log_density + density,
            self.spread @ gradient + slope,
            hessian + np.diag(curvature),
        )

    def _gradient(self, theta: Array) -> Array:
        fit, count = self.conditional(theta), float(self.quadratic.count)
        return marginal.gradient(fit, self.penalties, count, self.point(theta))

    def evaluate(self, thetas: Array, noise: Array | None = None) -> tuple[Array, Array, Array]:
        """Return each row's log density and misfit, and a latent draw if `noise` is given."""
        points, size = self.point(thetas), self.spec.size
        if not len(self.axes) and noise is not None:
            fit = self.conditional(np.empty(0))
            draws = self.to_latent(fit.mean + fit.noise * fit.factor.backward(noise.T).T)
            return np.full(len(noise), fit.log_density), np.full(len(noise), fit.misfit), draws
        work = (size + 1) * (len(self.quadratic.gram.dense) + 2)
        batch = 2 ** int(np.log2(np.clip(_BATCH_VALUES / work, 4, 256)))
        density, misfit = np.empty((2, len(thetas)))
        draws = np.empty((0 if noise is None else len(thetas), size))
        silence, arrays = np.zeros((batch, size)), self._on_device

        def run(task: slice) -> None:
            parts = [
                slice(i, min(i + batch, task.stop)) for i in range(task.start, task.stop, batch)
            ]
            # JAX returns at once, so it works through the batches while this thread reads them.
            pending = [
                marginal.draw_batch(
                    *arrays,
                    padded(points[part], batch),
                    silence if noise is None else padded(noise[part], batch),
                )
                for part in parts
            ]
            for part, result in zip(parts, pending, strict=True):
                values = np.asarray(result)[: part.stop - part.start]
                density[part], misfit[part] = values[:, :2].T
                if noise is not None:
                    draws[part] = self.to_latent(values[:, 2:])

        least = max(1, _TASK_VALUES // (work * batch))
        shared = len(thetas) // (4 * CORES * batch)  # Longer tasks leave fewer gaps.
        tasks = slices(len(thetas), batch * int(np.clip(shared, least, 8 * least)))
        list(in_parallel(run, tasks, "Sampling"))
        with np.errstate(invalid="ignore"):
            prior = self.axes.log_prior(thetas) if len(thetas) else 0.0
            return np.fmax(density + prior, -np.inf), misfit, draws

    @cached_property
    def _on_device(self) -> jax.Array:
        return to_device((self.quadratic, self.penalties))

    def to_latent(self, internal: Array) -> Array:
        """Map the quadratic's coordinates, on the last axis, to the latent vector's."""
        return internal + self.mean

    def loadings(self, fit: Conditional) -> Array:
        """Return the latent vector's `Conditional.loadings`, whose last columns suit its groups."""
        return fit.loadings

    def degrees_of_freedom(self, fit: Conditional) -> Array:
        return fit.edf


def is_wide(spec: Spec) -> bool:
    """Whether factorising over the rows is much cheaper than over the columns."""
    is_plain = len(spec.predictors) == 1 and not spec.pooled
    return is_plain and spec.size > max(2 * len(spec.rows), 60)
