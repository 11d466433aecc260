"""The marginal engine: a Gaussian linear model with its coefficients integrated out.

The model is y ~ N(Zβ, σ²I) with independent β ~ N(0, 1/D), where D = D₀ + Σⱼ Sⱼ/τⱼ². One
factorisation of A = ZᵀZ + σ²D gives both p(y | σ, τ) and the Gaussian β | y, σ, τ, at a cost
that is free of n. The leading columns are orthogonal to each other and are eliminated first,
so they cost linear time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from bayesfound.arrays import AnyArray, Array

_TINY = 3


class Quadratic(NamedTuple):
    """All that the marginal needs of the data, for p = lead + rest coefficients."""

    lead: AnyArray  # (lead,) the diagonal corner of ZᵀZ
    cross: AnyArray  # (lead, rest)
    rest: AnyArray  # (rest, rest)
    moment: AnyArray  # (p,) Zᵀy
    root: AnyArray  # (any, p + 1) with rootᵀroot = [Z y]ᵀ[Z y]
    precision: AnyArray  # (p,) D₀; zero where the prior is flat or a penalty
    penalties: AnyArray  # (terms, p) the diagonals Sⱼ
    count: AnyArray  # () the number of observations


class Conditional(NamedTuple):
    """β | y, σ, τ is N(mean, diag(variance) + loadings loadingsᵀ)."""

    log_density: Array  # log p(y | σ, τ), up to a constant
    misfit: Array  # RSS/σ² + βᵀDβ at the mean
    mean: Array
    variance: Array
    loadings: Array
    precision: Array  # D


# A loop, because jaxlib 0.10 deadlocks when several threads run batched LAPACK calls at once.
@jax.custom_batching.sequential_vmap
def _factor_and_solve(matrix: AnyArray, vector: AnyArray, noise: AnyArray) -> tuple[AnyArray, ...]:
    """With LLᵀ = matrix, return L's diagonal and the columns [matrix⁻¹vector, L⁻ᵀnoise]."""
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    forward = solve_triangular(factor, vector, lower=True)
    stacked = jnp.column_stack([forward, noise])
    return jnp.diag(factor), solve_triangular(factor, stacked, lower=True, trans=1)


def _eliminate(matrix: AnyArray, vector: AnyArray, noise: AnyArray) -> tuple[AnyArray, ...]:
    """`_factor_and_solve` as plain arithmetic, which spares tiny matrices a LAPACK call each."""
    if not len(matrix):
        return vector, jnp.column_stack([vector, noise])
    pivot, column = matrix[0, 0], matrix[1:, 0] / matrix[0, 0]
    diagonal, rest = _eliminate(
        matrix[1:, 1:] - jnp.outer(column, matrix[0, 1:]),
        vector[1:] - column * vector[0],
        noise[1:],
    )
    first = jnp.hstack([vector[0] / pivot, noise[0] / jnp.sqrt(pivot)])
    first -= (column[:, None] * rest).sum(axis=0)
    return jnp.hstack([jnp.sqrt(pivot), diagonal]), jnp.vstack([first, rest])


def _solve(quadratic: Quadratic, log_scales: AnyArray, noise: AnyArray) -> tuple[AnyArray, ...]:
    """Solve at one (log σ, log τ...), and colour `noise` (rest, k) by the trailing factor."""
    q, size = quadratic, len(quadratic.lead)
    variance = jnp.exp(2 * log_scales[0])
    precision = q.precision + jnp.exp(-2 * log_scales[1:]) @ q.penalties
    ridge = variance * precision
    pivots = q.lead + ridge[:size]
    schur = q.rest + jnp.diag(ridge[size:]) - (q.cross.T / pivots[None, :]) @ q.cross
    lead_mean = q.moment[:size] / pivots
    solver = _eliminate if len(schur) <= _TINY else _factor_and_solve
    diagonal, trailing = solver(schur, q.moment[size:] - lead_mean @ q.cross, noise)
    solved = jnp.concatenate([-(q.cross @ trailing) / pivots[:, None], trailing])
    mean = solved[:, 0].at[:size].add(lead_mean)

    # From the residual itself: yᵀy − bᵀA⁻¹b cancels when σ is far below sd(y).
    residual = q.root[:, :-1] @ mean - q.root[:, -1]
    misfit = residual @ residual / variance + precision @ mean**2
    log_determinant = jnp.log(pivots).sum() + 2 * jnp.log(diagonal).sum()
    log_density = (len(mean) - q.count) * log_scales[0] - 0.5 * (
        misfit + log_determinant - jnp.log(jnp.where(precision > 0, precision, 1)).sum()
    )
    log_density = jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf)
    own_variance = jnp.zeros_like(mean).at[:size].set(variance / pivots)
    return log_density, misfit, mean, own_variance, jnp.sqrt(variance) * solved[:, 1:], precision


@jax.jit
def draw_batch(quadratic: Quadratic, log_scales: AnyArray, noise: AnyArray) -> AnyArray:
    """Return rows (log marginal, misfit, an exact draw of β...), one for each of `log_scales`.

    `noise` is standard normal, of shape (batch, p).
    """

    def draw(point: AnyArray, z: AnyArray) -> AnyArray:
        trailing = z[len(quadratic.lead) :, None]
        log_density, misfit, mean, variance, shared, _ = _solve(quadratic, point, trailing)
        return jnp.hstack([log_density, misfit, mean + jnp.sqrt(variance) * z + shared[:, 0]])

    return jax.vmap(draw)(log_scales, noise)


@jax.jit
def _condition(quadratic: Quadratic, log_scales: AnyArray) -> tuple[AnyArray, ...]:
    return _solve(quadratic, log_scales, jnp.eye(len(quadratic.rest)))


def condition(quadratic: Quadratic, log_scales: Array) -> Conditional:
    return Conditional(*map(np.asarray, _condition(quadratic, log_scales)))


def derivatives(
    fit: Conditional, penalties: Array, count: float, log_scales: Array
) -> tuple[Array, Array]:
    """Return the gradient and Hessian of the log marginal in (log σ, log τ...).

    Let C be β's covariance, Eⱼ = Sⱼ/τⱼ², E₀ = ZᵀZ/σ² = C⁻¹ − D, and Qₖ the part of the misfit
    that Eₖ weighs. The gradient is Qₖ + tr(CEₖ) − rankₖ, with n as the rank of E₀. Writing E₀
    through D leaves only diagonal matrices, so everything follows from C in O(p²).
    """
    covariance = fit.loadings @ fit.loadings.T
    covariance.flat[:: len(covariance) + 1] += fit.variance
    parts = np.vstack([-fit.precision, np.exp(-2 * log_scales[1:, None]) * penalties])
    shares = parts[1:] / np.where(fit.precision > 0, fit.precision, 1)

    pulls = parts * fit.mean
    traces = parts @ np.diag(covariance)
    coupling = 2 * pulls @ covariance @ pulls.T + parts @ covariance**2 @ parts.T
    coupling[0] += traces
    coupling[:, 0] += traces
    coupling[0, 0] += len(fit.mean)
    coupling[1:, 1:] -= shares @ shares.T

    gradient = pulls @ fit.mean + traces
    gradient[0] += fit.misfit + len(fit.mean) - count
    gradient[1:] -= shares.sum(axis=1)
    diagonal = gradient.copy()
    diagonal[0] += count
    return gradient, 2 * (coupling - np.diag(diagonal))
