"""The prior precision of the coefficients as a function of the scales, in NumPy or JAX.

Scales are given unconstrained: the log of a standard deviation, the atanh of a correlation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import storable
from bayesfound.linalg.arrowhead import Bordered


def covariance_root(sds: Sequence[AnyArray], partials: Sequence[AnyArray]) -> AnyArray:
    """Return the Cholesky factor, shape (q, q, ...), of a covariance matrix.

    `partials` are its canonical partial correlations, row by row below the diagonal
    (Lewandowski, Kurowicka and Joe 2009). Any values in (−1, 1) give a valid matrix.
    """
    xp, remaining, rows = namespace(*sds, *partials), iter(partials), []
    for i, sd in enumerate(sds):
        row = []
        for _ in range(i):
            partial = next(remaining)
            row.append(sd * partial)
            sd = sd * xp.sqrt(1 - partial**2)
        rows.append(xp.stack([*row, sd, *[0 * sd] * (len(sds) - i - 1)]))
    return xp.stack(rows)


@storable
class Correlated(NamedTuple):
    """q correlated effects for each of G levels, governed by q sds and then their partials."""

    start: int
    effects: int
    levels: int
    first_scale: int

    @property
    def latent(self) -> slice:
        return slice(self.start, self.start + self.effects * self.levels)

    @property
    def scales(self) -> slice:
        return slice(self.first_scale, self.first_scale + self.effects * (self.effects + 1) // 2)

    def precision(self, own: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return one level's precision at its own scales, and all levels' log determinant."""
        xp = namespace(own)
        root = covariance_root(
            list(xp.exp(own[: self.effects])), list(xp.tanh(own[self.effects :]))
        )
        rows: list[AnyArray] = []
        for i, unit in enumerate(np.eye(self.effects)):
            rows.append((unit - sum(root[i, j] * rows[j] for j in range(i))) / root[i, i])
        inverse = xp.stack(rows)
        return inverse.T @ inverse, -2 * self.levels * xp.log(xp.diag(root)).sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Precision:
    """P = diag(`diagonal`), plus each correlated term's matrix for each of its levels."""

    diagonal: AnyArray
    matrices: tuple[AnyArray, ...]
    log_determinant: AnyArray  # Flat coordinates are left out.
    correlated: tuple[Correlated, ...] = field(metadata={"static": True})

    def times(self, x: AnyArray) -> AnyArray:
        xp = namespace(x, self.diagonal)
        product = self.diagonal.reshape((-1,) + (1,) * (x.ndim - 1)) * x
        for term, matrix in zip(self.correlated, self.matrices, strict=True):
            own = x[term.latent]
            own = (matrix @ own.reshape(term.effects, -1)).reshape(own.shape)
            product = xp.concatenate([product[: term.start], own, product[term.latent.stop :]])
        return product

    def added_to(self, gram: AnyArray, weight: AnyArray = 1.0) -> AnyArray:
        """Return gram + weight·P, for a `Bordered` or a `Wide`."""
        total = gram.plus_diagonal(weight * self.diagonal)
        for term, matrix in zip(self.correlated, self.matrices, strict=True):
            xp, (dense, border, blocks) = namespace(matrix), total
            if term.start < len(dense):
                spread = xp.kron(weight * matrix, np.eye(term.levels))
                dense = dense + xp.pad(spread, (term.start, len(dense) - term.latent.stop))
            else:
                before = (term.start - len(dense)) // term.levels
                padding = before, len(blocks) - before - term.effects
                blocks = blocks + xp.pad(weight * matrix, padding)[:, :, None]
            total = Bordered(dense, border, blocks)
        return total


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Penalties:
    """The diagonal of P is `base` + Σⱼ `weights`[j]/τⱼ². It is zero where the prior is flat."""

    base: AnyArray  # (p,)
    weights: AnyArray  # (scales, p)
    correlated: tuple[Correlated, ...] = field(default=(), metadata={"static": True})

    def at(self, scales: AnyArray, extra: AnyArray = 0.0) -> Precision:
        xp = namespace(scales, self.base)
        diagonal = self.base + xp.exp(-2 * scales) @ self.weights + extra
        parts = [term.precision(scales[term.scales]) for term in self.correlated]
        log_determinant = xp.log(xp.where(diagonal > 0, diagonal, 1)).sum()
        return Precision(
            diagonal,
            tuple(matrix for matrix, _ in parts),
            log_determinant + sum(value for _, value in parts),
            self.correlated,
        )

    def slopes(self, scales: Array, x: Array, y: Array) -> tuple[Array, Array]:
        """Return, for each scale, −½ the derivative of tr(xᵀPy) and of log|P|."""
        parts = np.exp(-2 * scales)[:, None] * self.weights
        diagonal = self.base + parts.sum(axis=0)
        products = parts @ np.einsum("ik,ik->i", x, y)
        ranks = parts @ (1 / np.where(diagonal > 0, diagonal, 1))
        for term in self.correlated:
            left, right = (v[term.latent].reshape(term.effects, -1) for v in (x, y))
            own, moments = scales[term.scales], left @ right.T
            # A complex step gives the derivative to full precision.
            for j, step in enumerate(1e-20j * np.eye(len(own)), term.first_scale):
                matrix, log_determinant = term.precision(own + step)
                products[j] = -0.5e20 * (matrix.imag * moments).sum()
                ranks[j] = -0.5e20 * log_determinant.imag
        return products, ranks
