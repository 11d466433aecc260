"""The exact target under Gaussian noise, from the triangular factor or from indexed groups."""

from dataclasses import replace

import numpy as np

from bayesfound.arrays import Array
from bayesfound.inference.axes import Axes
from bayesfound.inference.target import Target
from bayesfound.numerics.bordered import Bordered
from bayesfound.numerics.marginal import Conditional, Quadratic
from bayesfound.numerics.triangular import invert, triangular_factor
from bayesfound.spec import Spec


def gaussian_target(axes: Axes) -> Target:
    if axes.spec.is_reduced and not axes.spec.sparse:
        return ReducedTarget(axes, axes.normal_priors)
    return Target(axes, gaussian_quadratic(axes.spec))


def gaussian_quadratic(spec: Spec) -> Quadratic:
    return _from_root(*spec.reduced, spec.count, 0) if spec.is_reduced else _from_rows(spec)


def _from_root(columns: Array, response: Array, count: float, orthogonal: int) -> Quadratic:
    """The last `orthogonal` columns are orthogonal to each other."""
    head, tail = np.hsplit(columns, [columns.shape[1] - orthogonal])
    gram = Bordered(head.T @ head, tail.T @ head, np.square(tail).sum(axis=0)[None, None])
    quadratic = Quadratic.at(
        np.zeros(columns.shape[1]), gram, response @ columns, float(response @ response), count
    )
    return quadratic._replace(root=np.column_stack([columns, response]))


def _from_rows(spec: Spec) -> Quadratic:
    """Take cross-products, and then the residuals again at a nearly unpenalised fit."""
    columns, weights = spec.training, spec.response.weights(spec.rows)
    gram = columns.gram(weights[None, None], spec.size, spec.last)
    response = spec.response.observed(spec.rows) - columns.offset[:, 0]
    ridge = 1e-7 * gram.diagonal() + 1e-300
    moment = columns.transposed_times((weights * response)[None], spec.size)
    anchor = gram.plus_diagonal(ridge).factor().solve(moment)
    residual = response - columns.times(anchor)[0]
    slope = columns.transposed_times((weights * residual)[None], spec.size)
    return Quadratic.at(anchor, gram, slope, weights @ residual**2, spec.count)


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
    return whitening @ rotation.T, strengths**2
