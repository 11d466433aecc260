"""The predictive distribution as an equal mixture over draws, a block of rows at a time."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from scipy import special

from bayesfound.arrays import AnyArray, Array
from bayesfound.families.base import Family
from bayesfound.numerics.runtime import padded, slices
from bayesfound.predictive.rows import RowBlock
from bayesfound.spec import Spec

_KERNEL_ROWS = 16


@dataclass(frozen=True, eq=False)
class Mixture:
    """`weights` has shape (width, draws) and `scales` (draws, scales)."""

    spec: Spec
    weights: Array
    scales: Array

    def __len__(self) -> int:
        return len(self.scales)

    @cached_property
    def _parameters(self) -> dict[str, Array]:
        return {
            name: self.scales[:, i].copy() for i, name in enumerate(self.spec.family.parameters)
        }

    def predictor(self, block: RowBlock) -> Array:
        """Return draws of η, of shape (rows, draws)."""
        values = block.columns @ self.weights
        if self.spec.design.offsets:
            values += block.offset[:, None]
        return values

    def log_likelihood(self, block: RowBlock) -> Array:
        return self._by_rows(_log_likelihood, block, self.spec.design.observed(block.table))

    def log_density(self, block: RowBlock) -> Array:
        return special.logsumexp(self.log_likelihood(block), axis=1) - np.log(len(self))

    def observations(self, block: RowBlock, keys: Array, seed: int) -> Array:
        """Draw new responses. Each row's noise depends only on its key and the seed."""
        mixed = keys ^ np.random.SeedSequence(seed).generate_state(1, np.uint64)
        return self._by_rows(_observations, block, mixed.view(np.uint32).reshape(-1, 2))

    def observation_summary(self, block: RowBlock, prob: float) -> Array:
        """Return the mixture's own mean, sd and central interval, free of simulated noise."""
        return self._by_rows(_observation_summary, block, np.full(len(block.table), (1 - prob) / 2))

    def _by_rows(self, kernel: Any, block: RowBlock, extra: Array) -> Array:
        by_row = self.predictor(block), self.spec.design.precisions(block.table), extra
        results = [
            kernel(
                self.spec.family, self._parameters, *(padded(x[part], _KERNEL_ROWS) for x in by_row)
            )
            for part in slices(len(extra), _KERNEL_ROWS)
        ]
        return np.concatenate([np.asarray(result) for result in results])[: len(extra)]


def summarise(values: Array, prob: float) -> Array:
    """Return each row's mean, sd and central interval, shape (rows, 4). Overwrites `values`."""
    count = values.shape[1]
    summary = np.empty((len(values), 4))
    summary[:, 0] = values.mean(axis=1)
    values -= summary[:, :1]
    summary[:, 1] = np.sqrt(np.einsum("ij,ij->i", values, values) / max(count - 1, 1))
    # np.quantile's result, by selection rather than by its much slower several-point partition.
    position = (1 - prob) / 2 * (count - 1)
    depth, share = int(position) + 1, position % 1
    for column, sign in ((2, 1), (3, -1)):
        values.partition(min(depth, count - 1), axis=1)
        inner, outer = values[:, min(depth, count - 1)], values[:, :depth].max(axis=1)
        summary[:, column] = summary[:, 0] + sign * (outer + share * (inner - outer))
        np.negative(values, out=values)
    return summary


@partial(jax.jit, static_argnums=0)
def _log_likelihood(
    family: Family, parameters: Any, predictor: AnyArray, precision: AnyArray, observed: AnyArray
) -> AnyArray:
    def row(eta: AnyArray, weight: AnyArray, y: AnyArray) -> AnyArray:
        return family.distribution(eta, parameters, weight).log_prob(y)

    return jax.vmap(row)(predictor, precision, observed)


@partial(jax.jit, static_argnums=0)
def _observations(
    family: Family, parameters: Any, predictor: AnyArray, precision: AnyArray, keys: AnyArray
) -> AnyArray:
    def row(eta: AnyArray, weight: AnyArray, bits: AnyArray) -> AnyArray:
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        return family.distribution(eta, parameters, weight).sample(key)

    return jax.vmap(row)(predictor, precision, keys)


@partial(jax.jit, static_argnums=0)
def _observation_summary(
    family: Family, parameters: Any, predictor: AnyArray, precision: AnyArray, tails: AnyArray
) -> AnyArray:
    def row(arguments: tuple[AnyArray, ...]) -> AnyArray:
        eta, weight, tail = arguments
        parts = family.distribution(eta, parameters, weight)
        mean = parts.mean.mean()
        sd = jnp.sqrt(parts.variance.mean() + parts.mean.var())

        def quantile(level: AnyArray) -> AnyArray:
            """Newton's method on the mixture's distribution function, kept inside a bracket."""

            def improve(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
                x, low, high, _, count = state
                excess = parts.cdf(x).mean() - level
                low, high = jnp.where(excess < 0, x, low), jnp.where(excess < 0, high, x)
                newton = x - excess / jnp.exp(parts.log_prob(x)).mean()
                is_inside = (newton >= low) & (newton <= high)
                error = jnp.where(is_inside, jnp.abs(excess), 1.0)
                return jnp.where(is_inside, newton, (low + high) / 2), low, high, error, count + 1

            reach = sd / jnp.sqrt(tail)  # Chebyshev's inequality.
            start = mean + sd * ndtri(level), mean - reach, mean + reach, 1.0, 0
            return jax.lax.while_loop(
                lambda s: (s[3] > 1e-3 * tail) & (s[4] < 100), improve, start
            )[0]

        return jnp.stack([mean, sd, quantile(tail), quantile(1 - tail)])

    return jax.lax.map(row, (predictor, precision, tails))
