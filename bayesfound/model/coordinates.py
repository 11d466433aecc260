"""The latent vector: each predictor's own coordinates in turn, and then the indexed effects.

Those of the largest factor come last, where they are the tail of every matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg

from bayesfound.base.arrays import Array
from bayesfound.model.design import INTERCEPT
from bayesfound.model.layout import Layout, Unpenalised
from bayesfound.model.predictor import Predictor
from bayesfound.model.runs import IndexedRun, PenalisedRun
from bayesfound.priors.scalar import DEFAULT_WIDTH

type Part = tuple[Predictor, Layout, slice]


@dataclass(frozen=True, eq=False)
class Coordinates:
    parts: Sequence[Part]
    penalised: Sequence[PenalisedRun]
    indexed: Sequence[IndexedRun]

    @cached_property
    def width(self) -> int:
        """The number of latent coordinates before the indexed effects."""
        return self.parts[-1][2].stop

    @cached_property
    def size(self) -> int:
        return max([self.width, *(term.latent.stop for term in self.indexed)])

    @cached_property
    def tail(self) -> tuple[int, int]:
        """The effects and levels of the largest factor."""
        if not self.indexed:
            return 1, 0
        final = max(self.indexed, key=lambda each: each.latent.start)
        alike = (each for each in self.indexed if each.term.factor == final.term.factor)
        return sum(each.prior.shape[0] for each in alike), final.prior.shape[1]

    @cached_property
    def dense_size(self) -> int:
        """The side of the largest matrix that is factorised whole."""
        return self.size - math.prod(self.tail)

    @cached_property
    def sparse_coordinates(self) -> list[int]:
        """The latent coordinates that have a local scale."""
        return [
            j for block in self.penalised if block.sparsity for j in range(self.size)[block.latent]
        ]

    @cached_property
    def unpenalised(self) -> dict[int, Unpenalised]:
        """The columns that have no penalty, by latent coordinate, under their model-wide names."""
        return {
            j: replace(c, label=predictor.named(c.label), name=c.name and predictor.named(c.name))
            for predictor, layout, run in self.parts
            for j, c in enumerate(map(layout.column, range(len(layout.order))), run.start)
        }

    def with_prior(self, kind: str) -> list[int]:
        return [j for j, column in self.unpenalised.items() if column.prior.kind == kind]

    @cached_property
    def labels(self) -> Array:
        """The term or curve of each latent coordinate."""
        labels = np.empty(self.size, object)
        for predictor, layout, run in self.parts:
            labels[run] = [predictor.named(label) for label in layout.labels]
        for term in self.indexed:
            labels[term.latent] = term.label
        return labels

    @cached_property
    def edf_labels(self) -> list[str]:
        """Every term or curve, predictor by predictor."""
        return [
            predictor.named(label)
            for predictor, _, _ in self.parts
            for label in dict.fromkeys(
                [INTERCEPT] * predictor.design.intercept
                + [block.label for _, block in predictor.blocks]
                + [group.label for group in predictor.design.indexed]
            )
        ]

    @cached_property
    def spreads(self) -> Array:
        """The unit of each latent coordinate's predictor."""
        spreads = np.empty(self.size)
        for predictor, _, run in self.parts:
            spreads[run] = predictor.spread
        for term in self.indexed:
            spreads[term.latent] = self.parts[term.predictor][0].spread
        return spreads

    @cached_property
    def default_sd(self) -> Array:
        """The prior sd of each coordinate that has the default prior with its usual width."""
        sd, chosen = np.full(self.size, np.inf), self.with_prior("default")
        sd[chosen] = DEFAULT_WIDTH * self.spreads[chosen]
        for block in self.penalised:
            sd[block.latent] = np.inf
        return sd


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The linear and shrunken coefficients, in the data's units.

    An intercept that is part of a family's baseline is `hidden`: 1 if so, and else 0.
    """

    parts: Sequence[Part]
    hidden: int = 0

    @cached_property
    def names(self) -> pd.Index:
        names = [each.named(name) for each, _, _ in self.parts for name in each.coef_names]
        return pd.Index(names[self.hidden :], dtype="str")

    @cached_property
    def _whole_map(self) -> tuple[Array, Array]:
        bases, matrices = zip(*(p.coef_map(layout) for p, layout, _ in self.parts), strict=True)
        return np.concatenate(bases), linalg.block_diag(*matrices)

    @cached_property
    def affine_map(self) -> tuple[Array, Array]:
        """Return (b, M) with coef = b + M·latent[:width], in the data's units."""
        base, matrix = self._whole_map
        return base[self.hidden :], matrix[self.hidden :]

    @cached_property
    def intercept_map(self) -> tuple[Array, Array]:
        """The same for the `hidden` intercept."""
        base, matrix = self._whole_map
        return base[: self.hidden], matrix[: self.hidden]

    def intercept(self, latent: Array) -> Array:
        base, matrix = self.intercept_map
        return (base + latent[..., : matrix.shape[1]] @ matrix.T).sum(axis=-1)

    def __call__(self, latent: Array) -> Array:
        base, matrix = self.affine_map
        return base + latent[..., : matrix.shape[1]] @ matrix.T
