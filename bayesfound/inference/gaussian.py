"""The exact target under Gaussian noise, from the triangular factor or from indexed groups."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.conditional import Conditional, Quadratic
from bayesfound.inference.marginal import Target
from bayesfound.inference.rows.passes import Passes
from bayesfound.inference.rows.squares import anchored, squares_about
from bayesfound.inference.unconstrained import Axes
from bayesfound.linalg.arrowhead import Bordered
from bayesfound.linalg.triangular import invert, triangular_factor, with_fixed_signs
from bayesfound.model.latent_model import Spec

# So that all of a model's fits share one pass.
_KNOWN: WeakKeyDictionary[Spec, Quadratic] = WeakKeyDictionary()


def gaussian_target(axes: Axes) -> Target:
    if axes.spec.is_reduced and not axes.spec.sparse:
        return ReducedTarget(axes, axes.normal_priors)
    return Target(axes, gaussian_quadratic(axes.spec))


def gaussian_quadratic(spec: Spec) -> Quadratic:
    if spec.is_reduced:
        return _from_root(*spec.reduced, spec.count, 0)
    if spec not in _KNOWN:
        _KNOWN[spec] = _from_rows(spec)
    return _KNOWN[spec]


def _from_rows(spec: Spec) -> Quadratic:
    """Take cross-products in one pass, about the fit without groups.

    If the groups explain nearly all that is left, a second pass keeps the digits of the rest.
    """
    passes = Passes(spec, spec.family, keeps=False)

    def about(anchor: Array) -> Quadratic:
        return anchored(anchor, passes.fold(partial(squares_about, anchor), task="Reading rows"))

    def nearly_least(gram: Bordered, moment: Array) -> Array:
        return gram.plus_diagonal(1e-7 * gram.diagonal() + 1e-300).factor().solve(moment)

    (dense, targets), anchor = spec.reduced, np.zeros(spec.size)
    if spec.width:
        anchor[: spec.width] = nearly_least(Bordered.of(dense.T @ dense), targets @ dense)
    first = about(anchor)
    anchor = nearly_least(first.gram, first.moment)
    return first if first.squares(anchor) > 1e-3 * first.height else about(anchor)


def _from_root(columns: Array, response: Array, count: float, orthogonal: int) -> Quadratic:
    """The last `orthogonal` columns are orthogonal to each other."""
    head, tail = np.hsplit(columns, [columns.shape[1] - orthogonal])
    gram = Bordered(head.T @ head, tail.T @ head, np.square(tail).sum(axis=0)[None, None])
    quadratic = Quadratic.at(
        np.zeros(columns.shape[1]), gram, response @ columns, float(response @ response), count
    )
    return quadratic._replace(root=np.column_stack([columns, response]))


class ReducedTarget(Target):
    """A model without groups, whose largest diagonal block takes the place of one.

    The unpenalised coordinates are centred and rotated until both their prior and their
    cross-product are diagonal, so that they can be that block.
    """

    def __init__(self, axes: Axes, priors: tuple[Array, Array]) -> None:
        spec, (layout,), (mean, precision) = axes.spec, axes.spec.layouts, priors
        (columns, response), free = spec.reduced, len(layout.order)
        self._rotation, rotated = _diagonalise(
            columns[:, :free], precision[:free], spec.rough_noise
        )
        blocks = [block.latent for block in layout.penalised if block.is_orthogonal]
        last = max([slice(0, free), *blocks], key=lambda block: block.stop - block.start)
        order = np.r_[: last.start, last.stop : spec.size, last].astype(int)
        self._inverse_order = np.argsort(order)

        response = response - columns @ mean
        columns = np.hstack([columns[:, :free] @ self._rotation, columns[:, free:]])[:, order]
        quadratic = _from_root(columns, response, spec.count, last.stop - last.start)
        super().__init__(axes, quadratic, (np.zeros(spec.size), precision))
        self.mean, self._members = mean, axes.members[:, order]
        base = np.append(rotated, precision[free:])[order]
        self.penalties = replace(self.penalties, base=base, weights=self._members)
        before, after = (np.log(each[each > 0]).sum() for each in (precision[:free], rotated))
        self.log_constant = float(np.linalg.slogdet(self._rotation)[1] + (before - after) / 2)

    def with_priors(self, mean: Array, precision: Array) -> Target:
        return ReducedTarget(self.axes, (mean, precision))

    def to_latent(self, internal: Array) -> Array:
        return self._rotated(internal) + self.mean

    def loadings(self, fit: Conditional) -> Array:
        """Return a square root of the covariance, and a column of zeros for the absent groups."""
        shared, own = fit.loadings[:, :-1], fit.loadings[:, -1]
        sources = np.vstack([shared.T, np.diag(own)[shared.shape[1] :], np.zeros(len(own))])
        return self._rotated(sources).T

    def degrees_of_freedom(self, fit: Conditional) -> Array:
        free, edf = len(self._rotation), fit.edf[self._inverse_order]
        loadings = fit.loadings[self._inverse_order[:free]]
        variance = np.square(self._rotation @ loadings[:, :-1]).sum(axis=1)
        variance += self._rotation**2 @ loadings[:, -1] ** 2
        edf[:free] = 1 - self.precision[:free] * variance
        return np.clip(edf, 0, 1)

    def _rotated(self, internal: Array) -> Array:
        latent, free = internal[..., self._inverse_order], len(self._rotation)
        latent[..., :free] = latent[..., :free] @ self._rotation.T
        return latent


def _diagonalise(columns: Array, precision: Array, noise: float) -> tuple[Array, Array]:
    """Return U that makes UᵀXᵀXU and Uᵀdiag(precision)U diagonal, and the latter's diagonal."""
    gram, size = columns.T @ columns, len(precision)
    norms = np.sqrt(np.diag(gram))
    if (np.abs(gram - np.diag(np.diag(gram))) <= 1e-14 * np.outer(norms, norms)).all():
        return np.eye(size), precision
    whitening = invert(triangular_factor(np.vstack([columns / noise, np.diag(np.sqrt(precision))])))
    _, strengths, rotation = np.linalg.svd(np.sqrt(precision)[:, None] * whitening)
    strengths[np.count_nonzero(precision) :] = 0
    return whitening @ with_fixed_signs(rotation).T, strengths**2
