"""RᵀR + D for an R with far fewer rows than columns, at a cost that is linear in the columns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from bayesfound.base.arrays import AnyArray


class Wide(NamedTuple):
    """Offers what the compiled sweeps need of an `Arrowhead`, for one vector at a time."""

    rows: AnyArray  # (n, p) R
    ridge: AnyArray  # (p,) the diagonal of D

    def times(self, x: AnyArray) -> AnyArray:
        return (self.rows @ x) @ self.rows + self.ridge * x

    def diagonal(self) -> AnyArray:
        return (self.rows**2).sum(axis=0) + self.ridge

    def plus_diagonal(self, diagonal: AnyArray) -> Wide:
        return Wide(self.rows, self.ridge + diagonal)

    def factor(self) -> WideFactor:
        sd, identity = self.ridge**-0.5, jnp.eye(len(self.rows))
        rows = self.rows * sd[None, :]
        root = jnp.linalg.cholesky(identity + rows @ rows.T, symmetrize_input=False)
        log_determinant = jnp.log(self.ridge).sum() + 2 * jnp.log(jnp.diag(root)).sum()
        return WideFactor(self.rows, sd, root, root + identity, log_determinant)


class WideFactor(NamedTuple):
    """With A = RD^−½ and LLᵀ = I + AAᵀ, C = D^−½(I − AᵀL⁻ᵀ(L + I)⁻¹A) (Andrews 1968)."""

    rows: AnyArray
    sd: AnyArray
    root: AnyArray
    raised: AnyArray
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        return self._shrink(self.sd * x, self.root, self.raised)

    def backward(self, z: AnyArray) -> AnyArray:
        return self.sd * self._shrink(z, self.raised, self.root)

    def _shrink(self, z: AnyArray, first: AnyArray, second: AnyArray) -> AnyArray:
        inner = solve_triangular(first, self.rows @ (self.sd * z), lower=True)
        return z - self.sd * (solve_triangular(second, inner, lower=True, trans=1) @ self.rows)
