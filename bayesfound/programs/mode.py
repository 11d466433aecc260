"""The mode of a user's program, and the normal approximation around it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, log_density
from scipy import linalg, optimize

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.base.interrupts import interruptible
from bayesfound.programs.bound import Bound
from bayesfound.programs.hierarchy import Hierarchy, find_hierarchy
from bayesfound.programs.marginal import FLATTEST, Marginal, Surface, whitening
from bayesfound.programs.smooth import STRAIGHT_CURVATURE

_DRAWS = 4000
_JITTER = 0.05, 0.25  # It takes the start to a general position.
_LOST_FALL, _LOST_CURVATURE = 5, 0.01  # In the logarithm of a scale that has run to 0.
_TAIL_SDS = 10
# For each start: the data's information on a smooth, and the fall in the noise's logarithm.
_STARTS = (1e3, 0), (1e5, 1.5), (3, 0)
_RESCALINGS, _LEAST_GAIN = 12, 1e-10
_QUASI_NEWTON = {"maxiter": 500, "ftol": 1e-15, "gtol": 1e-9}
_MODE_SDS = 0.01  # How far from the peak a point may be.


@dataclass(frozen=True, eq=False)
class Found:
    """`draws` are None if the density has no curvature there.

    They hold fixed the scales that multiply effects, whose own draws are in `scales`. `lost` lists
    the sites at a boundary, and `collapsed` those of them that the user must hear about.
    """

    values: dict[str, Array]
    draws: dict[str, Array] | None
    scales: dict[str, Array]
    lost: list[str]
    collapsed: list[str]
    is_joint: bool


class _Peak(NamedTuple):
    """Around `point` the coordinates vary as normals @ `root`, except those that are lost."""

    point: Array
    root: Array | None
    is_lost: Array


class _Space:
    """A program's unconstrained coordinates, as one vector."""

    def __init__(self, bound: Bound, start: dict[str, Any]) -> None:
        origin, self.unravel = ravel_pytree(start)
        self.origin, self.sites = np.array(origin), {name: bound.sites[name] for name in start}
        self._bound, self._start = bound, start
        self.constrained = jax.jit(lambda point: constrain_fn(bound, (), {}, self.unravel(point)))

    def loss(self, point: AnyArray) -> AnyArray:
        """Minus the log density of the sites as they are written: there is no Jacobian."""
        return -log_density(self._bound, (), {}, self.constrained(point))[0]

    def mask(self, names: Collection[str]) -> Array:
        marks = {
            name: np.full(np.shape(v), 1.0 * (name in names)) for name, v in self._start.items()
        }
        return np.asarray(ravel_pytree(marks)[0]) > 0

    def having(self, test: Callable[[Any], bool]) -> Array:
        return self.mask([name for name, site in self.sites.items() if test(site)])


@interruptible
def find_mode(bound: Bound, start: dict[str, Any]) -> Found:
    """Put the scales of any hierarchy at their marginal's mode, and then the rest at theirs."""
    space = _Space(bound, start)
    size = len(space.origin)
    limits.check_columns(size, "The mode's curvature", "Use sample().")
    general = space.origin + np.random.default_rng(0).uniform(*_JITTER, size)
    hierarchy = find_hierarchy(bound, jax.device_get(space.constrained(general)))
    # The entries that obs_mask leaves without a prior have no mode until they are given one.
    if (is_idle := space.having(lambda site: site.note == "idle")).any():
        is_idle &= np.asarray(jax.jit(jax.grad(space.loss))(general)) == 0
    surface = Surface(lambda point: space.loss(point) + jnp.square(point) @ (is_idle / 2))

    with np.errstate(all="ignore"):
        marginal = _marginal_peak(space, surface, hierarchy) if hierarchy.integrated else None
        if marginal is None and hierarchy.integrated and hierarchy.has_scales:
            raise BayesfoundError(
                f"map() cannot choose the scale of {listing(hierarchy.integrated)}, because the "
                "density has a corner or no peak in them. Use sample(), or fix the scale, as by a "
                "smooth's lam."
            )
        point, root, is_lost = marginal or _joint_peak(space, surface)

    def at(points: Array) -> dict[str, Array]:
        return jax.device_get(every(points))

    every = jax.jit(lambda points: jax.lax.map(space.constrained, points))
    points, scales = point[None], {}
    if root is not None:
        limits.check_array(_DRAWS * size, "The draws", "Use sample().")
        points = point + np.vstack([np.zeros(size), _even_normals(len(root)) @ root])
        if marginal and hierarchy.multipliers:
            scales = {n: own[1:] for n, own in at(points).items() if n in hierarchy.multipliers}
            points = np.where(space.mask(hierarchy.multipliers), point, points)
    values = at(points)
    lost = [name for name in bound.named("latent") if is_lost[space.mask([name])].any()]
    return Found(
        {name: own[:1] for name, own in values.items()},
        None if root is None else {name: own[1:] for name, own in values.items()},
        scales,
        lost,
        [name for name in lost if _has_collapsed(bound, hierarchy, name)],
        marginal is None,
    )


