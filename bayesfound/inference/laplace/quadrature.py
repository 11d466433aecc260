"""Adaptive quadrature over small groups of binary rows, for which Laplace's method is biased.

Each group's effect is integrated out on Gauss–Hermite nodes that follow its posterior mean and sd
(Naylor and Smith 1982). Newton's method then maximises over the dense coefficients and the groups'
log sd, with the Hessian from Louis's identity. Other hyperparameters stay where they were.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from bayesfound.base.arrays import Array
from bayesfound.inference.normal_approximation import other_priors
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.unconstrained import UnconstrainedSpace
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.linalg.block_diagonal import BlockDiagonal

_NODES, _WEIGHTS = special.roots_hermitenorm(21)
_SMALL_GROUP = 20  # Observations, on average. With more, the bias is slight.
_LEAST_SD = 0.05  # Of the groups, over a typical one. Below it there is hardly any bias.
_MOST_VALUES = 2**27  # Of nodes × groups × columns.
_ITERATIONS, _GAIN, _DRIFT = 60, 1e-7, 1e-3  # The last is of a group's nodes, in its sds.
_LONGEST_STEP, _LONGEST_LOG_STEP = 2.0, 0.5  # In a row's predictor, and in the groups' log sd.


class Integrated(NamedTuple):
    """The effects in `latent` are their posterior means."""

    theta: Array
    latent: Array
    covariance: Covariance
    log_sd_error: float


def needs_quadrature(space: UnconstrainedSpace, theta: Array) -> bool:
    model, family = space.model, space.model.family
    is_binary = family.response in ("event", "successes") and not (
        family.parameters or family.inputs
    )
    if not is_binary or len(model.indexed) != 1 or not model.groups or other_priors(model):
        return False
    (run,) = model.groups
    effects, groups = run.prior.shape
    if effects > 1 or model.has_network or len(_NODES) * groups * model.latent.width > _MOST_VALUES:
        return False
    index, response = run.hyperparameters[0], model.response
    is_spread = (
        space.hyperparameters(theta)[index] > _LEAST_SD * model.hyperparameters[index].typical
    )
    trials = model.rows.fold(lambda part: response.sizes(part).sum(), names=response.variables)
    return bool(is_spread and trials < _SMALL_GROUP * groups)


def integrated_mode(
    space: UnconstrainedSpace, theta: Array, latent: Array, covariance: Covariance
) -> Integrated | None:
    """Start from Laplace's mode and covariance. Returns None if the search does not settle."""
    model, passes, theta = space.model, RowPass(space.model, space.model.family), theta.copy()
    width, index = model.latent.width, model.groups[0].hyperparameters[0]
    axes = np.flatnonzero(space.learned == index)  # None if the sd is fixed.
    mean, base = space.normal_priors
    precision = space.joint_prior(base).at(space.free(theta)).diagonal[:width]
    dense, centres = latent[:width], latent[width:]
    sds = covariance.of_tail.diagonal() ** 0.5
    shares = np.outer(_WEIGHTS / _WEIGHTS.sum(), np.ones(len(centres)))
    for _ in range(_ITERATIONS):
        nodes, tau = centres + np.outer(_NODES, sds), space.hyperparameters(theta)[index]
        densities, scores, gram = passes.fold(partial(_sums, dense, nodes, shares))
        squares = (nodes / tau) ** 2
        shares = special.softmax(
            densities - squares / 2 + (np.log(_WEIGHTS) + _NODES**2 / 2)[:, None], axis=0
        )
        scores = np.dstack([scores, *[squares - 1] * len(axes)])
        expected = np.einsum("qg,qgj->gj", shares, scores)
        scores = (scores - expected) * np.sqrt(shares)[..., None]
        moved = (shares * nodes).sum(axis=0)
        gaps = (nodes - moved) * np.sqrt(shares)
        spread, rates = np.linalg.norm(gaps, axis=0), np.einsum("qg,qgj->gj", gaps, scores)

        _, slope, curvature = space.expand_prior(theta)
        own = np.diag(2 * (shares * squares).sum() - curvature[axes])
        flat = scores.reshape(nodes.size, scores.shape[2])
        root = _inverse_root(linalg.block_diag(gram + np.diag(precision), own) - flat.T @ flat)
        gradient = expected.sum(axis=0) + np.append(precision * (mean[:width] - dense), slope[axes])
        # As REML does, count the part of the effects' variance that is the coefficients'.
        held = _inverse_root(gram + np.diag(precision) - flat[:, :width].T @ flat[:, :width])
        gradient[width:] += np.square(rates[:, :width] @ held / tau).sum()
        step = root @ (gradient @ root)
        if step @ gradient < _GAIN and abs(moved - centres).max() < _DRIFT * spread.min():
            tail = BlockDiagonal(spread[None, None] ** -2).factor()
            joint = Covariance(np.vstack([root[:width], rates @ root]), tail, len(moved))
            error = float(np.linalg.norm(root[width:])) if len(axes) else np.nan
            return Integrated(theta, np.append(dense, moved), joint, error)
        reach = passes.reach(np.pad(step[:width], (0, len(moved)))).max()
        step /= max(1, reach / _LONGEST_STEP, *abs(step[width:]) / _LONGEST_LOG_STEP)
        dense, centres, sds = dense + step[:width], moved + rates @ step, spread
        theta[axes] += step[width:]
        if not np.isfinite(step).all() or not np.array_equal(
            theta[axes], space.inside(theta)[axes]
        ):
            break
    return None


def _sums(
    dense: Array, nodes: Array, shares: Array, block: Likelihood
) -> tuple[Array, Array, Array]:
    """Return each group's log likelihood and its gradient at each node, and the mean curvature."""
    (columns,), groups = block.columns.dense, block.columns.places[0][:, 0] - len(dense)
    pool = sparse.csc_array(
        (np.ones(len(groups)), groups, np.arange(len(groups) + 1)), (nodes.shape[1], len(groups))
    )
    densities, scores, weights = [], [], np.zeros(len(groups))
    for effects, share in zip(nodes, shares, strict=True):
        rows = block.expand(np.append(dense, effects), np.zeros(0))
        densities.append(pool @ rows.densities)
        scores.append(pool @ (columns * rows.score.T))
        weights += share[groups] * rows.observed[0, 0]
    return np.array(densities), np.array(scores), columns.T * weights @ columns


def _inverse_root(matrix: Array) -> Array:
    """Return R with RRᵀ the inverse, where the matrix is positive definite."""
    sizes = np.sqrt(abs(np.diag(matrix)))
    values, vectors = np.linalg.eigh(matrix / np.outer(sizes, sizes))
    return vectors / np.sqrt(abs(values)) / sizes[:, None]
