"""Finding each query's nearest points: in a k-d tree, or by blocks of a matrix product."""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
from scipy.spatial import KDTree, distance

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import CORES, in_parallel, slices

# With more dimensions a tree visits most of its leaves.
_TREE_DIMENSIONS = 8
_BLOCK_VALUES, _RANKED_VALUES = 2**21, 2**18
_GROUP = 16
_SPARE = 3
_LEAF_POINTS = 16
_THREADED_QUERIES = 300  # Fewer do not repay starting the threads.
_BLOCK_QUERIES = 16, 128  # The fewest and the most.
_FARTHEST = 1e15  # Its square is still finite in float32.
_TREE_RANKS, _POINTS_PER_TREE_RANK = 16, 100  # For further ranks, measuring every point is quicker.


class Search(Protocol):
    def query(self, queries: Array, count: int) -> tuple[Array, Array]:
        """Return distances and positions, each of shape (queries, count), nearest first."""


def euclidean_search(points: Array) -> Search:
    return _Tree(points) if points.shape[1] <= _TREE_DIMENSIONS else _Products(points)


class _Tree:
    def __init__(self, points: Array) -> None:
        self._tree = KDTree(points, leafsize=_LEAF_POINTS, balanced_tree=False)

    def query(self, queries: Array, count: int) -> tuple[Array, Array]:
        workers = CORES if len(queries) > _THREADED_QUERIES else 1
        found = self._tree.query(queries, count, workers=workers)
        return found[0].reshape(-1, count), found[1].reshape(-1, count)


class _Blocks(ABC):
    """A search that scores every point for a block of queries."""

    _points: Array

    def query(self, queries: Array, count: int) -> tuple[Array, Array]:
        widest = max(len(self._points), count * self._points.shape[1])
        blocks = slices(len(queries), int(np.clip(_BLOCK_VALUES // widest, *_BLOCK_QUERIES)))
        found = in_parallel(lambda rows: self._nearest(queries[rows], count), blocks, "Searching")
        distances, places = zip(*found, strict=True)
        return np.concatenate(distances), np.concatenate(places)

    @abstractmethod
    def _nearest(self, queries: Array, count: int) -> tuple[Array, Array]: ...


class _Products(_Blocks):
    """Shortlists by a matrix product in float32, and measures the shortlist exactly.

    Where that product's rounding error could hide a nearer point, all are measured exactly.
    """

    def __init__(self, points: Array) -> None:
        self._points, self._centre = (
            np.ascontiguousarray(points),
            points.mean(axis=0, keepdims=True),
        )
        self._unit = float(np.ptp(points, axis=0).max()) or 1.0
        self._factors = np.empty((points.shape[1] + 1, len(points)), np.float32)
        self._factors[:-1] = (2 / self._unit * (self._centre - points)).T
        self._factors[-1] = np.einsum("ij,ij->j", self._factors[:-1], self._factors[:-1]) / 4

    def _nearest(self, queries: Array, count: int) -> tuple[Array, Array]:
        centred = np.clip((queries - self._centre) / self._unit, -_FARTHEST, _FARTHEST)
        size = len(self._points)
        scores = (
            np.column_stack([centred, np.ones(len(queries))]).astype(np.float32) @ self._factors
        )
        listed = _smallest(scores, min(size, count + _SPARE))
        exact = np.linalg.norm(self._points[listed] - queries[:, None], axis=2)
        distances, places = _in_order(exact, listed, count)
        # A point within r of the query lies within ‖query‖ + r of the centre.
        norms, radii = np.linalg.norm(centred, axis=1), distances[:, -1] / self._unit
        error = len(self._factors) * np.finfo(np.float32).eps * (2 * norms + radii) ** 2
        unlisted = np.take_along_axis(scores, listed, 1).max(axis=1) + norms**2
        doubtful = (radii**2 + error > unlisted) & (listed.shape[1] < size)
        if doubtful.any():
            exact = distance.cdist(queries[doubtful], self._points)
            distances[doubtful], places[doubtful] = _least(exact, count)
        return distances, places


class JaccardSearch(_Blocks):
    """The distance between sets of ones is 1 − |both|/|either|, and 0 if both are empty."""

    def __init__(self, points: Array) -> None:
        self._points = points.astype(np.float32)  # Exact for counts, and twice as fast.
        self._sizes = self._points.sum(axis=1)

    def _nearest(self, queries: Array, count: int) -> tuple[Array, Array]:
        queries = queries.astype(np.float32)
        both = queries @ self._points.T
        either = queries.sum(axis=1, keepdims=True) + self._sizes[None]
        either -= both
        np.subtract(either, both, out=both)
        distances, places = _least(
            np.divide(both, np.maximum(either, 1, out=either), out=both), count
        )
        return distances.astype(float), places


def kth_nearest(tree: KDTree, queries: Array, rank: int) -> Array:
    """Return the position of each query's nearest point but `rank` − 1."""
    if rank < _TREE_RANKS + tree.n // _POINTS_PER_TREE_RANK:
        return tree.query(queries, [rank])[1][:, 0]

    def block(rows: slice) -> Array:
        squares = distance.cdist(queries[rows], tree.data, "sqeuclidean")
        return (squares == np.partition(squares, rank - 1)[:, rank - 1 : rank]).argmax(axis=1)

    blocks = slices(len(queries), max(1, _RANKED_VALUES // tree.n))
    return np.concatenate(list(in_parallel(block, blocks, None)))


def _least(distances: Array, count: int) -> tuple[Array, Array]:
    places = _smallest(distances, count)
    return _in_order(np.take_along_axis(distances, places, 1), places, count)


def _in_order(distances: Array, places: Array, count: int) -> tuple[Array, Array]:
    order = np.argsort(distances, axis=1)[:, :count]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(places, order, 1)


def _smallest(scores: Array, count: int) -> Array:
    """Return the places of each row's smallest scores.

    They lie in the groups with the smallest minima, and minima cost far less than a selection.
    """
    rows, size = scores.shape
    groups = size // _GROUP
    if groups <= 2 * count:
        return np.argpartition(scores, count - 1, axis=1)[:, :count]
    minima = scores[:, : groups * _GROUP].reshape(rows, _GROUP, groups).min(axis=1)
    members = _smallest(minima, count)[:, :, None] + groups * np.arange(_GROUP)[None, None]
    rest = np.tile(np.arange(groups * _GROUP, size), (rows, 1))
    places = np.hstack([members.reshape(rows, -1), rest])
    best = np.argpartition(np.take_along_axis(scores, places, 1), count - 1, axis=1)[:, :count]
    return np.take_along_axis(places, best, 1)
