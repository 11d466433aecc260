"""Sums over all the training rows, which need not be in memory. Each method makes one pass."""

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import added, in_parallel
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.rows.likelihood import Derivatives, Likelihood
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.model.latent_model import LatentModel

_SAME_WEIGHTS = 1e-10  # Observed and working weights this close differ by rounding.

Weights = Callable[[Likelihood, Derivatives], Array]


def observed_weights(_: Likelihood, rows: Derivatives) -> Array:
    return rows.observed


def working_weights(_: Likelihood, rows: Derivatives) -> Array:
    return rows.working


def positive_weights(_: Likelihood, rows: Derivatives) -> Array:
    return rows.positive


class Totals(NamedTuple):
    """The log likelihood and its derivatives, in the latent vector and the F log parameters."""

    value: float
    gradient: Array  # (size,)
    gram: Any  # ZᵀWZ, an `Arrowhead`
    slope: Array  # (F,)
    curvature: Array  # (F, F)
    mixed: Array  # (F, size)
    weight: float  # The sum of the working weights.
    indefinite: int  # Blocks in which some row's observed weights may be negative.
    uncanonical: int  # Blocks in which they are not the working weights.

    def quadratic(self, latent: Array) -> Quadratic:
        """Return the second-order expansion about `latent`, less the value there."""
        return Quadratic.at(latent, self.gram, self.gradient)


class RowPass:
    """Unless it `keeps` some columns, as for a single pass, it holds one block at a time."""

    def __init__(self, model: LatentModel, family: Family, keeps: bool = True) -> None:
        self.model, self.family, self._keeps = model, family, keeps

    @cached_property
    def whole(self) -> Likelihood:
        """All the rows at once, in memory."""
        return Likelihood(self.model, self.family)

    def fold[Result](
        self,
        function: Callable[[Likelihood], Result],
        merge: Callable[[Result, Result], Result] = added,
        task: str | None = None,
    ) -> Result:
        """`function` may be sent to other machines, so it must not hold the `LatentModel`."""
        model, family, blocks = self.model.without_rows, self.family, self.model.blocks
        kept, rest, columns = self._kept, self._rest, blocks.of
        results = [reduce(merge, in_parallel(function, kept, task))] if kept else []

        def run(rows: Table) -> Result:
            return function(Likelihood(model, family, block=(rows, columns(rows))))

        if rest is not None:
            results.append(rest.fold(run, merge, size=blocks.block_rows, task=task))
        return reduce(merge, results)

    @cached_property
    def _kept(self) -> list[Likelihood]:
        blocks = self.model.blocks.kept if self._keeps else []
        return [Likelihood(self.model, self.family, block=each) for each in blocks]

    @cached_property
    def _rest(self) -> Table | None:
        return self.model.blocks.rest if self._keeps else self.model.rows

    def expand(self, latent: Array, parameters: Array, weights: Weights | None) -> Totals:
        """Without `weights` there is no gram."""

        def sums(block: Likelihood) -> Totals:
            rows = block.expand(latent, parameters)
            with np.errstate(all="ignore"):
                gap = np.abs(rows.observed - rows.working).max() / np.abs(rows.working).max()
                return Totals(
                    rows.value,
                    block.transposed_times(rows.score),
                    weights and block.gram(weights(block, rows)),
                    rows.slope,
                    rows.curvature,
                    np.reshape(
                        [*map(block.transposed_times, rows.mixed)], (len(parameters), len(latent))
                    ),
                    np.einsum("kki->", rows.working),
                    int(rows.positive is not rows.observed),
                    int(not gap < _SAME_WEIGHTS),
                )

        with np.errstate(invalid="ignore"):
            return self.fold(sums)

    def working_marginal(
        self, space: UnconstrainedSpace, latent: Array, theta: Array
    ) -> MarginalPosterior:
        """Return the expansion about `latent` with the working weights."""
        totals = self.expand(latent, space.parameters(theta), working_weights)
        return MarginalPosterior(space, totals.quadratic(latent))

    def value(self, latent: Array, parameters: Array) -> float:
        return self.fold(lambda block: block.expand(latent, parameters).value)

    def skew(self, latent: Array, parameters: Array, covariance: Covariance) -> tuple[Array, Array]:
        """Return `Likelihood.skew` for this covariance of the latent vector."""

        def sums(block: Likelihood) -> tuple[Array, Array]:
            covariances = block.columns.covariances(covariance)
            return block.skew(block.columns.predictors(latent), parameters, covariances)

        return self.fold(sums)

    def reach(self, step: Array) -> Array:
        """Return the most that a step in the latent vector moves each predictor in any row."""
        return self.fold(lambda block: np.abs(block.columns.times(step)).max(axis=1), np.maximum)

    def totals(self, latent: Array, parameters: Array) -> Array:
        """Return the log likelihood for each row of `latent` and `parameters`."""
        return self.fold(lambda block: block.totals(latent, parameters), task="Sampling")


class WeightedRowPass(RowPass):
    """Passes over just one likelihood, which has all the rows and their own shares."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__(likelihood.model, likelihood.family)
        self.whole = likelihood

    def fold[Result](
        self,
        function: Callable[[Likelihood], Result],
        merge: Callable[[Result, Result], Result] = added,
        task: str | None = None,
    ) -> Result:
        return function(self.whole)
