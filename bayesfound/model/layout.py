"""The coordinates in which the prior is independent, and their map to the design's weights.

Everything here is found from the triangular factor R, with no further pass over the rows.
The *latent* vector holds the default-prior coordinates, the flat ones, the coefficients with a
prior of their own, and then each penalised block.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import linalg

from bayesfound.base.arrays import Array
from bayesfound.base.records import record
from bayesfound.linalg.aliasing import find_aliased
from bayesfound.linalg.triangular import invert, triangular_factor, with_fixed_signs
from bayesfound.model.design import INTERCEPT, Design
from bayesfound.model.factor_prior import correlate_steps
from bayesfound.priors.choices import PriorChoices
from bayesfound.priors.scalar import Prior
from bayesfound.terms.base import Block, Sparsity, Term

_CONSTANT_TOLERANCE = 1e-7  # Columns span the constant if they come this near it.
_CANCELLED, _RANK_TOLERANCE = 1e-12, 1e-14  # Of a block's size before any cancellation.


@record("layout/unpenalised", "label name vector prior step")
@dataclass(frozen=True, eq=False)
class Unpenalised:
    """One unpenalised column, ``columns @ vector``. A smooth's have no `name`."""

    label: str
    name: str | None
    vector: Array
    prior: Prior
    step: float = 0.0  # If not 0, its default prior is on the effect of this change in the column.


@record("layout/penalised", "label term latent lams gains weights rank is_orthogonal sparsity")
@dataclass(frozen=True, eq=False)
class Penalised:
    """A block of latent coordinates with prior precision Σⱼ `weights`[j]/τⱼ².

    τⱼ is the prior root mean square of the block's contribution under penalty j alone, or of a
    raw block's coefficients, and τⱼ = `gains`[j]·(φ/λⱼ)^`power`. A block with one even penalty is
    orthogonal over the data, largest first, and the data bear on its first `rank` coordinates only.
    """

    label: str
    term: str
    latent: slice
    lams: Mapping[str, float | None]
    gains: tuple[float, ...]
    weights: Array
    rank: int
    is_orthogonal: bool = False
    sparsity: Sparsity | None = None

    @property
    def power(self) -> float:
        return 0.5 if self.sparsity is None else 1.0


@record("layout", "unpenalised penalised embedding mixing shift order aliased unidentified")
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

    def entries(self, block: Penalised) -> slice:
        """Return a block's place in the vector in brackets."""
        lag = len(self.unpenalised) - len(self.order)
        return slice(block.latent.start + lag, block.latent.stop + lag)

    def rotation(self, term: str) -> Array:
        """Return the matrix that takes a raw block's latent coordinates to its weights."""
        block = next(each for each in self.penalised if each.term == term)
        return self.mixing[self.entries(block), block.latent]

    def column(self, coordinate: int) -> Unpenalised:
        return self.unpenalised[self.order[coordinate]]


