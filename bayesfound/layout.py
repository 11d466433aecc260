"""The coordinates in which the prior is independent, and their map to the design's weights.

Everything here is found from the triangular factor R, with no further pass over the rows.
The *latent* vector holds the default-prior coordinates, the flat ones, the coefficients with a
prior of their own, and then each penalised block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from bayesfound.arrays import Array
from bayesfound.design import INTERCEPT, Design
from bayesfound.numerics.aliasing import find_aliased
from bayesfound.numerics.triangular import invert, triangular_factor
from bayesfound.priors import Prior, PriorChoices
from bayesfound.terms.base import Block, Term


@dataclass(frozen=True, eq=False)
class Unpenalised:
    """One unpenalised column, ``columns @ vector``. A smooth's have no `name`."""

    label: str
    name: str | None
    vector: Array
    prior: Prior


@dataclass(frozen=True, eq=False)
class Penalised:
    """A block of latent coordinates that are N(0, τ²) and orthogonal over the data, largest first.

    τ is the prior root mean square of the block's contribution, and λ = (σ·`size`/τ)².
    """

    label: str
    term: str
    latent: slice
    size: float
    lam: float | None


@dataclass(frozen=True, eq=False)
class Layout:
    """The design's weights are ``embedding @ (shift + mixing @ latent)``.

    The vector in brackets has one entry for each of `unpenalised`, then the penalised blocks'.
    """

    unpenalised: tuple[Unpenalised, ...]
    penalised: tuple[Penalised, ...]
    embedding: Array
    mixing: Array
    shift: Array
    order: tuple[int, ...]  # Which of `unpenalised` each leading latent coordinate stands for.
    aliased: tuple[str, ...]
    unidentified: Array  # (width, aliased): weights that change no training row's predictor.

    @cached_property
    def to_weights(self) -> Array:
        return self.embedding @ self.mixing

    @cached_property
    def base_weights(self) -> Array:
        return self.embedding @ self.shift

    @property
    def size(self) -> int:
        return self.mixing.shape[1]

    @cached_property
    def labels(self) -> list[str]:
        """The term or curve of each latent coordinate."""
        labels = [self.unpenalised[i].label for i in self.order]
        for block in self.penalised:
            labels += [block.label] * (block.latent.stop - block.latent.start)
        return labels

    def coordinates(self, kind: str) -> list[int]:
        """Return the latent coordinates of the unpenalised columns with this kind of prior."""
        return [j for j, i in enumerate(self.order) if self.unpenalised[i].prior.kind == kind]

    def column(self, coordinate: int) -> Unpenalised:
        return self.unpenalised[self.order[coordinate]]


def build_layout(
    design: Design,
    root: Array,
    centre: float,
    blocks: Sequence[tuple[Term, Block]],
    choices: PriorChoices,
) -> Layout:
    """Lay out the coefficients. `root`ᵀ`root` is the columns' matrix of weighted mean products."""
    columns, aliased, unidentified = _drop_aliased(
        design, root, _unpenalised_columns(design, blocks, choices)
    )
    shrunken = [
        (term, block, _embed(design, term, block.transform))
        for term, block in blocks
        if block.has_penalty and block.lam not in (0, math.inf)
    ]
    vectors = np.reshape([column.vector for column in columns], (-1, design.width)).T
    embedding = np.hstack([vectors, *(embedded for *_, embedded in shrunken)])
    moments = root @ embedding
    order, mixing, shift = _independent_coordinates(design, moments, columns)
    _tie_intercept(design, moments, centre, columns, order, embedding, mixing, shift)

    penalised, row, start = [], len(columns), len(order)
    for term, block, embedded in shrunken:
        count = embedded.shape[1]
        rows, latent = slice(row, row + count), slice(start, start + count)
        effective = moments[:, rows] + moments[:, : len(columns)] @ mixing[: len(columns), latent]
        _, strengths, rotation = linalg.svd(effective, full_matrices=False, check_finite=False)
        size = float(np.linalg.norm(strengths)) or 1.0
        embedding[:, rows] = embedded @ rotation.T / size
        mixing[: len(columns), latent] = mixing[: len(columns), latent] @ rotation.T / size
        penalised.append(Penalised(block.label, term.label, latent, size, block.lam))
        row, start = rows.stop, latent.stop
    return Layout(
        tuple(columns), tuple(penalised), embedding, mixing, shift, order, aliased, unidentified
    )


