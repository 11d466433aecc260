"""The exact marginal posterior under Gaussian noise, from the triangular factor or a row pass."""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from bayesfound.base.arrays import Array
from bayesfound.inference.conditional import Conditional, Quadratic
from bayesfound.inference.marginal import MarginalPosterior
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.rows.squares import anchored, squares_about
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Arrowhead, Covariance
from bayesfound.linalg.block_diagonal import BlockDiagonal
from bayesfound.linalg.factor import solve
from bayesfound.linalg.triangular import invert, triangular_factor, with_fixed_signs
from bayesfound.model.latent_model import LatentModel

_RIDGE = 1e-7  # An anchor need only be near the fit, and its matrix may be singular.
_LEFT = 1e-3  # A sum of squares that falls to this share has lost three digits.
_ORTHOGONAL = 1e-14  # A cosine between columns that is rounding error.
# So that all of a model's fits share one pass.
_KNOWN: WeakKeyDictionary[LatentModel, Quadratic] = WeakKeyDictionary()


def gaussian_marginal(space: UnconstrainedSpace) -> MarginalPosterior:
    if space.model.is_reduced and not space.model.sparse:
        return ReducedMarginal(space, space.normal_priors)
    return MarginalPosterior(space, gaussian_quadratic(space.model))


def gaussian_quadratic(model: LatentModel) -> Quadratic:
    if model.is_reduced:
        return _from_root(*model.least_squares.reduced, model.count, 0)
    if model not in _KNOWN:
        _KNOWN[model] = _from_rows(model)
    return _KNOWN[model]


def _from_rows(model: LatentModel) -> Quadratic:
    """Take cross-products in one pass, about the fit without groups.

    If the groups explain nearly all that is left, a second pass keeps the digits of the rest.
    """
    passes = RowPass(model, model.family, keeps=False)

    def about(anchor: Array) -> Quadratic:
        return anchored(anchor, passes.fold(partial(squares_about, anchor), task="Reading rows"))

    def nearly_least(gram: Arrowhead, moment: Array) -> Array:
        return solve(gram.plus_diagonal(_RIDGE * gram.diagonal() + 1e-300).factor(), moment)

    (dense, targets), anchor = model.least_squares.reduced, np.zeros(model.latent.size)
    if model.latent.width:
        anchor[: model.latent.width] = nearly_least(Arrowhead.of(dense.T @ dense), targets @ dense)
    first = about(anchor)
    anchor = nearly_least(first.gram, first.moment)
    return first if first.squares(anchor) > _LEFT * first.height else about(anchor)


def _from_root(columns: Array, response: Array, count: float, orthogonal: int) -> Quadratic:
    """The last `orthogonal` columns are orthogonal to each other."""
    head, tail = np.hsplit(columns, [columns.shape[1] - orthogonal])
    own = BlockDiagonal(np.square(tail).sum(axis=0)[None, None])
    gram = Arrowhead(head.T @ head, head.T @ tail, own)
    quadratic = Quadratic.at(
        np.zeros(columns.shape[1]), gram, response @ columns, float(response @ response), count
    )
    return quadratic._replace(root=np.column_stack([columns, response]))


class ReducedMarginal(MarginalPosterior):
    """A model without groups, whose largest diagonal block takes the place of one.

    The unpenalised coordinates are centred and rotated until both their prior and their
    cross-product are diagonal, so that they can be that block.
    """

    def __init__(self, space: UnconstrainedSpace, priors: tuple[Array, Array]) -> None:
        model, (layout,), (mean, precision) = space.model, space.model.layouts, priors
        (columns, response), free = model.least_squares.reduced, len(layout.order)
        self._rotation, rotated = _diagonalise(
            columns[:, :free], precision[:free], model.least_squares.rough_noise
        )
        blocks = [block.latent for block in layout.penalised if block.is_orthogonal]
        last = max([slice(0, free), *blocks], key=lambda block: block.stop - block.start)
        order = np.r_[: last.start, last.stop : model.latent.size, last].astype(int)
        self._inverse_order = np.argsort(order)

        response = response - columns @ mean
        columns = np.hstack([columns[:, :free] @ self._rotation, columns[:, free:]])[:, order]
        quadratic = _from_root(columns, response, model.count, last.stop - last.start)
        super().__init__(space, quadratic, (np.zeros(model.latent.size), precision))
        self.mean, self._members = mean, space.members[:, order]
        base = np.append(rotated, precision[free:])[order]
        self.joint_prior = self.joint_prior._replace(base=base, weights=self._members)
        before, after = (np.log(each[each > 0]).sum() for each in (precision[:free], rotated))
        self.log_constant = float(np.linalg.slogdet(self._rotation)[1] + (before - after) / 2)

    def with_priors(self, mean: Array, precision: Array) -> MarginalPosterior:
        return ReducedMarginal(self.space, (mean, precision))

    def to_latent(self, internal: Array) -> Array:
        return self._rotated(internal) + self.mean

    def covariance(self, fit: Conditional) -> Covariance:
        normals = np.eye(len(fit.mean))
        return Covariance.of_root(self._rotated(fit.noise * fit.factor.backward(normals)).T)

    def degrees_of_freedom(self, fit: Conditional) -> Array:
        free, edf = len(self._rotation), fit.edf[self._inverse_order]
        own = self._inverse_order[:free]
        variance = np.square(self._rotation @ fit.covariance.shared[own]).sum(axis=1)
        variance += np.square(self._rotation) @ np.broadcast_to(
            fit.covariance.within_tail(own, own), free
        )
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
    if (np.abs(gram - np.diag(np.diag(gram))) <= _ORTHOGONAL * np.outer(norms, norms)).all():
        return np.eye(size), precision
    whitening = invert(triangular_factor(np.vstack([columns / noise, np.diag(np.sqrt(precision))])))
    _, strengths, rotation = np.linalg.svd(np.sqrt(precision)[:, None] * whitening)
    strengths[np.count_nonzero(precision) :] = 0
    return whitening @ with_fixed_signs(rotation).T, strengths**2
