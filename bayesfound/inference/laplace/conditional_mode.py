"""The coefficients' mode at one θ, with the quadratic expansion there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.conditional import Conditional
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.rows.passes import RowPass, Totals

_STRICT_ROWS, _MOST_ALLOWANCE = 10, 1e3  # A tolerance grows past so many rows a coefficient.
_SLIGHT_SHIFT = 0.02  # In a predictor's units: a step that need not be taken.


@dataclass(frozen=True, eq=False)
class ConditionalMode:
    """The mode at θ, to within `step`. `marginal` is the quadratic expansion about `latent`."""

    theta: Array
    latent: Array
    step: Array
    gain: float  # About twice what the step would add to the log density.
    totals: Totals
    is_observed: bool  # Whether the weights are the observed ones, or else the working ones.
    marginal: MarginalPosterior
    fit: Conditional
    cornered: list[int]
    passes: RowPass

    @property
    def parameters(self) -> Array:
        return self.marginal.space.parameters(self.theta)

    def positive_marginal(self) -> MarginalPosterior:
        """Return the expansion with positive weights, which can be factorised at any θ."""
        return self._working if self.is_observed and self.totals.indefinite else self.marginal

    @cached_property
    def _working(self) -> MarginalPosterior:
        working = self.passes.working_marginal(self.marginal.space, self.latent, self.theta)
        return working.with_priors(self.marginal.mean, self.marginal.precision)

    @cached_property
    def skew(self) -> tuple[Array, Array]:
        """The gradient of −½ log|ZᵀWZ + P| in the latent vector and in the family's parameters."""
        return self.passes.skew(self.latent, self.parameters, self.fit.covariance)

    @cached_property
    def shear(self) -> Array:
        """The mode's derivatives in the family's parameters, shape (F, latent)."""
        mixed = self.totals.mixed
        return np.reshape([*map(self.fit.covariance_times, mixed)], mixed.shape)

    def is_within(self, tolerance: float) -> bool:
        """Among many rows the expansion is so good that more can be left to `step`."""
        allowance = np.clip(
            len(self.marginal.model.rows) / (_STRICT_ROWS * len(self.step) + 1), 1, _MOST_ALLOWANCE
        )
        return self.gain < tolerance or (
            self.gain < allowance * tolerance and self.shift(self.step) < _SLIGHT_SHIFT
        )

    def shift(self, step: Array) -> float:
        """Return about how far a step moves a typical row's predictors, in their units."""
        squares = max(step @ self.totals.gram.times(step), 0) / max(self.totals.weight, 1e-300)
        return float(np.sqrt(squares)) / self.marginal.model.predictors[0].spread
