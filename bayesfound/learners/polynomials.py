"""Kernel-weighted polynomial fits, one for each query, in one batched kernel."""

import math
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import in_parallel, padded, slices, to_device

_TIE = 1e-11
# Each maps the squared distance in bandwidths to a weight.
KERNELS = {
    "gaussian": lambda squares: jnp.exp(-squares / 2),
    "epanechnikov": lambda squares: jnp.maximum(1 - squares, 0),
    "tricube": lambda squares: jnp.maximum(1 - squares * jnp.sqrt(squares), 0) ** 3,
    "nearest": lambda squares: 1.0 * (squares <= 1 + _TIE),
}
FAR = 5.0  # Gaussian bandwidths.
_QUERIES = 64
_TILE = 128
_QUERIES_PER_TASK = 8 * _QUERIES
_NEGLIGIBLE = 80.0  # A Gaussian weight is then e⁻⁴⁰ of the nearest row's.
_BOUNDED_REACH = 1.001  # Squared bandwidths: rounding must not hide a row on the edge.
_FEWEST_ROWS = 8 * _TILE
_SINGULAR = 1e-12  # An eigenvalue of a Gram matrix with a unit diagonal.


def coefficient_count(dimensions: int, degree: int) -> int:
    return math.comb(dimensions + degree, degree)


