"""Cubic splines, each held as its values and second derivatives at the knots."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from bayesfound.base.arrays import Array
from bayesfound.base.records import record
from bayesfound.linalg.triangular import invert

_FEW_KNOTS = 64  # Comparing with all of them is then faster than a search, which branches.


@record("basis/spline", "knots values curvatures levels")
@dataclass(frozen=True, eq=False)
class SplineBasis:
    """A set of cubic splines on shared knots, continued as straight lines beyond the ends.

    `knots` has shape (k,); `values` and `curvatures` have shape (k, m). With `levels`, each
    level of a factor gets its own copy of the m columns.
    """

    knots: Array
    values: Array
    curvatures: Array
    levels: int = 0

    def __call__(self, inputs: Array) -> Array:
        """Evaluate at rows (x, by), where `by` is a multiplier or a level's number."""
        x, by = inputs.T
        if not self.levels:
            return self.at(x, by)
        columns = np.zeros((len(x), self.levels, self.values.shape[1]))
        columns[np.arange(len(x)), by.astype(int)] = self.at(x)
        return columns.reshape(len(x), -1)

    def at(self, x: Array, multipliers: Array | float = 1.0) -> Array:
        """Weigh the values and the second derivatives at the knots on each side of x."""
        if len(self.knots) <= _FEW_KNOTS:
            left = np.less.outer(self.knots[1:-1], x).sum(axis=0, dtype=np.uint8).astype(int)
        else:
            left = np.searchsorted(self.knots[1:-1], x)
        width = self._widths[left]
        b = (x - self.knots[left]) / width
        t = np.clip(b, 0, 1)
        s, beyond, bend = 1 - t, b - t, multipliers * width * width / 6
        weights = np.empty((len(x), 4))
        weights[:, 0], weights[:, 2] = multipliers * (1 - b), multipliers * b
        weights[:, 1] = bend * (s * s * (s - 3 * beyond) - s + beyond)
        weights[:, 3] = bend * (t * t * (t + 3 * beyond) - t - beyond)
        places = self._places.take(left, axis=0).ravel()
        layout = weights.ravel(), places, np.arange(0, weights.size + 1, 4, dtype=np.int32)
        return sparse.csr_array(layout, (len(x), len(self._interleaved))) @ self._interleaved

    @cached_property
    def _widths(self) -> Array:
        return np.diff(self.knots)

    @cached_property
    def _places(self) -> Array:
        """The four rows of `_interleaved` for each interval."""
        return np.add.outer(2 * np.arange(len(self.knots)), np.arange(4), dtype=np.int32)

    @cached_property
    def _interleaved(self) -> Array:
        return np.stack([self.values, self.curvatures], axis=1).reshape(2 * len(self.knots), -1)


def roughness_basis(
    knots: Array, cyclic: bool, weights: Array | None = None
) -> tuple[Array, Array]:
    """Return splines fᵢ that vanish at both end knots, with ∫ w·fᵢ''fⱼ'' = δᵢⱼ.

    `weights` has w for each interval of a spline that is not cyclic; by default it is 1.

    They are built by integrating their second derivatives twice. The penalty on a spline's
    values has a condition number near h⁻³, which close knots make unusable; this has none.
    Both results have shape (k, k − 2).
    """
    widths = np.diff(knots)
    free, gram, _ = _curvature_equations(widths if weights is None else weights * widths, cyclic)
    orthonormal = invert(linalg.cholesky(gram))
    if cyclic:  # The slope must return to where it began: ∫ f'' = 0.
        orthonormal = orthonormal @ linalg.null_space(gram.sum(axis=0)[None] @ orthonormal)
    curvatures = _at_all_knots(orthonormal, free, len(knots), cyclic)
    h, start, end = widths[:, None], curvatures[:-1], curvatures[1:]
    gains = h * (start + end) / 2
    rises = h * (np.cumsum(gains, axis=0) - gains) + h**2 * (2 * start + end) / 6
    values = np.vstack([np.zeros(rises.shape[1]), np.cumsum(rises, axis=0)])
    return values - np.outer((knots - knots[0]) / np.ptp(knots), values[-1]), curvatures


def cardinal_basis(knots: Array, cyclic: bool) -> tuple[Array, Array]:
    """Return the splines that are 1 at one inner knot and 0 at every other knot.

    They span what `roughness_basis` does, and are the well-conditioned choice with no penalty.
    """
    widths = np.diff(knots)
    free, gram, previous = _curvature_equations(widths, cyclic)
    values = np.eye(len(knots))[:, 1:-1]
    slopes = np.diff(values, axis=0) / widths[:, None]
    curvatures = linalg.cho_solve(linalg.cho_factor(gram), slopes[free] - slopes[previous])
    return values, _at_all_knots(curvatures, free, len(knots), cyclic)


def _curvature_equations(widths: Array, cyclic: bool) -> tuple[Array, Array, Array]:
    """Return the knots whose f'' is free, B with ∫f''² = γᵀBγ, and the interval before each."""
    intervals = np.arange(len(widths))
    following = (intervals + 1) % len(widths)
    gram = np.diag((widths + np.roll(widths, 1)) / 3)
    gram[intervals, following] += widths / 6
    gram[following, intervals] += widths / 6
    first = 0 if cyclic else 1
    return intervals[first:], gram[first:, first:], intervals[first:] - 1


def _at_all_knots(rows: Array, free: Array, knots: int, cyclic: bool) -> Array:
    full = np.zeros((knots, rows.shape[1]))
    full[free] = rows
    if cyclic:
        full[-1] = full[0]
    return full
