"""K linear predictors as dense columns plus indexed group effects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise, product
from typing import Any

import jax
import numpy as np
from scipy import sparse

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.runtime import in_parallel, padded, slices
from bayesfound.linalg.arrowhead import Arrowhead, Covariance
from bayesfound.linalg.block_diagonal import BlockDiagonal

_CHUNK_VALUES = 2**16
_TASK_CHUNKS = 16
_FEWEST_ROWS, _FEWEST_GRAM_ROWS = 256, 512  # In a chunk.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Columns:
    """ηₖ = offset[k] + dense[k] @ (its run of the latent vector) + Σ values[k]·latent[places[k]].

    The runs follow each other from the start of the latent vector.
    """

    offset: AnyArray  # (rows, K)
    dense: tuple[AnyArray, ...]  # (rows, pₖ)
    places: tuple[AnyArray, ...]  # (rows, effectsₖ)
    values: tuple[AnyArray, ...]  # (rows, effectsₖ)

    @classmethod
    def joined(cls, parts: Iterable[Columns], rows: int) -> Columns:
        """Stack parts with this many rows in all, without holding them twice."""
        whole: Any = None
        start = 0
        for part in parts:
            if len(part) == rows:
                return part
            whole = whole or jax.tree.map(lambda x: np.empty((rows, x.shape[1]), x.dtype), part)
            for target, source in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
                target[start : start + len(part)] = source
            start += len(part)
        return whole

    def __len__(self) -> int:
        return len(self.offset)

    @cached_property
    def runs(self) -> list[slice]:
        ends = accumulate((part.shape[1] for part in self.dense), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def take(self, rows: slice | Array) -> Columns:
        return jax.tree.map(lambda array: array[rows], self)

    def with_effects(self, k: int, places: Array, values: Array) -> Columns:
        """Add some indexed columns to one predictor."""

        def widened(own: tuple[Array, ...], more: Array) -> tuple[Array, ...]:
            return *own[:k], np.hstack([own[k], more]), *own[k + 1 :]

        return replace(
            self, places=widened(self.places, places), values=widened(self.values, values)
        )

    def padded(self, rows: int) -> Columns:
        return jax.tree.map(lambda array: padded(array, rows), self)

    def times(self, latent: AnyArray) -> AnyArray:
        """Return the predictors less their offsets, shape (K, rows, ...), in NumPy or JAX."""
        parts, trailing = [], (1,) * (latent.ndim - 1)
        for run, dense, places, values in self._parts():
            total = dense @ latent[run]
            for j in range(places.shape[1]):
                total += values[:, j].reshape(-1, *trailing) * latent[places[:, j]]
            parts.append(total)
        return parts[0][None] if len(parts) == 1 else namespace(*parts).stack(parts)

    def predictors(self, latent: AnyArray) -> AnyArray:
        total = self.times(latent)
        total += self.offset.T.reshape(self.offset.T.shape + (1,) * (latent.ndim - 1))
        return total

    def effects(self, size: int) -> sparse.csr_array:
        """Return the group effects' part of the map from the latent vector to (K × rows)."""
        parts = [
            sparse.csr_array(
                (values.ravel(), places.ravel(), places.shape[1] * np.arange(len(self) + 1)),
                (len(self), size),
            )
            for places, values in zip(self.places, self.values, strict=True)
        ]
        return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")

    def pooled(self, pool: Any, size: int) -> tuple[Array, sparse.csr_array]:
        """Return (b, M) with `pool` @ ηₖ = b[k] + (M @ latent).reshape(K, sums)[k]."""
        dense = sparse.block_diag([sparse.csr_array(pool @ own) for own in self.dense], "csr")
        dense.resize(dense.shape[0], size)
        each = sparse.block_diag([pool] * len(self.dense), format="csr")
        return (pool @ self.offset).T, dense + each @ self.effects(size)

    def summed(self, pools: Sequence[Any], size: int) -> sparse.csr_array:
        """Return the map from the latent vector to Σₖ `pools`[k] @ ηₖ, less the offsets."""
        pairs = zip(pools, self.dense, strict=True)
        dense = sparse.csr_array(np.hstack([pool @ own for pool, own in pairs]))
        dense.resize(dense.shape[0], size)
        return dense + sparse.hstack(pools, format="csr") @ self.effects(size)

    def transposed_times(self, scores: Array, size: int) -> Array:
        """Map (K, rows) to a vector with one entry for each latent coordinate."""
        total = np.zeros(size)
        for (run, dense, places, values), score in zip(self._parts(), scores, strict=True):
            total[run] = score @ dense
            if places.size:
                total += np.bincount(places.ravel(), (values * score[:, None]).ravel(), size)
        return total

    def covariances(self, covariance: Covariance) -> Array:
        """Return each row's covariance of η, shape (K, K, rows), given the latent vector's."""
        width = covariance.shared.shape[1] + 1
        step = max(_FEWEST_ROWS, width, _CHUNK_VALUES // width)

        def task(rows: slice) -> Array:
            own, parts = self.take(rows), []
            for chunk in slices(len(own), step):
                roots = own.take(chunk).times(covariance.shared)
                parts.append(np.einsum("kij,lij->kli", roots, roots))
            total = np.concatenate(parts, axis=2)
            for (k, *left), (j, *right) in product(own._indexed(covariance.start), repeat=2):
                total[k, j] += left[1] * right[1] * covariance.within_tail(left[0], right[0])
            return total

        tasks = slices(len(self), _TASK_CHUNKS * step)
        return np.concatenate(list(in_parallel(task, tasks, None)), axis=2)

    def _indexed(self, start: int) -> list[tuple[int, Array, Array]]:
        """Return the predictor, places and values of each indexed column from `start` on."""
        return [
            (k, places[:, j], self.values[k][:, j])
            for k, places in enumerate(self.places)
            for j in np.flatnonzero(places[0] >= start)
        ]

    def gram(self, weights: Array, size: int, last: tuple[int, int]) -> Arrowhead:
        """Return ZᵀWZ for weights (K, K, rows). `last` is (q, G) of the block-diagonal part."""
        (effects, levels), width = last, self.runs[-1].stop
        head = size - effects * levels
        tall, blocks = np.zeros((size, head)), np.zeros((effects * levels, effects))
        tall[:width, :width] = self._dense_gram(weights)
        for left, right in product(range(len(self.dense)), repeat=2):
            places = self.places[left]
            if not places.size:
                continue
            weighted = self.values[left] * weights[left, right][:, None]
            starts = np.arange(0, places.size + 1, places.shape[1])
            indexed = sparse.csc_array(
                (weighted.ravel(), places.ravel(), starts), (size, len(self))
            )
            tall[width:, self.runs[right]] += (indexed @ self.dense[right])[width:]
            for other, values in zip(self.places[right].T, self.values[right].T, strict=True):
                products = weighted * values[:, None]
                if other[0] < head:
                    np.add.at(tall.ravel(), places * head + other[:, None], products)
                else:
                    own = places[0] >= head
                    cells = (places[:, own] - head) * effects + (other[0] - head) // levels
                    np.add.at(blocks.ravel(), cells, products[:, own])
        tall[:width, width:] = tall[width:head, :width].T
        by_level = blocks.reshape(effects, levels, effects).transpose(0, 2, 1)
        return Arrowhead(tall[:head], tall[head:].T.copy(), BlockDiagonal(by_level.copy()))

    def _dense_gram(self, weights: Array) -> Array:
        width = self.runs[-1].stop
        step = max(_FEWEST_GRAM_ROWS, 2 * width, _CHUNK_VALUES // max(width, 1))
        is_positive = (np.einsum("kki->ki", weights) >= 0).all(axis=1)

        def task(chunks: slice) -> Array:
            total = np.zeros((width, width))
            for start in range(chunks.start, chunks.stop, step):
                rows = slice(start, min(start + step, chunks.stop))
                for k, run in enumerate(self.runs):
                    for j in range(k + 1):
                        left, own = self.dense[k][rows], weights[k, j, rows, None]
                        if j == k and is_positive[k]:  # BLAS then computes only one triangle.
                            left = right = left * np.sqrt(own)
                        else:
                            right = self.dense[j][rows] * own
                        total[run, self.runs[j]] += left.T @ right
            return total

        lower = reduce(np.add, in_parallel(task, slices(len(self), _TASK_CHUNKS * step), None))
        is_whole = len(self.runs) == 1 and is_positive[0]
        return lower if is_whole else np.tril(lower) + np.tril(lower, -1).T

    def _parts(self) -> list[tuple[slice, AnyArray, AnyArray, AnyArray]]:
        return list(zip(self.runs, self.dense, self.places, self.values, strict=True))
