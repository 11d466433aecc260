"""Cubic splines, each held as its values and second derivatives at the knots."""

from dataclasses import dataclass, field

import jax
import numpy as np
from scipy import linalg

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import storable
from bayesfound.linalg.triangular import invert


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SplineBasis:
    """A set of cubic splines on shared knots, continued as straight lines beyond the ends.

    `knots` has shape (k,); `values` and `curvatures` have shape (k, m). With `levels`, each
    level of a factor gets its own copy of the m columns.
    """

    knots: Array
    values: Array
    curvatures: Array
    levels: int = field(default=0, metadata={"static": True})

    def __call__(self, inputs: AnyArray) -> AnyArray:
        """Evaluate at rows (x, by), where `by` is a multiplier or a level's number."""
        columns, by = self.at(inputs[:, 0]), inputs[:, 1:]
        if not self.levels:
            return columns * by
        chosen = by == np.arange(self.levels)[None, :]
        return (chosen[:, :, None] * columns[:, None, :]).reshape(len(inputs), -1)

    def at(self, x: AnyArray) -> AnyArray:
        xp = namespace(x)
        left = xp.searchsorted(self.knots[1:-1], x)
        width = (self.knots[left + 1] - self.knots[left])[:, None]
        b = (x - self.knots[left])[:, None] / width
        inside = xp.clip(b, 0, 1)

        def bend(t: AnyArray, beyond: AnyArray) -> AnyArray:
            return (t**3 - t + (3 * t**2 - 1) * beyond) * width**2 / 6

        return (
            (1 - b) * self.values[left]
            + b * self.values[left + 1]
            + bend(1 - inside, inside - b) * self.curvatures[left]
            + bend(inside, b - inside) * self.curvatures[left + 1]
        )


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
