"""q effects for each of G levels, with covariance Σ ⊗ I. They lie effect by effect."""

import math
from dataclasses import dataclass, field
from itertools import combinations

import jax
import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.priors.gaussian import GaussianPrior, SparsePrecision


def pairs(count: int) -> list[tuple[int, int]]:
    """Return (column, row) below a matrix's diagonal, row by row."""
    return sorted(combinations(range(count), 2), key=lambda pair: pair[::-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KroneckerPrior(GaussianPrior):
    """Its hyperparameters are q sds and then, if `is_correlated`, Σ's partial correlations.

    Those are canonical ones, row by row below the diagonal (Lewandowski, Kurowicka and Joe 2009),
    so any values in (−1, 1) give a valid Σ. `to_data` takes a level's effects to those shown.
    """

    to_data: AnyArray  # (q, q)
    levels: int = field(metadata={"static": True})
    is_correlated: bool = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.to_data), self.levels

    @property
    def penalties(self) -> Array:
        return np.eye(len(self.to_data)).repeat(self.levels, axis=1)

    @property
    def neighbours(self) -> Array:
        others = self._others[..., None] * self.levels + np.arange(self.levels)
        return others.reshape(len(others), math.prod(self.shape))

    @property
    def _others(self) -> Array:
        """Shape (m, q): the effects that each is linked to."""
        count = len(self.to_data)
        return (np.arange(1, count * self.is_correlated)[:, None] + np.arange(count)) % count

    def root(self, values: AnyArray) -> AnyArray:
        """Return Σ's Cholesky factor, of shape (..., q, q)."""
        xp, count, rows = namespace(values), len(self.to_data), []
        for i in range(count):
            sd, row = values[..., i], []
            for j in range(i):
                partial = values[..., count + math.comb(i, 2) + j] if self.is_correlated else 0
                row.append(sd * partial)
                sd = sd * (1 - partial**2) ** 0.5
            rows.append(xp.stack([*row, sd, *[0 * sd] * (count - i - 1)], axis=-1))
        return xp.stack(rows, axis=-2)

    def precision(self, values: AnyArray) -> SparsePrecision:
        xp, root, own = namespace(values), self.root(values), np.arange(len(self.to_data))
        inverse = _inverse(root)
        matrix = inverse.mT @ inverse
        return SparsePrecision(
            xp.repeat(matrix[..., own, own], self.levels, axis=-1),
            xp.repeat(matrix[..., self._others, own[None]], self.levels, axis=-1),
            -2 * self.levels * xp.log(root[..., own, own]).sum(axis=-1),
        )

    def conditional_sds(self, values: AnyArray) -> AnyArray:
        xp = namespace(values)
        return xp.repeat(xp.diagonal(self.root(values), 0, -2, -1), self.levels, axis=-1)

    def colour(self, values: AnyArray, normals: AnyArray) -> AnyArray:
        return self._each_level(self.root(values), normals)

    def whiten(self, values: Array, coefficients: Array) -> Array:
        return self._each_level(_inverse(self.root(values)), coefficients)

    def shown(self, values: AnyArray) -> AnyArray:
        """Return the sds and correlations of the effects that `to_data` gives."""
        if not self.is_correlated:
            return values
        xp = namespace(values)
        root = xp.einsum("ij,...jk->...ik", self.to_data, self.root(values))
        covariance = root @ root.mT
        sds, (j, i) = (
            xp.sqrt(xp.diagonal(covariance, 0, -2, -1)),
            np.transpose(pairs(self.shape[0])),
        )
        with np.errstate(invalid="ignore"):
            correlations = covariance[..., i, j] / sds[..., i] / sds[..., j]
        return xp.concatenate([sds, correlations], axis=-1)

    def _each_level(self, matrix: AnyArray, x: AnyArray) -> AnyArray:
        product = matrix @ x.reshape(*x.shape[:-1], *self.shape)
        return product.reshape(*product.shape[:-2], -1)


def _inverse(root: AnyArray) -> AnyArray:
    """Invert small lower-triangular matrices by substitution, which suits a batch."""
    rows: list[AnyArray] = []
    for i, unit in enumerate(np.eye(root.shape[-1])):
        rows.append(
            (unit - sum(root[..., i, j, None] * rows[j] for j in range(i))) / root[..., i, i, None]
        )
    return namespace(root).stack(rows, axis=-2)
