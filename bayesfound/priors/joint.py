"""The prior of the whole latent vector as a function of the unconstrained hyperparameters.

Those lie on the last axis, in NumPy or JAX. All the diagonal priors make one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.linalg.pattern import Pattern
from bayesfound.priors.gaussian import GaussianPrior
from bayesfound.priors.hyperparameters import Supports

_COMPLEX_STEP = 1e-20


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Placed:
    """A prior that is not diagonal, with the places of its coefficients and hyperparameters."""

    prior: GaussianPrior
    start: int = field(metadata={"static": True})
    hyperparameters: tuple[int, ...] = field(metadata={"static": True})


class Precision(NamedTuple):
    """P at some hyperparameters. Flat coordinates are left out of its determinant."""

    diagonal: AnyArray  # (..., p)
    log_determinant: AnyArray
    off_diagonal: AnyArray = None  # (..., m, p)
    neighbours: AnyArray = None  # (m, p)
    pattern: Pattern | None = None

    def times(self, x: AnyArray) -> AnyArray:
        if self.pattern is None:
            return self.diagonal * x
        return self.diagonal * x + (self.off_diagonal * x[..., self.neighbours]).sum(axis=-2)

    def added_to(self, gram: Any, weight: AnyArray = 1.0) -> Any:
        """Return gram + weight·P, for an `Arrowhead` or a `Wide`. `weight` has shape (..., 1)."""
        total = gram.plus_diagonal(weight * self.diagonal)
        if self.pattern is None:
            return total
        weight = weight[..., None] if np.ndim(weight) > 1 else weight
        return self.pattern.added(total, weight * self.off_diagonal)


class Moments(NamedTuple):
    """A symmetric matrix M, such as E[xxᵀ], on the pattern of P."""

    diagonal: Array
    off_diagonal: Array


class JointPrior(NamedTuple):
    """P is diag(`base` + Σⱼ `weights`[j]/τⱼ²), plus the `structured` priors' precisions."""

    base: AnyArray  # (p,) zero where the prior is flat
    weights: AnyArray  # (hyperparameters, p)
    supports: Supports
    structured: tuple[Placed, ...]
    neighbours: AnyArray  # (m, p)
    pattern: Pattern | None

    @classmethod
    def of(
        cls, weights: Array, supports: Supports, structured: Sequence[Placed], tail: tuple[int, int]
    ) -> JointPrior:
        """`weights` has every prior's penalties. `tail` is the effects and levels of the tail."""
        weights, own = weights.copy(), [each.prior.neighbours for each in structured]
        neighbours = np.full((max(map(len, own), default=0), weights.shape[1]), -1)
        for each, links in zip(structured, own, strict=True):
            weights[list(each.hyperparameters)] = 0
            run = slice(each.start, each.start + links.shape[1])
            neighbours[: len(links), run] = np.where(links < 0, -1, each.start + links)
        pattern = Pattern.of(neighbours, *tail) if structured else None
        return cls(
            np.zeros(weights.shape[1]), weights, supports, tuple(structured), neighbours, pattern
        )

    def at(self, free: AnyArray, extra: AnyArray = 0.0) -> Precision:
        xp = namespace(free, self.base)
        diagonal = self.base + xp.exp(-2 * free) @ self.weights + extra
        log_determinant = xp.log(xp.where(diagonal > 0, diagonal, 1)).sum(axis=-1)
        if not self.structured:
            return Precision(diagonal, log_determinant)
        values, entries = self.supports.constrained(free), 0.0
        for each in self.structured:
            own = each.prior.precision(values[..., np.array(each.hyperparameters)])
            both = xp.concatenate([own.diagonal[..., None, :], own.off_diagonal], axis=-2)
            (rows, size), (most, total) = both.shape[-2:], self.neighbours.shape
            room = [(0, most + 1 - rows), (each.start, total - each.start - size)]
            entries = entries + xp.pad(both, [(0, 0)] * (both.ndim - 2) + room)
            log_determinant = log_determinant + own.log_determinant
        first, rest = entries[..., 0, :], entries[..., 1:, :]  # type: ignore[index]
        return Precision(diagonal + first, log_determinant, rest, self.neighbours, self.pattern)

    def products(self, x: Array, y: Array) -> Moments:
        """Return xyᵀ. Its trace against a symmetric matrix is that of its symmetric part."""
        return Moments(x * y, x * y[self.neighbours])

    def covariances(self, covariance: Covariance) -> Moments:
        rows = np.arange(self.neighbours.shape[1])
        own = [covariance.at(rows, np.where(each < 0, rows, each)) for each in self.neighbours]
        return Moments(covariance.variances, np.reshape(own, self.neighbours.shape))

    def slopes(self, free: Array, moments: Moments) -> tuple[Array, Array]:
        """Return, for each hyperparameter, −½ the derivative of tr(PM) and of log|P|."""
        parts = np.exp(-2 * free)[:, None] * self.weights
        diagonal = self.base + parts.sum(axis=0)
        traces, ranks = parts @ moments.diagonal, parts @ (1 / np.where(diagonal > 0, diagonal, 1))
        for each in self.structured:
            # A complex step gives the derivative to full precision.
            own = np.array(each.hyperparameters)
            stepped = free[own] + 1j * _COMPLEX_STEP * np.eye(len(own))
            moved = each.prior.precision(self.supports.take(own).constrained(stepped))
            rows, size = moved.off_diagonal.shape[1:]
            run = slice(each.start, each.start + size)
            trace = moved.diagonal.imag @ moments.diagonal[run]
            trace += np.tensordot(moved.off_diagonal.imag, moments.off_diagonal[:rows, run])
            traces[own], ranks[own] = (
                -0.5 / _COMPLEX_STEP * np.array([trace, moved.log_determinant.imag])
            )
        return traces, ranks