class LocalFits:
    """The rows are sorted by their first coordinate, so a query skips those out of its reach."""

    def __init__(self, points: Array, targets: Array, kernel: str, degree: int) -> None:
        order, self._kernel, self._degree = np.argsort(points[:, 0]), kernel, degree
        self._first, self._ranks = points[order, 0], np.argsort(order)
        # Few sizes, so that a new n seldom compiles.
        size = max(_FEWEST_ROWS, 4 ** math.ceil(math.log(len(points), 4)))
        self._tiles = to_device(
            tuple(padded(x[order], size).reshape(-1, _TILE, x.shape[1]) for x in (points, targets))
        )

    def __call__(
        self, queries: Array, widths: Array, nearest: Array, own: Array | None, with_errors: bool
    ) -> tuple[Array, Array, Array]:
        """Return the fitted values (queries, columns), ‖w‖², and the weight of a row at the query.

        `widths` has a bandwidth for each query and coordinate, and `nearest` the squared distance
        in bandwidths to the nearest row. `own` gives a row that each query leaves out.
        """
        shift = nearest * (self._kernel == "gaussian")  # Keeps the weights from underflowing.
        squares = shift + _NEGLIGIBLE if self._kernel == "gaussian" else _BOUNDED_REACH
        reach = widths[:, 0] * np.sqrt(squares)
        left_out = np.full(len(queries), -1) if own is None else self._ranks[own]
        packed, order = (
            np.column_stack([shift, left_out, queries, 1 / widths]),
            np.argsort(queries[:, 0]),
        )
        starts = np.searchsorted(self._first, queries[:, 0] - reach) // _TILE
        stops = -(-np.searchsorted(self._first, queries[:, 0] + reach, "right") // _TILE)
        form = self._kernel, self._degree, with_errors

        def task(part: slice) -> Array:
            batches = [order[part][batch] for batch in slices(part.stop - part.start, _QUERIES)]
            pending = [
                _moments(
                    *form,
                    padded(packed[rows], _QUERIES).T,
                    *self._tiles,
                    np.array([starts[rows].min(), stops[rows].max(), len(self._first)]),
                )
                for rows in batches
            ]
            sums = np.hstack([np.asarray(each) for each in pending])[:, : part.stop - part.start]
            is_far = shift[order[part]] >= FAR**2
            return _solve(sums.T, is_far, queries.shape[1], self._degree, with_errors)

        result = np.vstack(
            list(in_parallel(task, slices(len(order), _QUERIES_PER_TASK), "Smoothing"))
        )
        result = result[np.argsort(order)]
        return result[:, 2:], result[:, 0], result[:, 1]


def _monomials(dimensions: int, degree: int) -> list[tuple[int, ...]]:
    """List each as the coordinates that it multiplies, lowest degree first."""
    powers = (combinations_with_replacement(range(dimensions), d) for d in range(degree + 1))
    return [monomial for own in powers for monomial in own]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _moments(
    kernel: str,
    degree: int,
    with_errors: bool,
    queries: AnyArray,
    points: AnyArray,
    targets: AnyArray,
    span: AnyArray,
) -> AnyArray:
    """Sum w·m and, if asked, w²·m for the monomials m up to twice the degree; then w·m·y.

    Monomials are of the offsets from each query, which loses no digits. Shape (sums, queries).
    """
    shift, left_out = queries[:2, None]
    centres, inverse_widths = jnp.split(queries[2:, None], 2)
    dimensions = len(centres)

    def add_tile(tile: AnyArray, totals: Any) -> Any:
        offsets = [
            (points[tile, :, j, None] - centres[j]) * inverse_widths[j] for j in range(dimensions)
        ]
        rows = (tile * _TILE + jnp.arange(_TILE))[:, None]
        weights = KERNELS[kernel](sum(u**2 for u in offsets) - shift)
        weights = jnp.where((rows < span[2]) & (rows != left_out), weights, 0)
        weighted: dict[tuple[int, ...], AnyArray] = {(): weights}
        for monomial in _monomials(dimensions, 2 * degree)[1:]:
            weighted[monomial] = weighted[monomial[:-1]] * offsets[monomial[-1]]
        terms = [*weighted.values(), *(weights * each for each in weighted.values() if with_errors)]
        sums = [jnp.ones((1, _TILE)) @ each for each in terms]
        sums += [
            targets[tile].T @ weighted[monomial] for monomial in _monomials(dimensions, degree)
        ]
        return totals + jnp.concatenate(sums)

    count = (1 + with_errors) * coefficient_count(dimensions, 2 * degree)
    count += coefficient_count(dimensions, degree) * targets.shape[2]
    return jax.lax.fori_loop(span[0], span[1], add_tile, jnp.zeros((count, _QUERIES)))


def _solve(sums: Array, is_far: Array, dimensions: int, degree: int, with_errors: bool) -> Array:
    """Return rows (‖w‖², own weight, fitted values...), NaN where no row has any weight.

    Where the rows in reach cannot fix a polynomial's value at the query, its degree is lowered.
    Far from all rows it is 0, since a line through the nearest two could lead anywhere.
    """
    basis, listed = _monomials(dimensions, degree), _monomials(dimensions, 2 * degree)
    place = {monomial: i for i, monomial in enumerate(listed)}
    pairs = np.array([[place[tuple(sorted(a + b))] for b in basis] for a in basis])
    moments = sums[:, (1 + with_errors) * len(listed) :].reshape(len(sums), len(basis), -1)
    solution, waiting = np.full((len(sums), len(basis)), np.nan), np.flatnonzero(sums[:, 0] > 0)
    for size in (coefficient_count(dimensions, own) for own in range(degree, -1, -1)):
        gram = sums[waiting][:, pairs[:size, :size]]
        norms = np.sqrt(np.maximum(np.einsum("qii->qi", gram), 1e-200))
        values, vectors = np.linalg.eigh(gram / norms[:, :, None] / norms[:, None, :])
        is_null = values < _SINGULAR
        is_fixed = (is_null * vectors[:, 0] ** 2).sum(axis=1) < _SINGULAR
        is_fixed &= ~is_far[waiting] | (size == 1)
        along = vectors[:, 0] / np.where(is_null, np.inf, values)
        found = np.einsum("qij,qj->qi", vectors, along) / norms / norms[:, :1]
        solution[waiting[is_fixed]] = np.pad(found[is_fixed], [(0, 0), (0, len(basis) - size)])
        waiting = waiting[~is_fixed]
    squares = np.zeros(len(sums))
    if with_errors:
        squares = np.einsum("qi,qij,qj->q", solution, sums[:, len(listed) + pairs], solution)
    fitted = np.einsum("qi,qic->qc", solution, moments)
    return np.column_stack([np.abs(squares), solution[:, 0], fitted])
