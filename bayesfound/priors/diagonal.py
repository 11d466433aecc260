"""Independent coefficients, with precision Σⱼ weights[j]/τⱼ²."""

from dataclasses import dataclass

import jax

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.priors.gaussian import GaussianPrior, SparsePrecision


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DiagonalPrior(GaussianPrior):
    weights: AnyArray  # (sds, *shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[1:]

    @property
    def penalties(self) -> Array:
        return self.weights.reshape(len(self.weights), -1)

    def precision(self, values: AnyArray) -> SparsePrecision:
        diagonal = values**-2 @ self.penalties
        nothing = diagonal[..., None, :][..., :0, :]
        return SparsePrecision(diagonal, nothing, namespace(diagonal).log(diagonal).sum(axis=-1))

    def conditional_sds(self, values: AnyArray) -> AnyArray:
        # Relative to the first, since the square of a small τ can underflow in float32.
        first = values[..., :1]
        return first * ((first / values) ** 2 @ self.penalties) ** -0.5

    def colour(self, values: AnyArray, normals: AnyArray) -> AnyArray:
        return self.conditional_sds(values) * normals

    def whiten(self, values: Array, coefficients: Array) -> Array:
        return coefficients / self.conditional_sds(values)
