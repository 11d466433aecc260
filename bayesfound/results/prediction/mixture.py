"""The predictive distribution as an equal mixture over draws, a block of rows at a time."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import padded, slices
from bayesfound.families.base import Family, Values
from bayesfound.inference.summaries import log_mean_exp, median_and_spread, summarise
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import add_nonlinear
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock
from bayesfound.results.prediction.weighted import EvenGenerator

_KERNEL_ROWS = 16  # Rows are padded to this, since each shape compiles.
_QUANTILE_TOLERANCE, _QUANTILE_STEPS = 1e-3, 100  # The first is a share of the tail's probability.


@dataclass(frozen=True, eq=False)
class Mixture:
    """`latent` and `hyperparameters` have a row for each draw. `seed` fixes what is drawn anew."""

    model: LatentModel
    latent: Array
    hyperparameters: Array
    seed: int

    def __len__(self) -> int:
        return len(self.hyperparameters)

    @cached_property
    def parameters(self) -> Array:
        """The family's free parameters, shape (F, draws)."""
        return self.hyperparameters[:, : len(self.model.family.free)].T.copy()

    def thinned(self, count: int) -> Mixture:
        kept = np.unique(np.linspace(0, len(self) - 1, count).astype(int))
        return replace(self, latent=self.latent[kept], hyperparameters=self.hyperparameters[kept])

    def predictors(self, block: RowBlock) -> Array:
        """Return draws of η, of shape (K, rows, draws)."""
        predictors = block.columns.predictors(self.latent.T)
        add_nonlinear(
            predictors, block.nonlinear, block.table, self.latent.T, self.hyperparameters.T
        )
        for each, rows, table in block.fresh:
            predictors[each.predictor, rows] += each.draw_new(
                table, self.latent, self.hyperparameters, self.seed
            )
        return predictors

    def log_likelihood(
        self, block: RowBlock, observed: Array | None = None, predictors: Array | None = None
    ) -> Array:
        """Return shape (rows, draws); by default at the rows' own responses."""
        predictors = self.predictors(block) if predictors is None else predictors
        response = self.model.response
        given = response.given(
            block.table, with_censoring=observed is None and bool(response.limits)
        )
        observed = response.observed(block.table) if observed is None else observed
        return self._by_rows(_log_likelihood, predictors, block, observed, given)

    def log_density(self, block: RowBlock, observed: Array | None = None) -> Array:
        return log_mean_exp(self.log_likelihood(block, observed))

    def observations(self, block: RowBlock, keys: Array | None) -> Array:
        """Draw new responses. Each row's noise depends only on its key and the seed.

        Without keys all rows use the same numbers, as evenly spread as may be.
        """
        return self._simulate(self.predictors(block), block, keys)

    def outcomes(self, block: RowBlock, quantity: Quantity) -> Array:
        """Return the draws of a quantity, of shape (classes or 1, rows, draws)."""
        if quantity.kind == "observation":
            return self.observations(block, None)[None]
        return quantity.at(self.parameters, block.table).of(self.predictors(block))

    def summary(self, block: RowBlock, quantity: Quantity, prob: float) -> Array:
        """Return the mean, sd and central interval, of shape (classes or 1, rows, 4)."""
        if quantity.kind == "observation":
            return self._observation_summary(block, prob)[None]
        return np.array([summarise(each, prob) for each in self.outcomes(block, quantity)])

    def median_summary(self, block: RowBlock, quantity: Quantity, prob: float) -> Array:
        """Return the median, the middle's spread and the central interval, shape (rows, 4)."""
        (values,) = self.outcomes(block, quantity)
        is_whole = quantity.kind == "observation" and not self.model.family.is_continuous
        middle, ends = median_and_spread(values, is_whole), summarise(values, prob)[:, 2:]
        return np.hstack([middle, np.round(ends) if is_whole else ends])

    def _observation_summary(self, block: RowBlock, prob: float) -> Array:
        """Return the mixture's own mean and sd, and its central interval, shape (rows, 4).

        Where the interval is simulated, all rows use the same random numbers.
        """
        family, predictors = self.model.family, self.predictors(block)
        tails = np.full(len(block.table), (1 - prob) / 2)
        exact = self._by_rows(
            _observation_summary, predictors, block, tails, self.model.response.given(block.table)
        )
        if family.has_quick_cdf:
            return exact
        summary = summarise(self._simulate(predictors, block, None), prob)
        if not family.is_continuous:
            summary[:, 2:] = np.round(summary[:, 2:])
        # A Student-t has no moments in a draw with few degrees of freedom.
        summary[:, :2] = np.where(np.isfinite(exact), exact, summary[:, :2])
        return summary

    def _simulate(self, predictors: Array, block: RowBlock, keys: Array | None) -> Array:
        family, result = self.model.family, np.empty(predictors.shape[1:])
        precisions = self.model.response.precisions(block.table)
        given = self.model.response.given(block.table)
        generator = EvenGenerator if keys is None else np.random.Generator
        with np.errstate(all="ignore"):
            for i, key in enumerate([0] * len(result) if keys is None else keys.tolist()):
                rng = generator(np.random.PCG64([self.seed, key]))
                eta, values = family.unpack(
                    predictors[:, i], self.parameters, {name: x[i] for name, x in given.items()}
                )
                result[i] = family.simulate(rng, eta, values, precisions[i])
        return result

    def _by_rows(
        self, kernel: Any, predictors: Array, block: RowBlock, extra: Array, given: Values
    ) -> Array:
        by_row = (
            predictors.swapaxes(0, 1),
            self.model.response.precisions(block.table),
            extra,
            given,
        )
        results = [
            kernel(self.model.family, self.parameters, *jax.tree.map(partial(_tile, part), by_row))
            for part in slices(len(extra), _KERNEL_ROWS)
        ]
        return np.concatenate([np.asarray(result) for result in results])[: len(extra)]


def _tile(part: slice, values: Array) -> Array:
    return padded(values[part], _KERNEL_ROWS)


@partial(jax.jit, static_argnums=0)
def _log_likelihood(
    family: Family,
    parameters: Any,
    predictor: AnyArray,
    precision: AnyArray,
    observed: AnyArray,
    given: Values,
) -> AnyArray:
    def row(eta: AnyArray, weight: AnyArray, y: AnyArray, own: Values) -> AnyArray:
        return family.at(eta, parameters, weight, own).log_prob(y)

    return jax.vmap(row)(predictor, precision, observed, given)


@partial(jax.jit, static_argnums=0)
def _observation_summary(
    family: Family,
    parameters: Any,
    predictor: AnyArray,
    precision: AnyArray,
    tails: AnyArray,
    given: Values,
) -> AnyArray:
    def row(arguments: tuple[AnyArray, ...]) -> AnyArray:
        eta, weight, tail, own = arguments
        parts = family.at(eta, parameters, weight, own)
        mean = parts.mean.mean()
        sd = jnp.sqrt(parts.variance.mean() + parts.mean.var())
        if not family.has_quick_cdf:
            return jnp.stack([mean, sd])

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
                lambda s: (s[3] > _QUANTILE_TOLERANCE * tail) & (s[4] < _QUANTILE_STEPS),
                improve,
                start,
            )[0]

        return jnp.stack([mean, sd, quantile(tail), quantile(1 - tail)])

    return jax.lax.map(row, (predictor, precision, tails, given))
