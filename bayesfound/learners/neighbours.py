"""`knn`: the mean or the vote of the nearest training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice, require_integer, warn
from bayesfound.base.records import record
from bayesfound.base.runtime import computing, slices
from bayesfound.data.table import first_of_each
from bayesfound.learners.nearest import JaccardSearch, euclidean_search
from bayesfound.learners.sample import Sample
from bayesfound.learners.simplex import stack_squares
from bayesfound.learners.smoother import Smoother
from bayesfound.linalg.kernels import row_hashes

METRICS = ("euclidean", "mahalanobis", "jaccard")
_STACKING_ROWS = 20_000
_VALUES_AT_ONCE = 2**19
_TIE = 1e-12
_STACKED_KS = 18
_GREATEST_K = 60, 400  # The bounds on the greatest k that is stacked, which is 2√n.
_MEDIAN_TIE = 1e-9  # A total weight so near a half lies between two responses.
_WIDENING = 3  # How much further each search looks than the last.
_LEAST_STRENGTH = 1e-10  # Of the greatest, for a direction in which the points vary.


def knn(
    formula: str,
    data: object,
    *,
    k: int | None = None,
    metric: str = "euclidean",
    event: object = None,
    missing: str = "drop",
) -> Neighbours:
    """Predict by the mean of the `k` nearest rows' responses, or for labels by their vote.

    Parameters
    ----------
    formula
        Such as ``"y ~ a + b"``. A factor counts as one indicator for each level.
    k
        Without it, many values of k are averaged, weighted to give the least leave-one-out error.
    metric
        ``"euclidean"`` is in the columns' own units, so write ``scale(a)`` where those differ.
        ``"mahalanobis"`` allows for their covariance. ``"jaccard"`` is for columns of 0 and 1.
    event, missing
        As for `Model`.
    """
    require_choice("metric", metric, METRICS)
    k = None if k is None else require_integer("k", k, 1)
    sample = Sample.read(formula, data, event, missing)
    if k is not None and k > len(sample.rows):
        raise BayesfoundError(f"k={k} is more than the {len(sample.rows):,} rows. Lower it.")
    for note in sample.notes:
        warn(note)
    return Neighbours(sample, {k: 1.0} if k else None, metric)


@dataclass(frozen=True, eq=False)
class _Ranks:
    """Some queries' nearest distinct points. The rows that tie with each span `first` to `last`."""

    queries: Array
    places: Array
    counts: Array
    first: Array
    last: Array

    def weights(self, totals: Array) -> Array:
        """Return the weight of each row at each point, given the total weight up to each rank."""
        upto, before = (
            totals[np.minimum(rank, len(totals) - 1)] for rank in (self.last, self.first)
        )
        return (upto - before) / np.maximum(self.last - self.first, 1) / upto[:, -1:]

    def matrix(self, weights: Array, width: int) -> sparse.csr_array:
        starts = np.arange(0, weights.size + 1, weights.shape[1])
        return sparse.csr_array(
            (weights.ravel(), self.places.ravel(), starts), (len(weights), width)
        )


