"""The contract that the prior of every run of coefficients meets: x ~ N(0, Q⁻¹).

Q depends on a few hyperparameters, whose values lie on the last axis. Any leading axes are a
batch. A prior is a pytree, and computes in NumPy or in JAX.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array


class SparsePrecision(NamedTuple):
    """Q on its fixed pattern."""

    diagonal: AnyArray  # (..., size)
    off_diagonal: AnyArray  # (..., m, size) at `GaussianPrior.neighbours`; 0 where there is none
    log_determinant: AnyArray


class GaussianPrior(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of its NumPyro site. The coefficients are that, flattened."""

    @property
    @abstractmethod
    def penalties(self) -> Array:
        """Shape (sds, size): the weight of each 1/τ² in Q's diagonal, with no correlation.

        These sds are its first hyperparameters. With no `neighbours`, that sum is all of Q.
        """

    @property
    def neighbours(self) -> Array:
        """Shape (m, size): each row's other columns in Q, with −1 where it has fewer than m."""
        return np.zeros((0, math.prod(self.shape)), int)

    @abstractmethod
    def precision(self, values: AnyArray) -> SparsePrecision:
        """It must be analytic in the values, since a complex step gives its derivatives."""

    @abstractmethod
    def conditional_sds(self, values: AnyArray) -> AnyArray:
        """Return each coefficient's sd given those before it."""

    @abstractmethod
    def colour(self, values: AnyArray, normals: AnyArray) -> AnyArray:
        """Multiply by the lower Cholesky factor of Q⁻¹, which turns standard normals to draws."""

    @abstractmethod
    def whiten(self, values: Array, coefficients: Array) -> Array:
        """Invert `colour`."""

    def shown(self, values: AnyArray) -> AnyArray:
        """Restate the hyperparameters as a summary shows them."""
        return values