def _embed(design: Design, term: Term, transform: Array) -> Array:
    embedded = np.zeros((design.width, transform.shape[1]))
    embedded[design.positions[term.label]] = transform
    return embedded


def _unpenalised_columns(
    design: Design, blocks: Sequence[tuple[Term, Block]], choices: PriorChoices
) -> list[Unpenalised]:
    """List them in formula order, with the smooths' last so that `s(x) + x` keeps its slope."""
    columns = []
    if design.intercept:
        prior = choices.for_coefficient(INTERCEPT)
        columns.append(Unpenalised(INTERCEPT, INTERCEPT, np.eye(1, design.width)[0], prior))
    for term, block in sorted(blocks, key=lambda pair: not pair[0].names):
        if block.has_penalty and block.lam != 0:
            continue
        for i, vector in enumerate(_embed(design, term, block.transform).T):
            name = term.names[i] if term.names else None
            prior = choices.for_coefficient(name, term.label) if name else choices.for_basis()
            columns.append(Unpenalised(block.label, name, vector, prior))
    return columns


def _drop_aliased(
    design: Design, root: Array, columns: list[Unpenalised]
) -> tuple[list[Unpenalised], tuple[str, ...], Array]:
    # A fixed coefficient is an offset, which aliases nothing.
    tested = [c for c in columns if c.prior.kind != "fixed" or c.name == INTERCEPT]
    if not tested:
        return columns, (), np.zeros((design.width, 0))
    vectors = np.column_stack([column.vector for column in tested])
    magnitudes = (np.linalg.norm(root, axis=0) + np.abs(design.origin)) @ np.abs(vectors)
    mask, vanishing = find_aliased(root @ vectors, magnitudes)
    dropped = [column for column, is_aliased in zip(tested, mask, strict=True) if is_aliased]
    named = [column.name is not None for column in dropped]
    kept = [column for column in columns if column not in dropped]
    return kept, tuple(c.name for c in dropped if c.name), vectors @ vanishing[:, named]


def _independent_coordinates(
    design: Design, moments: Array, columns: list[Unpenalised]
) -> tuple[tuple[int, ...], Array, Array]:
    """Orthonormalise the default-prior columns, and the flat ones; leave the rest as they are."""
    by_kind = {
        kind: [i for i, column in enumerate(columns) if column.prior.kind == kind]
        for kind in ("default", "flat", "given", "fixed")
    }
    order = (*by_kind["default"], *by_kind["flat"], *by_kind["given"])
    total = moments.shape[1]
    mixing = np.eye(total)[:, [*order, *range(len(columns), total)]]
    for kind in ("default", "flat"):
        slopes = [i for i in by_kind[kind] if columns[i].name != INTERCEPT]
        if slopes:
            # R's first row is the constant's, so leaving it out centres the columns.
            factor = triangular_factor(moments[int(design.intercept) :, slopes])
            mixing[np.ix_(slopes, [order.index(i) for i in slopes])] = invert(factor)
    shift = np.zeros(total)
    shift[by_kind["fixed"]] = [columns[i].prior.value for i in by_kind["fixed"]]
    return order, mixing, shift


def _tie_intercept(
    design: Design,
    moments: Array,
    centre: float,
    columns: list[Unpenalised],
    order: tuple[int, ...],
    embedding: Array,
    mixing: Array,
    shift: Array,
) -> None:
    """Say what the constant's weight is, by updating `mixing` and `shift` in place.

    An intercept with a prior of its own is the predictor where every column is zero. Otherwise
    its coordinate is the predictor's mean less `centre`. Without an intercept, the default-prior
    columns take its place as far as they span a constant, so that `0 + f` is centred too.
    """
    if design.intercept and columns[0].prior.kind in ("given", "fixed"):
        at_origin = design.origin @ embedding
        mixing[0] += at_origin @ mixing
        shift[0] += at_origin @ shift
        return
    means = moments[0]
    if design.intercept:
        owners, constant = [order.index(0)], np.eye(1, len(shift))[0]
    else:
        owners = [j for j, i in enumerate(order) if columns[i].prior.kind == "default"]
        constant = mixing[:, owners] @ (means @ mixing[:, owners])
    others_means = means @ mixing
    others_means[owners] = 0
    mixing -= np.outer(constant, others_means)
    shift += constant * (centre - means @ shift)