@record("fit/neighbours", "sample weights metric", derived="labels=_labels")
class Neighbours(Smoother):
    """Rows that tie for the last places share those places' weight, whatever their order.

    Attributes
    ----------
    weights
        The weight of each value of k.
    """

    def __init__(self, sample: Sample, weights: dict[int, float] | None, metric: str) -> None:
        super().__init__(sample)
        self.metric = metric
        first, self._homes = first_of_each(row_hashes(self._points))
        self._counts = np.bincount(self._homes)
        self._whitening = _whitening(self._points) if metric == "mahalanobis" else None
        search = JaccardSearch if metric == "jaccard" else euclidean_search
        self._search = search(
            self._measured(self._points if len(first) == len(self._rows) else self._points[first])
        )
        with computing(0):
            self._weights = weights or ({1: 1.0} if len(self._rows) == 1 else self._stacked())
        self._totals = _totals(self._weights)

    @property
    def weights(self) -> pd.Series:
        return pd.Series(self._weights, name="weight").rename_axis("k")

    def _stored(self) -> dict[str, object]:
        return {"sample": self._sample, "weights": self._weights, "metric": self.metric}

    def _refitted(self, sample: Sample) -> Neighbours:
        return Neighbours(sample, self._weights, self.metric)

    def _describe(self) -> str:
        shares = ", ".join(f"{k} ({share:.2f})" for k, share in self._weights.items() if share)
        chosen = f"k = {shares}" if len(self._weights) > 1 else f"k = {next(iter(self._weights))}"
        return f"Nearest neighbours: {self._sample.formula}\n{self.metric} distance, {chosen}"

    def _stacked(self) -> dict[int, float]:
        most = min(len(self._rows) - 1, int(np.clip(2 * len(self._rows) ** 0.5, *_GREATEST_K)))
        ks = np.unique(np.round(np.geomspace(1, most, _STACKED_KS)).astype(int)).tolist()
        own, sums = self._some_rows(_STACKING_ROWS), self._own_sums
        errors = np.empty((len(own), self._targets.shape[1], len(ks)))
        for ranks in self._rank(self._points[own], most, own):
            for j, k in enumerate(ks):
                estimate = self._apply(ranks, _totals({k: 1.0}), sums, self._targets, own)[0]
                errors[ranks.queries, :, j] = estimate - self._targets[own[ranks.queries]]
        return dict(zip(ks, stack_squares(errors.reshape(-1, len(ks))).tolist(), strict=True))

    def _smooth(self, points: Array, targets: Array, own: Array | None) -> tuple[Array, Array]:
        estimate, squares = np.empty((len(points), targets.shape[1])), np.empty(len(points))
        sums = self._own_sums if targets is self._targets else self._sums(targets)
        for ranks in self._rank(points, len(self._totals) - 1, own):
            estimate[ranks.queries], squares[ranks.queries] = self._apply(
                ranks, self._totals, sums, targets, own
            )
        return estimate, squares

    def _leverages(self, own: Array) -> Array:
        alike = self._counts[self._homes[own]]
        return self._totals[np.minimum(alike, len(self._totals) - 1)] / alike

    def _medians(self, data: object, options: dict[str, Any]) -> Array:
        """Return the median of the neighbours' responses."""
        table, complete = self._sample.table(data)
        order, medians = np.argsort(self._targets[:, 0]), np.full(len(table), np.nan)
        members = sparse.csr_array(
            (np.ones(len(order)), (self._homes[order], np.arange(len(order))))
        )
        points = self._sample.points(table.take(complete))
        size = max(1, _VALUES_AT_ONCE // int(self._counts.max() * len(self._totals)))
        for ranks in self._rank(points, len(self._totals) - 1, None):
            matrix = ranks.matrix(ranks.weights(self._totals), len(self._counts))
            for part in slices(len(ranks.queries), size):
                by_value = (matrix[part] @ members).sorted_indices()
                halves = np.arange(by_value.shape[0]) + 0.5 + _MEDIAN_TIE * np.array([[-1], [1]])
                sides = by_value.indices[np.searchsorted(np.cumsum(by_value.data), halves)]
                rows = np.flatnonzero(complete)[ranks.queries[part]]
                medians[rows] = self._targets[order[sides], 0].mean(axis=0)
        return medians

    @cached_property
    def _own_sums(self) -> Array:
        return self._sums(self._targets)

    def _sums(self, targets: Array) -> Array:
        return np.column_stack([np.bincount(self._homes, column) for column in targets.T])

    def _apply(
        self, ranks: _Ranks, totals: Array, sums: Array, targets: Array, own: Array | None
    ) -> tuple[Array, Array]:
        with np.errstate(invalid="ignore"):
            weights = ranks.weights(totals) * (ranks.counts > 0)
        estimate = ranks.matrix(weights, len(sums)) @ sums
        if own is not None:
            rows = own[ranks.queries]
            at_home = (weights * (ranks.places == self._homes[rows, None])).sum(
                axis=1, keepdims=True
            )
            estimate -= at_home * targets[rows]
        return estimate, (ranks.counts * weights**2).sum(axis=1)

    def _rank(self, points: Array, k: int, own: Array | None) -> Iterator[_Ranks]:
        """Look one point further than k rows, and further still wherever that one ties."""
        points, waiting, count = (
            self._measured(points),
            np.arange(len(points)),
            k + 1 + (own is not None),
        )
        while len(waiting):
            count, unsettled = min(count, len(self._counts)), []
            for part in slices(len(waiting), max(1, _VALUES_AT_ONCE // count)):
                queries = waiting[part]
                distances, places = self._search.query(points[queries], count)
                counts = self._counts[places]
                if own is not None:
                    counts -= places == self._homes[own[queries], None]
                reached, is_new = np.cumsum(counts, axis=1), np.ones((len(places), count + 1), bool)
                is_new[:, 1:-1] = distances[:, 1:] > distances[:, :-1] * (1 + _TIE)
                first = np.maximum.accumulate((reached - counts) * is_new[:, :-1], axis=1)
                ends = np.where(is_new[:, 1:], reached, len(self._rows))
                last = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
                is_done = (first[:, -1] >= k) | (count == len(self._counts))
                if is_done.any():
                    yield _Ranks(
                        *(each[is_done] for each in (queries, places, counts, first, last))
                    )
                unsettled.append(queries[~is_done])
            waiting, count = np.concatenate(unsettled), _WIDENING * count

    def _measured(self, points: Array) -> Array:
        """Return the points in the coordinates that the search works in."""
        if self.metric == "jaccard" and (is_other := (points != 0) & (points != 1)).any():
            names = np.array(self._sample.names)[is_other.any(axis=0)].tolist()
            raise BayesfoundError(
                f"The Jaccard distance is between sets, and {listing(names)} holds values other "
                "than 0 and 1. Write a test such as I(x > 0), or use another metric."
            )
        return points if self._whitening is None else (points - self._points[:1]) @ self._whitening


def _totals(weights: dict[int, float]) -> Array:
    """Return the weight of the nearest 0, 1, 2, ... rows under a mixture of values of k."""
    ranks = np.arange(max(k for k, share in weights.items() if share) + 1)
    return np.sum([share * np.minimum(ranks / k, 1) for k, share in weights.items()], axis=0)


def _whitening(points: Array) -> Array:
    """Return W with WWᵀ the inverse covariance, within the directions in which the points vary."""
    centred = points - points.mean(axis=0, keepdims=True)
    sd = np.where(np.ptp(points, axis=0) > 0, centred.std(axis=0), np.inf)
    _, strengths, rotation = np.linalg.svd(np.linalg.qr(centred / sd[None], mode="r"), False)
    is_kept = strengths >= _LEAST_STRENGTH * strengths[0]
    return (rotation[is_kept] / sd[None]).T / np.maximum(strengths[None, is_kept], 1e-300)
