"""A small block for each of many levels, and its factor, in NumPy or JAX.

The q·G coordinates are q effects for each of G levels, effect by effect. All the levels are
worked on at once, with plain arithmetic.
"""

from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record


class BlockDiagonal(NamedTuple):
    blocks: AnyArray  # (..., q, q, G)

    def times(self, x: AnyArray) -> AnyArray:
        return _by_level(self.blocks, x)

    def diagonal(self) -> Array:
        return np.einsum("iig->ig", self.blocks).ravel()

    def at(self, rows: Array, columns: Array) -> Array:
        (i, level), (j, other) = (np.divmod(x, self.blocks.shape[-1]) for x in (rows, columns))
        return self.blocks[i, j, level] * (level == other)

    def plus_diagonal(self, diagonal: AnyArray) -> BlockDiagonal:
        effects, _, levels = self.blocks.shape[-3:]
        by_effect = diagonal.reshape(*diagonal.shape[:-1], 1, effects, levels)
        return BlockDiagonal(self.blocks + np.eye(effects)[:, :, None] * by_effect)

    def plus(self, other: BlockDiagonal) -> BlockDiagonal:
        return BlockDiagonal(self.blocks + other.blocks)

    def factor(self) -> BlockFactor:
        blocks, xp = self.blocks, namespace(self.blocks)
        remaining, rows, total = np.eye(blocks.shape[-2])[:, :, None], [], 0.0
        for _ in range(len(remaining)):
            pivot = blocks[..., :1, :1, :]
            rows.append(remaining[..., :1, :, :] / xp.sqrt(pivot))
            total = total + xp.log(pivot).sum(axis=(-3, -2, -1))
            multipliers = blocks[..., 1:, :1, :] / pivot
            remaining = remaining[..., 1:, :, :] - multipliers * remaining[..., :1, :, :]
            blocks = blocks[..., 1:, 1:, :] - multipliers * blocks[..., :1, 1:, :]
        return BlockFactor(xp.concatenate(rows, axis=-3), total)


@record("factor/blocks", "inverse log_determinant")
class BlockFactor(NamedTuple):
    inverse: AnyArray  # (..., q, q, G) the inverses of the blocks' Cholesky factors
    log_determinant: AnyArray

    def forward(self, x: AnyArray) -> AnyArray:
        return _by_level(self.inverse, x)

    def backward(self, z: AnyArray) -> AnyArray:
        return _by_level(self.inverse.swapaxes(-3, -2), z)

    def selected_inverse(self) -> BlockDiagonal:
        return BlockDiagonal(np.einsum("kig,kjg->ijg", self.inverse, self.inverse))


def _by_level(blocks: AnyArray, x: AnyArray) -> AnyArray:
    effects, _, levels = blocks.shape[-3:]
    parts = x.reshape(*x.shape[:-1], 1, effects, levels)
    blocks = blocks.reshape((1,) * (parts.ndim - blocks.ndim) + blocks.shape)
    total = blocks[..., 0, :] * parts[..., 0, :]
    for j in range(1, effects):
        total = total + blocks[..., j, :] * parts[..., j, :]
    return total.reshape(*total.shape[:-2], effects * levels)