def _has_collapsed(bound: Bound, hierarchy: Hierarchy, lost: str) -> bool:
    """A smooth with no scale is a straight line, which is an answer and no collapse."""
    if effects := hierarchy.multipliers.get(lost):
        return not all(bound.sites[name].curve for name in effects)
    return bound.sites[lost].is_positive or any(
        lost in bound.parents[n] for n in hierarchy.integrated
    )


def _joint_peak(space: _Space, surface: Surface) -> _Peak:
    point = _minimise(surface, space.origin)
    matrix, gradient = surface.hessian(point), surface.slope(point)[1]
    # A scale that runs to 0 leaves its logarithm with no curvature, or never settles.
    is_lost = space.having(lambda site: site.is_positive) & (point < space.origin - _LOST_FALL)
    is_lost &= (np.diag(matrix) < _LOST_CURVATURE) | (_root(matrix, gradient) is None)
    root = _root(matrix[~is_lost][:, ~is_lost], gradient[~is_lost])
    return _Peak(point, None if root is None else root @ np.eye(len(point))[~is_lost], is_lost)


def _marginal_peak(space: _Space, surface: Surface, hierarchy: Hierarchy) -> _Peak | None:
    is_inner, is_scale = space.mask(hierarchy.integrated), space.mask(hierarchy.multipliers)
    is_linear = space.having(lambda site: site.is_real) & ~is_scale
    marginal = Marginal(surface, is_inner, is_linear, space.origin)
    marginal.climb(marginal.start)
    if (first := marginal.best()) and any(site.curve for site in space.sites.values()):
        for start in _other_starts(space, surface, first[0].point, is_scale):
            marginal.climb(start)
    if not (found := marginal.best()):
        return None
    (point, _, gradient, inner_root, paths), matrix = found
    is_lost = np.zeros(len(point), bool)
    is_lost[~is_inner] = ~is_linear[~is_inner] & (np.diag(matrix) < _LOST_CURVATURE)
    kept = ~is_lost[~is_inner]
    if (root := _root(matrix[kept][:, kept], gradient[kept])) is None:
        return _Peak(point, None, is_lost)
    # Effects do not follow a scale that multiplies them, since the draws will hold it.
    paths = np.where(is_scale[~is_inner, None] & is_inner, 0, paths)
    return _Peak(point, np.vstack([inner_root, root @ paths[kept]]), is_lost)


def _other_starts(space: _Space, surface: Surface, mode: Array, is_scale: Array) -> Iterator[Array]:
    """Yield smooths that are stiff, middling and supple by the data's measure, not the prior's.

    A curve that is wiggly, or far larger than its `scale`, has one mode that calls it noise and
    one that fits it.
    """
    is_curve = space.having(lambda site: bool(site.curve))
    start = np.where(is_scale | is_curve, space.origin, mode)
    diagonal, information = np.diag(surface.hessian(start)), np.ones(len(start))
    for j in np.flatnonzero(is_scale):
        doubled = surface.hessian(start + np.log(2) * (np.arange(len(start)) == j))
        information[j] = max((np.diag(doubled) - diagonal)[is_curve].max() / 3, 1e-15)
    # A straight part that the data see only faintly must start out in its prior's tail.
    if (is_faint := is_curve & (diagonal < 2 * STRAIGHT_CURVATURE)).any():
        sds = np.maximum(diagonal - STRAIGHT_CURVATURE, 1e-16) ** -0.5
        start = np.where(is_faint, -_TAIL_SDS * sds * np.sign(surface.slope(start)[1]), start)
    is_noise = space.having(lambda site: site.is_positive) & ~is_scale
    for wanted, quieter in _STARTS if is_scale.any() else [(1, 0)]:
        yield start + is_scale * np.log(wanted / information) / 2 - quieter * is_noise


def _minimise(surface: Surface, point: Array) -> Array:
    """Alternate quasi-Newton runs, which are cheap, with rescaling by the exact curvature."""
    transform, best = np.eye(len(point)), np.inf
    for _ in range(_RESCALINGS):

        def rescaled(step: Array, at: Array = point, by: Array = transform) -> tuple[float, Array]:
            value, gradient = surface.slope(at + by @ step)
            return value, gradient @ by

        found = optimize.minimize(
            rescaled, 0 * point, jac=True, method="L-BFGS-B", options=_QUASI_NEWTON
        )
        point = point + transform @ found.x
        if best - found.fun < _LEAST_GAIN:
            break
        transform, best = whitening(surface.hessian(point)), found.fun
    return point


def _root(matrix: Array, gradient: Array) -> Array | None:
    """Return A with AᵀA the inverse curvature, if this is a proper mode."""
    try:
        factor = linalg.cholesky(matrix, lower=True)
    except linalg.LinAlgError:
        return None
    root = linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
    is_definite = (np.diag(factor) ** 2 > FLATTEST * np.diag(matrix)).all()
    return root if is_definite and np.linalg.norm(root @ gradient) < _MODE_SDS else None


def _even_normals(size: int) -> Array:
    """Return draws whose mean and covariance are exact, so that a linear function's sd is too."""
    half = np.random.default_rng(0).standard_normal((_DRAWS // 2, size))
    if 2 * size < len(half):
        half = np.linalg.qr(half)[0] * np.sqrt((_DRAWS - 1) / 2)
    return np.vstack([half, -half])
