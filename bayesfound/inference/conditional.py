"""The marginal engine: a Gaussian linear model with its coefficients integrated out.

The log likelihood is −n log σ − RSS(β)/2σ², and β ~ N(0, P⁻¹). One factorisation of
ZᵀZ + σ²P gives both p(y | σ, scales) and the Gaussian β | y, σ, scales, at a cost that is free
of n. A *point* is log σ followed by the scales as `Penalties` takes them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.runtime import compiled
from bayesfound.linalg.arrowhead import TINY, Bordered, Factor
from bayesfound.priors.joint import Penalties, Precision


class Quadratic(NamedTuple):
    """RSS(β) = `height` − 2·slopeᵀδ + δᵀ·gram·δ, where δ = β − `anchor`.

    An anchor near the fit, or a `root`, keeps the digits that yᵀy − bᵀA⁻¹b would lose when σ is
    far below sd(y).
    """

    gram: Bordered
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
        """Return RSS for a vector, or for each row of a matrix."""
        if self.root is not None:
            residual = self.root[:, :-1] @ latent - self.root[:, -1]
            return residual @ residual
        step = latent - self.anchor.reshape((1,) * (latent.ndim - 1) + (-1,))
        return self.height - 2 * step @ self.slope + (step * self.gram.times(step.T).T).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Conditional:
    """The Gaussian distribution of β at one point."""

    log_density: float  # log p(y | σ, scales), up to a constant
    misfit: float  # RSS/σ² + βᵀPβ at the mean
    mean: Array
    noise: float
    factor: Factor
    prior: Precision

    @cached_property
    def loadings(self) -> Array:
        """Shape (p, r + q): β = mean + loadings·z, where each level has its own last q of z."""
        (effects, _, levels), size = self.factor.inverse.shape, len(self.factor.root)
        sources = np.zeros((len(self.mean), size + effects))
        sources[:size, :size] = np.eye(size)
        sources[size:, size:] = np.repeat(np.eye(effects), levels, axis=0)
        shared = self.factor.backward(sources[:, :size])
        own = self.factor.inverse.transpose(1, 2, 0).reshape(-1, effects)
        sources[:, :size], sources[size:, size:] = shared, own
        return self.noise * sources

    @cached_property
    def edf(self) -> Array:
        """Each coordinate's share of the hat matrix's trace: the diagonal of 1 − CP."""
        return 1 - np.einsum("ik,ik->i", self.loadings, self.prior.times(self.loadings))

    def covariance_times(self, x: Array) -> Array:
        return self.noise**2 * self.factor.solve(x)


def _solve(
    quadratic: Quadratic, prior: Precision, log_noise: AnyArray, noise: AnyArray
) -> tuple[AnyArray, ...]:
    """Return the log marginal, the misfit, the columns [mean, coloured noise], and the factor."""
    xp = namespace(log_noise)
    variance = xp.exp(2 * log_noise)
    factor = prior.added_to(quadratic.gram, variance).factor()
    solved = factor.backward(xp.column_stack([factor.forward(quadratic.moment), noise]))
    mean = solved[:, 0]
    misfit = quadratic.squares(mean) / variance + mean @ prior.times(mean)
    log_density = (len(mean) - quadratic.count) * log_noise - 0.5 * (
        misfit + factor.log_determinant - prior.log_determinant
    )
    return xp.where(xp.isfinite(log_density), log_density, -xp.inf), misfit, solved, factor


@compiled
def draw_batch(
    quadratic: Quadratic, penalties: Penalties, points: AnyArray, noise: AnyArray
) -> AnyArray:
    """Return rows (log marginal, misfit, an exact draw of β...), one for each of `points`.

    `noise` is standard normal, of shape (batch, p).
    """

    def draw(point: AnyArray, z: AnyArray) -> AnyArray:
        log_density, misfit, solved, _ = _solve(quadratic, penalties.at(point[1:]), point[0], z)
        return jnp.hstack([log_density, misfit, solved[:, 0] + jnp.exp(point[0]) * solved[:, 1]])

    if len(quadratic.gram.dense) <= TINY:
        return jax.vmap(draw)(points, noise)
    # A loop, also because jaxlib 0.10 deadlocks when several threads run batched LAPACK calls.
    return jax.lax.map(lambda pair: draw(*pair), (points, noise))


def condition(quadratic: Quadratic, penalties: Penalties, point: Array) -> Conditional:
    with np.errstate(all="ignore"):
        prior, silence = penalties.at(point[1:]), np.empty((len(quadratic.moment), 0))
        log_density, misfit, solved, factor = _solve(quadratic, prior, point[0], silence)
        noise = np.exp(point[0])
    return Conditional(float(log_density), float(misfit), solved[:, 0], noise, factor, prior)


def gradient(fit: Conditional, penalties: Penalties, count: float, point: Array) -> Array:
    """Return the log marginal's gradient: −½ E[βᵀP′β] + ½ (log|P|)′, and RSS/σ² + edf − n."""
    moments = np.column_stack([fit.mean, fit.loadings])
    products, ranks = penalties.slopes(point[1:], moments, moments)
    in_noise = fit.misfit - fit.mean @ fit.prior.times(fit.mean) + fit.edf.sum() - count
    return np.append(in_noise, products - ranks)


def hessian(
    fit: Conditional, penalties: Penalties, count: float, point: Array, slope: Array
) -> Array:
    """Return the log marginal's Hessian where P is diagonal, given its gradient `slope`.

    Let C be β's covariance, Eⱼ = Sⱼ/τⱼ² and E₀ = ZᵀZ/σ² = C⁻¹ − P. Writing E₀ through P leaves
    only diagonal matrices beside C.
    """
    precision = fit.prior.diagonal
    parts = np.vstack([-precision, np.exp(-2 * point[1:, None]) * penalties.weights])
    shares = parts[1:] / np.where(precision > 0, precision, 1)
    pulls = fit.noise * fit.factor.forward((parts * fit.mean).T)
    traces = parts @ np.einsum("ik,ik->i", fit.loadings, fit.loadings)

    coupling = 2 * pulls.T @ pulls + _paired_traces(fit, parts)
    coupling[0] += traces
    coupling[:, 0] += traces
    coupling[0, 0] += len(fit.mean) - count
    coupling[1:, 1:] -= shares @ shares.T
    return 2 * (coupling - np.diag(slope))


def _paired_traces(fit: Conditional, diagonals: Array) -> Array:
    """Return tr(C Eᵢ C Eⱼ) for diagonal matrices, in time that is linear in the levels."""
    (effects, _, levels), size = fit.factor.inverse.shape, len(fit.factor.root)
    shared, folded = fit.loadings[:, :size], np.zeros((len(diagonals), size * size))
    for diagonal, out in zip(diagonals, folded, strict=True):
        if (used := diagonal != 0).any():
            out[:] = (shared[used].T * diagonal[used] @ shared[used]).ravel()
    rows = fit.loadings[size:].reshape(effects, levels, size + effects)
    between, own = (np.einsum("agk,bgk->abg", x, x) for x in np.split(rows, [size], axis=2))
    tails = diagonals[:, size:]
    within = np.einsum(
        "abg,sbg->sag", own * (own + 2 * between), tails.reshape(len(tails), effects, levels)
    )
    return folded @ folded.T + tails @ within.reshape(tails.shape).T