def build_layout(
    design: Design,
    root: Array,
    centre: float,
    blocks: Sequence[tuple[Term, Block]],
    choices: PriorChoices,
    steps: Array,
) -> Layout:
    """Lay out the coefficients. `root`ᵀ`root` is the columns' matrix of weighted mean products.

    `steps` holds each design column's `Unpenalised.step`.
    """
    prior = choices.for_coefficient(INTERCEPT) if design.intercept else None
    # An intercept with a prior of its own is the predictor where the data's columns are zero, so
    # the other columns get their origin back. Otherwise it absorbs their means.
    absorbs = prior is not None and prior.kind in ("default", "flat")

    def embed(term: Term, block: Block) -> Array:
        embedded = np.zeros((design.width, block.transform.shape[1]))
        embedded[design.positions[term.label]] = block.transform
        embedded[0] = 0 if absorbs else design.origin @ embedded
        return embedded

    listed = [Unpenalised(INTERCEPT, INTERCEPT, np.eye(1, design.width)[0], prior)] if prior else []
    # The smooths' come last, so that `s(x) + x` keeps its slope.
    for term, block in sorted(blocks, key=lambda pair: not pair[0].coef_names):
        if block.is_free:
            own_steps = steps[design.positions[term.label]]
            listed += _unpenalised_columns(term, block, embed(term, block), choices, own_steps)
    magnitudes = np.linalg.norm(root, axis=0) + np.abs(design.origin)
    columns, aliased, unidentified = _drop_aliased(root, magnitudes, listed)
    shrunken = [(t, b) for t, b in blocks if b.active]
    embedding = np.hstack([_vectors(columns, design.width), *(embed(*pair) for pair in shrunken)])

    moments = root @ embedding
    order, mixing, shift = _independent_coordinates(moments, columns, absorbs)
    if steps.any():
        crossings = [crossing for _, block in blocks for crossing in block.crossings]
        default = [(columns[i], i, slot) for slot, i in enumerate(order) if i or not prior]
        default = [entry for entry in default if entry[0].prior.kind == "default"]
        correlate_steps(
            mixing,
            moments[design.intercept :],  # Without R's first row, the columns are centred.
            crossings,
            {column.name: (i, slot) for column, i, slot in default if column.step and column.name},
            {column.name or i: slot for column, i, slot in default if not column.step},
        )
    if prior is None or prior.kind != "given":
        # The mean of the predictor, less `centre`, becomes a coordinate. Without an intercept the
        # default-prior columns take its place as far as they can, so that `0 + f` is centred too.
        is_default = [columns[i].prior.kind == "default" for i in order]
        owners = [order.index(0)] if absorbs else np.flatnonzero(is_default)
        constant = mixing[:, owners] @ _fit_constant(moments @ mixing[:, owners])[0]
        means = moments[0] @ mixing
        means[owners] = 0
        is_raw = [b.is_raw for _, b in shrunken for _ in range(b.transform.shape[1])]
        means[len(order) :][np.array(is_raw, bool)] = 0
        mixing -= np.outer(constant, means)
        shift += constant * (centre - moments[0] @ shift)

    free = len(columns)
    has_level = design.intercept or _fit_constant(moments[:, :free])[1]
    penalised, row, start = [], free, len(order)
    for term, block in shrunken:
        count = block.transform.shape[1]
        rows, latent = slice(row, row + count), slice(start, start + count)
        effective = moments[:, rows] + moments[:, :free] @ mixing[:free, latent]
        gross = float(np.linalg.norm(np.linalg.norm(root, axis=0) @ np.abs(embedding[:, rows])))
        laid_out, change = _penalised(term, block, latent, effective, gross, has_level)
        # A raw block's own columns stay as they are, for the design matrix to show.
        changed = (
            [mixing[rows, latent]] if block.is_raw else [embedding[:, rows], mixing[:free, latent]]
        )
        for matrix in changed:
            matrix[:] = np.dot(matrix, change)
        penalised.append(laid_out)
        row, start = rows.stop, latent.stop
    return Layout(
        tuple(columns), tuple(penalised), embedding, mixing, shift, order, aliased, unidentified
    )


def _unpenalised_columns(
    term: Term, block: Block, embedded: Array, choices: PriorChoices, steps: Array
) -> Iterator[Unpenalised]:
    for i, vector in enumerate(embedded.T):
        name = term.coef_names[i] if term.coef_names else None
        prior = choices.for_coefficient(name, term.label) if name else choices.for_basis()
        yield Unpenalised(block.label, name, vector, prior, steps[i] if name else 0.0)


def _vectors(columns: Sequence[Unpenalised], width: int) -> Array:
    return np.reshape([column.vector for column in columns], (-1, width)).T


def _drop_aliased(
    root: Array, magnitudes: Array, columns: list[Unpenalised]
) -> tuple[list[Unpenalised], tuple[str, ...], Array]:
    """A fixed coefficient is an offset, and one with the user's own prior is identified by it."""
    tested = [column for column in columns if column.prior.kind != "fixed"]
    vectors = _vectors(tested, len(magnitudes))
    mask, vanishing = find_aliased(root @ vectors, magnitudes @ np.abs(vectors))
    spanned = [column for column, is_aliased in zip(tested, mask, strict=True) if is_aliased]
    dropped = {column for column in spanned if column.prior.kind != "given"}
    named = [column in dropped and column.name is not None for column in spanned]
    names = tuple(column.name for column in spanned if column in dropped and column.name)
    return [c for c in columns if c not in dropped], names, vectors @ vanishing[:, named]


