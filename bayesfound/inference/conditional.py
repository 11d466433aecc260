"""A Gaussian linear model with its coefficients integrated out.

The log likelihood is −n log σ − RSS(β)/2σ², and β ~ N(0, P⁻¹). One factorisation of
ZᵀZ + σ²P gives both p(y | θ) and the Gaussian β | y, θ, at a cost that is free
of n. A *point* is log σ followed by the hyperparameters as `JointPrior` takes them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import added
from bayesfound.linalg.arrowhead import Arrowhead, ArrowheadFactor, Covariance
from bayesfound.linalg.factor import solve
from bayesfound.priors.joint import JointPrior, Moments, Precision


class Quadratic(NamedTuple):
    """RSS(β) = `height` − 2·slopeᵀδ + δᵀ·gram·δ, where δ = β − `anchor`.

    An anchor near the fit, or a `root`, keeps the digits that yᵀy − bᵀA⁻¹b would lose when σ is
    far below sd(y).
    """

    gram: Arrowhead
    moment: AnyArray  # (p,) slope + gram·anchor
    anchor: AnyArray
    slope: AnyArray
    height: AnyArray
    count: AnyArray  # n
    root: AnyArray = None  # (any, p + 1) with RSS = ‖root·[β, −1]‖²

    @classmethod
    def at(
        cls, anchor: Array, gram: AnyArray, slope: Array, height: float = 0.0, count: float = 0.0
    ) -> Quadratic:
        moment = slope + gram.times(anchor)
        return cls(gram, moment, anchor, slope, np.float64(height), np.float64(count))

    def about(self, origin: Array) -> Quadratic:
        """Return the same function of β − `origin`."""
        return Quadratic.at(self.anchor - origin, self.gram, self.slope, self.height, self.count)

    def squares(self, latent: AnyArray) -> AnyArray:
        """Return RSS for vectors on the last axis."""
        if self.root is not None:
            return ((latent @ self.root[:, :-1].T - self.root[:, -1]) ** 2).sum(axis=-1)
        step = latent - self.anchor
        return self.height - 2 * step @ self.slope + (step * self.gram.times(step)).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Conditional:
    """The Gaussian distribution of β at one point, or at each of a batch on the first axis."""

    log_density: AnyArray  # log p(y | θ), up to a constant
    misfit: AnyArray  # RSS/σ² + βᵀPβ at the mean
    mean: Array
    noise: AnyArray
    factor: ArrowheadFactor
    prior: Precision
    joint_prior: JointPrior

    def draw(self, normals: Array) -> Array:
        return self.mean + self.noise[..., None] * self.factor.backward(normals)

    @cached_property
    def covariance(self) -> Covariance:
        return self.factor.selected_inverse().scaled(self.noise)

    @cached_property
    def moments(self) -> Moments:
        return self.joint_prior.covariances(self.covariance)

    @cached_property
    def edf(self) -> Array:
        """Each coordinate's share of the hat matrix's trace: the diagonal of 1 − CP."""
        edf = 1 - self.prior.diagonal * self.moments.diagonal
        if self.prior.pattern:
            edf -= (self.prior.off_diagonal * self.moments.off_diagonal).sum(axis=0)
        return edf

    def covariance_times(self, x: Array) -> Array:
        return self.noise**2 * solve(self.factor, x)


def condition(quadratic: Quadratic, joint_prior: JointPrior, point: Array) -> Conditional:
    """`point` is one, or has a row for each of a batch."""
    with np.errstate(all="ignore"):
        prior, log_noise = joint_prior.at(point[..., 1:]), point[..., 0]
        factor = prior.added_to(quadratic.gram, np.exp(2 * point[..., :1])).factor()
        mean, noise = solve(factor, quadratic.moment), np.exp(log_noise)
        misfit = quadratic.squares(mean) / noise**2 + np.vecdot(mean, prior.times(mean))
        density = (mean.shape[-1] - quadratic.count) * log_noise
        density -= (misfit + factor.log_determinant - prior.log_determinant) / 2
    density = np.where(np.isfinite(density), density, -np.inf)[()]
    return Conditional(density, misfit, mean, noise, factor, prior, joint_prior)


def refined_mean(quadratic: Quadratic, fit: Conditional) -> Array:
    """Take one more step from the residuals, since orthogonal columns are so only to rounding."""
    if quadratic.root is None:
        return fit.mean
    columns, response = quadratic.root[:, :-1], quadratic.root[:, -1]
    slope = (response - columns @ fit.mean) @ columns - fit.noise**2 * fit.prior.times(fit.mean)
    return fit.mean + solve(fit.factor, slope)


def gradient(fit: Conditional, joint_prior: JointPrior, count: float, point: Array) -> Array:
    """Return the log marginal's gradient: −½ E[βᵀP′β] + ½ (log|P|)′, and RSS/σ² + edf − n."""
    moments = added(fit.moments, joint_prior.products(fit.mean, fit.mean))
    products, ranks = joint_prior.slopes(point[1:], moments)
    in_noise = fit.misfit - fit.mean @ fit.prior.times(fit.mean) + fit.edf.sum() - count
    return np.append(in_noise, products - ranks)


def hessian(
    fit: Conditional, joint_prior: JointPrior, count: float, point: Array, slope: Array
) -> Array:
    """Return the log marginal's Hessian where P is diagonal, given its gradient `slope`.

    Let C be β's covariance, Eⱼ = Sⱼ/τⱼ² and E₀ = ZᵀZ/σ² = C⁻¹ − P. Writing E₀ through P leaves
    only diagonal matrices beside C.
    """
    precision = fit.prior.diagonal
    parts = np.vstack([-precision, np.exp(-2 * point[1:, None]) * joint_prior.weights])
    shares = parts[1:] / np.where(precision > 0, precision, 1)
    pulls = fit.noise * fit.factor.forward(parts * fit.mean)
    traces = parts @ fit.covariance.variances

    coupling = 2 * pulls @ pulls.T + _paired_traces(fit.covariance, parts)
    coupling[0] += traces
    coupling[:, 0] += traces
    coupling[0, 0] += len(fit.mean) - count
    coupling[1:, 1:] -= shares @ shares.T
    return 2 * (coupling - np.diag(slope))


def _paired_traces(covariance: Covariance, diagonals: Array) -> Array:
    """Return tr(C Eᵢ C Eⱼ) for diagonal matrices, in time that is linear in the levels."""
    shared, size = covariance.shared, covariance.start
    folded = np.zeros((len(diagonals), size * size))
    for diagonal, out in zip(diagonals, folded, strict=True):
        if (used := diagonal != 0).any():
            out[:] = (shared[used].T * diagonal[used] @ shared[used]).ravel()
    own = covariance.sd**2 * covariance.of_tail.blocks
    rows, tails = shared[size:].reshape(*own.shape[1:], size), diagonals[:, size:]
    paired = own * (own + 2 * np.einsum("agk,bgk->abg", rows, rows))
    within = np.einsum("abg,sbg->sag", paired, tails.reshape(len(tails), *own.shape[1:]))
    return folded @ folded.T + tails @ within.reshape(tails.shape).T
