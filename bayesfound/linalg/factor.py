"""The contract that every factorisation meets.

Vectors lie on the last axis. A matrix may have leading axes, one entry for each of a batch of
hyperparameters, and those of a vector broadcast against them. In JAX there is no batch.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from bayesfound.base.arrays import AnyArray, Array


class Factor(Protocol):
    """A matrix C with CCᵀ = A⁻¹, so that `backward` of standard normals is a draw from N(0, A⁻¹).

    It holds NaN where A is not positive definite. The factor of an `Arrowhead`, or of its tail,
    also has a `selected_inverse`: A⁻¹ wherever A may have an entry, in NumPy and with no batch.
    """

    @property
    def log_determinant(self) -> AnyArray:
        """Of A."""

    def forward(self, x: AnyArray) -> AnyArray:
        """Return Cᵀx."""

    def backward(self, z: AnyArray) -> AnyArray:
        """Return Cz."""


def solve(factor: Factor, x: AnyArray) -> AnyArray:
    """Return A⁻¹x."""
    return factor.backward(factor.forward(x))


def for_each_matrix(function: Callable[[Array, Array], Array], matrices: Array, x: Array) -> Array:
    """Apply a LAPACK solver, which takes one matrix and columns, to a batch on the first axis."""
    if matrices.ndim == 2:
        return function(matrices, x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape) if x.size else x
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape, (len(matrices), 1)))
    solved = [for_each_matrix(function, own, x[..., i, :]) for i, own in enumerate(matrices)]
    return np.stack(solved, axis=-2)