def _independent_coordinates(
    moments: Array, columns: list[Unpenalised], absorbs: bool
) -> tuple[tuple[int, ...], Array, Array]:
    """Orthonormalise the flat columns, and what the default-prior ones add to all the others.

    A default-prior coefficient so has the same prior whichever of the others have their own.
    """
    default, flat, given, fixed = (
        [i for i, column in enumerate(columns) if column.prior.kind == kind]
        for kind in ("default", "flat", "given", "fixed")
    )
    order, total = (*default, *flat, *given), moments.shape[1]
    mixing = np.eye(total)[:, [*order, *range(len(columns), total)]]
    shift = np.zeros(total)
    shift[fixed] = [columns[i].prior.value for i in fixed]
    if absorbs:  # R's first row is the constant's, so leaving it out centres the columns.
        moments, default, flat = moments[1:], [i for i in default if i], [i for i in flat if i]

    slots = {i: slot for slot, i in enumerate(order)}
    stepped, default = ([i for i in default if bool(columns[i].step) == side] for side in (1, 0))
    for i in stepped:
        mixing[i, slots[i]] = 1 / columns[i].step
    others = stepped + given + fixed if default else []
    if others:
        candidates = moments[:, flat + default + others]
        spanned = find_aliased(candidates, np.zeros(candidates.shape[1]))[0][-len(others) :]
        others = [i for i, is_spanned in zip(others, spanned, strict=True) if not is_spanned]
    inverse = invert(triangular_factor(moments[:, flat + others + default]))
    to_flat, to_default = [slots[i] for i in flat], [slots[i] for i in default]
    last = len(flat) + len(others)
    mixing[np.ix_(flat, to_flat)] = inverse[: len(flat), : len(flat)]
    mixing[np.ix_(default, to_default)] = inverse[last:, last:]
    # Flat coordinates can take up their overlap with the default ones, which helps NUTS.
    if flat and default:
        overlap = (moments @ mixing[:, to_flat]).T @ (moments @ mixing[:, to_default])
        mixing[:, to_default] -= mixing[:, to_flat] @ overlap
    return order, mixing, shift


def _fit_constant(columns: Array) -> tuple[Array, bool]:
    """Return the combination of these moment columns nearest to 1, and whether it is 1."""
    constant, norms = np.eye(1, len(columns))[0], np.linalg.norm(columns, axis=0) + 1e-300
    weights = np.linalg.lstsq(columns / norms, constant)[0] / norms
    return weights, bool(np.linalg.norm(columns @ weights - constant) < _CONSTANT_TOLERANCE)


def _penalised(
    term: Term, block: Block, latent: slice, columns: Array, gross: float, has_level: bool
) -> tuple[Penalised, Array | float]:
    """Return the block's layout, and the matrix or number that takes its columns to the latent's.

    A size leaves out the mean if the model has another term for that. `gross` is the size before
    any cancellation, and stands in for a block of which the data show nothing.
    """
    count, lams = columns.shape[1], {penalty.label: penalty.lam for penalty in block.active}
    squares = np.square(columns[int(has_level) :]).sum(axis=0)
    size = float(np.sqrt(squares.sum()))
    if size <= _CANCELLED * gross:
        size = gross or 1.0
        squares[:] = size**2 / count
    described = partial(Penalised, block.label, term.label, latent, lams)

    if sparsity := block.sparsity:
        size /= sparsity.unit(count)
        gain = 2 * size * (sparsity.slope or np.nan)
        return described((gain,), np.ones((1, count)), count, sparsity=sparsity), 1 / size
    if np.ndim(block.active[0].weights):
        weights = np.array([penalty.weights for penalty in block.active])
        sizes = np.sqrt(1 / np.where(weights > 0, weights, np.inf) @ squares)
        sizes = np.ones_like(sizes) if block.is_raw else sizes
        return described(tuple(sizes), weights * sizes[:, None] ** 2, count), 1.0
    size, (rotation, rank) = 1.0 if block.is_raw else size, _principal_axes(columns, gross)
    return described((size,), np.ones((1, count)), rank, is_orthogonal=True), rotation / size


def _principal_axes(columns: Array, gross: float) -> tuple[Array, int]:
    """Return the rotation that makes the columns orthogonal, largest first, and their rank."""
    _, strengths, rotation = linalg.svd(columns, full_matrices=False, check_finite=False)
    return with_fixed_signs(rotation).T, int(
        (strengths > _RANK_TOLERANCE * max(gross, strengths[0])).sum()
    )


def rotated_again(layout: Layout, root: Array, terms: Collection[str]) -> Layout:
    """Make these terms' raw blocks orthogonal again, after their columns have changed."""
    mixing, penalised = layout.mixing.copy(), list(layout.penalised)
    for i, block in enumerate(penalised):
        if block.term in terms:
            rows = layout.entries(block)
            mixing[rows, block.latent], rank = _principal_axes(root @ layout.embedding[:, rows], 0)
            penalised[i] = replace(block, rank=rank)
    return replace(layout, mixing=mixing, penalised=tuple(penalised))
