"""Distributions as weighted values, the form that decisions and mixtures of any fits can share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import in_parallel, slices

_GRID = 2000  # Quantiles that stand for Student's t.
_ROWS_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Discrete:
    """`values` has shape (..., rows, values), and is NaN in a row with no prediction."""

    values: Array
    weights: Array  # (values,)

    @classmethod
    def even(cls, values: Array) -> Discrete:
        return cls(values, np.full(values.shape[-1], 1 / values.shape[-1]))

    @classmethod
    def mixed(cls, parts: Sequence[Discrete], shares: Sequence[float]) -> Discrete:
        weights = [share * part.weights for part, share in zip(parts, shares, strict=True)]
        return cls(np.concatenate([part.values for part in parts], -1), np.concatenate(weights))

    def thinned(self, count: int) -> Discrete:
        return Discrete.even(self.quantiles(((np.arange(count) + 0.5) / count).tolist()))

    def quantiles(self, levels: Sequence[float]) -> Array:
        """Return, along the last axis, the least value with each share of the weight up to it."""
        order = np.argsort(self.values, axis=-1)
        totals = np.cumsum(self.weights[order], axis=-1)
        ranks = np.stack([(totals[..., :-1] < level - 1e-12).sum(-1) for level in levels], -1)
        found = np.take_along_axis(self.values, np.take_along_axis(order, ranks, -1), -1)
        return np.where(np.isnan(self.values).any(-1, keepdims=True), np.nan, found)


@dataclass(frozen=True, eq=False)
class Request:
    """The distributions for some rows, a range at a time.

    `discrete` has a first axis for the classes, or of length 1. For counts, `masses` gives the
    exact probability of one value in each row. `lacks_moments` mark rows that need have no mean.
    """

    index: pd.Index
    discrete: Callable[[slice], Discrete]
    masses: Callable[[slice, Array], Array] | None = None
    lacks_moments: Sequence[Callable[[slice], Array]] = ()

    def map(self, function: Callable[[slice], Array], outputs: int) -> Array:
        """Stack the results, each of shape (rows, outputs), for all the ranges."""
        parts = in_parallel(function, slices(len(self.index), _ROWS_AT_ONCE), "Predicting")
        return np.vstack([np.empty((0, outputs)), *parts])


@lru_cache(maxsize=8)
def student_grid(freedom: float) -> Array:
    """Return evenly spaced quantiles of Student's t, which stand for it without sampling error."""
    return special.stdtrit(freedom, (np.arange(_GRID) + 0.5) / _GRID)


class EvenGenerator(np.random.Generator):
    """Gives normals as evenly spaced quantiles in random order, which sharpens an interval."""

    def standard_normal(self, size: int) -> Array:  # type: ignore[override]
        return _shuffled_normals(size)


@lru_cache(maxsize=4)
def _shuffled_normals(count: int) -> Array:
    return special.ndtri((np.random.default_rng(0).permutation(count) + 0.5) / count)
