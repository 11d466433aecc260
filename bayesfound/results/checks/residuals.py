"""What the checks need to know of each observation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.data.table import Table
from bayesfound.model.response import Response

MOST_SQUARE = 25.0  # One wild count must not pass for overdispersion.
LEAST_SHRINKAGE = 0.01
_LEAST_TAIL = 1e-15  # It keeps a normal quantile finite.
_MOST_OBSERVATIONS = 10**6


class Basis(NamedTuple):
    """A term that bends only as far as its `size` columns let it."""

    label: str
    predictor: int
    variables: tuple[str, ...]
    size: int
    edf: float
    remedy: str


class Counts(NamedTuple):
    """Each count's squared Pearson residual, the mean and variance that this has under the model
    when it is capped at `MOST_SQUARE`, and the chance of a zero.
    """

    squares: Array
    mean: Array
    variance: Array
    zeros: Array


@dataclass(frozen=True, eq=False)
class Residuals:
    """Arrays with one entry for each row of `table`, on the last axis.

    `scores` are the log density's slopes in each predictor, with mean 0 and variance about 1.
    `ranks` are the predictive probabilities of a smaller response, and of one no larger.
    The fit spent `edf` degrees of freedom on these very rows. On other rows its own error
    multiplies the variance of a sum of residuals by up to `inflation`.
    """

    response: Response
    table: Table
    inputs: tuple[str, ...]  # The predictors' columns that hold measurements or dates.
    fitted: Array  # (classes or 1, rows)
    scores: Array  # (K, rows)
    ranks: Array  # (2, rows)
    edf: float = 0.0
    inflation: float = 1.0
    bases: Collection[Basis] = ()
    grouping: Array | None = None
    counts: Counts | None = None
    forecasts: tuple[Array, Array] | None = None  # Outcomes, and their chances when held out.
    # Gives P(Y ≤ y) for some rows, by position, at some values: shape (rows, values).
    cdf: Callable[[Array, Array], Array] | None = None

    @cached_property
    def uniform(self) -> Array:
        """The probability integral transform, with ties broken at random."""
        return spread_ties(self.ranks)

    @cached_property
    def normal(self) -> Array:
        """Dunn and Smyth's randomised quantile residuals."""
        left = self.shrinkage if self.response.family.is_continuous else 1
        return special.ndtri(self.uniform.clip(_LEAST_TAIL, 1 - _LEAST_TAIL)) / left**0.5

    @property
    def level(self) -> Array:
        """The fitted mean, or mean rank, or the probability of the class that occurred."""
        if len(self.fitted) == 1:
            return self.fitted[0]
        if not self.response.family.is_by_class:
            return np.arange(1, len(self.fitted) + 1) @ self.fitted
        return (self.fitted * self.response.targets(self.table)).sum(axis=0)

    @property
    def are_unseen(self) -> bool:
        """Whether each row was predicted without it."""
        return not self.edf

    @property
    def shrinkage(self) -> float:
        """The share of their variance that fitting leaves the residuals."""
        return max(1 - self.edf / len(self.table), LEAST_SHRINKAGE)


def spread_ties(ranks: Array) -> Array:
    # A seed such as 0 may be the very one that a user simulated the rows with.
    lower, upper = ranks
    return lower + np.random.default_rng(0x9E3779B97F4A7C15).random(len(lower)) * (upper - lower)


def observations(counts: Array, most: int = _MOST_OBSERVATIONS) -> Array:
    """Return the row of each observation, or of `most` of them at even steps."""
    totals = np.cumsum(counts)
    number = int(np.clip(round(totals[-1]), 1, most))
    return np.searchsorted(totals, (np.arange(number) + 0.5) * totals[-1] / number)


def measurements(table: Table, names: Collection[str], factors: Collection[str]) -> tuple[str, ...]:
    kinds = ("number", "integer", "date")
    return tuple(name for name in names if table.types[name].kind in kinds and name not in factors)
